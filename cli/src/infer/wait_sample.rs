//! Tests whether a policy explains the observed waits. All times are seconds.

use std::time::Duration;

use hookproof_proto::{
    Policy,
    policy::{Jitter, Window},
};

use super::round_number::to_duration;

/// A timer can fire this much before its time, and latency only ever lengthens a wait.
pub const MAX_TIMER_ERROR: f64 = 0.006;
/// The probability with which one statistical test rejects the sender's true policy.
const SIGNIFICANCE: f64 = 1e-4;
/// A busy machine may delay these fractions of the waits by more than the assumed latency, and by
/// more than the `late` tolerance.
const MAX_DELAYED_FRACTION: f64 = 0.2;
const MAX_OUTLIER_FRACTION: f64 = 0.05;
/// No load delays a wait by more seconds than this, so such a wait is never an outlier.
const MAX_STALL: f64 = 10.0;
/// Jitter is refuted if both ends of its windows together lack this many expected waits.
const MAX_EDGE_GAP: u32 = 14;

#[derive(Debug, Clone, Copy)]
pub struct MeasuredWait {
    pub seconds: f64,
    /// See `AttemptRecord::resolution`.
    pub resolution: f64,
}

#[derive(Debug, Clone, Copy)]
struct Wait {
    seconds: f64,
    resolution: f64,
    previous: Option<Duration>,
}

/// The waits that followed one attempt number.
pub struct WaitGroup {
    failed_attempt: u32,
    /// In ascending order, and never empty.
    waits: Vec<Wait>,
    /// Some runs ended before this wait, so its distribution may lack the longer values.
    is_censored: bool,
    /// A step of the virtual clock lengthens a wait as latency does, usually by at most this much.
    pub resolution: f64,
}

pub struct WaitSample {
    /// Never empty.
    pub groups: Vec<WaitGroup>,
    pub late: f64,
    /// See `Recording::estimate_noise`.
    pub noise: f64,
}

impl WaitGroup {
    /// Returns the sample at `fraction` of the ascending order.
    pub fn get_quantile(&self, fraction: f64) -> f64 {
        self.waits[((self.waits.len() - 1) as f64 * fraction) as usize].seconds
    }

    /// Returns the distance from the shortest wait to the median.
    pub fn measure_spread(&self) -> f64 {
        self.get_quantile(0.5) - self.get_quantile(0.0)
    }

    pub fn count_waits(&self) -> usize {
        self.waits.len()
    }

    /// Returns the fraction at either end of a uniform window that the samples may have missed.
    pub fn compute_edge_fraction(&self) -> f64 {
        if self.is_censored { 1.0 } else { 1.0 - SIGNIFICANCE.powf(1.0 / self.waits.len() as f64) }
    }

    /// Returns bounds that later waits are unlikely to exceed, whatever their distribution.
    /// `noise` may have lengthened every sample, even the shortest.
    pub fn estimate_bounds(&self, noise: f64) -> Window {
        let (min, max) = (self.get_quantile(0.0), self.get_quantile(1.0));
        let margin_factor =
            (SIGNIFICANCE.powf(-1.0 / self.waits.len() as f64) - 1.0).clamp(0.2, 2.0);
        let margin = (max - min) * margin_factor;
        let step = if max < 1.0 { 0.01 } else { 0.05 };
        Window {
            min: to_duration(
                ((min - self.resolution - margin.max(noise).max(self.measure_spread())) / step)
                    .floor()
                    * step,
            ),
            max: to_duration(((max + margin) / step).ceil() * step),
        }
    }

    /// Pairs each wait with the delay that `draw` selects for it.
    fn pair_with_delays(&self, policy: &Policy, draw: f64) -> impl Iterator<Item = (f64, f64)> {
        self.waits.iter().map(move |wait| {
            let delay = policy.compute_next_delay(self.failed_attempt, wait.previous, None, draw);
            (wait.seconds, delay.as_secs_f64())
        })
    }

    /// Counts the waits that exceed the delay at `draw` by more than `margin`.
    fn count_above(&self, policy: &Policy, draw: f64, margin: f64) -> usize {
        let margin = if margin > 0.0 { margin + self.resolution } else { margin };
        self.pair_with_delays(policy, draw).filter(|(wait, delay)| *wait > delay + margin).count()
    }

    /// Whether some wait exceeds its window by more than `late`, a step and a stall can explain.
    fn has_unexplained_wait(&self, policy: &Policy, late: f64) -> bool {
        let mut pairs = self.waits.iter().zip(self.pair_with_delays(policy, 1.0));
        pairs.any(|(wait, (_, delay))| wait.seconds - wait.resolution > delay + late + MAX_STALL)
    }

    /// A weaker form of [`Self::matches_window`] that rejects most policies in constant time.
    fn overlaps_window(&self, policy: &Policy, latency: f64) -> bool {
        let get_delay = |draw| policy.compute_delay(self.failed_attempt, None, draw).as_secs_f64();
        let (edge, latency) = (self.compute_edge_fraction(), latency + self.resolution);
        self.get_quantile(0.0) > get_delay(0.0) - MAX_TIMER_ERROR
            && self.get_quantile(0.5) <= get_delay(1.0) + latency
            && self.get_quantile(0.0) <= get_delay(edge) + latency
            // The window of a decorrelated wait depends on the previous one.
            && (policy.jitter == Jitter::Decorrelated
                || self.get_quantile(1.0) > get_delay(1.0 - edge) - MAX_TIMER_ERROR)
    }

    /// Whether the waits lie in the policy's window, and reach its middle and both ends.
    fn matches_window(&self, policy: &Policy, latency: f64) -> bool {
        let (count, edge) = (self.waits.len(), self.compute_edge_fraction());
        self.count_above(policy, 0.0, -MAX_TIMER_ERROR) == count
            && self.count_above(policy, 1.0, latency) * 2 <= count
            && self.count_above(policy, edge, latency) < count
            && self.count_above(policy, 1.0 - edge, -MAX_TIMER_ERROR) > 0
            && (edge > 0.5 || !self.has_discrete_waits(policy, latency))
    }

    /// Whether the waits avoid the middle of the window, or a third of them are equal although the
    /// window is wide. Both happen when a sender polls.
    fn has_discrete_waits(&self, policy: &Policy, latency: f64) -> bool {
        let get_delay = |draw| policy.compute_delay(self.failed_attempt, None, draw).as_secs_f64();
        let min_spread = ((get_delay(0.35) - get_delay(0.0)) / 20.0).min(0.01);
        self.get_quantile(0.35) - self.get_quantile(0.0) < min_spread
            || self.count_above(policy, 0.25, -MAX_TIMER_ERROR)
                == self.count_above(policy, 0.75, latency)
    }
}

impl WaitSample {
    /// Each of `runs` lists one event's waits. `baseline_count` of them had only failures. Returns
    /// `None` if there is no wait.
    pub fn new(
        runs: &[Vec<MeasuredWait>],
        baseline_count: usize,
        late: f64,
        noise: f64,
    ) -> Option<Self> {
        let build_group = |index: usize| {
            let waits = runs.iter().filter_map(|run| {
                let MeasuredWait { seconds, resolution } = *run.get(index)?;
                Some(Wait {
                    seconds,
                    resolution,
                    previous: run[..index].last().map(|wait| to_duration(wait.seconds)),
                })
            });
            let mut waits: Vec<_> = waits.collect();
            waits.sort_by(|left, right| left.seconds.total_cmp(&right.seconds));
            let is_censored = waits.len() < baseline_count;
            let mut resolutions: Vec<_> = waits.iter().map(|wait| wait.resolution).collect();
            resolutions.sort_by(f64::total_cmp);
            let resolution =
                resolutions.get(resolutions.len() * 9 / 10).copied().unwrap_or_default();
            WaitGroup { failed_attempt: index as u32 + 1, waits, is_censored, resolution }
        };
        let groups: Vec<_> =
            (0..).map(build_group).take_while(|group| !group.waits.is_empty()).collect();
        (!groups.is_empty()).then_some(Self { groups, late, noise })
    }

    /// Returns how badly `policy` fits if requests take up to `latency` to arrive, on the scale of
    /// `RoundNumber::cost`. Returns `None` if the sample contradicts it, and can
    /// do so if the result would exceed `max_misfit`.
    pub fn compute_misfit(&self, policy: &Policy, latency: f64, max_misfit: f64) -> Option<f64> {
        let latency_misfit =
            (policy.jitter == Jitter::None).then(|| self.measure_min_latency(policy) * 150.0);
        if latency_misfit.is_some_and(|misfit| misfit > max_misfit)
            || !self.groups.iter().all(|group| group.overlaps_window(policy, latency))
            || !self.groups.iter().all(|group| group.matches_window(policy, latency))
            || self.groups.iter().any(|group| group.has_unexplained_wait(policy, self.late))
        {
            return None;
        }
        let wait_count = self.groups.iter().map(WaitGroup::count_waits).sum::<usize>() as f64;
        let count_above = |margin| {
            let counts = self.groups.iter().map(|group| group.count_above(policy, 1.0, margin));
            counts.sum::<usize>() as f64
        };
        let delayed_count = count_above(latency);
        if delayed_count > max_misfit.min(wait_count * MAX_DELAYED_FRACTION)
            || count_above(self.late + self.noise) > (wait_count * MAX_OUTLIER_FRACTION).ceil()
        {
            return None;
        }
        let misfit = match latency_misfit {
            Some(misfit) => misfit,
            None => self.test_distribution(policy, latency)?,
        };
        Some(misfit + delayed_count)
    }

    /// Returns the amount by which a tenth of the waits exceed their window in `policy`.
    pub fn measure_usual_excess(&self, policy: &Policy) -> f64 {
        let list_excesses = |group: &WaitGroup| {
            let pairs = group.pair_with_delays(policy, 1.0);
            pairs.map(|(wait, delay)| wait - group.resolution - delay).collect::<Vec<_>>()
        };
        let mut excesses: Vec<_> = self.groups.iter().flat_map(list_excesses).collect();
        excesses.sort_by(f64::total_cmp);
        excesses[excesses.len() * 9 / 10]
    }

    /// Returns the mean amount by which the shortest waits differ from a policy without jitter.
    fn measure_min_latency(&self, policy: &Policy) -> f64 {
        let pairs =
            self.groups.iter().filter_map(|group| group.pair_with_delays(policy, 0.0).next());
        pairs.map(|(wait, delay)| (wait - delay).abs()).sum::<f64>() / self.groups.len() as f64
    }

    /// Returns how improbable the waits are if they are uniform over the policy's windows, as a
    /// negative logarithm, or `None` if that is refuted.
    fn test_distribution(&self, policy: &Policy, latency: f64) -> Option<f64> {
        let groups: Vec<_> = self.groups.iter().filter(|group| !group.is_censored).collect();
        let mut misfit = 0.0;
        for subset in groups.chunks(1).chain([&groups[..]]) {
            let statistic = compute_ks_statistic(subset, policy, latency);
            if statistic > -SIGNIFICANCE.ln() {
                return None;
            }
            misfit += statistic;
        }
        // Each step toward the middle of the window is expected to pass one more wait.
        let count = groups.iter().map(|group| group.count_waits()).sum::<usize>() as f64;
        let find_gap = |is_reached: &dyn Fn(f64) -> bool| {
            (0..MAX_EDGE_GAP)
                .find(|step| is_reached(f64::from(*step) / count))
                .unwrap_or(MAX_EDGE_GAP)
        };
        let get_fraction = |draw, margin| compute_fraction_above(&groups, policy, draw, margin);
        let min_latency = MAX_TIMER_ERROR + self.noise / 8.0;
        let low_gap = find_gap(&|draw| get_fraction(draw, min_latency) < 1.0);
        let outlier_fraction = get_fraction(1.0, latency);
        let high_gap = find_gap(&|draw| get_fraction(1.0 - draw, -0.001) > outlier_fraction);
        (low_gap + high_gap < MAX_EDGE_GAP).then_some(misfit + f64::from(low_gap + high_gap))
    }
}

fn compute_fraction_above(groups: &[&WaitGroup], policy: &Policy, draw: f64, margin: f64) -> f64 {
    let count: usize = groups.iter().map(|group| group.count_above(policy, draw, margin)).sum();
    count as f64 / groups.iter().map(|group| group.count_waits()).sum::<usize>() as f64
}

/// Returns the negative logarithm of the p-value of a Kolmogorov-Smirnov test of the draws that
/// the waits of `groups` imply.
fn compute_ks_statistic(groups: &[&WaitGroup], policy: &Policy, latency: f64) -> f64 {
    let count: usize = groups.iter().map(|group| group.count_waits()).sum();
    let distances = [0.05, 0.25, 0.5, 0.75, 0.9].map(|draw| {
        let deficit = 1.0 - draw - compute_fraction_above(groups, policy, draw, -MAX_TIMER_ERROR);
        deficit.max(compute_fraction_above(groups, policy, draw, latency) - (1.0 - draw))
    });
    2.0 * count as f64 * distances.into_iter().fold(0.0, f64::max).powi(2)
}
