//! Checks a retry: whether the policy allows it, and whether it arrived within its window.

use std::time::Duration;

use hookproof_proto::{FindingRule, policy::Window, time};
use hookproof_runtime::virtual_time::VirtualInstant;

use super::{
    allowed_transitions::StopReason,
    context::{Continuation, EvaluatedAttempt, Evaluation},
    continuation::is_request_to,
    format::{format_attempt, format_continuation},
    run::CorrelatedAttempt,
    timing::MAX_DISCONNECT_LAG,
    verdict::{Excuse, ExtraTolerance, RetryDelay},
};

/// Evaluates the delay between `previous` and `retry`, and adds it to the run's age.
pub fn check_retry(
    evaluation: &mut Evaluation,
    previous: &EvaluatedAttempt,
    retry: &CorrelatedAttempt,
) -> RetryDelay {
    let options = evaluation.options;
    let arrived_at = retry.get_arrival_time();
    let observed = arrived_at.zip(previous.result.delay_start).map(|(end, start)| end - start);
    let mut delay = RetryDelay { attempt: retry.number, observed, ..RetryDelay::default() };
    let endpoint_wait =
        retry.reported.as_ref().map_or(Duration::ZERO, |reported| reported.endpoint_wait);
    let is_endpoint_wait_unknown =
        evaluation.run.is_awaiting_report(retry) && previous.can_endpoint_postpone_retry(options);
    let planned_delay = observed
        .filter(|_| !retry.is_hastened() && !is_endpoint_wait_unknown)
        .map(|observed| observed.saturating_sub(endpoint_wait));
    update_run_age(evaluation, previous, planned_delay);
    update_previous_delay(evaluation, previous, arrived_at.filter(|_| !retry.is_hastened()));
    evaluation.run_age.add_unknown_delay(None, Some(endpoint_wait));

    if previous.attempt.is_interrupted() {
        return RetryDelay { excuse: Some(Excuse::PreviousInterrupted), ..delay };
    }
    if evaluation.run.is_awaiting_report(previous.attempt) {
        return RetryDelay { excuse: Some(Excuse::PreviousUnreported), ..delay };
    }
    if let Some(arrived_at) = arrived_at
        && previous.attempt.is_awaiting_response()
    {
        let close_deadline =
            arrived_at + MAX_DISCONNECT_LAG + evaluation.sum_stalls_since(arrived_at);
        if evaluation.timing.now < close_deadline {
            let reason = format!("attempt {} may be closing", previous.attempt.number);
            evaluation.verdict.mark_pending(Some(close_deadline), reason);
            return delay;
        }
    }

    if let Some(continuation @ Continuation::Redirect(target)) = previous.continuation {
        if !is_request_to(retry, target) {
            let message = format!(
                "attempt {} went to another path; after {} the policy promises {}",
                retry.number,
                format_attempt(previous.attempt),
                format_continuation(continuation)
            );
            evaluation.verdict.add_finding(FindingRule::RetryMissing, retry.number, message);
            return delay;
        }
        evaluation.followed_redirect_count += 1;
    }
    check_redirect(evaluation, previous.attempt, retry);
    if previous.continuation.is_none() && evaluation.run_age.is_expired(options) {
        add_unexpected_retry(evaluation, previous, &delay, StopReason::Expired);
        return delay;
    }
    let Some(window) = previous.allowed.retry_window else {
        let reason = previous.allowed.stop_reasons.first().unwrap_or(&StopReason::Expired);
        add_unexpected_retry(evaluation, previous, &delay, *reason);
        return delay;
    };
    if retry.is_hastened() {
        return RetryDelay { excuse: Some(Excuse::Hastened), ..delay };
    }
    let (Some(arrived_at), Some(previous_end), Some(observed)) =
        (arrived_at, &previous.result.end_interval, observed)
    else {
        return RetryDelay { excuse: Some(Excuse::Unobserved), ..delay };
    };

    let mut allowed = options.scale_window(window);
    if let Some(excluded) = previous.allowed.excluded_delays {
        let excluded = options.scale_window(excluded);
        let extra_tolerance =
            evaluation.compute_extra_tolerance(previous_end.end, excluded.min, arrived_at);
        let tolerance = options.late_tolerance + extra_tolerance.get_total() + endpoint_wait;
        if arrived_at > previous_end.end + excluded.min + tolerance {
            allowed.min = excluded.max;
        }
    }
    delay.allowed = Some(allowed);
    let measured = MeasuredRetry { previous, number: retry.number, observed, allowed };
    let is_early = arrived_at + options.early_tolerance < previous_end.start + allowed.min;
    let window_end = previous_end.end + allowed.max;
    if is_early && !evaluation.run.is_awaiting_report(retry) {
        if arrived_at < previous_end.start {
            measured.add_overlap_finding(evaluation);
        } else {
            measured.add_early_finding(evaluation);
        }
    } else if arrived_at > window_end + options.late_tolerance {
        if is_endpoint_wait_unknown {
            return RetryDelay {
                excuse: Some(Excuse::EndpointWaitUnreported),
                allowed: None,
                ..delay
            };
        }
        delay.extra_tolerance = ExtraTolerance {
            endpoint_wait,
            ..evaluation.compute_extra_tolerance(previous_end.end, allowed.max, arrived_at)
        };
        let tolerance = options.late_tolerance + delay.extra_tolerance.get_total();
        if arrived_at > window_end + tolerance {
            measured.add_late_finding(evaluation, tolerance);
        }
    }
    delay
}

fn update_run_age(
    evaluation: &mut Evaluation,
    previous: &EvaluatedAttempt,
    observed: Option<Duration>,
) {
    match (previous.allowed.retry_window, observed) {
        (Some(window), Some(observed)) if !previous.attempt.is_interrupted() => {
            evaluation.run_age.add_planned_delay(window, observed, evaluation.options);
        }
        (window, observed) => evaluation.run_age.add_unknown_delay(window, observed),
    }
}

fn update_previous_delay(
    evaluation: &mut Evaluation,
    previous: &EvaluatedAttempt,
    arrived_at: Option<VirtualInstant>,
) {
    let Some(window) = previous.allowed.retry_window else { return };
    if previous.continuation.is_some() || previous.attempt.is_interrupted() {
        return;
    }
    let options = evaluation.options;
    let mut max_delay = window.max;
    if previous.result.retry_after.is_some() {
        // The sender may continue from the backoff that Retry-After replaced.
        let backoff = options.policy.compute_window(evaluation.counted_attempts, None);
        max_delay = max_delay.max(backoff.max);
    } else if let Some((arrived_at, end)) = arrived_at.zip(previous.result.end_interval.as_ref()) {
        let max_observed = arrived_at + options.early_tolerance - end.start;
        max_delay =
            max_delay.min(time::multiply_saturating(max_observed, options.policy.time_scale));
    }
    evaluation.max_previous_delay = Some(max_delay);
}

fn check_redirect(
    evaluation: &mut Evaluation,
    previous: &CorrelatedAttempt,
    retry: &CorrelatedAttempt,
) {
    let (Some(first), Some(second)) = (&previous.received, &retry.received) else { return };
    let status = previous.get_response().map_or(0, |response| response.status);
    let may_follow = evaluation.options.policy.follow_redirects
        && previous.get_response().is_some_and(|response| response.redirect.is_some());
    if (300..400).contains(&status)
        && !may_follow
        && first.request.get_path() != second.request.get_path()
    {
        let message = format!(
            "attempt {} went to another path after a {status}; a redirect must not be followed",
            retry.number
        );
        evaluation.verdict.add_finding(FindingRule::RedirectFollowed, retry.number, message);
    }
}

fn add_unexpected_retry(
    evaluation: &mut Evaluation,
    previous: &EvaluatedAttempt,
    delay: &RetryDelay,
    reason: StopReason,
) {
    let message = format!(
        "attempt {} came {}after {}, but {}",
        delay.attempt,
        delay.observed.map(|observed| time::format(observed) + " ").unwrap_or_default(),
        format_attempt(previous.attempt),
        reason.format_explanation(&previous.result, &evaluation.options.policy)
    );
    evaluation.verdict.add_finding(FindingRule::RetryUnexpected, delay.attempt, message);
}

/// A retry whose delay was observed, with the window in real time that applies to it.
struct MeasuredRetry<'a> {
    previous: &'a EvaluatedAttempt<'a>,
    number: u32,
    observed: Duration,
    allowed: Window,
}

impl MeasuredRetry<'_> {
    fn add_overlap_finding(&self, evaluation: &mut Evaluation) {
        let message = format!(
            "attempt {} came while attempt {} was still unanswered and within its \
             attempt_timeout of {}",
            self.number,
            self.previous.attempt.number,
            time::format(evaluation.options.policy.attempt_timeout)
        );
        evaluation.verdict.add_finding(FindingRule::RetryEarly, self.number, message);
    }

    fn add_early_finding(&self, evaluation: &mut Evaluation) {
        let options = evaluation.options;
        let retry_after = options.policy.clamp_retry_after(self.previous.result.retry_after);
        let (rule, requirement, min_delay) =
            match retry_after.map(|delay| options.policy.scale_delay(delay)) {
                Some(requested) if self.observed + options.early_tolerance < requested => {
                    let requirement = format!("that asked for {}", time::format(requested));
                    (FindingRule::RetryAfterIgnored, requirement, requested)
                }
                _ => {
                    let requirement = format!("the policy allows {}", self.allowed);
                    (FindingRule::RetryEarly, requirement, self.allowed.min)
                }
            };
        let mut message = format!(
            "{}; {requirement}, so it was {} early",
            self.format_arrival(),
            time::format(min_delay.saturating_sub(self.observed))
        );
        let response = self.previous.attempt.get_response();
        if self.observed < MAX_DISCONNECT_LAG
            && response.is_some_and(|response| response.is_abandoned_before_status())
        {
            message += ", or the sender timed out before attempt_timeout and closed the connection \
                        only after its wait";
        }
        evaluation.verdict.add_finding(rule, self.number, message);
    }

    fn add_late_finding(&self, evaluation: &mut Evaluation, tolerance: Duration) {
        let message = format!(
            "{}; the policy allows {}, so it was {} late, and {} is tolerated",
            self.format_arrival(),
            self.allowed,
            time::format(self.observed.saturating_sub(self.allowed.max)),
            time::format(tolerance)
        );
        evaluation.verdict.add_finding(FindingRule::RetryLate, self.number, message);
    }

    fn format_arrival(&self) -> String {
        let previous = format_attempt(self.previous.attempt);
        format!("attempt {} came {} after {previous}", self.number, time::format(self.observed))
    }
}
