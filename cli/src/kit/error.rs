//! The library's error and result types.

use std::{fmt, pin::Pin};

use hookproof_proto::error::get_reason;
use tonic::{Status, metadata::MetadataValue};

use crate::client::call_error::{Caller, format_call_error};

const EVENT_ID_KEY: &str = "hookproof-event-id";

/// The cause of a failed call. A policy violation is not an error but a failed assertion.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A daemon could not be started, or its address or token is invalid.
    #[error(transparent)]
    Setup(#[from] hookproof_runtime::Error),
    /// A daemon rejected the call, or could not be reached.
    #[error("{} ({:?})", format_call_error(.0, Caller::Library), .0.code())]
    Call(#[from] Status),
    /// The sender has no such delivery. The text is the verifier's diagnosis.
    #[error("{0}")]
    NoDelivery(String),
    /// A contract file cannot be used. The text names the file and the cause.
    #[error("{0}")]
    Contract(String),
    /// An audit or a drill gave no verdict.
    #[error("hookproof {subcommand} could not run: {cause}")]
    Command {
        /// `"audit"` or `"drill"`.
        subcommand: &'static str,
        /// The command's error message.
        cause: String,
    },
}

impl Error {
    pub(super) fn for_event(mut status: Status, event_id: &str) -> Self {
        // The sender rejects an id that is not valid in a header, so that call is never repeated.
        if let Ok(value) = MetadataValue::try_from(event_id) {
            status.metadata_mut().insert(EVENT_ID_KEY, value);
        }
        Self::Call(status)
    }

    /// Returns the event id of a failed `send` or `publish`. A repeat with this id is deduplicated.
    pub fn get_event_id(&self) -> Option<&str> {
        let Self::Call(status) = self else { return None };
        status.metadata().get(EVENT_ID_KEY)?.to_str().ok()
    }

    /// Returns the stable reason of a rejected call, such as `INVALID_FIELD`.
    pub fn get_reason(&self) -> Option<String> {
        if let Self::Call(status) = self { get_reason(status) } else { None }
    }
}

/// Delegates to `Display`, because a test that returns an error prints it with `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The result of a call, or of a test that uses `?`.
pub type Result<T = ()> = std::result::Result<T, Error>;

/// The future that a builder returns from `into_future`.
pub(super) type CallFuture<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;
