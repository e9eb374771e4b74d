//! Reconciles the inboxes with the followed sender's log while that log is read from its start: on
//! the first connection, and after the sender has rejected the cursor.
//!
//! Events that are already recorded are skipped. A run that is unfinished in an inbox, but not
//! pending in the log, can never end, and is recorded as lost. If the followed sender has never
//! reported its event, the run can be another sender's, so it gets only a sender gap.

use std::time::SystemTime;

use foldhash::{HashMap, HashSet};
use hookproof_proto::v1::watch_deliveries_response::Event;
use hookproof_runtime::virtual_time::VirtualInstant;

use crate::{
    inbox::{EventLog, InboxRegistry},
    record::{Attempt, DeliveryId, EventHistory, LogPosition, OutcomeSource, SenderEvent},
};

pub struct Resync {
    /// The delivery of a request that arrived before this time was accepted before the log was read.
    pub started_at: VirtualInstant,
    /// The commit time of the newest event that was read before `started_at`.
    read_through: Option<SystemTime>,
    /// By inbox name and event id, the deliveries whose latest event in the log is no outcome.
    pending_deliveries: HashMap<String, HashMap<String, HashSet<DeliveryId>>>,
}

impl Resync {
    pub fn new(started_at: VirtualInstant, read_through: Option<SystemTime>) -> Self {
        Self { started_at, read_through, pending_deliveries: HashMap::default() }
    }

    /// Tracks `event`, which is addressed to the event `event_id` of the inbox that owns `log`.
    /// Returns whether it has yet to be recorded.
    pub fn track_event(
        &mut self,
        inbox_name: &str,
        log: &mut EventLog,
        event_id: &str,
        event: &SenderEvent,
    ) -> bool {
        let history = log.get_history(event_id);
        let is_new = !history.is_some_and(|history| is_recorded(history, event))
            && !self.may_be_evicted(log, event_id, event);
        // The log is in order, so an unfinished run that has not appeared before a later delivery
        // is lost. It must end here, or that delivery's outcome would be taken for its own.
        let is_superseded = matches!(event.kind, Event::Accepted(_))
            && !self.is_pending(inbox_name, event_id)
            && history.is_some_and(|history| has_run_before_acceptance(history, event));
        if is_superseded {
            log.record_lost_outcome(event_id, VirtualInstant::now());
        }

        // An attempt that never reached the inbox creates its event when its report is recorded.
        let creates_event = is_new && matches!(event.kind, Event::Attempt(_));
        if matches!(event.kind, Event::Outcome(_)) {
            let events = self.pending_deliveries.get_mut(inbox_name);
            if let Some(deliveries) = events.and_then(|events| events.get_mut(event_id)) {
                deliveries.remove(&event.delivery_id);
            }
        } else if creates_event
            || log.get_event(event_id).is_some()
            || log.index.has_subscriber(event_id)
        {
            let events = self.pending_deliveries.entry(inbox_name.into()).or_default();
            events.entry(event_id.into()).or_default().insert(event.delivery_id.clone());
        }
        is_new
    }

    /// Records the lost outcomes, once the log has been read to its end. The sender may also have
    /// lost deliveries that left no record here. Subscriptions that were opened before `gap_time`
    /// are notified of that, unless their event is pending or comes from another sender.
    pub fn record_losses(self, inboxes: &InboxRegistry, gap_time: Option<VirtualInstant>) {
        for inbox in inboxes.list_inboxes() {
            let mut log = inbox.log.lock();
            let (mut lost_event_ids, mut unreported_event_ids) = (Vec::new(), HashSet::default());
            for event in log
                .iter_events()
                .filter(|event| event.history.has_unfinished_run(self.started_at))
                .filter(|event| !self.is_pending(&inbox.name, &event.id))
            {
                if event.history.is_reported_by_followed_sender() {
                    lost_event_ids.push(event.id.clone());
                } else if event.history.get_unresolved_gap().is_none() {
                    unreported_event_ids.insert(event.id.clone());
                }
            }
            for event_id in lost_event_ids {
                log.record_lost_outcome(&event_id, VirtualInstant::now());
            }
            let predates_gap =
                gap_time.is_some_and(|time| inbox.created_at + time.elapsed() <= SystemTime::now());
            if predates_gap || !unreported_event_ids.is_empty() {
                log.record_sender_gap(&unreported_event_ids, VirtualInstant::now());
            }
            if let Some(gap_time) = gap_time {
                log.index.report_gap(gap_time, |event_id| {
                    !self.is_pending(&inbox.name, event_id)
                        && !log
                            .get_history(event_id)
                            .is_some_and(EventHistory::is_from_other_sender)
                });
            }
            // These requests may have been lost later than `gap_time`, so every subscription is notified.
            log.index.report_gap(VirtualInstant::now(), |event_id| {
                unreported_event_ids.contains(event_id)
            });
        }
        inboxes.enforce_memory_budget();
    }

    fn is_pending(&self, inbox_name: &str, event_id: &str) -> bool {
        let events = self.pending_deliveries.get(inbox_name);
        events.and_then(|events| events.get(event_id)).is_some_and(|ids| !ids.is_empty())
    }

    /// Whether `event` was read before, and its entry may since have been evicted.
    fn may_be_evicted(&self, log: &EventLog, event_id: &str, event: &SenderEvent) -> bool {
        let evicted_through = match log.get_event(event_id) {
            Some(_) => log.get_evicted_through(event_id),
            None => log.index.get_evicted_through(),
        };
        evicted_through > LogPosition::START && Some(event.time) <= self.read_through
    }
}

/// Whether `history` has an unfinished run of a delivery older than the one that `event` accepts.
fn has_run_before_acceptance(history: &EventHistory, event: &SenderEvent) -> bool {
    if let Some(report) = history.get_unfinished_report() {
        return report.delivery_id != event.delivery_id && report.started_at < Some(event.time);
    }
    if history.iter_reported_attempts().any(|(_, report)| report.delivery_id == event.delivery_id) {
        return false;
    }
    // A delivery's first attempt has number 1, so any request before that is another delivery's.
    let end = history.iter_outcomes().next_back().map_or(LogPosition::START, |(end, _)| end);
    let requests = history.attempts.iter().filter(|attempt| attempt.position > end);
    requests.filter_map(Attempt::get_sender_number).skip(1).any(|number| number == 1)
}

/// A restored store reuses attempt and run numbers, so events are compared by their times too.
fn is_recorded(history: &EventHistory, event: &SenderEvent) -> bool {
    let mut reports = history
        .iter_reported_attempts()
        .map(|(_, report)| report)
        .filter(|report| report.delivery_id == event.delivery_id);
    let mut outcomes = history.iter_outcomes().filter_map(|(_, reported)| match &reported.source {
        OutcomeSource::Sender { delivery_id, time } if *delivery_id == event.delivery_id => {
            Some((reported.outcome.run, *time))
        }
        _ => None,
    });
    match &event.kind {
        Event::Attempt(attempt) => reports.any(|report| report.is_same_attempt(attempt)),
        Event::Outcome(outcome) => outcomes.any(|recorded| recorded == (outcome.run, event.time)),
        // A replay has no entry, but the reports that follow it do.
        Event::Replayed(_) => {
            reports.any(|report| report.started_at >= Some(event.time))
                || outcomes.any(|(_, time)| time > event.time)
        }
        Event::Accepted(_) | Event::Checkpoint(_) => false,
    }
}
