//! Identifies the method and the message format of a request that is not gRPC.

use std::sync::LazyLock;

use http::{HeaderMap, Request, header};
use prost_reflect::{DescriptorPool, MethodDescriptor};

const REFLECTION_PATH: &str = "/grpc.reflection.";
pub const TRACES_METHOD: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const METRICS_METHOD: &str = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export";
const LOGS_METHOD: &str = "/opentelemetry.proto.collector.logs.v1.LogsService/Export";

/// The API, health checks and error details.
pub(super) static DESCRIPTOR_POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let mut pool = DescriptorPool::global();
    for descriptors in [
        hookproof_proto::DESCRIPTORS,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
        tonic_types::pb::FILE_DESCRIPTOR_SET,
    ] {
        pool.decode_file_descriptor_set(descriptors).expect("the descriptors are valid");
    }
    pool
});

#[derive(Clone)]
pub struct HttpCall {
    pub(super) target: Target,
    pub(super) framing: Framing,
    /// Otherwise the messages are binary protobuf.
    pub(super) is_json: bool,
}

#[derive(Clone)]
pub(super) enum Target {
    Method(MethodDescriptor),
    /// A bidirectional stream, which is supported only with binary messages.
    Reflection,
    /// The path of the gRPC method that takes the same signal.
    Otlp(&'static str),
    Unknown,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Framing {
    /// Each body is one message.
    Unary,
    /// Connect's streaming format: each message follows a flags byte and its length.
    Envelopes,
    /// The request is one message, and the response has one on each line. This extends Connect,
    /// whose envelopes a shell can neither write nor read with ease.
    Lines,
}

impl HttpCall {
    /// Returns `None` if the content type is not one that the requested path supports.
    pub fn from_request<B>(request: &Request<B>) -> Option<Self> {
        let media_type = get_media_type(request.headers());
        let has_type = |expected: &str| media_type.eq_ignore_ascii_case(expected.as_bytes());
        let is_json = has_type("application/json") || has_type("application/connect+json");
        let has_envelopes =
            has_type("application/connect+json") || has_type("application/connect+proto");
        let is_binary = has_type("application/proto") || has_type("application/x-protobuf");
        if !(is_json || has_envelopes || is_binary) {
            return None;
        }
        let target = resolve_target(request.uri().path());
        let is_stream = match &target {
            Target::Method(method) => method.is_server_streaming(),
            Target::Reflection if is_json => return None,
            Target::Reflection => true,
            Target::Otlp(_) => false,
            Target::Unknown => has_envelopes,
        };
        let framing = match (is_stream, has_envelopes) {
            (false, false) => Framing::Unary,
            (true, true) => Framing::Envelopes,
            (true, false) if is_json => Framing::Lines,
            _ => return None,
        };
        Some(Self { target, framing, is_json })
    }

    /// Returns the content type of a successful response.
    pub(super) fn get_response_type(&self) -> &'static str {
        match (self.framing, self.is_json) {
            (Framing::Unary, true) => "application/json",
            (Framing::Unary, false) if matches!(self.target, Target::Otlp(_)) => {
                "application/x-protobuf"
            }
            (Framing::Unary, false) => "application/proto",
            (Framing::Envelopes, true) => "application/connect+json",
            (Framing::Envelopes, false) => "application/connect+proto",
            (Framing::Lines, _) => "application/jsonl",
        }
    }
}

/// Returns the content type without its parameters.
pub fn get_media_type(headers: &HeaderMap) -> &[u8] {
    let value = headers.get(header::CONTENT_TYPE).map_or(&b""[..], |value| value.as_bytes());
    value.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii()
}

fn resolve_target(path: &str) -> Target {
    match path {
        // An HTTP exporter appends no path to OTEL_EXPORTER_OTLP_TRACES_ENDPOINT, and some gRPC
        // exporters reject a path in it. With "/", one value serves both.
        "/v1/traces" | "/" => Target::Otlp(TRACES_METHOD),
        "/v1/metrics" => Target::Otlp(METRICS_METHOD),
        "/v1/logs" => Target::Otlp(LOGS_METHOD),
        _ if path.starts_with(REFLECTION_PATH) => Target::Reflection,
        _ => find_method(path).map_or(Target::Unknown, Target::Method),
    }
}

fn find_method(path: &str) -> Option<MethodDescriptor> {
    let (service, name) = path.strip_prefix('/')?.split_once('/')?;
    DESCRIPTOR_POOL.get_service_by_name(service)?.methods().find(|method| method.name() == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_method_takes_json_and_no_type_that_a_web_page_can_send() {
        let methods: Vec<_> = DESCRIPTOR_POOL
            .services()
            .flat_map(|service| service.methods().collect::<Vec<_>>())
            .collect();
        assert!(methods.iter().any(|method| method.name() == "Enqueue"));
        for method in methods {
            // `convert_request` reads only one JSON message.
            assert!(!method.is_client_streaming(), "{}", method.full_name());
            let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
            for (content_type, is_accepted) in [
                ("Application/JSON; charset=utf-8", true),
                ("application/proto", !method.is_server_streaming()),
                ("application/connect+json", method.is_server_streaming()),
                ("application/connect+proto", method.is_server_streaming()),
                ("text/plain; application/json", false),
                ("application/x-www-form-urlencoded", false),
                ("multipart/form-data", false),
                ("", false),
            ] {
                let request = Request::post(&path).header("content-type", content_type);
                let call = HttpCall::from_request(&request.body(()).unwrap());
                assert_eq!(call.is_some(), is_accepted, "{path} {content_type}");
                assert!(call.is_none_or(|call| matches!(call.target, Target::Method(_))));
            }
        }
    }
}
