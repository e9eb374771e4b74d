//! Indents JSON. It changes only white space, whereas a parsed value would lose repeated keys, the
//! precision of large numbers and the notation of escapes.

use maud::{Markup, html};
use serde::de::IgnoredAny;

use crate::text::render_exact_text;

/// Without a limit, the output for deeply nested input would be quadratic in its size.
const MAX_INDENT_DEPTH: usize = 24;

/// Returns `None` unless `bytes` is JSON, or the start of JSON if it `is_truncated`.
pub fn render_json(bytes: &[u8], is_truncated: bool) -> Option<Markup> {
    let result = serde_json::from_slice::<IgnoredAny>(bytes);
    if result.is_err_and(|error| !(is_truncated && error.is_eof())) {
        return None;
    }
    let tokens = split_tokens(bytes);
    let mut depth = 0;
    let mut format_separator = |token: &[u8], next: &[u8]| {
        match (token, next) {
            (b"{", b"}") | (b"[", b"]") | (_, b"") => return String::new(),
            (b":", _) => return " ".into(),
            (b"{" | b"[", _) => depth += 1,
            (_, b"}" | b"]") => depth -= 1,
            (b",", _) => {}
            _ => return String::new(),
        }
        format!("\n{}", "  ".repeat(depth.min(MAX_INDENT_DEPTH)))
    };
    Some(html! {
        @for (index, token) in tokens.iter().enumerate() {
            @let next = tokens.get(index + 1).copied().unwrap_or_default();
            @if next == b":" { span .json-key { (render_exact_text(token)) } }
            @else if token[0] == b'"' { span .json-string { (render_exact_text(token)) } }
            @else { (render_exact_text(token)) }
            (format_separator(token, next))
        }
    })
}

/// Splits valid JSON into strings, punctuation and other literals, without the white space.
fn split_tokens(bytes: &[u8]) -> Vec<&[u8]> {
    let is_delimiter = |byte: &u8| b"{}[]:, \t\r\n".contains(byte);
    let mut tokens = Vec::new();
    let mut rest = bytes.trim_ascii_start();
    while let Some(first) = rest.first() {
        let length = match first {
            b'"' => measure_string(rest),
            _ if is_delimiter(first) => 1,
            _ => rest.iter().position(is_delimiter).unwrap_or(rest.len()),
        };
        tokens.push(&rest[..length]);
        rest = rest[length..].trim_ascii_start();
    }
    tokens
}

/// Returns the length of the string at the start of `bytes`, including its quotes.
fn measure_string(bytes: &[u8]) -> usize {
    let mut index = 1;
    while let Some(byte) = bytes.get(index) {
        match byte {
            b'"' => return index + 1,
            b'\\' => index += 2,
            _ => index += 1,
        }
    }
    bytes.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_json(text: &str, is_truncated: bool) -> Option<String> {
        let html = render_json(text.as_bytes(), is_truncated)?.into_string();
        let text: String = html.split(['<', '>']).step_by(2).collect();
        Some(text.replace("&quot;", "\""))
    }

    #[test]
    fn indentation_keeps_every_token() {
        let compact = r#"{"a":12345678901234567890123,"a":[1.10,{},[]],"\u00e9":"x\", {y}"}"#;
        let indented = r#"{
  "a": 12345678901234567890123,
  "a": [
    1.10,
    {},
    []
  ],
  "\u00e9": "x\", {y}"
}"#;
        assert_eq!(format_json(compact, false).unwrap(), indented);
        assert_eq!(format_json(indented, false).unwrap(), indented);
    }

    #[test]
    fn incomplete_json_is_indented_only_if_the_body_was_truncated() {
        assert_eq!(format_json(r#"{"a":"b"#, true).unwrap(), "{\n  \"a\": \"b");
        assert_eq!(format_json(r#"{"a":"b"#, false), None);
        assert_eq!(format_json("{a}", true), None);
    }
}
