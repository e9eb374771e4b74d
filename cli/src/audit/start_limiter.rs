//! Limits how many events start concurrently. Dozens of interpreters that load together would
//! starve the senders that already run, and a burst of first attempts would return as a burst of
//! retries. In both cases the audit would measure its own load.

use std::{
    cell::Cell,
    thread,
    time::{Duration, Instant},
};

use tokio::sync::{Semaphore, SemaphorePermit};

pub struct StartLimiter {
    permits: Semaphore,
    min_startup_duration: Cell<Option<Duration>>,
}

/// Dropping the permit releases it and leaves the limit unchanged.
pub struct StartPermit<'a> {
    limiter: &'a StartLimiter,
    acquired_at: Instant,
    _permit: SemaphorePermit<'a>,
}

impl StartLimiter {
    /// The limit starts at 1, so that a broken trigger runs only once.
    pub fn new() -> Self {
        Self { permits: Semaphore::new(1), min_startup_duration: Cell::new(None) }
    }

    pub async fn acquire_permit(&self) -> StartPermit<'_> {
        let permit = self.permits.acquire().await.expect("the semaphore is never closed");
        StartPermit { limiter: self, acquired_at: Instant::now(), _permit: permit }
    }

    /// The first startup raises the limit to the number of cores. Each later one raises it by 1
    /// if it took less than 1.25 times the fastest, as triggers that mostly sleep always do.
    fn record_startup(&self, duration: Duration) {
        match self.min_startup_duration.get() {
            None => {
                let core_count = thread::available_parallelism().map_or(1, usize::from);
                self.permits.add_permits(core_count - 1);
                self.min_startup_duration.set(Some(duration));
            }
            Some(min_duration) => {
                if duration < min_duration + min_duration / 4 {
                    self.permits.add_permits(1);
                }
                self.min_startup_duration.set(Some(min_duration.min(duration)));
            }
        }
    }
}

impl StartPermit<'_> {
    /// Releases the permit after a successful startup, whose duration adjusts the limit.
    pub fn complete_startup(self) {
        self.limiter.record_startup(self.acquired_at.elapsed());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limit_grows_only_while_startups_stay_fast() {
        let limiter = StartLimiter::new();
        assert_eq!(limiter.permits.available_permits(), 1);
        limiter.record_startup(Duration::from_millis(100));
        let initial_limit = limiter.permits.available_permits();

        limiter.record_startup(Duration::from_millis(125));
        assert_eq!(limiter.permits.available_permits(), initial_limit);
        limiter.record_startup(Duration::from_millis(124));
        assert_eq!(limiter.permits.available_permits(), initial_limit + 1);
    }
}
