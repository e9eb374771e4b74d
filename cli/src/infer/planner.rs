//! Chooses the next probes from what has been observed so far.

use std::{iter::repeat_n, time::Duration};

use super::{
    probe::{Failure, Probe, STATUSES},
    recording::Recording,
    retry_after_probes::{MIN_SAMPLE_SIZE, plan_retry_after_probes},
};

const INITIAL_SAMPLE_SIZE: usize = 8;
/// The number of baseline events if their waits vary.
const FULL_SAMPLE_SIZE: usize = 40;
/// The samples of a wait vary if they differ by more than this many seconds.
const MAX_CONSTANT_SPREAD: f64 = 0.015;
const RESPONSE_DELAYS_MILLIS: [u64; 4] = [600, 1500, 4000, 10_000];

pub struct Planner {
    pub has_fixed_url: bool,
    pub has_job_limit: bool,
    pub hang_duration: Duration,
}

impl Planner {
    fn list_response_delays(&self) -> impl Iterator<Item = Duration> {
        let delays = RESPONSE_DELAYS_MILLIS.into_iter().map(Duration::from_millis);
        delays.filter(|delay| *delay < self.hang_duration)
    }

    /// Returns how long all probes together hold requests without a response.
    pub fn sum_hold_durations(&self) -> Duration {
        self.hang_duration + self.list_response_delays().sum::<Duration>()
    }

    pub fn plan_initial_probes(&self) -> Vec<Probe> {
        let baseline = Probe::Exhaustion(Failure::Status(503));
        // Probes that hold a request come first. A sender with one worker then finishes them
        // before it starts the events whose waits are measured.
        let mut probes = vec![Probe::Hang(self.hang_duration)];
        probes.extend(self.list_response_delays().map(Probe::DelayedExhaustion));
        probes.extend(repeat_n(baseline, INITIAL_SAMPLE_SIZE));
        if self.has_job_limit {
            // Known waits shorten the silence of every later probe.
            probes.rotate_right(1);
        }
        // A sender may disable a URL that responds 410, and every probe shares a fixed URL.
        let statuses =
            STATUSES.into_iter().filter(|status| !(self.has_fixed_url && *status == 410));
        let failures = statuses.map(Failure::Status).chain([Failure::Reset, Failure::Close]);
        probes.extend(failures.map(Probe::Recovery));
        probes
    }

    /// Returns the probes that `recording` makes necessary and does not have yet.
    pub fn plan_further_probes(&self, recording: &Recording) -> Vec<Probe> {
        let waits = recording.collect_waits();
        let Some(first_waits) = waits.first() else { return plan_other_baseline(recording) };
        let baseline_events = recording.list_baseline_events();
        let mut probes = Vec::new();
        if first_waits.len() >= MIN_SAMPLE_SIZE {
            probes.extend(plan_retry_after_probes(recording, &waits));
        }
        if recording
            .bound_delays()
            .iter()
            .any(|bounds| bounds.compute_spread() > MAX_CONSTANT_SPREAD)
        {
            let missing_count = FULL_SAMPLE_SIZE.saturating_sub(baseline_events.len());
            probes.extend(repeat_n(baseline_events[0].probe, missing_count));
        }
        probes
    }
}

/// Plans the baseline of a sender that does not retry 503.
fn plan_other_baseline(recording: &Recording) -> Vec<Probe> {
    let retried_event = recording.events.iter().find_map(|event| match event.probe {
        Probe::Recovery(failure) => Some((failure, event.attempts.get(1)?)),
        _ => None,
    });
    let baseline_count =
        recording.events.iter().filter(|event| matches!(event.probe, Probe::Exhaustion(_))).count();
    match retried_event {
        // The retries after 503 would have arrived within another wait.
        Some((failure, retry))
            if baseline_count == INITIAL_SAMPLE_SIZE
                && recording.now > retry.arrived_at + retry.wait + 1.0 =>
        {
            vec![Probe::Exhaustion(failure); INITIAL_SAMPLE_SIZE]
        }
        _ => Vec::new(),
    }
}
