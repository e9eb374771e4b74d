//! Loads the payloads that claims have deferred, before their attempts are sent.

use std::time::Duration;

use super::{
    command::{Command, EngineError, WriteHint},
    handle::Engine,
};
use crate::repository::{ClaimedAttempt, Repository, Transaction};

const RETRY_DELAY: Duration = Duration::from_millis(250);

impl Engine {
    /// Returns the attempts that can be sent, and ends the others. Returns none after a permanent
    /// error, which stops the daemon.
    pub async fn load_payloads(&self, mut attempts: Vec<ClaimedAttempt>) -> Vec<ClaimedAttempt> {
        let to_claim = |attempt: &ClaimedAttempt| (attempt.get_attempt_id(), attempt.spec.clone());
        let claims = Vec::from_iter(attempts.iter().map(to_claim));
        let read = move |repository: &mut Repository| Ok(repository.get_claimed_payloads(&claims)?);
        let payloads = match self.run_read(read.clone()).await {
            Ok(payloads) => Some(payloads),
            // The writer keeps these claims for as long as it can reach the database itself.
            Err(_) => retry_while_transient(|| self.run_on_writer(read.clone())).await,
        };
        let Some(payloads) = payloads else { return Vec::new() };
        for (attempt, payload) in attempts.iter_mut().zip(payloads) {
            attempt.payload = payload;
        }
        for attempt in Vec::from_iter(attempts.extract_if(.., |attempt| !attempt.has_payload())) {
            let id = attempt.get_attempt_id();
            let write = move |transaction: &mut Transaction<'_>| {
                Ok(transaction.end_attempt_without_payload(id)?)
            };
            retry_while_transient(|| self.run_write(WriteHint::default(), write)).await;
            self.send_command(Command::ReleaseSlot(attempt.slot));
        }
        attempts
    }
}

async fn retry_while_transient<T, F>(run_operation: impl Fn() -> F) -> Option<T>
where
    F: Future<Output = Result<T, EngineError>>,
{
    loop {
        match run_operation().await {
            Err(EngineError::Store(error)) if error.is_transient() => {
                tokio::time::sleep(RETRY_DELAY).await;
            }
            result => return result.ok(),
        }
    }
}
