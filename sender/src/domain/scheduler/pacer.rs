//! Spaces the starts of attempts, with the generic cell rate algorithm.

use std::time::Duration;

use crate::domain::time::MonotonicTime;

/// Time that was not used accumulates up to this, and permits a burst.
const MAX_CREDIT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy)]
pub struct Pacer {
    next_start_at: MonotonicTime,
}

impl Pacer {
    pub fn new() -> Self {
        Self { next_start_at: MonotonicTime::MIN }
    }

    /// Returns how many attempts that each cost `interval` may start at `now`, or when one may.
    pub fn count_starts(
        self,
        interval: Duration,
        now: MonotonicTime,
    ) -> Result<usize, MonotonicTime> {
        if interval.is_zero() {
            return Ok(usize::MAX);
        }
        if self.next_start_at > now {
            return Err(self.next_start_at);
        }
        let credit = now.saturating_duration_since(self.next_start_at).min(MAX_CREDIT);
        Ok(1 + credit.div_duration_f64(interval) as usize)
    }

    pub fn charge_time(&mut self, cost: Duration, now: MonotonicTime) {
        self.next_start_at = self.next_start_at.max(now - MAX_CREDIT) + cost;
    }

    pub fn refund_time(&mut self, cost: Duration) {
        self.next_start_at = self.next_start_at - cost;
    }
}
