//! The registry of checks. Each file defines one check: its scenarios, the findings that it owns,
//! its evaluation and its advice.

pub mod backoff;
pub mod cap;
pub mod connection_loss;
pub mod dead_letter;
pub mod exhaustion;
pub mod isolation;
pub mod jitter;
pub mod payload_stable;
pub mod permanent_statuses;
pub mod redirect;
pub mod retry_after_date;
pub mod retry_after_limit;
pub mod retry_after_seconds;
pub mod retryable_statuses;
pub mod signature;
pub mod stops_on_success;
pub mod timeout;

use super::check::AuditCheck;

/// Every check, in the order of the report.
pub const ALL_CHECKS: &[AuditCheck] = &[
    stops_on_success::CHECK,
    backoff::CHECK,
    cap::CHECK,
    jitter::CHECK,
    exhaustion::CHECK,
    retryable_statuses::CHECK,
    permanent_statuses::CHECK,
    retry_after_seconds::CHECK,
    retry_after_date::CHECK,
    retry_after_limit::CHECK,
    timeout::CHECK,
    connection_loss::CHECK,
    redirect::CHECK,
    payload_stable::CHECK,
    signature::CHECK,
    isolation::CHECK,
    dead_letter::CHECK,
];
