//! Expected outcomes and error assertions.

use std::fmt::Debug;

use hookproof_proto::{
    error::get_reason,
    v1::{DeadLetterReason, State},
};
use tonic::{Code, Status};

pub const DELIVERED: (State, DeadLetterReason) = (State::Delivered, DeadLetterReason::Unspecified);

pub fn to_dead_letter(reason: DeadLetterReason) -> (State, DeadLetterReason) {
    (State::DeadLettered, reason)
}

/// Asserts that `result` is an error with `code`, an `ErrorInfo` reason, and each of `substrings`
/// in its message.
#[track_caller]
pub fn assert_rejected<T: Debug>(result: Result<T, Status>, code: Code, substrings: &[&str]) {
    let status = result.unwrap_err();
    assert_eq!(status.code(), code, "{status:?}");
    assert!(get_reason(&status).is_some(), "{status:?} has no reason");
    for substring in substrings {
        assert!(status.message().contains(substring), "{:?} lacks {substring:?}", status.message());
    }
}
