//! Reads an inbox by cursor, for Watch and ListAttempts.

use std::sync::Arc;

use futures_util::Stream;
use hookproof_proto::{
    ValidationError,
    limits::{self, KIB},
    text::quote_text,
    v1::{self, watch_response},
};
use hookproof_runtime::virtual_time::VirtualInstant;
use prost::Message;

use super::{event::Event, event_log::EventLog, state::Inbox};
use crate::{
    error::RequestError,
    record::{EventHistory, LogEntry, LogPosition},
};

/// A body is truncated to this size unless the request sets `whole_bodies`.
pub const BODY_PREVIEW_BYTES: usize = 256 * KIB;
/// A Watch stream reads this much at a time, which bounds the memory of a client that stalls.
const WATCH_BATCH_BYTES: usize = 128 * KIB;

type EntryIterator<'a> = Box<dyn Iterator<Item = (LogPosition, &'a Event, &'a LogEntry)> + 'a>;

impl Inbox {
    pub fn format_cursor(&self, position: LogPosition) -> String {
        format!("{:08x}-{position}", self.epoch)
    }

    /// Parses the cursor in `field`. An empty cursor is the position before the first entry.
    pub fn parse_cursor(
        &self,
        field: &'static str,
        cursor: &str,
    ) -> Result<LogPosition, RequestError> {
        if cursor.is_empty() {
            return Ok(LogPosition::START);
        }
        let Some((epoch, position)) = split_cursor(cursor) else {
            let problem = format!("{} is not a cursor from this verifier", quote_text(cursor));
            return Err(ValidationError::new(field, problem).into());
        };
        if epoch != self.epoch || position > self.log.lock().index.get_last_position() {
            return Err(RequestError::ForeignCursor { field, cursor: cursor.into() });
        }
        Ok(position)
    }

    /// Iterates over the entries after `after`: of one event, or of all if `event_id` is empty.
    /// `log` is this inbox's locked log.
    pub fn iter_entries<'a>(
        &self,
        log: &'a EventLog,
        event_id: &str,
        after: LogPosition,
    ) -> Result<EntryIterator<'a>, RequestError> {
        if !event_id.is_empty() {
            log.check_retained(event_id, after)?;
            return Ok(Box::new(log.get_event(event_id).into_iter().flat_map(move |event| {
                let entries = event.history.iter_entries_after(after);
                entries.map(move |(position, entry)| (*position, event, entry))
            })));
        }
        let evicted_through = log.index.get_evicted_through();
        if after < evicted_through {
            let oldest_cursor = self.format_cursor(evicted_through);
            return Err(RequestError::LogEvicted { oldest_cursor });
        }
        Ok(Box::new(after.iter_through(log.index.get_last_position()).filter_map(|position| {
            let event = log.get_event(&log.index.get_slot(position)?.event_id)?;
            Some((position, event, event.history.get_entry(position)?))
        })))
    }

    pub fn list_attempts(
        &self,
        request: &v1::ListAttemptsRequest,
    ) -> Result<v1::ListAttemptsResponse, RequestError> {
        let mut last_position = self.parse_cursor("page_token", &request.page_token)?;
        let max_body_bytes = get_body_limit(request.whole_bodies);
        let page_size = limits::clamp_page_size(request.page_size);
        let log = self.log.lock();
        log.check_absence_provable(&request.event_id)?;
        let mut page = v1::ListAttemptsResponse::default();
        let mut page_bytes = 0;
        for (position, event, entry) in self.iter_entries(&log, &request.event_id, last_position)? {
            let LogEntry::AttemptArrived { attempt_index } = entry else { continue };
            let Some(attempt) = event.history.get_attempt(*attempt_index) else { continue };
            let attempt = attempt.to_proto(&event.id, max_body_bytes);
            page_bytes += attempt.encoded_len();
            let is_too_large = page_bytes > limits::MAX_RESPONSE_BYTES && !page.attempts.is_empty();
            if is_too_large || page.attempts.len() == page_size {
                page.next_page_token = self.format_cursor(last_position);
                break;
            }
            page.attempts.push(attempt);
            last_position = position;
        }
        Ok(page)
    }

    /// Streams history and then live entries. A stream of one event ends with its next outcome.
    pub fn watch_entries(
        self: Arc<Self>,
        request: v1::WatchRequest,
    ) -> Result<impl Stream<Item = Result<v1::WatchResponse, RequestError>>, RequestError> {
        let mut after = self.parse_cursor("after_cursor", &request.after_cursor)?;
        let mut subscription = self.subscribe_to_entries(&request.event_id);
        let mut gap_position = self.find_missed_gap(&request, after);
        let mut batch = self.read_batch(&request, &mut after)?;
        Ok(async_stream::try_stream! {
            loop {
                if batch.is_empty() {
                    if let Some(position) = gap_position {
                        let resume_cursor = self.format_cursor(after.max(position));
                        Err(RequestError::SenderGap { resume_cursor })?;
                    }
                    subscription.wait_for_entry().await?;
                }
                for message in batch {
                    let is_outcome = matches!(message.event, Some(watch_response::Event::Outcome(_)));
                    yield message;
                    if is_outcome && !request.event_id.is_empty() {
                        return;
                    }
                }
                // The flag is read first, so that the entries which precede the gap are sent.
                if subscription.has_sender_gap() {
                    gap_position = Some(self.log.lock().index.get_last_position());
                }
                batch = self.read_batch(&request, &mut after)?;
            }
        })
    }

    /// Returns the last sender gap that a stream of one event resumes across, unless that event is
    /// pending or comes from another sender. Without a cursor, the event may be newer than the gap,
    /// so a request must have preceded that gap.
    fn find_missed_gap(
        &self,
        request: &v1::WatchRequest,
        after: LogPosition,
    ) -> Option<LogPosition> {
        if request.event_id.is_empty() {
            return None;
        }
        let log = self.log.lock();
        let history = log.get_history(&request.event_id);
        let unresolved_gap =
            history.and_then(EventHistory::get_unresolved_gap).filter(|position| *position > after);
        if unresolved_gap.is_some() || request.after_cursor.is_empty() {
            return unresolved_gap;
        }
        let position = *log.index.list_gaps_after(after).last()?;
        let is_unaffected = history.is_some_and(|history| {
            history.is_from_other_sender() || history.has_unfinished_run(VirtualInstant::now())
        });
        (!is_unaffected).then_some(position)
    }

    /// Reads the next messages of a Watch stream, and advances `after` past them.
    fn read_batch(
        &self,
        request: &v1::WatchRequest,
        after: &mut LogPosition,
    ) -> Result<Vec<v1::WatchResponse>, RequestError> {
        let max_body_bytes = get_body_limit(request.whole_bodies);
        let log = self.log.lock();
        let mut batch = Vec::new();
        let mut batch_bytes = 0;
        let next_gap = log.index.list_gaps_after(*after).first().copied();
        let next_gap = next_gap.filter(|_| request.event_id.is_empty());
        let entries = self.iter_entries(&log, &request.event_id, *after)?;
        for (position, event, entry) in
            entries.take_while(|(position, ..)| next_gap.is_none_or(|gap| *position < gap))
        {
            if matches!(entry, LogEntry::OutcomeReported(reported) if reported.is_lost()) {
                if !batch.is_empty() {
                    break;
                }
                let resume_cursor = self.format_cursor(position);
                return Err(RequestError::OutcomeLost {
                    event_id: event.id.to_string(),
                    resume_cursor,
                });
            }
            *after = position;
            let Some(watch_event) = to_watch_event(event, entry, max_body_bytes) else { continue };
            let message = v1::WatchResponse {
                cursor: self.format_cursor(position),
                event_id: event.id.to_string(),
                event: Some(watch_event),
            };
            batch_bytes += size_of_val(&message) + message.encoded_len();
            batch.push(message);
            if batch_bytes > WATCH_BATCH_BYTES {
                break;
            }
        }
        match next_gap {
            Some(position) if batch.is_empty() => {
                Err(RequestError::SenderGap { resume_cursor: self.format_cursor(position) })
            }
            _ => Ok(batch),
        }
    }
}

fn get_body_limit(whole_bodies: bool) -> usize {
    if whole_bodies { usize::MAX } else { BODY_PREVIEW_BYTES }
}

/// Returns the epoch and the position in `cursor`.
fn split_cursor(cursor: &str) -> Option<(u32, LogPosition)> {
    let (epoch, position) = cursor.split_once('-')?;
    Some((u32::from_str_radix(epoch, 16).ok()?, position.parse().ok()?))
}

/// Returns `None` for an entry that Watch does not stream, or whose attempt was evicted.
fn to_watch_event(
    event: &Event,
    entry: &LogEntry,
    max_body_bytes: usize,
) -> Option<watch_response::Event> {
    match entry {
        LogEntry::AttemptArrived { attempt_index } => {
            let attempt = event.history.get_attempt(*attempt_index)?;
            Some(watch_response::Event::Attempt(attempt.to_proto(&event.id, max_body_bytes)))
        }
        LogEntry::AttemptCompleted { attempt_index } => {
            let attempt = event.history.get_attempt(*attempt_index)?;
            Some(watch_response::Event::Answered(attempt.to_answer_proto()?))
        }
        LogEntry::OutcomeReported(reported) => {
            Some(watch_response::Event::Outcome(reported.outcome.clone()))
        }
        LogEntry::AttemptReported(_) => None,
    }
}
