//! A Retry-After beyond `max_retry_after` is shortened to exactly that.

use std::time::Duration;

use hookproof_proto::{time, v1};

use super::retry_after_seconds::{build_step, list_statuses};
use crate::{
    audit::{
        check::{AuditCheck, CheckContext, Conclusion},
        planner::{PlanResult, Planner},
        scenario::{Scenario, ScenarioGroup, group_separately},
    },
    config::contract::Contract,
};

pub const CHECK: AuditCheck =
    AuditCheck::new("retry-after-limit", ADVICE, plan_scenarios, evaluate_results);
const ADVICE: &str =
    "wait for a Retry-After up to max_retry_after, and for exactly that if it is longer";
/// If the limit is too long to observe, a Retry-After of this much real time detects a small one.
const PARTIAL_TEST_DURATION: Duration = Duration::from_secs(10);

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    let Contract { policy, declared_policy, timing, .. } = planner.contract;
    if declared_policy.max_retry_after.is_none() || policy.retry_after == v1::RetryAfter::Ignore {
        return Err("the policy has no max_retry_after".into());
    }
    if policy.max_age.is_some_and(|max_age| max_age < policy.max_retry_after + timing.late) {
        return Err("max_age ends the run before max_retry_after applies".into());
    }
    let status = list_statuses(planner)?[0];
    let unscale = |duration| time::multiply_saturating(duration, policy.time_scale);
    let plan = |delay: Duration| {
        Scenario::new_recovery(&build_step(status, Duration::from_secs(delay.as_secs())), 1)
    };
    // A sender with no limit, or a higher one, is late even at the end of the first window.
    let allowed = policy.max_retry_after.max(policy.compute_window(1, None).max);
    let scenario = plan(allowed * 2 + unscale(timing.late * 2) + Duration::from_secs(1));
    if planner.is_within_time_limit(&scenario) {
        return Ok(group_separately([scenario]));
    }
    Ok(group_separately([plan(unscale(PARTIAL_TEST_DURATION.min(planner.time_limit)))]))
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    let result = context.own_results[0];
    let limit = context.contract.policy.max_retry_after;
    let requested = time::from_proto_or_zero(result.scenario.get_first_step().retry_after);
    let (requested_text, limit_text) = (time::format(requested), time::format(limit));
    if !result.verdict.passed {
        Conclusion::Unobserved(
            "the wait was wrong for another reason; see backoff and retry-after-seconds".into(),
        )
    } else if requested > limit {
        Conclusion::Passed(format!("shortened a Retry-After of {requested_text} to {limit_text}"))
    } else {
        Conclusion::Unobserved(format!(
            "waited for a Retry-After of {requested_text}, but one of {limit_text} would end {}",
            context.planner.describe_time_limit()
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::test_support::{evaluate_run, parse_contract, plan_labels, simulate_check};

    #[test]
    fn limit_beyond_the_time_limit_is_tested_in_part_and_never_passes() {
        assert_eq!(
            plan_labels(&CHECK, "max_retry_after = '2s'").unwrap(),
            ["429 (Retry-After: 5), 200"]
        );
        assert_eq!(
            plan_labels(&CHECK, "max_retry_after = '1h'").unwrap(),
            ["429 (Retry-After: 10), 200"]
        );
        let contract = parse_contract("max_retry_after = '1h'");
        let conclusion = evaluate_run(&simulate_check(&CHECK, &contract), &contract);
        assert!(matches!(conclusion, Conclusion::Unobserved(_)), "{conclusion:?}");
    }
}
