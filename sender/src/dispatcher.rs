//! Sends the attempts that the engine has claimed, and returns their results to it.

use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio_util::task::TaskTracker;

use crate::{engine::Engine, repository::ClaimedAttempt, transport::Transport};

/// The dispatcher yields after starting this many attempts, so that responses are read. Otherwise
/// a queue's attempts would proceed in lockstep, and the store and the network would alternate.
const DISPATCH_BURST_SIZE: usize = 8;

struct Dispatcher {
    transport: Arc<Transport>,
    engine: Engine,
    tasks: TaskTracker,
}

/// Returns when the engine has stopped claiming and every attempt has completed.
pub async fn dispatch_attempts(
    mut batches: UnboundedReceiver<Vec<ClaimedAttempt>>,
    transport: Arc<Transport>,
    engine: Engine,
) {
    let dispatcher = Arc::new(Dispatcher { transport, engine, tasks: TaskTracker::new() });
    while let Some(mut attempts) = batches.recv().await {
        let deferred = Vec::from_iter(attempts.extract_if(.., |attempt| !attempt.has_payload()));
        if !deferred.is_empty() {
            dispatcher.tasks.spawn(dispatcher.clone().load_and_start_attempts(deferred));
        }
        dispatcher.start_attempts(attempts).await;
    }
    dispatcher.tasks.close();
    dispatcher.tasks.wait().await;
}

impl Dispatcher {
    async fn load_and_start_attempts(self: Arc<Self>, attempts: Vec<ClaimedAttempt>) {
        self.start_attempts(self.engine.load_payloads(attempts).await).await;
    }

    async fn start_attempts(self: &Arc<Self>, attempts: Vec<ClaimedAttempt>) {
        for (count, attempt) in (1usize..).zip(attempts) {
            let dispatcher = self.clone();
            // Boxing keeps `spawn` from copying the future, which takes a few KiB, several times.
            self.tasks.spawn(Box::pin(async move {
                let Self { transport, engine, .. } = &*dispatcher;
                let release_payload = |payload| engine.release_payload(payload);
                engine.complete_attempt(transport.send_attempt(attempt, release_payload).await);
            }));
            if count.is_multiple_of(DISPATCH_BURST_SIZE) {
                tokio::task::yield_now().await;
            }
        }
    }
}
