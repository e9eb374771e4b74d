//! JSON pointers that read one value from a body while it is being parsed.
//!
//! `serde_json::Value::pointer` needs the whole document as a tree. That tree would be built for
//! every request, and for a body of 32 MiB it would be many times larger than the body, outside
//! the accounting of `--max-memory`.

use std::{fmt, slice};

use hookproof_proto::{ValidationError, text::quote_text};
use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::Value;

/// The token that selects every element of an array.
const WILDCARD: &str = "*";
/// serde_json parses no deeper document, and would overflow the stack on a much deeper value.
const MAX_DEPTH: usize = 128;

#[derive(Debug, Clone)]
pub struct JsonPointer {
    text: String,
    tokens: Vec<String>,
}

impl JsonPointer {
    pub fn new(field: &str, text: &str) -> Result<Self, ValidationError> {
        let Some(path) = text.strip_prefix('/') else {
            let problem = format!("{} is not a JSON pointer such as \"/id\"", quote_text(text));
            return Err(ValidationError::new(field, problem));
        };
        let tokens = path.split('/').map(|token| token.replace("~1", "/").replace("~0", "~"));
        Ok(Self { text: text.into(), tokens: tokens.collect() })
    }

    /// Returns the string at this pointer, or the JSON text of any other value there.
    pub fn read_value(&self, body: &[u8]) -> Option<String> {
        let mut value = None;
        let search = ValueSearch { tokens: &self.tokens, result: &mut value };
        // A syntax error after the value, as in a truncated body, does not invalidate the value.
        let _ = search.deserialize(&mut serde_json::Deserializer::from_slice(body));
        value.as_ref().map(format_value)
    }

    pub fn has_wildcard(&self) -> bool {
        self.tokens.iter().any(|token| token == WILDCARD)
    }

    /// Returns the elements that the first wildcard selects in `document`.
    pub fn list_elements<'a>(&self, document: &'a Value) -> &'a [Value] {
        let mut tokens = self.tokens.iter().take_while(|token| *token != WILDCARD);
        match tokens.try_fold(document, |node, token| get_child(node, token)) {
            Some(Value::Array(elements)) => elements,
            // Some senders omit the array around a single event.
            Some(element) => slice::from_ref(element),
            None => &[],
        }
    }

    /// Like `read_value`, with `element` as the value that the first wildcard selects.
    pub fn read_element_value(&self, element: &Value) -> Option<String> {
        let mut tokens = self.tokens.iter().skip_while(|token| *token != WILDCARD).skip(1);
        tokens.try_fold(element, |node, token| get_child(node, token)).map(format_value)
    }

    /// Sets the value at this pointer, and replaces whatever is in its way. A wildcard selects the
    /// first element of an array, and any other token a member of an object.
    pub fn insert_value(&self, document: &mut Value, value: &str) {
        let mut node = document;
        for token in self.tokens.iter().take(MAX_DEPTH) {
            if token == WILDCARD {
                if node.get(0).is_none() {
                    *node = Value::Array(vec![Value::Null]);
                }
                node = &mut node[0];
            } else {
                if !node.is_object() {
                    *node = Value::Null;
                }
                node = &mut node[token];
            }
        }
        *node = value.into();
    }

    /// Removes every value that this pointer selects in `document`.
    pub fn remove_values(&self, document: &mut Value) {
        remove_values(document, &self.tokens);
    }
}

fn format_value(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

fn get_child<'a>(node: &'a Value, token: &str) -> Option<&'a Value> {
    node.get(token).or_else(|| node.get(token.parse::<usize>().ok()?))
}

/// An array element becomes null, so that the indexes of the others do not change.
fn remove_values(node: &mut Value, tokens: &[String]) {
    let Some((token, rest)) = tokens.split_first() else {
        *node = Value::Null;
        return;
    };
    match node {
        Value::Array(elements) => {
            for (index, element) in elements.iter_mut().enumerate() {
                if token == WILDCARD || token.parse() == Ok(index) {
                    remove_values(element, rest);
                }
            }
        }
        _ if token == WILDCARD => remove_values(node, rest),
        Value::Object(fields) if rest.is_empty() => drop(fields.shift_remove(token)),
        _ => node.get_mut(token).into_iter().for_each(|child| remove_values(child, rest)),
    }
}

impl fmt::Display for JsonPointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&quote_text(&self.text))
    }
}

/// Descends along `tokens`, and skips every other value without building it.
struct ValueSearch<'a> {
    tokens: &'a [String],
    result: &'a mut Option<Value>,
}

impl<'de> DeserializeSeed<'de> for ValueSearch<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.tokens.is_empty() {
            *self.result = Some(Value::deserialize(deserializer)?);
            return Ok(());
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueSearch<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or array")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some(key) = object.next_key::<String>()? {
            if key == self.tokens[0] {
                return object.next_value_seed(Self { tokens: &self.tokens[1..], ..self });
            }
            object.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        let Ok(index) = self.tokens[0].parse::<usize>() else { return Ok(()) };
        for _ in 0..index {
            if array.next_element::<IgnoredAny>()?.is_none() {
                return Ok(());
            }
        }
        array.next_element_seed(Self { tokens: &self.tokens[1..], ..self })?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn generate_json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![any::<i64>().prop_map(Value::from), ".{0,3}".prop_map(Value::from)];
        leaf.prop_recursive(3, 20, 4, |inner| {
            let fields = prop::collection::vec(("[a0/~]{0,2}", inner.clone()), 0..4);
            prop_oneof![
                prop::collection::vec(inner, 0..4).prop_map(Value::from),
                fields.prop_map(Value::from_iter)
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 3000,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn read_value_matches_a_full_parse_and_accepts_a_truncated_body(
            json in generate_json(),
            text in "(/(a|0|1|~0|~1|a0|)){1,3}",
            truncated_length in any::<prop::sample::Index>(),
        ) {
            let pointer = JsonPointer::new("", &text).unwrap();
            let body = json.to_string();
            let expected =
                json.pointer(&text).map(|value| value.as_str().map_or(value.to_string(), Into::into));
            prop_assert_eq!(pointer.read_value(body.as_bytes()), expected);
            pointer.read_value(&body.as_bytes()[..truncated_length.index(body.len())]);
        }
    }
}
