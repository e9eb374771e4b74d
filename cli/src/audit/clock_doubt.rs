//! Decides whether the results of an audit on the virtual clock support a verdict.

use std::time::Duration;

use hookproof_proto::{FindingRule, describe::RetryWait};
use hookproof_runtime::virtual_time::hold_clock;

use super::{
    check_run::{CheckRun, GroupRun, collect_results},
    checks::{ALL_CHECKS, backoff, timeout},
    evaluation::evaluate_checks,
    planner::Planner,
    progress::Progress,
    round::Rounds,
    runner::Runner,
    scenario::ScenarioGroup,
    scenario_result::ScenarioResult,
};
use crate::{
    output::{self, DIM_STYLE, apply_style},
    process::clock::{VirtualClock, build_unreached_error},
    report::CheckStatus,
};

/// A scenario is repeated in real time only if it takes at most this long.
const MAX_CONTROL_DURATION: Duration = Duration::from_mins(1);
/// The first wait of a policy can be zero, so the probe has two.
const PROBE_WAIT_COUNT: u32 = 2;

/// Fails if the clock, and not the sender, can explain the statuses of `runs`.
pub async fn rule_out_unreached_sender(
    clock: &VirtualClock,
    runner: &Runner<'_>,
    planner: &Planner<'_>,
    runs: &[CheckRun],
) -> anyhow::Result<()> {
    let mut failures = evaluate_checks(planner, runs);
    failures.retain(|entry| entry.status == CheckStatus::Failed);
    let mut results = collect_results(runs);
    // Silence proves nothing about a sender on real time, so some retry must show the steps' effect.
    let needs_probe = failures.is_empty()
        && !results.is_empty()
        && results.iter().all(|result| result.verdict.waits.is_empty())
        && clock.get_processes().has_descendants();
    let probe = match planner.plan_recovery(PROBE_WAIT_COUNT) {
        Ok(scenario) if needs_probe => Some(run_control(runner, vec![scenario]).await?),
        Ok(_) | Err(_) => None,
    };
    results.extend(probe.iter().flat_map(|probe| &probe.results));
    let has_effect = results.into_iter().any(shows_effect_of_steps);
    let groups = runs.iter().flat_map(|run| &run.groups).filter(|_| !failures.is_empty());
    let overdue_group = (groups.chain(&probe))
        .filter(|group| group.results.iter().any(is_overdue))
        .min_by_key(|group| group.estimated_duration);
    let is_overdue_failure =
        overdue_group.is_some() || failures.iter().any(|entry| entry.name == timeout::CHECK.name);
    if let Some(cause) = clock.get_unreached_timer().filter(|_| is_overdue_failure || !has_effect) {
        return Err(build_unreached_error("the sender", cause));
    }
    // A sender whose processes have all exited is not waiting for anything.
    let Some(group) =
        overdue_group.filter(|_| !has_effect && clock.get_processes().has_descendants())
    else {
        return Ok(());
    };
    // A sender that never retries also misses the first retry of a longer scenario.
    let first_retry = planner.plan_recovery(1).ok().map(|scenario| vec![scenario]);
    let control = [group.scenarios.clone()].into_iter().chain(first_retry).find(|scenarios| {
        (scenarios.iter())
            .all(|scenario| scenario.estimate_duration(runner.contract) <= MAX_CONTROL_DURATION)
    });
    let observation = match control {
        Some(scenarios) => {
            if is_overdue_in_real_time(runner, scenarios).await? {
                return Ok(());
            }
            "its retry is on time only in real time"
        }
        None => {
            "no retry followed a step, so either it never retries or its time comes from elsewhere"
        }
    };
    Err(build_unreached_error("the sender", observation))
}

fn is_overdue(result: &ScenarioResult) -> bool {
    [FindingRule::RetryLate, FindingRule::RetryMissing, FindingRule::TimeoutLate]
        .into_iter()
        .any(|rule| result.has_finding(rule))
}

/// Whether a retry came in far less real time than the policy allows. A sender on real time can do
/// that only by violating the policy.
fn shows_effect_of_steps(result: &ScenarioResult) -> bool {
    result.verdict.waits.iter().zip(result.virtual_waits.iter().flatten()).any(
        |(wait, measured)| {
            let window = RetryWait::from(wait).allowed.as_window();
            window
                .is_some_and(|window| measured.real_duration * 2 < window.min.max(window.max / 100))
        },
    )
}

async fn is_overdue_in_real_time(
    runner: &Runner<'_>,
    scenarios: ScenarioGroup,
) -> anyhow::Result<bool> {
    let message = "No retry followed a step of the clock; rerunning one scenario in real time.";
    output::print_status(apply_style(DIM_STYLE, message));
    let _hold = hold_clock();
    Ok(run_control(runner, scenarios).await?.results.iter().any(is_overdue))
}

/// Runs `scenarios` outside the report. Any finding ends them, whichever checks are selected.
async fn run_control(runner: &Runner<'_>, scenarios: ScenarioGroup) -> anyhow::Result<GroupRun> {
    let rounds =
        Rounds { runner, selected_checks: ALL_CHECKS.iter().collect(), progress: Progress::new() };
    let mut control = GroupRun::new(&backoff::CHECK, scenarios, runner.contract);
    rounds.run_groups(&mut [&mut control]).await?;
    Ok(control)
}
