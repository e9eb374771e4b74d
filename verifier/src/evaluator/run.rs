//! Selects one run from an event's history, and correlates its requests with the followed
//! sender's reports.

use std::{collections::BTreeMap, sync::Arc};

use hookproof_proto::v1;
use hookproof_runtime::virtual_time::VirtualInstant;

use super::run_gap::{RunGap, find_report_gap};
use crate::record::{
    Attempt, Disposition, EventHistory, LogPosition, RecordedResponse, ReportedAttempt,
    ReportedOutcome,
};

/// One attempt, as the inbox received it, as the followed sender reported it, or both.
#[derive(Debug, Clone)]
pub struct CorrelatedAttempt {
    /// The followed sender's number, or else the inbox's.
    pub number: u32,
    pub received: Option<Attempt>,
    pub reported: Option<Arc<ReportedAttempt>>,
}

impl CorrelatedAttempt {
    fn from_received(number: u32, received: &Attempt) -> Self {
        Self { number, received: Some(received.clone()), reported: None }
    }

    pub fn get_arrival_time(&self) -> Option<VirtualInstant> {
        Some(self.received.as_ref()?.arrived_at)
    }

    pub fn get_response(&self) -> Option<&RecordedResponse> {
        self.received.as_ref()?.response.as_ref()
    }

    /// Whether the request arrived and has no response yet.
    pub fn is_awaiting_response(&self) -> bool {
        self.received.as_ref().is_some_and(|received| received.response.is_none())
    }

    /// Whether the followed sender stopped during this attempt. It repeats such an attempt
    /// whenever it restarts.
    pub fn is_interrupted(&self) -> bool {
        self.reported.as_ref().is_some_and(|reported| reported.failure == v1::Failure::Interrupted)
    }

    /// Explains a report with no request, if that request went to an earlier inbox, or is recorded
    /// in another run.
    fn find_gap(&self, history: &EventHistory) -> Option<RunGap> {
        let reported = self.reported.as_ref().filter(|_| self.received.is_none())?;
        if reported.predates_inbox {
            return Some(RunGap::AttemptsMissing);
        }
        let is_in_other_run = reported.status != 0
            && iter_matched(history)
                .any(|received| received.request.parse_attempt_header() == Some(self.number));
        is_in_other_run.then_some(RunGap::AttemptRepeated(self.number))
    }

    pub fn is_hastened(&self) -> bool {
        self.reported.as_ref().is_some_and(|reported| reported.hastened)
    }
}

/// The attempts from an event's first delivery or from a replay, up to their outcome.
#[derive(Debug, Clone, Default)]
pub struct Run {
    pub attempts: Vec<CorrelatedAttempt>,
    pub reported_outcome: Option<Arc<ReportedOutcome>>,
    /// An attempt that arrived after the followed sender's outcome, with no replay reported.
    pub attempt_after_outcome: Option<Attempt>,
    /// The number of further outcomes that were reported for this run.
    pub repeated_outcome_count: usize,
    /// Whether the followed sender makes this run, and so reports each attempt and the outcome.
    pub is_followed: bool,
    /// The position of the last entry that belongs to this run.
    pub last_position: LogPosition,
    /// Why the run cannot be evaluated.
    pub gap: Option<RunGap>,
}

impl Run {
    /// Returns the run of an event that has no entries after `after`.
    pub fn new_empty(after: LogPosition) -> Self {
        Self { last_position: after, ..Self::default() }
    }

    /// Selects the first run after `after`, truncated to `attempt_limit` attempts. `is_followed`
    /// applies only until the run has an outcome, whose source then decides.
    pub fn from_history(
        history: &EventHistory,
        after: LogPosition,
        is_followed: bool,
        attempt_limit: usize,
    ) -> Self {
        let mut run = match history.iter_outcomes().find(|(position, _)| *position > after) {
            Some((position, reported)) => Self {
                reported_outcome: (!reported.is_lost()).then(|| reported.clone()),
                gap: reported.is_lost().then_some(RunGap::OutcomeLost),
                is_followed: reported.is_from_followed_sender(),
                last_position: position,
                ..Self::default()
            },
            None => Self {
                is_followed,
                last_position: history.get_last_entry_position().unwrap_or_default().max(after),
                ..Self::default()
            },
        };
        if run.is_followed {
            let outcomes = history.iter_outcomes().map(|(position, _)| position);
            let start = outcomes.take_while(|position| *position <= after).last();
            let has_ended = run.reported_outcome.is_some() || run.gap.is_some();
            let end = has_ended.then_some(run.last_position);
            run.correlate_attempts(history, start.unwrap_or_default(), end);
            run.attempts.truncate(attempt_limit);
            run.attempt_after_outcome = run.find_attempt_after_outcome(history).cloned();
        } else {
            run.collect_external_attempts(history, after, attempt_limit);
        }
        run
    }

    pub fn get_outcome(&self) -> Option<&v1::Outcome> {
        Some(&self.reported_outcome.as_ref()?.outcome)
    }

    /// Whether the verdict depends on a policy: the first attempt has failed, or a second one
    /// arrived before the first had succeeded.
    pub fn needs_policy(&self) -> bool {
        let mut received = self.iter_received();
        let Some(first) = received.next() else { return false };
        match (first.get_success(), received.next()) {
            (Some(success), Some(second)) => second.arrived_at < success.started_at,
            (Some(_), None) => false,
            (None, Some(_)) => true,
            (None, None) => first.is_scripted() && first.is_complete,
        }
    }

    pub fn iter_received(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter_map(|attempt| attempt.received.as_ref())
    }

    /// Returns the followed sender's number for this run, once it has reported any part of it.
    pub fn get_number(&self) -> Option<u32> {
        let first_report = self.attempts.iter().find_map(|attempt| attempt.reported.as_ref());
        let outcome = self.get_outcome().filter(|_| self.is_followed);
        outcome.map(|outcome| outcome.run).or(first_report.map(|report| report.run))
    }

    pub fn has_received_attempt(&self) -> bool {
        self.iter_received().next().is_some()
    }

    /// Whether the followed sender has yet to report `attempt`. Its report could excuse a finding.
    pub fn is_awaiting_report(&self, attempt: &CorrelatedAttempt) -> bool {
        let Some(received) = &attempt.received else { return false };
        self.is_followed
            && self.reported_outcome.is_none()
            && attempt.reported.is_none()
            && received.request.parse_attempt_header().is_some()
    }

    /// Collects the attempts of a sender that is not followed.
    fn collect_external_attempts(
        &mut self,
        history: &EventHistory,
        after: LogPosition,
        attempt_limit: usize,
    ) {
        // Attempts after the outcome belong to this run too, unless a later run has an outcome.
        let mut end = LogPosition::MAX;
        let run_number = self.get_outcome().map_or(0, |outcome| outcome.run.max(1));
        for (_, later) in history.iter_outcomes().filter(|(position, _)| *position > after).skip(1)
        {
            if later.outcome.run > run_number {
                end = self.last_position;
                break;
            }
            self.repeated_outcome_count += 1;
        }
        let is_in_run = |received: &&Attempt| after < received.position && received.position <= end;
        let mut number = 0;
        for received in iter_matched(history).filter(is_in_run).take(attempt_limit) {
            number = received.number.max(number + 1);
            self.attempts.push(CorrelatedAttempt::from_received(number, received));
        }
    }

    fn find_attempt_after_outcome<'a>(&self, history: &'a EventHistory) -> Option<&'a Attempt> {
        // Anything that the sender reports after its outcome starts another run.
        let last_report = history.iter_reported_attempts().next_back();
        let last_report_position = last_report.map_or(LogPosition::START, |(position, _)| position);
        let has_later_run =
            last_report_position.max(history.last_replay_position) >= self.last_position;
        if self.reported_outcome.is_none() || has_later_run {
            return None;
        }
        history.attempts.back().filter(|last| {
            last.is_scripted()
                && last.position > self.last_position
                && self.iter_received().all(|received| received.position != last.position)
        })
    }

    /// Pairs requests with the followed sender's reports by `x-attempt`, for the run between the
    /// outcomes at `start` and `end`. Requests and reports arrive on different connections, so only
    /// the reports and outcomes are in the sender's order.
    fn correlate_attempts(
        &mut self,
        history: &EventHistory,
        start: LogPosition,
        end: Option<LogPosition>,
    ) {
        let is_in_run = |position| start < position && end.is_none_or(|end| position < end);
        let mut reports = Vec::new();
        let mut previous_report = None;
        for (position, reported) in history.iter_reported_attempts() {
            if position < start {
                previous_report = Some(reported);
            } else if is_in_run(position) {
                reports.push(reported);
            }
        }
        let outcome = self.reported_outcome.as_deref();
        self.gap = self.gap.or(find_report_gap(previous_report, &reports, outcome));

        // A replay continues the numbering. A new delivery of the same event restarts it at 1, and a
        // restored store at an earlier number.
        let replayed_report = previous_report.filter(|previous| match reports.first() {
            Some(first) => {
                first.delivery_id == previous.delivery_id && first.number > previous.number
            }
            None => {
                history.last_replay_position > start
                    || !has_repeated_request(history, start, previous.number)
            }
        });
        let first_number = replayed_report.map_or(1, |previous| previous.number + 1);
        // Only a replay's request can arrive before the outcome of the previous run, and it then
        // follows that run's last request.
        let requests_after = match replayed_report {
            Some(_) => find_last_request(history, start, first_number),
            None => start,
        };

        let mut by_number = BTreeMap::new();
        for reported in reports {
            let (number, reported) = (reported.number, Some(reported.clone()));
            by_number.insert(number, CorrelatedAttempt { number, received: None, reported });
        }
        let mut uncorrelated = Vec::new();
        for received in iter_matched(history).filter(|received| received.position > requests_after)
        {
            let Some(number) = received.request.parse_attempt_header() else {
                if is_in_run(received.position) {
                    uncorrelated.push(CorrelatedAttempt::from_received(received.number, received));
                }
                continue;
            };
            if number < first_number {
                continue;
            }
            // Once the run has ended, an unreported number belongs to a replay, and a repeated number
            // after the outcome belongs to a new delivery.
            match by_number.get_mut(&number) {
                Some(attempt) if attempt.received.is_none() => {
                    attempt.received = Some(received.clone());
                }
                Some(_) if is_in_run(received.position) => {
                    self.gap.get_or_insert(RunGap::AttemptRepeated(number));
                    uncorrelated.push(CorrelatedAttempt::from_received(number, received));
                }
                None if end.is_none() => {
                    by_number.insert(number, CorrelatedAttempt::from_received(number, received));
                }
                Some(_) | None => {}
            }
        }
        self.gap =
            self.gap.or_else(|| by_number.values().find_map(|attempt| attempt.find_gap(history)));
        self.attempts = by_number.into_values().chain(uncorrelated).collect();
    }
}

fn iter_matched(history: &EventHistory) -> impl Iterator<Item = &Attempt> {
    history.attempts.iter().filter(|attempt| attempt.disposition != Disposition::Unmatched)
}

/// Whether a request after `start` has an `x-attempt` of at most `last_number`.
fn has_repeated_request(history: &EventHistory, start: LogPosition, last_number: u32) -> bool {
    let mut requests = iter_matched(history).filter(|received| received.position > start);
    requests
        .any(|received| received.get_sender_number().is_some_and(|number| number <= last_number))
}

/// Returns the position of the last request before `end` whose `x-attempt` is below `number_limit`.
fn find_last_request(history: &EventHistory, end: LogPosition, number_limit: u32) -> LogPosition {
    let last_request = history.attempts.iter().rfind(|received| {
        received.position < end
            && received.request.parse_attempt_header().is_some_and(|number| number < number_limit)
    });
    last_request.map_or(LogPosition::START, |received| received.position)
}
