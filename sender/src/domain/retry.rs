//! Decides whether a failed attempt is retried, and after what delay.

use std::time::Duration;

use hookproof_proto::{
    Policy,
    policy::{Jitter, MAX_UNCOUNTED_INTERRUPTIONS},
    retry_on::AttemptFailure,
    text::format_count,
    time,
    v1::{self, DeadLetterReason, Failure, MaxAgeMode},
};

use super::time::{MonotonicTime, to_duration, to_micros};

/// The result of one claimed attempt.
#[derive(Debug, Clone)]
pub struct AttemptResult {
    pub number: u32,
    pub started_at: MonotonicTime,
    pub ended_at: MonotonicTime,
    pub reply: v1::Reply,
    pub retry_after: Option<Duration>,
}

impl AttemptResult {
    /// Returns `retry_after` if `policy` applies it to the status of the reply.
    pub fn get_applicable_retry_after(&self, policy: &Policy) -> Option<Duration> {
        self.retry_after.filter(|_| policy.applies_retry_after(self.reply.status as u16))
    }
}

/// Why a run ends without being delivered.
#[derive(Debug, Clone, PartialEq)]
pub enum Termination {
    Cancelled { detail: &'static str },
    DeadLettered { reason: DeadLetterReason, detail: String },
}

impl Termination {
    pub const CANCEL_REQUESTED: Self = Self::Cancelled { detail: "cancelled on request" };
    pub const ENDPOINT_DELETED: Self = Self::Cancelled { detail: "its endpoint was deleted" };
    pub const TENANT_DELETED: Self = Self::Cancelled { detail: "its tenant was deleted" };

    pub fn from_lost_request() -> Self {
        Self::from_damage(
            "the store was damaged: its request is unreadable; send the event again".into(),
        )
    }

    pub fn from_damage(detail: String) -> Self {
        Self::DeadLettered { reason: DeadLetterReason::Damaged, detail }
    }
}

/// The counters of the current run. A replay starts a new run, and so resets them.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RunProgress {
    pub attempt_count: u32,
    /// The failures that count towards `max_attempts`.
    pub failure_count: u32,
    pub consecutive_interruptions: u32,
    /// The run's age when the next attempt is due, with each delay at its planned, unscaled length.
    pub age: Duration,
    pub last_status: u32,
    /// The attempts whose following delay RetryNow has skipped in advance.
    pub skip_delay_after: Vec<u32>,
    /// Whether the current attempt is the repeat that `instant_retry_on_reset` grants.
    pub is_instant_retry: bool,
    /// The latest unscaled delay, if the policy has decorrelated jitter. Otherwise zero.
    pub previous_delay: Duration,
}

impl RunProgress {
    /// Counts a failed attempt, and returns the unscaled delay before the next one.
    /// `draw_jitter` maps a failure count to a number from 0 to 1.
    pub(super) fn plan_retry(
        &mut self,
        failure: AttemptFailure,
        result: &AttemptResult,
        policy: &Policy,
        draw_jitter: impl FnOnce(u32) -> f64,
    ) -> Result<Duration, Termination> {
        if result.reply.failure() == Failure::Interrupted {
            self.consecutive_interruptions += 1;
            if self.consecutive_interruptions <= MAX_UNCOUNTED_INTERRUPTIONS {
                return Ok(Duration::ZERO);
            }
        } else {
            self.consecutive_interruptions = 0;
        }
        self.is_instant_retry = policy.instant_retry_on_reset
            && !self.is_instant_retry
            && failure == AttemptFailure::Connection
            && !matches!(result.reply.failure(), Failure::Blocked | Failure::Interrupted);
        if self.is_instant_retry {
            return Ok(Duration::ZERO);
        }
        self.failure_count += 1;

        if result.reply.failure() == Failure::Blocked {
            let reason = DeadLetterReason::DestinationBlocked;
            return Err(Termination::DeadLettered { reason, detail: result.reply.detail.clone() });
        }
        if !policy.retry_on.is_retryable(failure) {
            let cause = "which the policy does not retry";
            return Err(build_dead_letter(DeadLetterReason::NotRetryable, result, cause));
        }
        if self.failure_count >= policy.max_attempts {
            let allowed = format_count(policy.max_attempts, "attempt");
            let cause = format!("and the policy allows {allowed}");
            return Err(build_dead_letter(DeadLetterReason::Exhausted, result, &cause));
        }
        let jitter = draw_jitter(self.failure_count);
        let retry_after = result.get_applicable_retry_after(policy);
        let delay = policy.compute_next_delay(
            self.failure_count,
            Some(self.previous_delay),
            retry_after,
            jitter,
        );
        let Some(delay) = policy.apply_max_age(self.age, delay) else {
            let max_age = time::format(policy.max_age.unwrap_or_default());
            let cause = if policy.max_age_mode == MaxAgeMode::Planned {
                format!(
                    "and a retry in {} would pass the max_age of {max_age}",
                    time::format(delay)
                )
            } else {
                format!("and the run has reached the max_age of {max_age}")
            };
            return Err(build_dead_letter(DeadLetterReason::Expired, result, &cause));
        };
        // Durations are stored in whole microseconds.
        let stored_delay = to_duration(to_micros(delay));
        self.age += stored_delay;
        if policy.jitter == Jitter::Decorrelated {
            self.previous_delay = stored_delay;
        }
        Ok(delay)
    }
}

fn build_dead_letter(reason: DeadLetterReason, result: &AttemptResult, cause: &str) -> Termination {
    let response = match result.reply.status {
        0 => format!("failed ({})", result.reply.detail),
        status => format!("got {status}"),
    };
    let detail = format!("attempt {} {response}, {cause}", result.number);
    Termination::DeadLettered { reason, detail }
}
