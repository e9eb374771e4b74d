//! A trace as a waterfall.

use std::time::{Duration, SystemTime};

use hookproof_proto::{
    masking::{mask_attribute, mask_text},
    text::format_count,
    time, v1,
};
use maud::{Markup, html};

use crate::{message::MAX_DISPLAYED_VALUE_CHARS, scale::TimeScale, text::escape_for_display};

const MAX_DISPLAYED_SPANS: usize = 300;
const MAX_INDENT_DEPTH: u32 = 12;
const INDENT_PIXELS: u32 = 14;
/// The attributes that are displayed beside a span's name, each with the prefix of its value.
const SUMMARY_ATTRIBUTES: [(&str, &str); 6] = [
    ("hookproof.attempt.number", "#"),
    ("http.response.status_code", ""),
    ("error.type", ""),
    ("hookproof.outcome.state", ""),
    ("hookproof.outcome.reason", ""),
    ("hookproof.replay.operator", "by "),
];

/// The time range of a trace, from its earliest start to its latest end.
pub struct TraceAxis {
    origin: SystemTime,
    pub length: Duration,
}

impl TraceAxis {
    pub fn from_spans(spans: &[v1::Span]) -> Self {
        let origin = spans.iter().map(get_start_time).min().unwrap_or(SystemTime::UNIX_EPOCH);
        let mut axis = Self { origin, length: Duration::ZERO };
        for span in spans {
            let (_, end) = axis.get_offsets(span);
            axis.length = axis.length.max(end);
        }
        axis
    }

    /// Returns the offsets of the start and the end of `span`.
    pub fn get_offsets(&self, span: &v1::Span) -> (Duration, Duration) {
        let start = get_start_time(span).duration_since(self.origin).unwrap_or_default();
        (start, start + time::from_proto_or_zero(span.duration))
    }
}

fn get_start_time(span: &v1::Span) -> SystemTime {
    span.start_time.and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH)
}

/// Formats the attributes that distinguish a span from its siblings, such as "#2 503".
pub fn format_span_summary(span: &v1::Span) -> String {
    let mut values: Vec<_> = SUMMARY_ATTRIBUTES
        .iter()
        .filter_map(|(key, prefix)| Some(format!("{prefix}{}", span.attributes.get(*key)?)))
        .collect();
    values.dedup();
    values.join(" ")
}

pub fn render_waterfall(trace: &v1::GetTraceResponse) -> Markup {
    let axis = TraceAxis::from_spans(&trace.spans);
    let scale = TimeScale::from_offsets([axis.length]);
    let omitted_count =
        trace.spans.len().saturating_sub(MAX_DISPLAYED_SPANS) + trace.omitted_spans as usize;
    html! {
        section .card {
            h2 { "Trace " code .faint { (trace.trace_id) } }
            div .span { span {} span {} span {} (scale.render_ruler()) }
            @for span in trace.spans.iter().take(MAX_DISPLAYED_SPANS) { (render_span(span, &axis, scale)) }
            @if omitted_count > 0 { p .faint { "and " (format_count(omitted_count, "more span")) } }
        }
    }
}

fn render_span(span: &v1::Span, axis: &TraceAxis, scale: TimeScale) -> Markup {
    let (start, end) = axis.get_offsets(span);
    let indent = INDENT_PIXELS * span.depth.min(MAX_INDENT_DEPTH);
    let class = match span.name.as_str() {
        _ if span.failed => "stretch bad",
        "wait" => "stretch plain",
        _ => "stretch accent",
    };
    html! {
        details data-key=(span.span_id) {
            summary .span {
                span style=(format!("padding-left:{indent}px")) {
                    (escape_for_display(&mask_text(&span.name), 100)) " " span .faint { (escape_for_display(&format_span_summary(span), 100)) }
                }
                span .faint { (escape_for_display(span.service.trim_start_matches("hookproof-"), 40)) }
                span .number { (time::format(end - start)) }
                span .track { (scale.render_bar(class, start, end)) }
            }
            dl .pairs .attributes {
                @if !span.status_message.is_empty() {
                    dt { "status" } dd { (escape_for_display(&mask_text(&span.status_message), 500)) }
                }
                @for (key, value) in &span.attributes {
                    dt { (escape_for_display(key, 200)) } dd { (escape_for_display(&mask_attribute(key, value), MAX_DISPLAYED_VALUE_CHARS)) }
                }
                @for link in &span.links { dt { "links to trace" } dd { (link.trace_id) } }
            }
        }
    }
}
