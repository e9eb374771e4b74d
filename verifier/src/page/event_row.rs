//! One row of an event list.

use std::time::UNIX_EPOCH;

use hookproof_proto::describe::format_final_state;
use hookproof_view::{
    escape_for_display, format_path, get_state_class, render_badge, render_response_chip,
    render_time,
};
use maud::{Markup, html};

use super::{
    content::{build_event_link, build_inbox_link},
    facets::{NO_OUTCOME_LABEL, NO_VERDICT_LABEL},
    index::IndexedInbox,
    search::MatchedEvent,
};
use crate::{
    inbox::Event,
    record::{INBOX_PATH_PREFIX, RecordedRequest},
};

const MAX_DISPLAYED_RESPONSES: usize = 6;
const MAX_PREVIEW_BYTES: usize = 160;

pub fn render_row(matched: &MatchedEvent, shows_inbox: bool) -> Markup {
    let MatchedEvent { inbox: IndexedInbox { inbox, .. }, event_id, summary, .. } = matched;
    let (preview, responses) = match inbox.log.lock().get_event(event_id) {
        Some(event) => {
            let last_attempt = event.history.attempts.back();
            (
                last_attempt.map(|attempt| format_preview(&inbox.name, &attempt.request)),
                render_responses(event),
            )
        }
        None => Default::default(),
    };
    html! {
        tr data-key=(summary.sort_key.identity) {
            td {
                a href=(build_event_link(&inbox.name, event_id)) {
                    @if event_id.is_empty() { i { "Requests without an id" } }
                    @else { (escape_for_display(event_id, 100)) }
                }
                @if let Some(preview) = preview { code .preview .faint { (preview) } }
            }
            @if shows_inbox {
                td .faint .inbox { a href=(build_inbox_link(&inbox.name)) { (escape_for_display(&inbox.name, 30)) } }
            }
            td .responses { (responses) }
            td .outcome {
                @match &summary.outcome {
                    Some(reported) if reported.is_lost() => span .badge .doubtful { "lost" },
                    Some(reported) => span .badge .(get_state_class(summary.state)) { (format_final_state(&reported.outcome)) },
                    None => span .faint { (NO_OUTCOME_LABEL) },
                }
            }
            td .verdict {
                @if let Some(verdict) = summary.verdict { (render_badge(verdict.as_str())) }
                @else { span .faint { (NO_VERDICT_LABEL) } }
            }
            td .number .faint { (render_time(UNIX_EPOCH + summary.sort_key.time)) }
        }
    }
}

/// Formats the method, the path below the inbox's URL, and the start of a text body.
fn format_preview(inbox_name: &str, request: &RecordedRequest) -> String {
    let path = request.get_path();
    let inbox_path = format!("{INBOX_PATH_PREFIX}{inbox_name}");
    let relative_path = format_path(path.strip_prefix(&inbox_path).unwrap_or(&path));
    let prefix = &request.body[..request.body.len().min(MAX_PREVIEW_BYTES)];
    let text = prefix.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let body = match text
        .contains(|character: char| character.is_control() && !character.is_whitespace())
    {
        true => String::new(),
        false => text.split_ascii_whitespace().collect::<Vec<_>>().join(" "),
    };
    escape_for_display(
        &format!("{} {relative_path} {body}", request.get_method()),
        MAX_PREVIEW_BYTES,
    )
}

/// Renders the responses to the event's latest requests.
fn render_responses(event: &Event) -> Markup {
    let attempts = &event.history.attempts;
    let evicted_count = event.count_evicted_requests();
    let omitted_count = attempts.len().saturating_sub(MAX_DISPLAYED_RESPONSES);
    html! {
        @if evicted_count > 0 { span .chip .doubtful { (evicted_count) " evicted" } " " }
        @if omitted_count > 0 { span .chip .plain { (omitted_count) " earlier" } " " }
        @for attempt in attempts.range(omitted_count..) {
            (render_response_chip(attempt.to_answer_proto().as_ref())) " "
        }
        @if attempts.back().is_some_and(|last| last.has_invalid_signature()) {
            span .chip .bad { "bad signature" }
        }
    }
}
