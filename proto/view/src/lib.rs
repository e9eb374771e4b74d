//! The HTML views that the live page and the HTML reports share. They use no script, and `maud`
//! escapes every value.

mod body;
mod document;
mod event;
mod form;
mod json;
mod label;
mod message;
mod prefix;
mod request;
mod scale;
mod text;
mod timeline;
mod trace;

pub use self::{
    body::{BodyView, MAX_DISPLAYED_BODY_BYTES},
    document::{CONTENT_SECURITY_POLICY, render_styled_document},
    event::{render_findings, render_outcome, render_policy_fact},
    label::{
        get_state_class, get_status_class, render_badge, render_response_chip, render_state_badge,
        render_time,
    },
    message::{format_path, render_headers},
    request::{render_evicted_body, render_request_summary, render_response},
    scale::TimeScale,
    text::{escape_for_display, render_exact_text},
    timeline::render_timeline,
    trace::{TraceAxis, format_span_summary, render_waterfall},
};
