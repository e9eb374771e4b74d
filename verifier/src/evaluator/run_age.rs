//! Bounds the age of a run as the sender computes it, for `max_age`.

use std::time::Duration;

use hookproof_proto::{Policy, policy::Window, time, v1::MaxAgeMode};
use hookproof_runtime::virtual_time::VirtualInstant;

use super::{attempt_result::AttemptResult, options::VerifyOptions, run::CorrelatedAttempt};

/// The sender counts each delay at its planned length, before `time_scale`. The verifier observes
/// only real time, so it knows a range.
pub struct RunAge {
    pub bounds: Window,
    /// The lower bound when the latest attempt started.
    min_at_attempt_start: Duration,
    first_arrival: Option<VirtualInstant>,
}

impl RunAge {
    pub fn new(options: &VerifyOptions) -> Self {
        Self {
            bounds: Window { min: Duration::ZERO, max: options.late_tolerance },
            min_at_attempt_start: Duration::ZERO,
            first_arrival: None,
        }
    }

    pub fn add_attempt(
        &mut self,
        attempt: &CorrelatedAttempt,
        result: &AttemptResult,
        options: &VerifyOptions,
    ) {
        self.min_at_attempt_start = self.bounds.min;
        match (attempt.get_arrival_time(), &result.end_interval) {
            (Some(arrived_at), Some(end_interval)) => {
                self.bounds.min += end_interval.start - arrived_at;
                // In the other modes the sender reads its clock, so its lateness counts as age too.
                let policy = &options.policy;
                if policy.max_age_mode != MaxAgeMode::Planned && policy.time_scale >= 1.0 {
                    let origin = *self.first_arrival.get_or_insert(arrived_at);
                    let min_at_start = (arrived_at - origin).saturating_sub(options.late_tolerance);
                    self.min_at_attempt_start = self.min_at_attempt_start.max(min_at_start);
                    let min = (end_interval.start - origin).saturating_sub(options.early_tolerance);
                    self.bounds.min = self.bounds.min.max(min);
                }
                self.bounds.max += end_interval.end - arrived_at;
            }
            _ => self.bounds.max += options.policy.attempt_timeout,
        }
    }

    /// Adds a delay that the sender drew from `window`, and that lasted `observed` in real time.
    pub fn add_planned_delay(
        &mut self,
        window: Window,
        observed: Duration,
        options: &VerifyOptions,
    ) {
        let late_tolerance = options.late_tolerance;
        let to_planned = |delay| {
            time::multiply_saturating(delay, options.policy.time_scale)
                .clamp(window.min, window.max)
        };
        let scaled = options.scale_window(window);
        let tolerated_lateness = observed.saturating_sub(scaled.min).min(late_tolerance);
        let excess_lateness = observed.saturating_sub(scaled.max + late_tolerance);
        self.bounds.min += to_planned(observed.saturating_sub(late_tolerance));
        self.bounds.max +=
            to_planned(observed + options.early_tolerance) + tolerated_lateness + excess_lateness;
    }

    /// Adds a delay whose planned length cannot be derived, which raises only the upper bound.
    pub fn add_unknown_delay(&mut self, window: Option<Window>, observed: Option<Duration>) {
        self.bounds.max += window.map_or(Duration::ZERO, |window| window.max);
        self.bounds.max += observed.unwrap_or_default();
    }

    /// Applies `max_age` to the `window` of the next retry. Returns `None` if the run must stop.
    pub fn limit_window(&self, window: Window, policy: &Policy) -> Option<Window> {
        match (policy.max_age, policy.max_age_mode) {
            // Python's backoff reads its clock before an attempt, and other senders after it.
            (Some(max_age), MaxAgeMode::Truncate) => {
                let age = Window { min: self.min_at_attempt_start, ..self.bounds };
                (age.min < max_age).then(|| window.truncate(age, max_age))
            }
            _ => policy.apply_max_age(self.bounds.min, window.min).map(|_| window),
        }
    }

    /// Whether even the lower bound exceeds a `max_age` after which no retry may arrive.
    pub fn is_expired(&self, options: &VerifyOptions) -> bool {
        let policy = &options.policy;
        let max_age = policy.max_age.filter(|_| policy.max_age_mode == MaxAgeMode::Planned);
        max_age.is_some_and(|max_age| self.bounds.min > max_age + options.early_tolerance)
    }
}
