//! Makes the audited sender send one event.

use std::{pin::pin, time::Duration};

use anyhow::anyhow;
use hookproof_proto::{
    time,
    v1::{self, locator::Place},
};
use hookproof_runtime::Connection;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    alteration::{QUERY, build_payload_text},
    scripted_inbox::ScriptedInbox,
    start_limiter::StartPermit,
};
use crate::{config::contract::Contract, process::shell::ChildProcess};

/// A trigger can receive its response and exit this long before Watch reports its request.
const MAX_WATCH_LATENCY: Duration = Duration::from_secs(1);

/// The event that the audit proposes. An external sender's trigger may ignore all of it.
pub struct TriggerInput {
    pub url: String,
    pub event_id: String,
    pub payload: String,
}

impl TriggerInput {
    /// `url` is that of the event's inbox.
    pub fn new(contract: &Contract, mut url: String) -> Self {
        let event_id = format!("evt_{:016x}", fastrand::u64(..));
        let mut payload =
            json!({ "id": event_id, "type": "hookproof.audit", "data": { "amount": 4200 } });
        let location = contract.get_event_id_location();
        let id_pointer = match &location {
            Place::JsonPointer(pointer) => Some(pointer.clone()),
            Place::FormField(field) => Some(format!("/{field}")),
            Place::Header(_) | Place::Query(_) | Place::Url(_) | Place::BodyHash(_) => None,
        };
        let match_filter = contract.sender.iter().flat_map(|sender| &sender.match_filter);
        for (pointer, value) in id_pointer.iter().zip([&event_id]).chain(match_filter) {
            insert_at_pointer(&mut payload, to_payload_pointer(pointer, &location), value);
        }
        // The text is last, so that a body that is cut short keeps its id.
        payload["hookproof_text"] = build_payload_text().into();
        if location == Place::Url(true) {
            url = format!("{url}/{event_id}");
        }
        if has_url_query(contract) {
            url = format!("{url}?{QUERY}");
        }
        Self { url, event_id, payload: payload.to_string() }
    }

    pub fn to_env(&self) -> [(&str, &str); 3] {
        [
            ("HOOKPROOF_URL", &self.url),
            ("HOOKPROOF_EVENT_ID", &self.event_id),
            ("HOOKPROOF_PAYLOAD", &self.payload),
        ]
    }

    pub async fn enqueue_delivery(
        &self,
        contract: &Contract,
        builtin_sender: &Connection,
    ) -> anyhow::Result<()> {
        let request = v1::EnqueueRequest {
            url: self.url.clone(),
            event_id: self.event_id.clone(),
            payload: self.payload.clone().into(),
            policy: Some(contract.declared_policy.clone()),
            signing: contract.signing.clone(),
            ..Default::default()
        };
        builtin_sender.sender().enqueue(request).await?;
        Ok(())
    }
}

/// Whether `HOOKPROOF_URL` ends in [`QUERY`]. A sender with a fixed URL never reads it, and one
/// with its id in the query may append that with a `?`.
pub fn has_url_query(contract: &Contract) -> bool {
    contract.get_fixed_address().is_none()
        && !matches!(contract.get_event_id_location(), Place::Query(_))
}

/// The payload is one event, so this removes the batch or the form field from around `pointer`.
fn to_payload_pointer<'a>(pointer: &'a str, id_location: &Place) -> &'a str {
    if let Some((_, element_pointer)) = pointer.split_once("/*") {
        return element_pointer;
    }
    if let Place::FormField(field) = id_location
        && let Some((name, _)) = field.split_once('/')
        && pointer.starts_with(&format!("/{name}/"))
    {
        return &pointer[name.len() + 1..];
    }
    pointer
}

/// Sets the value at `pointer`, unless that is the root. Unlike `Value::pointer_mut`, this creates
/// missing parents. They are always objects, so that `/items/0` and `/items/id` cannot conflict.
fn insert_at_pointer(mut node: &mut Value, pointer: &str, value: &str) {
    if pointer.is_empty() {
        return;
    }
    for token in pointer.split('/').skip(1) {
        if !node.is_object() {
            *node = json!({});
        }
        node = &mut node[token.replace("~1", "/").replace("~0", "~")];
    }
    *node = value.into();
}

/// Waits for event `event_number` of `inbox`, and returns its id. Releases `permit` when the event
/// arrives or the trigger exits successfully.
pub async fn wait_for_first_attempt(
    contract: &Contract,
    inbox: &ScriptedInbox,
    event_number: u64,
    trigger: &mut ChildProcess,
    permit: Option<StartPermit<'_>>,
) -> anyhow::Result<String> {
    let mut arrival =
        pin!(timeout(contract.timing.first_attempt, inbox.wait_for_event(event_number)));
    let complete_startup = || {
        if let Some(permit) = permit {
            permit.complete_startup();
        }
    };
    let arrival_result = tokio::select! {
        result = &mut arrival => {
            complete_startup();
            result
        }
        exit = trigger.wait_for_exit() => match exit {
            Ok(()) => {
                complete_startup();
                arrival.await
            }
            // Many senders exit with an error after their last attempt, so the failure counts only
            // if no event arrives. The permit is held meanwhile, so that no more triggers start.
            Err(failure) => match timeout(MAX_WATCH_LATENCY, &mut arrival).await {
                Ok(Ok(event_id)) => Ok(event_id),
                // Scripts are assigned in order of arrival, so this trigger's event may have
                // received another script, and another trigger's event will receive this one.
                Err(_) if inbox.has_events() => Ok(arrival.await.map_err(|_| failure)?),
                Ok(Err(_)) | Err(_) => return Err(failure.into()),
            },
        },
    };
    arrival_result.unwrap_or_else(|_| Err(build_timeout_error(contract, inbox, trigger)))
}

fn build_timeout_error(
    contract: &Contract,
    inbox: &ScriptedInbox,
    trigger: &ChildProcess,
) -> anyhow::Error {
    let advice = match (inbox.get_last_rejection(), contract.get_fixed_address()) {
        (_, Some(_)) if inbox.has_events() => {
            "Other events did arrive. Each run of the trigger must cause an event with a new id; \
             for a sender that processes one event at a time, pass --jobs 1"
                .into()
        }
        (Some(reason), _) => {
            format!("A request was rejected: {reason}. Check event_id and match in [sender]")
        }
        (None, Some(address)) => format!("Check that the sender is set to deliver to {address}"),
        (None, None) => {
            "Check that the trigger sends to $HOOKPROOF_URL, or set listen for a fixed URL".into()
        }
    };
    anyhow!(
        "no event arrived within {} (first_attempt in [timing]). {advice}. The trigger ran{}",
        time::format(contract.timing.first_attempt),
        trigger.format_output()
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::test_support::parse_contract;

    #[test]
    fn payload_has_the_event_id_and_match_values_at_their_pointers() {
        let contract = parse_contract(
            "[sender]\ntrigger = 'true'\nevent_id = { json_pointer = '/type/a~1b' }\n\
             match = { '/data/items/0' = 'paid' }",
        );
        let input = TriggerInput::new(&contract, String::new());
        let payload: Value = serde_json::from_str(&input.payload).unwrap();
        assert_eq!(payload["type"], json!({ "a/b": input.event_id }));
        assert_eq!(payload["data"], json!({ "amount": 4200, "items": { "0": "paid" } }));
    }
}
