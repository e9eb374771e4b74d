//! Compares and formats the JSON states that the probe returns.

use std::collections::BTreeSet;

use hookproof_proto::text::escape_controls;
use jsonptr::PointerBuf;
use serde_json::Value;

use crate::process::masker::SecretMasker;

use super::truncation::truncate_text;

const MAX_DISPLAYED_VALUE_CHARS: usize = 200;
const MAX_DISPLAYED_POINTERS: usize = 12;

/// Part of a state: JSON pointers and their values. An absent value equals null.
#[derive(Debug, Clone)]
pub struct PointerValues(pub Vec<(String, Value)>);

impl PointerValues {
    pub fn from_state<'a>(state: &Value, pointers: impl IntoIterator<Item = &'a String>) -> Self {
        let read_entry = |pointer: &String| (pointer.clone(), get_value(state, pointer).clone());
        Self(pointers.into_iter().map(read_entry).collect())
    }

    pub fn list_pointers(&self) -> impl Iterator<Item = &String> {
        self.0.iter().map(|(pointer, _)| pointer)
    }

    pub fn matches_state(&self, state: &Value) -> bool {
        self.0.iter().all(|(pointer, value)| is_equivalent(value, get_value(state, pointer)))
    }

    /// Whether any value could reveal a repeated effect.
    pub fn has_count(&self) -> bool {
        self.0.iter().any(|(_, value)| contains_count(value))
    }

    pub fn format_values(&self, masker: &SecretMasker) -> String {
        let mut entries = Vec::new();
        for (pointer, value) in self.0.iter().take(MAX_DISPLAYED_POINTERS) {
            let name =
                escape_controls(if pointer.is_empty() { "the whole state" } else { pointer });
            entries.push(match value {
                Value::Null => format!("{name} is absent"),
                value => format!("{name} = {}", format_truncated(value, masker)),
            });
        }
        if self.0.len() > MAX_DISPLAYED_POINTERS {
            entries.push("…".into());
        }
        entries.join(", ")
    }

    /// Formats the values that `state` has at these pointers. If it has none, the pointers may be
    /// misspelt, so the text includes `state` itself.
    pub fn format_observed(&self, state: &Value, masker: &SecretMasker) -> String {
        let observed = Self::from_state(state, self.list_pointers());
        if observed.0.iter().any(|(_, value)| !value.is_null()) {
            observed.format_values(masker)
        } else if state.is_null() {
            "nothing: the probe has no state for the object".into()
        } else {
            format!(
                "{}; the probe shows {}",
                observed.format_values(masker),
                format_truncated(state, masker)
            )
        }
    }
}

/// Masks `value` first, because `masker` does not recognize a secret that the limit has split.
pub fn format_truncated(value: &Value, masker: &SecretMasker) -> String {
    let text = escape_controls(&masker.mask_text(&value.to_string()));
    truncate_text(&text, MAX_DISPLAYED_VALUE_CHARS)
}

fn get_value<'a>(state: &'a Value, pointer: &str) -> &'a Value {
    state.pointer(pointer).unwrap_or(&Value::Null)
}

fn is_equivalent(left: &Value, right: &Value) -> bool {
    find_changed_pointers(left, right).is_empty()
}

/// Returns the deepest pointers at which two states differ. `1` and `1.0` are equal.
pub fn find_changed_pointers(before: &Value, after: &Value) -> BTreeSet<String> {
    let mut changed_pointers = BTreeSet::new();
    let mut pending = vec![(PointerBuf::root(), before, after)];
    while let Some((pointer, before, after)) = pending.pop() {
        match (before, after) {
            _ if before == after => {}
            (Value::Object(old), Value::Object(new)) => {
                let added_keys = new.keys().filter(|key| !old.contains_key(*key));
                for key in old.keys().chain(added_keys) {
                    pending.push((pointer.with_trailing_token(key), &before[key], &after[key]));
                }
            }
            (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
                for (index, (old, new)) in old.iter().zip(new).enumerate() {
                    pending.push((pointer.with_trailing_token(index), old, new));
                }
            }
            (Value::Number(old), Value::Number(new))
                if (old.is_f64() || new.is_f64()) && old.as_f64() == new.as_f64() => {}
            _ => {
                changed_pointers.insert(pointer.to_string());
            }
        }
    }
    changed_pointers
}

/// Whether `value` contains a number, a numeric string or an array.
fn contains_count(value: &Value) -> bool {
    match value {
        Value::Number(_) | Value::Array(_) => true,
        Value::String(text) => text.parse::<f64>().is_ok(),
        Value::Object(fields) => fields.values().any(contains_count),
        Value::Null | Value::Bool(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_expectation(value: Value) -> PointerValues {
        PointerValues(vec![("/emails".into(), value)])
    }

    #[test]
    fn changed_pointers_are_the_deepest_that_differ() {
        let before = json!({"a/b": 1, "same": 2, "list": [1, {"x": 1}], "grows": [], "gone": 1});
        let after = json!({"a/b": 2, "same": 2.0, "list": [1, {"x": 2}], "grows": [1], "new": null, "~": 1});
        let pointers: Vec<_> = find_changed_pointers(&before, &after).into_iter().collect();
        assert_eq!(pointers, ["/a~1b", "/gone", "/grows", "/list/1/x", "/~0"]);
    }

    #[test]
    fn large_integers_are_compared_exactly() {
        assert!(!is_equivalent(
            &json!(9_007_199_254_740_993_u64),
            &json!(9_007_199_254_740_992_u64)
        ));
    }

    #[test]
    fn a_numeric_string_does_not_equal_a_number() {
        let expected = build_expectation(json!(1));
        assert!(expected.matches_state(&json!({"emails": 1.0})));
        assert!(!expected.matches_state(&json!({"emails": "1"})));
        assert_eq!(
            expected.format_observed(&json!({"emails": "1"}), &SecretMasker::default()),
            r#"/emails = "1""#
        );
    }

    #[test]
    fn a_state_that_has_none_of_the_pointers_is_formatted_in_full() {
        let observed = build_expectation(json!(1))
            .format_observed(&json!({"mails": 1}), &SecretMasker::default());
        assert_eq!(observed, r#"/emails is absent; the probe shows {"mails":1}"#);
    }

    #[test]
    fn only_numbers_and_arrays_can_reveal_a_repeated_effect() {
        for value in [json!(0), json!("2"), json!([]), json!({"nested": 1})] {
            assert!(build_expectation(value.clone()).has_count(), "{value}");
        }
        for value in [json!("active"), json!(true), json!({"nested": null})] {
            assert!(!build_expectation(value.clone()).has_count(), "{value}");
        }
    }
}
