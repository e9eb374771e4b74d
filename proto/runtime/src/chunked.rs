//! Decodes the chunked transfer coding of HTTP/1.1 incrementally, without I/O.

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the chunked body has an invalid chunk size")]
pub struct InvalidChunkSize;

/// What the next bytes of a chunked body are.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ChunkDecoder {
    Size {
        size: u64,
    },
    /// The remainder of the line that has the chunk's size.
    Extensions {
        size: u64,
    },
    Data {
        remaining_bytes: u64,
    },
    /// The line break after a chunk's data.
    DataEnd,
    Trailers {
        is_line_empty: bool,
    },
    Finished,
}

impl ChunkDecoder {
    pub const START: Self = Self::Size { size: 0 };

    /// Passes the content in `input` to `on_data`, and returns the bytes that follow the body.
    pub fn decode_bytes<'a>(
        &mut self,
        mut input: &'a [u8],
        mut on_data: impl FnMut(&[u8]),
    ) -> Result<&'a [u8], InvalidChunkSize> {
        while *self != Self::Finished && !input.is_empty() {
            if let Self::Data { remaining_bytes } = self {
                let (data, rest) =
                    input.split_at((*remaining_bytes).min(input.len() as u64) as usize);
                on_data(data);
                input = rest;
                *remaining_bytes -= data.len() as u64;
                if *remaining_bytes == 0 {
                    *self = Self::DataEnd;
                }
            } else {
                *self = self.decode_framing_byte(input[0])?;
                input = &input[1..];
            }
        }
        Ok(input)
    }

    fn decode_framing_byte(self, byte: u8) -> Result<Self, InvalidChunkSize> {
        Ok(match (self, byte) {
            (Self::Size { size } | Self::Extensions { size }, b'\n') => match size {
                0 => Self::Trailers { is_line_empty: true },
                remaining_bytes => Self::Data { remaining_bytes },
            },
            (Self::Size { size }, b'\r' | b';' | b' ' | b'\t') => Self::Extensions { size },
            (Self::Size { size }, _) => {
                let digit = char::from(byte).to_digit(16).ok_or(InvalidChunkSize)?;
                Self::Size {
                    size: size.checked_mul(16).ok_or(InvalidChunkSize)? + u64::from(digit),
                }
            }
            (Self::DataEnd, b'\n') => Self::START,
            (Self::Trailers { is_line_empty: true }, b'\n') => Self::Finished,
            (Self::Trailers { .. }, b'\r') => self,
            (Self::Trailers { .. }, _) => Self::Trailers { is_line_empty: byte == b'\n' },
            _ => self,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn body_is_decoded_at_every_read_size() {
        let input = b"2;a=b\r\nab\r\nA \r\n0\r\n\r\n12345\r\n0\r\nTrailer: x\r\n\r\nnext";
        for read_size in 1..=input.len() {
            let mut decoder = ChunkDecoder::START;
            let mut content = Vec::new();
            let mut remainder = Vec::new();
            for bytes in input.chunks(read_size) {
                let rest = decoder.decode_bytes(bytes, |data| content.extend_from_slice(data));
                remainder.extend_from_slice(rest.unwrap());
            }
            assert_eq!(content, b"ab0\r\n\r\n12345");
            assert_eq!(remainder, b"next");
        }
    }

    #[test]
    fn malformed_or_overflowing_size_is_rejected() {
        for input in ["x\r\n", "10000000000000000\r\n"] {
            let mut decoder = ChunkDecoder::START;
            assert_eq!(decoder.decode_bytes(input.as_bytes(), |_| ()), Err(InvalidChunkSize));
        }
    }
}
