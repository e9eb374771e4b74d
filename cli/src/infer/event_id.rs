//! Finds where a sender's requests carry their event id.

use hookproof_proto::v1::{self, locator::Place};
use serde_json::Value;

/// These differ between events and can repeat in a retry, but identify no event.
const NON_ID_NAME_PARTS: [&str; 10] =
    ["time", "date", "created", "signature", "hmac", "digest", "length", "auth", "trace", "cookie"];

/// Lists the fields that differ between the first requests of two events, likeliest id first.
/// `default_location` precedes all others.
pub fn list_id_candidates(
    first: &v1::ReceivedAttempt,
    second: &v1::ReceivedAttempt,
    default_location: &Place,
) -> Vec<(Place, String)> {
    let other_fields = list_fields(second);
    let mut candidates = list_fields(first);
    candidates.retain(|(location, value)| {
        let name = get_field_name(location);
        let differs = other_fields.iter().any(|other| other.0 == *location && other.1 != *value);
        differs
            && (location == default_location
                || !NON_ID_NAME_PARTS.iter().any(|part| name.contains(part)))
    });
    candidates.sort_by_key(|(location, _)| {
        let name = get_field_name(location);
        let is_id_name = ["id", "delivery", "key"].iter().any(|suffix| name.ends_with(suffix));
        (location != default_location, !is_id_name, name.matches('/').count())
    });
    candidates
}

/// Returns the first of `candidates` that has the same value in `attempt` and in its `retry`.
pub fn find_stable_location(
    candidates: &[(Place, String)],
    attempt: &v1::ReceivedAttempt,
    retry: &v1::ReceivedAttempt,
) -> Option<Place> {
    let retry_fields = list_fields(retry);
    let mut stable_fields = list_fields(attempt);
    stable_fields.retain(|field| retry_fields.contains(field));
    let mut locations = candidates.iter().map(|(location, _)| location.clone());
    locations
        .find(|location| stable_fields.iter().any(|field| field.0 == *location))
        .or_else(|| (attempt.body == retry.body).then_some(Place::BodyHash(true)))
}

/// Formats `location` as the value of `event_id`.
pub fn format_location(location: &Place) -> String {
    match location {
        Place::Header(name) => format!("{{ header = {} }}", toml::Value::from(name.as_str())),
        Place::JsonPointer(pointer) => {
            format!("{{ json_pointer = {} }}", toml::Value::from(pointer.as_str()))
        }
        _ => "{ body_hash = true }".into(),
    }
}

fn get_field_name(location: &Place) -> String {
    match location {
        Place::Header(name) | Place::JsonPointer(name) => name.to_lowercase(),
        _ => String::new(),
    }
}

fn list_fields(request: &v1::ReceivedAttempt) -> Vec<(Place, String)> {
    let headers = request.headers.iter();
    let mut fields: Vec<_> =
        headers.map(|header| (Place::Header(header.name.clone()), header.value.clone())).collect();
    if let Ok(body) = serde_json::from_slice(&request.body) {
        append_json_fields(&body, String::new(), &mut fields);
    }
    fields
}

fn append_json_fields(node: &Value, pointer: String, fields: &mut Vec<(Place, String)>) {
    match node {
        Value::Object(entries) => {
            for (key, child) in entries {
                let token = key.replace('~', "~0").replace('/', "~1");
                append_json_fields(child, format!("{pointer}/{token}"), fields);
            }
        }
        Value::Array(items) => {
            if let Some(first_item) = items.first() {
                append_json_fields(first_item, format!("{pointer}/0"), fields);
            }
        }
        _ if pointer.is_empty() => {}
        Value::String(text) => fields.push((Place::JsonPointer(pointer), text.clone())),
        Value::Number(number) => fields.push((Place::JsonPointer(pointer), number.to_string())),
        Value::Null | Value::Bool(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `template` is a header value and a body, separated by `|`. `E` becomes the event's number,
    /// and `R` the request's.
    fn locate_id(header_name: &str, template: &str) -> Option<String> {
        let build_request = |event: &str, request: &str| {
            let text = template.replace('E', event).replace('R', request);
            let (value, body) = text.split_once('|').unwrap();
            let header =
                v1::Header { name: header_name.into(), value: value.into(), ..Default::default() };
            let body = body.as_bytes().to_vec().into();
            v1::ReceivedAttempt { headers: vec![header], body, ..Default::default() }
        };
        let default_location = Place::Header("x-event-id".into());
        let candidates = list_id_candidates(
            &build_request("1", "1"),
            &build_request("2", "2"),
            &default_location,
        );
        find_stable_location(&candidates, &build_request("3", "3"), &build_request("3", "4"))
            .map(|location| format_location(&location))
    }

    #[test]
    fn id_is_stable_across_retries_and_differs_between_events() {
        for (header_name, template, expected) in [
            ("x-hook-delivery", r#"E|{"id":E}"#, Some(r#"{ header = "x-hook-delivery" }"#)),
            (
                "x-request-id",
                r#"R|{"id":7,"a/b":[{"uid":"E"}]}"#,
                Some(r#"{ json_pointer = "/a~1b/0/uid" }"#),
            ),
            ("x-signature", "E|event E", Some("{ body_hash = true }")),
            ("x-request-id", "R|attempt R", None),
        ] {
            assert_eq!(locate_id(header_name, template).as_deref(), expected, "{template}");
        }
    }
}
