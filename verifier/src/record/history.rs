//! Everything that has been recorded for one event.

use std::{collections::VecDeque, sync::Arc};

use hookproof_runtime::virtual_time::VirtualInstant;

use super::{
    attempt::Attempt,
    position::LogPosition,
    sender_report::{ReportedAttempt, ReportedOutcome},
};

/// An attempt index counts all attempts of the event from 0, including the evicted ones.
#[derive(Clone)]
pub enum LogEntry {
    AttemptArrived { attempt_index: u64 },
    AttemptCompleted { attempt_index: u64 },
    AttemptReported(Arc<ReportedAttempt>),
    OutcomeReported(Arc<ReportedOutcome>),
}

pub struct EventHistory {
    pub attempts: VecDeque<Attempt>,
    pub evicted_attempt_count: u64,
    /// In ascending order of position.
    pub entries: VecDeque<(LogPosition, LogEntry)>,
    /// The end of the log when the followed sender last reported a replay of this event.
    pub last_replay_position: LogPosition,
    /// The last sender gap in which the followed sender may have lost this event without reporting it.
    pub gap_position: LogPosition,
}

impl EventHistory {
    /// Reserves the exact capacity for one attempt, since most events never have a second.
    pub fn new() -> Self {
        Self {
            attempts: VecDeque::with_capacity(1),
            evicted_attempt_count: 0,
            entries: VecDeque::with_capacity(2),
            last_replay_position: LogPosition::START,
            gap_position: LogPosition::START,
        }
    }

    /// Appends `attempt`, and returns its attempt index.
    pub fn push_attempt(&mut self, attempt: Attempt) -> u64 {
        let attempt_index = self.evicted_attempt_count + self.attempts.len() as u64;
        self.attempts.push_back(attempt);
        attempt_index
    }

    pub fn get_attempt(&self, attempt_index: u64) -> Option<&Attempt> {
        self.attempts.get(attempt_index.checked_sub(self.evicted_attempt_count)? as usize)
    }

    pub fn get_attempt_mut(&mut self, attempt_index: u64) -> Option<&mut Attempt> {
        self.attempts.get_mut(attempt_index.checked_sub(self.evicted_attempt_count)? as usize)
    }

    pub fn get_entry(&self, position: LogPosition) -> Option<&LogEntry> {
        let index = self.entries.binary_search_by_key(&position, |(position, _)| *position).ok()?;
        Some(&self.entries[index].1)
    }

    pub fn get_last_entry_position(&self) -> Option<LogPosition> {
        self.entries.back().map(|(position, _)| *position)
    }

    pub fn iter_entries_after(
        &self,
        after: LogPosition,
    ) -> impl Iterator<Item = &(LogPosition, LogEntry)> {
        self.entries.range(self.entries.partition_point(|(position, _)| *position <= after)..)
    }

    pub fn iter_reported_attempts(
        &self,
    ) -> impl DoubleEndedIterator<Item = (LogPosition, &Arc<ReportedAttempt>)> {
        self.entries.iter().filter_map(|(position, entry)| match entry {
            LogEntry::AttemptReported(reported) => Some((*position, reported)),
            _ => None,
        })
    }

    pub fn has_reported_attempt(&self) -> bool {
        self.iter_reported_attempts().next().is_some()
    }

    /// Whether the followed sender has reported an attempt, a replay or an outcome. A request does
    /// not prove its origin, because any sender can set `x-event-id` and `x-attempt`.
    pub fn is_reported_by_followed_sender(&self) -> bool {
        self.has_reported_attempt()
            || self.last_replay_position > LogPosition::START
            || self
                .iter_outcomes()
                .any(|(_, reported)| reported.is_from_followed_sender() && !reported.is_lost())
    }

    /// Returns `gap_position`, unless a later request or report shows that the run continued.
    pub fn get_unresolved_gap(&self) -> Option<LogPosition> {
        let mut later_entries = self.iter_entries_after(self.gap_position);
        (self.gap_position > LogPosition::START
            && later_entries.all(|(_, entry)| matches!(entry, LogEntry::AttemptCompleted { .. })))
        .then_some(self.gap_position)
    }

    /// Whether the latest request lacks the headers that Hookproof's sender sets.
    pub fn is_from_other_sender(&self) -> bool {
        self.attempts.back().is_some_and(|last| last.get_sender_number().is_none())
    }

    /// Returns the followed sender's latest report, unless an outcome follows it.
    pub fn get_unfinished_report(&self) -> Option<&Arc<ReportedAttempt>> {
        let (position, report) = self.iter_reported_attempts().next_back()?;
        let last_outcome = self.iter_outcomes().next_back();
        last_outcome.is_none_or(|(end, _)| end < position).then_some(report)
    }

    /// Whether a run of the followed sender has no outcome, according to that sender's reports and
    /// to the requests that arrived before `arrived_before`.
    pub fn has_unfinished_run(&self, arrived_before: VirtualInstant) -> bool {
        let last_outcome = self.iter_outcomes().next_back();
        let end = last_outcome.map_or(LogPosition::START, |(position, _)| position);
        if self.get_unfinished_report().is_some() || self.last_replay_position > end {
            return true;
        }
        let last_request = self.attempts.iter().rfind(|last| last.arrived_at < arrived_before);
        let Some(last_request) = last_request else { return false };
        let Some(number) = last_request.get_sender_number() else { return false };
        // A replay's request can arrive before the outcome of the previous run.
        let last_report = self.iter_reported_attempts().next_back();
        last_request.position > end
            || last_outcome.zip(last_report).is_some_and(|((_, outcome), (_, report))| {
                outcome.is_of_delivery(&report.delivery_id) && number > report.number
            })
    }

    pub fn iter_outcomes(
        &self,
    ) -> impl DoubleEndedIterator<Item = (LogPosition, &Arc<ReportedOutcome>)> {
        self.entries.iter().filter_map(|(position, entry)| match entry {
            LogEntry::OutcomeReported(reported) => Some((*position, reported)),
            _ => None,
        })
    }
}
