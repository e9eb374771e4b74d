//! The definition that each file in `checks/` provides, and the inputs of its functions.

use hookproof_proto::{FindingRule, retry_on::is_success, v1};

use super::{
    planner::{PlanResult, Planner},
    scenario::{Scenario, ScenarioGroup},
    scenario_result::ScenarioResult,
    violation::Violation,
};
use crate::config::contract::Contract;

/// One check. [`AuditCheck::new`] takes the required fields and gives the others their defaults.
/// No function here performs I/O.
pub struct AuditCheck {
    pub name: &'static str,
    /// The usual fix for a verifier's finding that this check owns. `explanation` replaces it where
    /// the rule has a more specific one.
    pub advice: &'static str,
    pub plan_scenarios: fn(&Planner<'_>) -> PlanResult<Vec<ScenarioGroup>>,
    /// Called only if no finding or problem was attributed to the check.
    pub evaluate_results: fn(&CheckContext<'_>) -> Conclusion,

    /// Claims a finding of any check's scenario. An unclaimed finding belongs to the check whose
    /// scenario produced it.
    pub owns_finding: fn(&FindingContext<'_>) -> bool,
    /// Discards a finding of this check's own scenario, before any check can claim it.
    pub ignores_finding: fn(&FindingContext<'_>) -> bool,
    /// Describes a contract violation that the verifier cannot detect, in any check's scenario.
    pub find_problem: fn(&ResultContext<'_>) -> Option<Violation>,

    /// Plans more scenarios if the results of all checks so far are not enough evidence.
    pub plan_follow_up: fn(&Planner<'_>, &[&ScenarioResult]) -> Vec<Scenario>,

    /// Skips the check unless each of its scenarios reached its `min_attempts`.
    pub requires_complete_results: bool,
}

impl AuditCheck {
    pub const fn new(
        name: &'static str,
        advice: &'static str,
        plan_scenarios: fn(&Planner<'_>) -> PlanResult<Vec<ScenarioGroup>>,
        evaluate_results: fn(&CheckContext<'_>) -> Conclusion,
    ) -> Self {
        Self {
            name,
            advice,
            plan_scenarios,
            evaluate_results,
            owns_finding: |_| false,
            ignores_finding: |_| false,
            find_problem: |_| None,
            plan_follow_up: |_, _| Vec::new(),
            requires_complete_results: true,
        }
    }
}

impl PartialEq for AuditCheck {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

/// A check's status, with the message that the report prints beside it.
#[derive(Debug, PartialEq, Eq)]
pub enum Conclusion {
    Passed(String),
    /// The check found no violation, but could observe only part of what it verifies.
    Warned(String),
    Failed(Violation),
    /// The check does not apply to this sender.
    Skipped(String),
    /// The contract makes a promise that the results neither confirm nor refute.
    Unobserved(String),
}

pub struct CheckContext<'a> {
    pub contract: &'a Contract,
    pub planner: &'a Planner<'a>,
    /// The results of the check's own scenarios. Never empty.
    pub own_results: &'a [&'a ScenarioResult],
    /// The results of every check's scenarios.
    pub all_results: &'a [&'a ScenarioResult],
}

impl CheckContext<'_> {
    /// Lists the first response of each own scenario, such as "429, 503".
    pub fn format_first_responses(&self) -> String {
        let responses =
            self.own_results.iter().map(|result| result.scenario.format_first_response());
        let mut responses: Vec<_> = responses.collect();
        responses.dedup();
        responses.join(", ")
    }
}

pub struct ResultContext<'a> {
    pub contract: &'a Contract,
    pub result: &'a ScenarioResult,
    /// Whether the check that receives this context planned the scenario.
    pub is_own_scenario: bool,
    /// The checks that this audit reports.
    pub selected_checks: &'a [&'static AuditCheck],
}

#[derive(Clone, Copy)]
pub struct FindingContext<'a> {
    pub contract: &'a Contract,
    pub result: &'a ScenarioResult,
    pub finding: &'a v1::Finding,
}

impl FindingContext<'_> {
    pub fn has_rule(&self, rule: FindingRule) -> bool {
        self.finding.parse_rule() == Some(rule)
    }

    pub fn is_retry_after_success(&self) -> bool {
        let mut attempts = self.result.verdict.attempts.iter();
        let previous = attempts.find(|attempt| attempt.number + 1 == self.finding.attempt);
        let response = previous.and_then(|attempt| attempt.answer.as_ref());
        self.has_rule(FindingRule::RetryUnexpected)
            && response.is_some_and(|response| is_success(response.status))
    }

    /// Whether a failed attempt was retried when it must not be, or the reverse.
    pub fn is_wrong_retry_decision(&self) -> bool {
        self.has_rule(FindingRule::RetryMissing)
            || (self.has_rule(FindingRule::RetryUnexpected) && !self.is_retry_after_success())
    }

    pub fn is_mistimed_retry(&self) -> bool {
        self.has_rule(FindingRule::RetryEarly) || self.has_rule(FindingRule::RetryLate)
    }

    /// Whether the finding is a mistimed retry that only the sender's backoff determines. The first
    /// wait after another kind of failure belongs to the check of that kind.
    pub fn is_backoff_mistimed(&self) -> bool {
        let scenario = &self.result.scenario;
        self.is_mistimed_retry()
            && (scenario.is_baseline || (scenario.is_exhausting && self.finding.attempt > 2))
    }
}
