//! Maps the verifier's errors to gRPC codes and `ErrorInfo` reasons, which are part of the API.

use hookproof_proto::error::build_error_status;
use hookproof_runtime::grpc::build_shutdown_status;
use tonic::{Code, Status};

use crate::error::RequestError;

impl From<RequestError> for Status {
    fn from(error: RequestError) -> Self {
        let (code, reason) = match error {
            RequestError::Validation(error) => return error.into(),
            RequestError::ShuttingDown => return build_shutdown_status(),
            RequestError::InboxExists { .. } => (Code::AlreadyExists, "INBOX_EXISTS"),
            RequestError::InboxNotFound { .. } => (Code::NotFound, "INBOX_NOT_FOUND"),
            RequestError::InboxDeleted { .. } => (Code::NotFound, "INBOX_DELETED"),
            RequestError::ForeignCursor { .. } => (Code::OutOfRange, "FOREIGN_CURSOR"),
            RequestError::EventEvicted { .. } | RequestError::LogEvicted { .. } => {
                (Code::OutOfRange, "EVICTED")
            }
            RequestError::OutcomeLost { .. } => (Code::OutOfRange, "OUTCOME_LOST"),
            RequestError::SenderGap { .. } => (Code::OutOfRange, "SENDER_GAP"),
            RequestError::SetupMemoryExhausted { .. } => {
                (Code::ResourceExhausted, "LIMIT_EXCEEDED")
            }
            RequestError::SenderUnauthenticated => (Code::FailedPrecondition, "SENDER_UNAVAILABLE"),
            RequestError::SenderUnavailable { .. } => (Code::Unavailable, "SENDER_UNAVAILABLE"),
            RequestError::NoFollowedSender => (Code::FailedPrecondition, "NO_FOLLOWED_SENDER"),
            RequestError::TraceNotFound { .. } => (Code::NotFound, "TRACE_NOT_FOUND"),
            RequestError::SpansMissing { .. } => (Code::DeadlineExceeded, "SPANS_MISSING"),
        };
        build_error_status(code, reason, error)
    }
}
