//! Derives expectations from the states of an object, and describes how a state differs from one.

use jsonptr::PointerBuf;
use serde_json::Value;

use hookproof_proto::{masking::MASK, text::escape_controls};

use super::classify::has_word;
use crate::drill::truncation::truncate_text;

/// The key of a state that lists the calls. A table's name with a space would have quotes.
pub const CALLS_KEY: &str = "outbound calls";
/// Words in the name of a column or field whose value is not shown.
pub const SECRET_WORDS: [&str; 9] = [
    "secret",
    "token",
    "password",
    "key",
    "credential",
    "signature",
    "authorization",
    "cookie",
    "hash",
];
const MAX_LISTED_ROWS: usize = 6;
const MAX_ROW_CHARS: usize = 300;

/// JSON pointers into a state, and their values.
pub type Entries = Vec<(String, Value)>;

/// Returns one entry for each table of `state`.
pub fn list_entries(state: &Value) -> Entries {
    let tables = state.as_object().into_iter().flatten();
    tables.map(|(name, rows)| (PointerBuf::from_tokens([name]).to_string(), rows.clone())).collect()
}

/// Returns what must hold in any order of delivery: what the last event alone determines. A
/// receiver may skip a stale event, so the other effects of earlier events need not be present.
/// `states` has the state after each event, and `field_names` the keys in the last event's body.
pub fn list_order_independent_entries(states: &[Value], field_names: &[String]) -> Entries {
    let Some([previous, last]) = states.last_chunk() else { return Vec::new() };
    let earlier = &states[..states.len() - 1];
    let simplify = |name: &str| name.replace('_', "").to_lowercase();
    // A copy of a value that the event replaced, as in `previous_status`, depends on the order.
    let replaced_texts = list_replaced_texts(previous, last);
    let has_replaced_text = |row: &Value| {
        row.as_object().into_iter().flatten().any(|(_, value)| replaced_texts.contains(&value))
    };
    let mut entries = Vec::new();
    for (name, rows) in
        last.as_object().into_iter().flatten().filter(|(name, _)| *name != CALLS_KEY)
    {
        let is_empty = |state: &Value| get_rows(&state[name]).is_empty();
        if is_empty(last) != is_empty(previous) && (is_empty(last) || earlier.iter().all(is_empty))
        {
            if !get_rows(rows).iter().any(has_replaced_text) {
                entries.push((PointerBuf::from_tokens([name]).to_string(), rows.clone()));
            }
        } else if let ([old_row], [Value::Object(row)]) =
            (get_rows(&previous[name]), get_rows(rows))
        {
            // Any other number may be a sum over the events that were applied.
            let is_copied =
                |key: &str| field_names.iter().any(|field| simplify(field) == simplify(key));
            let changes = row.iter().filter(|(key, value)| {
                old_row[key.as_str()] != **value
                    && !replaced_texts.contains(value)
                    && (!value.is_number() || is_copied(key))
            });
            entries.extend(changes.map(|(key, value)| {
                (PointerBuf::from_tokens([name, "0", key]).to_string(), value.clone())
            }));
        }
    }
    entries
}

/// Lists the strings in the single rows of `previous` that differ in `last`.
fn list_replaced_texts<'a>(previous: &'a Value, last: &Value) -> Vec<&'a Value> {
    let mut texts = Vec::new();
    for (name, rows) in previous.as_object().into_iter().flatten() {
        if let ([Value::Object(old_row)], [row]) = (get_rows(rows), get_rows(&last[name])) {
            let changes = old_row.iter().filter(|(key, value)| row[key.as_str()] != **value);
            texts.extend(changes.map(|(_, value)| value).filter(|value| value.is_string()));
        }
    }
    texts
}

fn get_rows(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Lists the rows and values that are expected and missing, and those that are there instead.
pub fn format_difference(expected: &[(String, Value)], state: &Value) -> [String; 2] {
    let (mut expected_lines, mut observed_lines) = (Vec::new(), Vec::new());
    for (pointer, value) in expected {
        let observed = state.pointer(pointer).unwrap_or(&Value::Null);
        let name = escape_controls(&pointer.trim_start_matches('/').replace("/0/", "."));
        match (value, observed) {
            _ if value == observed => {}
            (Value::Array(rows), Value::Array(observed_rows)) => {
                expected_lines.push(format_rows(&name, rows, observed_rows));
                observed_lines.push(format_rows(&name, observed_rows, rows));
            }
            _ => {
                expected_lines.push(format!("{name} = {}", format_cell(&name, value)));
                observed_lines.push(format!("{name} = {}", format_cell(&name, observed)));
            }
        }
    }
    [expected_lines, observed_lines].map(|lines| lines.join("\n          "))
}

/// Formats the number of `rows`, and those that `other_rows` lacks.
fn format_rows(name: &str, rows: &[Value], other_rows: &[Value]) -> String {
    let mut unmatched: Vec<_> = rows.iter().collect();
    for other in other_rows {
        if let Some(index) = unmatched.iter().position(|row| *row == other) {
            unmatched.remove(index);
        }
    }
    let mut text = match (name, rows.len()) {
        (CALLS_KEY, 1) => "1 outbound call".into(),
        (CALLS_KEY, count) => format!("{count} outbound calls"),
        (_, 1) => format!("1 row in {name}"),
        (_, count) => format!("{count} rows in {name}"),
    };
    for row in unmatched.into_iter().take(MAX_LISTED_ROWS) {
        let cells = row.as_object().map(|cells| {
            cells.iter().map(|(key, value)| format!("{key} = {}", format_cell(key, value)))
        });
        let line = cells
            .map_or_else(|| format_cell("", row), |cells| cells.collect::<Vec<_>>().join(", "));
        text += &format!("\n            {}", escape_controls(&truncate_text(&line, MAX_ROW_CHARS)));
    }
    text
}

fn format_cell(key: &str, value: &Value) -> String {
    let is_secret = value.is_string() && has_word(key, &SECRET_WORDS);
    if is_secret { MASK.into() } else { escape_controls(&value.to_string()) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn last_event_determines_its_own_values_but_no_sum() {
        let states = [
            json!({"invoices": [{"status": "open", "version": 1, "count": 1}], "credits": [], "mails": [1], "locks": [1]}),
            json!({"invoices": [{"status": "paid", "version": 2, "count": 2}], "credits": [5], "mails": [1, 2], "locks": []}),
        ];
        let entries = list_order_independent_entries(&states, &["version".into()]);
        let expected = json!([
            ["/invoices/0/status", "paid"],
            ["/invoices/0/version", 2],
            ["/credits", [5]],
            ["/locks", []]
        ]);
        assert_eq!(json!(entries), expected);
    }

    #[test]
    fn copy_of_a_replaced_value_depends_on_the_order() {
        let states = [
            json!({"invoices": [{"status": "open", "previous_status": null}], "transitions": []}),
            json!({"invoices": [{"status": "paid", "previous_status": "open"}], "transitions": [{"from": "open"}]}),
        ];
        let entries = list_order_independent_entries(&states, &[]);
        assert_eq!(json!(entries), json!([["/invoices/0/status", "paid"]]));
    }

    #[test]
    fn difference_has_only_the_rows_that_differ_and_no_secret() {
        let row = json!({"amount": 5, "api_key": "sk_live"});
        let expected = list_entries(&json!({"credits": [row], "invoices": [1]}));
        let [expected, observed] =
            format_difference(&expected, &json!({"credits": [row, row], "invoices": [1]}));
        assert_eq!(expected, "1 row in credits");
        assert_eq!(observed, "2 rows in credits\n            amount = 5, api_key = ***");
    }
}
