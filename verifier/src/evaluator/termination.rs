//! Checks how a run ends: a retry that is still due, the quiet period, and the outcome.

use std::time::Duration;

use hookproof_proto::{FindingRule, text::format_count, time};

use super::{
    context::{EvaluatedAttempt, Evaluation},
    format::{format_attempt, format_continuation},
    outcome::{check_expectations, check_outcome, check_outcome_without_arrival},
    verdict::{RetryDelay, WHOLE_RUN},
};

/// How long the followed sender's report may lag behind what it reports. An attempt that never
/// connects, and a replay, are known only from such a report.
const MAX_REPORT_LAG: Duration = Duration::from_secs(1);
/// The limit on the default quiet period after a success at the first attempt.
const MAX_QUIET_PERIOD_AFTER_SUCCESS: Duration = Duration::from_secs(1);

pub fn check_termination(evaluation: &mut Evaluation, last: Option<&EvaluatedAttempt>) {
    let run = evaluation.run;
    if run.repeated_outcome_count > 0 {
        let outcomes = format_count(run.repeated_outcome_count + 1, "outcome");
        let message = format!("{outcomes} were reported for this run; it must have exactly one");
        evaluation.verdict.add_finding(FindingRule::OutcomeRepeated, WHOLE_RUN, message);
    }
    let has_arrival = run.has_received_attempt();
    match (last.filter(|_| has_arrival), run.get_outcome()) {
        (None, None) => evaluation.verdict.mark_pending(None, "no attempt has arrived"),
        (None, Some(outcome)) => check_outcome_without_arrival(evaluation, outcome),
        (Some(last), None) => check_run_without_outcome(evaluation, last),
        (Some(last), Some(outcome)) => {
            check_outcome(evaluation, last, outcome);
            if !run.is_followed || evaluation.options.quiet_period.is_some() {
                check_attempt_after_outcome(evaluation, last);
                check_quiet_period(evaluation, last);
            }
        }
    }
    check_expectations(evaluation, last);
    if evaluation.verdict.is_passed()
        && has_arrival
        && !run.iter_received().any(|received| received.is_scripted())
    {
        let message = "every request was rejected".into();
        evaluation.verdict.add_finding(FindingRule::NoAttempt, WHOLE_RUN, message);
    }
}

fn check_attempt_after_outcome(evaluation: &mut Evaluation, last: &EvaluatedAttempt) {
    let Some(attempt) = &evaluation.run.attempt_after_outcome else { return };
    let report_deadline =
        attempt.arrived_at + MAX_REPORT_LAG + evaluation.sum_stalls_since(attempt.arrived_at);
    if evaluation.timing.now < report_deadline {
        evaluation.verdict.mark_pending(Some(report_deadline), "a further attempt may be a replay");
        return;
    }
    let number = last.attempt.number + 1;
    let message = format!("attempt {number} came after the sender's outcome, with no replay");
    evaluation.verdict.add_finding(FindingRule::RetryUnexpected, number, message);
}

fn check_run_without_outcome(evaluation: &mut Evaluation, last: &EvaluatedAttempt) {
    let is_excused = last.attempt.is_interrupted()
        || evaluation.run.is_awaiting_report(last.attempt)
        || last.result.end_interval.is_none();
    if last.allowed.stop_reasons.is_empty() && !is_excused {
        check_due_retry(evaluation, last);
    } else if evaluation.run.is_followed {
        let reason = if evaluation.timing.outages.is_ongoing() {
            "the followed sender cannot be reached; the verifier's log says why"
        } else {
            "the followed sender has not reported an outcome"
        };
        evaluation.verdict.mark_pending(None, reason);
    } else if last.result.is_open {
        check_open_attempt(evaluation, last);
    } else if let Some(duration) = last.result.overdue_duration {
        add_overdue_finding(evaluation, last.attempt.number, duration);
    } else {
        check_quiet_period(evaluation, last);
    }
}

/// When no retry is due, only the open connection shows that the sender has not timed out.
fn check_open_attempt(evaluation: &mut Evaluation, last: &EvaluatedAttempt) {
    let Some(arrived_at) = last.attempt.get_arrival_time() else { return };
    let options = evaluation.options;
    let now = evaluation.timing.now;
    let number = last.attempt.number;
    let tolerance = options.late_tolerance + evaluation.sum_stalls_since(arrived_at);
    let deadline = arrived_at + options.policy.attempt_timeout + tolerance;
    if options.has_declared_timeout && now > deadline {
        add_overdue_finding(evaluation, number, now - arrived_at);
    } else {
        let reason = format!("attempt {number} is still unanswered");
        evaluation.verdict.mark_pending(options.has_declared_timeout.then_some(deadline), reason);
    }
}

fn add_overdue_finding(evaluation: &mut Evaluation, number: u32, duration: Duration) {
    let message = format!(
        "the sender still waited on attempt {number} after {}; the policy's attempt_timeout is {}",
        time::format(duration),
        time::format(evaluation.options.policy.attempt_timeout)
    );
    evaluation.verdict.add_finding(FindingRule::TimeoutLate, number, message);
}

/// The policy requires a retry after `last`. It is missing once its window has closed.
fn check_due_retry(evaluation: &mut Evaluation, last: &EvaluatedAttempt) {
    let (Some(window), Some(end_interval)) = (last.allowed.retry_window, &last.result.end_interval)
    else {
        return;
    };
    let options = evaluation.options;
    let now = evaluation.timing.now;
    let ended_at = end_interval.end;
    let last_number = last.attempt.number;
    let retry_number = last_number + 1;
    let allowed = options.scale_window(window);
    let extra_tolerance = evaluation.compute_extra_tolerance(ended_at, allowed.max, now);
    let report_lag = if evaluation.run.is_followed { MAX_REPORT_LAG } else { Duration::ZERO };
    let deadline =
        ended_at + allowed.max + options.late_tolerance + extra_tolerance.get_total() + report_lag;

    let verdict = &mut evaluation.verdict;
    verdict.delays.push(RetryDelay {
        attempt: retry_number,
        allowed: Some(allowed),
        extra_tolerance,
        ..RetryDelay::default()
    });
    if last.result.is_open && (now <= deadline || !options.has_declared_timeout) {
        let reason = format!("attempt {last_number} is still unanswered");
        verdict.mark_pending(options.has_declared_timeout.then_some(deadline), reason);
        return;
    }
    if now <= deadline {
        let reason = format!(
            "attempt {retry_number} is due {allowed} after {}, and has {} left",
            format_attempt(last.attempt),
            time::format(deadline - now)
        );
        verdict.mark_pending(Some(deadline), reason);
        return;
    }
    if last.can_endpoint_postpone_retry(options) {
        let reason = format!(
            "the sender planned attempt {retry_number} in time, and its endpoint's rate limit, \
             concurrency limit, circuit breaker or Retry-After pause can be holding it"
        );
        verdict.mark_pending(None, reason);
        return;
    }

    let elapsed = time::format(now - ended_at);
    let has_timed_out = last.attempt.is_awaiting_response()
        || last.attempt.get_response().is_some_and(|response| response.started_at > ended_at);
    let message = if has_timed_out {
        format!(
            "attempt {last_number} passed its attempt_timeout of {} {elapsed} ago, and the policy \
             promises a retry after {allowed}, but none has come",
            time::format(options.policy.attempt_timeout)
        )
    } else if let Some(continuation) = last.continuation {
        format!(
            "no request has come {elapsed} after {}; the policy promises {}",
            format_attempt(last.attempt),
            format_continuation(continuation)
        )
    } else {
        // Without a limit, or with uncounted requests, the two numbers are not comparable.
        let is_limit_shown =
            options.policy.has_attempt_limit() && retry_number <= options.policy.max_attempts;
        let limit = is_limit_shown.then(|| format!(" of {}", options.policy.max_attempts));
        format!(
            "attempt {retry_number}{} has not come {elapsed} after {}; the policy promises it \
             after {allowed}",
            limit.unwrap_or_default(),
            format_attempt(last.attempt)
        )
    };
    verdict.add_finding(FindingRule::RetryMissing, retry_number, message);
}

/// Keeps the verdict pending until no attempt has followed `last` for the quiet period.
fn check_quiet_period(evaluation: &mut Evaluation, last: &EvaluatedAttempt) {
    let Some(end_interval) = &last.result.end_interval else { return };
    let options = evaluation.options;
    let now = evaluation.timing.now;
    let ended_at = end_interval.end;
    let max_retry_delay = options.policy.scale_delay(last.allowed.max_retry_delay);
    let default_period = max_retry_delay + options.late_tolerance;
    let is_first_try_success = evaluation.run.attempts.len() == 1
        && last.attempt.received.as_ref().is_some_and(|received| received.get_success().is_some());
    // A shorter `quiet_period` must not hide a retry that the policy still allows.
    let is_retry_possible =
        last.allowed.retry_window.is_some() && evaluation.run.reported_outcome.is_none();
    let quiet_period = match options.quiet_period {
        Some(requested) if is_retry_possible => requested.max(default_period),
        Some(requested) => requested,
        None if !options.has_policy => Duration::ZERO,
        // A test of a successful delivery must not wait through a production schedule.
        None if is_first_try_success && !options.await_run_end => {
            if max_retry_delay < MAX_QUIET_PERIOD_AFTER_SUCCESS {
                default_period
            } else {
                let note = "did not wait for a retry after the success; set quiet_period to do so";
                evaluation.verdict.notes.push(note.into());
                Duration::ZERO
            }
        }
        None => default_period,
    };
    let delay = quiet_period.saturating_sub(options.late_tolerance);
    let stall = evaluation.compute_extra_tolerance(ended_at, delay, now).verifier_stall;
    let deadline = ended_at + quiet_period + stall;
    if now < deadline && !quiet_period.is_zero() {
        let reason = format!(
            "the run appears to have ended, but only {} of a quiet period of {} have passed; \
             a shorter quiet_period would also give a verdict",
            time::format(now - ended_at),
            time::format(quiet_period)
        );
        evaluation.verdict.mark_pending(Some(deadline), reason);
    }
}
