//! What a policy allows a sender to do after one attempt, given that attempt's result.

use std::time::Duration;

use hookproof_proto::{
    Policy,
    policy::Window,
    retry_on::AttemptFailure,
    time,
    v1::{MaxAgeMode, RetryAfter},
};

use super::{attempt_result::AttemptResult, run_age::RunAge};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopReason {
    Delivered,
    NotRetryable,
    Exhausted,
    Expired,
}

/// The state of a run after an attempt.
pub struct RunProgress<'a> {
    /// The number of attempts so far that count toward `max_attempts`.
    pub attempt_count: u32,
    pub age: &'a RunAge,
    pub max_previous_delay: Option<Duration>,
}

/// The sender may retry within `retry_window` or stop for one of `stop_reasons`, and nothing else.
#[derive(Debug, Clone)]
pub struct AllowedTransitions {
    /// Before `time_scale`.
    pub retry_window: Option<Window>,
    /// The part of `retry_window` between an immediate retry and the backoff, if both are allowed.
    pub excluded_delays: Option<Window>,
    pub stop_reasons: Vec<StopReason>,
    /// The longest delay before a retry, even one that the policy forbids. Before `time_scale`.
    pub max_retry_delay: Duration,
}

impl AllowedTransitions {
    pub fn new(result: &AttemptResult, progress: &RunProgress, policy: &Policy) -> Self {
        let attempt_count = progress.attempt_count;
        let mut allowed = Self {
            retry_window: None,
            excluded_delays: None,
            stop_reasons: Vec::new(),
            max_retry_delay: policy.compute_window(attempt_count, result.retry_after).max,
        };
        let is_exhausted = attempt_count >= policy.max_attempts;
        for interpretation in &result.interpretations {
            let Some(failure) = *interpretation else {
                allowed.stop_reasons.push(StopReason::Delivered);
                continue;
            };
            let is_retryable = policy.retry_on.is_retryable(failure);
            if !is_retryable {
                allowed.stop_reasons.push(StopReason::NotRetryable);
            }
            if is_exhausted {
                allowed.stop_reasons.push(StopReason::Exhausted);
            }
            if !is_retryable || is_exhausted {
                continue;
            }
            for window in list_retry_windows(result, failure, progress, policy) {
                if policy.apply_max_age(progress.age.bounds.max, window.max).is_none() {
                    allowed.stop_reasons.push(StopReason::Expired);
                }
                if let Some(window) = progress.age.limit_window(window, policy) {
                    allowed.add_retry_window(window);
                }
            }
        }
        // Another interpretation of the result can allow the delays in between.
        if result.get_unambiguous_failure().is_none() {
            allowed.excluded_delays = None;
        }
        allowed
    }

    /// Allows nothing but an immediate request.
    pub fn require_continuation(&mut self) {
        self.retry_window = Some(Window { min: Duration::ZERO, max: Duration::ZERO });
        self.excluded_delays = None;
        self.stop_reasons.clear();
    }

    pub fn is_stop_allowed(&self, reason: StopReason) -> bool {
        self.stop_reasons.contains(&reason)
    }

    /// Whether `Delivered` is the only reason for which the run may stop.
    pub fn is_only_stop_delivered(&self) -> bool {
        self.stop_reasons == [StopReason::Delivered]
    }

    fn add_retry_window(&mut self, window: Window) {
        let merged = self.retry_window.get_or_insert(window);
        if merged.max < window.min {
            self.excluded_delays = Some(Window { min: merged.max, max: window.min });
        }
        merged.min = merged.min.min(window.min);
        merged.max = merged.max.max(window.max);
        self.max_retry_delay = self.max_retry_delay.max(window.max);
    }
}

/// Returns the windows in which a retry after `failure` may arrive, the earliest first.
fn list_retry_windows(
    result: &AttemptResult,
    failure: AttemptFailure,
    progress: &RunProgress,
    policy: &Policy,
) -> impl Iterator<Item = Window> {
    let RunProgress { attempt_count, max_previous_delay, .. } = *progress;
    let compute_window = |min_retry_after, max_retry_after| Window {
        min: policy.compute_next_delay(attempt_count, max_previous_delay, min_retry_after, 0.0),
        max: policy.compute_next_delay(attempt_count, max_previous_delay, max_retry_after, 1.0),
    };
    let has_status = matches!(failure, AttemptFailure::Status(_));
    let requested = (has_status && result.retry_after.is_some())
        .then(|| compute_window(result.retry_after, result.max_retry_after));
    // curl, undici and urllib3 treat a Retry-After that asks for no wait as absent.
    let can_be_absent =
        policy.retry_after == RetryAfter::Replace && result.retry_after == Some(Duration::ZERO);
    let backoff = (requested.is_none() || can_be_absent).then(|| compute_window(None, None));
    requested.into_iter().chain(backoff)
}

impl StopReason {
    /// Explains why `policy` stops the run after an attempt with this `result`.
    pub fn format_explanation(self, result: &AttemptResult, policy: &Policy) -> String {
        match self {
            Self::Delivered => "a success must end the run".into(),
            Self::NotRetryable => {
                let failure = match result.get_unambiguous_failure() {
                    Some(AttemptFailure::Status(status)) => status.to_string(),
                    Some(AttemptFailure::Timeout) => "a timeout".into(),
                    Some(AttemptFailure::Connection) => "a lost connection".into(),
                    None => "that".into(),
                };
                let retry_on = policy.retry_on.to_strings().join(" ");
                format!("the policy does not retry {failure}, only {retry_on}")
            }
            Self::Exhausted => format!("the policy's max_attempts is {}", policy.max_attempts),
            Self::Expired => {
                let max_age = time::format(policy.max_age.unwrap_or_default());
                if policy.max_age_mode == MaxAgeMode::Planned {
                    format!("a retry would pass the policy's max_age of {max_age}")
                } else {
                    format!("the run had reached the policy's max_age of {max_age}")
                }
            }
        }
    }
}
