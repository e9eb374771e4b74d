//! A wait that would exceed `max_delay` is limited to it.

use hookproof_proto::time;

use super::backoff::{
    choose_event_count, is_wait_capped, list_observable_waits, list_waits, plan_more_events,
    test_waits,
};
use crate::{
    audit::{
        check::{AuditCheck, CheckContext, Conclusion, FindingContext},
        planner::{
            MAX_EVENT_MISS_PROBABILITY, MAX_WAITS, PlanResult, Planner, compute_sample_size,
        },
        scenario::{Scenario, ScenarioGroup, group_separately},
        scenario_result::ScenarioResult,
        violation::Violation,
        wait_sample::Evidence,
    },
    config::contract::Contract,
};

pub const CHECK: AuditCheck = AuditCheck {
    owns_finding,
    plan_follow_up,
    requires_complete_results: false,
    ..AuditCheck::new("cap", ADVICE, plan_scenarios, evaluate_results)
};
const ADVICE: &str = "limit each wait to max_delay";
pub const LOW_CAP_ADVICE: &str = "the sender's longest wait is below max_delay; raise its limit, or lower max_delay in the contract";

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    if planner.contract.declared_policy.max_delay.is_none() {
        return Err("the policy states no max_delay".into());
    }
    let waits = list_waits(planner, true);
    if waits.is_empty() {
        return Err("no wait of the policy would exceed max_delay".into());
    }
    planner.check_waits_fit(&waits[..1])?;
    let event_count = find_miss_probability(planner).map_or(1, compute_sample_size);
    let event_count = event_count.max(choose_event_count(&planner.contract.policy, &waits));
    Ok(group_separately(planner.plan_wait_sample(MAX_WAITS, event_count)?))
}

/// Returns the probability that one event of a sender without a cap is on time, if that is low
/// enough to detect such a sender.
fn find_miss_probability(planner: &Planner<'_>) -> Option<f64> {
    let waits = list_observable_waits(planner, true).into_iter();
    let probability =
        waits.map(|failed| compute_miss_probability(planner.contract, failed)).product();
    (probability <= MAX_EVENT_MISS_PROBABILITY).then_some(probability)
}

/// Returns the probability that a sender without a cap is still on time after attempt `failed`.
fn compute_miss_probability(contract: &Contract, failed: u32) -> f64 {
    let policy = &contract.policy;
    let Some(uncapped_delay) = policy.delays.compute_delay_above_cap(failed) else { return 1.0 };
    let max_tolerated_wait = policy.compute_scaled_window(failed, None).max + contract.timing.late;
    let max_tolerated_factor =
        max_tolerated_wait.div_duration_f64(policy.scale_delay(uncapped_delay));
    let min_factor = policy.jitter.compute_factor(0.0);
    let max_factor = policy.jitter.compute_factor(1.0);
    if max_tolerated_factor < min_factor {
        0.0
    } else if max_tolerated_factor >= max_factor {
        1.0
    } else {
        (max_tolerated_factor - min_factor) / (max_factor - min_factor)
    }
}

fn owns_finding(context: &FindingContext<'_>) -> bool {
    context.is_backoff_mistimed() && is_wait_capped(context.contract, context.finding.attempt - 1)
}

fn plan_follow_up(planner: &Planner<'_>, all_results: &[&ScenarioResult]) -> Vec<Scenario> {
    let waits = list_observable_waits(planner, true);
    plan_more_events(planner, &waits, &test_waits(&planner.contract.policy, all_results, &waits))
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    let (planner, policy) = (context.planner, &context.contract.policy);
    let test = |is_capped| {
        test_waits(policy, context.all_results, &list_observable_waits(planner, is_capped))
    };
    match test(true) {
        Evidence::Violation(_) if matches!(test(false), Evidence::Violation(_)) => {
            Conclusion::Unobserved(
                "the waits below the cap are too short as well; see backoff".into(),
            )
        }
        Evidence::Violation(violation) => {
            Conclusion::Failed(Violation { advice: Some(LOW_CAP_ADVICE), ..violation })
        }
        Evidence::Insufficient(observation) | Evidence::Partial(observation) => {
            Conclusion::Unobserved(observation)
        }
        Evidence::Sufficient
            if let Err(reason) = planner.check_waits_fit(&list_waits(planner, true)) =>
        {
            Conclusion::Unobserved(reason.to_string())
        }
        Evidence::Sufficient if find_miss_probability(planner).is_none() => Conclusion::Skipped(
            "the waits are on time, but so would be those of a sender with no cap".into(),
        ),
        Evidence::Sufficient => {
            let max_delay = time::from_proto_or_zero(context.contract.declared_policy.max_delay);
            Conclusion::Passed(format!("the wait stopped growing at {}", time::format(max_delay)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::test_support::{evaluate_run, parse_contract, plan_labels, simulate_check};

    #[test]
    fn plan_covers_every_capped_wait() {
        assert!(plan_labels(&CHECK, "max_delay = '400ms'\nmax_attempts = 4").is_err());
        assert_eq!(plan_labels(&CHECK, "max_delay = '400ms'").unwrap(), ["503 x9, 200"]);
        assert_eq!(plan_labels(&CHECK, "max_delay = '400ms'\njitter = 'full'").unwrap().len(), 24);
    }

    #[test]
    fn cap_passes_only_if_a_sender_without_it_would_be_late() {
        // An uncapped wait of 200ms is within the late tolerance of a 150ms cap, but 400ms is not.
        for (max_attempts, is_passed) in [(3, false), (4, true)] {
            let contract =
                parse_contract(&format!("max_delay = '150ms'\nmax_attempts = {max_attempts}"));
            let conclusion = evaluate_run(&simulate_check(&CHECK, &contract), &contract);
            assert_eq!(matches!(conclusion, Conclusion::Passed(_)), is_passed, "{conclusion:?}");
        }
    }
}
