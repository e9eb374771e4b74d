//! Formats the API messages that only the commands print. `hookproof_proto::describe` has the
//! forms that reports and pages share. Control characters in a peer's text are escaped.

use std::time::SystemTime;

use hookproof_proto::{
    describe::{append_detail, format_failure, format_outcome},
    text::escape_controls,
    time,
    v1::{self, endpoint_change::Kind},
};

/// Formats a duration, or "-" if it is unset.
pub fn format_duration(duration: Option<prost_types::Duration>) -> String {
    if duration.is_none() {
        return "-".into();
    }
    time::format(time::from_proto_or_zero(duration))
}

/// Formats a time as RFC 3339 in UTC with milliseconds, or "-" if it is unset.
pub fn format_timestamp(timestamp: Option<prost_types::Timestamp>) -> String {
    match timestamp.map(SystemTime::try_from) {
        Some(Ok(time)) => humantime::format_rfc3339_millis(time).to_string(),
        Some(Err(_)) | None => "-".into(),
    }
}

/// Formats an outcome such as "dead-lettered (exhausted) after 4 attempts", followed by its detail.
pub fn format_detailed_outcome(outcome: &v1::Outcome) -> String {
    append_detail(format_outcome(outcome), &outcome.detail)
}

/// Formats the status that the sender received, or the class of failure if it received none.
pub fn format_reply(reply: Option<&v1::Reply>) -> String {
    match reply {
        None => "-".into(),
        Some(reply) if reply.status != 0 => reply.status.to_string(),
        Some(reply) => format_failure(reply.failure()),
    }
}

/// Like [`format_reply`], but a failure is followed by its detail.
pub fn format_detailed_reply(reply: Option<&v1::Reply>) -> String {
    let text = format_reply(reply);
    match reply {
        Some(reply) if reply.status == 0 => append_detail(text, &reply.detail),
        _ => text,
    }
}

/// Formats an attempt, such as "attempt 2: 503 in 1.2ms; next in 200ms".
pub fn format_attempt(attempt: &v1::Attempt) -> String {
    let reply = format_detailed_reply(attempt.reply.as_ref());
    let mut text =
        format!("attempt {}: {reply} in {}", attempt.number, format_duration(attempt.duration));
    if attempt.planned_delay.is_some() {
        text += &format!("; next in {}", format_duration(attempt.planned_delay));
    }
    if let Some(change) = &attempt.endpoint_change {
        let description = match change.kind() {
            Kind::BreakerOpened => "opened its circuit breaker",
            Kind::Recovered => "recovered",
            Kind::Disabled => "was disabled",
            Kind::Unspecified => "changed",
        };
        let [id, tenant] = [&change.endpoint_id, &change.tenant].map(|name| escape_controls(name));
        text = append_detail(
            format!("{text}; endpoint {id} of {tenant} {description}"),
            &change.reason,
        );
    }
    text
}

pub fn format_replay(replay: &v1::ReplayRecord) -> String {
    append_detail(format!("replayed by {}", escape_controls(&replay.operator)), &replay.reason)
}

pub fn format_delivery_count(count: u64) -> String {
    format!("{count} {}", if count == 1 { "delivery" } else { "deliveries" })
}
