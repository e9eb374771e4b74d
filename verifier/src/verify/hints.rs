//! Notes that help to explain a verdict that did not pass.

use hookproof_proto::{
    limits::MIB,
    signing,
    text::{escape_controls, format_count, quote_text},
    v1::EventIdSource,
};

use super::target::VerifyTarget;
use crate::{
    evaluator::{Run, Verdict},
    inbox::Inbox,
    record::{Attempt, LogEntry, LogPosition},
};

/// `signing::diagnose` hashes and parses a body many times, so larger bodies are skipped.
const MAX_DIAGNOSED_BODY_BYTES: usize = MIB;
const MAX_DETAIL_HINTS: usize = 5;
const MAX_SCANNED_ENTRIES: u64 = 2000;

pub fn list_hints(target: &VerifyTarget, run: &Run, verdict: &Verdict) -> Vec<String> {
    if !run.has_received_attempt() {
        return explain_absence(target, verdict);
    }
    // The detail of an invalid signature is already in its finding.
    let details = run.attempts.iter().filter_map(|attempt| {
        let received = attempt.received.as_ref()?;
        let has_detail = !received.detail.is_empty() && !received.has_invalid_signature();
        has_detail.then(|| format!("attempt {}: {}", attempt.number, received.detail))
    });
    let hints = diagnose_signature(target, run).into_iter().chain(describe_request_hash(run));
    hints.chain(details.take(MAX_DETAIL_HINTS)).collect()
}

/// Explains a run that has no request.
fn explain_absence(target: &VerifyTarget, verdict: &Verdict) -> Vec<String> {
    // A `policy-mismatch` ends the call before the first attempt has had time to arrive.
    if !target.options.fixed_findings.is_empty() {
        return Vec::new();
    }
    let mut hints = describe_other_requests(&target.inbox, target.after);
    let log = target.inbox.log.lock();
    let has_earlier_requests = match target.event_id.as_str() {
        "" => log.count_requests() > 0,
        event_id => log.get_history(event_id).is_some_and(|history| !history.attempts.is_empty()),
    };
    if has_earlier_requests && target.after > LogPosition::START {
        hints.push(match target.event_id.as_str() {
            "" => "the inbox has requests from before after_cursor, but no new event since; to \
                   evaluate a replay, give its event_id"
                .into(),
            _ => "the event's requests all precede after_cursor or the requested run; no replay \
                  has reached the inbox since"
                .into(),
        });
    } else if log.count_requests() == 0 {
        let advice =
            if verdict.notes.is_empty() { "; check the URL that the sender has" } else { "" };
        hints.push(format!("no request has reached this inbox{advice}"));
    }
    hints
}

fn describe_request_hash(run: &Run) -> Option<String> {
    let is_hashed = run.iter_received().next()?.get_id_source() == EventIdSource::RequestHash;
    is_hashed.then(|| {
        "the request has no event id, so identical requests count as its retries, and a retry with \
         another body or URL counts as a new event; set the inbox's event_id if the sender has one"
            .into()
    })
}

/// Diagnoses the first invalid signature in `run`.
fn diagnose_signature(target: &VerifyTarget, run: &Run) -> Option<String> {
    let attempt = run.iter_received().find(|attempt| attempt.has_invalid_signature())?;
    let cause = diagnose_attempt_signature(&target.inbox, attempt)?;
    Some(format!("the likely cause of the bad signature: {cause}"))
}

/// Returns the likely cause if `attempt` has an invalid signature, as `verify-signature` gives it.
pub fn diagnose_attempt_signature(inbox: &Inbox, attempt: &Attempt) -> Option<String> {
    let signing = inbox.classifier.get_signing().filter(|_| attempt.has_invalid_signature())?;
    let body = attempt.request.get_complete_body()?;
    if body.len() > MAX_DIAGNOSED_BODY_BYTES {
        return None;
    }
    let headers = attempt.request.to_header_map();
    signing::diagnose(signing, &headers, body, attempt.receive_time)
}

/// Summarizes the inbox's recent requests. When an event has no attempt, the usual cause is that
/// its requests were rejected, or recorded under another event id.
pub fn describe_other_requests(inbox: &Inbox, after: LogPosition) -> Vec<String> {
    let log = inbox.log.lock();
    let scan_start = log.index.get_last_position().saturating_sub(MAX_SCANNED_ENTRIES);
    let after = after.max(scan_start).max(log.index.get_evicted_through());
    let entries = inbox.iter_entries(&log, "", after).into_iter().flatten();
    let (scripted, rejected): (Vec<_>, Vec<_>) = entries
        .filter_map(|(_, event, entry)| {
            let LogEntry::AttemptArrived { attempt_index } = entry else { return None };
            Some((&event.id, event.history.get_attempt(*attempt_index)?))
        })
        .partition(|(_, attempt)| attempt.is_scripted());

    let mut hints = Vec::new();
    if let Some((event_id, _)) = scripted.last() {
        hints.push(format!(
            "the inbox received {} for other events, the latest for {}",
            format_count(scripted.len(), "recent request"),
            quote_text(event_id)
        ));
    }
    if let Some((_, attempt)) = rejected.last() {
        hints.push(format!(
            "the inbox rejected {}; the reason for the latest: {}",
            format_count(rejected.len(), "recent request"),
            escape_controls(&attempt.detail)
        ));
    }
    hints
}
