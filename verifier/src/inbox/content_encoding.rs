//! Decompresses a body so that its event id and `match` can be read. The recorded body, and the one
//! whose signature is checked, remain the bytes that arrived.

use std::{
    borrow::Cow,
    io::{self, Read},
};

use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use hookproof_proto::limits::{KIB, MIB};
use http::{HeaderMap, header::CONTENT_ENCODING};
use ruzstd::decoding::StreamingDecoder;

/// Each coding can produce `max_bytes`, so their number also bounds the time for one request.
const MAX_CODING_COUNT: usize = 4;
const BROTLI_BUFFER_BYTES: usize = 8 * KIB;
/// RFC 9659 lets a sender use a window of this size for a body of any size.
const MIN_ZSTD_WINDOW_LIMIT: u64 = 8 * MIB as u64;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DecodeError {
    #[error(
        "the decompressed body is over the limit of {limit} bytes; raise it with --max-payload"
    )]
    TooLarge { limit: usize },
    #[error(
        "the body is not valid for its content-encoding, which can be gzip, deflate, br or zstd"
    )]
    Invalid,
}

/// Reverses the codings in `Content-Encoding`, which lists them in the order of their application.
pub fn decode_body<'a>(
    headers: &HeaderMap,
    body: &'a [u8],
    max_bytes: usize,
) -> Result<Cow<'a, [u8]>, DecodeError> {
    let values = headers.get_all(CONTENT_ENCODING).into_iter();
    let codings = values
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(|coding| coding.trim_ascii().to_ascii_lowercase())
        .filter(|coding| !matches!(&coding[..], b"" | b"identity"));
    let mut decoded = Cow::Borrowed(body);
    for (index, coding) in codings.rev().enumerate() {
        if index == MAX_CODING_COUNT {
            return Err(DecodeError::Invalid);
        }
        let mut output = Vec::new();
        decompress_into(&coding, &decoded, (max_bytes as u64).saturating_add(1), &mut output)
            .map_err(|_| DecodeError::Invalid)?;
        if output.len() > max_bytes {
            return Err(DecodeError::TooLarge { limit: max_bytes });
        }
        decoded = Cow::Owned(output);
    }
    Ok(decoded)
}

/// Stops after `max_bytes` of output.
fn decompress_into(
    coding: &[u8],
    input: &[u8],
    max_bytes: u64,
    output: &mut Vec<u8>,
) -> io::Result<usize> {
    let decoder: Box<dyn Read + '_> = match coding {
        b"gzip" | b"x-gzip" => Box::new(MultiGzDecoder::new(input)),
        b"deflate" if has_zlib_header(input) => Box::new(ZlibDecoder::new(input)),
        // Some senders omit the zlib wrapper that HTTP requires.
        b"deflate" => Box::new(DeflateDecoder::new(input)),
        b"br" => Box::new(brotli_decompressor::Decompressor::new(input, BROTLI_BUFFER_BYTES)),
        b"zstd" => {
            let window_limit = max_bytes.max(MIN_ZSTD_WINDOW_LIMIT);
            let decoder = StreamingDecoder::new_with_max_window_size(input, window_limit);
            Box::new(decoder.map_err(io::Error::other)?)
        }
        _ => return Err(io::ErrorKind::Unsupported.into()),
    };
    decoder.take(max_bytes).read_to_end(output)
}

/// Checks the compression method and the header checksum of RFC 1950, section 2.2.
fn has_zlib_header(input: &[u8]) -> bool {
    input.first_chunk().is_some_and(|header: &[u8; 2]| {
        header[0] & 0x0f == 8 && u16::from_be_bytes(*header).is_multiple_of(31)
    })
}
