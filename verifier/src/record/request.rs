//! The compact form in which a received request is stored.

use std::{borrow::Cow, hash::BuildHasher, num::NonZeroU64};

use bytes::Bytes;
use hookproof_proto::{headers::ATTEMPT, v1};
use http::{HeaderMap, HeaderName, HeaderValue, Version, request::Parts};

/// The number of lines that precede the headers in `RecordedRequest::head`.
const FIELD_COUNT: usize = 3;

/// A received request, stored in two allocations.
#[derive(Debug, Clone)]
pub struct RecordedRequest {
    /// One line each for the method, the path and the authority of the request's target. Then a
    /// line `name: value` for each header, as HTTP/1 transmits it.
    head: Bytes,
    pub version: Version,
    pub is_https: bool,
    /// Empty after eviction. `body_size` and `body_hash` still describe the original.
    pub body: Bytes,
    pub body_size: usize,
    pub body_hash: u64,
    /// The hash of what must not change between attempts, if that is not the body's exact bytes.
    pub content_hash: Option<NonZeroU64>,
}

pub fn hash_bytes(bytes: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(bytes)
}

impl RecordedRequest {
    /// Records a request whose `header_lines` were captured from the connection. It has no body yet.
    pub fn from_header_lines(parts: &Parts, header_lines: &[u8]) -> Self {
        let method = parts.method.as_str().as_bytes();
        let path = parts.uri.path_and_query().map_or("", |path| path.as_str()).as_bytes();
        let authority = parts.uri.authority().map_or("", |authority| authority.as_str());
        // Credentials in the target are omitted.
        let host = authority.rsplit('@').next().unwrap_or_default().as_bytes();
        let head = [method, b"\n", path, b"\n", host, b"\n", header_lines].concat().into();
        Self {
            head,
            version: parts.version,
            is_https: false,
            body: Bytes::new(),
            body_size: 0,
            body_hash: 0,
            content_hash: None,
        }
    }

    /// Records a request with the headers of `parts`, whose names are lower case. It has no body yet.
    pub fn from_parts(parts: &Parts) -> Self {
        let mut header_lines = Vec::with_capacity(Self::compute_head_size(parts));
        for (name, value) in &parts.headers {
            for part in [name.as_str().as_bytes(), b":", value.as_bytes(), b"\n"] {
                header_lines.extend_from_slice(part);
            }
        }
        Self::from_header_lines(parts, &header_lines)
    }

    pub fn with_body(self, body: Bytes) -> Self {
        Self { body_size: body.len(), body_hash: hash_bytes(&body), body, ..self }
    }

    /// Returns the size of the method, path and headers of `parts`, as `--max-headers` counts it.
    pub fn compute_head_size(parts: &Parts) -> usize {
        let path_size = parts.uri.path_and_query().map_or(0, |path| path.as_str().len());
        let header_size: usize =
            parts.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        let separator_count = 2 * (parts.headers.len() + 1);
        parts.method.as_str().len() + path_size + header_size + separator_count
    }

    pub fn get_head_size(&self) -> usize {
        self.head.len()
    }

    pub fn get_method(&self) -> Cow<'_, str> {
        self.get_field(0)
    }

    pub fn get_path(&self) -> Cow<'_, str> {
        self.get_field(1)
    }

    /// Returns the host and port of the request's target, or else its `Host` header.
    pub fn get_authority(&self) -> Cow<'_, str> {
        let authority = self.get_field(2);
        if authority.is_empty() {
            return self.get_header(&http::header::HOST).unwrap_or_default().into();
        }
        authority
    }

    pub fn get_header(&self, name: &HeaderName) -> Option<&str> {
        let name = name.as_str().as_bytes();
        let (_, value) =
            self.iter_headers().find(|(candidate, _)| candidate.eq_ignore_ascii_case(name))?;
        str::from_utf8(value).ok()
    }

    pub fn to_header_map(&self) -> HeaderMap {
        let parse_header = |(name, value)| {
            Some((HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(value).ok()?))
        };
        self.iter_headers().filter_map(parse_header).collect()
    }

    /// Returns the headers in the order of their arrival.
    pub fn list_headers(&self) -> Vec<v1::Header> {
        self.iter_headers().map(|(name, value)| v1::Header::from_original(name, value)).collect()
    }

    /// Returns the sender's own number for this attempt, from `x-attempt`.
    pub fn parse_attempt_header(&self) -> Option<u32> {
        self.get_header(&ATTEMPT)?.parse().ok()
    }

    /// Returns `None` if the body has been evicted.
    pub fn get_complete_body(&self) -> Option<&Bytes> {
        (self.body.len() == self.body_size).then_some(&self.body)
    }

    fn iter_lines(&self) -> impl Iterator<Item = &[u8]> {
        self.head.split(|byte| *byte == b'\n')
    }

    fn get_field(&self, index: usize) -> Cow<'_, str> {
        String::from_utf8_lossy(self.iter_lines().nth(index).unwrap_or_default())
    }

    fn iter_headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.iter_lines().skip(FIELD_COUNT).filter_map(|line| {
            let colon_index = line.iter().position(|byte| *byte == b':')?;
            Some((&line[..colon_index], line[colon_index + 1..].trim_ascii()))
        })
    }
}
