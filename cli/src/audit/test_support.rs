//! Contracts and simulated results for the audit's unit tests.

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use hookproof_proto::{FindingRule, time, v1};

use super::{
    check::{AuditCheck, CheckContext, Conclusion, FindingContext},
    check_run::CheckRun,
    planner::{PlanResult, Planner},
    scenario::Scenario,
    scenario_result::ScenarioResult,
};
use crate::config::{contract::Contract, file};

pub const TIME_LIMIT: Duration = Duration::from_secs(10);

/// Parses a contract whose waits double from 100ms. `rest` continues its `[policy]` table.
pub fn parse_contract(rest: &str) -> Contract {
    parse_policy(&format!("base_delay = '100ms'\nmultiplier = 2\n{rest}"))
}

pub fn parse_policy(policy: &str) -> Contract {
    let text = format!("[policy]\n{policy}");
    file::parse_text(Path::new("contract.toml"), &text, Contract::from_table).unwrap()
}

/// Returns the label of each scenario that `check` plans for `parse_contract(rest)`.
pub fn plan_labels(check: &'static AuditCheck, rest: &str) -> PlanResult<Vec<String>> {
    let run = simulate_check(check, &parse_contract(rest));
    if let Some(reason) = run.skip_reason {
        return Err(reason);
    }
    Ok(run.iter_results().map(|result| result.scenario.format_label()).collect())
}

/// Plans `check`, and fills in the results of a correct sender.
pub fn simulate_check(check: &'static AuditCheck, contract: &Contract) -> CheckRun {
    let mut run = CheckRun::new(check, &Planner::new(contract, TIME_LIMIT));
    for group in &mut run.groups {
        group.results =
            group.scenarios.iter().map(|scenario| simulate_result(scenario, contract)).collect();
    }
    run
}

/// Calls `evaluate_results` as if `run` were the only selected check.
pub fn evaluate_run(run: &CheckRun, contract: &Contract) -> Conclusion {
    let results: Vec<_> = run.iter_results().collect();
    let context = CheckContext {
        contract,
        planner: &Planner::new(contract, TIME_LIMIT),
        own_results: &results,
        all_results: &results,
    };
    (run.check.evaluate_results)(&context)
}

pub fn add_finding(result: &mut ScenarioResult, rule: FindingRule, attempt: u32) {
    result.verdict.passed = false;
    result.verdict.findings.push(v1::Finding::new(rule, attempt, format!("{rule} at {attempt}")));
}

/// Whether `check` discards a violation of `rule` by attempt 2 of its own `result`.
pub fn is_finding_ignored(
    check: &AuditCheck,
    contract: &Contract,
    result: &ScenarioResult,
    rule: FindingRule,
) -> bool {
    let finding = &v1::Finding::new(rule, 2, String::new());
    let context = FindingContext { contract, result, finding };
    (check.ignores_finding)(&context)
}

/// The simulated sender starts at the epoch, and always waits until the end of the window.
pub fn simulate_result(scenario: &Scenario, contract: &Contract) -> ScenarioResult {
    let mut verdict = v1::VerifyResponse {
        passed: true,
        early_tolerance: Some(time::to_proto(contract.timing.early)),
        ..Default::default()
    };
    let mut receive_time = SystemTime::UNIX_EPOCH;
    for number in 1..=scenario.min_attempts {
        if number > 1 {
            let retry_after = scenario
                .get_step(number - 1)
                .retry_after
                .map(|delay| time::from_proto_or_zero(Some(delay)));
            let window = contract.policy.compute_scaled_window(number - 1, retry_after);
            let min = Some(time::to_proto(window.min));
            let max = Some(time::to_proto(window.max));
            verdict.waits.push(v1::Wait {
                attempt: number,
                allowed: Some(v1::Window { min, max }),
                observed: max,
                ..Default::default()
            });
            receive_time += window.max;
        }
        let step = scenario.get_step(number);
        verdict.attempts.push(v1::ReceivedAttempt {
            number,
            receive_time: Some(receive_time.into()),
            answer: Some(v1::Answer { status: step.status, ..Default::default() }),
            ..Default::default()
        });
    }
    let attempts = verdict.attempts.clone();
    ScenarioResult::new(scenario.clone(), "inbox".into(), verdict, attempts)
}
