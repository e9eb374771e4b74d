//! A jitter and a latency, and the delays that can explain a sample of waits under them.

use std::{ops::RangeInclusive, time::Duration};

use hookproof_proto::policy::Jitter;

use super::costs::{JITTER_COST, JITTER_RATIOS, MAX_JITTERED_NUMBER_COST};
use crate::infer::{
    round_number::{RoundNumber, list_round_numbers, to_duration},
    wait_sample::{MAX_TIMER_ERROR, WaitSample},
};

/// The `cap` of a formula whose waits were not seen to stop growing. It is the policy's default.
pub const NO_CAP: Duration = Duration::from_hours(10);
const MAX_NUMBERS_PER_PARAMETER: usize = 8;

/// The assumptions under which formulas and schedules are tried.
pub struct Hypothesis {
    pub jitter: Jitter,
    pub latency: f64,
    pub cost: f64,
    /// Whether the shortest samples give the delays exactly, so that these need not be round.
    pub is_exact: bool,
    /// For each wait, the delays before jitter that can explain its samples.
    pub delay_ranges: Vec<RangeInclusive<f64>>,
}

pub fn list_jitters(sample: &WaitSample) -> Vec<(Jitter, f64)> {
    let mut jitters =
        vec![(Jitter::None, 0.0), (Jitter::Full, JITTER_COST - 0.5), (Jitter::Equal, JITTER_COST)];
    for (ratio, cost) in JITTER_RATIOS {
        jitters.push((Jitter::Ratio(ratio), JITTER_COST + cost));
        jitters.push((Jitter::Up(ratio), JITTER_COST + cost + 0.2));
    }
    let first_group = &sample.groups[0];
    let spread = first_group.get_quantile(0.9) - first_group.get_quantile(0.0);
    for amount in list_round_numbers(spread * 0.8, spread * 2.0).iter().take(4) {
        for (grows, cost) in [(false, 0.5), (true, 2.0)] {
            let jitter = Jitter::Added { amount: to_duration(amount.seconds), grows };
            jitters.push((jitter, JITTER_COST + cost + amount.cost));
        }
    }
    jitters
}

/// Returns the upper limit of the amount that `jitter` adds to the wait at `index`.
pub fn compute_added_amount(jitter: Jitter, index: usize) -> f64 {
    match jitter {
        Jitter::Added { amount, grows } => {
            amount.as_secs_f64() * if grows { index as f64 + 1.0 } else { 1.0 }
        }
        _ => 0.0,
    }
}

/// Solves the conditions of `WaitGroup::matches_window` for the delay before jitter.
pub fn compute_delay_ranges(
    sample: &WaitSample,
    jitter: Jitter,
    latency: f64,
) -> Vec<RangeInclusive<f64>> {
    let ranges = sample.groups.iter().enumerate().map(|(index, group)| {
        let (min, max) = (group.get_quantile(0.0), group.get_quantile(1.0));
        let (edge, added) = (group.compute_edge_fraction(), compute_added_amount(jitter, index));
        let latency = latency + group.resolution;
        let solve = |wait: f64, draw: f64| (wait - added * draw) / jitter.compute_factor(draw);
        let lower = solve(min - latency, edge).max(solve(group.get_quantile(0.5) - latency, 1.0));
        let upper = solve(min + MAX_TIMER_ERROR, 0.0).min(solve(max + MAX_TIMER_ERROR, 1.0 - edge));
        lower.max(0.0)..=upper.min(max * 4.0 + MAX_TIMER_ERROR)
    });
    ranges.collect()
}

impl Hypothesis {
    pub fn list_numbers(&self, range: &RangeInclusive<f64>) -> Vec<RoundNumber> {
        // A range near zero has many round numbers that latency alone cannot tell apart.
        let mut numbers = list_round_numbers(*range.start(), range.end().min(0.0));
        numbers.extend(list_round_numbers(range.start().max(range.end() / 5.0), *range.end()));
        numbers.retain(|number| self.is_credible(number));
        numbers.truncate(MAX_NUMBERS_PER_PARAMETER);
        if self.is_exact {
            // The shortest wait is usually within a few milliseconds of the delay.
            let min = range.start().max(range.end() - MAX_TIMER_ERROR * 2.0);
            numbers.extend(list_round_numbers(min, *range.end()).first());
        }
        numbers
    }

    pub fn is_credible(&self, number: &RoundNumber) -> bool {
        self.is_exact || number.cost <= MAX_JITTERED_NUMBER_COST
    }

    /// Whether `compute_delay`, limited to `cap`, is within the range of every wait.
    pub fn admits_delays(&self, cap: Option<Duration>, compute_delay: impl Fn(f64) -> f64) -> bool {
        let cap = cap.unwrap_or(NO_CAP).as_secs_f64();
        let mut ranges = self.delay_ranges.iter().zip(0..);
        ranges.all(|(range, index)| range.contains(&compute_delay(f64::from(index)).min(cap)))
    }

    pub fn list_delays(&self, index: usize) -> Vec<RoundNumber> {
        self.list_numbers(&self.delay_ranges[index])
    }
}
