//! The in-memory log of one inbox, and every write to it.

use std::{collections::VecDeque, sync::Arc, time::SystemTime};

use foldhash::{HashMap, HashSet};
use hookproof_proto::v1::{Fault, Outcome};
use hookproof_runtime::virtual_time::VirtualInstant;

use super::{
    event::{ALIAS_BYTES, EVENT_BYTES, Event},
    log_index::LogIndex,
    script::{Script, Step},
    tombstones::Tombstones,
    verifications::Verification,
};
use crate::{
    error::RequestError,
    memory::{MemoryPool, MemoryReservation, MemoryTracker},
    record::{
        Attempt, Disposition, EventHistory, EventId, LogEntry, LogPosition, OutcomeSource,
        RecordedResponse, RedirectTarget, ReportedAttempt, ReportedOutcome,
    },
};

const SCRIPT_RESTART_WARNING: &str = "this inbox has dropped old events to stay within \
    --max-memory; if this is a retry of one, its script has started again";
const NOT_FORWARDED_WARNING: &str =
    "not forwarded: the inbox has a forward_url, but no step of this event's script has forward";

/// Identifies a recorded attempt.
#[derive(Clone)]
pub struct AttemptHandle {
    pub(super) event_id: EventId,
    pub(super) attempt_index: u64,
}

pub struct RecordedArrival {
    pub handle: AttemptHandle,
    /// 0 unless the attempt is scripted.
    pub attempt_number: u32,
    /// `None` unless the attempt is scripted.
    pub step: Option<Arc<Step>>,
}

pub struct EventLog {
    /// The script of a new event when `queued_scripts` is empty.
    pub default_script: Arc<Script>,
    /// Each applies to one new event.
    queued_scripts: VecDeque<Arc<Script>>,
    /// The number of events that have had a scripted attempt.
    started_event_count: u64,
    request_count: u64,
    /// See `take_verified_ids`.
    verified_ids: Option<Vec<EventId>>,
    pub index: LogIndex,
    pub(super) events: HashMap<EventId, Box<Event>>,
    /// Maps the followed sender's event ids to this inbox's, where the two differ.
    pub(super) aliases: HashMap<EventId, EventId>,
    /// The attempts that were redirected, oldest first.
    pub(super) pending_redirects: VecDeque<(RedirectTarget, AttemptHandle)>,
    pub(super) tombstones: Tombstones,
    pub(super) bodies_evicted_through: LogPosition,
    pub(super) body_reservation: MemoryReservation,
}

impl EventLog {
    pub(super) fn new(default_script: Arc<Script>, memory: &Arc<MemoryTracker>) -> Self {
        Self {
            default_script,
            queued_scripts: VecDeque::new(),
            started_event_count: 0,
            request_count: 0,
            verified_ids: None,
            index: LogIndex::new(memory.create_reservation(MemoryPool::Events)),
            events: HashMap::default(),
            aliases: HashMap::default(),
            pending_redirects: VecDeque::new(),
            tombstones: Tombstones::new(memory),
            bodies_evicted_through: LogPosition::START,
            body_reservation: memory.create_reservation(MemoryPool::Bodies),
        }
    }

    pub fn get_event(&self, event_id: &str) -> Option<&Event> {
        self.events.get(event_id).map(Box::as_ref)
    }

    pub fn get_history(&self, event_id: &str) -> Option<&EventHistory> {
        self.get_event(event_id).map(|event| &event.history)
    }

    pub fn has_scripted_attempt(&self, event_id: &str) -> bool {
        self.get_event(event_id).is_some_and(|event| event.progress.last_attempt_number > 0)
    }

    pub fn iter_events(&self) -> impl Iterator<Item = &Event> {
        self.events.values().map(Box::as_ref)
    }

    pub fn count_events(&self) -> usize {
        self.events.len()
    }

    /// Counts the events that have had a scripted attempt, including evicted ones.
    pub fn count_started_events(&self) -> u64 {
        self.started_event_count
    }

    /// Counts every recorded request, including evicted ones.
    pub fn count_requests(&self) -> u64 {
        self.request_count
    }

    /// Returns this inbox's id for an event of the followed sender.
    pub fn resolve_alias<'a>(&'a self, sender_event_id: &'a str) -> &'a str {
        self.aliases.get(sender_event_id).map_or(sender_event_id, |event_id| event_id)
    }

    /// Returns the position of the event's last evicted entry.
    pub fn get_evicted_through(&self, event_id: &str) -> LogPosition {
        let progress = match self.get_event(event_id) {
            Some(event) => Some(&event.progress),
            None => self.tombstones.get_progress(event_id),
        };
        progress.map_or(LogPosition::START, |progress| progress.evicted_through)
    }

    /// Returns the number of attempts that the event had when it was last evicted as a whole.
    pub fn count_tombstone_attempts(&self, event_id: &str) -> Option<u32> {
        let progress = self.tombstones.get_progress(event_id)?;
        (progress.evicted_through > LogPosition::START).then_some(progress.last_attempt_number)
    }

    /// Fails if an entry of the event after the position `after` has been evicted.
    pub fn check_retained(&self, event_id: &str, after: LogPosition) -> Result<(), RequestError> {
        if after < self.get_evicted_through(event_id) {
            return Err(RequestError::EventEvicted { event_id: event_id.into() });
        }
        Ok(())
    }

    /// Whether entries of the event after the position `after` may have been evicted together with
    /// its tombstone, which `check_retained` cannot detect. False for an empty `event_id`.
    pub fn may_have_lost_entries(&self, event_id: &str, after: LogPosition) -> bool {
        !event_id.is_empty()
            && self.get_evicted_through(event_id) == LogPosition::START
            && self.tombstones.may_have_dropped(event_id, after)
    }

    /// Fails for an unknown event whose tombstone may have been dropped, since the log then cannot
    /// prove that the event never arrived. An empty `event_id` always passes.
    pub fn check_absence_provable(&self, event_id: &str) -> Result<(), RequestError> {
        if !self.events.contains_key(event_id)
            && self.may_have_lost_entries(event_id, LogPosition::START)
        {
            return Err(RequestError::EventEvicted { event_id: event_id.into() });
        }
        Ok(())
    }

    pub fn set_event_script(&mut self, event_id: &str, script: Arc<Script>, now: VirtualInstant) {
        let event =
            get_or_insert_event(&mut self.events, &mut self.index, &self.tombstones, event_id);
        event.progress.script = Some(script);
        event.progress.used_step_count = 0;
        self.index.touch_event(event, now);
    }

    /// Returns the number of the event that will use the script.
    pub fn queue_script(&mut self, script: Arc<Script>) -> u64 {
        self.queued_scripts.push_back(script);
        self.started_event_count + self.queued_scripts.len() as u64
    }

    /// Records an attempt. A scripted one gets its number and its step.
    pub fn record_arrival(&mut self, event_id: &str, mut attempt: Attempt) -> RecordedArrival {
        self.request_count += 1;
        self.body_reservation.add_bytes(attempt.request.body.len());
        let event =
            get_or_insert_event(&mut self.events, &mut self.index, &self.tombstones, event_id);
        let step = attempt.is_scripted().then(|| {
            event.progress.take_next_step(|| {
                self.queued_scripts.pop_front().unwrap_or_else(|| self.default_script.clone())
            })
        });
        if let Some(step) = &step {
            attempt.number = event.progress.last_attempt_number;
            if event.progress.script.as_ref().is_some_and(|script| script.ignores_forward_url) {
                attempt.detail = NOT_FORWARDED_WARNING.into();
            }
            attempt.has_hang_fault = step.fault == Fault::Hang;
            attempt.gap = event
                .history
                .attempts
                .iter()
                .rfind(|previous| previous.is_scripted())
                .and_then(|previous| previous.response.as_ref())
                .map(|response| attempt.arrived_at - response.get_gap_start());
        }
        if attempt.number == 1 {
            self.started_event_count += 1;
            if self.tombstones.has_dropped_progress {
                attempt.detail = SCRIPT_RESTART_WARNING.into();
            }
        }
        attempt.position = self.index.get_last_position() + 1;
        if attempt.disposition != Disposition::Unmatched {
            event.first_position.get_or_insert(attempt.position);
        }

        let attempt_number = attempt.number;
        let arrived_at = attempt.arrived_at;
        self.index.reserve_bytes(event, attempt.estimate_size());
        let attempt_index = event.history.push_attempt(attempt);
        event.open_attempt_count += 1;
        self.index.append_entry(event, LogEntry::AttemptArrived { attempt_index }, arrived_at);
        let handle = AttemptHandle { event_id: event.id.clone(), attempt_index };
        RecordedArrival { handle, attempt_number, step }
    }

    /// Records that the followed sender knows the event `event_id` as `sender_event_id`.
    pub fn record_alias(&mut self, sender_event_id: &str, event_id: &str, now: VirtualInstant) {
        if self.aliases.get(sender_event_id).is_some_and(|existing| **existing == *event_id) {
            return;
        }
        // Reports of attempts that never connected were recorded under the sender's id.
        let earlier_reports: Vec<_> = match self.get_history(sender_event_id) {
            Some(history) if history.attempts.is_empty() => {
                history.iter_reported_attempts().map(|(_, reported)| reported.clone()).collect()
            }
            _ => Vec::new(),
        };
        let event =
            get_or_insert_event(&mut self.events, &mut self.index, &self.tombstones, event_id);
        for reported in earlier_reports {
            self.index.append_entry(event, LogEntry::AttemptReported(reported), now);
        }
        let alias = EventId::from(sender_event_id);
        if let Some(previous_alias) = event.alias.replace(alias.clone()) {
            self.aliases.remove(&previous_alias);
        } else {
            self.index.reserve_bytes(event, ALIAS_BYTES + sender_event_id.len());
        }
        self.aliases.insert(alias, event.id.clone());
    }

    /// Records the status from `forward_url`, or the reason why there is none.
    pub fn record_forward_result(&mut self, handle: &AttemptHandle, result: Result<u16, String>) {
        let Some(event) = self.events.get_mut(&handle.event_id) else { return };
        let Some(attempt) = event.history.get_attempt_mut(handle.attempt_index) else { return };
        match result {
            Ok(status) => attempt.forwarded_status = status,
            Err(cause) => {
                let prefix = format!("forwarding failed: {cause} ");
                attempt.detail = format!("{prefix}{}", attempt.detail).trim_end().to_owned().into();
                self.index.reserve_bytes(event, prefix.len());
            }
        }
    }

    /// Records the response that is about to be written. That completes the attempt, unless the
    /// body `is_streaming`.
    pub fn record_response(
        &mut self,
        handle: &AttemptHandle,
        response: RecordedResponse,
        is_streaming: bool,
    ) {
        let Some(event) = self.events.get_mut(&handle.event_id) else { return };
        let Some(attempt) = event.history.get_attempt_mut(handle.attempt_index) else { return };
        if attempt.is_complete {
            return;
        }
        let now = response.started_at;
        attempt.response = Some(response);
        if !is_streaming {
            self.index.complete_attempt(event, handle.attempt_index, now, false);
        }
    }

    /// Records when the response was flushed to the socket.
    pub fn record_flush(&mut self, handle: &AttemptHandle, now: VirtualInstant) {
        if let Some(event) = self.events.get_mut(&handle.event_id)
            && let Some(attempt) = event.history.get_attempt_mut(handle.attempt_index)
            && let Some(response) = &mut attempt.response
        {
            response.finished_at = now;
        }
    }

    /// Has no effect on an attempt that is already complete.
    pub fn complete_attempt(
        &mut self,
        handle: &AttemptHandle,
        now: VirtualInstant,
        is_abandoned: bool,
    ) {
        if let Some(event) = self.events.get_mut(&handle.event_id) {
            self.index.complete_attempt(event, handle.attempt_index, now, is_abandoned);
        }
    }

    pub fn record_reported_attempt(
        &mut self,
        event_id: &str,
        mut reported: ReportedAttempt,
        now: VirtualInstant,
    ) {
        let event =
            get_or_insert_event(&mut self.events, &mut self.index, &self.tombstones, event_id);
        let last_report = event.history.iter_reported_attempts().next_back();
        let last_report_position = last_report.map_or(LogPosition::START, |(position, _)| position);
        reported.follows_replay = event.history.last_replay_position > last_report_position;
        self.index.append_entry(event, LogEntry::AttemptReported(Arc::new(reported)), now);
    }

    pub fn record_replay(&mut self, event_id: &str, now: VirtualInstant) {
        let event =
            get_or_insert_event(&mut self.events, &mut self.index, &self.tombstones, event_id);
        self.index.touch_event(event, now);
        event.history.last_replay_position = event.last_position;
    }

    /// Completes the run's open attempts as abandoned, and then records its outcome.
    pub fn record_outcome(
        &mut self,
        event_id: &str,
        reported: ReportedOutcome,
        now: VirtualInstant,
    ) {
        let event =
            get_or_insert_event(&mut self.events, &mut self.index, &self.tombstones, event_id);
        let is_followed = reported.is_from_followed_sender();
        for attempt_index in list_abandoned_attempts(&event.history, is_followed) {
            self.index.complete_attempt(event, attempt_index, now, true);
        }
        self.index.append_entry(event, LogEntry::OutcomeReported(Arc::new(reported)), now);
        event.first_position.get_or_insert(event.last_position);
    }

    /// Ends the event's current run, whose outcome the followed sender can no longer report.
    pub fn record_lost_outcome(&mut self, event_id: &str, now: VirtualInstant) {
        let event =
            get_or_insert_event(&mut self.events, &mut self.index, &self.tombstones, event_id);
        let history = &event.history;
        let last_outcome = history.iter_outcomes().next_back();
        let run = match history.get_unfinished_report() {
            Some(report) => report.run,
            None => last_outcome.map_or(1, |(_, last)| last.outcome.run.saturating_add(1)),
        };
        let outcome = Outcome { run, ..Default::default() };
        let source = OutcomeSource::Lost { detected_at: SystemTime::now() };
        self.record_outcome(event_id, ReportedOutcome { outcome, source }, now);
    }

    /// Appends a sender gap, in which the runs of `event_ids` may have been lost.
    pub fn record_sender_gap(&mut self, event_ids: &HashSet<EventId>, now: VirtualInstant) {
        self.index.append_gap(now);
        for event_id in event_ids {
            if let Some(event) = self.events.get_mut(event_id) {
                event.history.gap_position = self.index.get_last_position();
            }
        }
    }

    pub fn record_verification(&mut self, event_id: &str, verification: Verification) {
        let Some(event) = self.events.get_mut(event_id) else { return };
        let verifications = event.verifications.get_or_insert_default();
        let previous_size = verifications.estimate_size();
        verifications.insert_verification(verification);
        let size = verifications.estimate_size();
        self.index.reserve_bytes(event, size);
        self.index.release_bytes(event, previous_size);
        if let Some(verified_ids) = &mut self.verified_ids {
            verified_ids.push(event.id.clone());
        }
    }

    /// Returns the events that were verified since the previous call. A verification has no log
    /// position, so they are tracked from the first call until `stop_tracking_verifications`.
    pub fn take_verified_ids(&mut self) -> Vec<EventId> {
        self.verified_ids.replace(Vec::new()).unwrap_or_default()
    }

    pub fn stop_tracking_verifications(&mut self) {
        self.verified_ids = None;
    }
}

/// The caller must give a new event a slot in `index`, or it is never evicted.
fn get_or_insert_event<'a>(
    events: &'a mut HashMap<EventId, Box<Event>>,
    index: &mut LogIndex,
    tombstones: &Tombstones,
    event_id: &str,
) -> &'a mut Event {
    // The entry API would allocate a key for every lookup.
    if !events.contains_key(event_id) {
        let progress = tombstones.get_progress(event_id).cloned().unwrap_or_default();
        if progress.evicted_through > LogPosition::START {
            index.evicted_event_count = index.evicted_event_count.saturating_sub(1);
        }
        let mut event = Box::new(Event::new(event_id, progress));
        index.reserve_bytes(&mut event, EVENT_BYTES + event_id.len());
        events.insert(event.id.clone(), event);
    }
    events.get_mut(event_id).expect("the event exists or was just inserted")
}

/// Returns the indexes of the open attempts of a run that has just ended. A replay's first
/// request can arrive before that outcome, so a followed run includes only the reported numbers.
fn list_abandoned_attempts(history: &EventHistory, is_followed: bool) -> Vec<u64> {
    let last_reported_number =
        history.iter_reported_attempts().next_back().map(|(_, reported)| reported.number);
    (history.evicted_attempt_count..)
        .zip(&history.attempts)
        .filter(|(_, attempt)| {
            !attempt.is_complete
                && (!is_followed || attempt.request.parse_attempt_header() <= last_reported_number)
        })
        .map(|(attempt_index, _)| attempt_index)
        .collect()
}
