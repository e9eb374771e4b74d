//! Discards the problems that another problem explains, so that one cause gives one finding.

use hookproof_proto::{FindingRule, policy::Jitter};

use super::{
    attribution::{Certainty, Problem},
    check::AuditCheck,
    checks::{
        backoff, cap, exhaustion, isolation, jitter, retry_after_date, retry_after_limit,
        retry_after_seconds, retryable_statuses,
    },
    planner::MAX_WAITS,
    scenario_result::ScenarioResult,
    wait_sample::WaitSample,
};
use crate::config::contract::Contract;

pub fn reduce_to_root_causes(
    contract: &Contract,
    results: &[&ScenarioResult],
    selected_checks: &[&AuditCheck],
    problems: &mut Vec<Problem<'_>>,
) {
    for problem in problems.iter_mut() {
        if problem.source == &jitter::CHECK
            && problem.is_mistimed_retry()
            && !selected_checks.contains(&problem.owner)
        {
            problem.owner = &jitter::CHECK;
        }
    }
    // A check that is not reported must not hide the failure of one that is.
    problems.retain(|problem| selected_checks.contains(&problem.owner));
    let is_jitter_too_wide =
        selected_checks.contains(&&jitter::CHECK) && is_jitter_too_wide(contract, results);
    for problem in problems.iter_mut() {
        let is_backoff_mistimed =
            problem.is_mistimed_retry() && [&backoff::CHECK, &cap::CHECK].contains(&problem.owner);
        if is_backoff_mistimed && is_jitter_too_wide {
            problem.owner = &jitter::CHECK;
        }
    }
    let mut causes: Vec<_> = problems
        .iter()
        .filter(|problem| problem.certainty == Certainty::Confirmed)
        .cloned()
        .collect();
    // Many problems have the same cause, and the comparison below is quadratic.
    causes.dedup_by_key(|cause| {
        (cause.owner, cause.rule, cause.attempt, cause.get_preceding_status())
    });
    problems
        .retain(|problem| !causes.iter().any(|cause| is_explained_by(contract, problem, cause)));
}

fn is_jitter_too_wide(contract: &Contract, results: &[&ScenarioResult]) -> bool {
    let policy = &contract.policy;
    let is_too_wide = |failed| {
        WaitSample::from_results(policy, results, failed).is_too_wide(contract.timing.early)
    };
    policy.jitter != Jitter::None && (1..policy.max_attempts.min(MAX_WAITS)).any(is_too_wide)
}

fn is_explained_by(contract: &Contract, problem: &Problem<'_>, cause: &Problem<'_>) -> bool {
    if cause.owner == problem.owner {
        return false;
    }
    let has_same_rule = cause.rule.is_some() && cause.rule == problem.rule;
    if cause.owner == &retry_after_limit::CHECK && problem.owner == &retry_after_date::CHECK {
        // A limit that is too small shortens the wait for a date to the same length.
        let waits = cause.get_observed_wait().zip(problem.get_observed_wait());
        has_same_rule
            && waits.is_some_and(|(limit, wait)| limit.abs_diff(wait) <= contract.timing.late)
    } else if cause.is_mistimed_retry() && problem.is_mistimed_retry() {
        // A wrong base or multiplier also moves the attempt at which the cap applies.
        cause.owner == &backoff::CHECK
            || cause.owner == &jitter::CHECK
            || (cause.owner == &cap::CHECK && problem.owner != &backoff::CHECK)
    } else if cause.owner == &exhaustion::CHECK
        && cause.result.scenario.is_baseline
        && has_same_rule
    {
        match cause.rule {
            Some(FindingRule::RetryMissing) => problem.attempt >= cause.attempt,
            _ => problem.owner == &isolation::CHECK,
        }
    } else if problem.owner == &retry_after_limit::CHECK
        && cause.owner == &retry_after_seconds::CHECK
    {
        true
    } else {
        // A status that is never retried is not retried with a Retry-After either.
        cause.owner == &retryable_statuses::CHECK
            && has_same_rule
            && !problem.result.scenario.is_baseline
            && cause.get_preceding_status() == problem.get_preceding_status()
    }
}
