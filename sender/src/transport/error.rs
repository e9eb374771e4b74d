//! Classifies why a request got no response.

use std::{error::Error, io, time::Duration};

use hookproof_proto::{
    ValidationError,
    error::format_chain,
    time,
    v1::{self, Failure},
};

use super::address_filter::BlockedAddress;

/// `detail` may name the host, but never the rest of the URL, which can contain a secret.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{detail}")]
pub struct TransportError {
    failure: Failure,
    detail: String,
}

impl TransportError {
    pub fn new(failure: Failure, detail: impl ToString) -> Self {
        Self { failure, detail: detail.to_string() }
    }

    pub fn from_timeout(timeout: Duration) -> Self {
        Self::new(Failure::Timeout, format!("no response within {}", time::format(timeout)))
    }

    /// Takes the first TLS error among the causes of `error`. If there is none, the failure is
    /// `default_failure`.
    pub fn from_error(error: &(dyn Error + 'static), default_failure: Failure) -> Self {
        for cause in std::iter::successors(Some(error), |error| get_cause(*error)) {
            if let Some(tls_error) = cause.downcast_ref::<rustls::Error>() {
                return Self::new(Failure::Tls, tls_error);
            }
        }
        Self::new(default_failure, format_chain(error))
    }
}

/// Like `Error::source`, which for an `io::Error` skips the error that it wraps.
fn get_cause<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        Some(wrapped) => Some(wrapped),
        None => error.source(),
    }
}

impl From<BlockedAddress> for TransportError {
    fn from(error: BlockedAddress) -> Self {
        Self::new(Failure::Blocked, error)
    }
}

/// A request that cannot be built counts as a connection failure, and affects no other request.
impl From<ValidationError> for TransportError {
    fn from(error: ValidationError) -> Self {
        Self::new(Failure::Connect, error)
    }
}

impl From<TransportError> for v1::Reply {
    fn from(error: TransportError) -> Self {
        Self { failure: error.failure.into(), detail: error.detail, ..Self::default() }
    }
}
