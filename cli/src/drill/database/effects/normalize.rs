//! Removes from a row what must differ between two objects: their ids, the time, and the request.

use std::collections::BTreeMap;

use hookproof_proto::signing::to_unix_seconds;
use hookproof_runtime::virtual_time::get_wall_time;
use serde_json::Value;

use super::links::Row;
use crate::drill::database::object_ids::ObjectIds;

/// A number this close to the current time, in seconds or a smaller unit, is a time.
const MAX_TIME_DISTANCE_SECONDS: f64 = 400.0 * 86_400.0;
/// A longer text with an id is taken for a copy of the request, which some checks alter.
const MAX_TEXT_LENGTH: usize = 100;

/// The scalar values of a row. A key is a column, followed by the path within a JSON value.
pub type Cells = BTreeMap<String, Value>;

pub fn normalize_row(row: &Row, ids: &ObjectIds) -> Cells {
    let mut cells = Cells::new();
    for (column, value) in row {
        flatten_value(column.clone(), value, ids, &mut cells);
    }
    cells
}

fn flatten_value(key: String, value: &Value, ids: &ObjectIds, cells: &mut Cells) {
    match value {
        Value::Object(fields) => {
            for (name, field) in fields {
                flatten_value(format!("{key}.{}", ids.replace_ids(name)), field, ids, cells);
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                flatten_value(format!("{key}.{index}"), item, ids, cells);
            }
            cells.insert(format!("{key}.length"), items.len().into());
        }
        scalar => _ = cells.insert(key, normalize_scalar(scalar, ids)),
    }
}

fn normalize_scalar(value: &Value, ids: &ObjectIds) -> Value {
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        _ => return value.clone(),
    };
    if ids.find_id(&text).is_some() {
        let is_document = text.len() > MAX_TEXT_LENGTH
            || text.trim_start().starts_with(['{', '['])
            || text.contains('&');
        if is_document { "<document>".into() } else { ids.replace_ids(&text).into() }
    } else if is_time(&text) {
        "<time>".into()
    } else {
        value.clone()
    }
}

/// Two objects that were created within one second do not show that such a value varies.
fn is_time(text: &str) -> bool {
    let has_shape = |shape: &[u8]| {
        let matches_shape = |(byte, expected): (&u8, &u8)| {
            byte == expected || (*expected == b'0' && byte.is_ascii_digit())
        };
        text.as_bytes()
            .windows(shape.len())
            .any(|window| window.iter().zip(shape).all(matches_shape))
    };
    let now = to_unix_seconds(get_wall_time()) as f64;
    let is_near_now = |number: f64| {
        [1.0, 1e3, 1e6, 1e9]
            .iter()
            .any(|unit| (number / unit - now).abs() < MAX_TIME_DISTANCE_SECONDS)
    };
    has_shape(b"0000-00-00") || has_shape(b"00:00:00") || text.parse().is_ok_and(is_near_now)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::drill::file::{extract_number, generate_id};

    #[test]
    fn ids_times_and_copies_of_the_request_are_replaced() {
        let (object_id, event_id) = (generate_id(), generate_id());
        let row = json!({
            "id": format!("in_{object_id}"),
            "number": extract_number(&object_id).parse::<u32>().unwrap(),
            "amount": 4200,
            "created": to_unix_seconds(get_wall_time()) * 1000,
            "paid_at": "2027-01-08T04:24:12+00:00",
            "body": format!("{{\"id\": \"{event_id}\"}}"),
            "data": {"events": [event_id], "note": null},
        });
        let cells =
            normalize_row(row.as_object().unwrap(), &ObjectIds::new(&object_id, [&*event_id]));
        let expected = json!({
            "amount": 4200, "body": "<document>", "created": "<time>", "data.events.0": "<event>",
            "data.events.length": 1, "data.note": null, "id": "in_<object>", "number": "<object>",
            "paid_at": "<time>",
        });
        assert_eq!(json!(cells), expected);
    }
}
