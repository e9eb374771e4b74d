//! Renders the requests for one event or object, with the views of the live page.

use std::collections::HashMap;

use hookproof_proto::{limits::KIB, text::format_count, time, v1};
use hookproof_view::{self as view, BodyView, escape_for_display, render_badge};
use maud::{Markup, html};

use crate::report::evidence::{Exchange, RecordedMessage, Sequence};

const MAX_TEXT_CHARS: usize = 100_000;
/// The body of a marked request has the view's own, higher limit.
const MAX_UNMARKED_BODY_BYTES: usize = KIB;

/// The traces of an audit's events, by id.
pub type Traces = HashMap<String, v1::GetTraceResponse>;

/// Makes the invisible characters of untrusted `text` visible. `maud` escapes the rest.
pub fn render_text(text: &str) -> Markup {
    html! { (escape_for_display(text, MAX_TEXT_CHARS)) }
}

/// With `is_expanded`, its principal requests are expanded too.
pub fn render_sequence(sequence: &Sequence, is_expanded: bool, traces: &Traces) -> Markup {
    let expanded_indexes = sequence.list_principal_indexes();
    let timeline = sequence.timeline.as_ref().filter(|verdict| !verdict.timeline.is_empty());
    html! {
        details .request .sequence open[is_expanded] {
            summary {
                span .grow {
                    (render_text(&sequence.label)) " "
                    code .faint { (sequence.subject) " " (escape_for_display(&sequence.id, 100)) }
                }
                @if let Some(outcome) = &sequence.outcome {
                    span .labelled { span .faint { "Outcome " } (outcome) }
                }
                @if let Some(verdict) = sequence.verdict {
                    span .labelled { span .faint { "Verdict " } (render_badge(verdict.as_str())) }
                }
            }
            div .sequence-content {
                @for remark in &sequence.remarks { p .faint { (render_text(remark)) } }
                @if let Some(timeline) = timeline { (view::render_timeline(timeline)) }
                @for (index, exchange) in sequence.exchanges.iter().enumerate() {
                    (render_exchange(exchange, is_expanded && expanded_indexes.contains(&index)))
                }
                @if sequence.omitted_exchange_count > 0 {
                    p .faint { "Omitted: " (format_count(sequence.omitted_exchange_count, "unmarked request")) "." }
                }
                @if let Some(trace) = traces.get(&sequence.trace_id) { (view::render_waterfall(trace)) }
            }
        }
    }
}

fn render_exchange(exchange: &Exchange, is_expanded: bool) -> Markup {
    let is_marked = exchange.mark.is_some();
    html! {
        details .request .exchange .marked[is_marked] open[is_expanded] {
            summary {
                span .grow {
                    (render_text(&exchange.label))
                    @if let Some(mark) = &exchange.mark { " " b .badge .bad .mark { (mark) } }
                }
                // A 503 can be scripted and a 200 the defect, so only a mark has a colour.
                span .chip .plain { (exchange.response_summary) }
                @if let Some(duration) = exchange.duration {
                    span .took .number .faint { (time::format(duration)) }
                }
                span .faint { (view::render_time(exchange.time)) }
            }
            div .halves {
                div {
                    h3 { "Request" }
                    p .start-line { b { (render_text(&exchange.method)) } " " (render_text(&exchange.target)) }
                    (render_message(&exchange.request, is_marked))
                }
                div {
                    h3 { "Response" }
                    p .start-line { b { (exchange.response_summary) } }
                    (render_message(&exchange.response, is_marked))
                    @if !exchange.observation.is_empty() {
                        p .lines .observation { (render_text(&exchange.observation)) }
                    }
                }
            }
        }
    }
}

fn render_message(message: &RecordedMessage, is_marked: bool) -> Markup {
    let size = message.body_size.unwrap_or(message.body.len() as u64);
    let mut body = BodyView::new(&message.body, size, &message.headers);
    // The view would state the size of a prefix as that of the body.
    if !is_marked && message.body_size.is_some() {
        body.max_displayed_bytes = MAX_UNMARKED_BODY_BYTES;
    }
    html! {
        @if !message.headers.is_empty() { (view::render_headers(&message.headers)) }
        (body.render_tabs())
        @if message.body_size.is_none() { p .faint { "The start of a body of unknown size." } }
    }
}
