//! Builds the headers of a valid webhook request, and signs it.

use hookproof_proto::{
    ValidationError,
    headers::{ATTEMPT, EVENT_ID},
    signing::{Message, RequestChanges},
};
use http::{HeaderMap, HeaderValue};

use crate::parsed_config::ParsedConfig;

/// Capacity for the event id, attempt number, signature, trace context and content length.
const ADDED_HEADER_CAPACITY: usize = 10;

pub fn build_unsigned_headers(
    config: &ParsedConfig,
    event_id: &str,
    attempt_number: u32,
) -> Result<HeaderMap, ValidationError> {
    let mut headers = HeaderMap::with_capacity(config.headers.len() + ADDED_HEADER_CAPACITY);
    headers.extend(config.headers.iter().map(|(name, value)| (name.clone(), value.clone())));
    let event_id =
        HeaderValue::from_str(event_id).map_err(|error| ValidationError::new("event_id", error))?;
    headers.insert(EVENT_ID, event_id);
    headers.insert(ATTEMPT, attempt_number.into());
    Ok(headers)
}

pub fn sign_request(
    config: &ParsedConfig,
    message: Message<'_>,
    headers: &mut HeaderMap,
) -> Result<RequestChanges, ValidationError> {
    match &config.signer {
        Some(signer) => signer.sign_request(message, Some(&config.url), headers),
        None => Ok(RequestChanges::default()),
    }
}
