//! The runs of a recorded event and their current verdicts, for the live page. A run has a
//! verdict only after a Verify call on it, since that call supplies the policy and the assertions.

use std::sync::Arc;

use super::target::VerifyTarget;
use crate::{
    evaluator::{Run, RunGap, Verdict},
    inbox::{Event, Inbox, Verification},
    record::{LogPosition, ReportedOutcome},
    state::VerifierState,
};

/// The entries of one run: those after `start`, up to and including `end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RunRange {
    pub start: LogPosition,
    /// `LogPosition::MAX` for the latest run.
    pub end: LogPosition,
}

pub struct RunEvaluation {
    pub target: VerifyTarget,
    pub run: Run,
    pub verdict: Verdict,
}

/// Returns at least one run, oldest first. As in Verify, a request after an outcome starts no run
/// unless the sender reports another run, or a cursor has selected it.
pub fn list_runs(event: &Event) -> Vec<RunRange> {
    let history = &event.history;
    let last_report = history.iter_reported_attempts().next_back();
    let last_sender_activity = last_report
        .map_or(LogPosition::START, |(position, _)| position)
        .max(history.last_replay_position);
    let cursor = event.iter_verifications().map(|verification| verification.after).max();
    let mut runs = Vec::new();
    let mut start = LogPosition::START;
    let mut outcomes = history.iter_outcomes().peekable();
    while let Some((end, reported)) = outcomes.next() {
        let next = outcomes.peek().map(|(_, next)| next);
        let has_later_run = if reported.is_from_followed_sender() {
            next.is_some() || last_sender_activity > end
        } else {
            next.is_some_and(|next| next.outcome.run > reported.outcome.run.max(1))
                || cursor >= Some(end)
        };
        if has_later_run {
            runs.push(RunRange { start, end });
            start = end;
        }
    }
    runs.push(RunRange { start, end: LogPosition::MAX });
    runs
}

impl RunRange {
    pub fn find_latest(event: &Event) -> Self {
        list_runs(event).pop().expect("an event has at least one run")
    }

    pub fn contains(self, position: LogPosition) -> bool {
        self.start < position && position <= self.end
    }

    pub fn find_outcome(self, event: &Event) -> Option<&Arc<ReportedOutcome>> {
        let mut outcomes = event.history.iter_outcomes();
        outcomes.find(|(position, _)| self.contains(*position)).map(|(_, reported)| reported)
    }

    /// Returns the latest Verify call that evaluated this run.
    pub fn find_verification(self, event: &Event) -> Option<&Arc<Verification>> {
        event
            .iter_verifications()
            .find(|verification| self.contains(verification.evaluated_through))
    }

    /// Returns the final verdict of the run's latest Verify call, if the run has no later entry.
    pub fn get_recorded_verdict(self, event: &Event) -> Option<&Verdict> {
        let verification = self.find_verification(event)?;
        let last_position = event.history.get_last_entry_position()?.min(self.end);
        verification
            .final_verdict
            .as_ref()
            .filter(|_| verification.evaluated_through == last_position)
    }

    /// Evaluates the run with the options of its latest Verify call. Returns `None` if there was no
    /// such call, or if the run now needs a policy that the call did not have.
    pub fn evaluate_run(
        self,
        state: &VerifierState,
        inbox: &Arc<Inbox>,
        event_id: &str,
    ) -> Option<RunEvaluation> {
        let (verification, recorded_verdict) = {
            let log = inbox.log.lock();
            let event = log.get_event(event_id)?;
            (self.find_verification(event)?.clone(), self.get_recorded_verdict(event).cloned())
        };
        let target = VerifyTarget {
            inbox: inbox.clone(),
            event_id: event_id.into(),
            after: self.start.max(verification.after),
            options: verification.options.clone(),
            is_followed: verification.is_followed,
            delivery: None,
        };
        let (run, verdict) = match target.evaluate_snapshot(&state.capture_timing()) {
            Ok((run, _)) if !target.options.has_policy && run.needs_policy() => return None,
            Ok(evaluation) => evaluation,
            Err(_) => (Run::new_empty(target.after), RunGap::Evicted.to_verdict()),
        };
        Some(RunEvaluation { target, run, verdict: recorded_verdict.unwrap_or(verdict) })
    }
}
