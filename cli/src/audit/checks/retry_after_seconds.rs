//! A Retry-After in seconds changes the wait as `retry_after` specifies, whether it is longer or
//! shorter than the backoff.

use std::time::Duration;

use hookproof_proto::{describe::RetryWait, retry_on::AttemptFailure, time, v1};

use crate::{
    audit::{
        check::{AuditCheck, CheckContext, Conclusion},
        planner::{
            MAX_EVENT_MISS_PROBABILITY, PlanResult, Planner, SkipReason, compute_sample_size,
        },
        scenario::{Scenario, ScenarioGroup, build_status_step, group_separately, has_retry_after},
        scenario_result::ScenarioResult,
        violation::{Target, Violation},
        wait_sample::{MAX_FALSE_FAILURE_PROBABILITY, TIMER_NOISE, compute_fraction_below},
    },
    config::contract::Contract,
};

pub const CHECK: AuditCheck =
    AuditCheck::new("retry-after-seconds", ADVICE, plan_scenarios, evaluate_results);
const ADVICE: &str =
    "read Retry-After as seconds, and apply it to the wait as retry_after specifies";
pub const SHORT_RETRY_AFTER_ADVICE: &str = "do not let a Retry-After shorten the backoff, or set retry_after = \"replace\" in the contract";
/// The statuses with which receivers usually send Retry-After.
const PREFERRED_STATUSES: [u16; 2] = [429, 503];
/// `max_age` must exceed the Retry-After by this much, which covers the rounding of a date.
const MAX_AGE_MARGIN: Duration = Duration::from_millis(1500);
/// A short Retry-After is tested only where jitter imitates it with at most this probability.
const MAX_IMITATION_PROBABILITY: f64 = 0.35;

pub(super) fn build_step(status: u16, retry_after: Duration) -> v1::Step {
    v1::Step { retry_after: Some(time::to_proto(retry_after)), ..build_status_step(status) }
}

/// Lists the retryable statuses with which to send Retry-After. The list is not empty.
pub(super) fn list_statuses(planner: &Planner<'_>) -> PlanResult<Vec<u16>> {
    let declared = &planner.contract.declared_policy;
    if declared.retry_after() == v1::RetryAfter::Unspecified && declared.max_retry_after.is_none() {
        return Err("the policy has no retry_after".into());
    }
    planner.require_retry()?;
    let listed = &planner.contract.policy.retry_after_on;
    let mut statuses = if listed.is_empty() { PREFERRED_STATUSES.to_vec() } else { listed.clone() };
    statuses.retain(|status| planner.is_retryable(AttemptFailure::Status(*status)));
    if statuses.is_empty() {
        let fallback = planner.list_retryable_statuses().find(|_| listed.is_empty());
        statuses.push(fallback.ok_or("the policy retries no status on which Retry-After applies")?);
    }
    Ok(statuses)
}

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    let mut scenarios = plan_long_retry_after(planner)?;
    let status = list_statuses(planner)?[0];
    // Some senders treat 0 as no header, so 1 is tested too.
    for seconds in [0, 1] {
        scenarios.extend(plan_short_retry_after(
            planner,
            build_step(status, Duration::from_secs(seconds)),
        ));
    }
    Ok(group_separately(scenarios))
}

pub(super) fn plan_long_retry_after(planner: &Planner<'_>) -> PlanResult<Vec<Scenario>> {
    let mut statuses = list_statuses(planner)?;
    let listed = &planner.contract.policy.retry_after_on;
    // The header must be ignored on the statuses that `retry_after_on` omits.
    let is_omitted = |status: &u16| !listed.is_empty() && !listed.contains(status);
    let candidates = PREFERRED_STATUSES.into_iter().chain([500]).filter(is_omitted);
    statuses
        .extend(candidates.filter(|status| planner.is_retryable(AttemptFailure::Status(*status))));
    let retry_after = choose_retry_after(planner.contract)?;
    Ok(statuses
        .into_iter()
        .map(|status| Scenario::new_recovery(&build_step(status, retry_after), 1))
        .collect())
}

/// Plans `step` before a wait whose backoff exceeds its Retry-After, if the policy has such a wait.
/// Only there do `at_least` and `replace` differ.
pub(super) fn plan_short_retry_after(planner: &Planner<'_>, step: v1::Step) -> Vec<Scenario> {
    let Contract { policy, timing, .. } = planner.contract;
    // Under `replace`, one late event shows the backoff. Otherwise all events must be too early.
    let expects_replacement = policy.retry_after == v1::RetryAfter::Replace
        && step.retry_after.is_some_and(|delay| delay.seconds > 0);
    let (tolerance, max_probability) = if expects_replacement {
        (timing.late, MAX_EVENT_MISS_PROBABILITY)
    } else {
        (timing.early, MAX_IMITATION_PROBABILITY)
    };
    let threshold =
        policy.scale_delay(time::from_proto_or_zero(step.retry_after)) + tolerance + TIMER_NOISE;
    let probabilities = (1..=planner.count_observable_waits()).map(|failed| {
        (failed, compute_fraction_below(policy.compute_scaled_window(failed, None), threshold))
    });
    let Some((failed, probability)) = probabilities
        .min_by(|left, right| left.1.total_cmp(&right.1))
        .filter(|(_, probability)| *probability <= max_probability)
    else {
        return Vec::new();
    };
    let event_count = if expects_replacement {
        compute_sample_size(probability)
    } else {
        (MAX_FALSE_FAILURE_PROBABILITY.ln() / probability.ln()).ceil().max(1.0) as usize
    };
    let scenario =
        planner.plan_recovery(failed).map(|scenario| scenario.replace_response(failed, step));
    scenario.map(|scenario| vec![scenario; event_count]).unwrap_or_default()
}

/// Returns whole seconds, so far beyond the first backoff window that no wait satisfies both.
fn choose_retry_after(contract: &Contract) -> PlanResult<Duration> {
    let Contract { policy, timing, .. } = contract;
    let tolerance = time::multiply_saturating(timing.early + timing.late * 2, policy.time_scale);
    let min_retry_after = policy.compute_window(1, None).max + tolerance;
    let retry_after = Duration::from_secs(min_retry_after.as_secs() + 1);
    if policy.retry_after == v1::RetryAfter::AtLeast && policy.max_retry_after < min_retry_after {
        return Err("max_retry_after allows no Retry-After beyond the first wait".into());
    }
    let exceeds_max_age = policy.max_age.is_some_and(|age| age < retry_after + MAX_AGE_MARGIN);
    if exceeds_max_age && policy.retry_after != v1::RetryAfter::Ignore {
        return Err(SkipReason::Unobservable(
            "max_age allows no Retry-After beyond the first wait".into(),
        ));
    }
    Ok(retry_after)
}

/// Returns the requested and the observed length of the wait that follows the Retry-After.
pub fn measure_wait(contract: &Contract, result: &ScenarioResult) -> Option<(Duration, Duration)> {
    let failed = result.scenario.count_waits();
    let step = Some(result.scenario.get_step(failed)).filter(|step| has_retry_after(step))?;
    let requested = contract.policy.scale_delay(time::from_proto_or_zero(step.retry_after));
    Some((requested, RetryWait::from(result.verdict.waits.get(failed as usize - 1)?).observed?))
}

pub(super) fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    let Contract { policy, timing, .. } = context.contract;
    if context.own_results.iter().any(|result| result.is_mistimed()) {
        return Conclusion::Unobserved(
            "the waits are wrong without Retry-After too; see backoff".into(),
        );
    }
    let mut short_waits: Vec<_> = context
        .own_results
        .iter()
        .filter_map(|result| {
            let backoff = policy.compute_scaled_window(result.scenario.count_waits(), None);
            measure_wait(context.contract, result).filter(|(requested, _)| *requested < backoff.max)
        })
        .collect();
    short_waits.sort();
    // Under wide jitter, a sender that takes the short Retry-After is within the window.
    for waits in short_waits.chunk_by(|left, right| left.0 == right.0) {
        let (requested, max_observed) = waits[waits.len() - 1];
        if policy.retry_after != v1::RetryAfter::Replace
            && max_observed <= requested + timing.early + TIMER_NOISE
        {
            let (requested_text, count) = (time::format(requested), waits.len());
            return Conclusion::Failed(Violation {
                message: format!(
                    "after a Retry-After of {requested_text}, each of {count} events waited only that long, and not its backoff"
                ),
                expected: format!("the usual backoff, which is longer than {requested_text}"),
                observed: format!("waits of at most {}", time::format(max_observed)),
                advice: Some(SHORT_RETRY_AFTER_ADVICE),
                target: Target::WaitAfterRetryAfter(requested),
                mark: "skipped its backoff",
            });
        }
    }
    let long_wait = match policy.retry_after {
        v1::RetryAfter::Ignore => "ignored a Retry-After that exceeded its backoff",
        _ => "waited for a Retry-After that exceeded its backoff",
    };
    Conclusion::Passed(match short_waits.last() {
        Some((requested, _))
            if policy.retry_after == v1::RetryAfter::Replace && !requested.is_zero() =>
        {
            format!("{long_wait}, and for a shorter one")
        }
        Some(_) if policy.retry_after != v1::RetryAfter::Replace => {
            format!("{long_wait}, and kept its backoff after a shorter one")
        }
        _ => long_wait.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::test_support::plan_labels;

    #[test]
    fn retry_after_is_tested_above_and_below_the_scaled_backoff() {
        let plan_with = |key: &str| {
            plan_labels(&CHECK, &format!("retry_after = 'replace'\nretry_on = [500]\n{key}"))
        };
        let expected = [
            "500 (Retry-After: 1), 200",
            "500 (Retry-After: 0), 200",
            "500 x4, 500 (Retry-After: 1), 200",
        ];
        assert_eq!(plan_with("").unwrap(), expected);
        assert_eq!(plan_with("time_scale = 100").unwrap()[0], "500 (Retry-After: 32), 200");
        assert!(matches!(plan_with("max_age = '2s'"), Err(SkipReason::Unobservable(_))));
    }
}
