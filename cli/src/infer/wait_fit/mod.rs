//! Finds the simplest description of a sample of waits: a formula, a schedule, or else windows.
//!
//! A candidate's cost is the sum of its parameters' costs, which are low for round and customary
//! values, and of its misfit. The cheapest candidate that the sample does not contradict wins.

mod costs;
mod hypothesis;
mod search;

use hookproof_proto::{
    Policy,
    policy::{DelayStrategy, Jitter, Window},
    v1,
};

pub use self::hypothesis::NO_CAP;
use self::{
    hypothesis::{Hypothesis, compute_delay_ranges, list_jitters},
    search::Search,
};
use super::{
    round_number::to_duration,
    wait_sample::{WaitGroup, WaitSample},
};

/// If waits spread by more seconds, load may have lengthened even the shortest.
const MAX_EXACT_SPREAD: f64 = 0.02;
/// The jitter of a long wait must not widen the window of a short one by more than this fraction.
const MAX_POLL_MARGIN_FRACTION: f64 = 0.05;

fn build_window_policy(sample: &WaitSample, to_window: impl Fn(&WaitGroup) -> Window) -> Policy {
    let mut policy = Policy::new(&v1::RetryPolicy::default()).expect("the default policy is valid");
    policy.jitter = Jitter::None;
    policy.delays = DelayStrategy::Windows(sample.groups.iter().map(to_window).collect());
    policy
}

/// Widens the windows of `policy`, if it has any, for a poll of up to `poll_bound` seconds that
/// would be indistinguishable from jitter. The samples may all have had a similar phase.
pub fn add_poll_margins(mut policy: Policy, poll_bound: f64) -> Policy {
    if let DelayStrategy::Windows(windows) = &mut policy.delays {
        for window in windows {
            let margin = poll_bound.min(window.min.as_secs_f64() * MAX_POLL_MARGIN_FRACTION);
            let margin = to_duration((margin * 10.0).floor() / 10.0);
            *window = Window { min: window.min - margin, max: window.max + margin };
        }
    }
    policy
}

/// Like [`fit_waits`], for a sender whose poll lengthens each wait by up to `poll_bound` seconds.
/// Events share the phase of the poll, so even equal waits do not show the delay.
pub fn fit_polled_waits(sample: &WaitSample, poll_bound: f64) -> Policy {
    build_window_policy(sample, |group| Window {
        min: to_duration(((group.get_quantile(0.0) - poll_bound) * 10.0).floor() / 10.0),
        max: to_duration((group.get_quantile(0.9) * 10.0).ceil() / 10.0),
    })
}

/// Returns a policy of which only `delays` and `jitter` are meaningful.
pub fn fit_waits(sample: &WaitSample) -> Policy {
    let policy = build_window_policy(sample, |group| group.estimate_bounds(sample.noise));
    let mut search = Search { sample, candidate: policy.clone(), best: (policy, f64::INFINITY) };
    let jitters = list_jitters(sample);
    let is_sample_tight =
        sample.groups.iter().all(|group| group.measure_spread() < MAX_EXACT_SPREAD);
    let mut latencies = [0.02, 0.06, sample.late, sample.late + sample.noise];
    // The likeliest latency comes first, since a cheap candidate ends the search of costlier ones.
    latencies.sort_by_key(|latency| *latency < sample.noise);
    for latency in latencies {
        // Latency that the measured noise does not explain is an assumption, and has a cost.
        let latency_cost =
            (2.5 * (latency / sample.noise.max(0.02)).ln()).max(0.0) + latency * 10.0;
        for &(jitter, jitter_cost) in &jitters {
            // With a latency far above the noise, almost any jitter would fit.
            if jitter != Jitter::None && latency > (sample.noise * 2.0).max(0.06) {
                continue;
            }
            let delay_ranges = compute_delay_ranges(sample, jitter, latency);
            if delay_ranges[0].is_empty() || latency_cost + jitter_cost >= search.best.1 {
                continue;
            }
            let hypothesis = Hypothesis {
                jitter,
                latency,
                cost: latency_cost + jitter_cost,
                is_exact: is_sample_tight && jitter == Jitter::None,
                delay_ranges,
            };
            search.try_exponential(&hypothesis);
            search.try_polynomial(&hypothesis);
            search.try_schedule(&hypothesis);
        }
        search.try_decorrelated(latency, latency_cost);
    }
    search.best.0
}

#[cfg(test)]
mod tests {
    use std::{path::Path, time::Duration};

    use super::*;
    use crate::{
        config::{contract::Contract, file},
        infer::wait_sample::MeasuredWait,
    };

    const LATE: f64 = 0.15;
    const RUN_COUNT: usize = 40;
    const POLICIES: [&str; 13] = [
        "base_delay = '100ms'\nmultiplier = 2",
        "base_delay = '125ms'\nmultiplier = 1",
        "base_delay = '250ms'\nmultiplier = 3\nmax_delay = '1s'",
        "base_delay = '1s'\nmultiplier = 2\njitter = 'full'",
        "base_delay = '400ms'\nmultiplier = 2\njitter = 'equal'",
        "base_delay = '500ms'\nmultiplier = 1.5\njitter_ratio = 0.5",
        "base_delay = '500ms'\nmultiplier = 2\nmax_delay = '2s'\njitter_ratio = 0.125",
        "base_delay = '1s'\nmultiplier = 2\nmax_delay = '3s'\njitter_ratio = 0.2\ncap_after_jitter = true",
        "base_delay = '300ms'\nmultiplier = 2\njitter = 'up'\njitter_ratio = 0.25",
        "base_delay = '1s'\nmultiplier = 2\njitter_amount = '1s'",
        "base_delay = '200ms'\nmultiplier = 3\nmax_delay = '2s'\njitter = 'decorrelated'",
        "base_delay = '1s'\nexponent = 4\ndelay_offset = '2s'",
        "schedule = ['0s', '700ms', '300ms', '5s']",
    ];

    fn parse_policy(keys: &str) -> Policy {
        let text = format!("[policy]\n{keys}");
        file::parse_text(Path::new("a.toml"), &text, Contract::from_table).unwrap().policy
    }

    /// Latency is exponential with `mean_latency`, and 1% of the waits are also stalled by 400ms.
    fn simulate_runs(policy: &Policy, mean_latency: f64, rng: &mut fastrand::Rng) -> Vec<Vec<f64>> {
        let mut simulate_run = |_| {
            let mut previous = None;
            let simulate_wait = |failed| {
                let delay = policy.compute_next_delay(failed, previous, None, rng.f64());
                previous = Some(delay);
                let stall = if rng.f64() < 0.01 { 0.4 } else { 0.0 };
                delay.as_secs_f64() - mean_latency * (1.0 - rng.f64()).ln() + stall
            };
            (1..=4).map(simulate_wait).collect()
        };
        (0..RUN_COUNT).map(&mut simulate_run).collect()
    }

    /// Whether an audit with the default tolerances accepts every wait that `expected` allows.
    fn admits_window(actual: &Policy, expected: &Policy, failed_attempt: u32) -> bool {
        let [allowed, window] =
            [actual, expected].map(|policy| policy.compute_window(failed_attempt, None));
        allowed.min <= window.min + Duration::from_millis(15)
            && allowed.max + to_duration(LATE) >= window.max
    }

    fn fit_runs(runs: &[Vec<f64>], noise: f64) -> Policy {
        let to_wait = |&seconds: &f64| MeasuredWait { seconds, resolution: 0.0 };
        let runs: Vec<Vec<_>> = runs.iter().map(|run| run.iter().map(to_wait).collect()).collect();
        fit_waits(&WaitSample::new(&runs, runs.len(), LATE, noise).unwrap())
    }

    #[test]
    fn windows_of_a_customary_policy_are_recovered_despite_latency_and_stalls() {
        let seed_count = std::env::var("INFER_SEEDS").map_or(3, |count| count.parse().unwrap());
        let mut failures = Vec::new();
        for (keys, seed) in
            POLICIES.iter().flat_map(|keys| (0..seed_count).map(move |seed| (keys, seed)))
        {
            let expected = parse_policy(keys);
            let mean_latency = [0.002, 0.01, 0.03][seed as usize % 3];
            let runs = simulate_runs(&expected, mean_latency, &mut fastrand::Rng::with_seed(seed));
            let actual = fit_runs(&runs, mean_latency * 3.0);
            let is_equal = |failed| {
                let [left, right] =
                    [&actual, &expected].map(|policy| policy.compute_window(failed, None));
                left.min.abs_diff(right.min).max(left.max.abs_diff(right.max))
                    <= Duration::from_millis(15)
            };
            // A mean latency of 30ms blurs a window, whose estimate may then be wider or rounder.
            let is_admitted = |failed| admits_window(&actual, &expected, failed);
            let is_blurred = mean_latency > 0.01;
            if !(1..=4).all(|failed| is_equal(failed) || (is_blurred && is_admitted(failed))) {
                failures.push(format!("seed {seed}: expected {expected}\n  actual {actual}"));
            }
        }
        assert!(failures.is_empty(), "{}", failures.join("\n"));
    }

    #[test]
    fn fit_of_an_arbitrary_policy_admits_its_later_waits() {
        let seed_count = std::env::var("INFER_SEEDS").map_or(20, |count| count.parse().unwrap());
        for seed in 0..seed_count {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (base, multiplier, ratio) =
                (rng.u32(50..1500), 1.0 + rng.f64() * 1.5, rng.f64() * 0.6);
            let ratio = if rng.bool() { ratio } else { 0.0 };
            let expected = parse_policy(&format!(
                "base_delay = '{base}ms'\nmultiplier = {multiplier:.3}\njitter_ratio = {ratio:.3}"
            ));
            let actual = fit_runs(&simulate_runs(&expected, 0.003, &mut rng), 0.0);
            assert!(
                (1..=4).all(|failed| admits_window(&actual, &expected, failed)),
                "seed {seed}: expected {expected}\n  actual {actual}"
            );
        }
    }

    #[test]
    fn wait_that_is_minutes_above_a_window_is_not_an_outlier() {
        let actual = parse_policy("schedule = ['10m', '20h', '200m']\njitter = 'full'");
        let mut runs = simulate_runs(&actual, 0.002, &mut fastrand::Rng::with_seed(1));
        runs[0][2] = 13_000.0;
        let policy = fit_runs(&runs, 0.0);
        assert!(policy.compute_window(3, None).max >= to_duration(13_000.0), "{policy}");
    }

    #[test]
    fn poll_margin_is_at_most_a_small_fraction_of_the_wait() {
        let policy = parse_policy("windows = [['2s', '3s'], ['301s', '302s']]");
        let expected = parse_policy("windows = [['1.9s', '3.1s'], ['298.5s', '304.5s']]");
        assert_eq!(add_poll_margins(policy, 2.5).delays, expected.delays);
    }

    #[test]
    fn waits_of_a_polling_queue_get_windows() {
        let runs: Vec<_> =
            (0..RUN_COUNT).map(|index| vec![1.003 + (index % 2) as f64, 2.004]).collect();
        let policy = fit_runs(&runs, 0.0);
        assert!(matches!(policy.delays, DelayStrategy::Windows(_)), "{policy}");
        let window = policy.compute_window(1, None);
        assert!(window.min <= to_duration(1.0) && window.max >= to_duration(2.003), "{policy}");
    }
}
