//! Repairs each delivery's chain of events, and derives the state that the log implies for it.

use std::collections::BTreeMap;

use hookproof_proto::v1::State;

use super::{BATCH_SIZE, Reconciliation};
use crate::{
    domain::{
        delivery_state::{Delivery, DeliveryState},
        event_log::{LogEvent, LogEventKind},
        ids::{DeliveryId, LogPosition},
        time::MonotonicTime,
    },
    store::Result,
};

/// What the log says of one delivery.
pub struct LoggedHistory {
    /// Its queue, deduplication key and ordering group are unset.
    pub delivery: Delivery,
    pub has_gap: bool,
}

impl LoggedHistory {
    fn new(accepted_at: MonotonicTime) -> Self {
        Self {
            delivery: Delivery::new(0.into(), 0.into(), None, accepted_at, None),
            has_gap: false,
        }
    }

    fn apply_event(&mut self, position: LogPosition, event: &LogEvent, time: MonotonicTime) {
        let delivery = &mut self.delivery;
        delivery.history.last_event = position;
        delivery.run = event.run;
        delivery.state = DeliveryState::new_run(time, None);
        match &event.kind {
            LogEventKind::Accepted => {}
            LogEventKind::Attempt { attempt, .. } => {
                delivery.attempt_count = attempt.number;
                delivery.history.last_attempt = position;
            }
            LogEventKind::Replayed(_) => delivery.history.replays.push(position),
            LogEventKind::Outcome(outcome) => {
                delivery.state = match outcome.state() {
                    State::Delivered => DeliveryState::Delivered { ended_at: time },
                    State::Cancelled => DeliveryState::Cancelled { ended_at: time },
                    _ => DeliveryState::DeadLettered { ended_at: time },
                };
            }
        }
    }
}

impl Reconciliation<'_> {
    /// Links each event to the previous event of its delivery that still exists.
    pub(super) fn reconcile_log(&mut self) -> Result<BTreeMap<DeliveryId, LoggedHistory>> {
        let mut histories = BTreeMap::new();
        let mut after = LogPosition::START;
        loop {
            let events = self.repository.store.read_log(after, BATCH_SIZE)?;
            if events.is_empty() {
                return Ok(histories);
            }
            for (position, mut event) in events {
                after = position;
                let metadata = &mut self.changes.metadata;
                metadata.last_delivery = metadata.last_delivery.max(event.delivery);
                let time = event.time.to_monotonic_time(metadata.clock_offset);
                let history =
                    histories.entry(event.delivery).or_insert_with(|| LoggedHistory::new(time));
                let previous = history.delivery.history.last_event;
                history.apply_event(position, &event, time);
                if event.previous != previous {
                    history.has_gap = true;
                    self.last_lost_event = self.last_lost_event.max(event.previous);
                    event.previous = previous;
                    self.changes.events.insert(position, Some(event.into()));
                }
            }
            self.commit_changes()?;
        }
    }
}
