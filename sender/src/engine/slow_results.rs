//! Spreads the results of slow attempts over many transactions. Attempts that started together
//! time out together, and one commit for thousands of them would delay every healthy delivery.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// 4,000 results a second.
const BATCH_SIZE: usize = 8;
const BATCH_INTERVAL: Duration = Duration::from_millis(2);
/// After a slow commit, one batch covers up to this many intervals.
const MAX_INTERVALS_PER_BATCH: usize = 32;

/// Each result keeps its slot while it waits here, so the attempts that follow are spread too.
pub(super) struct SlowResults<T> {
    results: VecDeque<T>,
    next_batch_at: Instant,
}

impl<T> SlowResults<T> {
    pub fn new(now: Instant) -> Self {
        Self { results: VecDeque::new(), next_batch_at: now }
    }

    pub fn push_result(&mut self, result: T, now: Instant) {
        if self.results.is_empty() {
            self.next_batch_at = self.next_batch_at.max(now);
        }
        self.results.push_back(result);
    }

    pub fn get_next_batch_time(&self) -> Option<Instant> {
        (!self.results.is_empty()).then_some(self.next_batch_at)
    }

    /// Returns the results to commit at `now`, which are all of them unless `is_paced`.
    pub fn take_batch(&mut self, now: Instant, is_paced: bool) -> Vec<T> {
        if self.results.is_empty() || is_paced && now < self.next_batch_at {
            return Vec::new();
        }
        let overdue = now.saturating_duration_since(self.next_batch_at);
        let interval_count =
            (1 + overdue.div_duration_f64(BATCH_INTERVAL) as usize).min(MAX_INTERVALS_PER_BATCH);
        self.next_batch_at = now + BATCH_INTERVAL;
        let count = if is_paced { BATCH_SIZE * interval_count } else { usize::MAX };
        self.results.drain(..count.min(self.results.len())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_leave_in_order_in_spaced_batches_or_all_at_once() {
        let start = Instant::now();
        let mut results = SlowResults::new(start);
        for result in 0..50 {
            results.push_result(result, start);
        }
        assert_eq!(results.take_batch(start, true), Vec::from_iter(0..8));
        assert!(results.take_batch(start + BATCH_INTERVAL / 2, true).is_empty());
        let next_time = results.get_next_batch_time().unwrap();
        assert_eq!(results.take_batch(next_time, true), Vec::from_iter(8..16));
        assert_eq!(
            results.take_batch(next_time + 3 * BATCH_INTERVAL, true),
            Vec::from_iter(16..40)
        );
        assert_eq!(results.take_batch(next_time, false), Vec::from_iter(40..50));
        assert_eq!(results.get_next_batch_time(), None);
    }
}
