//! Acquires and releases the resources of single attempts.

use std::time::Duration;

use super::{
    MAX_ATTEMPT_BYTES, Route, Scheduler,
    health::{AttemptStats, HealthClass, compute_fast_limit},
    history::DestinationRecord,
    pool::{Admission, PacingCost, PoolId, THROTTLE_INTERVAL},
    queue_table::{QueueState, Wakeup},
    usage::Usage,
};
use crate::domain::{ids::QueueId, time::MonotonicTime};

/// The Failing pool may start one more attempt for this many fast successes.
const SUCCESSES_PER_EXTRA_START: u32 = 20;
/// Reading this many deliveries takes about as long as one attempt.
const SCANNED_DELIVERIES_PER_START: u32 = 32;

/// The resources that one attempt holds. Return it with `Scheduler::release_slot`.
#[derive(Debug, Clone, Copy)]
pub struct Slot {
    pub queue: QueueId,
    bytes: usize,
    /// The part of `bytes` that `release_payload` has returned.
    released_bytes: usize,
    pool: PoolId,
    cost: PacingCost,
}

impl Slot {
    pub fn is_fast(&self, duration: Duration) -> bool {
        duration <= compute_fast_limit(self.bytes)
    }

    /// Records that the attempt no longer holds its payload. Pass the result to the scheduler.
    pub fn release_payload(&mut self, payload_size: usize) -> ReleasedPayload {
        self.released_bytes = payload_size.min(self.bytes - 1);
        ReleasedPayload { queue: self.queue, bytes: self.released_bytes }
    }
}

pub struct ReleasedPayload {
    queue: QueueId,
    bytes: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct AttemptSummary {
    pub is_success: bool,
    pub duration: Duration,
    pub ended_at: MonotonicTime,
}

impl Scheduler {
    /// Acquires a slot for an attempt that holds `attempt_bytes`. On failure, `queue` is polled
    /// again when a slot may be free.
    pub fn try_acquire_slot(
        &mut self,
        queue: QueueId,
        route: Route,
        attempt_bytes: usize,
    ) -> Option<Slot> {
        let bytes = attempt_bytes.min(MAX_ATTEMPT_BYTES);
        let mut state =
            QueueState { attempt_bytes: bytes as u32, ..self.apply_route(queue, route) };
        if state.usage.slots == 0 {
            state.last_progress_at = self.now;
        }
        match self.admit_attempts(queue, &state) {
            Admission::Granted { cost, .. } if self.queues.count_free_slots(&state) > 0 => {
                self.start_attempts(queue, state, 1, cost);
                Some(Slot { queue, bytes, released_bytes: 0, pool: state.select_pool(), cost })
            }
            _ => {
                self.queues.put_state(queue, QueueState { wakeup: Wakeup::Ready, ..state });
                None
            }
        }
    }

    pub fn release_payload(&mut self, ReleasedPayload { queue, bytes }: ReleasedPayload) {
        self.release_usage(queue, Usage { slots: 0, bytes }, None);
    }

    /// `summary` is `None` if the attempt was not sent.
    pub fn release_slot(&mut self, slot: Slot, summary: Option<AttemptSummary>) {
        let usage = Usage { slots: 1, bytes: slot.bytes - slot.released_bytes };
        let route = self.queues.get_state(slot.queue).map(|state| state.route).unwrap_or_default();
        let class = summary.map(|AttemptSummary { is_success, duration, ended_at }| {
            self.now = self.now.max(ended_at);
            let stats = AttemptStats::from_attempt(is_success, duration, slot.bytes);
            self.refund_pacing_cost(slot, stats.classify_health());
            let record = DestinationRecord { route, stats, last_result_at: ended_at };
            self.history.record_attempt(slot.queue, record)
        });
        self.release_usage(slot.queue, usage, class);
    }

    pub fn count_in_flight(&self) -> usize {
        self.sum_usage(|_| true).slots
    }

    /// Charges the queue's pool for reading `delivery_count` deliveries that it did not send.
    pub fn charge_scan(&mut self, queue: QueueId, delivery_count: usize) {
        let state = self.find_state(queue);
        if let Some(id) = state.map(|state| state.select_pool())
            && self.is_throttled(id.class)
        {
            let cost = THROTTLE_INTERVAL * delivery_count as u32 / SCANNED_DELIVERIES_PER_START;
            self.queues.pools[id.to_index()].pacer.charge_time(cost, self.now);
        }
    }

    pub(super) fn start_attempts(
        &mut self,
        queue: QueueId,
        mut state: QueueState,
        count: usize,
        cost: PacingCost,
    ) {
        let pacer = &mut self.queues.pools[state.select_pool().to_index()].pacer;
        pacer.charge_time(cost.compute_interval() * count as u32, self.now);
        self.sequence = self.sequence.wrapping_add(1);
        state.sequence = self.sequence;
        state.usage = state.usage + Usage::from_attempts(count, state.attempt_bytes as usize);
        self.queues.put_state(queue, state);
    }

    /// `result_class` classifies the one attempt that held `slot`.
    fn refund_pacing_cost(&mut self, Slot { pool, cost, .. }: Slot, result_class: HealthClass) {
        let refund = match result_class {
            HealthClass::Responsive => cost.compute_interval(),
            HealthClass::Failing => cost.compute_interval() - cost.throttle,
            _ => return,
        };
        self.queues.pools[pool.to_index()].pacer.refund_time(refund);
        if result_class == HealthClass::Responsive {
            self.last_fast_success_at = self.now;
            let failing = PoolId { class: HealthClass::Failing, is_large: false };
            let pacer = &mut self.queues.pools[failing.to_index()].pacer;
            pacer.refund_time(THROTTLE_INTERVAL / SUCCESSES_PER_EXTRA_START);
        }
    }

    /// `class` is the queue's new class, if an attempt has ended.
    fn release_usage(&mut self, queue: QueueId, usage: Usage, class: Option<HealthClass>) {
        let Some(mut state) = self.queues.get_state(queue) else { return };
        let pool_index = state.select_pool().to_index();
        state.usage = state.usage - usage;
        if let Some(class) = class {
            (state.class, state.last_progress_at) = (class, self.now);
        }
        if state.wakeup == Wakeup::Suspended {
            state.wakeup = Wakeup::Ready;
        }
        self.queues.put_state(queue, state);
        let pool = &self.queues.pools[pool_index];
        if !pool.suspended_queues.is_empty() && pool.is_nearly_empty() {
            for suspended_queue in Vec::from_iter(pool.suspended_queues.iter().copied()) {
                self.mark_ready(suspended_queue);
            }
        }
    }
}
