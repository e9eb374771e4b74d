//! What an endpoint's attempts have shown, and how the API reports it.

use hookproof_proto::v1::{self, endpoint_health::BreakerState};

use super::{
    circuit_breaker::CircuitBreaker,
    time::{ClockOffset, MonotonicTime},
};

/// `endpoint_limits` updates it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct EndpointHealth {
    /// The end of the pause that a Retry-After header requested.
    pub paused_until: Option<MonotonicTime>,
    /// When the rate limit permits the next attempt.
    pub next_permit_at: Option<MonotonicTime>,
    pub breaker: CircuitBreaker,
    pub failing_since: Option<MonotonicTime>,
    pub last_failure_at: Option<MonotonicTime>,
    /// The reply at `last_failure_at`, without its headers and body.
    pub last_error: Option<v1::Reply>,
    /// When a limit last ended that the other fields no longer show, such as an open breaker.
    pub limit_lifted_at: Option<MonotonicTime>,
    pub recent_results: RecentResults,
}

/// The results of the last 64 attempts. It stops changing after 64 successes, so that a healthy
/// endpoint is not written for each attempt.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct RecentResults {
    /// The lowest bit is set if the latest attempt failed.
    pub failure_bits: u64,
    pub attempt_count: u32,
}

impl RecentResults {
    pub fn record_result(&mut self, is_success: bool) {
        self.failure_bits = self.failure_bits << 1 | u64::from(!is_success);
        self.attempt_count = (self.attempt_count + 1).min(u64::BITS);
    }

    fn compute_success_rate(self) -> Option<f64> {
        let success_count = self.attempt_count.saturating_sub(self.failure_bits.count_ones());
        (self.attempt_count > 0).then(|| f64::from(success_count) / f64::from(self.attempt_count))
    }
}

impl EndpointHealth {
    pub fn to_proto(
        &self,
        backlog: u64,
        now: MonotonicTime,
        offset: ClockOffset,
    ) -> v1::EndpointHealth {
        let to_timestamp = |time: MonotonicTime| time.to_wall_time(offset).to_timestamp();
        let breaker = match (self.breaker.is_open(), self.breaker.is_passing_any_type()) {
            (false, _) => BreakerState::Closed,
            (true, false) => BreakerState::Open,
            (true, true) => BreakerState::PartlyOpen,
        };
        v1::EndpointHealth {
            success_rate: self.recent_results.compute_success_rate(),
            recent_attempts: self.recent_results.attempt_count,
            last_error: self.last_error.clone(),
            last_error_time: self.last_failure_at.map(to_timestamp),
            failing_since_time: self.failing_since.map(to_timestamp),
            backlog,
            breaker: breaker.into(),
            paused_until_time: self.paused_until.filter(|time| *time > now).map(to_timestamp),
        }
    }
}
