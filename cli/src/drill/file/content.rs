//! The keys `body`, `body_file` and `headers`, which events and cases share.

use std::{collections::BTreeMap, fs};

use hookproof_proto::text::escape_controls;
use serde_json::Value;

use super::{
    fields::{read_headers, require_exactly_one},
    provider::Provider,
    template::Template,
};
use crate::config::file::Table;

const BYTE_ORDER_MARK: char = '\u{feff}';

pub struct RequestContent {
    pub body: Template,
    pub headers: BTreeMap<String, Template>,
}

impl RequestContent {
    pub(super) fn from_table(table: &mut Table<'_>, is_body_required: bool) -> Option<Self> {
        let directory = table.get_directory();
        let has_body = is_body_required || table.has_key("body") || table.has_key("body_file");
        let inline_body = table.get_value("body").or_else(|| (!has_body).then(|| "".into()));
        let file_body = table.convert_value("body_file", |name: String| {
            let text = fs::read_to_string(directory.join(&name))
                .map_err(|cause| format!("cannot read {}: {cause}", escape_controls(&name)))?;
            Template::parse_without_variables(text.trim_start_matches(BYTE_ORDER_MARK))
        });
        if has_body {
            require_exactly_one(table, "body", "body_file");
        }
        let headers = read_headers(table, "headers");
        Some(Self { body: inline_body.or(file_body)?, headers })
    }

    /// Adds the headers of `provider`, and dates the content as the object's event at `event_index`.
    pub(super) fn complete_headers(&mut self, provider: &Provider, event_index: usize) {
        for (name, value) in provider.build_default_headers(self.is_form()) {
            self.headers.entry(name).or_insert(value);
        }
        for template in self.headers.values_mut().chain([&mut self.body]) {
            template.set_time_offset(event_index);
        }
    }

    /// Whether the body starts as a URL-encoded form does: with a field name and `=`.
    pub(super) fn is_form(&self) -> bool {
        let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.%+[]".contains(&byte);
        let body = self.body.render_sample();
        body.split_once('=')
            .is_some_and(|(name, _)| !name.is_empty() && name.bytes().all(is_name_byte))
    }

    /// Whether the body or a header has `{{now}}` or `{{now_iso}}`.
    pub fn has_time(&self) -> bool {
        self.headers.values().chain([&self.body]).any(Template::has_time)
    }

    /// Parses the body with sample ids. Returns `None` if it is not JSON.
    pub fn parse_sample_json(&self) -> Option<Value> {
        serde_json::from_str(&self.body.render_sample()).ok()
    }

    /// Whether the body has a value at `pointer` that does not depend on any placeholder.
    pub(super) fn has_constant_value(&self, pointer: &str) -> bool {
        let read_value =
            |body: String| serde_json::from_str::<Value>(&body).ok()?.pointer(pointer).cloned();
        let value = read_value(self.body.render_sample());
        value.is_some() && value == read_value(self.body.render_alternate_sample())
    }
}
