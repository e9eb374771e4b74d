//! Decodes the body of a response incrementally.

use bytes::BytesMut;
use hookproof_proto::limits::KIB;
use httparse::Status;

/// Applies to a chunk size with its extensions, and to a trailer field.
pub const MAX_LINE_BYTES: usize = 16 * KIB;

/// What the next bytes of a body are.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BodyDecoder {
    FixedLength {
        remaining_bytes: u64,
    },
    UntilClose,
    ChunkSize,
    ChunkData {
        remaining_bytes: u64,
    },
    /// The CRLF after the data of a chunk.
    ChunkEnd,
    Trailers,
    Complete,
    /// The body is malformed, or continues after `max_body_bytes`.
    Truncated,
}

impl BodyDecoder {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Complete | Self::Truncated)
    }

    /// Consumes as much of `buffer` as can be decoded, and appends the content to `body`.
    pub fn decode_bytes(
        &mut self,
        buffer: &mut BytesMut,
        body: &mut Vec<u8>,
        max_body_bytes: usize,
    ) {
        while let Some(next_state) = self.decode_step(buffer, body, max_body_bytes) {
            *self = next_state;
        }
        if body.len() == max_body_bytes && *self != Self::Complete {
            *self = Self::Truncated;
        }
    }

    /// Returns the next state, or `None` if no progress is possible with the bytes in `buffer`.
    fn decode_step(
        self,
        buffer: &mut BytesMut,
        body: &mut Vec<u8>,
        max_body_bytes: usize,
    ) -> Option<Self> {
        // Consumes at most `max_bytes`, and returns their count, or `None` if `buffer` is empty.
        let mut move_content = |max_bytes: u64| {
            let content = buffer.split_to(max_bytes.min(buffer.len() as u64) as usize);
            body.extend_from_slice(&content[..content.len().min(max_body_bytes - body.len())]);
            (!content.is_empty()).then_some(content.len() as u64)
        };
        match self {
            Self::Complete | Self::Truncated => None,
            Self::FixedLength { remaining_bytes: 0 } => Some(Self::Complete),
            Self::ChunkData { remaining_bytes: 0 } => Some(Self::ChunkEnd),
            Self::FixedLength { remaining_bytes } => {
                let moved_bytes = move_content(remaining_bytes)?;
                Some(Self::FixedLength { remaining_bytes: remaining_bytes - moved_bytes })
            }
            Self::ChunkData { remaining_bytes } => {
                let moved_bytes = move_content(remaining_bytes)?;
                Some(Self::ChunkData { remaining_bytes: remaining_bytes - moved_bytes })
            }
            Self::UntilClose => move_content(u64::MAX).and(Some(self)),
            Self::ChunkSize => Some(match httparse::parse_chunk_size(&take_line(buffer)?) {
                Ok(Status::Complete((_, 0))) => Self::Trailers,
                Ok(Status::Complete((_, size))) => Self::ChunkData { remaining_bytes: size },
                Ok(Status::Partial) | Err(_) => Self::Truncated,
            }),
            Self::ChunkEnd => {
                let is_valid = take_line(buffer)? == "\r\n";
                Some(if is_valid { Self::ChunkSize } else { Self::Truncated })
            }
            // Trailers are discarded, but read: closing the socket earlier would fail the
            // receiver's last write.
            Self::Trailers => {
                let is_last_line = take_line(buffer)? == "\r\n";
                Some(if is_last_line { Self::Complete } else { Self::Trailers })
            }
        }
    }
}

/// Removes one line from `buffer`, with its terminator. A line longer than `MAX_LINE_BYTES` is
/// cut there, and so has no terminator. Returns `None` if the line is still incomplete.
fn take_line(buffer: &mut BytesMut) -> Option<BytesMut> {
    match buffer.iter().take(MAX_LINE_BYTES).position(|byte| *byte == b'\n') {
        Some(index) => Some(buffer.split_to(index + 1)),
        None if buffer.len() >= MAX_LINE_BYTES => Some(buffer.split_to(MAX_LINE_BYTES)),
        None => None,
    }
}
