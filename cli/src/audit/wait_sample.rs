//! Statistics of one wait over many events. A wait within its window does not show that the sender
//! uses the whole window: its waits may all be shorter, or its jitter narrower.

use std::time::Duration;

use hookproof_proto::{Policy, describe::RetryWait, policy::Window, time};

use super::{
    scenario_result::ScenarioResult,
    violation::{Target, Violation},
};

/// Waits with equal planned durations can differ by this much, even without a measured stall.
pub const TIMER_NOISE: Duration = Duration::from_millis(30);
/// With this many events, uniform waits lack the required coverage in about 1% of samples.
pub const SAMPLE_SIZE: usize = 24;
/// A sample proves a violation if a correct sender produces it with a lower probability.
pub const MAX_FALSE_FAILURE_PROBABILITY: f64 = 1e-6;
/// Waits must reach this fraction of a wide window.
const REQUIRED_POSITION: f64 = 0.75;
/// Jitter must cover this fraction of its window.
const REQUIRED_COVERAGE: f64 = 0.7;
/// A window is wide if it starts below this fraction of its end. A sender whose waits are a quarter
/// shorter is then rarely or never early.
const MAX_WIDE_WINDOW_START: f64 = 0.6;
/// The longest waits may be outliers that load caused, so the tests also omit up to this many.
const MAX_OUTLIERS: usize = 2;

const SHORTFALL_ADVICE: &str = "draw each wait from its whole window";

/// What a sample shows about a promise. The text describes what was observed.
#[derive(Debug, PartialEq, Eq)]
pub enum Evidence {
    Sufficient,
    /// The promise was observed only in part, which is the most that can be expected. The check warns.
    Partial(String),
    /// More events may decide it.
    Insufficient(String),
    Violation(Violation),
}

pub struct WaitSample {
    /// The attempt that the wait follows.
    pub failed_attempt: u32,
    pub window: Window,
    /// In ascending order.
    pub waits: Vec<Duration>,
    /// The audit's longest stall around each wait's event, in ascending order.
    pub stalls: Vec<Duration>,
}

/// Whether only a sample of many events can show that the wait after `failed_attempt` is not too
/// short.
pub fn is_window_wide(policy: &Policy, failed_attempt: u32) -> bool {
    let window = policy.compute_scaled_window(failed_attempt, None);
    policy.delays.has_uniform_distribution()
        && window.get_width() >= TIMER_NOISE
        && window.min < window.max.mul_f64(MAX_WIDE_WINDOW_START)
}

/// Returns the wait after `failed_attempt` of a baseline scenario, unless a stall widened its window.
pub fn get_sampled_wait(result: &ScenarioResult, failed_attempt: u32) -> Option<Duration> {
    let wait = result.verdict.waits.iter().find(|wait| wait.attempt == failed_attempt + 1)?;
    let RetryWait { allowed, observed, widened } = wait.into();
    observed.filter(|_| {
        result.scenario.is_baseline && widened.is_none() && allowed.as_window().is_some()
    })
}

impl WaitSample {
    pub fn from_results(policy: &Policy, results: &[&ScenarioResult], failed_attempt: u32) -> Self {
        let (mut waits, mut stalls) = (Vec::new(), Vec::new());
        for result in results {
            if let Some(observed) = get_sampled_wait(result, failed_attempt) {
                waits.push(observed);
                stalls.push(result.max_stall);
            }
        }
        waits.sort();
        stalls.sort();
        let window = policy.compute_scaled_window(failed_attempt, None);
        Self { failed_attempt, window, waits, stalls }
    }

    /// Returns the wait that `fraction` of the sample does not exceed. The sample is not empty.
    pub fn get_quantile(&self, fraction: f64) -> Duration {
        self.waits[((self.waits.len() - 1) as f64 * fraction).round() as usize]
    }

    /// Returns the position of `wait` in the window: 0 at its start, and 1 at its end.
    pub fn compute_position(&self, wait: Duration) -> f64 {
        (wait.as_secs_f64() - self.window.min.as_secs_f64()) / self.window.get_width().as_secs_f64()
    }

    /// Returns the range from the shortest wait to the longest that remains after omitting outliers.
    fn trim_outliers(&self, outlier_count: usize) -> Option<&[Duration]> {
        Some(&self.waits[..self.waits.len().checked_sub(outlier_count)?])
            .filter(|rest| !rest.is_empty())
    }

    pub fn format_observation(&self) -> String {
        let [min, max] = [0.0, 1.0].map(|fraction| time::format(self.get_quantile(fraction)));
        format!(
            "{} events waited {min} to {max} after attempt {}",
            self.waits.len(),
            self.failed_attempt
        )
    }

    /// Returns the violation that this sample shows as a whole. The sample is not empty.
    pub fn build_violation(
        &self,
        message: String,
        advice: &'static str,
        mark: &'static str,
    ) -> Violation {
        let Self { failed_attempt, window, .. } = *self;
        Violation {
            message,
            expected: format!("waits after attempt {failed_attempt} that spread over {window}"),
            observed: self.format_observation(),
            advice: Some(advice),
            target: Target::SampledWait { failed_attempt },
            mark,
        }
    }

    pub fn format_comparison(&self) -> String {
        format!(
            "{}, where the policy spreads that wait over {}",
            self.format_observation(),
            self.window
        )
    }

    /// Tests that waits reach the upper part of the window. Latency only lengthens a wait, so it
    /// cannot cause a violation.
    pub fn test_upper_end(&self) -> Evidence {
        let compute_reach = |outlier_count| {
            let waits = self.trim_outliers(outlier_count)?;
            Some(self.compute_position(waits[waits.len() - 1]))
        };
        if compute_reach(1).is_some_and(|position| position >= REQUIRED_POSITION) {
            return Evidence::Sufficient;
        }
        self.classify_shortfall(|outlier_count| {
            let count = self.waits.len();
            Some(compute_binomial_tail(count, count - outlier_count, compute_reach(outlier_count)?))
        })
    }

    /// Tests that waits cover most of the window's width, whatever constant latency they have.
    pub fn test_coverage(&self) -> Evidence {
        let width = self.window.get_width();
        let compute_range = |waits: &[Duration]| waits[waits.len() - 1] - waits[0];
        let coverage =
            self.trim_outliers(1).map(|waits| compute_range(waits).div_duration_f64(width));
        if coverage.is_some_and(|coverage| coverage >= REQUIRED_COVERAGE) {
            return Evidence::Sufficient;
        }
        self.classify_shortfall(|outlier_count| {
            let waits = self.trim_outliers(outlier_count)?;
            // A sender that polls rounds its waits, which can hide a range as long as a gap.
            let max_gap = waits.array_windows().map(|[left, right]| *right - *left).max()?;
            let coverage = (compute_range(waits) + max_gap).div_duration_f64(width);
            Some(compute_binomial_tail(self.waits.len(), waits.len() - 1, coverage))
        })
    }

    /// `compute_probability` takes a number of outliers, and returns the probability that a correct
    /// sender's other waits fall as short as these.
    fn classify_shortfall(&self, compute_probability: impl Fn(usize) -> Option<f64>) -> Evidence {
        if self.waits.is_empty() {
            let attempt = self.failed_attempt;
            return Evidence::Insufficient(format!("no wait after attempt {attempt} was measured"));
        }
        let mut probabilities =
            (0..=MAX_OUTLIERS.min(self.waits.len() - 1)).filter_map(compute_probability);
        if probabilities.any(|probability| probability < MAX_FALSE_FAILURE_PROBABILITY) {
            Evidence::Violation(self.build_violation(
                self.format_comparison(),
                SHORTFALL_ADVICE,
                "short wait",
            ))
        } else {
            Evidence::Insufficient(self.format_comparison())
        }
    }

    /// Whether the waits miss the upper part of the window although they reach its lower part. If
    /// they miss both, the jitter is too narrow instead.
    pub fn is_too_short(&self) -> bool {
        matches!(self.test_upper_end(), Evidence::Violation(_))
            && self.compute_position(self.waits[0]) < 1.0 - REQUIRED_POSITION
    }

    /// Whether waits fall on both sides of the window.
    pub fn is_too_wide(&self, early_tolerance: Duration) -> bool {
        self.waits.first().is_some_and(|min| *min + early_tolerance < self.window.min)
            && self.get_quantile(0.9) > self.window.max + early_tolerance
    }
}

/// Returns the probability of at least `min_successes` in `count` trials.
fn compute_binomial_tail(count: usize, min_successes: usize, probability: f64) -> f64 {
    let probability = probability.clamp(0.0, 1.0);
    let mut combination_count = 1.0;
    let mut sum = 0.0;
    for failures in 0..=count - min_successes {
        let successes = count - failures;
        sum += combination_count
            * probability.powi(successes as i32)
            * (1.0 - probability).powi(failures as i32);
        combination_count *= successes as f64 / (failures + 1) as f64;
    }
    sum
}

/// Returns the fraction of uniform waits in `window` that do not exceed `threshold`.
pub fn compute_fraction_below(window: Window, threshold: Duration) -> f64 {
    if window.max <= threshold {
        1.0
    } else if window.min >= threshold {
        0.0
    } else {
        (threshold - window.min).div_duration_f64(window.get_width())
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// `compute_wait_ms` maps a uniform draw from 0 to 1 to the sender's wait. A random stall of up
    /// to `noise_ms` is added to each wait.
    pub fn simulate_sample(
        window: Window,
        count: usize,
        seed: u64,
        noise_ms: f64,
        compute_wait_ms: impl Fn(f64) -> f64,
    ) -> WaitSample {
        let mut rng = fastrand::Rng::with_seed(seed);
        let to_duration = |milliseconds: f64| Duration::from_secs_f64(milliseconds / 1000.0);
        let mut waits: Vec<_> = (0..count)
            .map(|_| to_duration(compute_wait_ms(rng.f64()) + noise_ms * rng.f64().powi(3)))
            .collect();
        waits.sort();
        WaitSample {
            failed_attempt: 1,
            window,
            waits,
            stalls: vec![to_duration(noise_ms / 4.0); count],
        }
    }

    const WINDOW: Window = Window { min: Duration::ZERO, max: Duration::from_secs(1) };

    #[test]
    fn binomial_tail_matches_known_values() {
        assert_eq!(compute_binomial_tail(3, 2, 0.5), 0.5);
        assert_eq!(compute_binomial_tail(4, 4, 0.5), 0.0625);
    }

    #[test]
    fn uniform_waits_never_violate_and_rarely_need_more_events() {
        let mut insufficient_count = 0;
        for seed in 0..5000 {
            let sample = simulate_sample(WINDOW, SAMPLE_SIZE, seed, 20.0, |draw| 1000.0 * draw);
            for evidence in [sample.test_upper_end(), sample.test_coverage()] {
                assert!(!matches!(evidence, Evidence::Violation(_)), "seed {seed}");
                insufficient_count += usize::from(evidence != Evidence::Sufficient);
            }
        }
        assert!(insufficient_count < 150, "{insufficient_count}");
    }

    #[test]
    fn shorter_waits_and_narrower_jitter_are_told_apart() {
        for seed in 0..500 {
            let simulate = |start: f64, width: f64| {
                simulate_sample(WINDOW, 4 * SAMPLE_SIZE, seed, 20.0, |draw| start + width * draw)
            };
            assert!(simulate(0.0, 650.0).is_too_short(), "seed {seed}");
            for narrow in [simulate(500.0, 500.0), simulate(300.0, 400.0)] {
                assert!(matches!(narrow.test_coverage(), Evidence::Violation(_)), "seed {seed}");
                assert!(!narrow.is_too_short(), "seed {seed}");
            }
        }
    }
}
