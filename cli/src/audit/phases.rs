//! Runs the scenarios of all checks, phase by phase, until there is enough evidence or a failure.

use std::{
    mem,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use hookproof_proto::{FindingRule, time};
use hookproof_runtime::virtual_time::get_wall_time;
use tokio::time::sleep;

use super::{
    attribution::{Certainty, attribute_problems},
    check_run::{CheckRun, GroupRun, collect_results, iter_groups},
    clock_doubt::rule_out_unreached_sender,
    evaluation::evaluate_checks,
    plan_summary::estimate_phases,
    planner::Planner,
    progress::{Progress, round_up_to_seconds},
    reruns::rerun_late_groups,
    round::Rounds,
    runner::Runner,
    scenario::Phase,
    scenario_result::ScenarioResult,
    sender_clock::SenderClock,
};
use crate::{
    output::{self, DIM_STYLE, PROGRESS_INTERVAL, apply_style},
    report::CheckStatus,
};

/// A phase has at most this many rounds: the first, and those that add missing evidence.
const MAX_ROUNDS: usize = 5;
const SURPLUS_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Fills in the results of `runs`.
pub async fn run_checks(
    runner: &Runner<'_>,
    planner: &Planner<'_>,
    runs: &mut [CheckRun],
) -> anyhow::Result<()> {
    let selected_checks = runs.iter().map(|run| run.check).collect();
    let rounds = Rounds { runner, selected_checks, progress: Progress::new() };
    let Some(sender_clock @ SenderClock { clock, .. }) = runner.clock else {
        return run_phases(&rounds, planner, runs).await;
    };
    let task = async {
        run_phases(&rounds, planner, runs).await?;
        sender_clock.rule_out_foreign_server()?;
        rule_out_unreached_sender(clock, runner, planner, runs).await
    };
    clock.run_while_advancing(task).await
}

async fn run_phases(
    rounds: &Rounds<'_>,
    planner: &Planner<'_>,
    runs: &mut [CheckRun],
) -> anyhow::Result<()> {
    let runner = rounds.runner;
    let estimates = estimate_phases(runs, runner.max_jobs);
    for phase in estimates.keys() {
        rounds.progress.later_duration.set(
            estimates
                .iter()
                .filter(|(other, _)| *other > phase)
                .map(|(_, duration)| *duration)
                .sum(),
        );
        if run_phase(rounds, planner, runs, *phase).await? {
            return Ok(());
        }
    }
    listen_for_surplus_attempts(runner, runs).await?;
    recheck_results(runner, runs).await
}

/// Returns whether a check has failed.
async fn run_phase(
    rounds: &Rounds<'_>,
    planner: &Planner<'_>,
    runs: &mut [CheckRun],
    phase: Phase,
) -> anyhow::Result<bool> {
    let started_at = Instant::now();
    for round in 1..=MAX_ROUNDS {
        let is_pending =
            |group: &&mut GroupRun| group.phase <= phase && !group.has_evidence(planner.contract);
        let mut pending: Vec<_> = iter_groups(runs).filter(is_pending).collect();
        if pending.is_empty() {
            break;
        }
        rounds.run_groups(&mut pending).await?;
        recheck_results(rounds.runner, runs).await?;
        let problems = attribute_problems(planner.contract, runs);
        let is_certain = problems.iter().any(|problem| {
            problem.certainty == Certainty::Confirmed
                && rounds.selected_checks.contains(&problem.owner)
        });
        if !is_certain {
            rerun_late_groups(rounds, runs).await?;
        }
        if evaluate_checks(planner, runs).iter().any(|entry| entry.status == CheckStatus::Failed) {
            return Ok(true);
        }
        if started_at.elapsed() > planner.time_limit * 2 {
            break;
        }
        if phase == Phase::Ordinary && round < MAX_ROUNDS {
            add_follow_ups(planner, runs);
        }
    }
    Ok(false)
}

fn add_follow_ups(planner: &Planner<'_>, runs: &mut [CheckRun]) {
    let results = collect_results(runs);
    // More events cannot show the waits of a sender that gives up too early.
    if results
        .iter()
        .any(|result| result.scenario.is_baseline && result.has_finding(FindingRule::RetryMissing))
    {
        return;
    }
    let plan_follow_up = |run: &CheckRun| match run.skip_reason {
        None => (run.check.plan_follow_up)(planner, &results),
        Some(_) => Vec::new(),
    };
    let follow_ups: Vec<_> = runs.iter().map(plan_follow_up).collect();
    for (run, scenarios) in runs.iter_mut().zip(follow_ups) {
        let to_group = |scenario| GroupRun::new(run.check, vec![scenario], planner.contract);
        run.groups.extend(scenarios.into_iter().map(to_group).collect::<Vec<_>>());
    }
}

async fn recheck_results(runner: &Runner<'_>, runs: &mut [CheckRun]) -> anyhow::Result<()> {
    let results = iter_groups(runs).flat_map(|group| &mut group.results);
    try_join_all(results.map(|result| runner.recheck_result(result))).await?;
    Ok(())
}

/// A second layer of retries, such as a queue's around a job's own, can resume an event long after
/// the last window. Only the end of the sender's process rules that out.
async fn listen_for_surplus_attempts(
    runner: &Runner<'_>,
    runs: &mut [CheckRun],
) -> anyhow::Result<()> {
    let results = iter_groups(runs).flat_map(|group| &mut group.results);
    let mut results: Vec<_> = results
        .filter(|result| {
            result.scenario.is_exhausting && !result.has_sender_stopped && result.verdict.passed
        })
        .collect();
    let measure_silence = |result: &ScenarioResult| {
        get_wall_time().duration_since(*result.get_time_span().end()).unwrap_or_default()
    };
    let Some(silence) = results.iter().map(|result| measure_silence(result)).max() else {
        return Ok(());
    };
    let mut remaining = runner.contract.get_quiet_period().saturating_sub(silence);
    if let Some(SenderClock { clock, .. }) = runner.clock {
        clock.advance_by(mem::take(&mut remaining)).await;
    }
    if remaining > PROGRESS_INTERVAL {
        let message = format!(
            "Listening for {} more, in case the sender resumes an event that it gave up.",
            time::format(round_up_to_seconds(remaining))
        );
        output::print_status(apply_style(DIM_STYLE, message));
    }
    let deadline = Instant::now() + remaining;
    while Instant::now() < deadline && results.iter().all(|result| result.verdict.passed) {
        sleep(SURPLUS_POLL_INTERVAL.min(deadline - Instant::now())).await;
        try_join_all(results.iter_mut().map(|result| runner.recheck_result(result))).await?;
    }
    for result in results {
        result.observed_silence = Some(Duration::from_secs(measure_silence(result).as_secs()));
    }
    Ok(())
}
