//! The JSON document to which an inbox's pointers refer: a JSON body, or the fields of a form.

use std::borrow::Cow;

use hookproof_proto::form::{is_json_container, parse_form};
use http::{HeaderMap, header::CONTENT_TYPE};
use serde_json::{Deserializer, Value};

use super::content_encoding::{DecodeError, decode_body};

#[derive(Debug, thiserror::Error)]
pub enum DocumentError {
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error("the body is not JSON: {0}")]
    Syntax(#[from] serde_json::Error),
}

/// Returns the JSON value or the form in `body`, which is decompressed to at most `max_bytes`.
pub fn read_document(
    headers: &HeaderMap,
    body: &[u8],
    max_bytes: usize,
) -> Result<Value, DocumentError> {
    let content = decode_body(headers, body, max_bytes)?;
    // JSON is tried first, because `curl --data` declares a form for any body.
    let read_form = |error| match convert_form(headers, &content, false) {
        Cow::Owned(form) => serde_json::from_slice(&form),
        Cow::Borrowed(_) => Err(error),
    };
    Ok(serde_json::from_slice(&content).or_else(read_form)?)
}

/// Converts a form to the JSON text of an object with its fields, and returns any other `content`
/// unchanged. With `expects_form`, a form needs no `Content-Type`.
pub fn convert_form<'a>(
    headers: &HeaderMap,
    content: &'a [u8],
    expects_form: bool,
) -> Cow<'a, [u8]> {
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let Some(fields) = parse_form(content_type.unwrap_or_default(), content, expects_form) else {
        return Cow::Borrowed(content);
    };
    let object: Value =
        fields.into_iter().map(|(name, value)| (name, parse_field(value))).collect();
    Cow::Owned(object.to_string().into())
}

/// Returns the bytes of a multipart body without the delimiter that is its first line.
pub fn remove_boundary(content: &[u8]) -> Vec<u8> {
    let delimiter = content.split(|byte| *byte == b'\r').next().unwrap_or_default();
    let (mut parts, mut start) = (Vec::with_capacity(content.len()), 0);
    for index in memchr::memmem::find_iter(content, delimiter) {
        parts.extend_from_slice(&content[start..index]);
        start = index + delimiter.len();
    }
    parts.extend_from_slice(&content[start..]);
    parts
}

/// Parses JSON. A sequence of values, as in NDJSON, becomes an array.
pub fn parse_document(json: &[u8]) -> Option<Value> {
    let values: Result<Vec<Value>, _> = Deserializer::from_slice(json).into_iter().collect();
    let mut values = values.ok()?;
    if values.len() > 1 { Some(values.into()) } else { values.pop() }
}

/// A field that holds a JSON object or array becomes that value, and any other a string.
fn parse_field(text: String) -> Value {
    let json = is_json_container(text.as_bytes()).then(|| serde_json::from_str(&text).ok());
    json.flatten().unwrap_or_else(|| text.into())
}
