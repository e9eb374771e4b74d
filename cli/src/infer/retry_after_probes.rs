//! Chooses the Retry-After probes, so that their effect differs from the backoff and from a poll.

use std::time::Duration;

use hookproof_proto::policy::Window;

use super::{
    probe::{Failure, Probe, RetryAfterProbe, RetryAfterPurpose, STATUSES},
    recording::Recording,
    round_number::to_duration,
};

/// A wait with fewer samples is not used for planning.
pub const MIN_SAMPLE_SIZE: usize = 4;
/// Retry-After is probed with further statuses only if these first ones disagree.
const RETRY_AFTER_STATUS_COUNT: usize = 7;
const BELOW_BACKOFF_SAMPLE_SIZE: usize = 6;
/// A Retry-After of 1s is distinguishable from a backoff of at least this many seconds.
const MIN_BACKOFF_ABOVE_ONE_SECOND: f64 = 1.4;
/// A run with this many short waits may never end, so later probes do not wait for it.
const MIN_STEADY_WAIT_COUNT: usize = 10;
const MIN_LIMIT_PROBE_DELAY: Duration = Duration::from_secs(12);
/// A retry that follows its Retry-After by at most this many seconds may be due to latency.
const MAX_LATENCY: f64 = 0.4;
/// A limit that is measured with a coarser resolution, in seconds, is probed again.
const MAX_LIMIT_RESOLUTION: f64 = 0.1;
const MAX_LIMIT_PROBE_COUNT: usize = 6;

/// `waits` is the result of `Recording::collect_waits`, and is not empty.
pub fn plan_retry_after_probes(recording: &Recording, waits: &[Vec<f64>]) -> Vec<Probe> {
    let mut probes = plan_long_retry_after(recording, &waits[0]);
    probes.extend(plan_short_retry_after(recording, waits));
    probes.extend(plan_limit_refinement(recording));
    probes
}

/// Returns a wait that the backoff does not reach at any phase of a poll, given the ascending
/// samples of the first wait.
pub fn compute_backoff_bound(recording: &Recording, first_waits: &[f64]) -> f64 {
    let max_wait = first_waits[first_waits.len() - 1];
    max_wait
        + (max_wait - first_waits[0]) / 2.0
        + 0.3
        + recording.expected_waits.possible_poll_bound
}

/// Keeps the Retry-After of earlier probes, unless later samples of the backoff have reached it.
fn choose_long_delay(recording: &Recording, first_waits: &[f64]) -> Duration {
    let events = recording.list_retry_after_events(RetryAfterPurpose::AboveBackoff);
    // The longest samples may be outliers.
    let usual_waits = &first_waits[..first_waits.len() * 9 / 10];
    match events.first() {
        Some((probe, _))
            if probe.delay.as_secs_f64() > compute_backoff_bound(recording, usual_waits) =>
        {
            probe.delay
        }
        _ => {
            // The first samples may not include the longest wait, so the bound is doubled if they vary.
            let spread = first_waits[first_waits.len() - 1] - first_waits[0];
            Duration::from_secs((compute_backoff_bound(recording, first_waits) + spread) as u64 + 1)
        }
    }
}

fn plan_long_retry_after(recording: &Recording, first_waits: &[f64]) -> Vec<Probe> {
    use RetryAfterPurpose::{AboveBackoff, Date, Limit};
    let events = recording.list_retry_after_events(AboveBackoff);
    let delay = choose_long_delay(recording, first_waits);
    let backoff_bound = compute_backoff_bound(recording, first_waits);
    let is_honoured = |expected| {
        let mut waits = events.iter().filter_map(|(_, event)| event.get_wait(1));
        waits.any(|wait| (wait > backoff_bound) == expected)
    };
    let status_count = match is_honoured(true) && is_honoured(false) {
        true => usize::MAX,
        false => RETRY_AFTER_STATUS_COUNT,
    };
    let statuses =
        recording.list_retry_decisions().into_iter().filter_map(|decision| match decision {
            (Failure::Status(status), true) => Some(status),
            _ => None,
        });
    let mut probes = Vec::new();
    for (index, status) in statuses.enumerate() {
        let build_probe = |purpose, delay| {
            Probe::RetryAfter(RetryAfterProbe {
                purpose,
                status,
                failed_attempt: 1,
                delay,
                limit_window: None,
            })
        };
        if index == 0 || STATUSES.iter().take(status_count).any(|listed| *listed == status) {
            probes.push(build_probe(AboveBackoff, delay));
        }
        if index == 0 || STATUSES[..2].contains(&status) {
            probes.push(build_probe(Date, delay));
            probes.push(build_probe(Limit, MIN_LIMIT_PROBE_DELAY.max(delay * 2)));
        }
    }
    probes.retain(|probe| recording.find_event(*probe).is_none());
    probes
}

/// Repeats a probe whose wait ended before its Retry-After, within a long step of the virtual clock.
fn plan_limit_refinement(recording: &Recording) -> Option<Probe> {
    let events = recording.list_retry_after_events(RetryAfterPurpose::Limit);
    let retries = events.iter().map(|(probe, event)| Some((*probe, event.get_retry(1)?)));
    let retries: Vec<_> = retries.collect::<Option<_>>()?;
    let backoff_bound = compute_backoff_bound(recording, recording.collect_waits().first()?);
    let (probe, retry) = (retries.into_iter())
        .filter(|(probe, retry)| (backoff_bound..probe.delay.as_secs_f64()).contains(&retry.wait))
        .min_by(|(_, left), (_, right)| left.resolution.total_cmp(&right.resolution))?;
    let is_coarse = retry.resolution > MAX_LIMIT_RESOLUTION && events.len() < MAX_LIMIT_PROBE_COUNT;
    let min = retry.wait - retry.resolution - recording.expected_waits.poll_bound;
    let limit_window = Some(Window { min: to_duration(min), max: to_duration(retry.wait) });
    is_coarse.then_some(Probe::RetryAfter(RetryAfterProbe { limit_window, ..probe }))
}

/// Tells `at_least` from `replace`. Some senders treat a Retry-After of 0 as absent, so that is
/// used only if every wait is too short for 1s.
fn plan_short_retry_after(recording: &Recording, waits: &[Vec<f64>]) -> Vec<Probe> {
    let purpose = RetryAfterPurpose::BelowBackoff;
    let backoff_bound = compute_backoff_bound(recording, &waits[0]);
    let events = recording.list_retry_after_events(RetryAfterPurpose::AboveBackoff);
    let honoured_probe = events.into_iter().find_map(|(probe, event)| {
        Some((probe, event.get_wait(1).filter(|wait| *wait > backoff_bound)?))
    });
    let Some((long_probe, long_wait)) = honoured_probe else { return Vec::new() };
    if !recording.list_retry_after_events(purpose).is_empty() {
        return Vec::new();
    }
    // A poll lengthens the wait after a short Retry-After too, so the backoff must exceed both.
    let lateness = long_wait - long_probe.delay.as_secs_f64();
    let poll_bound = (recording.expected_waits.possible_poll_bound)
        .max(if lateness > MAX_LATENCY { lateness } else { 0.0 });
    let distinct_backoff = MIN_BACKOFF_ABOVE_ONE_SECOND + poll_bound * 2.0;
    let complete_waits = waits.iter().take_while(|samples| samples.len() >= MIN_SAMPLE_SIZE);
    let medians: Vec<_> = complete_waits.map(|samples| samples[samples.len() / 2]).collect();
    let max_median = medians.iter().copied().fold(0.0, f64::max);
    let (min_backoff, delay) = if max_median >= distinct_backoff {
        (distinct_backoff, Duration::from_secs(1))
    } else if medians.len() >= MIN_STEADY_WAIT_COUNT
        || recording.list_baseline_events().iter().any(|event| event.is_settled)
    {
        (max_median * 0.8, Duration::from_secs((max_median >= MIN_BACKOFF_ABOVE_ONE_SECOND).into()))
    } else {
        return Vec::new();
    };
    let index = medians.iter().position(|median| *median >= min_backoff).unwrap_or_default();
    let probe = RetryAfterProbe { purpose, failed_attempt: index as u32 + 1, delay, ..long_probe };
    vec![Probe::RetryAfter(probe); BELOW_BACKOFF_SAMPLE_SIZE]
}
