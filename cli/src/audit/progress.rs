//! The progress lines of a long audit.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use hookproof_proto::time;
use hookproof_runtime::virtual_time;

use crate::output::{self, DIM_STYLE, PROGRESS_INTERVAL, apply_style};

const MAX_LISTED_CHECKS: usize = 4;

pub struct PendingGroup<'a> {
    pub check_name: &'static str,
    pub duration: Duration,
    /// Set when the group's first event has arrived.
    pub started_at: &'a Cell<Option<Instant>>,
}

pub struct Progress {
    started_at: Instant,
    next_print_at: Cell<Instant>,
    pub round_number: Cell<u32>,
    /// The estimated duration of all that follows the current round.
    pub later_duration: Cell<Duration>,
}

impl Progress {
    pub fn new() -> Self {
        let started_at = Instant::now();
        Self {
            started_at,
            next_print_at: (started_at + PROGRESS_INTERVAL).into(),
            round_number: Cell::default(),
            later_duration: Cell::default(),
        }
    }

    pub fn get_next_print_time(&self) -> Instant {
        self.next_print_at.get()
    }

    pub fn print_line<'a>(
        &self,
        round_started_at: Instant,
        group_count: usize,
        pending: impl Iterator<Item = &'a PendingGroup<'a>>,
    ) {
        let pending: Vec<_> = pending.collect();
        let elapsed = self.started_at.elapsed();
        let remaining = estimate_remaining(round_started_at, group_count, &pending, Instant::now())
            + self.later_duration.get();
        let estimate = match virtual_time::are_steps_enabled() {
            true => format!("{} skipped", time::format(virtual_time::get_offset())),
            false => format!("about {} left", time::format(round_up_to_seconds(remaining))),
        };
        let mut check_names: Vec<_> = pending.iter().map(|group| group.check_name).collect();
        check_names.dedup();
        let ellipsis = if check_names.len() > MAX_LISTED_CHECKS { ", …" } else { "" };
        check_names.truncate(MAX_LISTED_CHECKS);
        let message = format!(
            "{}s: round {}, {} of {group_count} scenarios ended, {estimate}; waiting for {}{ellipsis}",
            elapsed.as_secs(),
            self.round_number.get(),
            group_count - pending.len(),
            check_names.join(", ")
        );
        output::print_status(apply_style(DIM_STYLE, message));
        // The interval grows with the elapsed time, so that a long audit prints few lines.
        self.next_print_at.set(Instant::now() + PROGRESS_INTERVAL.max(elapsed / 4));
    }
}

/// The groups that have yet to start are assumed to do so at the rate measured so far.
fn estimate_remaining(
    round_started_at: Instant,
    group_count: usize,
    pending: &[&PendingGroup<'_>],
    now: Instant,
) -> Duration {
    let mut queued: Vec<_> = pending
        .iter()
        .filter(|group| group.started_at.get().is_none())
        .map(|group| group.duration)
        .collect();
    queued.sort_by(|left, right| right.cmp(left));
    let startup_interval = (now - round_started_at) / (group_count - queued.len()).max(1) as u32;
    let queued_ends =
        (1..).zip(queued).map(|(position, duration)| startup_interval * position + duration);
    let running_ends =
        pending.iter().filter_map(|group| Some(group.started_at.get()? + group.duration - now));
    queued_ends.chain(running_ends).max().unwrap_or_default()
}

/// Returns at least one second.
pub fn round_up_to_seconds(duration: Duration) -> Duration {
    Duration::from_secs_f64(duration.as_secs_f64().ceil().max(1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimate_includes_the_measured_startup_time_of_queued_groups() {
        let round_started_at = Instant::now();
        let now = round_started_at + Duration::from_secs(4);
        let (running, queued) = (Cell::new(Some(round_started_at)), Cell::new(None));
        let build_group = |seconds, started_at| PendingGroup {
            check_name: "",
            duration: Duration::from_secs(seconds),
            started_at,
        };
        let groups = [build_group(10, &running), build_group(3, &queued), build_group(3, &queued)];
        // Two of four groups started in 4 s, so the last one starts in 4 s and then takes 3 s.
        assert_eq!(
            estimate_remaining(round_started_at, 4, &groups.each_ref(), now),
            Duration::from_secs(7)
        );
        assert_eq!(
            estimate_remaining(round_started_at, 4, &[&groups[0]], now),
            Duration::from_secs(6)
        );
    }
}
