//! Assigns each contract violation to the check that tests for it, whichever scenario revealed it.

use std::{iter, time::Duration};

use hookproof_proto::{FindingRule, time, v1};

use super::{
    check::{AuditCheck, FindingContext, ResultContext},
    check_run::CheckRun,
    checks::ALL_CHECKS,
    early_stop::Severity,
    lost_id::find_lost_id,
    scenario_result::ScenarioResult,
    violation::Violation,
};
use crate::config::contract::Contract;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Certainty {
    Confirmed,
    /// Lateness that was not rerun, because the audit had failed already.
    Unconfirmed,
    /// Lateness that did not recur, which only causes a warning.
    Transient,
}

/// One contract violation.
#[derive(Clone)]
pub struct Problem<'a> {
    /// The check that fails because of it.
    pub owner: &'static AuditCheck,
    /// The check that planned the scenario of `result`.
    pub source: &'static AuditCheck,
    pub result: &'a ScenarioResult,
    pub message: String,
    /// Set for a problem that a check found. `explanation` derives one for each of the others.
    pub violation: Option<Violation>,
    /// `None` for a problem that a check found, and not the verifier.
    pub rule: Option<FindingRule>,
    pub attempt: u32,
    pub certainty: Certainty,
}

impl Problem<'_> {
    pub fn is_mistimed_retry(&self) -> bool {
        matches!(self.rule, Some(FindingRule::RetryEarly | FindingRule::RetryLate))
    }

    /// Returns the wait before the attempt that has the problem.
    pub fn get_observed_wait(&self) -> Option<Duration> {
        let wait = self.result.verdict.waits.iter().find(|wait| wait.attempt == self.attempt)?;
        wait.observed?.try_into().ok()
    }

    pub fn get_preceding_status(&self) -> u32 {
        self.result.scenario.get_step(self.attempt.saturating_sub(1)).status
    }
}

/// Lists every violation, also those that another one explains.
pub fn attribute_problems<'a>(contract: &Contract, runs: &'a [CheckRun]) -> Vec<Problem<'a>> {
    let selected_checks: Vec<_> = runs.iter().map(|run| run.check).collect();
    let mut problems = Vec::new();
    for group in runs.iter().flat_map(|run| &run.groups) {
        for result in &group.results {
            problems.extend(list_findings(contract, group.check, result));
            problems.extend(list_check_problems(contract, group.check, result, &selected_checks));
        }
        for result in &group.transient_results {
            let findings = list_findings(contract, group.check, result);
            problems.extend(
                findings.map(|problem| Problem { certainty: Certainty::Transient, ..problem }),
            );
        }
    }
    problems
}

/// Returns what `result`, which may be in progress, means for a verdict on `selected_checks`.
pub fn classify_result(
    contract: &Contract,
    source: &'static AuditCheck,
    result: &ScenarioResult,
    selected_checks: &[&'static AuditCheck],
) -> Severity {
    // A result in progress lacks the bodies and records that checks inspect.
    let inspecting_checks = if result.is_cut_short { &[] } else { selected_checks };
    let problems = list_findings(contract, source, result).chain(list_check_problems(
        contract,
        source,
        result,
        inspecting_checks,
    ));
    let to_severity = |problem: Problem<'_>| match problem.certainty {
        Certainty::Confirmed => Severity::Certain,
        Certainty::Unconfirmed | Certainty::Transient => Severity::Suspected,
    };
    problems
        .filter(|problem| selected_checks.contains(&problem.owner))
        .map(to_severity)
        .max()
        .unwrap_or(Severity::None)
}

/// Whether `result` has findings, all of which a busy machine can cause.
pub fn is_suspected_of_lateness(
    contract: &Contract,
    source: &'static AuditCheck,
    result: &ScenarioResult,
) -> bool {
    let mut findings = list_findings(contract, source, result).peekable();
    findings.peek().is_some() && findings.all(|problem| problem.certainty == Certainty::Unconfirmed)
}

fn list_findings<'a>(
    contract: &Contract,
    source: &'static AuditCheck,
    result: &'a ScenarioResult,
) -> impl Iterator<Item = Problem<'a>> {
    result.verdict.findings.iter().filter_map(move |finding| {
        let v1::Finding { attempt, mut message, .. } = finding.clone();
        let rule = finding.parse_rule();
        let owner = find_owner(source, FindingContext { contract, result, finding })?;
        if let Some(resolution) = result.get_resolution(attempt)
            && resolution > contract.timing.early
            && matches!(rule, Some(FindingRule::RetryEarly | FindingRule::RetryLate))
        {
            message += &format!(" (the wait may be up to {} shorter)", time::format(resolution));
        }
        let is_confirmed = result.is_lateness_confirmed
            || !rule.is_some_and(|rule| result.is_load_sensitive(contract, rule));
        let certainty = if is_confirmed { Certainty::Confirmed } else { Certainty::Unconfirmed };
        Some(Problem { owner, source, result, message, violation: None, rule, attempt, certainty })
    })
}

fn list_check_problems<'a>(
    contract: &Contract,
    source: &'static AuditCheck,
    result: &'a ScenarioResult,
    checks: &[&'static AuditCheck],
) -> impl Iterator<Item = Problem<'a>> {
    let lost_id = find_lost_id(contract, result)
        .map(|lost_id| (lost_id.choose_owner(source, checks), lost_id.violation));
    let found = checks.iter().filter_map(move |&owner| {
        let is_own_scenario = owner == source;
        let context = ResultContext { contract, result, is_own_scenario, selected_checks: checks };
        Some((owner, (owner.find_problem)(&context)?))
    });
    lost_id.into_iter().chain(found).map(move |(owner, violation)| Problem {
        owner,
        source,
        result,
        message: violation.message.clone(),
        violation: Some(violation),
        rule: None,
        attempt: 0,
        certainty: Certainty::Confirmed,
    })
}

/// `source` has the first claim. The other candidates include checks that were not selected, so
/// that `--skip` never moves a finding to an unrelated check.
fn find_owner(
    source: &'static AuditCheck,
    context: FindingContext<'_>,
) -> Option<&'static AuditCheck> {
    if is_secondary_finding(&context) || (source.ignores_finding)(&context) {
        return None;
    }
    let claimant =
        iter::once(source).chain(ALL_CHECKS).find(|check| (check.owns_finding)(&context));
    Some(claimant.unwrap_or(source))
}

/// Whether the finding is only a consequence of another problem in the same result.
fn is_secondary_finding(context: &FindingContext<'_>) -> bool {
    let result = context.result;
    let has_wrong_attempt_count = result.has_finding(FindingRule::RetryMissing)
        || result.has_finding(FindingRule::RetryUnexpected);
    // The retry that a result lacks when it is cut short may only be late.
    (result.is_cut_short && context.has_rule(FindingRule::RetryMissing))
        || result.uncorrelated_request.is_some()
        || (context.has_rule(FindingRule::OutcomeMismatch) && has_wrong_attempt_count)
}

#[cfg(test)]
mod tests {
    use FindingRule::*;

    use super::*;
    use crate::audit::{
        check_run::collect_results,
        root_cause::reduce_to_root_causes,
        scenario_result::UncorrelatedRequest,
        test_support::{add_finding, parse_contract, simulate_check},
    };

    const POLICY: &str = "max_attempts = 6\nmax_delay = '400ms'\njitter_ratio = 0.2\n\
                          retry_on = [503, 'connection']\nretry_after = 'at_least'";

    /// The name of a check, the index of its group, a rule, and the attempt that violates it.
    type InjectedFinding = (&'static str, usize, FindingRule, u32);

    fn simulate_audit(contract: &Contract, findings: &[InjectedFinding]) -> Vec<CheckRun> {
        let mut runs: Vec<_> =
            ALL_CHECKS.iter().map(|check| simulate_check(check, contract)).collect();
        for &(name, group_index, rule, attempt) in findings {
            let run = runs.iter_mut().find(|run| run.check.name == name).unwrap();
            add_finding(&mut run.groups[group_index].results[0], rule, attempt);
        }
        runs
    }

    fn list_owners(contract: &Contract, runs: &[CheckRun]) -> Vec<&'static str> {
        let mut problems = attribute_problems(contract, runs);
        reduce_to_root_causes(
            contract,
            &collect_results(runs),
            &Vec::from_iter(ALL_CHECKS),
            &mut problems,
        );
        problems.iter().map(|problem| problem.owner.name).collect()
    }

    #[test]
    fn small_retry_after_limit_explains_only_a_date_that_it_shortened() {
        let contract = parse_contract(&format!("{POLICY}\nmax_retry_after = '4s'"));
        let names = ["retry-after-date", "retry-after-limit"];
        for (date_wait_ms, expected) in [(2810, &names[1..]), (100, &names[..])] {
            let mut runs = simulate_audit(&contract, &names.map(|name| (name, 0, RetryEarly, 2)));
            for (name, wait_ms) in names.into_iter().zip([date_wait_ms, 2800]) {
                let run = runs.iter_mut().find(|run| run.check.name == name).unwrap();
                let observed = Duration::from_millis(wait_ms).try_into().ok();
                run.groups[0].results[0].verdict.waits =
                    vec![v1::Wait { attempt: 2, observed, ..Default::default() }];
            }
            assert_eq!(list_owners(&contract, &runs), expected);
        }
    }

    #[test]
    fn retry_that_is_missing_after_a_stall_is_rerun_only_under_max_age() {
        let is_rerun = |max_age: &str, widened| {
            let contract = parse_contract(&format!("{POLICY}\n{max_age}"));
            let mut runs = simulate_audit(&contract, &[("exhaustion", 0, RetryMissing, 2)]);
            let run = runs.iter_mut().find(|run| run.check.name == "exhaustion").unwrap();
            let result = &mut run.groups[0].results[0];
            result.verdict.waits = vec![v1::Wait { attempt: 2, widened, ..Default::default() }];
            is_suspected_of_lateness(&contract, run.check, result)
        };
        let stall = Duration::from_millis(600).try_into().ok();
        assert!(is_rerun("max_age = '3s'", stall));
        assert!(!is_rerun("max_age = '3s'", None));
        assert!(!is_rerun("", stall));
    }

    #[test]
    fn finding_belongs_to_the_check_that_tests_for_it() {
        let contract = parse_contract(POLICY);
        for (finding, expected_owner) in [
            (("isolation", 0, PayloadChanged, 2), "payload-stable"),
            (("retryable-statuses", 0, RetryUnexpected, 3), "stops-on-success"),
            (("redirect", 0, OutcomeRepeated, 0), "dead-letter"),
            (("dead-letter", 0, RetryUnexpected, 7), "exhaustion"),
            (("dead-letter", 1, RetryUnexpected, 2), "permanent-statuses"),
            (("redirect", 0, RetryUnexpected, 2), "redirect"),
            (("jitter", 0, RetryMissing, 2), "exhaustion"),
            (("jitter", 0, RetryLate, 2), "backoff"),
            (("cap", 0, RetryEarly, 4), "backoff"),
            (("exhaustion", 0, RetryLate, 5), "cap"),
            (("isolation", 0, RetryMissing, 2), "isolation"),
            (("isolation", 0, RetryEarly, 2), "isolation"),
            (("connection-loss", 0, RetryMissing, 2), "connection-loss"),
            (("retry-after-date", 0, RetryAfterIgnored, 2), "retry-after-date"),
        ] {
            let runs = simulate_audit(&contract, &[finding]);
            assert_eq!(list_owners(&contract, &runs), [expected_owner], "{finding:?}");
        }
    }

    #[test]
    fn broken_backoff_fails_no_check_of_a_failure_kind() {
        let contract = parse_contract(POLICY);
        let mut findings =
            vec![("retryable-statuses", 0, RetryEarly, 2), ("connection-loss", 0, RetryLate, 2)];
        let runs = simulate_audit(&contract, &findings);
        assert_eq!(list_owners(&contract, &runs), ["retryable-statuses", "connection-loss"]);

        findings.push(("backoff", 0, RetryEarly, 2));
        assert_eq!(list_owners(&contract, &simulate_audit(&contract, &findings)), ["backoff"]);
    }

    #[test]
    fn sender_that_never_retries_fails_only_exhaustion() {
        let contract = parse_contract(POLICY);
        let sources =
            ["backoff", "retryable-statuses", "retry-after-date", "connection-loss", "isolation"];
        let runs = simulate_audit(&contract, &sources.map(|source| (source, 0, RetryMissing, 2)));
        assert_eq!(list_owners(&contract, &runs), ["exhaustion"]);
    }

    #[test]
    fn consequences_of_another_problem_are_discarded() {
        let contract = parse_contract(POLICY);
        let findings = [("backoff", 0, RetryMissing, 2), ("backoff", 0, OutcomeMismatch, 0)];
        let mut runs = simulate_audit(&contract, &findings);
        assert_eq!(list_owners(&contract, &runs), ["exhaustion"]);

        let backoff = runs.iter_mut().find(|run| run.check.name == "backoff").unwrap();
        backoff.groups[0].results[0].uncorrelated_request =
            Some(UncorrelatedRequest::RetryWithNewId("evt_2".into()));
        assert_eq!(list_owners(&contract, &runs), ["payload-stable"]);
    }

    #[test]
    fn finding_of_a_deselected_check_does_not_fail_its_source() {
        let contract = parse_contract(POLICY);
        let mut runs = simulate_audit(&contract, &[("backoff", 0, RetryMissing, 2)]);
        runs.retain(|run| run.check.name == "backoff");
        assert_eq!(list_owners(&contract, &runs), ["exhaustion"]);
    }
}
