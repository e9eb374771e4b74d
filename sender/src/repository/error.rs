//! The errors of repository operations.

use hookproof_proto::{ValidationError, text::quote_text};

use crate::{
    domain::{delivery_state::SkipDelayError, event_log::CursorError, ids::DeliveryId},
    store::StoreError,
};

pub type Result<T> = std::result::Result<T, TransactionError>;

#[derive(Debug, thiserror::Error)]
pub enum TransactionError {
    /// The operation changed nothing, so the other operations in its transaction proceed.
    #[error(transparent)]
    Request(RequestError),
    /// The whole transaction is aborted.
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl<E: Into<RequestError>> From<E> for TransactionError {
    fn from(error: E) -> Self {
        Self::Request(error.into())
    }
}

/// Why one request was rejected.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error(transparent)]
    Invalid(#[from] ValidationError),
    #[error(transparent)]
    Cursor(#[from] CursorError),
    #[error("there is no delivery {}: it was never accepted here, or has been purged", quote_text(.name))]
    DeliveryNotFound { name: String },
    #[error("the payload of delivery {name} was lost to damage; request the delivery without it")]
    PayloadLost { name: String },
    #[error("tenant {} has no endpoint {}", quote_text(.tenant), quote_text(.id))]
    EndpointNotFound { tenant: String, id: String },
    #[error(
        "endpoint {} of tenant {} is disabled; enable it, and then backfill it",
        quote_text(.id),
        quote_text(.tenant)
    )]
    EndpointDisabled { tenant: String, id: String },
    #[error(
        "tenant {} has no event {}: it was never published here, or has been purged",
        quote_text(.tenant),
        quote_text(.event_id)
    )]
    EventNotFound { tenant: String, event_id: String },
    #[error(
        "event {} was already accepted for this {scope} with a different {difference}; \
         use a new event_id, or send exactly the same request",
        quote_text(.event_id)
    )]
    EventConflict { event_id: String, scope: &'static str, difference: &'static str },
    #[error("request_id {} was used for a different replay; use a new one", quote_text(.request_id))]
    RequestIdConflict { request_id: String },
    #[error("delivery {name}: {cause}")]
    NoDelayToSkip { name: String, cause: SkipDelayError },
    /// The store cannot take this request's data, but existing deliveries continue.
    #[error(transparent)]
    InsufficientSpace(StoreError),
}

pub(super) fn build_missing_row_error(row: &str, id: DeliveryId) -> StoreError {
    StoreError::Damaged(format!("the {row} of delivery {} is missing", id.0))
}
