//! Measures how much the phase of a sender's poll changes its waits on the virtual clock.
//!
//! A long step ends with a poll, so concurrent events share one phase, and their waits are equal
//! although they exceed the delay. This varies the phase: one step ends at an offset before the
//! usual retry. If the delay has passed, the retry comes that much earlier. Otherwise it comes one
//! poll interval later. The offset doubles until the second happens, so the waits differ by at
//! least half of the interval. Unlike jitter and load, the differences are repeatable.

use hookproof_proto::policy::Window;

use super::{expected_windows::ExpectedWaits, recording::DelayBounds, round_number::to_duration};

/// In seconds. A longer poll interval is not detected.
pub const MAX_POLL_INTERVAL: f64 = 60.0;
const FIRST_OFFSET: f64 = 0.25;
const REPETITION_COUNT: usize = 3;
/// The repetitions of a measurement agree if they differ by at most this fraction of the spread.
const MAX_NOISE_FRACTION: f64 = 0.125;

#[derive(Debug, Default)]
pub struct PhaseEffect {
    /// The largest difference in seconds between two measurements of one wait.
    pub spread: f64,
    /// Whether a poll causes it.
    pub is_repeatable: bool,
}

/// `record_waits` measures each wait of one event. A spread of up to `late` seconds is ignored.
pub async fn measure_phase_effect(
    windows: &[Window],
    late: f64,
    record_waits: impl AsyncFn(&ExpectedWaits) -> anyhow::Result<Vec<DelayBounds>>,
) -> anyhow::Result<PhaseEffect> {
    let usual_steps = ExpectedWaits::from_windows(windows);
    let usual_waits = record_waits(&usual_steps).await?;
    let mut offsets = vec![FIRST_OFFSET; usual_waits.len()];
    let mut shortest_waits = usual_waits.clone();
    let (direct_steps, shifted_waits) = loop {
        let step_ends = usual_waits.iter().zip(&offsets).map(|(wait, offset)| wait.max - offset);
        let windows = step_ends.map(to_duration).map(|end| Window { min: end, max: end }).collect();
        let steps = ExpectedWaits { windows, has_direct_steps: true, ..Default::default() };
        let waits = record_waits(&steps).await?;
        let mut has_larger_offset = false;
        for (index, (wait, offset)) in waits.iter().zip(&mut offsets).enumerate() {
            if wait.max < shortest_waits[index].max {
                shortest_waits[index] = *wait;
            }
            if wait.max < usual_waits[index].max - *offset * 0.75 && *offset < MAX_POLL_INTERVAL {
                *offset *= 2.0;
                has_larger_offset = true;
            }
        }
        if !has_larger_offset {
            break (steps, waits);
        }
    };
    let spread = compute_max_spread(&shortest_waits, [&usual_waits, &shifted_waits]);
    if spread <= late {
        return Ok(PhaseEffect::default());
    }

    let (mut usual_runs, mut shifted_runs) = (vec![usual_waits], vec![shifted_waits]);
    for _ in 1..REPETITION_COUNT {
        usual_runs.push(record_waits(&usual_steps).await?);
        shifted_runs.push(record_waits(&direct_steps).await?);
    }
    let [usual, shifted] = [usual_runs, shifted_runs].map(|runs| transpose_runs(&runs));
    // Load lengthens a wait in some runs only.
    let [usual_medians, shifted_medians] = [&usual, &shifted]
        .map(|waits| waits.iter().map(|samples| samples[samples.len() / 2]).collect::<Vec<_>>());
    let spread = compute_max_spread(&shortest_waits, [&usual_medians, &shifted_medians]);
    let repetitions = usual.iter().zip(&shifted).zip(shortest_waits).filter_map(
        |((usual, shifted), shortest)| {
            let wait_spread = compute_spread(&[&usual[..], shifted, &[shortest]].concat());
            let noise = compute_spread(usual).max(compute_spread(shifted));
            (wait_spread > late).then_some(noise <= wait_spread * MAX_NOISE_FRACTION)
        },
    );
    let (repeated, differing): (Vec<_>, Vec<_>) = repetitions.partition(|is_repeated| *is_repeated);
    Ok(PhaseEffect { spread, is_repeatable: spread > late && repeated.len() > differing.len() })
}

/// Returns the samples of each wait that every run has, in ascending order.
fn transpose_runs(runs: &[Vec<DelayBounds>]) -> Vec<Vec<DelayBounds>> {
    let collect_samples = |index| {
        let mut samples: Vec<DelayBounds> =
            runs.iter().map(|run| run.get(index).copied()).collect::<Option<_>>()?;
        samples.sort_by(|left, right| left.max.total_cmp(&right.max));
        Some(samples)
    };
    (0..).map_while(collect_samples).collect()
}

fn compute_spread(samples: &[DelayBounds]) -> f64 {
    samples.iter().copied().reduce(DelayBounds::merge_with).map_or(0.0, DelayBounds::compute_spread)
}

fn compute_max_spread(shortest_waits: &[DelayBounds], runs: [&[DelayBounds]; 2]) -> f64 {
    let pairs = runs.into_iter().flat_map(|run| run.iter().zip(shortest_waits));
    pairs.map(|(wait, shortest)| compute_spread(&[*wait, *shortest])).fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use futures_util::FutureExt;

    use super::*;
    use crate::infer::recording::AttemptRecord;

    const LATE: f64 = 0.15;

    /// `simulate_wait` takes a delay, and the end of a direct step if there is one.
    fn measure_simulated_sender(simulate_wait: impl Fn(f64, Option<f64>) -> f64) -> PhaseEffect {
        let record_waits = async |steps: &ExpectedWaits| {
            let waits = [300.0, 35_000.0, 7200.0].into_iter().enumerate().map(|(index, delay)| {
                let window = steps.windows.get(index).filter(|_| steps.has_direct_steps);
                let wait = simulate_wait(delay, window.map(|window| window.min.as_secs_f64()));
                DelayBounds::from_attempt(&AttemptRecord { wait, ..Default::default() })
            });
            Ok(waits.collect())
        };
        measure_phase_effect(&[], LATE, record_waits).now_or_never().unwrap().unwrap()
    }

    #[test]
    fn spread_of_a_poll_is_at_least_half_of_its_interval_at_any_phase() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let interval = 0.6 + random.f64() * (MAX_POLL_INTERVAL - 0.6);
            let phase = random.f64() * interval;
            let effect = measure_simulated_sender(|delay, step_end| match step_end {
                Some(end) => end + ((delay - end).max(0.0) / interval).ceil() * interval,
                None => delay + phase,
            });
            assert!(
                effect.is_repeatable && (0.45..=1.0).contains(&(effect.spread / interval)),
                "interval {interval}, phase {phase}: {effect:?}"
            );
        }
    }

    #[test]
    fn jitter_is_rarely_taken_for_a_poll() {
        let random = RefCell::new(fastrand::Rng::with_seed(1));
        let simulate_wait = |delay, _| delay + random.borrow_mut().f64() * 10.0;
        let effects = (0..2000).map(|_| measure_simulated_sender(simulate_wait));
        assert!(effects.filter(|effect| effect.is_repeatable).count() <= 1);
    }

    #[test]
    fn one_stall_is_not_taken_for_a_poll() {
        for stalled_index in 0..12 {
            let indexes = RefCell::new(0..);
            let effect = measure_simulated_sender(|delay, _| {
                delay + if indexes.borrow_mut().next() == Some(stalled_index) { 2.0 } else { 0.0 }
            });
            assert!(!effect.is_repeatable, "stall in wait {stalled_index}: {effect:?}");
        }
    }
}
