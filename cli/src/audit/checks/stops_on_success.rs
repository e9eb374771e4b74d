//! No attempt follows a 2xx response, whatever its body.

use crate::audit::{
    check::{AuditCheck, CheckContext, Conclusion},
    planner::{PlanResult, Planner},
    response_bodies::list_body_steps,
    scenario::{Scenario, ScenarioGroup, build_status_step, group_separately},
};

pub const CHECK: AuditCheck = AuditCheck {
    owns_finding: |context| context.is_retry_after_success(),
    ..AuditCheck::new("stops-on-success", ADVICE, plan_scenarios, evaluate_results)
};
const ADVICE: &str = "treat every status from 200 to 299 as success, whatever its body, and schedule no retry after it";
const OTHER_SUCCESS_STATUSES: [u16; 3] = [201, 202, 204];

fn plan_scenarios(_: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    let steps = list_body_steps(200).chain(OTHER_SUCCESS_STATUSES.map(build_status_step));
    Ok(group_separately(steps.map(Scenario::new_terminal)))
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    Conclusion::Passed(format!("no retry after {}", context.format_first_responses()))
}
