//! The requests on the page of an event, with the controls that reveal, copy and download them.

use std::borrow::Cow;

use hookproof_proto::{
    limits::{KIB, MIB},
    masking::{mask_header, mask_query},
    text::format_count,
    v1,
};
use hookproof_view::{self as view, BodyView, escape_for_display, render_exact_text};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING};
use maud::{Markup, html};

use super::content::{Query, build_link};
use crate::{
    inbox::{DecodeError, Inbox, decode_body},
    record::{Attempt, LogPosition},
    verify::diagnose_attempt_signature,
};

const MAX_DISPLAYED_BODY_BYTES: usize = 64 * KIB;
/// Each update decompresses a displayed body again, so a larger one is only offered for download.
const MAX_DECOMPRESSED_BYTES: usize = MIB;
/// The newest requests are rendered up to this total size. The others load when they are expanded.
const PRELOADED_BYTES: usize = 32 * KIB;

pub struct RequestList<'a> {
    pub inbox: &'a Inbox,
    /// `open` lists the positions of the expanded requests, and `reveal` the unmasked values.
    pub query: &'a Query,
    pub max_payload: usize,
    /// In ascending order.
    pub unevaluated_positions: &'a [LogPosition],
}

impl RequestList<'_> {
    pub fn render_requests(&self, attempts: &[Attempt]) -> Markup {
        let mut total_bytes = 0;
        let unloaded_count = attempts.iter().rposition(|Attempt { request, .. }| {
            let is_encoded = request.get_header(&CONTENT_ENCODING).is_some();
            total_bytes += request.get_head_size()
                + if is_encoded { MAX_DISPLAYED_BODY_BYTES } else { request.body.len() };
            total_bytes > PRELOADED_BYTES
        });
        html! {
            @for (index, attempt) in attempts.iter().enumerate() {
                @let position = attempt.position.to_string();
                @let is_open = match self.query.find_value("open") {
                    Some(_) => self.query.has_item("open", &position),
                    None => index + 1 == attempts.len(),
                };
                @let message = attempt.to_proto(self.query.get_value("id"), 0);
                details .request data-key=(position) open[is_open] {
                    summary {
                        (view::render_request_summary(&message))
                        @if self.unevaluated_positions.binary_search(&attempt.position).is_ok() {
                            span .chip .doubtful { "after the outcome, not evaluated" }
                        }
                    }
                    @if is_open || Some(index) > unloaded_count { (self.render_details(attempt, &message)) }
                    @else { p .faint { "Not loaded yet." } }
                }
            }
        }
    }

    fn render_details(&self, attempt: &Attempt, message: &v1::ReceivedAttempt) -> Markup {
        let cause = diagnose_attempt_signature(self.inbox, attempt);
        html! {
            @if !message.detail.is_empty() {
                p .finding .(if attempt.is_scripted() { "doubtful" } else { "bad" }) {
                    (escape_for_display(&message.detail, 1000))
                    @if let Some(cause) = cause { br; b { "Likely cause: " } (cause) }
                }
            }
            div .halves {
                div { h3 { "Body" } (self.render_body(attempt, &message.headers)) }
                div {
                    (self.render_query(attempt, &message.path))
                    h3 { "Headers" }
                    dl .pairs .headers {
                        @for (index, header) in message.headers.iter().enumerate() {
                            @let name = header.get_original_name();
                            @let masked = mask_header(&header.name, &header.value);
                            dt { (name) }
                            dd {
                                @if masked == header.value { (render_exact_text(header.get_original_value())) }
                                @else { (self.render_secret(&format!("{}.h{index}", attempt.position), name, masked, header.get_original_value())) }
                            }
                        }
                    }
                    h3 { "Response" }
                    (view::render_response(message.answer.as_ref()))
                }
            }
        }
    }

    fn render_query(&self, attempt: &Attempt, path: &str) -> Markup {
        let Some((_, query)) = path.split_once('?') else { return html! {} };
        let parameters = query.split('&').filter(|parameter| !parameter.is_empty());
        html! {
            h3 { "Query" }
            @for (index, parameter) in parameters.enumerate() {
                @let key = format!("{}.q{index}", attempt.position);
                @let masked = mask_query(parameter);
                div .pairs .parameter { (self.render_secret(&key, &masked, &masked, parameter.as_bytes())) }
            }
        }
    }

    /// The response has `value` only if the request asks for it by `key`.
    fn render_secret(&self, key: &str, name: &str, masked: &str, value: &[u8]) -> Markup {
        let is_revealed = self.query.has_item("reveal", key);
        let action = if is_revealed { "Hide" } else { "Reveal" };
        html! {
            span { (render_exact_text(if is_revealed { value } else { masked.as_bytes() })) }
            button .inline type="button" data-reveal=(key) aria-label={ (action) " " (name) } { (action) }
        }
    }

    fn render_body(&self, attempt: &Attempt, headers: &[v1::Header]) -> Markup {
        let request = &attempt.request;
        let Some(body) = request.get_complete_body() else {
            return view::render_evicted_body(request.body_size as u64);
        };
        let declares_body = request.get_header(&TRANSFER_ENCODING).is_some()
            || request.get_header(&CONTENT_LENGTH).is_some_and(|length| length != "0");
        if body.is_empty() && declares_body && !attempt.is_scripted() {
            return html! { p .faint { "None was recorded." } };
        }
        let limit = MAX_DECOMPRESSED_BYTES.min(self.max_payload);
        let decoded = decode_body(&request.to_header_map(), body, limit);
        let decompressed = match &decoded {
            Ok(Cow::Owned(bytes)) => Some(bytes.as_slice()),
            Ok(Cow::Borrowed(_)) | Err(_) => None,
        };
        let is_too_large = matches!(decoded, Err(DecodeError::TooLarge { .. }));
        let body_view = BodyView {
            decompressed,
            max_displayed_bytes: MAX_DISPLAYED_BODY_BYTES,
            ..BodyView::new(body, body.len() as u64, headers)
        };
        let position = attempt.position.to_string();
        let build_download_link = |format: &str| {
            let (inbox, id) = (self.inbox.name.as_str(), self.query.get_value("id"));
            build_link(
                "/request",
                &[("inbox", inbox), ("id", id), ("position", &position), ("format", format)],
            )
        };
        // A clipboard holds only Unicode text, which some systems end at a NUL.
        let is_text = str::from_utf8(body).is_ok() && !body.contains(&0);
        html! {
            div .actions {
                span .faint { (format_count(body.len(), "byte")) }
                @if !body.is_empty() {
                    @if is_text { button type="button" data-copy=(build_download_link("body")) { "Copy body" } }
                    @else { button type="button" data-copy=(build_download_link("base64")) { "Copy as base64" } }
                    a .button href=(build_download_link("body")) download { "Download" }
                }
                @if decompressed.is_some() || is_too_large {
                    a .button href=(build_download_link("decompressed")) download { "Download decompressed" }
                }
                button type="button" data-copy=(build_download_link("curl")) title="Includes the masked values" { "Copy as curl" }
            }
            @match &decoded {
                Err(DecodeError::TooLarge { limit }) => p .faint { "Decompressed, it is over " (format_count(*limit, "byte")) ", and is not displayed." },
                Err(error) if !body.is_empty() => p .faint { "Not decompressed: " (error) "." },
                _ => {}
            }
            (body_view.render_tabs())
        }
    }
}
