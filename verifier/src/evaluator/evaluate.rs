//! Applies every check to a run.

use std::time::Duration;

use hookproof_proto::{FindingRule, policy::MAX_UNCOUNTED_INTERRUPTIONS, time};

use super::{
    allowed_transitions::{AllowedTransitions, RunProgress},
    attempt_checks::{check_attempt_timeout, check_signatures},
    attempt_result::AttemptResult,
    context::{Continuation, EvaluatedAttempt, Evaluation},
    continuation::ContinuationTracker,
    last_attempt::LastAttempt,
    options::VerifyOptions,
    payload::check_payloads,
    retry::check_retry,
    run::{CorrelatedAttempt, Run},
    termination::check_termination,
    timing::TimingContext,
    verdict::{Verdict, WHOLE_RUN},
};
use crate::record::RedirectTarget;

const MIN_ATTEMPT_LIMIT: usize = 1000;
/// Covers curl's default limit of 50 redirects, before and after an instant retry.
const MAX_REQUESTS_PER_ATTEMPT: usize = 102;

/// Returns an attempt count that violates the policy even with the most interruptions excused,
/// so that no further attempt needs evaluation.
pub fn compute_attempt_limit(options: &VerifyOptions) -> usize {
    let repeats_per_attempt =
        if options.policy.follow_redirects || options.policy.instant_retry_on_reset {
            MAX_REQUESTS_PER_ATTEMPT
        } else {
            MAX_UNCOUNTED_INTERRUPTIONS as usize + 1
        };
    (options.policy.max_attempts as usize * repeats_per_attempt).max(MIN_ATTEMPT_LIMIT) + 1
}

pub fn evaluate_run(options: &VerifyOptions, run: &Run, timing: &TimingContext) -> Verdict {
    if let Some(gap) = run.gap {
        return gap.to_verdict();
    }
    let mut evaluation = Evaluation::new(options, run, timing);
    let mut previous = None;
    let mut consecutive_interruptions = 0;
    let mut continuations = ContinuationTracker::default();
    for (index, attempt) in run.attempts.iter().enumerate() {
        if let Some(previous) = &previous {
            let delay = check_retry(&mut evaluation, previous, attempt);
            evaluation.verdict.delays.push(delay);
        }
        let is_interrupted = attempt.is_interrupted();
        consecutive_interruptions = if is_interrupted { consecutive_interruptions + 1 } else { 0 };
        let is_counted = !is_interrupted || consecutive_interruptions > MAX_UNCOUNTED_INTERRUPTIONS;
        if is_counted {
            evaluation.counted_attempts += 1;
        }
        let next = run.attempts.get(index + 1);
        let next_arrival = next.and_then(CorrelatedAttempt::get_arrival_time);
        let result = AttemptResult::new(attempt, next_arrival, options, timing);
        evaluation.run_age.add_attempt(attempt, &result, options);
        if !is_interrupted && !run.is_awaiting_report(attempt) {
            check_attempt_timeout(&mut evaluation, attempt, next_arrival);
        }
        let progress = RunProgress {
            attempt_count: evaluation.counted_attempts.max(1),
            age: &evaluation.run_age,
            max_previous_delay: evaluation.max_previous_delay,
        };
        let allowed = AllowedTransitions::new(&result, &progress, &options.policy);
        let mut evaluated = EvaluatedAttempt { attempt, result, allowed, continuation: None };
        if is_counted {
            evaluated.continuation = continuations.advance_past_request(&evaluated, next, options);
        }
        if evaluated.continuation == Some(Continuation::Redirect(RedirectTarget::External)) {
            let reason = format!(
                "attempt {} was redirected out of the inbox, so its result cannot be observed; \
                 give a Location below the inbox's URL",
                attempt.number
            );
            evaluation.verdict.mark_pending(None, reason);
            evaluation.verdict.has_missing_records = true;
            return evaluation.verdict;
        }
        if evaluated.continuation.is_some() {
            evaluated.allowed.require_continuation();
            evaluation.counted_attempts -= 1;
        }
        previous = Some(evaluated);
    }
    let previous_wait = evaluation.verdict.delays.last().and_then(|delay| delay.observed);
    evaluation.verdict.last_attempt =
        previous.as_ref().and_then(|last| build_last_attempt(last, previous_wait, options));
    check_signatures(&mut evaluation);
    check_payloads(&mut evaluation);
    check_termination(&mut evaluation, previous.as_ref());

    let mut verdict = evaluation.verdict;
    verdict.findings.extend(options.fixed_findings.iter().cloned());
    verdict.findings.sort_by_key(|finding| (finding.attempt == WHOLE_RUN, finding.attempt));
    verdict
}

/// Decides a pending `verdict` whose run received no request in `elapsed`.
pub fn finalize_without_arrival(verdict: &mut Verdict, options: &VerifyOptions, elapsed: Duration) {
    if verdict.has_missing_records {
        return;
    }
    if options.expect_attempts != Some(0) {
        let message = format!("no attempt arrived in {}", time::format(elapsed));
        verdict.add_finding(FindingRule::NoAttempt, WHOLE_RUN, message);
    } else if options.expect_state.is_none() {
        verdict.pending = None;
    }
}

fn build_last_attempt(
    last: &EvaluatedAttempt,
    previous_wait: Option<Duration>,
    options: &VerifyOptions,
) -> Option<LastAttempt> {
    let (received, end) = (last.attempt.received.as_ref()?, last.result.end_interval.as_ref()?);
    let retry_window = match last.allowed.retry_window.map(|window| options.scale_window(window)) {
        Some(window) => end.start + window.min..end.end + window.max,
        None => {
            let silence_end = end.end + options.policy.scale_delay(last.allowed.max_retry_delay);
            silence_end..silence_end
        }
    };
    let response = received.response.as_ref().filter(|_| received.is_complete);
    Some(LastAttempt {
        number: last.attempt.number,
        arrived_at: received.arrived_at,
        ended_at: response.map(|response| response.finished_at),
        previous_wait,
        retry_window,
    })
}
