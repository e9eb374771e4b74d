//! The offsets at which racing requests are completed.

use std::{
    mem,
    ops::{Range, RangeInclusive},
    time::Duration,
};

/// Two statements of a handler are some milliseconds apart, however slow the handler is. A race
/// between them may hit only some objects, so this range is sampled densely: 21 gaps are from 5 to
/// 15 ms, and all of them miss a race that hits 4 objects in 10 with a probability of 0.00002.
const SHORT_GAP_STEP: Duration = Duration::from_micros(500);
const SHORT_GAP_MULTIPLES: RangeInclusive<u32> = 3..=30;
const ROUND_OBJECT_COUNT: u32 = 8;
/// With the first copy, these take all six initial connections, so that few other requests change
/// the processing time during a race.
const DELAYED_COPY_COUNT: u32 = 5;
const ROUND_OFFSET_COUNT: u32 = ROUND_OBJECT_COUNT * DELAYED_COPY_COUNT;
/// For each round, the fraction of a step by which its offsets precede those of the first round.
const ROUND_PHASES: [f64; 5] = [0.0, 0.5, 0.25, 0.75, 0.125];
/// No further round starts once the processing times of the rounds add up to this.
const MAX_TOTAL_PROCESSING_TIME: Duration = Duration::from_secs(2);
const EVENT_GAP_COUNT: u32 = 5;
/// Below the limit of `Shot.start_delay`.
const MAX_OFFSET: Duration = Duration::from_secs(30);

/// Returns, for each object, the offsets of two copies of an event.
pub fn list_short_offsets() -> impl Iterator<Item = Vec<Duration>> {
    SHORT_GAP_MULTIPLES.map(|multiple| vec![Duration::ZERO, SHORT_GAP_STEP * multiple])
}

/// Spreads copies across the processing time of one event, in rounds.
///
/// A copy may have to be between two of its statements when the first one commits, which is a
/// window of a few milliseconds late in the handler. The baseline includes a cold start and has no
/// contention, so each later round uses the processing time that the round before it measured.
pub struct CopySweep {
    /// One for each round that has started.
    processing_times: Vec<Duration>,
    /// The processing times that the current round has measured.
    samples: Vec<Duration>,
}

impl CopySweep {
    pub const OBJECT_INDEXES: Range<u32> = 0..ROUND_OBJECT_COUNT;

    pub fn new(processing_time: Duration) -> Self {
        Self { processing_times: vec![processing_time], samples: Vec::new() }
    }

    /// Returns the offset of each copy for one object of the current round.
    pub fn list_offsets(&self, object_index: u32) -> Vec<Duration> {
        let round_index = self.processing_times.len() - 1;
        let step = self.processing_times[round_index].min(MAX_OFFSET) / ROUND_OFFSET_COUNT;
        let shift = step.mul_f64(ROUND_PHASES[round_index]);
        let offsets = (0..DELAYED_COPY_COUNT)
            .map(|copy_index| step * (copy_index * ROUND_OBJECT_COUNT + object_index + 1) - shift);
        [Duration::ZERO].into_iter().chain(offsets).collect()
    }

    pub fn record_sample(&mut self, processing_time: Duration) {
        self.samples.push(processing_time);
    }

    /// Returns false if the offsets so far are as dense as the short gaps, or a limit is reached.
    pub fn start_next_round(&mut self) -> bool {
        let mut samples = mem::take(&mut self.samples);
        samples.sort();
        let Some(&median) = samples.get(samples.len() / 2) else { return false };
        // A round that was much shorter than the processing time has not sampled its end.
        let full_rounds = self.processing_times.iter().filter(|time| **time * 4 >= median * 3);
        let offsets_per_short_step: f64 = full_rounds
            .map(|time| (SHORT_GAP_STEP * ROUND_OFFSET_COUNT).div_duration_f64(*time))
            .sum();
        let is_complete = median <= SHORT_GAP_STEP * *SHORT_GAP_MULTIPLES.end()
            || offsets_per_short_step >= 1.0
            || self.processing_times.len() == ROUND_PHASES.len()
            || self.processing_times.iter().sum::<Duration>() >= MAX_TOTAL_PROCESSING_TIME;
        if !is_complete {
            self.processing_times.push(median);
        }
        !is_complete
    }
}

/// Returns the offsets of an older and a newer event, with each of them first.
pub fn list_event_offsets(processing_time: Duration) -> Vec<[Duration; 2]> {
    let step = processing_time.min(MAX_OFFSET) / EVENT_GAP_COUNT;
    let gaps = (0..EVENT_GAP_COUNT).map(|index| step * index);
    let gaps = gaps.chain([2, 5, 10].map(Duration::from_millis));
    gaps.flat_map(|gap| [[Duration::ZERO, gap], [gap, Duration::ZERO]]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns every offset of a sweep of a receiver whose processing takes `actual_time`.
    fn run_sweep(baseline_time: Duration, actual_time: Duration) -> Vec<Duration> {
        let mut sweep = CopySweep::new(baseline_time);
        let mut offsets = Vec::new();
        loop {
            offsets.extend(CopySweep::OBJECT_INDEXES.flat_map(|index| sweep.list_offsets(index)));
            sweep.record_sample(actual_time);
            if !sweep.start_next_round() {
                return offsets;
            }
        }
    }

    #[test]
    fn copies_cover_short_gaps_and_the_whole_processing_time() {
        let short_range = Duration::from_millis(5)..=Duration::from_millis(15);
        assert!(
            list_short_offsets().filter(|copies| short_range.contains(&copies[1])).count() > 20
        );
        for processing_time in [1, 24, 480, 6000].map(Duration::from_millis) {
            let offsets = run_sweep(processing_time, processing_time);
            for index in 0..12 {
                let range = processing_time * index / 12..=processing_time * (index + 1) / 12;
                assert!(offsets.iter().any(|offset| range.contains(offset)), "{range:?}");
            }
        }
    }

    #[test]
    fn every_millisecond_is_sampled_whatever_the_baseline_measured() {
        let millisecond = Duration::from_millis(1);
        for baseline_time in [5, 60, 1500].map(Duration::from_millis) {
            let offsets = run_sweep(baseline_time, millisecond * 60);
            for index in 15..60 {
                let range = millisecond * index..=millisecond * (index + 1);
                assert!(offsets.iter().any(|offset| range.contains(offset)), "{range:?}");
            }
        }
    }

    #[test]
    fn a_fast_or_very_slow_receiver_gets_one_round() {
        for time in [3, 20, 2000].map(Duration::from_millis) {
            assert_eq!(run_sweep(time, time).len(), 48, "{time:?}");
        }
    }
}
