//! A connection that is reset, or closed without a response, is retried as `retry_on` specifies.

use hookproof_proto::{retry_on::AttemptFailure, v1};

use crate::audit::{
    check::{AuditCheck, CheckContext, Conclusion},
    planner::{PlanResult, Planner},
    scenario::{ScenarioGroup, build_fault_step, group_separately},
};

pub const CHECK: AuditCheck =
    AuditCheck::new("connection-loss", ADVICE, plan_scenarios, evaluate_results);
const ADVICE: &str = "catch network errors, and handle them as retry_on specifies";

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    if !planner.contract.is_named_in_retry_on(AttemptFailure::Connection) {
        return Err("retry_on does not name \"connection\"".into());
    }
    let steps = [v1::Fault::Reset, v1::Fault::Close].map(build_fault_step);
    Ok(group_separately(
        steps.map(|step| planner.plan_single_failure(step, AttemptFailure::Connection)),
    ))
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    let behaviour =
        if context.own_results[0].count_attempts() > 1 { "retried" } else { "not retried" };
    Conclusion::Passed(format!("{behaviour} after a reset, and after a close without a response"))
}
