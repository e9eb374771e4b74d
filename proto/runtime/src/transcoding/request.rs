//! Converts the request of an HTTP call to a gRPC request.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use hookproof_proto::{ValidationError, time::MAX_DURATION};
use http::{HeaderMap, HeaderValue, Request, Uri, header};
use http_body::Frame;
use http_body_util::StreamBody;
use tonic::{Status, body::Body};

use super::{
    error::build_unknown_method_status,
    http_call::{Framing, HttpCall, Target},
    json,
};
use crate::{
    request_body::RequestBody,
    request_limit::{BodyFormat, Permit, RequestLimiter, build_encoding_status, build_prefix},
};

const TIMEOUT_HEADER: &str = "connect-timeout-ms";

pub fn parse_connect_timeout(headers: &HeaderMap) -> Result<Option<Duration>, Status> {
    let Some(value) = headers.get(TIMEOUT_HEADER) else { return Ok(None) };
    match value.to_str().ok().and_then(|text| text.parse().ok()) {
        Some(millis) => Ok(Some(Duration::from_millis(millis).min(MAX_DURATION))),
        None => {
            Err(ValidationError::new(TIMEOUT_HEADER, "give a whole number of milliseconds").into())
        }
    }
}

impl HttpCall {
    /// Does for this call what `RequestLimiter::admit_request` does for a gRPC call.
    pub async fn convert_request(
        &self,
        mut request: Request<RequestBody>,
        limiter: &RequestLimiter,
    ) -> Result<(Request<Body>, Option<Permit>), Status> {
        match self.target {
            Target::Unknown => return Err(build_unknown_method_status()),
            Target::Otlp(path) => *request.uri_mut() = Uri::from_static(path),
            Target::Method(_) | Target::Reflection => {}
        }
        let has_prefix = self.framing == Framing::Envelopes;
        let headers = request.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.remove("grpc-encoding");
        let encoding_header =
            if has_prefix { "connect-content-encoding" } else { "content-encoding" };
        let is_gzip = match headers.get(encoding_header).map(HeaderValue::as_bytes) {
            None | Some(b"identity") => false,
            Some(b"gzip") => true,
            Some(other) => return Err(build_encoding_status(encoding_header, other)),
        };
        if matches!(self.target, Target::Reflection) {
            // Connect's binary envelopes are identical to gRPC's messages.
            if is_gzip {
                headers.insert("grpc-encoding", HeaderValue::from_static("gzip"));
            }
            return limiter.admit_request(request).await;
        }

        let (parts, body) = request.into_parts();
        let format = BodyFormat { has_prefix, is_gzip };
        let (mut message, permit) =
            limiter.read_single_message(parts.uri.path(), body, format).await?;
        if self.is_json {
            message = json::decode_request(&self.target, message).await?;
        }
        let prefix = Bytes::copy_from_slice(&build_prefix(0, message.len()));
        let frames = [prefix, message].map(|data| Ok::<_, Status>(Frame::data(data)));
        let body = Body::new(StreamBody::new(stream::iter(frames)));
        Ok((Request::from_parts(parts, body), Some(permit)))
    }
}
