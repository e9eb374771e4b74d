//! Explains, from the followed sender's records, why an event has not reached an inbox.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use hookproof_proto::{
    describe::{format_outcome, format_state},
    masking::mask_query,
    text::{escape_controls, format_count, quote_text},
    v1,
};
use tokio::time::timeout;

use crate::{
    error::RequestError, inbox::Inbox, sender_watcher::SenderWatcher, state::VerifierState,
};

/// The diagnosis follows a timeout, so it must end before the caller's own deadline.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_LISTED_RECORDS: usize = 3;
const MAX_LISTED_EVENT_TYPES: usize = 10;

/// Returns one line for each fact. With an empty `event_id`, it considers every event since the
/// inbox was created. The result is empty if the verifier follows no sender.
pub async fn diagnose_absence(
    state: &VerifierState,
    inbox: &Arc<Inbox>,
    event_id: &str,
) -> Vec<String> {
    let Some(watcher) = &state.sender_watcher else { return Vec::new() };
    let inbox_url = state.inboxes.build_url(inbox);
    match timeout(DIAGNOSIS_TIMEOUT, list_facts(watcher, inbox, &inbox_url, event_id)).await {
        Ok(Ok(facts)) => facts,
        Ok(Err(error)) => vec![escape_controls(&error.to_string())],
        Err(_) => vec!["the followed sender did not list its deliveries in time".into()],
    }
}

async fn list_facts(
    watcher: &SenderWatcher,
    inbox: &Arc<Inbox>,
    inbox_url: &str,
    event_id: &str,
) -> Result<Vec<String>, RequestError> {
    let filter = match event_id {
        "" => v1::DeliveryFilter {
            accepted_after: Some(inbox.created_at.into()),
            ..Default::default()
        },
        _ => v1::DeliveryFilter { event_id: event_id.into(), ..Default::default() },
    };
    let deliveries = watcher.list_deliveries(filter).await?;
    let request = v1::FindUnmatchedEventsRequest {
        event_id: event_id.into(),
        published_after: event_id.is_empty().then(|| inbox.created_at.into()),
    };
    let unmatched = watcher.find_unmatched_events(request).await?;
    let has_records = !deliveries.is_empty() || !unmatched.events.is_empty();
    let (addressed, mut elsewhere): (Vec<_>, Vec<_>) =
        deliveries.into_iter().partition(|delivery| watcher.is_addressed_to(delivery, inbox));
    // Among shared daemons, a delivery to another inbox usually belongs to another test.
    elsewhere.sort_by_key(|delivery| !watcher.is_addressed_to_any_inbox(delivery));
    if !event_id.is_empty() && !addressed.is_empty() {
        elsewhere.clear();
    }
    let unreceived: Vec<_> =
        addressed.iter().filter(|delivery| !inbox.has_received_event(&delivery.event_id)).collect();

    let mut facts = list_latest(&unreceived, "delivery to this inbox", |delivery| {
        describe_unreceived_delivery(delivery)
    });
    for event in unmatched.events.iter().rev().take(MAX_LISTED_RECORDS) {
        facts.push(describe_unmatched_event(event, &watcher.list_endpoints(&event.tenant).await?));
    }
    if unmatched.events.len() > MAX_LISTED_RECORDS {
        facts.push("… and earlier events that matched no endpoint".into());
    }
    facts.extend(list_latest(&elsewhere, "delivery to another URL", |delivery| {
        format!("{} was sent to another URL: {}", describe_event(delivery), mask_url(&delivery.url))
    }));
    if !elsewhere.is_empty() {
        facts.push(format!("this inbox's URL is {inbox_url}"));
    }
    if unmatched.incomplete {
        facts.push("the sender has too many unmatched events to search; give an event id".into());
    } else if !has_records {
        facts.push(match event_id {
            "" => "nothing was enqueued or published on the followed sender since this inbox was \
                   created"
                .into(),
            _ => format!(
                "event {} was never enqueued or published on the followed sender",
                quote_text(event_id)
            ),
        });
    }
    Ok(facts)
}

/// Describes the last few of `records`, and counts the rest.
fn list_latest<T>(records: &[T], noun: &str, describe: impl Fn(&T) -> String) -> Vec<String> {
    let mut lines: Vec<_> = records.iter().rev().take(MAX_LISTED_RECORDS).map(describe).collect();
    if records.len() > lines.len() {
        let omitted = format_count(records.len() - lines.len(), "more record");
        lines.push(format!("… and {omitted} of a {noun}"));
    }
    lines
}

fn describe_event(delivery: &v1::Delivery) -> String {
    let labels: Vec<_> = ["tenant", "event_type", "endpoint"]
        .into_iter()
        .filter_map(|name| Some(format!("{name} {}", quote_text(delivery.labels.get(name)?))))
        .collect();
    let event = format!("event {}", quote_text(&delivery.event_id));
    if labels.is_empty() { event } else { format!("{event} ({})", labels.join(", ")) }
}

/// `endpoints` are those that the event's tenant has now.
fn describe_unmatched_event(event: &v1::PublishedEvent, endpoints: &[v1::Endpoint]) -> String {
    let subscriptions: BTreeSet<_> =
        endpoints.iter().flat_map(|endpoint| &endpoint.event_types).collect();
    let cause = if endpoints.is_empty() {
        "that tenant has no endpoint".into()
    } else if endpoints.iter().any(|endpoint| endpoint.event_types.is_empty()) {
        "that tenant's endpoint for every type was added or changed later".into()
    } else {
        let types = subscriptions.iter().take(MAX_LISTED_EVENT_TYPES).map(|name| quote_text(name));
        let ellipsis = if subscriptions.len() > MAX_LISTED_EVENT_TYPES { ", …" } else { "" };
        let types = types.collect::<Vec<_>>().join(", ");
        format!("that tenant's endpoints now subscribe to {types}{ellipsis}")
    };
    format!(
        "event {} was published with tenant {} and type {}, and matched no endpoint; {cause}",
        quote_text(&event.event_id),
        quote_text(&event.tenant),
        quote_text(&event.event_type)
    )
}

fn describe_unreceived_delivery(delivery: &v1::Delivery) -> String {
    let last_failure = delivery.attempts.last().and_then(|attempt| attempt.reply.as_ref());
    let state = match (&delivery.outcome, last_failure) {
        (Some(outcome), _) => format_outcome(outcome),
        (None, Some(reply)) => format!("being retried after: {}", escape_controls(&reply.detail)),
        (None, None) if delivery.state() == v1::State::Scheduled => {
            "waiting for its not_before, its ordering key or its endpoint's limits".into()
        }
        (None, None) => format_state(delivery.state()),
    };
    format!("{} is addressed to this inbox, and is {state}", describe_event(delivery))
}

/// The sender has already masked any password.
fn mask_url(url: &str) -> String {
    escape_controls(&match url.split_once('?') {
        Some((base, query)) => format!("{base}?{}", mask_query(query)),
        None => url.into(),
    })
}
