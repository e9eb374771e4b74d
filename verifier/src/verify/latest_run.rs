//! Resolves `VerifyRequest.latest_run` to a run number.

use std::time::Duration;

use hookproof_proto::{time, v1};
use hookproof_runtime::virtual_time::VirtualInstant;
use tokio::time::{sleep, timeout};

use super::lookup::wait_for_new_event;
use crate::{
    config::DEFAULT_CALL_TIMEOUT, error::RequestError, record::LogPosition, state::VerifierState,
};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
const LOOKUP_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Sets `request.run` to the current run of the followed sender's delivery. Only the sender knows
/// it, because a replay that has just started may have no entry in the inbox yet.
pub async fn select_latest_run(
    state: &VerifierState,
    request: &mut v1::VerifyRequest,
) -> Result<(), RequestError> {
    let is_requested = request.latest_run && request.run == 0 && request.after_cursor.is_empty();
    let Some(watcher) = state.sender_watcher.as_ref().filter(|_| is_requested) else {
        return Ok(());
    };
    let started_at = VirtualInstant::now();
    let inbox = state.inboxes.get_inbox(&request.inbox)?;
    let max_wait = time::from_positive_proto_or("timeout", request.timeout, DEFAULT_CALL_TIMEOUT)?;
    let event_id = match request.event_id.as_str() {
        "" => wait_for_new_event(&inbox, LogPosition::START, started_at).await?.unwrap_or_default(),
        event_id => event_id.to_owned(),
    };
    let is_followed = || {
        inbox
            .log
            .lock()
            .get_history(&event_id)
            .is_some_and(|history| history.has_reported_attempt())
    };
    let delivery = loop {
        let lookup = timeout(LOOKUP_TIMEOUT, watcher.fetch_delivery(&inbox, &event_id)).await;
        let result = lookup.unwrap_or_else(|elapsed| {
            Err(RequestError::SenderUnavailable { cause: elapsed.to_string() })
        });
        match result {
            // The verdict on another sender's event does not depend on the followed sender.
            Err(_) if !is_followed() => break None,
            Err(RequestError::SenderUnavailable { .. }) if started_at.elapsed() < max_wait => {
                sleep(LOOKUP_RETRY_DELAY).await;
            }
            result => break result?,
        }
    };
    request.run = match delivery {
        Some(delivery) => delivery.run,
        // A purged or expired delivery has no run left to start, so the inbox has its latest one.
        None => {
            let log = inbox.log.lock();
            let history = log.get_history(&event_id);
            let report = history.and_then(|history| history.iter_reported_attempts().next_back());
            report.map_or(0, |(_, report)| report.run)
        }
    };
    Ok(())
}
