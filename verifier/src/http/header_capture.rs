//! Copies the header lines of each HTTP/1 request from the bytes that hyper reads. hyper converts
//! names to lower case, groups repeated names, and has no public API for the originals.

use hookproof_proto::limits::KIB;
use hookproof_runtime::chunked::ChunkDecoder;

/// A buffer with more capacity than this is shrunk after each request.
const MAX_RETAINED_BYTES: usize = 8 * KIB;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";

/// What the next bytes of the connection are.
enum StreamPosition {
    Head,
    FixedBody {
        remaining_bytes: u64,
    },
    ChunkedBody(ChunkDecoder),
    /// The connection is HTTP/2 or malformed, so nothing is captured.
    Unknown,
}

pub struct HeaderCapture {
    position: StreamPosition,
    /// The bytes from the start of the next head. hyper buffers the same bytes, which bounds them.
    buffer: Vec<u8>,
}

impl HeaderCapture {
    pub fn new() -> Self {
        Self { position: StreamPosition::Head, buffer: Vec::new() }
    }

    /// Must be called with all bytes that hyper reads, in order.
    pub fn observe_bytes(&mut self, bytes: &[u8]) {
        let head_bytes = self.position.skip_body(bytes);
        self.buffer.extend_from_slice(head_bytes);
        if self.buffer.starts_with(HTTP2_PREFACE) {
            *self = Self { position: StreamPosition::Unknown, buffer: Vec::new() };
        }
    }

    /// Passes the header lines of the request that hyper has just parsed to `read_lines`.
    /// `body_size` is `None` for a chunked body. Returns `None` if they were not captured.
    pub fn take_header_lines<T>(
        &mut self,
        body_size: Option<u64>,
        read_lines: impl FnOnce(&[u8]) -> T,
    ) -> Option<T> {
        let Some((header_lines, rest)) = split_head(&self.buffer) else {
            *self = Self { position: StreamPosition::Unknown, buffer: Vec::new() };
            return None;
        };
        let result = read_lines(header_lines);
        self.position = match body_size {
            Some(remaining_bytes) => StreamPosition::FixedBody { remaining_bytes },
            None => StreamPosition::ChunkedBody(ChunkDecoder::START),
        };
        let consumed_bytes = self.buffer.len() - self.position.skip_body(rest).len();
        self.buffer.drain(..consumed_bytes);
        self.buffer.shrink_to(MAX_RETAINED_BYTES);
        Some(result)
    }
}

impl StreamPosition {
    /// Advances over `bytes`, and returns those that follow the current body.
    fn skip_body<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let (rest, is_finished) = match self {
            Self::Head => return bytes,
            Self::Unknown => return &[],
            Self::FixedBody { remaining_bytes } => {
                let skipped_bytes = (*remaining_bytes).min(bytes.len() as u64);
                *remaining_bytes -= skipped_bytes;
                (&bytes[skipped_bytes as usize..], *remaining_bytes == 0)
            }
            Self::ChunkedBody(decoder) => {
                let Ok(rest) = decoder.decode_bytes(bytes, |_| ()) else {
                    *self = Self::Unknown;
                    return &[];
                };
                (rest, *decoder == ChunkDecoder::Finished)
            }
        };
        if is_finished {
            *self = Self::Head;
        }
        rest
    }
}

/// Returns the lines between the request line and the empty line, and the bytes after the head.
fn split_head(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    // Empty lines can precede a request.
    let bytes = bytes.trim_ascii_start();
    let mut line_ends = memchr::memchr_iter(b'\n', bytes).map(|index| index + 1);
    let headers_start = line_ends.next()?;
    let mut line_start = headers_start;
    for line_end in line_ends {
        if matches!(&bytes[line_start..line_end], b"\r\n" | b"\n") {
            return Some((&bytes[headers_start..line_start], &bytes[line_end..]));
        }
        line_start = line_end;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pipelined_heads_are_captured_at_every_read_size() {
        let requests = [
            ("POST / HTTP/1.1\r\n", "A: 1\r\n", "\r\n", "x\r\nB: 2\r\n\r\n", Some(11)),
            ("\r\nPOST / HTTP/1.1\n", "b: 2\nB: 3\n", "\n", "2\r\n\n\n\r\n0\r\nT: 1\r\n\r\n", None),
            ("GET / HTTP/1.0\r\n", "", "\r\n", "", Some(0)),
            ("GET / HTTP/1.1\r\n", "C: 4\r\n", "\r\n", "", Some(0)),
        ];
        let stream = requests
            .map(|(start, lines, end, body, _)| [start, lines, end, body].concat())
            .concat();
        for read_size in 1..=stream.len() {
            let mut capture = HeaderCapture::new();
            let mut reads = stream.as_bytes().chunks(read_size);
            let mut read_count = 0;
            let mut offset = 0;
            for (start, lines, end, body, body_size) in requests {
                offset += start.len() + lines.len() + end.len();
                while read_count * read_size < offset {
                    capture.observe_bytes(reads.next().unwrap());
                    read_count += 1;
                }
                let captured = capture.take_header_lines(body_size, <[u8]>::to_vec);
                assert_eq!(captured.as_deref(), Some(lines.as_bytes()), "{read_size}");
                offset += body.len();
            }
        }
    }

    #[test]
    fn http2_connection_is_not_buffered() {
        let mut capture = HeaderCapture::new();
        capture.observe_bytes(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
        capture.observe_bytes(&[0; 100]);
        assert!(capture.buffer.is_empty());
        assert_eq!(capture.take_header_lines(None, |_| ()), None);
    }
}
