//! Decides which queues may start attempts, and when to poll them again. The queues themselves are
//! in the store.
//!
//! Each queue is in the pool for its observed health, so destinations that hang or fail compete
//! only with each other. Within a pool, `fair_queue` chooses the next queue and `pool` admits it.

mod classification;
mod fair_queue;
mod health;
mod history;
mod pacer;
mod pool;
mod queue_table;
mod route;
mod selection;
mod slots;
#[cfg(test)]
mod tests;
mod usage;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use hookproof_proto::limits::MIB;

use self::{health::HealthClass, history::HealthHistory, queue_table::QueueTable, usage::Usage};
pub use self::{
    pool::MAX_SMALL_ATTEMPT_BYTES,
    route::Route,
    slots::{AttemptSummary, ReleasedPayload, Slot},
};
use super::{ids::QueueId, time::MonotonicTime};

/// A higher limit on slots raises the limit on bytes in proportion.
const DEFAULT_CAPACITY: Usage = Usage { slots: 6144, bytes: 112 * MIB };
/// An attempt counts as at most this, so that one above the default payload limit can start.
const MAX_ATTEMPT_BYTES: usize = 33 * MIB;
/// A destination is responsive, and others are throttled for its sake, for this long after a result.
const ACTIVITY_PERIOD: Duration = Duration::from_secs(1);

pub struct Scheduler {
    queues: QueueTable,
    history: HealthHistory,
    /// The wakeups of queues that have no state yet, because their route is unknown.
    unrouted_wakeups: BTreeMap<QueueId, MonotonicTime>,
    /// Queues to poll without a slot, because their deliveries end unsent.
    terminated_queues: BTreeSet<QueueId>,
    capacity: Usage,
    sequence: u32,
    /// The latest time that a caller gave.
    now: MonotonicTime,
    last_fast_success_at: MonotonicTime,
    /// When a responsive queue last used all the attempts that it was granted.
    last_backlog_at: MonotonicTime,
    next_demotion_at: MonotonicTime,
}

impl Scheduler {
    pub fn new(max_in_flight: usize, max_in_flight_per_queue: u32) -> Self {
        let bytes = DEFAULT_CAPACITY.scale_by(max_in_flight, DEFAULT_CAPACITY.slots).bytes;
        let capacity = Usage { slots: max_in_flight, bytes: bytes.max(DEFAULT_CAPACITY.bytes) };
        Self {
            queues: QueueTable::new(capacity, max_in_flight_per_queue as usize),
            history: HealthHistory::new(),
            unrouted_wakeups: BTreeMap::new(),
            terminated_queues: BTreeSet::new(),
            capacity,
            sequence: 0,
            now: MonotonicTime::MIN,
            last_fast_success_at: MonotonicTime::MIN,
            last_backlog_at: MonotonicTime::MIN,
            next_demotion_at: MonotonicTime::MIN,
        }
    }

    /// Records that `queue` has work due at `time`. A spurious wakeup costs one poll of the queue.
    pub fn schedule_wakeup(&mut self, queue: QueueId, time: MonotonicTime) {
        let Some(mut state) = self.find_state(queue) else {
            let earliest = self.unrouted_wakeups.entry(queue).or_insert(time);
            *earliest = time.min(*earliest);
            return;
        };
        let wakeup = state.wakeup.advance_to(time);
        if wakeup != state.wakeup {
            state.wakeup = wakeup;
            self.queues.put_state(queue, state);
        }
    }

    /// Records that `queue` has more due work than it was granted.
    pub fn record_backlog(&mut self, queue: QueueId) {
        if self.queues.get_state(queue).is_some_and(|state| state.class == HealthClass::Responsive)
        {
            self.last_backlog_at = self.now;
        }
    }

    pub fn schedule_termination(&mut self, queue: QueueId) {
        self.terminated_queues.insert(queue);
    }

    pub fn take_terminated_queue(&mut self) -> Option<QueueId> {
        self.terminated_queues.pop_first()
    }

    pub fn is_unrouted(&self, queue: QueueId) -> bool {
        self.unrouted_wakeups.contains_key(&queue)
    }

    /// Lists the queues that wait for `set_route` or `discard_unrouted`.
    pub fn list_unrouted_queues(&self) -> impl Iterator<Item = QueueId> {
        self.unrouted_wakeups.keys().copied()
    }

    /// Forgets the wakeup of a queue that turned out to be empty.
    pub fn discard_unrouted(&mut self, queue: QueueId) {
        self.unrouted_wakeups.remove(&queue);
    }

    /// `attempt_bytes` is what the queue's next attempt holds, if that is known.
    pub fn set_route(&mut self, queue: QueueId, route: Route, attempt_bytes: Option<usize>) {
        let mut state = self.apply_route(queue, route);
        if let Some(bytes) = attempt_bytes {
            state.attempt_bytes = bytes.min(MAX_ATTEMPT_BYTES) as u32;
        }
        if let Some(time) = self.unrouted_wakeups.remove(&queue) {
            state.wakeup = state.wakeup.advance_to(time);
        }
        self.queues.put_state(queue, state);
    }
}
