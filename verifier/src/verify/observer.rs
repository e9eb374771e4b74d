//! Lets the process that embeds the verifier read where a run stands, without a call. The virtual
//! clock must know that before each step.

use std::sync::Arc;

use hookproof_proto::v1;

use super::target::VerifyTarget;
use crate::{
    error::RequestError,
    evaluator::{LastAttempt, VerifyOptions},
    record::LogPosition,
    state::VerifierState,
};

#[derive(Clone)]
pub struct Observer(pub(crate) Arc<VerifierState>);

pub struct RunObserver {
    state: Arc<VerifierState>,
    target: VerifyTarget,
    /// The result for a log that ended at this position, if its last attempt had ended.
    cache: Option<(LogPosition, LastAttempt)>,
}

impl Observer {
    /// Observes the first run of `request.event_id`, under the request's policy and tolerances.
    pub fn observe_run(&self, request: &v1::VerifyRequest) -> Result<RunObserver, RequestError> {
        let target = VerifyTarget {
            inbox: self.0.inboxes.get_inbox(&request.inbox)?,
            event_id: request.event_id.clone(),
            after: LogPosition::START,
            options: VerifyOptions::new(request, &request.policy.clone().unwrap_or_default())?,
            is_followed: false,
            delivery: None,
        };
        Ok(RunObserver { state: self.0.clone(), target, cache: None })
    }
}

impl RunObserver {
    /// Returns `None` if no attempt has arrived, or the run's records are gone.
    pub fn read_last_attempt(&mut self) -> Option<LastAttempt> {
        let position = {
            let log = self.target.inbox.log.lock();
            log.get_history(&self.target.event_id)?.attempts.back()?.position
        };
        if let Some((_, attempt)) = self.cache.as_ref().filter(|cache| cache.0 == position) {
            return Some(attempt.clone());
        }
        let (_, verdict) = self.target.evaluate_snapshot(&self.state.capture_timing()).ok()?;
        let attempt = verdict.last_attempt?;
        self.cache = attempt.ended_at.map(|_| (position, attempt.clone()));
        Some(attempt)
    }
}
