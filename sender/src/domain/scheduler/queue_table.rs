//! The state of each queue that has work or an attempt in flight, and the indexes derived from it.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::{
    fair_queue::Member,
    health::HealthClass,
    pool::{MAX_SMALL_ATTEMPT_BYTES, Pool, PoolId},
    route::Route,
    usage::Usage,
};
use crate::domain::{ids::QueueId, time::MonotonicTime};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wakeup {
    None,
    At(MonotonicTime),
    /// It has due work, and waits for its turn in its pool.
    Ready,
    /// It has due work, but also its share of its pool.
    Suspended,
}

impl Wakeup {
    /// Returns the earlier of this wakeup and one at `time`.
    pub fn advance_to(self, time: MonotonicTime) -> Self {
        match self {
            Self::None => Self::At(time),
            Self::At(other) => Self::At(other.min(time)),
            Self::Ready | Self::Suspended => self,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct QueueState {
    pub wakeup: Wakeup,
    pub route: Route,
    pub class: HealthClass,
    pub usage: Usage,
    /// What its latest attempt held, as an estimate for its next.
    pub attempt_bytes: u32,
    pub sequence: u32,
    /// When an attempt last ended, or started while none was in flight. For an unverified queue
    /// with none in flight, when it became ready.
    pub last_progress_at: MonotonicTime,
}

impl QueueState {
    pub fn select_pool(&self) -> PoolId {
        let is_large = self.attempt_bytes as usize > MAX_SMALL_ATTEMPT_BYTES
            || self.usage.bytes > self.usage.slots * MAX_SMALL_ATTEMPT_BYTES;
        PoolId { class: self.class, is_large }
    }
}

pub struct QueueTable {
    states: HashMap<QueueId, QueueState>,
    pub pools: Vec<Pool>,
    timers: BTreeSet<(MonotonicTime, QueueId)>,
    responsive_queues: HashSet<QueueId>,
    max_slots_per_queue: usize,
}

impl QueueTable {
    pub fn new(total_capacity: Usage, max_slots_per_queue: usize) -> Self {
        Self {
            states: HashMap::default(),
            pools: PoolId::list_all().map(|id| Pool::new(id, total_capacity)).collect(),
            timers: BTreeSet::new(),
            responsive_queues: HashSet::default(),
            max_slots_per_queue,
        }
    }

    pub fn get_state(&self, queue: QueueId) -> Option<QueueState> {
        self.states.get(&queue).copied()
    }

    pub fn get_first_timer(&self) -> Option<(MonotonicTime, QueueId)> {
        self.timers.first().copied()
    }

    pub fn list_responsive_queues(&self) -> impl Iterator<Item = (QueueId, QueueState)> {
        self.responsive_queues.iter().map(|queue| (*queue, self.states[queue]))
    }

    pub fn count_free_slots(&self, state: &QueueState) -> usize {
        self.max_slots_per_queue.saturating_sub(state.usage.slots)
    }

    pub fn to_member(&self, queue: QueueId, state: &QueueState) -> Member {
        let QueueState { wakeup, route, usage, sequence, .. } = *state;
        let is_ready = wakeup == Wakeup::Ready && self.count_free_slots(state) > 0;
        Member { queue, route, usage, sequence, is_ready }
    }

    /// Replaces the state of `queue`. One with no work and no attempt in flight is removed.
    pub fn put_state(&mut self, queue: QueueId, state: QueueState) {
        let is_active = state.wakeup != Wakeup::None || state.usage.slots > 0;
        let before =
            if is_active { self.states.insert(queue, state) } else { self.states.remove(&queue) };
        let was_ready = before.is_some_and(|before| before.wakeup == Wakeup::Ready);
        if let Some(before) = before {
            let member = self.to_member(queue, &before);
            let pool = &mut self.pools[before.select_pool().to_index()];
            pool.members.remove_member(member);
            match before.wakeup {
                Wakeup::At(time) => self.timers.remove(&(time, queue)),
                Wakeup::Suspended => pool.suspended_queues.remove(&queue),
                Wakeup::None | Wakeup::Ready => false,
            };
        }
        if is_active && state.class == HealthClass::Responsive {
            self.responsive_queues.insert(queue);
        } else {
            self.responsive_queues.remove(&queue);
        }
        if !is_active {
            return;
        }
        let member = self.to_member(queue, &state);
        let pool = &mut self.pools[state.select_pool().to_index()];
        pool.members.insert_member(member);
        match state.wakeup {
            Wakeup::At(time) => drop(self.timers.insert((time, queue))),
            Wakeup::Suspended => drop(pool.suspended_queues.insert(queue)),
            Wakeup::Ready if !was_ready => pool.record_ready_queue(member),
            Wakeup::None | Wakeup::Ready => {}
        }
    }
}
