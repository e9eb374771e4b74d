//! Converts a verdict to a `VerifyResponse`.

use hookproof_proto::{limits::MAX_RESPONSE_BYTES, time, v1};
use prost::Message;

use super::{hints::list_hints, target::VerifyTarget};
use crate::evaluator::{Report, RetryDelay, Run, Verdict, build_timeline};

/// The maximum length of each repeated field.
const MAX_LISTED_ITEMS: usize = 100;

pub fn build_response(target: &VerifyTarget, run: &Run, verdict: Verdict) -> v1::VerifyResponse {
    let options = &target.options;
    let mut timeline = build_timeline(run);
    let mut waits: Vec<_> = verdict.delays.iter().map(RetryDelay::to_proto).collect();
    let hints = if verdict.is_passed() { Vec::new() } else { list_hints(target, run, &verdict) };
    let report = Report {
        inbox_name: &target.inbox.name,
        event_id: &target.event_id,
        options,
        run,
        verdict: &verdict,
        timeline: &timeline,
        waits: &waits,
        hints: &hints,
    }
    .to_text();
    timeline.truncate(MAX_LISTED_ITEMS);
    waits.truncate(MAX_LISTED_ITEMS);
    v1::VerifyResponse {
        passed: verdict.is_passed(),
        inconclusive: !verdict.is_conclusive(),
        report,
        attempts: list_attempts(run, &target.event_id),
        outcome: run.get_outcome().cloned(),
        cursor: target.inbox.format_cursor(run.last_position),
        event_id: target.event_id.clone(),
        waits,
        policy: options.has_policy.then(|| options.policy.to_proto()),
        early_tolerance: Some(time::to_proto(options.early_tolerance)),
        late_tolerance: Some(time::to_proto(options.late_tolerance)),
        timeline,
        findings: verdict.findings.into_iter().take(MAX_LISTED_ITEMS).collect(),
    }
}

/// Omits every body, and the headers and path of an attempt that would exceed the response size.
fn list_attempts(run: &Run, event_id: &str) -> Vec<v1::ReceivedAttempt> {
    let mut remaining_bytes = MAX_RESPONSE_BYTES;
    let mut attempts = Vec::new();
    for received in run.iter_received().take(MAX_LISTED_ITEMS) {
        let mut attempt = received.to_proto(event_id, 0);
        let size = attempt.encoded_len();
        if size <= remaining_bytes {
            remaining_bytes -= size;
        } else {
            attempt.headers = Vec::new();
            attempt.path = String::new();
            attempt.authority = String::new();
        }
        attempts.push(attempt);
    }
    attempts
}
