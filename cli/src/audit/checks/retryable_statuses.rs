//! Each listed status in `retry_on` is retried, and so are common and rare members of its classes.

use std::collections::BTreeSet;

use crate::audit::{
    check::{AuditCheck, CheckContext, Conclusion},
    planner::{PlanResult, Planner},
    response_bodies::list_body_steps,
    scenario::{Scenario, ScenarioGroup, build_status_step, group_separately},
};

pub const CHECK: AuditCheck =
    AuditCheck::new("retryable-statuses", ADVICE, plan_scenarios, evaluate_results);
const ADVICE: &str = "retry every status in retry_on, or remove it from the contract";

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    planner.require_retry_on()?;
    planner.require_retry()?;
    let statuses: BTreeSet<_> = planner.list_retryable_statuses().collect();
    if statuses.is_empty() {
        return Err("the policy retries no status".into());
    }
    // The most common status also shows that no body prevents a retry.
    let common_status = planner.list_retryable_statuses().next();
    let steps = statuses.into_iter().flat_map(|status| match Some(status) == common_status {
        true => list_body_steps(status).collect(),
        false => vec![build_status_step(status)],
    });
    Ok(group_separately(steps.map(|step| Scenario::new_recovery(&step, 1))))
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    Conclusion::Passed(format!("retried after {}", context.format_first_responses()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::test_support::plan_labels;

    #[test]
    fn plan_has_common_rare_and_listed_statuses_but_no_excluded_one() {
        let labels = plan_labels(&CHECK, "retry_on = ['5xx', '!501', '!502', '!504', 417, 503]");
        let expected = [417, 500, 503, 505, 507, 520, 599].map(|status| format!("{status}, 200"));
        let (body_labels, labels): (Vec<_>, Vec<_>) =
            labels.unwrap().into_iter().partition(|label| label.starts_with("503 with "));
        assert_eq!(labels, expected);
        assert_eq!(body_labels.len(), 6);
    }
}
