//! One HTTP/1.1 connection. It reads while it writes, because a receiver may respond before it has
//! read the whole request.

use std::{
    future, io,
    mem::MaybeUninit,
    pin::Pin,
    task::{Poll, ready},
};

use bytes::{Buf, BytesMut};
use futures_util::FutureExt;
use hookproof_proto::{
    limits::KIB,
    retry_on::is_success,
    v1::{self, Failure},
};
use hookproof_runtime::response_parser::ResponseParser;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf, ReadHalf, WriteHalf},
    time::timeout_at,
};

use super::{
    deadline::Deadline,
    error::TransportError,
    response::{RecordedHeaders, build_parser, compute_body_deadline, take_reply},
};

const READ_BYTES: usize = 8 * KIB;
/// A request of at most this size fits in the receiver's socket buffer, even if it is not read.
const MAX_UNBUFFERED_BYTES: usize = 64 * 1024;

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Socket for T {}

/// For each request, call `write_request` once or more, and then `read_response`.
pub struct Connection {
    writer: WriteHalf<Box<dyn Socket>>,
    reader: ResponseReader,
    is_request_truncated: bool,
    /// The size of the current request so far.
    request_bytes: usize,
    is_reusable: bool,
}

struct ResponseReader {
    socket: ReadHalf<Box<dyn Socket>>,
    /// Bytes that have been read but not yet parsed.
    buffer: BytesMut,
    parser: ResponseParser<RecordedHeaders>,
    /// Why nothing more can be read.
    error: Option<TransportError>,
}

impl Connection {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        let (socket, writer) = tokio::io::split(socket);
        let parser = build_parser();
        let reader = ResponseReader { socket, buffer: BytesMut::new(), parser, error: None };
        Self { writer, reader, is_request_truncated: false, request_bytes: 0, is_reusable: false }
    }

    /// Writes `bytes`, unless the receiver rejects the request or closes the connection first.
    /// Neither is an error here: `read_response` returns what the receiver sent.
    ///
    /// An early 2xx does not stop the write, because that receiver may still read the body.
    pub async fn write_request(
        &mut self,
        mut bytes: impl Buf,
        deadline: Deadline,
    ) -> Result<(), TransportError> {
        if self.is_request_truncated {
            return Ok(());
        }
        self.request_bytes += bytes.remaining();
        let write = async {
            self.writer.write_all_buf(&mut bytes).await?;
            self.writer.flush().await
        };
        let write_until_rejected = async {
            tokio::select! {
                biased;
                result = write => result.is_ok(),
                () = self.reader.wait_for_rejection() => false,
            }
        };
        let is_written = timeout_at(deadline.expires_at, write_until_rejected).await;
        self.is_request_truncated = is_written != Ok(true);
        if is_written.is_err() && self.reader.parser.get_status().is_none() {
            return Err(deadline.to_timeout_error());
        }
        Ok(())
    }

    /// Whether `write_request` stopped before its last byte.
    pub fn is_request_truncated(&self) -> bool {
        self.is_request_truncated
    }

    /// Reads the final response. A truncated, malformed or slow body is not an error: the
    /// response has the part that arrived.
    pub async fn read_response(&mut self, deadline: Deadline) -> Result<v1::Reply, TransportError> {
        let reader = &mut self.reader;
        // The end of a large request can still be in the send buffer when the response is read.
        let may_have_unsent_bytes = std::mem::take(&mut self.request_bytes) > MAX_UNBUFFERED_BYTES
            || reader.has_success_status();
        let _ = timeout_at(deadline.expires_at, reader.read_head()).await;
        if reader.parser.get_status().is_some() && !reader.parser.is_finished() {
            let body_deadline = compute_body_deadline(deadline.expires_at);
            let _ = timeout_at(body_deadline, reader.read_body()).await;
        }
        self.is_reusable = reader.parser.is_connection_reusable()
            && reader.buffer.is_empty()
            && reader.error.is_none()
            && !self.is_request_truncated;
        let is_accepted = reader.has_success_status() && !self.is_request_truncated;
        if is_accepted && may_have_unsent_bytes && !self.is_reusable {
            // Closing while the receiver still writes would reset the connection, and discard the
            // end of the request from the socket's send buffer.
            let close_gracefully = async {
                let _ = self.writer.shutdown().await;
                reader.read_until_closed().await;
            };
            let _ = timeout_at(deadline.expires_at, close_gracefully).await;
        }
        let reply = take_reply(&mut reader.parser);
        reply.ok_or_else(|| reader.error.clone().unwrap_or_else(|| deadline.to_timeout_error()))
    }

    /// Whether the last request and response were complete, and the receiver allows another.
    pub fn is_reusable(&self) -> bool {
        self.is_reusable
    }

    /// Whether the receiver has closed this idle connection, or has sent unsolicited bytes.
    pub fn is_stale(&mut self) -> bool {
        // An exhausted cooperative budget would make a closed socket look pending, and so usable.
        tokio::task::coop::unconstrained(self.reader.socket.read_u8()).now_or_never().is_some()
    }

    pub async fn shut_down(mut self) {
        // This fails only if the peer has already closed the connection.
        let _ = self.writer.shutdown().await;
    }
}

impl ResponseReader {
    async fn read_head(&mut self) {
        while self.parser.get_status().is_none() && self.error.is_none() {
            self.read_bytes().await;
        }
    }

    async fn read_body(&mut self) {
        while !self.parser.is_finished() && self.error.is_none() {
            self.read_bytes().await;
        }
    }

    /// Discards the bytes that follow the recorded part of the body.
    async fn read_until_closed(&mut self) {
        while self.error.is_none() {
            self.read_bytes().await;
            if self.parser.is_finished() {
                self.buffer.clear();
            }
        }
    }

    fn has_success_status(&self) -> bool {
        self.parser.get_status().is_some_and(|status| is_success(status.into()))
    }

    /// Returns once the request cannot succeed. After a 2xx it never returns.
    async fn wait_for_rejection(&mut self) {
        self.read_head().await;
        if self.has_success_status() {
            // A receiver that echoes the request stops reading if its response is not read.
            self.read_until_closed().await;
            future::pending().await
        }
    }

    /// Reads once and parses the bytes, or sets `error`. It is cancel safe.
    async fn read_bytes(&mut self) {
        let build_error = |detail: String| TransportError::new(Failure::BrokenResponse, detail);
        // The buffer grows only when bytes arrive, so a connection that waits holds none.
        let read = future::poll_fn(|context| {
            let mut storage = [MaybeUninit::uninit(); READ_BYTES];
            let mut chunk = ReadBuf::uninit(&mut storage);
            ready!(Pin::new(&mut self.socket).poll_read(context, &mut chunk))?;
            self.buffer.extend_from_slice(chunk.filled());
            Poll::Ready(io::Result::Ok(chunk.filled().len()))
        });
        self.error = match read.await {
            Ok(0) => Some(build_error("connection closed before message completed".into())),
            Ok(_) => {
                let result = self.parser.parse_bytes(&mut self.buffer);
                result.err().map(|error| build_error(error.to_string()))
            }
            Err(error) => Some(TransportError::from_error(&error, Failure::BrokenResponse)),
        };
        // An incomplete line is copied, so that it does not retain the whole allocation.
        self.buffer = BytesMut::from(&self.buffer[..]);
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::coop;

    use super::*;

    #[tokio::test]
    async fn a_closed_connection_is_stale_even_with_an_exhausted_cooperative_budget() {
        let (socket, peer) = tokio::io::duplex(1);
        let mut connection = Connection::new(Box::new(socket));
        assert!(!connection.is_stale());
        drop(peer);
        while coop::has_budget_remaining() {
            coop::consume_budget().await;
        }
        assert!(connection.is_stale());
    }
}
