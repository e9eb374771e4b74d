//! A summary of each event, which follows the inboxes' logs by position. It is updated only when a
//! page is requested, so recording a request does no work for it.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use foldhash::HashMap;
use hookproof_runtime::virtual_time::VirtualInstant;
use parking_lot::MutexGuard;

use super::summary::EventSummary;
use crate::{
    inbox::{EventLog, Inbox},
    record::{EventId, LogPosition},
    state::VerifierState,
};

/// After this many events, the log's lock goes to a request that waits for it.
const EVENTS_PER_LOCK: usize = 64;

#[derive(Default)]
pub struct EventIndex {
    /// The key is the inbox's address, which `InboxIndex::inbox` keeps from being reused.
    inboxes: HashMap<usize, InboxIndex>,
}

#[derive(Default)]
pub struct InboxIndex {
    /// Weak, so that a deleted inbox frees its records at once.
    inbox: Weak<Inbox>,
    read_through: LogPosition,
    evicted_through: LogPosition,
    /// The earliest `evaluate_at` in `events`.
    evaluate_at: Option<VirtualInstant>,
    pub events: HashMap<EventId, EventSummary>,
    pub evicted_event_count: u64,
    /// The greatest `SortKey::time` that any of its events has had.
    pub last_activity: Duration,
}

pub struct IndexedInbox<'a> {
    pub inbox: Arc<Inbox>,
    pub index: &'a InboxIndex,
}

impl EventIndex {
    /// Reads what each inbox has recorded since the last call, and returns all inboxes.
    pub fn update_inboxes(&mut self, state: &VerifierState) -> Vec<IndexedInbox<'_>> {
        let inboxes = state.inboxes.list_inboxes();
        self.inboxes.retain(|_, index| index.inbox.strong_count() > 0);
        for inbox in &inboxes {
            let index = self.inboxes.entry(Arc::as_ptr(inbox).addr()).or_insert_with(|| {
                InboxIndex { inbox: Arc::downgrade(inbox), ..InboxIndex::default() }
            });
            index.read_log(inbox);
            index.evaluate_due_events(state, inbox);
        }
        let attach_index = |inbox: Arc<Inbox>| IndexedInbox {
            index: &self.inboxes[&Arc::as_ptr(&inbox).addr()],
            inbox,
        };
        inboxes.into_iter().map(attach_index).collect()
    }

    /// Frees the summaries. The next update reads each log from its start.
    pub fn release_memory(&mut self) {
        let indexes = std::mem::take(&mut self.inboxes).into_values();
        for inbox in indexes.filter_map(|index| index.inbox.upgrade()) {
            inbox.log.lock().stop_tracking_verifications();
        }
    }
}

impl InboxIndex {
    fn read_log(&mut self, inbox: &Inbox) {
        if self.events.is_empty() {
            // Growing step by step would rehash under the log's lock, and leave freed tables resident.
            let event_count = inbox.log.lock().count_events();
            self.events.reserve(event_count);
        }
        let mut log = inbox.log.lock();
        let verified_ids = log.take_verified_ids();
        // Later entries are left to the next update, so that this one ends under any load.
        let last_position = log.index.get_last_position();
        let start = self.read_through.max(log.index.get_evicted_through());
        for (count, position) in (1..).zip(start.iter_through(last_position)) {
            if let Some(slot) = log.index.get_slot(position)
                && self.events.get(&slot.event_id).is_none_or(|known| known.position < position)
            {
                self.summarize_event(inbox, &log, &slot.event_id);
            }
            yield_lock_periodically(&mut log, count);
        }
        for (count, event_id) in (1..).zip(&verified_ids) {
            self.summarize_event(inbox, &log, event_id);
            yield_lock_periodically(&mut log, count);
        }
        self.read_through = last_position;
        self.evicted_event_count = log.index.count_evicted_events();
        let evicted_through = log.index.get_evicted_through();
        drop(log);
        if evicted_through > self.evicted_through {
            self.evicted_through = evicted_through;
            self.events.retain(|_, summary| summary.position > evicted_through);
        }
    }

    fn summarize_event(&mut self, inbox: &Inbox, log: &EventLog, event_id: &EventId) {
        let event = log.get_event(event_id);
        let Some(summary) = event.and_then(|event| EventSummary::new(&inbox.name, log, event))
        else {
            return;
        };
        self.evaluate_at = self.evaluate_at.into_iter().chain(summary.evaluate_at).min();
        self.last_activity = self.last_activity.max(summary.sort_key.time);
        self.events.insert(event_id.clone(), summary);
    }

    fn evaluate_due_events(&mut self, state: &VerifierState, inbox: &Arc<Inbox>) {
        let is_due = |time: VirtualInstant| time <= VirtualInstant::now();
        if !self.evaluate_at.is_some_and(is_due) {
            return;
        }
        for (event_id, summary) in &mut self.events {
            if summary.evaluate_at.is_some_and(is_due) {
                let evaluation = summary.latest_run.evaluate_run(state, inbox, event_id);
                let verdict = evaluation.map(|evaluation| evaluation.verdict);
                summary.verdict = verdict.as_ref().map(|verdict| verdict.get_kind());
                summary.evaluate_at = verdict.and_then(|verdict| verdict.pending?.reevaluate_at);
            }
        }
        self.evaluate_at = self.events.values().filter_map(|summary| summary.evaluate_at).min();
    }
}

fn yield_lock_periodically(log: &mut MutexGuard<EventLog>, count: usize) {
    if count.is_multiple_of(EVENTS_PER_LOCK) {
        MutexGuard::bump(log);
    }
}
