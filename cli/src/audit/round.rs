//! Runs scenario groups concurrently, while printing progress and measuring stalls.

use std::{
    cell::Cell,
    cmp::Reverse,
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use hookproof_runtime::{
    stall_intervals::run_with_stall_detection,
    virtual_time::{VirtualInstant, get_wall_time},
};
use tokio::time::sleep_until;

use super::{
    attribution::classify_result,
    check::AuditCheck,
    check_run::GroupRun,
    early_stop::EarlyStop,
    progress::{PendingGroup, Progress},
    runner::{GroupMonitor, Runner},
    scenario_result::ScenarioResult,
};

/// A result's `max_stall` covers this long before and after the arrival of its last attempt.
const STALL_SEARCH_RADIUS: Duration = Duration::from_millis(100);

pub struct Rounds<'a> {
    pub runner: &'a Runner<'a>,
    /// Only a finding that one of these owns can end a round early.
    pub selected_checks: Vec<&'static AuditCheck>,
    pub progress: Progress,
}

impl Rounds<'_> {
    /// Runs each of `groups` once, and replaces its results. After a certain failure, a group can be
    /// left with no results, or with results that are cut short. Returns the longest stall.
    pub async fn run_groups(&self, groups: &mut [&mut GroupRun]) -> anyhow::Result<Duration> {
        let started_at = VirtualInstant::now();
        self.progress.round_number.update(|number| number + u32::from(!groups.is_empty()));
        let (outcome, stalls) = run_with_stall_detection(self.run_concurrently(groups)).await;
        outcome?;
        for result in groups.iter_mut().flat_map(|group| &mut group.results) {
            // Attempts have wall-clock times, and stalls have monotonic ones.
            let age =
                get_wall_time().duration_since(*result.get_time_span().end()).unwrap_or_default();
            let arrived_at = VirtualInstant::now() - age.min(started_at.elapsed());
            result.max_stall = stalls
                .max_duration(arrived_at - STALL_SEARCH_RADIUS..arrived_at + STALL_SEARCH_RADIUS);
        }
        Ok(stalls.max_duration(started_at..VirtualInstant::now()))
    }

    /// Starts the longest groups first, so that the round ends as early as possible.
    async fn run_concurrently(&self, groups: &mut [&mut GroupRun]) -> anyhow::Result<()> {
        let round_started_at = Instant::now();
        let start_times = vec![Cell::new(None); groups.len()];
        let to_pending = |(index, group): (usize, &&mut GroupRun)| {
            let (check_name, duration) = (group.check.name, group.estimated_duration);
            (index, PendingGroup { check_name, duration, started_at: &start_times[index] })
        };
        let mut pending: BTreeMap<_, _> = groups.iter().enumerate().map(to_pending).collect();
        let early_stop = EarlyStop::default();
        let mut queue: Vec<_> = groups.iter_mut().enumerate().collect();
        queue.sort_by_key(|(_, group)| Reverse(group.estimated_duration));
        let mut running: FuturesUnordered<_> = queue
            .into_iter()
            .map(async |(index, group)| {
                let (contract, check) = (self.runner.contract, group.check);
                let classify = |result: &ScenarioResult| {
                    classify_result(contract, check, result, &self.selected_checks)
                };
                let monitor = GroupMonitor {
                    classify: &classify,
                    early_stop: &early_stop,
                    started_at: &start_times[index],
                };
                group.results =
                    self.runner.run_group(check.name, &group.scenarios, &monitor).await?;
                anyhow::Ok(index)
            })
            .collect();
        loop {
            tokio::select! {
                finished = running.next() => {
                    let Some(index) = finished else { return Ok(()) };
                    pending.remove(&index?);
                }
                () = sleep_until(self.progress.get_next_print_time().into()) => {
                    self.progress.print_line(round_started_at, start_times.len(), pending.values());
                }
            }
        }
    }
}
