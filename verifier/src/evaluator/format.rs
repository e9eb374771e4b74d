//! The text of attempts and outcomes in findings and timelines.

use hookproof_proto::{
    describe,
    text::format_count,
    time,
    v1::{self, DeadLetterReason, Failure},
};
use hookproof_runtime::virtual_time::VirtualInstant;

use super::{
    context::Continuation,
    run::{CorrelatedAttempt, Run},
};

/// Returns one entry for each attempt of `run`.
pub fn build_timeline(run: &Run) -> Vec<v1::TimelineEntry> {
    let origin = run.iter_received().next().map(|first| first.arrived_at);
    let to_offset = |instant: Option<VirtualInstant>| Some(time::to_proto(instant? - origin?));
    let build_entry = |attempt: &CorrelatedAttempt| {
        let response = attempt.get_response();
        v1::TimelineEntry {
            attempt: attempt.number,
            start: to_offset(attempt.get_arrival_time()),
            end: to_offset(response.map(|response| response.get_gap_start())),
            status: response.map_or(0, |response| response.status.into()),
            answer: format_attempt_result(attempt),
        }
    };
    run.attempts.iter().map(build_entry).collect()
}

/// Formats an attempt, such as "attempt 2 (500)".
pub fn format_attempt(attempt: &CorrelatedAttempt) -> String {
    format!("attempt {} ({})", attempt.number, format_attempt_result(attempt))
}

/// Formats what the policy promises, as the object of a sentence.
pub fn format_continuation(continuation: Continuation) -> &'static str {
    match continuation {
        Continuation::Redirect(_) => "an immediate request to its Location (follow_redirects)",
        Continuation::InstantRetry => "an immediate repeat (instant_retry_on_reset)",
    }
}

/// Formats the response, and what the followed sender's report adds to it.
fn format_attempt_result(attempt: &CorrelatedAttempt) -> String {
    let reported = attempt.reported.as_ref();
    let failure = reported.map_or(Failure::Unspecified, |reported| reported.failure);
    let Some(received) = &attempt.received else {
        return match reported.map_or(0, |reported| reported.status) {
            0 => format!("never arrived: {}", describe::format_failure(failure)),
            status => format!("{status}, reported by the sender but not received here"),
        };
    };
    let Some(response) = &received.response else { return "no answer yet".into() };
    let mut text = describe::format_answer(&response.to_proto(received));
    if failure == Failure::Interrupted {
        text += ", sender interrupted";
    } else if failure != Failure::Unspecified && response.status > 0 {
        text += ", which the sender did not get";
    }
    text
}

/// Formats an outcome, such as "dead_lettered (not_retryable) after 2 attempts". Unlike
/// `describe::format_outcome`, it uses the keywords that the kits accept for `expect_state` and
/// `ReportOutcome`, because a report is the message of a failed assertion on those values.
pub fn format_outcome_keywords(outcome: &v1::Outcome) -> String {
    let mut text = outcome.state().to_keyword();
    if outcome.reason() != DeadLetterReason::Unspecified {
        text += &format!(" ({})", outcome.reason().to_keyword());
    }
    if outcome.attempts > 0 {
        text += &format!(" after {}", format_count(outcome.attempts, "attempt"));
    }
    text
}
