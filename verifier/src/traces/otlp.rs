//! Decodes an OTLP trace export one span at a time, and converts each span to the API's form.

use std::time::{Duration, UNIX_EPOCH};

use bytes::{Buf, Bytes};
use hookproof_proto::{limits::KIB, time, v1};
use opentelemetry_proto::tonic::{
    collector::trace::v1::{ExportTracePartialSuccess, ExportTraceServiceResponse},
    common::v1::{AnyValue, KeyValue, any_value},
    resource::v1::Resource,
    trace::v1::{Span, span::Link, status::StatusCode},
};
use prost::{DecodeError, Message, encoding};
use serde_json::Value;

use super::{ids::TraceId, store::TraceStore};

const MAX_SPAN_BYTES: usize = 256 * KIB;
const MAX_TEXT_BYTES: usize = 4 * KIB;
/// The maximum number of attributes of a span, and of its links.
const MAX_LIST_ITEMS: usize = 128;
const SPAN_ID_BYTES: usize = 8;
const EXCEPTION_ATTRIBUTES: [&str; 3] =
    ["exception.type", "exception.message", "exception.stacktrace"];

/// Field numbers in `ExportTraceServiceRequest`, `ResourceSpans` and `ScopeSpans`.
const RESOURCE_SPANS_FIELD: u32 = 1;
const RESOURCE_FIELD: u32 = 1;
const SCOPE_SPANS_FIELD: u32 = 2;
const SPANS_FIELD: u32 = 2;

/// Stores the spans of an encoded export. Spans before a decoding error remain stored.
pub fn ingest_export(
    store: &TraceStore,
    export: Bytes,
) -> Result<ExportTraceServiceResponse, DecodeError> {
    let mut rejected_spans = 0;
    let result = visit_field(export, RESOURCE_SPANS_FIELD, |resource_spans| {
        let service = decode_service_name(resource_spans.clone())?;
        visit_field(resource_spans, SCOPE_SPANS_FIELD, |scope_spans| {
            visit_field(scope_spans, SPANS_FIELD, |span| {
                match decode_bounded(span)?.and_then(|span| convert_span(span, &service)) {
                    Some((trace_id, span)) => store.insert_span(trace_id, &span),
                    None => rejected_spans += 1,
                }
                Ok(())
            })
        })
    });
    store.notify_readers();
    result?;
    let partial_success = (rejected_spans > 0).then(|| ExportTracePartialSuccess {
        rejected_spans,
        error_message: format!(
            "a span needs a trace id of 16 bytes and a span id of {SPAN_ID_BYTES}, and may have \
             {MAX_SPAN_BYTES} bytes"
        ),
    });
    Ok(ExportTraceServiceResponse { partial_success })
}

/// Calls `visit` with each embedded message in the field `field_number` of an encoded `message`.
fn visit_field(
    mut message: Bytes,
    field_number: u32,
    mut visit: impl FnMut(Bytes) -> Result<(), DecodeError>,
) -> Result<(), DecodeError> {
    while message.has_remaining() {
        let (tag, wire_type) = encoding::decode_key(&mut message)?;
        if tag == field_number {
            let mut field = Bytes::new();
            encoding::bytes::merge(wire_type, &mut field, &mut message, Default::default())?;
            visit(field)?;
        } else {
            encoding::skip_field(wire_type, tag, &mut message, Default::default())?;
        }
    }
    Ok(())
}

/// Returns `None` for a message of more than `MAX_SPAN_BYTES`.
fn decode_bounded<M: Message + Default>(bytes: Bytes) -> Result<Option<M>, DecodeError> {
    if bytes.len() > MAX_SPAN_BYTES {
        return Ok(None);
    }
    M::decode(bytes).map(Some)
}

fn decode_service_name(resource_spans: Bytes) -> Result<String, DecodeError> {
    let mut service = String::new();
    visit_field(resource_spans, RESOURCE_FIELD, |resource| {
        let attributes = decode_bounded::<Resource>(resource)?.unwrap_or_default().attributes;
        let name = attributes.into_iter().find(|attribute| attribute.key == "service.name");
        service = name.map(|name| format_value(name.value)).unwrap_or_default();
        Ok(())
    })?;
    Ok(service)
}

/// Returns `None` if the trace id or the span id has the wrong length.
fn convert_span(span: Span, service: &str) -> Option<(TraceId, v1::Span)> {
    let trace_id = TraceId(span.trace_id.try_into().ok()?);
    if span.span_id.len() != SPAN_ID_BYTES {
        return None;
    }
    let status = span.status.unwrap_or_default();
    let convert_link = |link: Link| v1::SpanLink {
        trace_id: format_id(&link.trace_id),
        span_id: format_id(&link.span_id),
    };
    let convert_attribute = |KeyValue { key, value, .. }| (truncate_text(key), format_value(value));
    let attributes = span.attributes.into_iter().take(MAX_LIST_ITEMS);
    // The API's span has no events, so the last recorded exception becomes attributes.
    let exception = span.events.into_iter().rfind(|event| event.name == "exception");
    let exception_attributes = exception
        .into_iter()
        .flat_map(|event| event.attributes)
        .filter(|attribute| EXCEPTION_ATTRIBUTES.contains(&attribute.key.as_str()));
    let duration_nanos = span.end_time_unix_nano.saturating_sub(span.start_time_unix_nano);
    let converted = v1::Span {
        span_id: format_id(&span.span_id),
        parent_span_id: format_id(&span.parent_span_id),
        name: truncate_text(span.name),
        service: service.into(),
        kind: v1::SpanKind::try_from(span.kind).unwrap_or_default().into(),
        start_time: Some((UNIX_EPOCH + Duration::from_nanos(span.start_time_unix_nano)).into()),
        duration: Some(time::to_proto(Duration::from_nanos(duration_nanos))),
        attributes: exception_attributes.chain(attributes).map(convert_attribute).collect(),
        failed: status.code() == StatusCode::Error,
        status_message: truncate_text(status.message),
        links: span.links.into_iter().take(MAX_LIST_ITEMS).map(convert_link).collect(),
        depth: 0,
    };
    Some((trace_id, converted))
}

/// Formats an unvalidated id as hex, truncated to the length of a trace id.
fn format_id(bytes: &[u8]) -> String {
    hex::encode(&bytes[..bytes.len().min(size_of::<TraceId>())])
}

fn truncate_text(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
    text
}

/// Returns a string unquoted, and any other value as JSON.
fn format_value(value: Option<AnyValue>) -> String {
    truncate_text(match to_json(value) {
        Value::String(text) => text,
        other => other.to_string(),
    })
}

fn to_json(value: Option<AnyValue>) -> Value {
    use any_value::Value::*;
    match value.and_then(|value| value.value) {
        Some(StringValue(text)) => text.into(),
        Some(BoolValue(flag)) => flag.into(),
        Some(IntValue(number)) => number.into(),
        Some(DoubleValue(number)) => number.into(),
        Some(BytesValue(bytes)) => hex::encode(bytes).into(),
        Some(ArrayValue(array)) => array.values.into_iter().map(Some).map(to_json).collect(),
        Some(KvlistValue(list)) => {
            list.values.into_iter().map(|pair| (pair.key, to_json(pair.value))).collect()
        }
        _ => Value::Null,
    }
}
