//! States what was expected and observed for a verifier's finding, and selects the advice that
//! fits it.

use hookproof_proto::{
    FindingRule,
    describe::{RetryWait, format_answer},
    retry_on::is_success,
    time, v1,
};

use super::{
    attribution::Problem,
    checks::{
        backoff, cap, dead_letter, exhaustion, isolation, jitter, payload_stable, redirect,
        retry_after_date, retry_after_limit, retry_after_seconds, stops_on_success, timeout,
    },
    response_bodies::describe_body,
    scenario::has_retry_after,
    violation::{CHANGED_BODY_MARK, Target, Violation},
};
use crate::config::contract::Contract;

const NO_RETRY_ADVICE: &str = "retry an attempt that failed; the sender made only one";
const TOO_FEW_ADVICE: &str = "the sender stops too soon; raise its limit, or lower max_attempts, which counts the first attempt";
const NO_WAIT_ADVICE: &str = "wait before each retry, and check the unit of the sender's delay";
const FAILURE_KIND_ADVICE: &str = "use the same backoff after this kind of failure as after a 503";
const LATE_ADVICE: &str = "compare the sender's delays with the windows that `hookproof plan` \
    prints. If it polls a queue, raise late in [timing] to its polling interval";
const BODY_ADVICE: &str = "retry by the status alone, whatever the response's body is";
const UNREAD_RETRY_AFTER_ADVICE: &str = "retry after a response with Retry-After too, and use the backoff if the header cannot be parsed";
const SHORT_TIMEOUT_ADVICE: &str = "raise the HTTP client's timeout, or lower attempt_timeout";

pub fn explain_problem(contract: &Contract, problem: &Problem<'_>) -> Violation {
    if let Some(violation) = &problem.violation {
        return violation.clone();
    }
    let Problem { result, attempt, .. } = *problem;
    let previous = attempt.saturating_sub(1);
    let find_answer = |number| {
        let mut attempts = result.verdict.attempts.iter();
        attempts.find(|attempt| attempt.number == number)?.answer.as_ref()
    };
    let cause = match find_answer(previous) {
        Some(answer) => format!("attempt {previous} ({})", format_answer(answer)),
        None => format!("attempt {previous}"),
    };
    let wait = result.verdict.waits.iter().find(|wait| wait.attempt == attempt);
    let expected_retry = match wait.and_then(|wait| RetryWait::from(wait).allowed.as_window()) {
        Some(window) => format!("attempt {attempt}, {window} after {cause}"),
        None => format!("attempt {attempt}, once {cause} has ended"),
    };
    let observed_retry = match problem.get_observed_wait() {
        Some(wait) => format!("attempt {attempt} after {}", time::format(wait)),
        None => format!("attempt {attempt}, before attempt {previous} had ended"),
    };
    let expected_abort = || {
        let timeout = time::format(contract.policy.attempt_timeout);
        format!("attempt {attempt} is aborted after {timeout}")
    };
    let observed_abort = || match find_answer(attempt) {
        Some(answer) => {
            format!("an abort after {}", time::format(time::from_proto_or_zero(answer.duration)))
        }
        None => "no abort".into(),
    };
    let message = || problem.message.clone();

    let mut target = Target::Attempt(attempt);
    let (expected, observed, mark) = match problem.rule {
        Some(FindingRule::RetryEarly) => (expected_retry, observed_retry, "early"),
        Some(FindingRule::RetryLate) => (expected_retry, observed_retry, "late"),
        Some(FindingRule::RetryAfterIgnored) => {
            (expected_retry, observed_retry, "before Retry-After")
        }
        Some(FindingRule::RetryMissing) => {
            target = Target::Attempt(previous);
            (expected_retry, format!("no attempt {attempt}"), "not retried")
        }
        Some(FindingRule::RetryUnexpected) => {
            (format!("no attempt after {cause}"), observed_retry, "unexpected retry")
        }
        Some(FindingRule::TimeoutEarly) => (expected_abort(), observed_abort(), "aborted early"),
        Some(FindingRule::TimeoutLate) => {
            (expected_abort(), observed_abort(), "not aborted in time")
        }
        Some(FindingRule::RedirectFollowed) => (
            format!("no request to the Location of {cause}"),
            format!("attempt {attempt} went to another path"),
            "followed the redirect",
        ),
        Some(FindingRule::PayloadChanged) => {
            ("the body of attempt 1 on every retry".into(), message(), CHANGED_BODY_MARK)
        }
        Some(FindingRule::OutcomeMismatch | FindingRule::OutcomeRepeated) => {
            target = Target::LastAttempt;
            ("one outcome, which agrees with the responses".into(), message(), "wrong outcome")
        }
        // The other rules need options of Verify that the audit does not set.
        _ => ("attempts that meet the contract".into(), message(), "violation"),
    };
    let advice = select_advice(contract, problem);
    Violation { message: message(), expected, observed, advice, target, mark }
}

fn select_advice(contract: &Contract, problem: &Problem<'_>) -> Option<&'static str> {
    let Problem { owner, result, attempt, .. } = *problem;
    let step = result.scenario.get_step(attempt.saturating_sub(1));
    Some(match problem.rule? {
        FindingRule::RetryEarly | FindingRule::RetryLate => {
            select_timing_advice(contract, problem, step)
        }
        FindingRule::RetryAfterIgnored if step.retry_after_as_date => {
            retry_after_date::CHECK.advice
        }
        FindingRule::RetryAfterIgnored if owner == &retry_after_limit::CHECK => owner.advice,
        FindingRule::RetryAfterIgnored => retry_after_seconds::CHECK.advice,
        FindingRule::RetryMissing if has_retry_after(step) => UNREAD_RETRY_AFTER_ADVICE,
        FindingRule::RetryMissing if owner == &exhaustion::CHECK && attempt <= 2 => NO_RETRY_ADVICE,
        FindingRule::RetryMissing if owner == &exhaustion::CHECK => TOO_FEW_ADVICE,
        FindingRule::RetryMissing if describe_body(step).is_some() => BODY_ADVICE,
        FindingRule::RetryUnexpected if is_success(step.status) => stops_on_success::CHECK.advice,
        FindingRule::RetryMissing | FindingRule::RetryUnexpected => owner.advice,
        FindingRule::TimeoutEarly => SHORT_TIMEOUT_ADVICE,
        FindingRule::TimeoutLate => timeout::MISSING_TIMEOUT_ADVICE,
        FindingRule::RedirectFollowed => redirect::CHECK.advice,
        FindingRule::PayloadChanged => payload_stable::CHECK.advice,
        FindingRule::OutcomeMismatch | FindingRule::OutcomeRepeated => dead_letter::CHECK.advice,
        _ => return None,
    })
}

/// `step` is the response before the mistimed retry.
fn select_timing_advice(
    contract: &Contract,
    problem: &Problem<'_>,
    step: &v1::Step,
) -> &'static str {
    let owner = problem.owner;
    let is_early = problem.rule == Some(FindingRule::RetryEarly);
    let is_immediate =
        problem.get_observed_wait().is_some_and(|wait| wait <= contract.timing.early);
    let is_replacing = contract.policy.retry_after == v1::RetryAfter::Replace;
    if owner == &cap::CHECK && is_early {
        cap::LOW_CAP_ADVICE
    } else if [&cap::CHECK, &jitter::CHECK, &isolation::CHECK, &retry_after_limit::CHECK]
        .contains(&owner)
    {
        owner.advice
    } else if has_retry_after(step) && is_early && !is_replacing {
        retry_after_seconds::SHORT_RETRY_AFTER_ADVICE
    } else if [&retry_after_seconds::CHECK, &retry_after_date::CHECK].contains(&owner)
        && has_retry_after(step)
    {
        owner.advice
    } else if step.fault() == v1::Fault::Hang {
        // The wait is measured from the declared timeout if the connection stays open.
        if is_early { SHORT_TIMEOUT_ADVICE } else { timeout::MISSING_TIMEOUT_ADVICE }
    } else if is_early && is_immediate {
        NO_WAIT_ADVICE
    } else if owner != &backoff::CHECK && !problem.result.scenario.is_baseline {
        FAILURE_KIND_ADVICE
    } else if is_early {
        backoff::CHECK.advice
    } else {
        LATE_ADVICE
    }
}
