//! Decides whether the store is stalled. It times single calls, so the length of the queue that
//! waits for the store has no effect.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallResult {
    /// The call showed that the store can commit.
    Wrote,
    /// The call proves nothing: a stalled disk can still serve reads from memory.
    Inconclusive,
    Unavailable,
}

#[derive(Default)]
pub struct StallDetector {
    /// The start and the timeout of the call in progress.
    current_call: Option<(Instant, Duration)>,
    /// The start of the first call that failed or timed out since the last timely write.
    stalled_since: Option<Instant>,
}

impl StallDetector {
    pub fn start_call(&mut self, now: Instant, timeout: Duration) {
        self.current_call = Some((now, timeout));
    }

    /// Only a write within its timeout ends a stall, so a disk that takes many seconds for each
    /// sync stays stalled between them.
    pub fn finish_call(&mut self, now: Instant, result: CallResult) {
        let overdue_since = self.get_overdue_call_start(now);
        let Some((started_at, _)) = self.current_call.take() else { return };
        if overdue_since.is_some() || result == CallResult::Unavailable {
            self.stalled_since.get_or_insert(started_at);
        } else if result == CallResult::Wrote {
            self.stalled_since = None;
        }
    }

    pub fn get_stall_duration(&self, now: Instant) -> Option<Duration> {
        let stalled_since = self.stalled_since.or(self.get_overdue_call_start(now))?;
        Some(now.saturating_duration_since(stalled_since))
    }

    fn get_overdue_call_start(&self, now: Instant) -> Option<Instant> {
        let (started_at, timeout) = self.current_call?;
        (now.saturating_duration_since(started_at) > timeout).then_some(started_at)
    }
}

#[cfg(test)]
mod tests {
    use super::{CallResult::*, *};

    #[test]
    fn stall_lasts_from_a_slow_or_failed_call_until_a_timely_write() {
        let origin = Instant::now();
        let to_instant = |seconds| origin + Duration::from_secs(seconds);
        let mut detector = StallDetector::default();
        // Each row is a call's start, end and result, and the stall just before and after its end.
        for (case, start, end, result, expected) in [
            ("a write at the timeout", 0, 2, Wrote, [None, None]),
            ("back-to-back writes", 2, 4, Wrote, [None, None]),
            ("a slow write", 10, 18, Wrote, [Some(8), Some(8)]),
            ("a read between slow writes", 18, 18, Inconclusive, [Some(8), Some(8)]),
            ("another slow write", 19, 27, Wrote, [Some(17), Some(17)]),
            ("a timely write", 27, 28, Wrote, [Some(18), None]),
            ("an immediate failure", 40, 40, Unavailable, [None, Some(0)]),
            ("another failure", 41, 41, Unavailable, [Some(1), Some(1)]),
            ("recovery", 42, 42, Wrote, [Some(2), None]),
            ("a slow read", 50, 53, Inconclusive, [Some(3), Some(3)]),
        ] {
            detector.start_call(to_instant(start), Duration::from_secs(2));
            let before = detector.get_stall_duration(to_instant(end));
            detector.finish_call(to_instant(end), result);
            let actual = [before, detector.get_stall_duration(to_instant(end))];
            assert_eq!(actual, expected.map(|stall| stall.map(Duration::from_secs)), "{case}");
        }
    }
}
