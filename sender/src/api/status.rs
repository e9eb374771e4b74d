//! Maps the errors of the other layers to gRPC codes and `ErrorInfo` reasons.

use std::path::Path;

use hookproof_proto::error::build_error_status;
use hookproof_runtime::grpc::build_shutdown_status;
use tonic::{Code, Response, Status};

use crate::{
    domain::event_log::CursorError,
    engine::{EngineError, backup::BackupError},
    repository::RequestError,
    store::StoreError,
};

pub type RpcResult<T> = Result<Response<T>, Status>;

impl From<EngineError> for Status {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::Request(error) => error.into(),
            EngineError::Store(error) => error.into(),
            EngineError::Stopped => build_shutdown_status(),
        }
    }
}

impl From<RequestError> for Status {
    fn from(error: RequestError) -> Self {
        let (code, reason) = match error {
            RequestError::Invalid(error) => return error.into(),
            RequestError::Cursor(error) => return error.into(),
            RequestError::InsufficientSpace(error) => return error.into(),
            RequestError::DeliveryNotFound { .. } => (Code::NotFound, "DELIVERY_NOT_FOUND"),
            RequestError::PayloadLost { .. } => (Code::DataLoss, "PAYLOAD_LOST"),
            RequestError::EndpointNotFound { .. } => (Code::NotFound, "ENDPOINT_NOT_FOUND"),
            RequestError::EndpointDisabled { .. } => {
                (Code::FailedPrecondition, "ENDPOINT_DISABLED")
            }
            RequestError::EventNotFound { .. } => (Code::NotFound, "EVENT_NOT_FOUND"),
            RequestError::EventConflict { .. } => (Code::AlreadyExists, "EVENT_CONFLICT"),
            RequestError::RequestIdConflict { .. } => (Code::AlreadyExists, "REQUEST_CONFLICT"),
            RequestError::NoDelayToSkip { .. } => (Code::FailedPrecondition, "NO_WAIT"),
        };
        build_error_status(code, reason, error)
    }
}

impl From<StoreError> for Status {
    fn from(error: StoreError) -> Self {
        let (code, reason) = match error {
            StoreError::DiskFull { .. } => (Code::ResourceExhausted, "DISK_FULL"),
            StoreError::Rejected(_) => (Code::FailedPrecondition, "STORE_REJECTED"),
            StoreError::Damaged(_) => (Code::DataLoss, "STORE_DAMAGED"),
            _ => (Code::Unavailable, "STORE_UNAVAILABLE"),
        };
        build_error_status(code, reason, error)
    }
}

impl From<CursorError> for Status {
    fn from(error: CursorError) -> Self {
        let reason = match error {
            CursorError::Foreign(_) => "CURSOR_FOREIGN",
            CursorError::Expired(_) | CursorError::EventsRemoved { .. } => "CURSOR_EXPIRED",
        };
        build_error_status(Code::OutOfRange, reason, error)
    }
}

pub fn to_backup_status(error: BackupError, directory: &Path) -> Status {
    match error {
        BackupError::Engine(error) => error.into(),
        BackupError::Io(error) => {
            let path = directory.display();
            let message = format!("cannot write a backup in {path}: {error}; check --backup-dir");
            build_error_status(Code::FailedPrecondition, "BACKUP_FAILED", message)
        }
    }
}
