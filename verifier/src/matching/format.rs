//! Formats the values of a request or a matcher for a report, with credentials masked.

use hookproof_proto::{
    masking::{MASK, mask_attribute, mask_header},
    text::{escape_controls, quote_text},
};
use serde_json::Value;

const MAX_VALUE_CHARS: usize = 120;
const MAX_DOCUMENT_CHARS: usize = 600;

/// Formats the JSON value at `pointer`.
pub fn format_json_value(pointer: &str, value: &Value) -> String {
    truncate_text(&mask_json(pointer, value).to_string(), MAX_VALUE_CHARS)
}

pub fn format_json_document(document: &Value) -> String {
    truncate_text(&mask_json("", document).to_string(), MAX_DOCUMENT_CHARS)
}

/// Formats a pointer into the body as the subject of a difference.
pub fn format_pointer(pointer: &str) -> String {
    format!("body {}", truncate_text(pointer, MAX_VALUE_CHARS)).trim_end().into()
}

/// Formats the value of a header that a matcher names. A difference is useless without its
/// values, so this masks only the headers whose name or value suggests a credential.
pub fn format_header_value(name: &str, value: &str) -> String {
    if name.contains("sign") || name.contains("hash") {
        return quote_text(mask_header(name, value));
    }
    quote_text(&mask_attribute(name, value))
}

/// A value is masked if a key in its `pointer` suggests a credential.
fn mask_json(pointer: &str, value: &Value) -> Value {
    match value {
        Value::String(text) => mask_attribute(pointer, text).into(),
        Value::Number(_) if mask_attribute(pointer, "") == MASK => MASK.into(),
        Value::Array(items) => {
            items.iter().take(MAX_DOCUMENT_CHARS).map(|item| mask_json(pointer, item)).collect()
        }
        Value::Object(fields) => (fields.iter().take(MAX_DOCUMENT_CHARS))
            .map(|(key, field)| (key, mask_json(&format!("{pointer}/{key}"), field)))
            .collect(),
        Value::Null | Value::Bool(_) | Value::Number(_) => value.clone(),
    }
}

pub fn truncate_text(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => escape_controls(&text[..end]) + "…",
        None => escape_controls(text),
    }
}
