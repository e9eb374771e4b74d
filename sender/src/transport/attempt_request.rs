//! Signs and encodes the request of one attempt. The attempt then holds only these bytes, which
//! are much smaller than its parsed headers.

use std::time::SystemTime;

use bytes::Bytes;
use hookproof_proto::{
    ValidationError,
    signing::{Message, RequestChanges, to_unix_seconds},
};
use hookproof_runtime::telemetry;
use http::{HeaderMap, HeaderValue, header};
use opentelemetry::trace::SpanContext;
use url::Url;

use super::{
    request_encoder::{encode_head, route_request},
    signed_headers::{build_unsigned_headers, sign_request},
};
use crate::parsed_config::ParsedConfig;

/// The values that identify an attempt to its receiver.
pub struct AttemptName<'a> {
    pub event_id: &'a str,
    pub number: u32,
    pub span_context: Option<SpanContext>,
}

pub struct EncodedRequest {
    pub url: Url,
    pub head: Bytes,
    pub body: Bytes,
    /// Whether its Connection header asks the receiver to close the connection.
    pub closes_connection: bool,
}

impl EncodedRequest {
    /// Signs with the current time.
    pub fn new(
        config: &ParsedConfig,
        attempt: AttemptName<'_>,
        payload: Bytes,
        proxy: Option<&Url>,
    ) -> Result<Self, ValidationError> {
        let timestamp = to_unix_seconds(SystemTime::now()).to_string();
        let message = Message { id: attempt.event_id, timestamp: &timestamp, body: &payload };
        let mut headers = build_unsigned_headers(config, attempt.event_id, attempt.number)?;
        let RequestChanges { url, body } = sign_request(config, message, &mut headers)?;
        if let Some(span_context) = &attempt.span_context {
            telemetry::inject_span_context(span_context, &mut headers);
        }
        let url = url.unwrap_or_else(|| config.url.clone());
        let body = body.map_or(payload, Bytes::from);
        let target = route_request(&url, proxy, &mut headers);
        headers.insert(header::CONTENT_LENGTH, body.len().into());
        // Some firewalls reject a request that has no Accept header.
        headers.entry(header::ACCEPT).or_insert(HeaderValue::from_static("*/*"));
        let head = encode_head("POST", target, &headers).into();
        Ok(Self { url, head, body, closes_connection: has_close_option(&headers) })
    }
}

fn has_close_option(headers: &HeaderMap) -> bool {
    let options = headers.get(header::CONNECTION).and_then(|value| value.to_str().ok());
    options.unwrap_or_default().split(',').any(|option| option.trim().eq_ignore_ascii_case("close"))
}
