//! One of the `[[events]]` tables.

use hookproof_proto::text::escape_controls;

use super::{
    content::RequestContent, expectation::Expectation, probe::ProbeSource, provider::Provider,
    template::Template,
};
use crate::{config::file::Table, process::shell::UserCommand};

pub struct Event {
    /// For example `event 2 (subscription.updated)`.
    pub label: String,
    pub content: RequestContent,
    pub before: Option<UserCommand>,
    pub expect: Expectation,
    pub expect_reordered: Option<Expectation>,
}

impl Event {
    /// `event_number` starts at 1.
    pub(super) fn from_table(
        table: &mut Table<'_>,
        event_number: usize,
        provider: &Provider,
    ) -> Option<Self> {
        let content = RequestContent::from_table(table, true);
        let before = table.get_command("before");
        let mut expect: Expectation = table.get_value("expect").unwrap_or_default();
        let mut expect_reordered = table.get_value("expect_reordered");
        let mut content = content?;
        content.complete_headers(provider, event_number - 1);
        for expectation in [&mut expect].into_iter().chain(&mut expect_reordered) {
            expectation.set_time_offset(event_number - 1);
        }
        let label = match content.parse_sample_json().unwrap_or_default()["type"].as_str() {
            Some(event_type) => format!("event {event_number} ({})", escape_controls(event_type)),
            None => format!("event {event_number}"),
        };
        Some(Self { label, content, before, expect, expect_reordered })
    }

    /// Reports constant ids. With those, each check would observe the effects of the others and
    /// fail a correct receiver. `id_pointer` is where the scheme has the event id in the body.
    pub(super) fn validate_placeholders(
        &self,
        table: &Table<'_>,
        url: &Template,
        probe: &ProbeSource,
        id_pointer: Option<&str>,
    ) {
        let RequestContent { body, headers } = &self.content;
        let has_object_id = headers.values().chain([body, url]).any(Template::has_object_id);
        let is_probed_by_event_id = probe.is_keyed_by_event() && body.has_event_id();
        if !has_object_id && !is_probed_by_event_id {
            table.report_error(
                "body",
                "has no {{object_id}}; replace the object's id with it, so that each check has \
                 its own object",
            );
        }
        if let Some(pointer) = id_pointer
            && !body.has_event_id()
            && self.content.has_constant_value(pointer)
        {
            table.report_error(
                "body",
                format!("has a fixed id at {pointer}; replace it with {{{{event_id}}}}"),
            );
        }
    }
}

/// Returns every final state that is valid after `events` were delivered out of order.
pub fn list_reordered_expectations(events: &[Event]) -> Vec<&Expectation> {
    let in_order = events.last().map(|event| &event.expect);
    let reordered = events.iter().filter_map(|event| event.expect_reordered.as_ref());
    in_order.into_iter().chain(reordered).collect()
}

/// Whether the file defines the final states of the first `prefix_length` events when they are
/// reordered. It does not if the prefix is proper, and has no `expect_reordered` on its last event
/// although another event has one.
pub fn has_reordered_expectations(events: &[Event], prefix_length: usize) -> bool {
    let is_order_independent = events.iter().all(|event| event.expect_reordered.is_none());
    prefix_length == events.len()
        || is_order_independent
        || events[prefix_length - 1].expect_reordered.is_some()
}
