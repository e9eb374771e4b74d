//! Shares the free slots among the due queues.

use std::time::Duration;

use foldhash::HashMap;
use hookproof_proto::limits::MIB;

use super::{
    ACTIVITY_PERIOD, MAX_ATTEMPT_BYTES, Scheduler,
    health::HealthClass,
    pool::{Admission, AdmissionContext, PacingCost, PoolId},
    queue_table::{QueueState, Wakeup},
    usage::Usage,
};
use crate::domain::{ids::QueueId, time::MonotonicTime};

/// Only responsive destinations may use the last bytes, which fit the largest attempt.
const RESPONSIVE_RESERVE_BYTES: usize = MAX_ATTEMPT_BYTES + 3 * MIB;
/// Only small attempts may use this much. The rest fits two of the largest.
const SMALL_RESERVE_BYTES: usize = 40 * MIB;
const FRESHNESS_PERIOD: Duration = Duration::from_secs(2);
/// Bounds the time of one call when very many queues become due together.
const MAX_WAKEUPS_PER_CALL: usize = 4096;

impl Scheduler {
    /// Returns when a transaction next has work for the scheduler, if nothing else changes.
    pub fn get_next_due_time(&self) -> Option<MonotonicTime> {
        if !self.unrouted_wakeups.is_empty() || !self.terminated_queues.is_empty() {
            return Some(self.now);
        }
        let pool_times = PoolId::list_all().filter_map(|id| {
            let pool = &self.queues.pools[id.to_index()];
            let admit = |queue| Some(self.admit_attempts(queue, &self.queues.get_state(queue)?));
            match admit(pool.members.find_next_queue()?)? {
                Admission::Granted { .. } | Admission::ShareUsed => Some(self.now),
                Admission::Delayed(time) => Some(time),
                // A demotion can free the pool before any attempt ends.
                Admission::Full if id.class == HealthClass::Responsive => {
                    Some(self.next_demotion_at)
                }
                // The next selection admits the newest queue, or drops it from that list.
                Admission::Full => match admit(*pool.newest_queues.back()?) {
                    Some(Admission::Delayed(time)) => Some(time),
                    _ => Some(self.now),
                },
            }
        });
        pool_times.chain(self.queues.get_first_timer().map(|(time, _)| time)).min()
    }

    /// Returns due queues, each with the number of attempts that it may start, up to `limit` from
    /// each pool. Their wakeups are cleared, so the caller must schedule one for work that it leaves.
    pub fn take_due_queues(&mut self, now: MonotonicTime, limit: usize) -> Vec<(QueueId, usize)> {
        self.now = now;
        self.fire_timers();
        self.demote_inactive_queues();
        // Slots are reserved while they are shared out, and then acquired for the due deliveries.
        let mut grants = Vec::new();
        let pacers: Vec<_> = self.queues.pools.iter().map(|pool| pool.pacer).collect();
        let mut original_states = HashMap::default();
        for id in PoolId::list_all() {
            let ready_count = self.queues.pools[id.to_index()].members.count_ready_queues();
            // Rounding down leaves a grant for every ready queue, which saves it a transaction.
            let max_grant = (limit / ready_count.max(1)).max(1);
            let mut remaining_count = limit;
            while remaining_count > 0
                && let Some((queue, state, count, cost)) = self.select_next_queue(id)
            {
                // Dividing by the number of ready queues shares a nearly full pool slot by slot.
                let count = count.div_ceil(ready_count.max(1)).min(max_grant).min(remaining_count);
                let count = count.min(self.queues.count_free_slots(&state));
                original_states.entry(queue).or_insert_with(|| {
                    grants.push((queue, 0));
                    state
                });
                self.start_attempts(queue, state, count, cost);
                remaining_count -= count;
            }
        }
        for (queue, count) in &mut grants {
            let original = original_states[queue];
            let reserved = self.queues.get_state(*queue).unwrap_or(original);
            *count = reserved.usage.slots - original.usage.slots;
            self.queues.put_state(*queue, QueueState { wakeup: Wakeup::None, ..original });
        }
        for (pool, pacer) in self.queues.pools.iter_mut().zip(pacers) {
            pool.pacer = pacer;
        }
        grants
    }

    /// Returns the pool's next queue, with how many attempts it may start and what each costs.
    fn select_next_queue(
        &mut self,
        id: PoolId,
    ) -> Option<(QueueId, QueueState, usize, PacingCost)> {
        loop {
            let pool = &self.queues.pools[id.to_index()];
            let newest_queue =
                pool.newest_queues.back().copied().filter(|_| pool.is_turn_of_newest);
            let queue = newest_queue.or_else(|| pool.members.find_next_queue())?;
            let state = self.queues.get_state(queue).filter(|state| {
                state.select_pool() == id && self.queues.to_member(queue, state).is_ready
            });
            let admission = state.map(|state| (state, self.admit_attempts(queue, &state)));
            if let Some((_, Admission::Delayed(_))) = admission {
                return None;
            }
            let pool = &mut self.queues.pools[id.to_index()];
            if newest_queue.is_some() {
                pool.newest_queues.pop_back();
            }
            match admission {
                Some((state, Admission::Granted { count, cost })) => {
                    pool.is_turn_of_newest = newest_queue.is_none();
                    return Some((queue, state, count, cost));
                }
                Some((state, Admission::ShareUsed)) => {
                    self.queues.put_state(queue, QueueState { wakeup: Wakeup::Suspended, ..state });
                }
                _ if newest_queue.is_some() => {}
                _ if pool.newest_queues.is_empty() => return None,
                _ => pool.is_turn_of_newest = true,
            }
        }
    }

    pub(super) fn admit_attempts(&self, queue: QueueId, state: &QueueState) -> Admission {
        let id = state.select_pool();
        let mut shared_free = self.capacity - self.sum_usage(|_| true);
        if id.class != HealthClass::Responsive {
            let reserve = Usage { slots: self.capacity.slots / 8, bytes: RESPONSIVE_RESERVE_BYTES };
            let used = self.sum_usage(|other| other.class != HealthClass::Responsive);
            shared_free = shared_free.limit_to(self.capacity - reserve - used);
        }
        if id.is_large {
            let limit = self.capacity - Usage { slots: 0, bytes: SMALL_RESERVE_BYTES };
            shared_free = shared_free.limit_to(limit - self.sum_usage(|other| other.is_large));
            // One of the two is kept for the destinations whose last attempts succeeded fast.
            let is_unproven =
                |id: PoolId| !matches!(id.class, HealthClass::Responsive | HealthClass::Idle);
            if is_unproven(id) {
                let used = self.sum_usage(|other| other.is_large && is_unproven(other));
                let reserve = Usage { slots: 0, bytes: MAX_ATTEMPT_BYTES };
                shared_free = shared_free.limit_to(limit - reserve - used);
            }
        }
        let is_throttled = self.is_throttled(id.class);
        let is_fresh = self.now < state.last_progress_at + FRESHNESS_PERIOD;
        let context = AdmissionContext { shared_free, is_throttled, is_fresh, now: self.now };
        let member = self.queues.to_member(queue, state);
        self.queues.pools[id.to_index()].admit_attempts(
            member,
            state.attempt_bytes as usize,
            &context,
        )
    }

    pub fn has_recent_fast_success(&self) -> bool {
        self.now < self.last_fast_success_at + ACTIVITY_PERIOD
    }

    pub(super) fn is_throttled(&self, class: HealthClass) -> bool {
        match class {
            HealthClass::Responsive => false,
            // Their work is not wasted, so they yield only if responsive destinations fall behind.
            HealthClass::Slow => self.now < self.last_backlog_at + ACTIVITY_PERIOD,
            _ => self.has_recent_fast_success(),
        }
    }

    pub(super) fn sum_usage(&self, is_selected: impl Fn(PoolId) -> bool) -> Usage {
        let ids = PoolId::list_all().filter(|id| is_selected(*id));
        ids.fold(Usage::ZERO, |sum, id| {
            sum + self.queues.pools[id.to_index()].members.get_total_usage()
        })
    }

    fn fire_timers(&mut self) {
        for _ in 0..MAX_WAKEUPS_PER_CALL {
            let due_timer = self.queues.get_first_timer().filter(|(time, _)| *time <= self.now);
            let Some((_, queue)) = due_timer else { return };
            self.mark_ready(queue);
        }
    }

    pub(super) fn mark_ready(&mut self, queue: QueueId) {
        if let Some(state) = self.queues.get_state(queue) {
            let mut state = self.demote_if_inactive(state);
            if state.class.is_unverified() && state.usage.slots == 0 {
                state.last_progress_at = self.now;
            }
            self.queues.put_state(queue, QueueState { wakeup: Wakeup::Ready, ..state });
        }
    }
}
