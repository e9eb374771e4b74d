//! The steps of one MatchEvents call.

use std::{sync::Arc, time::Duration};

use hookproof_proto::{time, v1};
use hookproof_runtime::virtual_time::VirtualInstant;
use tokio::task::spawn_blocking;

use super::{
    matcher::RequestMatcher,
    tally::{Tally, WaitSummary},
};
use crate::{
    config::DEFAULT_CALL_TIMEOUT,
    diagnosis::diagnose_absence,
    error::RequestError,
    inbox::Inbox,
    record::{Attempt, EventId, LogEntry, LogPosition},
    state::VerifierState,
};

const DEFAULT_QUIET_PERIOD: Duration = Duration::from_millis(500);
const PENDING_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The number of requests that are copied under one acquisition of the log's lock.
const BATCH_SIZE: usize = 256;

pub async fn match_events(
    state: &VerifierState,
    request: v1::MatchEventsRequest,
) -> Result<v1::MatchEventsResponse, RequestError> {
    let started_at = VirtualInstant::now();
    let inbox = state.inboxes.get_inbox(&request.inbox)?;
    let mut after = inbox.parse_cursor("after_cursor", &request.after_cursor)?;
    let deadline = started_at
        + time::from_positive_proto_or("timeout", request.timeout, DEFAULT_CALL_TIMEOUT)?;
    let quiet_period = time::from_optional_proto("quiet_period", request.quiet_period)?
        .unwrap_or(DEFAULT_QUIET_PERIOD);
    let max_payload = state.inboxes.limits.max_payload;
    let matcher =
        RequestMatcher::new(&request.matcher.unwrap_or_default(), &inbox.name, max_payload)
            .map_err(|error| error.nest_in("matcher"))?;
    let event_id = request.event_id;
    let mut tally = Tally::new(matcher, event_id.clone(), request.count);

    let mut subscription = inbox.subscribe_to_entries(&event_id);
    let mut quiet_deadline = None;
    let mut pending_event_id;
    loop {
        // Both precede the scan, so that the scan includes every request that arrived by then.
        let now = VirtualInstant::now();
        let is_quiet_period_over = quiet_deadline.is_some_and(|deadline| now >= deadline);
        pending_event_id = match &state.sender_watcher {
            Some(watcher) if is_quiet_period_over => {
                watcher.find_unreceived_event(&inbox, &event_id).await
            }
            _ => None,
        };
        tally = scan_requests(&inbox, &event_id, &mut after, tally).await?;
        let wake_at = if tally.is_final() {
            break;
        } else if tally.has_too_few_matches() {
            if now >= deadline {
                break;
            }
            deadline
        } else if !is_quiet_period_over {
            *quiet_deadline.get_or_insert(VirtualInstant::now() + quiet_period)
        } else if pending_event_id.is_some() && now < deadline {
            deadline.min(now + PENDING_POLL_INTERVAL)
        } else {
            break;
        };
        subscription.wait_for_entry_until(wake_at).await?;
    }

    let elapsed = time::format(started_at.elapsed());
    let mut notes = Vec::new();
    if tally.needs_diagnosis() {
        if inbox.log.lock().count_requests() == 0 {
            notes.push("no request has reached this inbox".into());
        }
        notes.extend(diagnose_absence(state, &inbox, &event_id).await);
    }
    let wait = WaitSummary { inbox_name: inbox.name.clone(), elapsed, pending_event_id, notes };
    Ok(v1::MatchEventsResponse {
        cursor: inbox.format_cursor(after),
        ..tally.build_response(&wait)
    })
}

/// Adds to `tally` the requests from `after` to the current end of the log, and advances `after`.
async fn scan_requests(
    inbox: &Arc<Inbox>,
    event_id: &str,
    after: &mut LogPosition,
    mut tally: Tally,
) -> Result<Tally, RequestError> {
    let end = inbox.log.lock().index.get_last_position();
    while *after < end {
        let batch = read_requests(inbox, event_id, after)?;
        if batch.is_empty() {
            break;
        }
        tally.alias = inbox.log.lock().resolve_alias(event_id).to_owned();
        // A large body or schema must not delay the requests whose timing is measured.
        let add_batch = move || {
            for (event_id, attempt) in batch {
                tally.add_request(event_id, attempt);
            }
            tally
        };
        tally = spawn_blocking(add_batch).await.map_err(|_| RequestError::ShuttingDown)?;
    }
    Ok(tally)
}

/// Returns the next requests of all events, since the closest request can have another id. If
/// `event_id` is set, only that event's requests must be retained.
fn read_requests(
    inbox: &Inbox,
    event_id: &str,
    after: &mut LogPosition,
) -> Result<Vec<(EventId, Attempt)>, RequestError> {
    let log = inbox.log.lock();
    let evicted_through = log.index.get_evicted_through();
    // An event can outlive the log's index, which evicts its oldest positions first.
    let is_index_evicted = *after < evicted_through && !event_id.is_empty();
    if is_index_evicted && log.may_have_lost_entries(event_id, *after) {
        return Err(RequestError::EventEvicted { event_id: event_id.into() });
    }
    let entries = inbox.iter_entries(&log, if is_index_evicted { event_id } else { "" }, *after)?;
    let requests = entries.filter_map(|(_, event, entry)| {
        let LogEntry::AttemptArrived { attempt_index } = entry else { return None };
        Some((event.id.clone(), event.history.get_attempt(*attempt_index)?.clone()))
    });
    let batch: Vec<_> = requests.take(BATCH_SIZE).collect();
    *after = match batch.get(BATCH_SIZE - 1) {
        Some((_, attempt)) => attempt.position,
        None => log.index.get_last_position(),
    };
    Ok(batch)
}
