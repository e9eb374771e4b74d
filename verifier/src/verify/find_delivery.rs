//! The steps of one FindDelivery call.

use std::{sync::Arc, time::Duration};

use hookproof_proto::{text::quote_text, time, v1};
use hookproof_runtime::virtual_time::VirtualInstant;

use super::{hints::describe_other_requests, lookup::wait_for_new_event};
use crate::{
    config::DEFAULT_CALL_TIMEOUT,
    diagnosis::diagnose_absence,
    error::RequestError,
    inbox::Inbox,
    record::{LogPosition, to_system_time},
    sender_watcher::SenderWatcher,
    state::VerifierState,
};

/// A delivery that has had no attempt leaves no entry in the inbox, so the sender is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub async fn wait_for_inbox_delivery(
    state: &VerifierState,
    request: v1::FindDeliveryRequest,
) -> Result<v1::FindDeliveryResponse, RequestError> {
    let inbox = state.inboxes.get_inbox(&request.inbox)?;
    let timeout = time::from_positive_proto_or("timeout", request.timeout, DEFAULT_CALL_TIMEOUT)?;
    let deadline = VirtualInstant::now() + timeout;
    let watcher = state.sender_watcher.as_ref().ok_or(RequestError::NoFollowedSender)?;
    let mut subscription = inbox.subscribe_to_entries(&request.event_id);
    loop {
        let is_last_lookup = VirtualInstant::now() >= deadline;
        match look_up_delivery(watcher, &inbox, &request.event_id).await {
            Ok(Some(delivery)) => {
                // If the inbox reads ids from another location, only a request reveals the id.
                let is_id_known = inbox.classifier.id_locator.keeps_sender_ids()
                    || inbox.has_received_event(&delivery.event_id);
                if is_id_known || delivery.outcome.is_some() || is_last_lookup {
                    return Ok(v1::FindDeliveryResponse {
                        event_id: inbox.log.lock().resolve_alias(&delivery.event_id).into(),
                        delivery_id: delivery.id,
                        report: String::new(),
                    });
                }
            }
            Ok(None) if is_last_lookup => break,
            Ok(None) => {}
            Err(RequestError::SenderUnavailable { .. }) if !is_last_lookup => {}
            Err(error) => return Err(error),
        }
        let next_poll_at = deadline.min(VirtualInstant::now() + POLL_INTERVAL);
        subscription.wait_for_entry_until(next_poll_at).await?;
    }

    let subject = match request.event_id.as_str() {
        "" => String::new(),
        event_id => format!(" of event {}", quote_text(event_id)),
    };
    let mut report = format!(
        "FAILED: the followed sender had no delivery{subject} to inbox {} in {}\n\n",
        quote_text(&inbox.name),
        time::format(timeout)
    );
    let mut notes = diagnose_absence(state, &inbox, &request.event_id).await;
    notes.extend(describe_other_requests(&inbox, LogPosition::START));
    report.extend(notes.iter().map(|note| format!("Note:      {note}\n")));
    Ok(v1::FindDeliveryResponse { report, ..Default::default() })
}

async fn look_up_delivery(
    watcher: &SenderWatcher,
    inbox: &Arc<Inbox>,
    event_id: &str,
) -> Result<Option<v1::Delivery>, RequestError> {
    if !event_id.is_empty() {
        return watcher.fetch_delivery(inbox, event_id).await;
    }
    let first_event = wait_for_new_event(inbox, LogPosition::START, VirtualInstant::now()).await?;
    if let Some(event_id) = first_event
        && let Some(delivery) = watcher.fetch_delivery(inbox, &event_id).await?
    {
        return Ok(Some(delivery));
    }
    let filter =
        v1::DeliveryFilter { accepted_after: Some(inbox.created_at.into()), ..Default::default() };
    let deliveries = watcher.list_deliveries(filter).await?.into_iter();
    let addressed = deliveries.filter(|delivery| watcher.is_addressed_to(delivery, inbox));
    Ok(addressed.min_by_key(|delivery| to_system_time(delivery.accept_time)))
}
