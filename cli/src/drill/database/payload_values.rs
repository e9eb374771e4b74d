//! Lists the fields of the file's events.

use serde_json::Value;

use super::{
    effects::{classify::has_word, expectations::SECRET_WORDS},
    object_ids::ObjectIds,
};
use crate::drill::file::{Drill, Ids, generate_id};

/// Words in the name of a field whose number a receiver adds to something.
const AMOUNT_WORDS: [&str; 9] =
    ["amount", "total", "price", "quantity", "balance", "cents", "credit", "points", "fee"];

/// Returns the name and the text of each scalar in a JSON or URL-encoded `body`.
pub fn list_fields(body: &str) -> Vec<(String, String)> {
    let Ok(root) = serde_json::from_str::<Value>(body) else {
        return url::form_urlencoded::parse(body.as_bytes()).into_owned().collect();
    };
    let (mut fields, mut pending) = (Vec::new(), vec![(String::new(), root)]);
    while let Some((name, value)) = pending.pop() {
        match value {
            Value::Object(entries) => pending.extend(entries),
            Value::Array(items) => {
                pending.extend(items.into_iter().map(|item| (name.clone(), item)))
            }
            Value::String(text) => fields.push((name, text)),
            scalar => fields.push((name, scalar.to_string())),
        }
    }
    fields
}

/// Lists the absolute values of the amounts in the events.
pub fn list_amounts(drill: &Drill) -> Vec<f64> {
    let fields =
        drill.events.iter().flat_map(|event| list_fields(&event.content.body.render_sample()));
    let amounts = fields.filter(|(name, _)| has_word(name, &AMOUNT_WORDS));
    amounts.filter_map(|(_, text)| text.parse().ok().map(f64::abs)).collect()
}

/// Lists the values in the events that are no secrets, with their ids replaced.
pub fn list_harmless_values(drill: &Drill) -> Vec<String> {
    let ids = Ids::generate_object(generate_id());
    let object_ids = ObjectIds::new(&ids.object, [&*ids.event]);
    let fields =
        drill.events.iter().flat_map(|event| list_fields(&event.content.body.render(&ids)));
    let harmless_fields = fields.filter(|(name, text)| {
        !has_word(name, &SECRET_WORDS) && drill.masker.mask_text(text) == *text
    });
    harmless_fields.map(|(_, text)| object_ids.replace_ids(&text)).collect()
}
