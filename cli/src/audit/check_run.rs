//! A selected check with its scenarios and their results.

use std::time::Duration;

use super::{
    check::AuditCheck,
    planner::{PlanResult, Planner, SkipReason},
    scenario::{Phase, Scenario, ScenarioGroup},
    scenario_result::ScenarioResult,
};
use crate::config::contract::Contract;

pub struct CheckRun {
    pub check: &'static AuditCheck,
    /// Why `groups` is empty. Another check's scenario can still make this check fail.
    pub skip_reason: Option<SkipReason>,
    pub groups: Vec<GroupRun>,
}

/// The unit that the audit runs and reruns.
pub struct GroupRun {
    pub check: &'static AuditCheck,
    pub scenarios: ScenarioGroup,
    /// The duration of the longest scenario, for a sender that is never late.
    pub estimated_duration: Duration,
    /// One for each scenario, once the group has run.
    pub results: Vec<ScenarioResult>,
    /// The late results that a rerun has replaced.
    pub transient_results: Vec<ScenarioResult>,
    pub phase: Phase,
}

impl CheckRun {
    /// Plans the scenarios of `check`, or skips it if one would exceed the time limit.
    pub fn new(check: &'static AuditCheck, planner: &Planner<'_>) -> Self {
        match plan_groups(check, planner) {
            Ok(groups) => Self { check, skip_reason: None, groups },
            Err(reason) => Self { check, skip_reason: Some(reason), groups: Vec::new() },
        }
    }

    pub fn iter_results(&self) -> impl Iterator<Item = &ScenarioResult> {
        self.groups.iter().flat_map(|group| &group.results)
    }
}

impl GroupRun {
    pub fn new(check: &'static AuditCheck, scenarios: ScenarioGroup, contract: &Contract) -> Self {
        let durations = scenarios.iter().map(|scenario| scenario.estimate_duration(contract));
        let estimated_duration = durations.max().unwrap_or_default();
        let phases =
            scenarios.iter().map(Scenario::get_phase).filter(|_| contract.has_shared_resources());
        let phase = phases.max().unwrap_or(Phase::Ordinary);
        Self {
            check,
            scenarios,
            estimated_duration,
            results: Vec::new(),
            transient_results: Vec::new(),
            phase,
        }
    }

    /// Whether the group has run to its end, and no stall has voided a result.
    pub fn has_evidence(&self, contract: &Contract) -> bool {
        let is_void = |result: &ScenarioResult| {
            (result.is_cut_short && !result.is_lateness_confirmed)
                || result.is_masked_by_stall(contract)
        };
        !self.results.is_empty() && !self.results.iter().any(is_void)
    }
}

pub fn iter_groups(runs: &mut [CheckRun]) -> impl Iterator<Item = &mut GroupRun> {
    runs.iter_mut().flat_map(|run| &mut run.groups)
}

pub fn collect_results(runs: &[CheckRun]) -> Vec<&ScenarioResult> {
    runs.iter().flat_map(CheckRun::iter_results).collect()
}

fn plan_groups(check: &'static AuditCheck, planner: &Planner<'_>) -> PlanResult<Vec<GroupRun>> {
    let groups = (check.plan_scenarios)(planner)?;
    for scenario in groups.iter().flatten() {
        planner.check_time_limit(scenario)?;
    }
    Ok(groups.into_iter().map(|group| GroupRun::new(check, group, planner.contract)).collect())
}
