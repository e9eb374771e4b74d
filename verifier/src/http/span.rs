//! The server span of a webhook request.

use hookproof_proto::v1::{Fault, SignatureCheck};
use hookproof_runtime::telemetry::{self, Telemetry};
use http::{Version, request::Parts};
use tracing::{Span, field::Empty};

const KNOWN_METHODS: [&str; 8] =
    ["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS", "PATCH", "TRACE"];

/// Returns a disabled span unless the request continues a sampled trace. The path and query are
/// omitted, because they can contain secrets.
pub fn start_request_span(telemetry: &Telemetry, request: &Parts, scheme: &'static str) -> Span {
    let Some(parent) = telemetry.get_traced_parent(&request.headers) else {
        return Span::none();
    };
    let method = KNOWN_METHODS.into_iter().find(|method| request.method == *method);
    let span = tracing::info_span!(
        "request",
        otel.name = method.unwrap_or("HTTP"),
        otel.kind = "server",
        otel.status_code = Empty,
        http.request.method = method.unwrap_or("_OTHER"),
        http.response.status_code = Empty,
        url.scheme = scheme,
        network.protocol.version = match request.version {
            Version::HTTP_10 => "1.0",
            Version::HTTP_2 => "2",
            _ => "1.1",
        },
        "error.type" = Empty,
        hookproof.event.id = Empty,
        hookproof.attempt.number = Empty,
        hookproof.signature = Empty,
        hookproof.fault = Empty,
        trace_id = %parent.trace_id(),
    );
    telemetry::set_parent(&span, parent);
    span
}

pub fn annotate_arrival(span: &Span, event_id: &str, number: u32, signature: SignatureCheck) {
    if span.is_disabled() {
        return;
    }
    span.record("hookproof.event.id", event_id);
    span.record("hookproof.attempt.number", i64::from(number));
    if signature != SignatureCheck::Unspecified {
        span.record("hookproof.signature", signature.to_keyword());
    }
}

/// `status` is 0 if none is sent.
pub fn annotate_response(span: &Span, status: u16, fault: Fault) {
    if span.is_disabled() {
        return;
    }
    if status > 0 {
        span.record("http.response.status_code", i64::from(status));
    }
    if fault != Fault::Unspecified {
        span.record("hookproof.fault", fault.to_keyword());
        annotate_error(span, &fault.to_keyword());
    } else if status >= 500 {
        annotate_error(span, &status.to_string());
    }
}

pub fn annotate_error(span: &Span, error_type: &str) {
    span.record("error.type", error_type).record("otel.status_code", "error");
}
