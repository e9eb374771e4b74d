//! No common status outside `retry_on` is retried.

use std::collections::BTreeSet;

use hookproof_proto::{FindingRule, retry_on::AttemptFailure};

use crate::audit::{
    check::{AuditCheck, CheckContext, Conclusion, FindingContext},
    planner::{PlanResult, Planner},
    scenario::{ScenarioGroup, group_separately},
};

pub const CHECK: AuditCheck = AuditCheck {
    owns_finding,
    ..AuditCheck::new("permanent-statuses", ADVICE, plan_scenarios, evaluate_results)
};
const ADVICE: &str = "do not retry statuses outside retry_on, or add them to the contract";

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    planner.require_retry_on()?;
    let statuses: BTreeSet<_> = planner.list_permanent_statuses().collect();
    if statuses.is_empty() {
        return Err("the policy retries every status".into());
    }
    Ok(group_separately(statuses.into_iter().map(|status| planner.plan_single_status(status))))
}

/// Claims a retry of a permanent 4xx or 5xx status in any check's scenario.
fn owns_finding(context: &FindingContext<'_>) -> bool {
    let status = context.result.scenario.get_first_step().status as u16;
    let is_permanent = status >= 400
        && !context.contract.policy.retry_on.is_retryable(AttemptFailure::Status(status));
    is_permanent
        && context.has_rule(FindingRule::RetryUnexpected)
        && !context.is_retry_after_success()
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    Conclusion::Passed(format!("no retry after {}", context.format_first_responses()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::test_support::plan_labels;

    #[test]
    fn status_410_is_never_sent_to_a_fixed_url() {
        let contract = "retry_on = ['5xx']\n[sender]\ntrigger = 'true'";
        let has_410 = |text| plan_labels(&CHECK, text).unwrap().contains(&"410".into());
        assert!(has_410(contract));
        assert!(!has_410(&format!("{contract}\nlisten = '127.0.0.1:0'")));
    }
}
