//! Expresses a gRPC status as an error of Connect or of OTLP over HTTP.

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use hookproof_proto::error::{build_error_status, get_reason};
use http::StatusCode;
use prost::Message;
use prost_reflect::DynamicMessage;
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::http_call::DESCRIPTOR_POOL;

const METHOD_NOT_FOUND: &str = "METHOD_NOT_FOUND";

/// gRPC's name and Connect's HTTP status, at the index of each code's number.
const CODES: [(&str, u16); 17] = [
    ("OK", 200),
    ("CANCELLED", 499),
    ("UNKNOWN", 500),
    ("INVALID_ARGUMENT", 400),
    ("DEADLINE_EXCEEDED", 504),
    ("NOT_FOUND", 404),
    ("ALREADY_EXISTS", 409),
    ("PERMISSION_DENIED", 403),
    ("RESOURCE_EXHAUSTED", 429),
    ("FAILED_PRECONDITION", 400),
    ("ABORTED", 409),
    ("OUT_OF_RANGE", 400),
    ("UNIMPLEMENTED", 501),
    ("INTERNAL", 500),
    ("UNAVAILABLE", 503),
    ("DATA_LOSS", 500),
    ("UNAUTHENTICATED", 401),
];

pub fn get_code_name(code: Code) -> &'static str {
    CODES[code as usize].0
}

pub(super) fn build_unknown_method_status() -> Status {
    let message = "this daemon has no such method; a path looks like \
                   /hookproof.v1.SenderService/Enqueue, and the verifier's port serves \
                   VerifierService, TraceService and /v1/traces";
    build_error_status(Code::Unimplemented, METHOD_NOT_FOUND, message)
}

pub(super) fn select_http_status(status: &Status, is_otlp: bool) -> StatusCode {
    match (status.code(), get_reason(status).as_deref()) {
        (_, Some(METHOD_NOT_FOUND)) => StatusCode::NOT_FOUND,
        // An OTLP exporter would repeat the request after a 429.
        (_, Some("LIMIT_EXCEEDED")) | (Code::OutOfRange, _) if is_otlp => {
            StatusCode::PAYLOAD_TOO_LARGE
        }
        (code, _) => StatusCode::from_u16(CODES[code as usize].1).expect("a status of 3 digits"),
    }
}

pub(super) fn format_connect_error(status: &Status) -> Value {
    let code = match status.code() {
        Code::Cancelled => "canceled".into(),
        code => get_code_name(code).to_lowercase(),
    };
    let details = tonic_types::Status::decode(status.details()).unwrap_or_default().details;
    let details: Vec<_> =
        details.iter().map(|detail| format_detail(&detail.type_url, &detail.value)).collect();
    json!({"code": code, "message": status.message(), "details": details})
}

/// `debug` repeats `value` as JSON, for clients that have no generated code.
fn format_detail(type_url: &str, value: &[u8]) -> Value {
    let name = type_url.rsplit('/').next().unwrap_or_default();
    let message = DESCRIPTOR_POOL
        .get_message_by_name(name)
        .and_then(|descriptor| DynamicMessage::decode(descriptor, value).ok());
    let debug = serde_json::to_value(message).unwrap_or_default();
    json!({"type": name, "value": STANDARD_NO_PAD.encode(value), "debug": debug})
}

/// OTLP's error is a `google.rpc.Status`, in the format of the request.
pub(super) fn encode_otlp_error(status: &Status, is_json: bool) -> Vec<u8> {
    let (code, message) = (status.code() as i32, status.message().to_owned());
    if is_json {
        return json!({"code": code, "message": message}).to_string().into();
    }
    tonic_types::Status { code, message, details: Vec::new() }.encode_to_vec()
}
