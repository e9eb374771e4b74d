//! Validates and generates the ids, keys and names in requests.

use hookproof_proto::{ValidationError, limits::KIB, signing::Scheme, text::quote_text, v1};

/// Identifiers are repeated in every log event and list response, so they must be short.
const MAX_IDENTIFIER_BYTES: usize = KIB;

/// Accepts short text with no control characters, the empty string included.
pub fn validate_identifier(field: &str, text: &str) -> Result<(), ValidationError> {
    let problem = if text.len() > MAX_IDENTIFIER_BYTES {
        format!("has {} bytes, and the limit is {MAX_IDENTIFIER_BYTES}", text.len())
    } else if text.contains(char::is_control) {
        "has a line break or control character".into()
    } else {
        return Ok(());
    };
    Err(ValidationError::new(field, format!("{} {problem}", quote_text(text))))
}

pub fn generate_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", fastrand::u128(..))
}

/// Returns `event_id` if a header can carry it unchanged, or a generated id if it is empty.
pub fn resolve_event_id(event_id: String) -> Result<String, ValidationError> {
    validate_identifier("event_id", &event_id)?;
    let problem = if !event_id.is_ascii() {
        "is not ASCII, and receivers decode other header bytes differently"
    } else if event_id.trim() != event_id {
        "starts or ends with a space, which a header would lose"
    } else if event_id.is_empty() {
        return Ok(generate_id("evt"));
    } else {
        return Ok(event_id);
    };
    Err(ValidationError::new("event_id", format!("{} {problem}", quote_text(&event_id))))
}

/// Checks that the scheme from `load_signing` allows `event_id`. Call it only for a new delivery,
/// so that a stored one is still sent, and its repeated request is still a duplicate.
pub fn validate_signed_event_id(
    event_id: &str,
    load_signing: impl FnOnce() -> Option<v1::Signing>,
) -> Result<(), ValidationError> {
    // Every scheme allows an id with no full stop, which avoids parsing the scheme.
    if event_id.contains('.')
        && let Some(signing) = load_signing()
    {
        Scheme::new(&signing)?.validate_event_id(event_id)?;
    }
    Ok(())
}
