//! Small inline elements: badges, chips and times.

use std::time::SystemTime;

use hookproof_proto::{describe, v1};
use maud::{Markup, html};

/// Renders a verdict or a check's status in its colour.
pub fn render_badge(label: &str) -> Markup {
    let class = match label {
        "passed" => "good",
        "failed" => "bad",
        "warned" | "inconclusive" => "doubtful",
        _ => "plain",
    };
    html! { span .badge .(class) { (label) } }
}

pub fn render_state_badge(state: v1::State) -> Markup {
    html! { span .badge .(get_state_class(state)) { (describe::format_state(state)) } }
}

/// Renders an outcome with its reason and attempt count.
pub fn render_outcome_badge(outcome: &v1::Outcome) -> Markup {
    html! { span .badge .(get_state_class(outcome.state())) { (describe::format_outcome(outcome)) } }
}

pub fn get_state_class(state: v1::State) -> &'static str {
    use v1::State::*;
    match state {
        Delivered => "good",
        DeadLettered => "bad",
        Unspecified | Scheduled | InFlight | Cancelled => "plain",
    }
}

/// `answer` is `None` while the request is held.
pub fn render_response_chip(answer: Option<&v1::Answer>) -> Markup {
    let Some(answer) = answer else { return html! { span .chip .plain { "held" } } };
    let text = describe::format_response(answer.status, answer.fault());
    html! { span .chip .(get_status_class(answer.status)) { (text) } }
}

/// Returns the CSS class for an HTTP status. A status of 0 means that there was no response.
pub fn get_status_class(status: u32) -> &'static str {
    match status {
        200..300 => "good",
        300..500 => "doubtful",
        _ => "bad",
    }
}

/// Renders the date and time in UTC. The live page's script converts it to local time.
pub fn render_time(time: SystemTime) -> Markup {
    let timestamp = humantime::format_rfc3339_millis(time).to_string();
    html! { time datetime=(timestamp) title=(timestamp) { (timestamp.replace('T', " ")) } }
}
