//! Each wait below the cap is within its window, and uses the whole of a wide one.

use hookproof_proto::{Policy, policy::Jitter, text::format_count};

use crate::{
    audit::{
        check::{AuditCheck, CheckContext, Conclusion, FindingContext},
        planner::{MAX_WAITS, PlanResult, Planner},
        scenario::{Scenario, ScenarioGroup, group_separately},
        scenario_result::ScenarioResult,
        wait_sample::{Evidence, SAMPLE_SIZE, TIMER_NOISE, WaitSample, is_window_wide},
    },
    config::contract::Contract,
};

pub const CHECK: AuditCheck = AuditCheck {
    owns_finding,
    plan_follow_up,
    requires_complete_results: false,
    ..AuditCheck::new("backoff", ADVICE, plan_scenarios, evaluate_results)
};
const ADVICE: &str = "compare the sender's base delay and multiplier, or its list of waits, with the windows that `hookproof plan` prints";
const CONSTANT_WAIT_ADVICE: &str = "compute each wait from the number of attempts that have failed";
/// A sender whose jittered waits are a quarter shorter is early in at least half of its events.
const NARROW_WINDOW_SAMPLE_SIZE: usize = 6;
/// A window that ends, or is as wide as, this multiple of the first one promises growth.
const MIN_WINDOW_GROWTH: f64 = 1.5;

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    let event_count = choose_event_count(&planner.contract.policy, &list_waits(planner, false));
    Ok(group_separately(planner.plan_wait_sample(MAX_WAITS, event_count)?))
}

/// Lists the attempts whose following wait `max_delay` shortens, or those whose wait it does not.
pub(super) fn list_waits(planner: &Planner<'_>, is_capped: bool) -> Vec<u32> {
    let waits = 1..=planner.required_retries.min(MAX_WAITS);
    waits.filter(|failed| is_wait_capped(planner.contract, *failed) == is_capped).collect()
}

pub fn is_wait_capped(contract: &Contract, failed_attempt: u32) -> bool {
    contract.declared_policy.max_delay.is_some() && contract.policy.delays.is_capped(failed_attempt)
}

pub(super) fn choose_event_count(policy: &Policy, waits: &[u32]) -> usize {
    let has_range = |failed: &u32| !policy.compute_window(*failed, None).get_width().is_zero();
    if policy.jitter == Jitter::Decorrelated
        || waits.iter().any(|failed| is_window_wide(policy, *failed))
    {
        SAMPLE_SIZE
    } else if waits.iter().any(has_range) {
        NARROW_WINDOW_SAMPLE_SIZE
    } else {
        1
    }
}

fn owns_finding(context: &FindingContext<'_>) -> bool {
    context.is_backoff_mistimed() && !is_wait_capped(context.contract, context.finding.attempt - 1)
}

fn plan_follow_up(planner: &Planner<'_>, all_results: &[&ScenarioResult]) -> Vec<Scenario> {
    let waits = list_observable_waits(planner, false);
    let evidence = test_backoff(planner, all_results, &waits);
    plan_more_events(planner, &waits, &evidence)
}

pub(super) fn list_observable_waits(planner: &Planner<'_>, is_capped: bool) -> Vec<u32> {
    let mut waits = list_waits(planner, is_capped);
    waits.retain(|failed| *failed <= planner.count_observable_waits());
    waits
}

pub(super) fn plan_more_events(
    planner: &Planner<'_>,
    waits: &[u32],
    evidence: &Evidence,
) -> Vec<Scenario> {
    match (evidence, waits.last().map(|last| planner.plan_recovery(*last))) {
        (Evidence::Insufficient(_), Some(Ok(scenario))) => {
            vec![scenario; choose_event_count(&planner.contract.policy, waits).max(2)]
        }
        _ => Vec::new(),
    }
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    let planner = context.planner;
    let waits = list_observable_waits(planner, false);
    match test_backoff(planner, context.all_results, &waits) {
        Evidence::Violation(violation) => Conclusion::Failed(violation),
        Evidence::Insufficient(observation) => Conclusion::Unobserved(observation),
        Evidence::Partial(observation)
            if planner.check_waits_fit(&list_waits(planner, false)).is_ok() =>
        {
            Conclusion::Warned(observation)
        }
        Evidence::Sufficient | Evidence::Partial(_) => {
            match (planner.check_waits_fit(&list_waits(planner, false)), waits.len()) {
                (Err(reason), count) => Conclusion::Unobserved(format!(
                    "{} on time, but {reason}",
                    format_count(count, "wait")
                )),
                (Ok(()), 0) => Conclusion::Skipped("max_delay limits every wait; see cap".into()),
                (Ok(()), 1) => Conclusion::Passed("the wait was within its window".into()),
                (Ok(()), count) => {
                    Conclusion::Passed(format!("{count} waits, each within its window"))
                }
            }
        }
    }
}

fn test_backoff(planner: &Planner<'_>, results: &[&ScenarioResult], waits: &[u32]) -> Evidence {
    let policy = &planner.contract.policy;
    match test_waits(policy, results, waits) {
        Evidence::Sufficient if !policy.delays.has_uniform_distribution() => {
            test_growth(policy, results, waits)
        }
        evidence => evidence,
    }
}

/// Tests that each of `waits` was observed, and that none is shorter than its window promises.
pub(super) fn test_waits(policy: &Policy, results: &[&ScenarioResult], waits: &[u32]) -> Evidence {
    let mut evidence = Evidence::Sufficient;
    for failed in waits.iter().rev() {
        let sample = WaitSample::from_results(policy, results, *failed);
        if sample.waits.is_empty() {
            let attempt = failed + 1;
            evidence = Evidence::Insufficient(format!(
                "the wait before attempt {attempt} was never measured: the attempt did not come, or the machine stalled"
            ));
        } else if is_window_wide(policy, *failed) && sample.test_upper_end() != Evidence::Sufficient
        {
            let text = sample.format_comparison();
            // Except under full jitter, a first wait that is short but never early lacks jitter.
            let lacks_jitter = policy.jitter != Jitter::Full
                && WaitSample::from_results(policy, results, 1).is_too_short();
            if sample.is_too_short() && !lacks_jitter {
                return Evidence::Violation(sample.build_violation(
                    format!("the waits are too short: {text}"),
                    ADVICE,
                    "short wait",
                ));
            }
            evidence = Evidence::Insufficient(text);
        }
    }
    evidence
}

/// Windows are only bounds, so a constant wait can be within all of a series that grows.
fn test_growth(policy: &Policy, results: &[&ScenarioResult], waits: &[u32]) -> Evidence {
    let samples = waits.iter().map(|failed| WaitSample::from_results(policy, results, *failed));
    let (Some(first), Some(last)) =
        (samples.clone().next(), samples.max_by_key(|sample| sample.window.max))
    else {
        return Evidence::Sufficient;
    };
    let promises_growth =
        last.window.max > first.window.max.mul_f64(MIN_WINDOW_GROWTH) + TIMER_NOISE;
    if !promises_growth
        || last.window.min > first.window.max
        || last.get_quantile(0.75) > first.get_quantile(0.75) + TIMER_NOISE
    {
        return Evidence::Sufficient;
    }
    let observation = format!(
        "{}, and {}, where the windows grow from {} to {}",
        first.format_observation(),
        last.format_observation(),
        first.window,
        last.window
    );
    let is_constant = last.waits.len() >= NARROW_WINDOW_SAMPLE_SIZE
        && last.get_quantile(0.75).abs_diff(first.get_quantile(0.25)) < TIMER_NOISE;
    if last.window.get_width() <= first.window.get_width().mul_f64(MIN_WINDOW_GROWTH) {
        Evidence::Partial(format!(
            "the waits were on time, but did not grow, as when a polling interval hides them: {observation}"
        ))
    } else if is_constant {
        let message = format!("the waits do not grow: {observation}");
        Evidence::Violation(last.build_violation(
            message,
            CONSTANT_WAIT_ADVICE,
            "wait did not grow",
        ))
    } else {
        Evidence::Insufficient(format!("no growth was observed: {observation}"))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hookproof_proto::time;

    use super::*;
    use crate::audit::test_support::{
        evaluate_run, parse_contract, parse_policy, plan_labels, simulate_check,
    };

    fn evaluate_constant_waits(contract: &Contract, wait_ms: u64) -> Conclusion {
        let mut run = simulate_check(&CHECK, contract);
        assert!(matches!(evaluate_run(&run, contract), Conclusion::Passed(_)));
        for wait in run.groups.iter_mut().flat_map(|group| &mut group.results[0].verdict.waits) {
            wait.observed = Some(time::to_proto(Duration::from_millis(wait_ms)));
        }
        evaluate_run(&run, contract)
    }

    #[test]
    fn waits_beyond_the_time_limit_are_unobserved() {
        assert_eq!(plan_labels(&CHECK, "").unwrap(), ["503 x6, 200"]);
        let contract = parse_contract("");
        let Conclusion::Unobserved(message) =
            evaluate_run(&simulate_check(&CHECK, &contract), &contract)
        else {
            panic!("the last three waits were not observed")
        };
        assert!(message.contains("before attempts 8 to 10"), "{message}");
    }

    #[test]
    fn constant_waits_fail_under_full_jitter_and_under_windows_that_widen() {
        let full_jitter = parse_contract("max_attempts = 5\njitter = 'full'");
        assert!(matches!(evaluate_constant_waits(&full_jitter, 100), Conclusion::Failed(_)));
        let widening = parse_policy("windows = [['1s', '2s'], ['1s', '4s']]");
        assert!(matches!(evaluate_constant_waits(&widening, 1000), Conclusion::Failed(_)));
        let polled = parse_policy("windows = [['0s', '1s'], ['900ms', '1900ms']]");
        assert!(matches!(evaluate_constant_waits(&polled, 1000), Conclusion::Warned(_)));
    }
}
