//! The latest knowledge of the store.

use std::time::{Duration, Instant};

use hookproof_proto::v1::State;

use super::stall_detector::StallDetector;
use crate::store::{changes::Changes, interface::QueueStats};

#[derive(Clone, Copy)]
pub struct StoreStatus {
    /// `None` unless the store is stalled or unavailable.
    pub stall_duration: Option<Duration>,
    pub stats: QueueStats,
}

#[derive(Default)]
pub struct MonitorState {
    pub detector: StallDetector,
    /// The last sample, with the counts adjusted by this sender's later commits.
    pub stats: QueueStats,
}

impl MonitorState {
    pub fn apply_commit(&mut self, changes: &Changes) {
        for change in changes.deliveries.values() {
            for (delivery, difference) in [(&change.after, 1), (&change.before, -1)] {
                let count = match delivery.as_ref().map(|delivery| delivery.state.to_proto()) {
                    Some(State::Scheduled | State::InFlight) => &mut self.stats.pending_count,
                    Some(State::DeadLettered) => &mut self.stats.dead_letter_count,
                    _ => continue,
                };
                // The sample lacks the deliveries that another sender has added since.
                *count = count.saturating_add_signed(difference);
            }
        }
        if self.stats.pending_count == 0 {
            self.stats.oldest_due_age = Duration::ZERO;
        }
    }

    pub fn get_status(&self, now: Instant) -> StoreStatus {
        let stall_duration = self.detector.get_stall_duration(now);
        // The queues cannot be read during a stall, and a delivery can have been due throughout it.
        let oldest_due_age = self.stats.oldest_due_age + stall_duration.unwrap_or_default();
        StoreStatus { stall_duration, stats: QueueStats { oldest_due_age, ..self.stats } }
    }
}
