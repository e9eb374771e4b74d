//! Converts messages between JSON and binary protobuf, in bounded memory.

use bytes::Bytes;
use hookproof_proto::{ValidationError, limits::KIB};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use prost::Message;
use prost_reflect::DynamicMessage;
use serde_json::json;
use tokio::{sync::Semaphore, task::spawn_blocking};
use tonic::Status;

use super::http_call::{TRACES_METHOD, Target};

/// A value of 3 bytes can decode into hundreds, so values are counted before they are decoded.
const MAX_JSON_VALUES: usize = 500_000;
/// A larger message is converted on a blocking thread, because a stall of the runtime would
/// distort arrival times.
const MAX_INLINE_BYTES: usize = 16 * KIB;
/// Limits how many larger messages are in their decoded form at once.
static CONVERSION_SLOTS: Semaphore = Semaphore::const_new(2);

pub(super) async fn decode_request(target: &Target, json: Bytes) -> Result<Bytes, Status> {
    let target = target.clone();
    run_conversion(json.len(), move || convert_to_binary(&target, &json)).await
}

pub(super) async fn encode_response(target: &Target, message: Bytes) -> Result<Bytes, Status> {
    let target = target.clone();
    run_conversion(message.len(), move || {
        convert_to_json(&target, message).map_err(|error| {
            Status::internal(format!("cannot convert the response to JSON: {error}"))
        })
    })
    .await
}

async fn run_conversion(
    input_bytes: usize,
    convert: impl FnOnce() -> Result<Vec<u8>, Status> + Send + 'static,
) -> Result<Bytes, Status> {
    if input_bytes <= MAX_INLINE_BYTES {
        return convert().map(Bytes::from);
    }
    let slot = CONVERSION_SLOTS.acquire().await;
    let task = spawn_blocking(move || {
        // The task owns the slot, because it continues if the call is cancelled.
        let _slot = slot;
        convert().map(Bytes::from)
    });
    task.await.map_err(|error| Status::cancelled(error.to_string()))?
}

fn convert_to_binary(target: &Target, json: &[u8]) -> Result<Vec<u8>, Status> {
    match target {
        Target::Method(method) => {
            let input = method.input();
            check_value_count(input.name(), json)?;
            let mut deserializer = serde_json::Deserializer::from_slice(json);
            // An unknown field is an error, because a misspelled expectation would otherwise pass.
            DynamicMessage::deserialize(input.clone(), &mut deserializer)
                .and_then(|message| deserializer.end().map(|()| message.encode_to_vec()))
                .map_err(|error| build_parse_status(input.name(), &error))
        }
        // OTLP's JSON differs from protobuf's mapping: its ids are hex.
        Target::Otlp(TRACES_METHOD) => {
            let name = "ExportTraceServiceRequest";
            check_value_count(name, json)?;
            serde_json::from_slice::<ExportTraceServiceRequest>(json)
                .map(|export| export.encode_to_vec())
                .map_err(|error| build_parse_status(name, &error))
        }
        // Metrics and logs are discarded.
        _ => Ok(Vec::new()),
    }
}

fn convert_to_json(target: &Target, message: Bytes) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    if let Target::Method(method) = target {
        return Ok(serde_json::to_vec(&DynamicMessage::decode(method.output(), message)?)?);
    }
    let response = match ExportTraceServiceResponse::decode(message)?.partial_success {
        Some(partial) => json!({"partialSuccess": {
            "rejectedSpans": partial.rejected_spans.to_string(),
            "errorMessage": partial.error_message,
        }}),
        None => json!({}),
    };
    Ok(serde_json::to_vec(&response)?)
}

fn check_value_count(message_name: &str, json: &[u8]) -> Result<(), ValidationError> {
    if json.len() <= MAX_JSON_VALUES || count_values(json) <= MAX_JSON_VALUES {
        return Ok(());
    }
    let problem = format!(
        "more than {MAX_JSON_VALUES} JSON values is over the limit; split the request, or send \
         binary protobuf"
    );
    Err(ValidationError::over_limit(message_name, problem))
}

/// Counts the values in the arrays and objects of `json`, and one for each that is empty.
fn count_values(json: &[u8]) -> usize {
    let (mut value_count, mut is_in_string) = (0, false);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b'{' | b'[' | b',' if !is_in_string => value_count += 1,
            _ => {}
        }
    }
    value_count
}

/// serde quotes a string that has the wrong type. It may be a secret, so it is removed.
fn build_parse_status(message_name: &str, error: &serde_json::Error) -> Status {
    let text = error.to_string();
    let problem = match (text.split_once(": string \""), text.rsplit_once("\", expected ")) {
        (Some((start, _)), Some((_, end))) => format!("{start}: string, expected {end}"),
        _ => text,
    };
    let hint = if problem.starts_with("failed to parse duration") {
        "; write a duration in seconds, such as \"0.1s\""
    } else if problem.contains("base64") {
        "; write bytes as a base64 string, such as \"e30=\" for {}"
    } else {
        ""
    };
    ValidationError::new(message_name, problem + hint).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_counted_outside_strings_only() {
        for (json, expected_count) in
            [(r#"{"a":[1,2,{}]}"#, 5), (r#"["{[,"]"#, 1), (r#"["\",","\\",1]"#, 3)]
        {
            assert_eq!(count_values(json.as_bytes()), expected_count, "{json}");
        }
    }
}
