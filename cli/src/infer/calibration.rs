//! Infers a policy on the virtual clock, where a wait is only known to within the step that ended
//! it. A few small recordings first narrow the range of each wait, and measure the effect of a
//! poll. A last one steps through the inferred windows, and shows whether they need tolerances.

use std::time::Duration;

use hookproof_proto::policy::Window;

use super::{
    expected_windows::ExpectedWaits,
    inference::{Inference, infer_policy},
    planner::Planner,
    polling::{MAX_POLL_INTERVAL, PhaseEffect, measure_phase_effect},
    probe::{Failure, Probe},
    recorder::Recorder,
    recording::{DelayBounds, Recording},
    round_number::to_duration,
};
use crate::{
    audit::sender_clock::SenderClock, config::contract::Timing,
    process::clock::build_unreached_error,
};

const MAX_CALIBRATION_COUNT: usize = 6;
const EVENT_COUNT: usize = 4;
/// A constant delay is located to within this many seconds.
const MAX_CONSTANT_RANGE: f64 = 0.1;
/// The delays of a later recording may deviate by this multiple of what was observed.
const TOLERANCE_FACTOR: f64 = 2.5;

pub async fn infer_on_virtual_clock(
    clock: &SenderClock,
    recorder: &Recorder<'_>,
    planner: &Planner,
    timing: Timing,
) -> anyhow::Result<Inference> {
    let record_baseline = async |failure, event_count, expected_waits: &ExpectedWaits| {
        let probes = vec![Probe::Exhaustion(failure); event_count];
        let recording = recorder.record_events(probes, |_| Vec::new(), expected_waits).await?;
        clock.rule_out_foreign_server()?;
        match clock.clock.get_unreached_timer() {
            Some(cause) => Err(build_unreached_error("the sender", cause)),
            None => Ok(recording),
        }
    };
    let record_waits = async |event_count, expected_waits: &ExpectedWaits| {
        let recording = record_baseline(Failure::Status(503), event_count, expected_waits).await?;
        anyhow::Ok(recording.bound_delays())
    };
    let (mut bounds, mut windows) = (Vec::new(), Vec::new());
    for _ in 0..MAX_CALIBRATION_COUNT {
        bounds = record_waits(EVENT_COUNT, &ExpectedWaits::from_windows(&windows)).await?;
        windows = bounds.iter().copied().map(to_expected_window).collect();
        if bounds.iter().copied().all(is_located) {
            break;
        }
    }

    let spread = bounds.iter().map(|bounds| bounds.compute_spread()).fold(0.0, f64::max);
    let late = timing.late.min(Timing::default().late).as_secs_f64();
    // Only jitter explains a wider spread, and it would hide the effect of the phase.
    let phase_effect = if bounds.is_empty() || spread > MAX_POLL_INTERVAL {
        PhaseEffect::default()
    } else {
        measure_phase_effect(&windows, late, async |steps| record_waits(1, steps).await).await?
    };
    let poll_bound = match phase_effect.is_repeatable {
        true => to_tolerance(phase_effect.spread.min(MAX_POLL_INTERVAL)),
        false => Duration::ZERO,
    };
    for window in &mut windows {
        *window =
            Window { min: window.min.saturating_sub(poll_bound), max: window.max + poll_bound };
    }
    // A retry follows a poll, so the first wait is usually at least one interval.
    let max_interval = bounds.first().map_or(0.0, |first| first.max.min(MAX_POLL_INTERVAL));
    let possible_poll_bound =
        (spread.max(phase_effect.spread) * TOLERANCE_FACTOR).min(max_interval);
    let expected_waits = ExpectedWaits {
        windows,
        has_direct_steps: false,
        poll_bound: poll_bound.as_secs_f64(),
        possible_poll_bound: possible_poll_bound.max(poll_bound.as_secs_f64()),
    };

    let plan_probes = |recording: &_| planner.plan_further_probes(recording);
    let recording =
        recorder.record_events(planner.plan_initial_probes(), plan_probes, &expected_waits).await?;
    let mut inference = infer_policy(&recording, timing.late)?;
    let Some(backoff) = &inference.backoff else { return Ok(inference) };

    let wait_count = recording.collect_waits().len() as u32;
    let windows: Vec<_> =
        (1..=wait_count).map(|failed| backoff.compute_window(failed, None)).collect();
    let control = record_baseline(
        recording.get_baseline_failure(),
        EVENT_COUNT,
        &ExpectedWaits::from_windows(&windows),
    )
    .await?;
    // The waits of a sender on real time depend on how the clock steps, so they never repeat.
    if !has_similar_waits(&control, &windows) {
        return Err(build_unreached_error("the sender", "its waits differ between recordings"));
    }
    let (earliness, lateness) =
        measure_deviations(&control, &windows, expected_waits.possible_poll_bound);
    let is_late = lateness > timing.late.max(poll_bound).as_secs_f64();
    // The windows include the phase of a poll, so a sender that was late can be early next time.
    if is_late || earliness > timing.early.as_secs_f64() {
        let phase_tolerance = to_tolerance(lateness).min(to_duration(MAX_POLL_INTERVAL));
        inference.required_early = Some(to_tolerance(earliness).max(phase_tolerance));
    }
    if is_late {
        inference.required_late = inference.required_late.max(Some(to_tolerance(lateness)));
    }
    Ok(inference)
}

fn to_tolerance(seconds: f64) -> Duration {
    to_duration((seconds * TOLERANCE_FACTOR * 10.0).ceil() / 10.0)
}

/// Whether another recording would not narrow `bounds` much.
fn is_located(bounds: DelayBounds) -> bool {
    bounds.max - bounds.min <= MAX_CONSTANT_RANGE.max(bounds.compute_spread() * 2.0)
}

/// A few samples of a jittered wait cover only a part of its range.
fn to_expected_window(bounds: DelayBounds) -> Window {
    let margin = bounds.compute_spread();
    Window { min: to_duration(bounds.min - margin), max: to_duration(bounds.max + margin) }
}

/// Whether most of the waits of `control` are within a factor of 2 of their windows, or near them.
fn has_similar_waits(control: &Recording, windows: &[Window]) -> bool {
    let waits = control.collect_waits();
    let similar_waits = waits.iter().zip(windows).filter(|(samples, window)| {
        let median = to_duration(samples[samples.len() / 2]);
        let margin = to_duration(MAX_POLL_INTERVAL);
        median * 2 + margin >= window.min && median <= window.max * 2 + margin
    });
    similar_waits.count() * 4 > windows.len() * 3
}

/// Returns by how many seconds the waits of `control` can precede their windows, and exceed them.
fn measure_deviations(control: &Recording, windows: &[Window], poll_bound: f64) -> (f64, f64) {
    // The step before a window can be much longer than the poll interval that makes a retry early.
    let max_resolution = if poll_bound > 0.0 { poll_bound } else { f64::INFINITY };
    let (mut earliness, mut lateness) = (0.0_f64, 0.0_f64);
    for event in &control.events {
        // A limit on the event's age can shorten the last wait.
        let last_index = event.attempts.len().saturating_sub(2);
        for (index, (attempt, window)) in event.attempts.iter().skip(1).zip(windows).enumerate() {
            if attempt.wait < window.min.as_secs_f64() && (index < last_index || index == 0) {
                earliness = earliness.max(
                    window.min.as_secs_f64() - attempt.wait
                        + attempt.resolution.min(max_resolution),
                );
            }
            lateness = lateness.max(attempt.wait - attempt.resolution - window.max.as_secs_f64());
        }
    }
    (earliness, lateness)
}
