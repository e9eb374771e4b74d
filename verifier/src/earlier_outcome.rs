//! Detects a Watch of one event that waits for an outcome which preceded its inbox.

use std::{future::pending, sync::Arc, time::Duration};

use hookproof_proto::{time, v1};
use tokio::time::sleep;

use crate::{
    error::RequestError,
    inbox::Inbox,
    record::{LogPosition, to_system_time},
    sender_watcher::SenderWatcher,
};

/// Most streams receive an entry within this delay, and so cost the sender no lookup.
const LOOKUP_DELAY: Duration = Duration::from_secs(1);

/// Completes only if the followed sender's delivery of `event_id` ended before `inbox` existed.
pub async fn detect_earlier_outcome(
    watcher: Arc<SenderWatcher>,
    inbox: Arc<Inbox>,
    event_id: String,
) -> RequestError {
    let has_entry = || {
        let log = inbox.log.lock();
        log.get_history(&event_id).is_some_and(|history| !history.entries.is_empty())
    };
    loop {
        sleep(LOOKUP_DELAY).await;
        if has_entry() {
            return pending().await;
        }
        let Ok(delivery) = watcher.fetch_delivery(&inbox, &event_id).await else { continue };
        if has_entry() || !delivery.is_some_and(|delivery| has_ended_before(&delivery, &inbox)) {
            return pending().await;
        }
        let resume_cursor = inbox.format_cursor(LogPosition::START);
        return RequestError::OutcomeLost { event_id, resume_cursor };
    }
}

fn has_ended_before(delivery: &v1::Delivery, inbox: &Inbox) -> bool {
    let last_activity = match delivery.attempts.last() {
        Some(last) => to_system_time(last.start_time)
            .map(|start| start + time::from_proto_or_zero(last.duration)),
        None => to_system_time(delivery.accept_time),
    };
    delivery.outcome.is_some() && last_activity.is_some_and(|time| time < inbox.created_at)
}
