//! Classifies a destination by the duration and the result of its recent attempts.

use std::time::Duration;

use hookproof_proto::limits::MIB;

/// An attempt is fast if it ends within this time, plus the upload time of its bytes.
const FAST_ATTEMPT_LIMIT: Duration = Duration::from_millis(500);
const UPLOAD_BYTES_PER_SECOND: usize = 10 * MIB;
/// The weight of the latest attempt in the moving averages.
const SAMPLE_WEIGHT: f32 = 0.125;
const MIN_SUCCESS_RATE: f32 = 0.25;
/// Bounds the effect of one long timeout, so that about ten fast attempts outweigh it.
const MAX_SLOWNESS_SAMPLE: f32 = 32.0;

/// Each class has its own pools. They are served in this order: a class that holds slots for long
/// is limited by its capacity, and `Responsive` takes whatever is left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HealthClass {
    /// It, or its host, was responsive when it was last used, and may no longer be.
    Idle,
    /// No attempt has ended yet.
    New,
    /// Attempts succeed slowly.
    Slow,
    /// Attempts fail fast.
    Failing,
    /// Attempts fail slowly, or have stopped ending.
    Hanging,
    /// Attempts succeed fast, and one ended within the last second.
    Responsive,
}

impl HealthClass {
    pub const ALL: [Self; 6] =
        [Self::Idle, Self::New, Self::Slow, Self::Failing, Self::Hanging, Self::Responsive];

    /// Whether the class has destinations that may be healthy or may hang.
    pub fn is_unverified(self) -> bool {
        matches!(self, Self::Idle | Self::New)
    }
}

/// Returns how long an attempt that holds `bytes` may take and still be fast.
pub fn compute_fast_limit(bytes: usize) -> Duration {
    FAST_ATTEMPT_LIMIT + Duration::from_secs_f64(bytes as f64 / UPLOAD_BYTES_PER_SECOND as f64)
}

/// Moving averages over the attempts to one destination or host.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AttemptStats {
    success_rate: f32,
    /// The duration of an attempt, as a multiple of its `compute_fast_limit`.
    slowness: f32,
}

impl AttemptStats {
    pub fn from_attempt(is_success: bool, duration: Duration, bytes: usize) -> Self {
        let slowness = duration.div_duration_f32(compute_fast_limit(bytes));
        Self {
            success_rate: u8::from(is_success).into(),
            slowness: slowness.min(MAX_SLOWNESS_SAMPLE),
        }
    }

    /// Adds this sample to `averages`, which is `None` before the first attempt.
    pub fn merge_into(self, averages: Option<Self>) -> Self {
        let averages = averages.unwrap_or(self);
        let merge = |average: f32, sample: f32| average + (sample - average) * SAMPLE_WEIGHT;
        Self {
            success_rate: merge(averages.success_rate, self.success_rate),
            slowness: merge(averages.slowness, self.slowness),
        }
    }

    pub fn classify_health(self) -> HealthClass {
        match (self.success_rate >= MIN_SUCCESS_RATE, self.slowness <= 1.0) {
            (true, true) => HealthClass::Responsive,
            (true, false) => HealthClass::Slow,
            (false, true) => HealthClass::Failing,
            (false, false) => HealthClass::Hanging,
        }
    }
}
