//! Validates the request fields that need no inbox.

use hookproof_proto::{
    ValidationError,
    v1::{self, DeadLetterReason, State},
};

use crate::{evaluator::parse_final_state, record::MAX_EVENT_ID_BYTES};

const MAX_DETAIL_BYTES: usize = 4096;

pub fn validate_not_empty(field: &str, text: &str) -> Result<(), ValidationError> {
    if text.is_empty() {
        return Err(ValidationError::new(field, "is empty, but required"));
    }
    Ok(())
}

/// Accepts an empty id.
pub fn validate_event_id(event_id: &str) -> Result<(), ValidationError> {
    validate_length("event_id", event_id, MAX_EVENT_ID_BYTES)
}

pub fn validate_outcome(outcome: Option<v1::Outcome>) -> Result<v1::Outcome, ValidationError> {
    let outcome = outcome.ok_or_else(|| ValidationError::new("outcome", "is required"))?;
    let state = parse_final_state("outcome.state", outcome.state)?;
    validate_length("outcome.detail", &outcome.detail, MAX_DETAIL_BYTES)?;
    let problem = match DeadLetterReason::try_from(outcome.reason) {
        Ok(DeadLetterReason::Unspecified) => return Ok(outcome),
        Ok(_) if state == State::DeadLettered => return Ok(outcome),
        Ok(reason) => format!("{} needs the state STATE_DEAD_LETTERED", reason.as_str_name()),
        Err(_) => format!("{} is not a known value", outcome.reason),
    };
    Err(ValidationError::new("outcome.reason", problem))
}

fn validate_length(field: &str, text: &str, max_bytes: usize) -> Result<(), ValidationError> {
    if text.len() > max_bytes {
        let problem = format!("has {} bytes; the maximum is {max_bytes}", text.len());
        return Err(ValidationError::new(field, problem));
    }
    Ok(())
}
