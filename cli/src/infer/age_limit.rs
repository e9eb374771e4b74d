//! Infers `max_age` from runs that ended after different numbers of attempts, or at the same age.

use hookproof_proto::{Policy, v1::MaxAgeMode};

use super::{
    probe::{Failure, Probe, RetryAfterPurpose},
    recording::{EventRecord, Recording},
    round_number::{RoundNumber, choose_round_number},
};

/// The sender's measure of an event's age can differ from the verifier's by this many seconds.
const AGE_TOLERANCE: f64 = 0.08;

pub struct AgeLimit {
    pub max_age: RoundNumber,
    pub mode: MaxAgeMode,
    /// Whether it also explains the end of the runs with the most attempts.
    pub explains_every_run: bool,
}

/// The ages, in seconds, that bound `max_age`.
pub struct RunAges<'a> {
    /// The runs in which every attempt failed and the sender gave up.
    exhausted_runs: Vec<&'a EventRecord>,
    pub max_attempt_count: usize,
    max_retry_age: f64,
    max_retried_failure_age: f64,
    /// Whether a long Retry-After ended a run at once, as only `MaxAgeMode::Planned` does.
    has_refused_wait: bool,
    noise: f64,
}

fn compute_final_age(event: &EventRecord) -> f64 {
    event.get_end_time().unwrap_or_default() - event.attempts[0].arrived_at
}

impl<'a> RunAges<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let baseline_failure = recording.get_baseline_failure();
        let is_exhausted = |event: &&EventRecord| {
            let has_only_failures = match event.probe {
                Probe::Exhaustion(failure) => failure == baseline_failure,
                // A timeout that is not retried ends the run at any age.
                Probe::DelayedExhaustion(_) => {
                    baseline_failure == Failure::Status(503)
                        && !event.attempts.last().is_some_and(|attempt| attempt.is_abandoned)
                }
                _ => false,
            };
            has_only_failures && event.is_settled && !event.is_delivered()
        };
        let exhausted_runs: Vec<_> = recording.events.iter().filter(is_exhausted).collect();
        let (mut max_retry_age, mut max_retried_failure_age) = (0.0_f64, 0.0_f64);
        for event in &recording.events {
            if let [first, .., last] = &event.attempts[..] {
                let age = last.arrived_at - first.arrived_at;
                max_retry_age = max_retry_age.max(age);
                max_retried_failure_age = max_retried_failure_age.max(age - last.wait);
            }
        }
        let max_attempt_count =
            exhausted_runs.iter().map(|event| event.attempts.len()).max().unwrap_or_default();
        let limit_events = recording.list_retry_after_events(RetryAfterPurpose::Limit);
        let has_refused_wait =
            limit_events.iter().any(|(_, event)| event.is_retried() == Some(false));
        // A poll delays an attempt as load does, and can make different runs end at the same age.
        let noise = recording.estimate_noise() + recording.expected_waits.poll_bound;
        Self {
            exhausted_runs,
            max_attempt_count,
            max_retry_age,
            max_retried_failure_age,
            has_refused_wait,
            noise,
        }
    }

    pub fn has_unequal_counts(&self) -> bool {
        self.exhausted_runs.iter().any(|event| event.attempts.len() < self.max_attempt_count)
    }

    /// Whether the sender shortened the last wait of `event` to end at `max_age`.
    pub fn is_truncated(&self, event: &EventRecord) -> bool {
        // Load at the start of a run can shorten the age that is seen here by more than the tolerance.
        self.has_truncated_waits() && event.is_settled && !event.is_delivered()
    }

    fn ends_at_max_age(&self, event: &EventRecord) -> bool {
        event.attempts.len() > 1
            && (compute_final_age(event) - self.max_retry_age).abs() < AGE_TOLERANCE + self.noise
    }

    /// Only truncation makes runs that started with different delays end at the same age.
    fn has_truncated_waits(&self) -> bool {
        let (baseline_runs, delayed_runs): (Vec<&EventRecord>, Vec<_>) = self
            .exhausted_runs
            .iter()
            .partition(|event| matches!(event.probe, Probe::Exhaustion(_)));
        let aligned_count =
            baseline_runs.iter().filter(|event| self.ends_at_max_age(event)).count();
        let tolerance = AGE_TOLERANCE + self.noise;
        let is_delayed = |event: &EventRecord| {
            let first = &event.attempts[0];
            first.ended_at.is_some_and(|ended_at| ended_at - first.arrived_at > tolerance * 2.0)
        };
        let mut short_runs = self
            .exhausted_runs
            .iter()
            .filter(|event| event.attempts.len() < self.max_attempt_count);
        !self.has_refused_wait
            && aligned_count * 3 > baseline_runs.len()
            && delayed_runs.iter().any(|event| is_delayed(event) && self.ends_at_max_age(event))
            && short_runs.all(|event| compute_final_age(event) > self.max_retry_age - tolerance)
    }

    /// Returns the roundest limit that explains why some runs had fewer attempts, if one does.
    pub fn fit_age_limit(&self, waits: &Policy) -> Option<AgeLimit> {
        if !self.has_unequal_counts() && !self.has_truncated_waits() {
            return None;
        }
        let modes = match self.has_truncated_waits() {
            _ if self.has_refused_wait => &[MaxAgeMode::Planned][..],
            true => &[MaxAgeMode::Truncate],
            false => &[MaxAgeMode::Planned, MaxAgeMode::Elapsed],
        };
        [true, false].into_iter().find_map(|explains_every_run| {
            let limits =
                modes.iter().filter_map(|mode| self.fit_mode(waits, *mode, explains_every_run));
            limits.min_by(|left, right| left.max_age.cost.total_cmp(&right.max_age.cost))
        })
    }

    fn fit_mode(
        &self,
        waits: &Policy,
        mode: MaxAgeMode,
        explains_every_run: bool,
    ) -> Option<AgeLimit> {
        let min_age = match mode {
            MaxAgeMode::Elapsed => self.max_retried_failure_age,
            _ => self.max_retry_age,
        } - AGE_TOLERANCE
            - self.noise;
        let expired_runs = self
            .exhausted_runs
            .iter()
            .filter(|event| explains_every_run || event.attempts.len() < self.max_attempt_count);
        let expiry_ages = expired_runs.map(|event| match mode {
            MaxAgeMode::Planned => {
                let next_wait = waits.compute_window(event.attempts.len() as u32, None).max;
                compute_final_age(event) + next_wait.as_secs_f64()
            }
            _ => compute_final_age(event),
        });
        let max_age = expiry_ages.fold(f64::MAX, f64::min) + AGE_TOLERANCE + self.noise;
        (min_age < max_age).then(|| AgeLimit {
            max_age: choose_round_number((min_age + max_age) / 2.0, min_age, max_age),
            mode,
            explains_every_run,
        })
    }
}
