//! Decides when an attempt to an endpoint may start: its rate and concurrency limits, the pause
//! that Retry-After requests, its circuit breaker, and automatic disabling.

use std::time::Duration;

use hookproof_proto::{
    Policy,
    retry_on::AttemptFailure,
    time,
    v1::{self, DeadLetterReason, Failure, endpoint_change::Kind},
};

use super::{
    endpoint::Endpoint,
    ids::EventTypeId,
    retry::{AttemptResult, Termination},
    time::MonotonicTime,
};

/// Timers are too coarse for a rate limit whose interval is below this, so such a limit permits
/// bursts that cover this much time.
const RATE_LIMIT_BURST_WINDOW: Duration = Duration::from_millis(10);
/// `failing_since` restarts when no attempt was made for longer than both this and
/// `disable_after`, because time without attempts is not time spent failing.
const MIN_IDLE_TIME_FOR_RESET: Duration = Duration::from_hours(24);

impl Endpoint {
    /// Returns how the endpoint's deliveries end, if it is disabled.
    pub fn get_termination(&self) -> Option<Termination> {
        self.settings.disabled.then(|| Termination::DeadLettered {
            reason: DeadLetterReason::EndpointDisabled,
            detail: format!("its endpoint is disabled: {}", self.settings.disabled_reason),
        })
    }

    /// Returns the maximum number of attempts in flight, across all senders.
    pub fn get_concurrency_limit(&self) -> Option<usize> {
        if self.health.breaker.is_open() && !self.health.breaker.is_bypass_in_use() {
            return Some(1);
        }
        self.settings.max_in_flight.map(|limit| limit as usize)
    }

    /// Returns the time before which no attempt may start, unless it bypasses the breaker.
    pub fn get_earliest_start(&self) -> Option<MonotonicTime> {
        self.get_earliest_bypass().max(self.health.breaker.next_probe_at)
    }

    /// Returns the time before which no attempt at all may start.
    pub fn get_earliest_bypass(&self) -> Option<MonotonicTime> {
        self.health.paused_until.max(self.health.next_permit_at)
    }

    /// Returns the time until which the limits held back an attempt that may start now.
    pub fn get_limited_until(&self) -> Option<MonotonicTime> {
        self.get_earliest_start().max(self.health.limit_lifted_at)
    }

    /// Keeps the end of the limits of `stored`, which these settings replace at `now`.
    pub fn record_limit_change(&mut self, stored: &Self, now: MonotonicTime) {
        let was_concurrency_limit_changed = stored
            .get_concurrency_limit()
            .is_some_and(|limit| Some(limit) != self.get_concurrency_limit());
        if was_concurrency_limit_changed {
            self.health.limit_lifted_at = Some(now);
        } else if self.get_limited_until() < stored.get_limited_until() {
            self.health.limit_lifted_at = stored.get_limited_until().min(Some(now));
        }
    }

    /// Counts an attempt that starts at `now` against the rate limit.
    pub fn record_attempt_start(&mut self, now: MonotonicTime) {
        let Some(rate) = self.settings.rate_limit else { return };
        let interval = time::multiply_saturating(Duration::from_secs(1), 1.0 / rate)
            .max(Duration::from_micros(1));
        let oldest_usable_permit =
            if interval < RATE_LIMIT_BURST_WINDOW { now - RATE_LIMIT_BURST_WINDOW } else { now };
        let permit = self.health.next_permit_at.unwrap_or(MonotonicTime::MIN);
        self.health.next_permit_at = Some(permit.max(oldest_usable_permit) + interval);
    }

    /// Updates the endpoint's health from `result`, which may disable the endpoint. Returns the
    /// change that Watch reports, if there is one.
    pub fn record_attempt_result(
        &mut self,
        result: &AttemptResult,
        event_type: EventTypeId,
        policy: &Policy,
    ) -> Option<v1::EndpointChange> {
        let (was_open, was_disabled) = (self.health.breaker.is_open(), self.settings.disabled);
        // The result can close the breaker, which clears `next_probe_at`.
        if was_open {
            self.health.limit_lifted_at = self.health.limit_lifted_at.max(Some(result.ended_at));
        }
        match AttemptFailure::from_reply(&result.reply) {
            None => {
                self.health.recent_results.record_result(true);
                self.health.breaker.record_response(event_type, result.ended_at);
                self.health.failing_since = None;
            }
            // An interruption is the sender's failure, not the endpoint's.
            Some(_) if result.reply.failure() == Failure::Interrupted => {}
            Some(failure) => self.record_failure(failure, result, event_type, policy),
        }
        let (kind, reason) = match (was_open, self.health.breaker.is_open()) {
            _ if was_disabled => return None,
            _ if self.settings.disabled => (Kind::Disabled, self.settings.disabled_reason.clone()),
            (false, true) => (Kind::BreakerOpened, String::new()),
            (true, false) => (Kind::Recovered, String::new()),
            _ => return None,
        };
        let (tenant, endpoint_id) = (self.settings.tenant.clone(), self.settings.id.clone());
        Some(v1::EndpointChange { tenant, endpoint_id, kind: kind.into(), reason })
    }

    fn record_failure(
        &mut self,
        failure: AttemptFailure,
        result: &AttemptResult,
        event_type: EventTypeId,
        policy: &Policy,
    ) {
        if let AttemptFailure::Status(429 | 503) = failure
            && let Some(retry_after) =
                policy.clamp_retry_after(result.get_applicable_retry_after(policy))
        {
            let pause_end = result.ended_at + policy.scale_delay(retry_after);
            self.health.paused_until = self.health.paused_until.max(Some(pause_end));
        }
        let reply = &result.reply;
        if policy.retry_on.is_retryable(failure) {
            let is_unreachable =
                matches!(reply.failure(), Failure::Dns | Failure::Connect | Failure::Tls);
            self.health.breaker.record_failure(event_type, is_unreachable, result.ended_at, policy);
        } else {
            self.health.breaker.record_response(event_type, result.ended_at);
        }
        self.health.recent_results.record_result(false);
        self.health.last_error = Some(v1::Reply {
            status: reply.status,
            failure: reply.failure,
            detail: reply.detail.clone(),
            ..v1::Reply::default()
        });
        self.disable_if_unreachable(failure, result);
    }

    fn disable_if_unreachable(&mut self, failure: AttemptFailure, result: &AttemptResult) {
        let disable_after = time::from_proto_or_zero(self.settings.disable_after);
        let was_idle = self.health.last_failure_at.is_none_or(|last_failure_at| {
            let idle_time = result.started_at.saturating_duration_since(last_failure_at);
            idle_time > disable_after.max(MIN_IDLE_TIME_FOR_RESET)
        });
        let failing_since = match self.health.failing_since {
            Some(failing_since) if !was_idle => failing_since,
            _ => result.started_at,
        };
        self.health.failing_since = Some(failing_since);
        self.health.last_failure_at = Some(result.ended_at);

        let failing_for = result.ended_at.saturating_duration_since(failing_since);
        let reason = if failure == AttemptFailure::Status(410) {
            "it answered 410 Gone".to_owned()
        } else if failing_for >= disable_after {
            format!("it failed for {} with no success", time::format(failing_for))
        } else {
            return;
        };
        if !self.settings.disabled {
            self.settings.disabled = true;
            self.settings.disabled_reason = reason;
        }
    }
}
