//! Starts the engine's thread, and sends it commands.

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use hookproof_proto::limits::{KIB, MIB};
use tokio::sync::{Semaphore, oneshot};

use super::{
    command::{Command, EngineError, WriteHint, WriteRequest, split_result},
    reader::{ReadKind, ReadRepositories, Readers},
    worker::{EngineOutputs, Worker},
};
use crate::{
    domain::{
        event_log::Cursor,
        metadata::StoreMetadata,
        scheduler::{ReleasedPayload, Scheduler},
    },
    notify::Notifier,
    repository::{
        self, AttemptCompletion, BatchOperation, BatchStatus, BulkOperation, Filter,
        MAX_BATCH_ROWS, Repository, Transaction, WatchPage,
    },
    store::{self, StoreError},
};

/// How often a purge checks whether the backup that blocks it has finished.
const BACKUP_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Bounds the writes that are queued or being committed. A larger one takes the whole budget.
const WRITE_BUDGET_BYTES: usize = 40 * MIB;
/// What each row of a write takes in memory, in addition to `WriteHint::byte_count`.
const ROW_OVERHEAD_BYTES: usize = KIB;
const MAX_QUEUED_READS: usize = 1024;

/// It is cloned so that it can run again after a failure.
pub trait ReadOperation<T>:
    FnOnce(&mut Repository) -> repository::Result<T> + Clone + Send + 'static
{
}

impl<T, F> ReadOperation<T> for F where
    F: FnOnce(&mut Repository) -> repository::Result<T> + Clone + Send + 'static
{
}

#[derive(Clone)]
pub struct Engine {
    write_budget: Arc<Semaphore>,
    read_budget: Arc<Semaphore>,
    background_read_budget: Arc<Semaphore>,
    commands: mpsc::Sender<Command>,
    readers: Option<Readers>,
    pub notifier: Notifier,
}

impl Engine {
    /// The returned receiver resolves when the thread has closed the store. Without
    /// `read_repositories`, that thread runs the reads too.
    pub fn start(
        mut repository: Repository,
        read_repositories: Option<ReadRepositories>,
        scheduler: Scheduler,
        outputs: EngineOutputs,
    ) -> std::io::Result<(Self, oneshot::Receiver<store::Result<()>>)> {
        let (commands, command_receiver) = mpsc::channel();
        let (exit_sender, exit_receiver) = oneshot::channel();
        let start_readers = |repositories| Readers::start(repositories, &commands);
        let readers = read_repositories.map(start_readers).transpose()?;
        repository.defers_large_payloads = readers.is_some();
        let engine = Self {
            write_budget: Semaphore::new(WRITE_BUDGET_BYTES).into(),
            read_budget: Semaphore::new(MAX_QUEUED_READS).into(),
            background_read_budget: Semaphore::new(MAX_QUEUED_READS).into(),
            commands,
            readers,
            notifier: outputs.notifier.clone(),
        };
        let log_dispatcher = tracing::dispatcher::get_default(Clone::clone);
        thread::Builder::new().name("store".into()).spawn(move || {
            let run_worker =
                || Worker::new(repository, scheduler, outputs).run_loop(&command_receiver);
            let _ =
                exit_sender.send(tracing::dispatcher::with_default(&log_dispatcher, run_worker));
        })?;
        Ok((engine, exit_receiver))
    }

    /// Runs `operation` in the next transaction, and returns once that is durable. It can run more
    /// than once, so it must have no effect outside the transaction.
    pub async fn run_write<T: Send + 'static>(
        &self,
        hint: WriteHint,
        operation: impl FnOnce(&mut Transaction<'_>) -> repository::Result<T> + Clone + Send + 'static,
    ) -> Result<T, EngineError> {
        // Only the embedded store, which has no readers, repairs itself.
        if self.readers.is_some() {
            return self.run_write_once(hint, operation).await;
        }
        let (row_count, byte_count) = (hint.row_count, hint.byte_count);
        match self.run_write_once(hint, operation.clone()).await {
            Err(EngineError::Store(StoreError::Repairing)) => {
                let hint = WriteHint { row_count, byte_count, ..WriteHint::default() };
                self.run_write_once(hint, operation).await
            }
            result => result,
        }
    }

    async fn run_write_once<T: Send + 'static>(
        &self,
        hint: WriteHint,
        operation: impl FnOnce(&mut Transaction<'_>) -> repository::Result<T> + Clone + Send + 'static,
    ) -> Result<T, EngineError> {
        let bytes = hint.byte_count + hint.row_count.max(1) * ROW_OVERHEAD_BYTES;
        let permit =
            self.write_budget.clone().acquire_many_owned(bytes.min(WRITE_BUDGET_BYTES) as u32);
        let permit = permit.await.map_err(|_| EngineError::Stopped)?;
        let (responder, response) = oneshot::channel();
        let request = WriteRequest::new(operation, responder, permit);
        self.send_command(Command::Write(hint, Box::new(request)));
        response.await.unwrap_or(Err(EngineError::Stopped))
    }

    /// Runs `operation`, which must not write, on durable data. Transactions can commit meanwhile.
    pub async fn run_read<T: Send + 'static>(
        &self,
        operation: impl ReadOperation<T>,
    ) -> Result<T, EngineError> {
        self.run_read_with_retry(Some(ReadKind::Foreground), operation).await
    }

    /// Like `run_read`, for a stream or a periodic task.
    pub async fn run_background_read<T: Send + 'static>(
        &self,
        operation: impl ReadOperation<T>,
    ) -> Result<T, EngineError> {
        self.run_read_with_retry(Some(ReadKind::Background), operation).await
    }

    /// Runs `operation` on the writer's repository, between two transactions.
    pub(super) async fn run_on_writer<T: Send + 'static>(
        &self,
        operation: impl ReadOperation<T>,
    ) -> Result<T, EngineError> {
        self.run_read_with_retry(None, operation).await
    }

    /// A `kind` of `None` selects the writer's thread.
    async fn run_read_with_retry<T: Send + 'static>(
        &self,
        kind: Option<ReadKind>,
        operation: impl ReadOperation<T>,
    ) -> Result<T, EngineError> {
        let result = self.run_read_once(kind, operation.clone()).await;
        let is_retryable = match &result {
            // The worker repairs the store before it starts another read.
            Err(EngineError::Store(StoreError::Damaged(_))) => true,
            // An idle reader learns that its connection was closed only by using it.
            Err(EngineError::Store(StoreError::Unavailable(_))) => kind.is_some(),
            _ => false,
        };
        if is_retryable { self.run_read_once(kind, operation).await } else { result }
    }

    async fn run_read_once<T: Send + 'static>(
        &self,
        kind: Option<ReadKind>,
        operation: impl ReadOperation<T>,
    ) -> Result<T, EngineError> {
        let budget = match kind {
            Some(ReadKind::Background) => &self.background_read_budget,
            _ => &self.read_budget,
        };
        let permit = budget.clone().acquire_owned().await;
        let (responder, response) = oneshot::channel();
        let read = move |repository: &mut Repository| {
            drop(permit);
            if responder.is_closed() {
                return Ok(());
            }
            let (caller_result, store_result) = split_result(operation(repository));
            let _ = responder.send(caller_result);
            store_result
        };
        match self.readers.as_ref().zip(kind) {
            Some((readers, kind)) => readers.submit_read(kind, Box::new(read)),
            None => self.submit_to_writer(read),
        }
        response.await.unwrap_or(Err(EngineError::Stopped))
    }

    /// Queues `operation` like `run_on_writer`, but does not wait for it.
    pub(super) fn submit_to_writer(
        &self,
        operation: impl FnOnce(&mut Repository) -> store::Result<()> + Send + 'static,
    ) {
        self.send_command(Command::Read(Box::new(operation)));
    }

    /// Runs `operation` to completion, one batch per transaction, and returns how many deliveries
    /// it affected.
    pub async fn run_bulk(&self, mut operation: BulkOperation) -> Result<u64, EngineError> {
        loop {
            let hint =
                WriteHint { row_count: operation.estimate_batch_size(), ..Default::default() };
            let previous_cursor = operation.cursor;
            operation =
                self.run_write(hint, |transaction| transaction.run_bulk_batch(operation)).await?;
            if let Some(cursor) = operation.cursor
                && cursor.processed_through >= cursor.last_delivery
            {
                return Ok(cursor.affected_count);
            }
            if operation.cursor == previous_cursor {
                tokio::time::sleep(BACKUP_POLL_INTERVAL).await;
            }
        }
    }

    /// Runs `operation` to completion, one batch per transaction, and returns its final state.
    pub async fn run_batches<T: BatchOperation>(&self, mut operation: T) -> Result<T, EngineError> {
        loop {
            let hint = WriteHint { row_count: MAX_BATCH_ROWS, ..Default::default() };
            let batch = self.run_write(hint, move |transaction| {
                Ok((operation.run_batch(transaction)?, operation))
            });
            let status;
            (status, operation) = batch.await?;
            match status {
                BatchStatus::Incomplete => {}
                BatchStatus::Blocked => tokio::time::sleep(BACKUP_POLL_INTERVAL).await,
                BatchStatus::Complete => return Ok(operation),
            }
        }
    }

    pub async fn get_metadata(&self) -> Result<StoreMetadata, EngineError> {
        self.run_read(|repository| Ok(repository.store.get_metadata()?)).await
    }

    pub async fn read_watch_page(
        &self,
        filter: Arc<Filter>,
        cursor: Cursor,
    ) -> Result<WatchPage, EngineError> {
        self.run_read(move |repository| repository.read_watch_page(&filter, cursor)).await
    }

    pub fn release_payload(&self, payload: ReleasedPayload) {
        self.send_command(Command::ReleasePayload(payload));
    }

    pub fn complete_attempt(&self, completion: AttemptCompletion) {
        self.send_command(Command::CompleteAttempt(completion));
    }

    pub fn stop_claiming(&self) {
        self.send_command(Command::StopClaiming);
    }

    /// Commits the attempt results received so far, and then closes the store.
    pub fn stop(&self) {
        self.send_command(Command::Stop);
    }

    /// If the engine has stopped, the command is dropped, which closes its caller's channel.
    pub(super) fn send_command(&self, command: Command) {
        let _ = self.commands.send(command);
    }
}
