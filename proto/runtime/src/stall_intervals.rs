//! Time intervals that must not count as a sender's lateness: stalls of the measuring thread,
//! and outages of the followed sender. Their lengths are real, so a step of the virtual clock is
//! never taken for one. Their positions are virtual.

use std::{
    collections::VecDeque,
    convert::Infallible,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::virtual_time::VirtualInstant;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(10);
/// A heartbeat that is late by less than this is within the timer's normal error.
const MIN_STALL: Duration = Duration::from_millis(5);
const MAX_RETAINED_INTERVALS: usize = 16_384;

#[derive(Debug, Clone, Default)]
pub struct StallIntervals {
    /// In chronological order. The `Arc` makes a snapshot for the evaluator cheap.
    completed: Arc<VecDeque<Range<VirtualInstant>>>,
    /// The start of the interval that the next call of `end` completes.
    ongoing_since: Option<Instant>,
}

impl StallIntervals {
    pub fn begin(&mut self, at: Instant) {
        self.ongoing_since.get_or_insert(at);
    }

    pub fn end(&mut self, now: Instant) {
        if let Some(ongoing_since) =
            self.ongoing_since.take().filter(|ongoing_since| now - *ongoing_since >= MIN_STALL)
        {
            let completed = Arc::make_mut(&mut self.completed);
            if completed.len() == MAX_RETAINED_INTERVALS {
                completed.pop_front();
            }
            completed.push_back(
                VirtualInstant::from_real(ongoing_since)..VirtualInstant::from_real(now),
            );
        }
    }

    pub fn is_ongoing(&self) -> bool {
        self.ongoing_since.is_some()
    }

    /// Returns the intervals that overlap `span`, clipped to it.
    pub fn list_overlapping(
        &self,
        span: Range<VirtualInstant>,
    ) -> impl Iterator<Item = Range<VirtualInstant>> {
        let Range { start, end } = span;
        let first = self.completed.partition_point(|interval| interval.end <= start);
        let current = self
            .ongoing_since
            .map(VirtualInstant::from_real)
            .filter(|ongoing_since| end - *ongoing_since >= MIN_STALL)
            .map(|ongoing_since| ongoing_since..end);
        (self.completed.range(first..).cloned().chain(current))
            .take_while(move |interval| interval.start < end)
            .map(move |interval| interval.start.max(start)..interval.end.min(end))
    }

    pub fn sum_duration(&self, span: Range<VirtualInstant>) -> Duration {
        self.list_overlapping(span).map(|interval| interval.end - interval.start).sum()
    }

    pub fn max_duration(&self, span: Range<VirtualInstant>) -> Duration {
        self.list_overlapping(span)
            .map(|interval| interval.end - interval.start)
            .max()
            .unwrap_or_default()
    }
}

/// Awaits `work`, and also returns the stalls of the thread that polled it.
pub async fn run_with_stall_detection<T>(work: impl Future<Output = T>) -> (T, StallIntervals) {
    let stalls = Mutex::default();
    let result = tokio::select! {
        result = work => result,
        never = measure_stalls(&stalls) => match never {},
    };
    let mut stalls = stalls.into_inner();
    stalls.end(Instant::now());
    (result, stalls)
}

/// Runs a heartbeat on the current runtime. Each interval begins when the next heartbeat is due,
/// so an evaluator sees an ongoing stall even if its task runs before this one.
pub async fn measure_stalls(stalls: &Mutex<StallIntervals>) -> Infallible {
    loop {
        let now = Instant::now();
        {
            let mut stalls = stalls.lock();
            stalls.end(now);
            stalls.begin(now + HEARTBEAT_INTERVAL);
        }
        tokio::time::sleep_until((now + HEARTBEAT_INTERVAL).into()).await;
    }
}
