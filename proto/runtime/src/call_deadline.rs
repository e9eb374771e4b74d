//! Enforces the timeout of a call, on its handler and on its response stream. A client
//! normally cancels the call itself, but a proxy or a suspended client does not.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use hookproof_proto::{error::build_error_status, time::MAX_DURATION};
use http::{HeaderMap, Response};
use http_body::Frame;
use tokio::time::{Sleep, sleep};
use tonic::{Code, Status, body::Body};

/// Returns `None` if `headers` has no `grpc-timeout`, or a malformed one.
pub fn parse_timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (digits, unit) = text.split_at(text.len().checked_sub(1)?);
    let count: u64 = digits.parse().ok()?;
    let timeout = match unit {
        "H" => Duration::from_secs(count.saturating_mul(3600)),
        "M" => Duration::from_secs(count.saturating_mul(60)),
        "S" => Duration::from_secs(count),
        "m" => Duration::from_millis(count),
        "u" => Duration::from_micros(count),
        "n" => Duration::from_nanos(count),
        _ => return None,
    };
    Some(timeout.min(MAX_DURATION))
}

/// Runs `call`, and ends it or its response stream with `DEADLINE_EXCEEDED` after `timeout`.
pub async fn run_with_timeout(
    timeout: Option<Duration>,
    call: Pin<&mut impl Future<Output = Result<Response<Body>, Status>>>,
) -> Result<Response<Body>, Status> {
    let Some(timeout) = timeout else { return call.await };
    if timeout.is_zero() {
        return Err(build_deadline_status());
    }
    let mut expiry = Box::pin(sleep(timeout));
    let response = tokio::select! {
        biased;
        result = call => result?,
        () = &mut expiry => return Err(build_deadline_status()),
    };
    Ok(response.map(|body| Body::new(DeadlineBody { body, expiry })))
}

fn build_deadline_status() -> Status {
    let message =
        "the call exceeded its grpc-timeout or connect-timeout-ms; give it a later deadline";
    build_error_status(Code::DeadlineExceeded, "DEADLINE_EXCEEDED", message)
}

struct DeadlineBody {
    body: Body,
    expiry: Pin<Box<Sleep>>,
}

impl http_body::Body for DeadlineBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if self.body.is_end_stream() || self.expiry.as_mut().poll(context).is_pending() {
            return Pin::new(&mut self.body).poll_frame(context);
        }
        self.body = Body::empty();
        let mut trailers = HeaderMap::new();
        let result = build_deadline_status().add_header(&mut trailers);
        Poll::Ready(Some(result.map(|()| Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_unit_is_parsed_and_a_malformed_timeout_is_ignored() {
        for (text, expected) in [
            ("2H", Some(Duration::from_hours(2))),
            ("2M", Some(Duration::from_mins(2))),
            ("2S", Some(Duration::from_secs(2))),
            ("2m", Some(Duration::from_millis(2))),
            ("2u", Some(Duration::from_micros(2))),
            ("2n", Some(Duration::from_nanos(2))),
            ("18446744073709551615H", Some(MAX_DURATION)),
            ("", None),
            ("S", None),
            ("2s", None),
            ("-2S", None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("grpc-timeout", text.parse().unwrap());
            assert_eq!(parse_timeout(&headers), expected, "{text}");
        }
    }
}
