//! Checks a run's outcome against its attempts, and against the request's `expect_*` fields.

use hookproof_proto::{
    FindingRule,
    text::format_count,
    v1::{DeadLetterReason, Outcome, State},
};

use super::{
    allowed_transitions::StopReason,
    context::{EvaluatedAttempt, Evaluation},
    format::{format_attempt, format_continuation, format_outcome_keywords},
    verdict::{RetryDelay, WHOLE_RUN},
};

pub fn check_outcome_without_arrival(evaluation: &mut Evaluation, outcome: &Outcome) {
    let options = evaluation.options;
    let is_expected =
        options.expect_attempts == Some(0) || options.expect_state == Some(outcome.state());
    if !is_expected || outcome.state() == State::Delivered {
        let message =
            format!("no attempt arrived, and the run ended {}", format_outcome_keywords(outcome));
        evaluation.verdict.add_finding(FindingRule::NoAttempt, WHOLE_RUN, message);
    }
}

/// Checks the state, the attempt count and the last status that `outcome` reports.
pub fn check_outcome(evaluation: &mut Evaluation, last: &EvaluatedAttempt, outcome: &Outcome) {
    if !is_outcome_allowed(last, outcome) {
        let requirement = match last.allowed.stop_reasons.first() {
            Some(reason) => reason.format_explanation(&last.result, &evaluation.options.policy),
            None => {
                add_missing_retry(evaluation, last);
                "the policy promises a retry".into()
            }
        };
        let message = format!(
            "the sender reports {}, but after {} {requirement}",
            format_outcome_keywords(outcome),
            format_attempt(last.attempt)
        );
        add_mismatch(evaluation, message);
    }

    // A sender may or may not include interrupted attempts in its count.
    let attempt_count = evaluation.run.attempts.len();
    let valid_counts = evaluation.counted_attempts as usize..=attempt_count;
    if outcome.attempts != 0 && !valid_counts.contains(&(outcome.attempts as usize)) {
        let message = format!(
            "the sender reports {}, but it made {}",
            format_outcome_keywords(outcome),
            format_count(attempt_count, "attempt")
        );
        add_mismatch(evaluation, message);
    }

    if let Some(response) = last.attempt.get_response()
        && outcome.last_status != 0
        && outcome.last_status != u32::from(response.status)
    {
        let message = format!(
            "the sender reports a last status of {} for {}",
            outcome.last_status,
            format_attempt(last.attempt)
        );
        add_mismatch(evaluation, message);
    }
}

fn is_outcome_allowed(last: &EvaluatedAttempt, outcome: &Outcome) -> bool {
    let allowed = &last.allowed;
    let is_interrupted = last.attempt.is_interrupted();
    match (outcome.state(), outcome.reason()) {
        (State::Delivered, _) => allowed.is_stop_allowed(StopReason::Delivered),
        (State::Cancelled, _) => is_interrupted || !allowed.is_only_stop_delivered(),
        (_, DeadLetterReason::Exhausted) => allowed.is_stop_allowed(StopReason::Exhausted),
        (_, DeadLetterReason::NotRetryable) => allowed.is_stop_allowed(StopReason::NotRetryable),
        (_, DeadLetterReason::Expired) => {
            is_interrupted || allowed.is_stop_allowed(StopReason::Expired)
        }
        (
            _,
            DeadLetterReason::DestinationBlocked
            | DeadLetterReason::EndpointDisabled
            | DeadLetterReason::Damaged,
        ) => !allowed.is_only_stop_delivered(),
        (_, DeadLetterReason::Unspecified) => {
            allowed.stop_reasons.iter().any(|reason| *reason != StopReason::Delivered)
        }
    }
}

/// Records that the run ended although the policy required a retry after `last`.
fn add_missing_retry(evaluation: &mut Evaluation, last: &EvaluatedAttempt) {
    let options = evaluation.options;
    let number = last.attempt.number + 1;
    let allowed = last.allowed.retry_window.map(|window| options.scale_window(window));
    evaluation.verdict.delays.push(RetryDelay { attempt: number, allowed, ..Default::default() });
    let promise = match last.continuation {
        Some(continuation) => format_continuation(continuation).into(),
        None if !options.policy.has_attempt_limit() => "unlimited attempts".into(),
        None => format!("up to {}", format_count(options.policy.max_attempts, "attempt")),
    };
    let message = format!(
        "attempt {number} never came after {}; the policy promises {promise}",
        format_attempt(last.attempt)
    );
    evaluation.verdict.add_finding(FindingRule::RetryMissing, number, message);
}

/// Checks `expect_attempts` and `expect_state`. Before the run has ended, only too many attempts
/// can be a finding.
pub fn check_expectations(evaluation: &mut Evaluation, last: Option<&EvaluatedAttempt>) {
    let Evaluation { options, run, verdict, followed_redirect_count, .. } = evaluation;
    let has_ended = run.reported_outcome.is_some() || verdict.is_passed();
    if let Some(expected) = options.expect_attempts {
        let expected = expected as usize;
        let actual = run.iter_received().count() - *followed_redirect_count;
        if actual > expected || (has_ended && actual < expected) {
            let message =
                format!("expected {}, but {actual} arrived", format_count(expected, "attempt"));
            verdict.add_finding(FindingRule::AttemptsMismatch, WHOLE_RUN, message);
        }
    }
    if let Some(expected) = options.expect_state
        && has_ended
    {
        check_expected_state(evaluation, last, expected);
    }
}

fn check_expected_state(
    evaluation: &mut Evaluation,
    last: Option<&EvaluatedAttempt>,
    expected: State,
) {
    let is_delivery_expected = expected == State::Delivered;
    let actual = match (evaluation.run.get_outcome(), last) {
        (Some(outcome), _) if outcome.state() == expected => return,
        (Some(outcome), _) => format!("the sender reports {}", format_outcome_keywords(outcome)),
        (None, Some(last))
            if is_delivery_expected && last.allowed.is_stop_allowed(StopReason::Delivered) =>
        {
            return;
        }
        (None, Some(last)) if is_delivery_expected || last.allowed.is_only_stop_delivered() => {
            format!("the run ended with {}", format_attempt(last.attempt))
        }
        (None, _) => {
            let reason = format!(
                "the absence of a retry does not prove {}; report the sender's outcome with \
                 ReportOutcome, or follow the sender with --sender",
                expected.to_keyword()
            );
            evaluation.verdict.mark_pending(None, reason);
            return;
        }
    };
    add_mismatch(evaluation, format!("expected {}, but {actual}", expected.to_keyword()));
}

fn add_mismatch(evaluation: &mut Evaluation, message: String) {
    evaluation.verdict.add_finding(FindingRule::OutcomeMismatch, WHOLE_RUN, message);
}
