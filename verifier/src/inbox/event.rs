//! One event of an inbox: its history, its progress through its script, and its memory use.

use std::sync::Arc;

use super::{
    script::{Script, Step},
    verifications::{Verification, Verifications},
};
use crate::record::{EventHistory, EventId, LogEntry, LogPosition};

/// Estimated sizes in memory, including the spare capacity of the containers.
pub const EVENT_BYTES: usize = size_of::<Event>() + 160;
pub const ALIAS_BYTES: usize = 192;
const ENTRY_BYTES: usize = 2 * size_of::<(LogPosition, LogEntry)>();
const SENDER_REPORT_BYTES: usize = 192;

/// An event that is never idle loses its oldest entries once it has more than this many.
const MAX_PROTECTED_ENTRIES: usize = 1000;

/// The part of an event that survives its eviction, so that a later retry continues the script.
#[derive(Clone, Default)]
pub struct EventProgress {
    /// `None` until SetScript names the event, or its first scripted attempt arrives.
    pub script: Option<Arc<Script>>,
    /// The number of attempts that `script` has responded to.
    pub used_step_count: u32,
    pub last_attempt_number: u32,
    /// The event's entries up to and including this position have been evicted.
    pub evicted_through: LogPosition,
}

impl EventProgress {
    /// Numbers a new attempt and returns its step. `assign_script` runs if there is no script yet.
    pub fn take_next_step(&mut self, assign_script: impl FnOnce() -> Arc<Script>) -> Arc<Step> {
        let script = self.script.get_or_insert_with(assign_script);
        let step = script.get_step(self.used_step_count).clone();
        self.used_step_count = self.used_step_count.saturating_add(1);
        self.last_attempt_number = self.last_attempt_number.saturating_add(1);
        step
    }
}

pub struct Event {
    pub id: EventId,
    pub history: EventHistory,
    /// The position of its first outcome, or of its first attempt that satisfied `match`.
    pub first_position: Option<LogPosition>,
    /// The position of its last use, which decides when it is evicted.
    pub last_position: LogPosition,
    /// Boxed, because most events are never verified.
    pub(super) verifications: Option<Box<Verifications>>,
    pub(super) progress: EventProgress,
    pub(super) open_attempt_count: u32,
    /// Its share of the log's memory reservation, without bodies.
    pub(super) reserved_bytes: usize,
    /// The followed sender's id for this event, if it differs from `id`.
    pub(super) alias: Option<EventId>,
}

impl Event {
    /// `progress` is that of the event's tombstone if it was evicted, or else the default.
    pub(super) fn new(id: &str, progress: EventProgress) -> Self {
        let has_evicted_entries = progress.evicted_through > LogPosition::START;
        Self {
            id: id.into(),
            history: EventHistory::new(),
            first_position: has_evicted_entries.then_some(progress.evicted_through),
            last_position: LogPosition::START,
            verifications: None,
            progress,
            open_attempt_count: 0,
            reserved_bytes: 0,
            alias: None,
        }
    }

    /// Iterates over the event's retained Verify calls, newest first.
    pub fn iter_verifications(&self) -> impl Iterator<Item = &Arc<Verification>> {
        self.verifications.iter().flat_map(|verifications| verifications.iter_newest_first())
    }

    /// Returns the followed sender's id for this event, if it differs from `id`.
    pub fn get_alias(&self) -> Option<&str> {
        self.alias.as_deref()
    }

    /// Counts the evicted requests. Of those that preceded a tombstone, only the ones that used a
    /// step are known.
    pub fn count_evicted_requests(&self) -> u64 {
        let first_scripted = self.history.attempts.iter().find(|attempt| attempt.is_scripted());
        let scripted_count =
            first_scripted.map_or(self.progress.last_attempt_number, |first| first.number - 1);
        self.history.evicted_attempt_count.max(scripted_count.into())
    }

    /// Frees the body of the attempt at `position`, if there is one, and returns its size.
    pub(super) fn evict_body(&mut self, position: LogPosition) -> usize {
        let Some(&LogEntry::AttemptArrived { attempt_index }) = self.history.get_entry(position)
        else {
            return 0;
        };
        let attempt = self.history.get_attempt_mut(attempt_index);
        attempt.map_or(0, |attempt| std::mem::take(&mut attempt.request.body).len())
    }

    /// Evicts entries up to `last_position` while the event has more than `MAX_PROTECTED_ENTRIES`.
    /// Returns the number of bytes freed.
    pub(super) fn evict_excess_entries(&mut self, last_position: LogPosition) -> usize {
        let history = &mut self.history;
        let mut freed_bytes = 0;
        while history.entries.len() > MAX_PROTECTED_ENTRIES
            && let Some((position, entry)) =
                history.entries.pop_front_if(|(position, _)| *position <= last_position)
        {
            freed_bytes += estimate_entry_size(&entry);
            if let Some(attempt) = history.attempts.pop_front_if(|first| first.position == position)
            {
                freed_bytes += attempt.estimate_size();
                history.evicted_attempt_count += 1;
                if !attempt.is_complete {
                    self.open_attempt_count -= 1;
                }
            }
            self.progress.evicted_through = position;
        }
        self.reserved_bytes -= freed_bytes;
        freed_bytes
    }
}

pub fn estimate_entry_size(entry: &LogEntry) -> usize {
    let payload_size = match entry {
        LogEntry::AttemptArrived { .. } | LogEntry::AttemptCompleted { .. } => 0,
        LogEntry::AttemptReported(_) => SENDER_REPORT_BYTES,
        LogEntry::OutcomeReported(reported) => SENDER_REPORT_BYTES + reported.outcome.detail.len(),
    };
    ENTRY_BYTES + payload_size
}
