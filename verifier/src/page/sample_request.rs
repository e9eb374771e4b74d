//! A test request that an inbox accepts: it has the inbox's event id, `match` values and signature.

use std::collections::BTreeMap;

use hookproof_proto::{form::URL_ENCODED_TYPE, v1};
use maud::{Markup, html};
use serde_json::{Value, json};
use url::form_urlencoded::Serializer;

use super::{
    commands::{CommandBuilder, HttpRequest},
    content::{PageError, build_link, render_copyable},
};
use crate::{
    api::sign_request,
    inbox::{IdLocation, Inbox},
    record::INBOX_PATH_PREFIX,
};

const EVENT_ID: &str = "evt_1";

struct SampleRequest {
    url: String,
    headers: BTreeMap<String, String>,
    body: String,
}

/// A signature expires, and can be a credential, so the command for a signed inbox gets its request
/// from the page when it runs.
pub fn render_sample_command(commands: &CommandBuilder, inbox: &Inbox) -> Markup {
    let sample = build_unsigned_request(commands, inbox);
    let command = if inbox.classifier.get_signing().is_none() {
        let to_header = |(name, value): (&String, &String)| {
            v1::Header::from_original(name.as_bytes(), value.as_bytes())
        };
        let headers: Vec<_> = sample.headers.iter().map(to_header).collect();
        let body = sample.body.as_bytes();
        commands.format_short_curl(&HttpRequest {
            method: "POST",
            url: &sample.url,
            headers: &headers,
            body,
        })
    } else if inbox.classifier.can_sign() {
        commands.format_configured_curl(&build_link("/sample", &[("inbox", &inbox.name)]))
    } else {
        return html! {
            p { "This inbox has only a public key, so a request must come from the sender that has the private key." }
        };
    };
    render_copyable(&command, "the command")
}

/// Returns a signed request, in the syntax of `curl --config`.
pub fn format_signed_config(commands: &CommandBuilder, inbox: &Inbox) -> Result<String, PageError> {
    let SampleRequest { url, mut headers, body } = build_unsigned_request(commands, inbox);
    let signed = sign_request(v1::SignRequest {
        signing: inbox.classifier.get_signing().cloned(),
        payload: body.into(),
        event_id: EVENT_ID.into(),
        url,
        content_type: headers["content-type"].clone(),
        timestamp_offset: None,
    });
    let signed = signed.map_err(|error| PageError::Unavailable { reason: error.to_string() })?;
    headers.extend(signed.headers);
    let format_option = |name: &str, value: &str| {
        format!("{name} = \"{}\"\n", value.replace('\\', r"\\").replace('"', "\\\""))
    };
    let mut config = format_option("url", &signed.url);
    for (name, value) in headers {
        config += &format_option("header", &format!("{name}: {value}"));
    }
    Ok(config + &format_option("data-raw", &String::from_utf8_lossy(&signed.body)))
}

fn build_unsigned_request(commands: &CommandBuilder, inbox: &Inbox) -> SampleRequest {
    let mut target = format!("{INBOX_PATH_PREFIX}{}", inbox.name);
    let mut headers = BTreeMap::new();
    let mut document = json!({ "type": "test" });
    let location = inbox.classifier.id_locator.get_first_location();
    match location {
        None => headers.extend([("x-event-id".into(), EVENT_ID.into())]),
        Some(IdLocation::Header(name)) => headers.extend([(name.to_string(), EVENT_ID.into())]),
        Some(IdLocation::Pointer(pointer) | IdLocation::FormField(pointer)) => {
            pointer.insert_value(&mut document, EVENT_ID);
        }
        Some(IdLocation::Query(name)) => target = build_link(&target, &[(name, EVENT_ID)]),
        Some(IdLocation::Url | IdLocation::BodyHash) => {}
    }
    for (pointer, value) in inbox.classifier.get_required_values() {
        pointer.insert_value(&mut document, value);
    }
    let (content_type, body) = match (location, &document) {
        (Some(IdLocation::FormField(_)), Value::Object(fields)) => {
            let fields = fields.iter().map(|(name, value)| {
                (name, value.as_str().map_or_else(|| value.to_string(), Into::into))
            });
            (URL_ENCODED_TYPE, Serializer::new(String::new()).extend_pairs(fields).finish())
        }
        _ => ("application/json", document.to_string()),
    };
    headers.insert("content-type".into(), content_type.into());
    SampleRequest { url: commands.build_webhook_url(&target), headers, body }
}
