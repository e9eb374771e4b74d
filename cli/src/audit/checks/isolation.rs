//! Concurrent events for one URL have independent attempt counts and waits.

use std::ptr;

use crate::audit::{
    check::{AuditCheck, CheckContext, Conclusion},
    planner::{PlanResult, Planner},
    scenario::{Scenario, ScenarioGroup},
    scenario_result::ScenarioResult,
};

pub const CHECK: AuditCheck =
    AuditCheck::new("isolation", ADVICE, plan_scenarios, evaluate_results);
const ADVICE: &str = "store the attempt count and the next attempt time with each event";
const FAILURE_COUNTS: [u32; 3] = [3, 1, 2];

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    if planner.contract.has_batches() {
        return Err("the events of a batch share their attempts".into());
    }
    let mut group = Vec::new();
    for failure_count in FAILURE_COUNTS {
        // The shared URL may cause a wrong wait or attempt count, so this check keeps the finding.
        group.push(Scenario { is_baseline: false, ..planner.plan_recovery(failure_count)? });
    }
    Ok(vec![group])
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    let results = context.own_results;
    if results.iter().any(|result| result.is_mistimed()) {
        return Conclusion::Skipped("single events are mistimed too".into());
    }
    if !results.iter().any(|result| results.iter().any(|other| is_started_during(result, other))) {
        return Conclusion::Skipped(
            "the events never overlapped: the sender processes one at a time, or its waits are \
             shorter than its startup"
                .into(),
        );
    }
    Conclusion::Passed(format!(
        "{} concurrent events for one URL had independent attempt counts and waits",
        results.len()
    ))
}

fn is_started_during(result: &ScenarioResult, other: &ScenarioResult) -> bool {
    !ptr::eq(result, other) && other.get_time_span().contains(result.get_time_span().start())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::test_support::{evaluate_run, parse_contract, simulate_check};

    #[test]
    fn sequential_events_do_not_pass() {
        let contract = parse_contract("");
        let mut run = simulate_check(&CHECK, &contract);
        assert!(matches!(evaluate_run(&run, &contract), Conclusion::Passed(_)));

        for (index, result) in run.groups[0].results.iter_mut().enumerate() {
            for attempt in &mut result.attempts {
                attempt.receive_time.as_mut().unwrap().seconds += 10 * index as i64;
            }
        }
        assert!(matches!(evaluate_run(&run, &contract), Conclusion::Skipped(_)));
    }
}
