//! One request that an inbox received, with its response.

use std::time::SystemTime;

use hookproof_proto::{
    text::format_count,
    time,
    v1::{self, SignatureCheck},
};
use maud::{Markup, html};

use crate::{
    label::{render_response_chip, render_time},
    message::format_path,
    text::escape_for_display,
};

/// Renders the content of a request's `summary` element.
pub fn render_request_summary(attempt: &v1::ReceivedAttempt) -> Markup {
    let receive_time = attempt.receive_time.and_then(|time| SystemTime::try_from(time).ok());
    html! {
        span .index .faint { @if attempt.number > 0 { (attempt.number) } @else { "–" } }
        code .grow { b { (escape_for_display(&attempt.method, 20)) } " " (format_path(&attempt.path)) }
        @match attempt.signature() {
            SignatureCheck::Unspecified => {}
            SignatureCheck::Valid => span .chip .good { "signed" },
            check => span .chip .bad { "signature " (check.to_keyword().replace('_', " ")) },
        }
        (render_response_chip(attempt.answer.as_ref()))
        @if let Some(time) = receive_time { span .faint { (render_time(time)) } }
    }
}

/// Renders the notice that replaces a body which the verifier no longer has.
pub fn render_evicted_body(body_size: u64) -> Markup {
    html! {
        p .finding .doubtful {
            "Its body of " (format_count(body_size, "byte")) " was evicted to stay within "
            code { "--max-memory" } "."
        }
    }
}

/// `answer` is `None` while the request is held.
pub fn render_response(answer: Option<&v1::Answer>) -> Markup {
    let Some(answer) = answer else { return html! { p .faint { "None yet." } } };
    html! {
        dl .pairs {
            @if answer.status > 0 { dt { "status" } dd { (answer.status) } }
            @if answer.fault != 0 { dt { "fault" } dd { (answer.fault().to_keyword()) } }
            @if !answer.retry_after.is_empty() {
                dt { "retry-after" } dd { (escape_for_display(&answer.retry_after, 100)) }
            }
            @if answer.forwarded_status > 0 { dt { "forwarded" } dd { (answer.forwarded_status) } }
            dt { @if answer.abandoned { "disconnected after" } @else { "duration" } }
            dd { (time::format(time::from_proto_or_zero(answer.duration))) }
        }
    }
}
