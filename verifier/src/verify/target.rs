//! The run that a Verify call or a page evaluates.

use std::sync::Arc;

use crate::{
    error::RequestError,
    evaluator::{
        Run, RunGap, TimingContext, Verdict, VerifyOptions, compute_attempt_limit, evaluate_run,
    },
    inbox::Inbox,
    record::{DeliveryIdentity, EventHistory, LogPosition},
};

pub struct VerifyTarget {
    pub inbox: Arc<Inbox>,
    /// Empty if the request named no event and none arrived.
    pub event_id: String,
    /// The run is the first one after this position.
    pub after: LogPosition,
    pub options: VerifyOptions,
    /// Whether the followed sender is known to have a delivery of the event.
    pub is_followed: bool,
    /// The followed sender's delivery, if it was looked up. The runs of earlier deliveries of the
    /// event are skipped.
    pub delivery: Option<DeliveryIdentity>,
}

impl VerifyTarget {
    /// Copies the run out of the log and evaluates the copy, so that the lock is held briefly.
    /// `timing` must be captured first, or an attempt before `timing.now` could be missing.
    pub fn evaluate_snapshot(
        &self,
        timing: &TimingContext,
    ) -> Result<(Run, Verdict), RequestError> {
        let run = self.copy_run()?;
        if self.inbox.log.lock().may_have_lost_entries(&self.event_id, self.after) {
            return Ok((run, RunGap::Evicted.to_verdict()));
        }
        let verdict = evaluate_run(&self.options, &run, timing);
        Ok((run, verdict))
    }

    pub fn has_received_request(&self) -> bool {
        let log = self.inbox.log.lock();
        log.get_history(&self.event_id).is_some_and(|history| !history.attempts.is_empty())
    }

    pub fn is_from_other_sender(&self) -> bool {
        self.inbox
            .log
            .lock()
            .get_history(&self.event_id)
            .is_some_and(EventHistory::is_from_other_sender)
    }

    fn copy_run(&self) -> Result<Run, RequestError> {
        if self.event_id.is_empty() {
            return Ok(Run::new_empty(self.after));
        }
        let log = self.inbox.log.lock();
        log.check_retained(&self.event_id, self.after)?;
        let Some(history) = log.get_history(&self.event_id) else {
            return Ok(Run::new_empty(self.after));
        };
        let is_followed = self.is_followed || history.has_reported_attempt();
        let earlier_outcome = self.delivery.as_ref().and_then(|delivery| {
            history.iter_outcomes().rfind(|(_, reported)| reported.is_before(delivery))
        });
        let mut run = Run::from_history(
            history,
            earlier_outcome.map_or(self.after, |(position, _)| position.max(self.after)),
            is_followed,
            compute_attempt_limit(&self.options),
        );
        // A report can follow its request by so long that only the report is retained.
        if log.get_evicted_through(&self.event_id) > LogPosition::START
            && run.attempts.iter().any(|attempt| attempt.received.is_none())
        {
            run.gap.get_or_insert(RunGap::Evicted);
        }
        Ok(run)
    }
}
