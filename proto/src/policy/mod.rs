//! A retry policy that is valid by construction. The sender draws its delays from
//! the policy's windows, and the verifier evaluates attempts against the same windows.

mod delay;
mod jitter;
mod polynomial;
mod window;

use std::{fmt, time::Duration};

use sha2::{Digest, Sha256};

pub use self::{delay::DelayStrategy, jitter::Jitter, polynomial::Polynomial, window::Window};
use crate::{
    error::{ValidationError, parse_enum},
    limits::MAX_POLICY_ATTEMPTS,
    retry_on::RetryOn,
    text::format_count,
    time, v1,
};

const DEFAULT_MAX_RETRY_AFTER: Duration = Duration::from_hours(24);
pub const DEFAULT_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long before its window a retry may arrive, unless a contract or request sets a tolerance.
pub const DEFAULT_EARLY_TOLERANCE: Duration = Duration::from_millis(15);
/// How long after its window a retry may arrive, unless a contract or request sets a tolerance.
pub const DEFAULT_LATE_TOLERANCE: Duration = Duration::from_millis(150);
/// Hookproof's sender repeats this many consecutive attempts that its own crash interrupted
/// without counting them toward `max_attempts`. The limit ends a delivery that causes the crash.
pub const MAX_UNCOUNTED_INTERRUPTIONS: u32 = 5;

/// Returns the shortest time for which a sender with this `attempt_timeout` keeps a request open.
/// Its timer also runs while it connects, which a receiver cannot observe.
pub fn compute_min_timeout(attempt_timeout: Duration) -> Duration {
    attempt_timeout - attempt_timeout / 5
}

#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Policy {
    /// `u32::MAX` if there is no limit. See [`Self::has_attempt_limit`].
    pub max_attempts: u32,
    pub delays: DelayStrategy,
    pub jitter: Jitter,
    pub retry_on: RetryOn,
    pub instant_retry_on_reset: bool,
    pub follow_redirects: bool,
    /// Never `Unspecified`.
    pub retry_after: v1::RetryAfter,
    pub max_retry_after: Duration,
    /// Empty for every status. See [`Self::applies_retry_after`].
    pub retry_after_on: Vec<u16>,
    pub retry_after_jitter: bool,
    pub attempt_timeout: Duration,
    pub max_age: Option<Duration>,
    /// Never `Unspecified`.
    pub max_age_mode: v1::MaxAgeMode,
    pub time_scale: f64,
    pub seed: Option<u64>,
}

/// One retry of a run whose attempts all fail and take no time, before `time_scale`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PlannedRetry {
    pub attempt: u32,
    pub wait: Window,
    pub since_first: Window,
    /// False if `max_age` can exclude this retry, depending on the jitter of earlier delays.
    pub certain: bool,
}

impl Policy {
    /// Validates `policy`, and fills its unset fields from its preset and then from the defaults.
    pub fn new(policy: &v1::RetryPolicy) -> Result<Self, ValidationError> {
        let policy = &*policy.expand_preset()?;
        let delays = DelayStrategy::from_proto(policy)?;
        let max_attempts = parse_max_attempts(policy, delays.get_default_max_attempts())?;
        let time_scale = policy.time_scale.unwrap_or(1.0);
        if !(time_scale.is_finite() && time_scale > 0.0) {
            let problem = format!("{time_scale} is not a number above 0");
            return Err(ValidationError::new("time_scale", problem));
        }
        let jitter = Jitter::from_proto(policy, DelayStrategy::is_unset(policy))?;
        validate_retry_after_fields(policy, jitter)?;
        Ok(Self {
            max_attempts,
            delays,
            jitter,
            retry_on: RetryOn::new(&policy.retry_on)?,
            instant_retry_on_reset: policy.instant_retry_on_reset,
            follow_redirects: policy.follow_redirects,
            retry_after_on: parse_retry_after_on(policy)?,
            retry_after_jitter: policy.retry_after_jitter,
            retry_after: match parse_enum("retry_after", policy.retry_after)? {
                v1::RetryAfter::Unspecified => v1::RetryAfter::AtLeast,
                mode => mode,
            },
            max_retry_after: time::from_optional_proto("max_retry_after", policy.max_retry_after)?
                .unwrap_or(DEFAULT_MAX_RETRY_AFTER),
            attempt_timeout: time::from_positive_proto_or(
                "attempt_timeout",
                policy.attempt_timeout,
                DEFAULT_ATTEMPT_TIMEOUT,
            )?,
            max_age: time::from_optional_proto("max_age", policy.max_age)?,
            max_age_mode: parse_max_age_mode(policy)?,
            time_scale,
            seed: policy.seed,
        })
    }

    /// Sets every default explicitly. [`Self::new`] converts the result back to an equal policy.
    pub fn to_proto(&self) -> v1::RetryPolicy {
        let mut policy = v1::RetryPolicy {
            max_attempts: self.has_attempt_limit().then_some(self.max_attempts),
            unlimited_attempts: !self.has_attempt_limit(),
            instant_retry_on_reset: self.instant_retry_on_reset,
            follow_redirects: self.follow_redirects,
            retry_after_on: self.retry_after_on.iter().copied().map(u32::from).collect(),
            retry_after_jitter: self.retry_after_jitter,
            retry_on: self.retry_on.to_strings(),
            retry_after: self.retry_after.into(),
            max_retry_after: Some(time::to_proto(self.max_retry_after)),
            attempt_timeout: Some(time::to_proto(self.attempt_timeout)),
            max_age: self.max_age.map(time::to_proto),
            time_scale: Some(self.time_scale),
            seed: self.seed,
            ..Default::default()
        };
        // Stored policies are compared as bytes, and those of format 1 have no `max_age_mode`.
        if self.max_age_mode != v1::MaxAgeMode::Planned {
            policy.set_max_age_mode(self.max_age_mode);
        }
        self.jitter.write_proto(&mut policy);
        self.delays.write_proto(&mut policy);
        policy
    }

    /// Returns the range of the delay after `failed_attempt` (from 1), before `time_scale`.
    /// `retry_after` is the value of that attempt's Retry-After header.
    pub fn compute_window(&self, failed_attempt: u32, retry_after: Option<Duration>) -> Window {
        Window {
            min: self.compute_delay(failed_attempt, retry_after, 0.0),
            max: self.compute_delay(failed_attempt, retry_after, 1.0),
        }
    }

    /// Returns [`Self::compute_window`] after `time_scale`.
    pub fn compute_scaled_window(
        &self,
        failed_attempt: u32,
        retry_after: Option<Duration>,
    ) -> Window {
        let window = self.compute_window(failed_attempt, retry_after);
        Window { min: self.scale_delay(window.min), max: self.scale_delay(window.max) }
    }

    /// Returns how long the connection of a timed-out attempt may stay open, if the retry came
    /// `retry_gap` after it closed. Some clients, such as urllib3, close it only after the wait.
    pub fn compute_max_open_duration(&self, attempt: u32, retry_gap: Option<Duration>) -> Duration {
        const MAX_RECONNECT_DURATION: Duration = Duration::from_millis(50);
        let window = self.compute_scaled_window(attempt, None);
        match retry_gap {
            Some(gap) if gap < MAX_RECONNECT_DURATION.max(window.min / 2) => {
                self.attempt_timeout.saturating_add(window.max)
            }
            _ => self.attempt_timeout,
        }
    }

    /// Returns the delay that `draw`, from 0 to 1, selects within [`Self::compute_window`].
    pub fn compute_delay(
        &self,
        failed_attempt: u32,
        retry_after: Option<Duration>,
        draw: f64,
    ) -> Duration {
        self.compute_next_delay(failed_attempt, None, retry_after, draw)
    }

    /// Returns [`Self::compute_delay`] in a run whose `previous_delay` is known. Only decorrelated
    /// jitter depends on it.
    pub fn compute_next_delay(
        &self,
        failed_attempt: u32,
        previous_delay: Option<Duration>,
        retry_after: Option<Duration>,
        draw: f64,
    ) -> Duration {
        let jitter = if self.retry_after_jitter { self.jitter } else { Jitter::None };
        let retry_after = (self.clamp_retry_after(retry_after))
            .map(|delay| jitter.randomize_delay(delay, failed_attempt, draw));
        if let Some(retry_after) = retry_after
            && self.retry_after == v1::RetryAfter::Replace
        {
            return retry_after;
        }
        let backoff = self.delays.compute_delay(failed_attempt, previous_delay, self.jitter, draw);
        backoff.max(retry_after.unwrap_or_default())
    }

    /// Applies `max_age` to a `delay` that starts when the run is `age` old. Returns the delay to
    /// wait, or `None` if the run has expired.
    pub fn apply_max_age(&self, age: Duration, delay: Duration) -> Option<Duration> {
        let Some(max_age) = self.max_age else { return Some(delay) };
        match self.max_age_mode {
            v1::MaxAgeMode::Elapsed => (age < max_age).then_some(delay),
            v1::MaxAgeMode::Truncate => (age < max_age).then(|| delay.min(max_age - age)),
            _ => (age + delay <= max_age).then_some(delay),
        }
    }

    /// Lists every retry that can occur when all attempts fail. Without an attempt limit, the list
    /// is cut off after [`MAX_POLICY_ATTEMPTS`] retries.
    pub fn plan_retries(&self) -> Vec<PlannedRetry> {
        let max_count = if self.has_attempt_limit() { usize::MAX } else { MAX_POLICY_ATTEMPTS };
        let mut since_first = Window { min: Duration::ZERO, max: Duration::ZERO };
        let mut retries = Vec::new();
        for failed_attempt in (1..self.max_attempts).take(max_count) {
            let mut wait = self.compute_window(failed_attempt, None);
            if self.apply_max_age(since_first.min, wait.min).is_none() {
                break;
            }
            let certain = self.apply_max_age(since_first.max, wait.max).is_some();
            let age = since_first;
            since_first = Window { min: age.min + wait.min, max: age.max + wait.max };
            match (self.max_age, self.max_age_mode) {
                (Some(max_age), v1::MaxAgeMode::Truncate) => {
                    wait = wait.truncate(age, max_age);
                    since_first.min = since_first.min.min(max_age);
                    since_first.max = since_first.max.min(max_age);
                }
                (Some(max_age), v1::MaxAgeMode::Elapsed) => {
                    since_first.max = since_first.max.min(max_age + wait.max);
                }
                _ => {}
            }
            retries.push(PlannedRetry { attempt: failed_attempt + 1, wait, since_first, certain });
        }
        retries
    }

    pub fn has_attempt_limit(&self) -> bool {
        self.max_attempts != u32::MAX
    }

    /// Whether the Retry-After header of a response with `status` affects the next delay.
    pub fn applies_retry_after(&self, status: u16) -> bool {
        self.retry_after != v1::RetryAfter::Ignore
            && (self.retry_after_on.is_empty() || self.retry_after_on.contains(&status))
    }

    /// Limits `retry_after` to `max_retry_after`. Returns `None` if the policy ignores the header.
    pub fn clamp_retry_after(&self, retry_after: Option<Duration>) -> Option<Duration> {
        if self.retry_after == v1::RetryAfter::Ignore {
            return None;
        }
        Some(retry_after?.min(self.max_retry_after))
    }

    /// Converts a planned delay to real time, by dividing it by `time_scale`.
    pub fn scale_delay(&self, delay: Duration) -> Duration {
        time::multiply_saturating(delay, 1.0 / self.time_scale)
    }

    /// Returns the draw that `seed` determines for this event and attempt, or `None` with no seed.
    pub fn derive_seeded_draw(&self, event_id: &str, failed_attempt: u32) -> Option<f64> {
        let digest = Sha256::new()
            .chain_update(self.seed?.to_be_bytes())
            .chain_update(failed_attempt.to_be_bytes())
            .chain_update(event_id)
            .finalize();
        let bits = u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]]);
        Some(f64::from(bits) / f64::from(u32::MAX))
    }
}

/// A one-line summary, such as "4 attempts; waits 100ms x2 up to 400ms; retries 5xx".
impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_attempt_limit() {
            f.write_str(&format_count(self.max_attempts, "attempt"))?;
        } else {
            f.write_str("unlimited attempts")?;
        }
        if self.max_attempts == 1 {
            return Ok(());
        }
        write!(f, "; waits {}", self.delays)?;
        if self.jitter != Jitter::None {
            write!(f, ", {}", self.jitter)?;
        }
        write!(f, "; retries {}", self.retry_on.to_strings().join(" "))?;
        if self.instant_retry_on_reset {
            f.write_str("; one instant retry after a lost connection")?;
        }
        if self.follow_redirects {
            f.write_str("; follows redirects")?;
        }
        if !self.retry_after_on.is_empty() {
            let statuses: Vec<_> = self.retry_after_on.iter().map(u16::to_string).collect();
            write!(f, "; Retry-After on {}", statuses.join(" "))?;
        }
        if self.retry_after_jitter {
            f.write_str("; jitter on Retry-After")?;
        }
        if let Some(max_age) = self.max_age.map(time::format) {
            match self.max_age_mode {
                v1::MaxAgeMode::Elapsed => write!(f, "; until the first failure after {max_age}")?,
                v1::MaxAgeMode::Truncate => write!(f, "; until a last attempt at {max_age}")?,
                _ => write!(f, "; for at most {max_age}")?,
            }
        }
        if self.time_scale != 1.0 {
            write!(f, "; time runs {} times as fast", self.time_scale)?;
        }
        Ok(())
    }
}

fn parse_max_attempts(policy: &v1::RetryPolicy, default: u32) -> Result<u32, ValidationError> {
    match (policy.max_attempts, policy.unlimited_attempts) {
        (Some(_), true) => Err(ValidationError::conflict("unlimited_attempts", "max_attempts")),
        (None, true) => Ok(u32::MAX),
        (Some(0), false) => {
            Err(ValidationError::new("max_attempts", "0 is below 1; the first attempt counts"))
        }
        (max_attempts, false) => Ok(max_attempts.unwrap_or(default)),
    }
}

fn parse_max_age_mode(policy: &v1::RetryPolicy) -> Result<v1::MaxAgeMode, ValidationError> {
    match parse_enum("max_age_mode", policy.max_age_mode)? {
        v1::MaxAgeMode::Unspecified | v1::MaxAgeMode::Planned => Ok(v1::MaxAgeMode::Planned),
        mode if policy.max_age.is_some() => Ok(mode),
        _ => Err(ValidationError::new(
            "max_age_mode",
            "has no meaning without max_age; set that too",
        )),
    }
}

/// Returns the statuses sorted and without repeats, so that equal policies are stored alike.
fn parse_retry_after_on(policy: &v1::RetryPolicy) -> Result<Vec<u16>, ValidationError> {
    let mut statuses = Vec::new();
    for (index, &status) in policy.retry_after_on.iter().enumerate() {
        if !(300..600).contains(&status) {
            let problem = format!("{status} is not a status from 300 to 599");
            return Err(ValidationError::new(format!("retry_after_on[{index}]"), problem));
        }
        statuses.push(status as u16);
    }
    statuses.sort_unstable();
    statuses.dedup();
    Ok(statuses)
}

fn validate_retry_after_fields(
    policy: &v1::RetryPolicy,
    jitter: Jitter,
) -> Result<(), ValidationError> {
    let has_statuses = !policy.retry_after_on.is_empty();
    if policy.retry_after() == v1::RetryAfter::Ignore && (has_statuses || policy.retry_after_jitter)
    {
        let field = if has_statuses { "retry_after_on" } else { "retry_after_jitter" };
        return Err(ValidationError::conflict(field, r#"retry_after "ignore""#));
    }
    if policy.retry_after_jitter && matches!(jitter, Jitter::None | Jitter::Decorrelated) {
        let problem = "needs a jitter of ratio, full, equal, up or added";
        return Err(ValidationError::new("retry_after_jitter", problem));
    }
    Ok(())
}
