//! An event that failed has exactly one dead letter, and a delivered event has none.

use hookproof_proto::{FindingRule, retry_on::AttemptFailure, text::format_count};

use crate::audit::{
    check::{AuditCheck, CheckContext, Conclusion, FindingContext, ResultContext},
    planner::{PlanResult, Planner},
    scenario::{OutcomeQuery, ScenarioGroup, group_separately},
    violation::{Target, Violation},
};

pub const CHECK: AuditCheck = AuditCheck {
    owns_finding,
    find_problem,
    ..AuditCheck::new("dead-letter", ADVICE, plan_scenarios, evaluate_results)
};
const ADVICE: &str = "write one dead letter when the sender stops retrying, and none before that";
const MISSING_ADVICE: &str = "write a dead letter wherever the sender stops retrying. If it does, \
    check that sender.outcome prints dead_lettered for $HOOKPROOF_EVENT_ID";
const PERMANENT_STATUS: u16 = 400;

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    let contract = planner.contract;
    if contract.sender.as_ref().is_some_and(|sender| sender.outcome.is_none()) {
        return Err(
            "[sender] has no outcome command, and silence does not prove a dead letter".into()
        );
    }
    let mut scenarios = vec![planner.plan_exhaustion()?];
    if contract.has_declared_statuses()
        && !planner.is_retryable(AttemptFailure::Status(PERMANENT_STATUS))
    {
        scenarios.push(planner.plan_single_status(PERMANENT_STATUS));
    }
    if let Ok(recovery) = planner.plan_recovery(1) {
        scenarios.push(recovery);
    }
    for scenario in &mut scenarios {
        scenario.outcome_query = Some(OutcomeQuery::PollAfterFailure);
    }
    Ok(group_separately(scenarios))
}

fn owns_finding(context: &FindingContext<'_>) -> bool {
    context.has_rule(FindingRule::OutcomeMismatch) || context.has_rule(FindingRule::OutcomeRepeated)
}

fn find_problem(context: &ResultContext<'_>) -> Option<Violation> {
    let result = context.result;
    if !context.is_own_scenario || result.uncorrelated_request.is_some() {
        return None;
    }
    if let Some(problem) = result.find_false_delivery_record() {
        return Some(problem);
    }
    let records = result.outcome_records.as_ref()?;
    let (is_delivered, count) = (result.has_succeeded(), records.dead_letter_count);
    let attempts = format_count(result.count_attempts(), "attempt");
    let (message, advice, mark) = match (is_delivered, count) {
        (true, 0) | (false, 1) => return None,
        (true, _) => (
            "the event was delivered, yet it has a dead letter".into(),
            "write a dead letter only after the last attempt has failed, and not after each failure",
            "delivered, yet dead-lettered",
        ),
        (false, 0) => {
            let problem = format!("there is no dead letter after {attempts} without success");
            let error = records.command_error.as_ref().map(|error| format!("; {error}"));
            (problem + &error.unwrap_or_default(), MISSING_ADVICE, "no dead letter followed")
        }
        (false, _) => (
            format!("there are {count} dead letters for one event; there must be exactly one"),
            "write the dead letter in one place, with the event id as a unique key",
            "several dead letters followed",
        ),
    };
    let expected = match is_delivered {
        true => "no dead letter for a delivered event".into(),
        false => format!("1 dead letter after {attempts} without success"),
    };
    let observed = format_count(count, "dead letter");
    let (advice, target) = (Some(advice), Target::LastAttempt);
    Some(Violation { message, expected, observed, advice, target, mark })
}

fn evaluate_results(_: &CheckContext<'_>) -> Conclusion {
    Conclusion::Passed("exactly one dead letter for each failed event, and no other".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::{
        outcome_records::OutcomeRecords,
        test_support::{parse_contract, plan_labels, simulate_check},
    };

    #[test]
    fn plan_covers_exhaustion_a_permanent_status_and_recovery() {
        assert_eq!(plan_labels(&CHECK, "max_attempts = 3").unwrap(), ["503 x3", "400", "503, 200"]);
    }

    #[test]
    fn records_must_match_the_responses() {
        const EXHAUSTED: usize = 0;
        const RECOVERED: usize = 2;
        let contract = parse_contract("max_attempts = 3");
        let mut run = simulate_check(&CHECK, &contract);
        for (group_index, delivered_count, dead_letter_count, expected_problem) in [
            (EXHAUSTED, 0, 1, None),
            (EXHAUSTED, 0, 0, Some("no dead letter after 3 attempts")),
            (EXHAUSTED, 0, 2, Some("2 dead letters")),
            (EXHAUSTED, 1, 1, Some("as delivered, though its last response was 503")),
            (RECOVERED, 1, 0, None),
            (RECOVERED, 1, 1, Some("yet it has a dead letter")),
        ] {
            let result = &mut run.groups[group_index].results[0];
            result.outcome_records =
                Some(OutcomeRecords { delivered_count, dead_letter_count, command_error: None });
            let context = ResultContext {
                contract: &contract,
                result,
                is_own_scenario: true,
                selected_checks: &[],
            };
            match (find_problem(&context), expected_problem) {
                (Some(problem), Some(expected)) => {
                    assert!(problem.message.contains(expected), "{problem:?}")
                }
                (problem, expected) => {
                    assert!(problem.is_none() && expected.is_none(), "{problem:?}")
                }
            }
        }
    }
}
