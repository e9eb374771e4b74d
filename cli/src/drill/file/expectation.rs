//! The keys `expect` and `expect_reordered`.

use std::collections::BTreeMap;

use hookproof_proto::text::quote_text;

use super::{ids::Ids, template::Template};
use crate::{
    config::file::{FromToml, Value},
    drill::state::PointerValues,
};

/// JSON pointers into the probe result, and their expected values as JSON text. Both may have
/// placeholders.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Expectation(Vec<(Template, Template)>);

impl Expectation {
    /// Takes JSON pointers and their values, neither of which has placeholders.
    pub fn from_values(entries: Vec<(String, serde_json::Value)>) -> Self {
        Self(
            entries
                .iter()
                .map(|(pointer, value)| {
                    (pointer.as_str().into(), value.to_string().as_str().into())
                })
                .collect(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn set_time_offset(&mut self, earlier_event_count: usize) {
        for (pointer, json) in &mut self.0 {
            pointer.set_time_offset(earlier_event_count);
            json.set_time_offset(earlier_event_count);
        }
    }

    /// Whether this is `"absent"`, which names no pointer into an existing state.
    pub fn is_absence(&self) -> bool {
        matches!(&self.0[..], [(_, json)] if json.render_sample() == "null")
    }

    /// TOML allows a placeholder only in a string, so a numeric one also matches a JSON number.
    pub fn matches_state(&self, ids: &Ids, state: &serde_json::Value) -> bool {
        self.render(ids).0.into_iter().zip(&self.0).all(|((pointer, value), (_, json))| {
            let number = value.as_str().filter(|_| json.is_quoted_number());
            let number = number.and_then(|digits| digits.parse().ok());
            [value]
                .into_iter()
                .chain(number)
                .any(|value| PointerValues(vec![(pointer.clone(), value)]).matches_state(state))
        })
    }

    pub fn render(&self, ids: &Ids) -> PointerValues {
        let render_entry = |(pointer, json): &(Template, Template)| {
            (pointer.render(ids), serde_json::from_str(&json.render(ids)).unwrap_or_default())
        };
        PointerValues(self.0.iter().map(render_entry).collect())
    }
}

impl FromToml for Expectation {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        match value.as_str() {
            Some(text) if text.trim().eq_ignore_ascii_case("absent") => {
                return Ok(Self(vec![("".into(), "null".into())]));
            }
            Some(_) => {
                return Err(r#"must be "absent", or a table such as { "/emails" = 1 }"#.into());
            }
            None => {}
        }
        let mut entries = Vec::new();
        for (pointer, expected) in BTreeMap::<String, serde_json::Value>::from_toml(value)? {
            if !pointer.is_empty() && !pointer.starts_with('/') {
                let suggestion = quote_text(&format!("/{pointer}"));
                return Err(format!(
                    "{} is not a JSON pointer; write {suggestion}",
                    quote_text(&pointer)
                ));
            }
            entries.push((Template::parse(&pointer)?, Template::parse(&expected.to_string())?));
        }
        Ok(Self(entries))
    }
}
