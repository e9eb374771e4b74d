//! The response types that the server passes to hyper.

use bytes::Bytes;
use futures_util::stream::BoxStream;
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use http_body::Frame;
use http_body_util::{Either, Full, StreamBody};

/// Makes hyper close the connection, or on HTTP/2 reset the stream.
#[derive(Debug, thiserror::Error)]
#[error("the exchange was aborted deliberately")]
pub struct AbortError;

pub type FrameStream = BoxStream<'static, Result<Frame<Bytes>, AbortError>>;
/// The body is complete, or is the stream of a body fault.
pub type HttpResponse = Response<Either<Full<Bytes>, StreamBody<FrameStream>>>;

pub fn build_text_response(status: StatusCode, message: &str) -> Response<Bytes> {
    let mut response = Response::new(Bytes::from(format!("{message}\n")));
    *response.status_mut() = status;
    let content_type = HeaderValue::from_static("text/plain; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

pub fn to_http_response(response: Response<Bytes>) -> HttpResponse {
    response.map(|body| Either::Left(Full::new(body)))
}
