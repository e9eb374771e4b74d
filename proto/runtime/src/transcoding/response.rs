//! Converts a gRPC response to the response of an HTTP call.

use async_stream::stream;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use serde_json::json;
use tonic::{Code, Status, body::Body};

use super::{
    error::{
        build_unknown_method_status, encode_otlp_error, format_connect_error, select_http_status,
    },
    http_call::{Framing, HttpCall, Target},
    json,
};
use crate::request_limit::{MESSAGE_PREFIX_BYTES, build_prefix, parse_length};

/// The flag of the last envelope of a Connect stream, which has the stream's error, if any.
const END_STREAM_FLAG: u8 = 2;

impl HttpCall {
    /// Keeps the extensions of `response`, which include its memory reservation.
    pub async fn convert_response(self, response: Response<Body>) -> Response<Body> {
        let (parts, body) = response.into_parts();
        let reader = ResponseReader { body, buffer: Bytes::new() };
        let mut response = match (self.framing, check_status(&parts.headers)) {
            (Framing::Unary | Framing::Lines, Err(status)) => self.build_error_response(&status),
            (Framing::Unary, Ok(())) => match self.read_only_message(reader).await {
                Ok(message) => build_full_response(self.get_response_type(), message),
                Err(status) => self.build_error_response(&status),
            },
            (_, head_result) => self.build_stream_response(head_result, reader),
        };
        *response.extensions_mut() = parts.extensions;
        response
    }

    async fn read_message(&self, reader: &mut ResponseReader) -> Result<Option<Bytes>, Status> {
        match reader.read_message().await? {
            Some(message) if self.is_json => {
                json::encode_response(&self.target, message).await.map(Some)
            }
            message => Ok(message),
        }
    }

    /// Does not read the trailers. They cannot report a failure of the handler after its only
    /// message, and a deadline that expires during the conversion must not discard that message.
    async fn read_only_message(&self, mut reader: ResponseReader) -> Result<Bytes, Status> {
        let message = self.read_message(&mut reader).await?;
        message.ok_or_else(|| Status::internal("the response has no message"))
    }

    fn build_stream_response(
        self,
        head_result: Result<(), Status>,
        mut reader: ResponseReader,
    ) -> Response<Body> {
        let content_type = self.get_response_type();
        let frames = stream! {
            let mut error = head_result.err();
            while error.is_none() {
                match self.read_message(&mut reader).await {
                    Ok(Some(message)) => yield Ok::<_, Status>(self.build_frame(0, &message)),
                    Ok(None) => break,
                    Err(status) => error = Some(status),
                }
            }
            let end_message = match error {
                Some(status) => Some(json!({"error": format_connect_error(&status)})),
                None => (self.framing == Framing::Envelopes).then(|| json!({})),
            };
            if let Some(message) = end_message {
                yield Ok(self.build_frame(END_STREAM_FLAG, message.to_string().as_bytes()));
            }
        };
        build_response(content_type, Body::new(StreamBody::new(frames)))
    }

    fn build_frame(&self, flags: u8, message: &[u8]) -> Frame<Bytes> {
        let data = match self.framing {
            Framing::Envelopes => [&build_prefix(flags, message.len())[..], message].concat(),
            _ => [message, b"\n"].concat(),
        };
        Frame::data(data.into())
    }

    fn build_error_response(&self, status: &Status) -> Response<Body> {
        let is_otlp = matches!(self.target, Target::Otlp(_));
        let mut response = if is_otlp {
            let body = encode_otlp_error(status, self.is_json);
            build_full_response(self.get_response_type(), body.into())
        } else {
            build_full_response("application/json", format_connect_error(status).to_string().into())
        };
        *response.status_mut() = select_http_status(status, is_otlp);
        if response.status() == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static("Bearer");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    }
}

fn build_response(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn build_full_response(content_type: &'static str, content: Bytes) -> Response<Body> {
    let length = content.len();
    let mut response = build_response(content_type, Body::new(Full::new(content)));
    response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
    response
}

/// Returns the error in a gRPC response's headers or trailers.
fn check_status(headers: &HeaderMap) -> Result<(), Status> {
    match Status::from_header_map(headers) {
        // tonic's router gives no message for a service that only the other daemon has.
        Some(status) if status.code() == Code::Unimplemented && status.message().is_empty() => {
            Err(build_unknown_method_status())
        }
        Some(status) if status.code() != Code::Ok => Err(status),
        _ => Ok(()),
    }
}

/// Splits the body of a gRPC response into its messages.
struct ResponseReader {
    body: Body,
    buffer: Bytes,
}

impl ResponseReader {
    /// Returns `None` after the last message of a successful call.
    async fn read_message(&mut self) -> Result<Option<Bytes>, Status> {
        loop {
            if let Some(length) = parse_length(&self.buffer)
                && self.buffer.len() >= MESSAGE_PREFIX_BYTES + length
            {
                let message = self.buffer.split_to(MESSAGE_PREFIX_BYTES + length);
                return Ok(Some(message.slice(MESSAGE_PREFIX_BYTES..)));
            }
            let Some(frame) = self.body.frame().await.transpose()? else { return Ok(None) };
            match frame.into_data() {
                Ok(data) if self.buffer.is_empty() => self.buffer = data,
                Ok(data) => self.buffer = [&self.buffer[..], &data].concat().into(),
                Err(frame) => {
                    return frame.trailers_ref().map_or(Ok(()), check_status).map(|()| None);
                }
            }
        }
    }
}
