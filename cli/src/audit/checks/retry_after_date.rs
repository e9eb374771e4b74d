//! A Retry-After that is an HTTP date has the same effect as one in seconds.

use super::retry_after_seconds;
use crate::audit::{
    check::AuditCheck,
    planner::{PlanResult, Planner},
    scenario::{ScenarioGroup, build_status_step, group_separately},
};

pub const CHECK: AuditCheck = AuditCheck::new(
    "retry-after-date",
    ADVICE,
    plan_scenarios,
    retry_after_seconds::evaluate_results,
);
const ADVICE: &str = "also parse Retry-After as an HTTP date, and do not retry before that time";

const PAST_DATE: &str = "Thu, 01 Jan 2015 00:00:00 GMT";

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    let mut scenarios = retry_after_seconds::plan_long_retry_after(planner)?;
    for scenario in &mut scenarios {
        scenario.script[0].retry_after_as_date = true;
    }
    let mut past_step = build_status_step(retry_after_seconds::list_statuses(planner)?[0]);
    past_step.headers.insert("retry-after".into(), PAST_DATE.into());
    scenarios.extend(retry_after_seconds::plan_short_retry_after(planner, past_step));
    Ok(group_separately(scenarios))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::test_support::plan_labels;

    #[test]
    fn retry_after_is_sent_as_a_future_and_a_past_date() {
        let labels = plan_labels(&CHECK, "retry_after = 'at_least'\nretry_on = [429]").unwrap();
        assert_eq!(
            labels,
            ["429 (Retry-After: a date in 1s), 200", "429 (Retry-After: a past date), 200"]
        );
    }
}
