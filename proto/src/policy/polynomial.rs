//! Delays that grow as a power of the attempt number.

use std::{fmt, time::Duration};

use super::jitter::Jitter;
use crate::{error::ValidationError, time, v1};

/// The delay after failed attempt n is `min(base * n^exponent + offset, cap)`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Polynomial {
    pub base: Duration,
    pub exponent: f64,
    /// Whether n - 1 is raised to `exponent`, in place of n.
    pub count_from_zero: bool,
    pub offset: Duration,
    pub cap: Option<Duration>,
    pub cap_after_jitter: bool,
}

impl Polynomial {
    pub(super) fn from_proto(
        policy: &v1::RetryPolicy,
        exponent: f64,
        default_base: Duration,
    ) -> Result<Self, ValidationError> {
        if !(exponent.is_finite() && exponent > 0.0) {
            let problem = format!("{exponent} is not a number above 0; 1 is linear growth");
            return Err(ValidationError::new("exponent", problem));
        }
        if policy.multiplier.is_some() {
            return Err(ValidationError::conflict("exponent", "multiplier"));
        }
        Ok(Self {
            base: time::from_optional_proto("base_delay", policy.base_delay)?
                .unwrap_or(default_base),
            exponent,
            count_from_zero: policy.count_from_zero,
            offset: time::from_optional_proto("delay_offset", policy.delay_offset)?
                .unwrap_or_default(),
            cap: time::from_optional_proto("max_delay", policy.max_delay)?,
            cap_after_jitter: policy.cap_after_jitter,
        })
    }

    /// Rejects the fields that have no meaning in a `policy` without `exponent`.
    pub(super) fn reject_fields(policy: &v1::RetryPolicy) -> Result<(), ValidationError> {
        let field = match (policy.delay_offset, policy.count_from_zero) {
            (Some(_), _) => "delay_offset",
            (None, true) => "count_from_zero",
            (None, false) => return Ok(()),
        };
        Err(ValidationError::new(field, "has no meaning without exponent; set that too"))
    }

    pub(super) fn write_proto(&self, policy: &mut v1::RetryPolicy) {
        policy.base_delay = Some(time::to_proto(self.base));
        policy.exponent = Some(self.exponent);
        policy.count_from_zero = self.count_from_zero;
        policy.delay_offset = (!self.offset.is_zero()).then(|| time::to_proto(self.offset));
        policy.max_delay = self.cap.map(time::to_proto);
        policy.cap_after_jitter = self.cap_after_jitter;
    }

    pub(super) fn compute_delay(&self, failed_attempt: u32, jitter: Jitter, draw: f64) -> Duration {
        let cap = self.cap.unwrap_or(time::MAX_DURATION);
        let capped = self.compute_uncapped_delay(failed_attempt).min(cap);
        // Jitter does not scale the offset, as in Active Job's `polynomially_longer`.
        let offset = self.offset.min(capped);
        let delay = offset + jitter.randomize_delay(capped - offset, failed_attempt, draw);
        delay.min(if self.cap_after_jitter { cap } else { time::MAX_DURATION })
    }

    pub(super) fn compute_delay_above_cap(&self, failed_attempt: u32) -> Option<Duration> {
        let delay = self.compute_uncapped_delay(failed_attempt);
        (delay > self.cap?).then_some(delay)
    }

    fn compute_uncapped_delay(&self, failed_attempt: u32) -> Duration {
        let count = failed_attempt.saturating_sub(self.count_from_zero.into());
        time::multiply_saturating(self.base, f64::from(count).powf(self.exponent)) + self.offset
    }
}

impl fmt::Display for Polynomial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = if self.count_from_zero { "(n-1)" } else { "n" };
        write!(f, "{} x {count}^{}", time::format(self.base), self.exponent)?;
        if !self.offset.is_zero() {
            write!(f, " + {}", time::format(self.offset))?;
        }
        self.cap.map_or(Ok(()), |cap| write!(f, " up to {}", time::format(cap)))
    }
}
