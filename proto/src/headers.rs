//! HTTP headers and URLs as the API carries them.

use std::collections::BTreeMap;

use http::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

use crate::{error::ValidationError, text::quote_text, v1};

pub const EVENT_ID: HeaderName = HeaderName::from_static("x-event-id");
pub const ATTEMPT: HeaderName = HeaderName::from_static("x-attempt");
pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
pub const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");

/// More distinct names than this would not fit in a `HeaderMap`.
const MAX_HEADER_COUNT: usize = 10_000;

pub fn parse_name(field: &str, name: &str) -> Result<HeaderName, ValidationError> {
    name.parse().map_err(|_| {
        ValidationError::new(field, format!("{} is not a header name", quote_text(name)))
    })
}

/// Errors never show a value, which may be a credential.
pub fn parse(
    field: &str,
    headers: &BTreeMap<String, String>,
) -> Result<HeaderMap, ValidationError> {
    if headers.len() > MAX_HEADER_COUNT {
        return Err(ValidationError::new(field, format!("more than {MAX_HEADER_COUNT} headers")));
    }
    let mut parsed = HeaderMap::with_capacity(headers.len());
    for (name, value) in headers {
        let value = HeaderValue::from_bytes(value.as_bytes()).map_err(|_| {
            let name = quote_text(name);
            ValidationError::new(
                field,
                format!("the value of {name} has a line break or control character"),
            )
        })?;
        parsed.append(parse_name(field, name)?, value);
    }
    Ok(parsed)
}

impl v1::Header {
    /// Converts a header as it arrived, without loss.
    pub fn from_original(name: &[u8], value: &[u8]) -> Self {
        let original_name = String::from_utf8_lossy(name);
        let mut header = Self {
            name: original_name.to_ascii_lowercase(),
            value: String::from_utf8_lossy(value).into_owned(),
            ..Self::default()
        };
        if header.name != original_name {
            header.original_name = original_name.into_owned();
        }
        if header.value.as_bytes() != value {
            header.original_value = value.to_vec().into();
        }
        header
    }

    pub fn get_original_name(&self) -> &str {
        if self.original_name.is_empty() { &self.name } else { &self.original_name }
    }

    pub fn get_original_value(&self) -> &[u8] {
        if self.original_value.is_empty() { self.value.as_bytes() } else { &self.original_value }
    }
}

/// Converts recorded headers, with repeated names kept. Skips a header that is not valid HTTP.
pub fn from_proto(recorded: &[v1::Header]) -> HeaderMap {
    let parse_header = |header: &v1::Header| {
        Some((
            header.name.parse::<HeaderName>().ok()?,
            HeaderValue::from_bytes(header.get_original_value()).ok()?,
        ))
    };
    recorded.iter().filter_map(parse_header).collect()
}

pub fn to_proto(headers: &HeaderMap) -> Vec<v1::Header> {
    headers
        .iter()
        .map(|(name, value)| v1::Header {
            name: name.as_str().to_owned(),
            value: String::from_utf8_lossy(value.as_bytes()).into_owned(),
            ..Default::default()
        })
        .collect()
}

/// Parses an http or https URL. Errors show at most its scheme, since the rest may be secret.
pub fn parse_url(field: &str, text: &str) -> Result<Url, ValidationError> {
    let build_error = |problem: String| {
        ValidationError::new(
            field,
            format!("{problem}; give a URL such as https://example.com/webhooks"),
        )
    };
    if text.is_empty() {
        return Err(build_error("is empty".into()));
    }
    // The URL parser removes control characters silently, which would change the destination.
    if text.contains(char::is_control) {
        return Err(build_error("has a line break or control character".into()));
    }
    let url = Url::parse(text).map_err(|error| {
        let displayed =
            if text.contains(['/', '?', '@', '#']) { "it".into() } else { quote_text(text) };
        build_error(format!("{displayed} is not a URL ({error})"))
    })?;
    match url.scheme() {
        "http" | "https" => Ok(url),
        other => Err(build_error(format!("the scheme {} is not http or https", quote_text(other)))),
    }
}

/// Replaces the password in a URL with `***`. A URL with no password is returned unchanged.
pub fn mask_password(text: &str) -> String {
    if text.contains('@')
        && let Ok(mut url) = Url::parse(text)
        && url.password().is_some()
        && url.set_password(Some("***")).is_ok()
    {
        return url.into();
    }
    text.to_owned()
}
