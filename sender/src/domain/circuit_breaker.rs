//! An endpoint's circuit breaker. While it is open it holds the event types that have failed, and
//! lets the other types bypass it, because a receiver can be broken for one type alone.

use std::time::Duration;

use hookproof_proto::{Policy, time};

use super::{
    ids::{DeliveryId, EventTypeId},
    time::MonotonicTime,
};

/// This many consecutive retryable failures open the breaker, or make it hold a passing type.
const FAILURE_THRESHOLD: u32 = 5;
/// The interval between probes starts at the policy's first delay, capped at this.
const MAX_PROBE_INTERVAL: Duration = Duration::from_mins(1);
/// A shorter interval doubles with each failed probe until it reaches this.
const PROBE_BACKOFF_LIMIT: Duration = Duration::from_secs(1);
/// Further types are held untested.
const MAX_EVENT_TYPES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EventTypeState {
    /// Its deliveries are sent only as probes.
    Held,
    /// One delivery is in flight, and the others wait for its result.
    Testing,
    /// It has succeeded since the breaker opened.
    Passing { consecutive_failures: u32 },
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct CircuitBreaker {
    /// Counts retryable failures only.
    pub consecutive_failures: u32,
    pub next_probe_at: Option<MonotonicTime>,
    /// The types that were attempted since `consecutive_failures` was last zero.
    pub event_types: Vec<(EventTypeId, EventTypeState)>,
    /// Whether the latest failure came before the request was sent, so that no type can pass.
    pub is_unreachable: bool,
    /// The deliveries before this due time and id in the endpoint's queue are all held.
    pub scan_start: Option<(MonotonicTime, DeliveryId)>,
    /// The newest held delivery that has had no attempt. It is preferred as a probe, because
    /// the receiver may reject only the payloads that it has already been sent.
    pub untried_delivery: Option<DeliveryId>,
}

impl CircuitBreaker {
    pub fn is_open(&self) -> bool {
        self.consecutive_failures >= FAILURE_THRESHOLD
    }

    /// Whether the breaker is open, and some event type may bypass it.
    pub fn has_bypass(&self) -> bool {
        self.is_open() && !self.is_unreachable
    }

    /// Whether attempts other than probes may be in flight.
    pub fn is_bypass_in_use(&self) -> bool {
        self.event_types.iter().any(|(_, state)| *state != EventTypeState::Held)
    }

    pub fn is_passing_any_type(&self) -> bool {
        self.event_types.iter().any(|(_, state)| matches!(state, EventTypeState::Passing { .. }))
    }

    pub fn is_holding(&self, event_type: EventTypeId) -> bool {
        match self.find_state(event_type) {
            Some(state) => !matches!(state, EventTypeState::Passing { .. }),
            None => self.event_types.len() == MAX_EVENT_TYPES,
        }
    }

    /// Records the start of an attempt whose type the open breaker does not hold.
    pub fn record_bypass(&mut self, event_type: EventTypeId) {
        if self.find_state(event_type).is_none() {
            self.set_state(event_type, EventTypeState::Testing);
        }
    }

    /// Returns the delivery that the next probe should be, instead of the front of the queue. They
    /// alternate, so that a steady stream of new deliveries does not take every probe.
    pub fn get_preferred_probe(&self) -> Option<DeliveryId> {
        self.untried_delivery.filter(|_| self.consecutive_failures % 2 == FAILURE_THRESHOLD % 2)
    }

    /// Records the start of an attempt from the front of the queue, or of the preferred probe.
    pub fn record_probe(&mut self, event_type: EventTypeId, now: MonotonicTime) {
        if self.get_preferred_probe().is_some() {
            self.untried_delivery = None;
        }
        if self.has_bypass() && !self.is_held(event_type) {
            return self.record_bypass(event_type);
        }
        // The count of attempts in flight then no longer shows whether a probe is among them.
        if self.is_bypass_in_use() {
            self.next_probe_at = Some(now + MAX_PROBE_INTERVAL);
        }
        // An outage can have held a type that works. Each probe lets one other be tested again.
        let is_other_held =
            |entry: &(_, _)| entry.0 != event_type && entry.1 == EventTypeState::Held;
        if let Some(index) = self.event_types.iter().position(is_other_held) {
            self.event_types.remove(index);
        }
    }

    /// Makes the next scan include a delivery that has joined the queue with `due_at`.
    pub fn rewind_scan(&mut self, due_at: MonotonicTime) {
        self.scan_start = self.scan_start.min(Some((due_at, DeliveryId::MIN)));
    }

    /// Records a success, or a failure that is not retryable.
    pub fn record_response(&mut self, event_type: EventTypeId, now: MonotonicTime) {
        let state = self.find_state(event_type);
        // Once a probe is overdue, no held delivery is waiting.
        let is_probe = self.is_held(event_type) || self.next_probe_at <= Some(now);
        if !self.has_bypass() || is_probe {
            *self = Self::default();
            return;
        }
        if state == Some(EventTypeState::Testing) {
            self.scan_start = None;
        }
        self.set_state(event_type, EventTypeState::Passing { consecutive_failures: 0 });
    }

    /// Records a retryable failure. `is_unreachable` is whether it preceded the request.
    pub fn record_failure(
        &mut self,
        event_type: EventTypeId,
        is_unreachable: bool,
        now: MonotonicTime,
        policy: &Policy,
    ) {
        if let Some(EventTypeState::Passing { consecutive_failures: count }) =
            self.find_state(event_type)
            && count + 1 < FAILURE_THRESHOLD
            // The attempt was then a probe.
            && !self.is_unreachable
        {
            let state = EventTypeState::Passing { consecutive_failures: count + 1 };
            return self.set_state(event_type, state);
        }
        self.set_state(event_type, EventTypeState::Held);
        self.is_unreachable = is_unreachable;
        self.consecutive_failures = self.consecutive_failures.saturating_add(1);
        let failed_probes = self.consecutive_failures.checked_sub(FAILURE_THRESHOLD);
        self.next_probe_at = failed_probes.map(|count| now + compute_probe_interval(policy, count));
    }

    /// Records an attempt whose result is unknown, so that nothing goes on waiting for it.
    pub fn record_interruption(&mut self, event_type: EventTypeId, now: MonotonicTime) {
        if self.find_state(event_type) == Some(EventTypeState::Testing) {
            self.event_types.retain(|(id, _)| *id != event_type);
            self.scan_start = None;
        } else if self.is_bypass_in_use() {
            self.next_probe_at = self.next_probe_at.min(Some(now));
        }
    }

    /// Unlike `is_holding`, this is false for a type that is being tested.
    fn is_held(&self, event_type: EventTypeId) -> bool {
        self.is_holding(event_type) && self.find_state(event_type) != Some(EventTypeState::Testing)
    }

    fn find_state(&self, event_type: EventTypeId) -> Option<EventTypeState> {
        self.event_types.iter().find(|(id, _)| *id == event_type).map(|(_, state)| *state)
    }

    fn set_state(&mut self, event_type: EventTypeId, state: EventTypeState) {
        match self.event_types.iter().position(|(id, _)| *id == event_type) {
            Some(index) => self.event_types[index].1 = state,
            None if self.event_types.len() < MAX_EVENT_TYPES => {
                self.event_types.push((event_type, state));
            }
            None => {}
        }
    }
}

fn compute_probe_interval(policy: &Policy, failed_probes: u32) -> Duration {
    let initial = policy.scale_delay(policy.compute_window(1, None).max.min(MAX_PROBE_INTERVAL));
    let doubled = time::multiply_saturating(initial, 2f64.powf(failed_probes.into()));
    doubled.min(initial.max(policy.scale_delay(PROBE_BACKOFF_LIMIT)))
}
