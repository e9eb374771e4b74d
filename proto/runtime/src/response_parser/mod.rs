//! Parses an HTTP/1 response incrementally, without I/O.
//!
//! The status decides the result of an attempt, so only the status line must be valid. An invalid
//! header is skipped, and invalid framing only prevents the reuse of the connection.

mod body;
mod head;

use bytes::{Buf, BytesMut};
use hookproof_proto::limits::KIB;

pub use self::body::MAX_LINE_BYTES;
use self::{
    body::BodyDecoder,
    head::{PartialHead, ResponseHead},
};

/// curl accepts 300 KiB, and browsers 256 KiB.
pub const MAX_HEAD_BYTES: usize = 512 * KIB;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ParseError {
    #[error("the response does not start with an HTTP status line")]
    InvalidStatusLine,
    #[error("the response head is over the limit of {MAX_HEAD_BYTES} bytes")]
    HeadTooLarge,
}

/// Stores the headers of a response.
pub trait HeaderSink: Default {
    /// A longer header is discarded as it arrives.
    const MAX_LINE_BYTES: usize = MAX_HEAD_BYTES;

    /// `name` is in lower case. `value` is unfolded, and has no control character other than a tab.
    fn add_header(&mut self, name: String, value: Vec<u8>);
}

pub struct ResponseParser<H> {
    max_body_bytes: usize,
    /// The length of the buffer's prefix that is known not to contain a line feed.
    scanned_bytes: usize,
    /// How much of the current head has been consumed.
    head_bytes: usize,
    /// Whether the start of the current line was too long, and has been consumed.
    is_skipping_line: bool,
    partial_head: Option<PartialHead<H>>,
    /// The head of the final response, once it is complete.
    head: Option<ResponseHead<H>>,
    body: Vec<u8>,
}

impl<H: HeaderSink> ResponseParser<H> {
    /// The parser retains at most `max_body_bytes` of the body.
    pub fn new(max_body_bytes: usize) -> Self {
        Self {
            max_body_bytes,
            scanned_bytes: 0,
            head_bytes: 0,
            is_skipping_line: false,
            partial_head: None,
            head: None,
            body: Vec::new(),
        }
    }

    /// Consumes as much of `buffer` as it can. Interim (1xx) responses are skipped.
    pub fn parse_bytes(&mut self, buffer: &mut BytesMut) -> Result<(), ParseError> {
        while self.head.is_none() {
            if !self.parse_head_line(buffer)? {
                return Ok(());
            }
        }
        if let Some(head) = &mut self.head {
            head.body_decoder.decode_bytes(buffer, &mut self.body, self.max_body_bytes);
        }
        Ok(())
    }

    /// Returns the status of the final response, once its head is complete.
    pub fn get_status(&self) -> Option<u16> {
        self.head.as_ref().map(|head| head.status)
    }

    /// Whether further bytes cannot change the response.
    pub fn is_finished(&self) -> bool {
        self.head.as_ref().is_some_and(|head| head.body_decoder.is_finished())
    }

    /// Whether the response is complete, and allows another request on its connection.
    pub fn is_connection_reusable(&self) -> bool {
        let head = self.head.as_ref();
        head.is_some_and(|head| head.is_keep_alive && head.body_decoder == BodyDecoder::Complete)
    }

    /// Whether the body has reached its end. `is_closed` is true after the end of the stream.
    pub fn is_body_complete(&self, is_closed: bool) -> bool {
        let decoder = self.head.as_ref().map(|head| head.body_decoder);
        decoder == Some(BodyDecoder::Complete)
            || is_closed && decoder == Some(BodyDecoder::UntilClose)
    }

    /// Returns the status, headers and body, or `None` if the head is incomplete. Resets the parser
    /// for the next response.
    pub fn take_response(&mut self) -> Option<(u16, H, Vec<u8>)> {
        let Self { head, body, .. } = std::mem::replace(self, Self::new(self.max_body_bytes));
        head.map(|head| (head.status, head.headers, body))
    }

    /// Consumes one line of the head, or part of a long one. Returns `false` if it needs more bytes.
    fn parse_head_line(&mut self, buffer: &mut BytesMut) -> Result<bool, ParseError> {
        if self.partial_head.is_none() {
            // Some servers send an extra line break after a body or an interim response.
            buffer.advance(buffer.len() - buffer.trim_ascii_start().len());
            if !buffer
                .iter()
                .zip(b"HTTP/")
                .all(|(byte, expected)| byte.eq_ignore_ascii_case(expected))
            {
                return Err(ParseError::InvalidStatusLine);
            }
        }
        let bytes = &buffer[..buffer.len().min(MAX_HEAD_BYTES - self.head_bytes)];
        let line_feed_index = bytes[self.scanned_bytes..].iter().position(|byte| *byte == b'\n');
        let line =
            &bytes[..line_feed_index.map_or(bytes.len(), |index| self.scanned_bytes + index)];
        let is_complete = line_feed_index.is_some();
        let is_usable = is_complete || line.len() > H::MAX_LINE_BYTES;
        let consumed_bytes = line.len() + usize::from(is_complete);
        let mut is_head_complete = false;
        if is_usable && !self.is_skipping_line {
            // Truncating makes the result independent of how much of a long line has arrived.
            let line = &line[..line.len().min(H::MAX_LINE_BYTES + 1)];
            match &mut self.partial_head {
                None => self.partial_head = Some(PartialHead::from_status_line(line)?),
                Some(_) if matches!(line, b"" | b"\r") => is_head_complete = true,
                Some(head) => head.add_line(line),
            }
        }
        if !is_complete && self.head_bytes + consumed_bytes == MAX_HEAD_BYTES {
            return Err(ParseError::HeadTooLarge);
        }
        if !is_usable && !self.is_skipping_line {
            self.scanned_bytes = consumed_bytes;
            return Ok(false);
        }
        buffer.advance(consumed_bytes);
        self.head_bytes += consumed_bytes;
        (self.scanned_bytes, self.is_skipping_line) = (0, !is_complete);
        if is_head_complete {
            self.head_bytes = 0;
            let head = self.partial_head.take().map(PartialHead::finish_head);
            self.head = head.filter(|head| !head.is_interim());
        }
        Ok(is_complete)
    }
}
