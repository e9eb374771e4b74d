//! Gives a queue its health class when it becomes active, and demotes it when its attempts stop ending.

use std::time::Duration;

use hookproof_proto::limits::KIB;

use super::{
    ACTIVITY_PERIOD, Route, Scheduler,
    health::{HealthClass, compute_fast_limit},
    history::DestinationRecord,
    queue_table::{QueueState, Wakeup},
    usage::Usage,
};
use crate::domain::ids::QueueId;

/// The estimate for a queue whose attempts have not been seen.
const TYPICAL_ATTEMPT_BYTES: usize = 16 * KIB;
const DEMOTION_INTERVAL: Duration = Duration::from_millis(250);

impl Scheduler {
    /// Returns the state of `queue` with `route`. An endpoint that has moved loses its record.
    pub(super) fn apply_route(&mut self, queue: QueueId, route: Route) -> QueueState {
        let mut state = self.find_state(queue).unwrap_or_else(|| self.build_state(route));
        // The deliveries of any other queue have one host, and can differ only in their tenant.
        if state.route != route && queue.is_endpoint() {
            self.history.remove_destination(queue);
            state.class = self.history.classify_by_host(route);
        }
        QueueState { route, ..state }
    }

    /// Returns the state of an active queue, or of an inactive one whose record the history has.
    pub(super) fn find_state(&self, queue: QueueId) -> Option<QueueState> {
        if let Some(state) = self.queues.get_state(queue) {
            return Some(state);
        }
        let DestinationRecord { route, stats, last_result_at } =
            self.history.get_destination(queue)?;
        let class = stats.classify_health();
        let state =
            QueueState { class, last_progress_at: last_result_at, ..self.build_state(route) };
        Some(self.demote_if_inactive(state))
    }

    fn build_state(&self, route: Route) -> QueueState {
        QueueState {
            wakeup: Wakeup::None,
            route,
            class: self.history.classify_by_host(route),
            usage: Usage::ZERO,
            attempt_bytes: TYPICAL_ATTEMPT_BYTES as u32,
            sequence: self.sequence,
            last_progress_at: self.now,
        }
    }

    pub(super) fn demote_if_inactive(&self, mut state: QueueState) -> QueueState {
        let period = ACTIVITY_PERIOD.max(compute_fast_limit(state.usage.bytes));
        if state.class == HealthClass::Responsive && state.last_progress_at + period < self.now {
            let is_stalled = state.usage.slots > 0;
            state.class = if is_stalled { HealthClass::Hanging } else { HealthClass::Idle };
        }
        state
    }

    pub(super) fn demote_inactive_queues(&mut self) {
        if self.now < self.next_demotion_at {
            return;
        }
        self.next_demotion_at = self.now + DEMOTION_INTERVAL;
        let demoted_queues: Vec<_> = (self.queues.list_responsive_queues())
            .map(|(queue, state)| (queue, self.demote_if_inactive(state)))
            .filter(|(_, state)| state.class != HealthClass::Responsive)
            .collect();
        for (queue, state) in demoted_queues {
            self.queues.put_state(queue, state);
        }
    }
}
