//! The messages that other tasks send to the engine's thread.

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::{
    domain::scheduler::{ReleasedPayload, Slot},
    repository::{
        self, AttemptCompletion, Lookup, Repository, RequestError, Transaction, TransactionError,
    },
    store::{self, StoreError},
};

#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    #[error(transparent)]
    Request(RequestError),
    #[error(transparent)]
    Store(StoreError),
    #[error("the engine has stopped")]
    Stopped,
}

/// Describes a write in advance, so that group commits stay bounded and share their lookups.
#[derive(Default)]
pub struct WriteHint {
    pub lookups: Vec<Lookup>,
    pub row_count: usize,
    pub byte_count: usize,
}

pub(super) enum Command {
    Write(WriteHint, Box<dyn PendingWrite>),
    Read(PendingRead),
    ReleasePayload(ReleasedPayload),
    /// Releases the slot of an attempt that was claimed, but will have no result.
    ReleaseSlot(Slot),
    CompleteAttempt(AttemptCompletion),
    StopClaiming,
    Stop,
}

pub(super) type PendingRead = Box<dyn FnOnce(&mut Repository) -> store::Result<()> + Send>;

/// A write that responds to its caller only after its transaction has committed or failed.
pub(super) trait PendingWrite: Send {
    /// If `may_repeat`, it can be applied again after `transaction` has had a conflict.
    fn apply_to(
        &mut self,
        transaction: &mut Transaction<'_>,
        may_repeat: bool,
    ) -> store::Result<()>;
    fn send_response(self: Box<Self>, commit_result: Result<(), &StoreError>);
}

pub(super) struct WriteRequest<F, T> {
    operation: Option<F>,
    result: Result<T, EngineError>,
    responder: oneshot::Sender<Result<T, EngineError>>,
    /// The write keeps its share of the engine's memory budget even if its caller has gone.
    _permit: OwnedSemaphorePermit,
}

impl<F, T> WriteRequest<F, T> {
    pub fn new(
        operation: F,
        responder: oneshot::Sender<Result<T, EngineError>>,
        permit: OwnedSemaphorePermit,
    ) -> Self {
        Self {
            operation: Some(operation),
            result: Err(EngineError::Stopped),
            responder,
            _permit: permit,
        }
    }
}

impl<T: Send, F> PendingWrite for WriteRequest<F, T>
where
    F: FnOnce(&mut Transaction<'_>) -> repository::Result<T> + Clone + Send,
{
    fn apply_to(
        &mut self,
        transaction: &mut Transaction<'_>,
        may_repeat: bool,
    ) -> store::Result<()> {
        let operation = if may_repeat { self.operation.clone() } else { self.operation.take() };
        let Some(operation) = operation else { return Ok(()) };
        let (caller_result, store_result) = split_result(operation(transaction));
        self.result = caller_result;
        store_result
    }

    fn send_response(self: Box<Self>, commit_result: Result<(), &StoreError>) {
        let response = match commit_result {
            Ok(()) => self.result,
            Err(error) => Err(EngineError::Store(error.clone())),
        };
        let _ = self.responder.send(response);
    }
}

/// Splits an operation's result into the caller's response and the result that the worker handles.
pub(super) fn split_result<T>(
    result: repository::Result<T>,
) -> (Result<T, EngineError>, store::Result<()>) {
    match result {
        Ok(value) => (Ok(value), Ok(())),
        Err(TransactionError::Request(error)) => (Err(EngineError::Request(error)), Ok(())),
        Err(TransactionError::Store(error)) => (Err(EngineError::Store(error.clone())), Err(error)),
    }
}
