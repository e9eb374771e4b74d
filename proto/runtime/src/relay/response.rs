//! Reads the receiver's HTTP/1 response.

use std::io;

use bytes::BytesMut;
use hookproof_proto::limits::KIB;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header::CONTENT_LENGTH};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::request::HOP_BY_HOP_HEADERS;
use crate::response_parser::{HeaderSink, ResponseParser};

const MIN_READ_BYTES: usize = 16 * KIB;

pub struct RelayResponse {
    pub status: StatusCode,
    /// Without `Content-Length` and the hop-by-hop headers.
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    /// False if the body is malformed, ended early, or exceeds `max_body_bytes`.
    pub is_body_complete: bool,
}

impl HeaderSink for HeaderMap {
    fn add_header(&mut self, name: String, value: Vec<u8>) {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            // Headers beyond the capacity of a `HeaderMap` are discarded.
            let _ = self.try_append(name, value);
        }
    }
}

pub(super) async fn read_response(
    mut reader: impl AsyncRead + Unpin,
    is_head_method: bool,
    max_body_bytes: usize,
) -> io::Result<RelayResponse> {
    let mut buffer = BytesMut::new();
    // The extra byte distinguishes a body of exactly `max_body_bytes` from a longer one.
    let mut parser = ResponseParser::<HeaderMap>::new(max_body_bytes.saturating_add(1));
    let mut is_closed = false;
    while !is_closed && !parser.is_finished() {
        let has_head = parser.get_status().is_some();
        if has_head && is_head_method {
            break;
        }
        match fill_buffer(&mut reader, &mut buffer).await {
            Ok(has_bytes) => is_closed = !has_bytes,
            Err(_) if has_head => break,
            Err(error) => return Err(error),
        }
        parser.parse_bytes(&mut buffer).map_err(io::Error::other)?;
    }
    let has_ended = is_head_method || parser.is_body_complete(is_closed);
    let (status, mut headers, mut body) = parser
        .take_response()
        .ok_or_else(|| io::Error::other("the connection closed before its head ended"))?;
    let status = StatusCode::from_u16(status).map_err(io::Error::other)?;
    if is_head_method {
        body.clear();
    }
    let is_body_complete = has_ended && body.len() <= max_body_bytes;
    body.truncate(max_body_bytes);
    headers.remove(CONTENT_LENGTH);
    for name in HOP_BY_HOP_HEADERS {
        headers.remove(name);
    }
    Ok(RelayResponse { status, headers, body, is_body_complete })
}

/// Returns `false` at the end of the stream.
async fn fill_buffer(
    reader: &mut (impl AsyncRead + Unpin),
    buffer: &mut BytesMut,
) -> io::Result<bool> {
    buffer.reserve(MIN_READ_BYTES);
    match reader.read_buf(buffer).await {
        // Many servers close a TLS connection without a `close_notify` alert.
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        result => Ok(result? > 0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_irregular_head_keeps_its_status_and_the_bytes_of_its_values() {
        let bytes = b"\r\nHTTP/1.1 200OK\r\nTag: caf\xe9\r\n 2\r\nContent-Length: 1, 1\r\n\r\nab";
        let response = read_response(&bytes[..], false, 4).await.unwrap();
        assert_eq!((response.status.as_u16(), &response.body[..]), (200, &b"a"[..]));
        assert_eq!(response.headers["tag"].as_bytes(), b"caf\xe9 2");
    }

    #[tokio::test]
    async fn each_framing_is_read_within_the_size_limit() {
        for (tail, expected_body, is_complete) in [
            ("Content-Length: 2\r\n\r\nabc", "ab", true),
            ("Content-Length: 3\r\n\r\nab", "ab", false),
            ("Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n", "ab", true),
            ("Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n", "ab", false),
            ("Connection: close\r\n\r\nabcd", "abcd", true),
            ("\r\nabcde", "abcd", false),
        ] {
            let bytes = format!("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 201 Created\r\n{tail}");
            let response = read_response(bytes.as_bytes(), false, 4).await.unwrap();
            assert_eq!((response.status.as_u16(), response.headers.len()), (201, 0));
            assert_eq!(response.body, expected_body.as_bytes(), "{tail}");
            assert_eq!(response.is_body_complete, is_complete, "{tail}");
        }
    }
}
