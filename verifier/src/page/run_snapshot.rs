//! What the page of an event copies from the log, so that it renders without the lock.

use std::{ops::Range, sync::Arc};

use super::content::{PageError, Query};
use crate::{
    evaluator::Run,
    inbox::{Event, EventLog, Inbox},
    record::{Attempt, EventHistory, LogPosition, ReportedOutcome},
    verify::{RunRange, list_runs},
};

pub const REQUESTS_PER_PAGE: usize = 25;
pub const MAX_TIMELINE_ROWS: usize = 100;

pub struct RunSnapshot {
    pub run_count: usize,
    /// From 1.
    pub run_number: usize,
    pub range: RunRange,
    /// Truncated to `MAX_TIMELINE_ROWS` attempts.
    pub run: Run,
    pub outcome: Option<Arc<ReportedOutcome>>,
    pub is_verified: bool,
    /// Whether entries of this run were evicted.
    pub is_evicted: bool,
    pub evicted_request_count: u64,
    pub requests: RequestPage,
    /// The requests after the followed sender's outcome that no run evaluates, in ascending order.
    pub unevaluated_positions: Vec<LogPosition>,
}

/// Consecutive requests of a run, including those that used no step.
pub struct RequestPage {
    pub attempts: Vec<Attempt>,
    pub indexes: Range<usize>,
    pub total_count: usize,
    /// The `before` of the next page, unless that is the last page.
    pub newer_page_end: Option<LogPosition>,
}

/// `query` selects the event with `id`, the run with `run`, and the requests with `before`. The
/// defaults are the latest run and its latest requests.
pub fn take_snapshot(inbox: &Inbox, query: &Query) -> Result<RunSnapshot, PageError> {
    let run_number: Option<usize> = query.parse_number("run")?;
    let before = query.parse_number("before")?.unwrap_or(LogPosition::MAX);
    let event_id = query.get_value("id");
    let log = inbox.log.lock();
    let event = find_event(&log, event_id)?;
    let history = &event.history;
    let runs = list_runs(event);
    let run_number = run_number.unwrap_or(runs.len()).clamp(1, runs.len());
    let range = runs[run_number - 1];

    let select_run = |range: RunRange| {
        Run::from_history(history, range.start, history.has_reported_attempt(), MAX_TIMELINE_ROWS)
    };
    // A replay's first request can precede the outcome of the previous run.
    let find_first_position = |range: RunRange, run: &Run| {
        let first_request = run.iter_received().next();
        first_request.map_or(LogPosition::MAX, |first| first.position).min(range.start + 1)
    };
    let run = select_run(range);
    let start = if run_number == 1 { LogPosition::START } else { find_first_position(range, &run) };
    let end = (runs.get(run_number))
        .map_or(LogPosition::MAX, |next| find_first_position(*next, &select_run(*next)));
    let is_evicted = log.check_retained(event_id, range.start).is_err();
    let verification = range.find_verification(event);
    let has_quiet_period = verification.is_some_and(|call| call.options.quiet_period.is_some());
    Ok(RunSnapshot {
        unevaluated_positions: list_unevaluated_positions(history, &run, end, has_quiet_period),
        run_count: runs.len(),
        run_number,
        range,
        run,
        outcome: range.find_outcome(event).cloned(),
        is_verified: verification.is_some(),
        is_evicted,
        evicted_request_count: if is_evicted { event.count_evicted_requests() } else { 0 },
        requests: select_requests(history, start..end, before),
    })
}

/// The error says whether the event was evicted.
pub fn find_event<'a>(log: &'a EventLog, event_id: &str) -> Result<&'a Event, PageError> {
    log.get_event(event_id).ok_or_else(|| {
        let evicted_attempt_count = log.count_tombstone_attempts(event_id);
        let may_be_evicted = log.check_absence_provable(event_id).is_err();
        let event_id = event_id.into();
        match evicted_attempt_count {
            Some(attempt_count) => PageError::EventEvicted { event_id, attempt_count },
            None if may_be_evicted => PageError::EventPossiblyEvicted { event_id },
            None => PageError::EventNotFound { event_id },
        }
    })
}

/// A followed sender's outcome is final, so only a call with a quiet period evaluates a later
/// request. `end` is the first position of the next run.
fn list_unevaluated_positions(
    history: &EventHistory,
    run: &Run,
    end: LogPosition,
    has_quiet_period: bool,
) -> Vec<LogPosition> {
    if !run.is_followed || run.reported_outcome.is_none() {
        return Vec::new();
    }
    let late_attempt = run.attempt_after_outcome.iter().filter(|_| has_quiet_period);
    let evaluated: Vec<_> =
        run.iter_received().chain(late_attempt).map(|attempt| attempt.position).collect();
    let start = history.attempts.partition_point(|attempt| attempt.position <= run.last_position);
    let positions = history.attempts.range(start..).map(|attempt| attempt.position);
    positions
        .take_while(|position| *position < end)
        .filter(|position| !evaluated.contains(position))
        .collect()
}

fn select_requests(
    history: &EventHistory,
    positions: Range<LogPosition>,
    before: LogPosition,
) -> RequestPage {
    let attempts = &history.attempts;
    let find_index = |position| attempts.partition_point(|attempt| attempt.position < position);
    let run_start = find_index(positions.start);
    let run_end = find_index(positions.end).max(run_start);
    let end = find_index(before).clamp(run_start, run_end);
    let start = end.saturating_sub(REQUESTS_PER_PAGE).max(run_start);
    let newer_end = end + REQUESTS_PER_PAGE;
    RequestPage {
        attempts: attempts.range(start..end).cloned().collect(),
        indexes: start - run_start..end - run_start,
        total_count: run_end - run_start,
        newer_page_end: (newer_end < run_end).then(|| attempts[newer_end].position),
    }
}
