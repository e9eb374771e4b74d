//! The text form of responses, states and outcomes, and the rows of the table of waits. Reports,
//! pages and commands share them. JSON, flags and metric labels use `to_keyword` instead.

use std::{fmt, time::Duration};

use crate::{
    FindingRule,
    policy::Window,
    text::{escape_controls, format_count},
    time,
    v1::{self, DeadLetterReason, Fault},
};

const MAX_RETRY_AFTER_CHARS: usize = 40;

/// Formats a state, such as "dead-lettered".
pub fn format_state(state: v1::State) -> String {
    state.to_keyword().replace('_', "-")
}

/// Formats why a sender got no response, such as "timeout".
pub fn format_failure(failure: v1::Failure) -> String {
    failure.to_keyword().replace('_', " ")
}

/// Formats an outcome's state and reason, such as "dead-lettered (not retryable)".
pub fn format_final_state(outcome: &v1::Outcome) -> String {
    let state = format_state(outcome.state());
    if outcome.reason() == DeadLetterReason::Unspecified {
        return state;
    }
    format!("{state} ({})", outcome.reason().to_keyword().replace('_', " "))
}

/// Formats an outcome, such as "dead-lettered (exhausted) after 4 attempts". An attempt count of
/// 0 is omitted, because `ReportOutcome` does not require one.
pub fn format_outcome(outcome: &v1::Outcome) -> String {
    let state = format_final_state(outcome);
    if outcome.attempts == 0 {
        return state;
    }
    format!("{state} after {}", format_count(outcome.attempts, "attempt"))
}

/// Appends a peer's `detail` to `text`, with control characters escaped.
pub fn append_detail(text: String, detail: &str) -> String {
    if detail.is_empty() { text } else { format!("{text}: {}", escape_controls(detail)) }
}

/// Formats a scripted or recorded response, such as "503", "connection reset" or "200, body cut
/// off". `status` is 0 if none was sent.
pub fn format_response(status: u32, fault: Fault) -> String {
    match fault {
        Fault::Reset => "connection reset".into(),
        Fault::Close => "connection closed".into(),
        Fault::Garbage => "not HTTP".into(),
        Fault::Truncate => format!("{status}, body cut off"),
        Fault::Stall => format!("{status}, stalled body"),
        Fault::Drip | Fault::Flood => format!("{status}, endless body"),
        Fault::Hang => "no answer".into(),
        Fault::Unspecified if status == 0 => "no answer".into(),
        Fault::Unspecified => status.to_string(),
    }
}

/// Formats a recorded response in full, such as "429, Retry-After: 2" or "no answer; hung up
/// after 2s".
pub fn format_answer(answer: &v1::Answer) -> String {
    let mut text = format_response(answer.status, answer.fault());
    if answer.status == 0 && matches!(answer.fault(), Fault::Unspecified | Fault::Hang) {
        let duration = time::format(time::from_proto_or_zero(answer.duration));
        text += &format!("; hung up after {duration}");
    }
    if !answer.retry_after.is_empty() {
        let header: String = answer.retry_after.chars().take(MAX_RETRY_AFTER_CHARS).collect();
        text += &format!(", Retry-After: {}", escape_controls(&header));
    }
    text
}

/// What the policy allows before one retry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AllowedWait<'a> {
    Window(Window),
    NoRetry,
    /// The wait was not evaluated, for the given reason.
    Excused(&'a str),
}

impl AllowedWait<'_> {
    pub fn as_window(self) -> Option<Window> {
        match self {
            Self::Window(window) => Some(window),
            Self::NoRetry | Self::Excused(_) => None,
        }
    }
}

impl fmt::Display for AllowedWait<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Window(window) => window.fmt(f),
            Self::NoRetry => f.write_str("no retry"),
            Self::Excused(excuse) => f.write_str(excuse),
        }
    }
}

/// The typed form of a `v1::Wait`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RetryWait<'a> {
    pub allowed: AllowedWait<'a>,
    /// `None` if the retry has not arrived, or either end of the wait was not observed.
    pub observed: Option<Duration>,
    /// The stall and outage time that was added to the late tolerance.
    pub widened: Option<Duration>,
}

impl<'a> From<&'a v1::Wait> for RetryWait<'a> {
    fn from(wait: &'a v1::Wait) -> Self {
        let allowed = match wait.allowed {
            Some(window) => AllowedWait::Window(Window {
                min: time::from_proto_or_zero(window.min),
                max: time::from_proto_or_zero(window.max),
            }),
            None if wait.excuse.is_empty() => AllowedWait::NoRetry,
            None => AllowedWait::Excused(&wait.excuse),
        };
        Self { allowed, observed: to_duration(wait.observed), widened: to_duration(wait.widened) }
    }
}

/// One row of the table of waits: an attempt, the wait before it, and the rules that it broke.
#[derive(Debug, Clone, PartialEq)]
pub struct TimelineRow<'a> {
    pub attempt: u32,
    /// `None` for a retry that the policy requires and that has not arrived.
    pub entry: Option<&'a v1::TimelineEntry>,
    /// The offset of the attempt's arrival from the run's first arrival.
    pub start: Option<Duration>,
    /// The offset from which the next wait is measured.
    pub end: Option<Duration>,
    /// `None` for the first attempt.
    pub wait: Option<RetryWait<'a>>,
    pub broken_rules: Vec<FindingRule>,
}

impl TimelineRow<'_> {
    /// Returns the text of the response column.
    pub fn get_response_text(&self) -> &str {
        self.entry.map_or("has not come", |entry| &entry.answer)
    }
}

/// Joins the `timeline`, `waits` and `findings` of a `VerifyResponse` into rows.
pub fn build_timeline_rows<'a>(
    timeline: &'a [v1::TimelineEntry],
    waits: &'a [v1::Wait],
    findings: &[v1::Finding],
) -> Vec<TimelineRow<'a>> {
    let build_row = |index: usize| {
        let entry = timeline.get(index);
        let wait = index.checked_sub(1).and_then(|previous| waits.get(previous));
        let attempt = entry.map(|entry| entry.attempt).or(wait.map(|wait| wait.attempt))?;
        let findings = findings.iter().filter(|finding| finding.attempt == attempt);
        Some(TimelineRow {
            attempt,
            entry,
            start: entry.and_then(|entry| to_duration(entry.start)),
            end: entry.and_then(|entry| to_duration(entry.end)),
            wait: wait.map(RetryWait::from),
            broken_rules: findings.filter_map(v1::Finding::parse_rule).collect(),
        })
    };
    (0..=timeline.len()).map_while(build_row).collect()
}

fn to_duration(duration: Option<prost_types::Duration>) -> Option<Duration> {
    duration.is_some().then(|| time::from_proto_or_zero(duration))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answer_text_has_status_fault_and_retry_after() {
        for (status, fault, retry_after, expected) in [
            (503, Fault::Unspecified, "", "503"),
            (429, Fault::Unspecified, "2\n", "429, Retry-After: 2\\n"),
            (0, Fault::Reset, "", "connection reset"),
            (200, Fault::Truncate, "", "200, body cut off"),
            (0, Fault::Hang, "", "no answer; hung up after 2s"),
        ] {
            let answer = v1::Answer {
                status,
                fault: fault.into(),
                retry_after: retry_after.into(),
                duration: Some(time::to_proto(Duration::from_secs(2))),
                ..Default::default()
            };
            assert_eq!(format_answer(&answer), expected);
        }
    }

    #[test]
    fn outcome_text_omits_unset_fields() {
        let mut outcome = v1::Outcome::default();
        outcome.set_state(v1::State::DeadLettered);
        assert_eq!(format_outcome(&outcome), "dead-lettered");
        outcome.set_reason(DeadLetterReason::NotRetryable);
        outcome.attempts = 2;
        assert_eq!(format_outcome(&outcome), "dead-lettered (not retryable) after 2 attempts");
    }

    #[test]
    fn rows_pair_each_wait_with_the_next_attempt_and_include_a_missing_retry() {
        let timeline = [1, 2].map(|attempt| v1::TimelineEntry { attempt, ..Default::default() });
        let waits = [
            v1::Wait { attempt: 2, excuse: "hastened".into(), ..Default::default() },
            v1::Wait { attempt: 3, ..Default::default() },
        ];
        let findings = [v1::Finding::new(FindingRule::RetryMissing, 3, String::new())];
        let rows = build_timeline_rows(&timeline, &waits, &findings);

        let allowed: Vec<_> = rows.iter().map(|row| row.wait.map(|wait| wait.allowed)).collect();
        assert_eq!(
            allowed,
            [None, Some(AllowedWait::Excused("hastened")), Some(AllowedWait::NoRetry)]
        );
        assert_eq!((rows[2].attempt, rows[2].get_response_text()), (3, "has not come"));
        assert_eq!(rows[2].broken_rules, [FindingRule::RetryMissing]);
        assert_eq!(build_timeline_rows(&timeline, &waits[..1], &[]).len(), 2);
        assert!(build_timeline_rows(&[], &[], &[]).is_empty());
    }
}
