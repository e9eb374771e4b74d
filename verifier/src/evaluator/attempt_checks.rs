//! Checks of single attempts: the timeout and the signature.

use hookproof_proto::{FindingRule, policy::compute_min_timeout, time, v1::Failure};
use hookproof_runtime::virtual_time::VirtualInstant;

use super::{context::Evaluation, run::CorrelatedAttempt, timing::MAX_DISCONNECT_LAG};

/// Compares the time at which the sender abandoned `attempt` with its declared `attempt_timeout`.
pub fn check_attempt_timeout(
    evaluation: &mut Evaluation,
    attempt: &CorrelatedAttempt,
    next_arrival: Option<VirtualInstant>,
) {
    let options = evaluation.options;
    let (Some(received), Some(response)) = (&attempt.received, attempt.get_response()) else {
        return;
    };
    if !options.has_declared_timeout
        || !received.is_scripted()
        || !response.is_abandoned_before_status()
    {
        return;
    }
    let timeout = options.policy.attempt_timeout;
    let closed_at = response.started_at;
    let duration = closed_at - received.arrived_at;
    // A stall can delay the record of the arrival, or of the close, by at most the discrepancy.
    let discrepancy = duration.abs_diff(timeout) + options.late_tolerance;
    let delayed_at = if duration < timeout { received.arrived_at } else { closed_at };
    let stall_span = delayed_at.checked_sub(discrepancy).unwrap_or(delayed_at)..delayed_at;
    let tolerance = options.late_tolerance + evaluation.timing.stalls.sum_duration(stall_span);
    let is_timeout =
        attempt.reported.as_ref().is_none_or(|reported| reported.failure == Failure::Timeout);
    let is_closed_before_retry =
        next_arrival.is_none_or(|next| next + MAX_DISCONNECT_LAG > closed_at);
    let max_duration = options.policy.compute_max_open_duration(
        evaluation.counted_attempts.max(1),
        next_arrival.map(|next| next - closed_at),
    );
    let (rule, direction) = if is_timeout && duration + tolerance < compute_min_timeout(timeout) {
        (FindingRule::TimeoutEarly, "early")
    } else if duration.saturating_sub(tolerance) > max_duration && is_closed_before_retry {
        (FindingRule::TimeoutLate, "late")
    } else {
        return;
    };
    let message = format!(
        "the sender gave up on attempt {} after {}; the policy's attempt_timeout is {}, \
         so that was {} {direction}",
        attempt.number,
        time::format(duration),
        time::format(timeout),
        time::format(duration.abs_diff(timeout))
    );
    evaluation.verdict.add_finding(rule, attempt.number, message);
}

pub fn check_signatures(evaluation: &mut Evaluation) {
    for attempt in &evaluation.run.attempts {
        if let Some(received) = &attempt.received
            && received.has_invalid_signature()
        {
            let number = attempt.number;
            let message = format!("attempt {number} was answered 401: {}", received.detail);
            evaluation.verdict.add_finding(FindingRule::SignatureInvalid, number, message);
        }
    }
}
