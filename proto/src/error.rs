//! API errors. Each has a message for people and a stable reason for programs.

use std::{collections::HashMap, fmt::Display};

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::v1;

const DOMAIN: &str = "hookproof";
/// The reason for an item that Submit did not execute, and that its client must submit again.
pub const RESPONSE_FULL_REASON: &str = "RESPONSE_FULL";

/// An invalid field of a request.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct ValidationError {
    /// The path of the field, such as `deliveries[3].policy.multiplier`.
    pub field: String,
    /// The value, unless it may be secret, and what would be accepted.
    pub problem: String,
    reason: &'static str,
}

impl ValidationError {
    pub fn new(field: impl Into<String>, problem: impl Display) -> Self {
        Self { field: field.into(), problem: problem.to_string(), reason: "INVALID_FIELD" }
    }

    /// Rejects an `actual` value above `limit`, and names the flag that raises the limit.
    pub fn check_limit(
        field: &str,
        actual: usize,
        limit: usize,
        unit: &str,
        flag: &str,
    ) -> Result<(), Self> {
        if actual <= limit {
            return Ok(());
        }
        let problem = format!("{actual} {unit} is over the limit of {limit}; raise it with {flag}");
        Err(Self::over_limit(field, problem))
    }

    /// Reports that `field` and `other_field` are mutually exclusive.
    pub(crate) fn conflict(field: &str, other_field: &str) -> Self {
        Self::new(field, format!("cannot be set together with {other_field}; keep one of them"))
    }

    pub fn over_limit(field: &str, problem: String) -> Self {
        Self { reason: "LIMIT_EXCEEDED", ..Self::new(field, problem) }
    }

    /// Prefixes the field path with `parent`, the field that contains the invalid message.
    #[must_use]
    pub fn nest_in(self, parent: impl Display) -> Self {
        Self { field: format!("{parent}.{}", self.field), ..self }
    }
}

impl From<ValidationError> for Status {
    fn from(error: ValidationError) -> Self {
        let metadata = HashMap::from([("field".to_owned(), error.field.clone())]);
        let mut details = ErrorDetails::with_error_info(error.reason, DOMAIN, metadata);
        details.add_bad_request_violation(&error.field, &error.problem);
        Status::with_error_details(Code::InvalidArgument, error.to_string(), details)
    }
}

impl From<Status> for v1::SubmitError {
    fn from(status: Status) -> Self {
        let info = status.get_details_error_info();
        let (reason, mut metadata) =
            info.map(|info| (info.reason, info.metadata)).unwrap_or_default();
        let field = metadata.remove("field").unwrap_or_default();
        let (code, message) = (status.code().into(), status.message().into());
        Self { code, reason, message, field }
    }
}

impl From<v1::SubmitError> for Status {
    fn from(error: v1::SubmitError) -> Self {
        let v1::SubmitError { code, reason, message, field } = error;
        let mut details = ErrorDetails::new();
        let mut metadata = HashMap::new();
        if let Some(problem) = message.strip_prefix(&format!("{field}: ")) {
            details.add_bad_request_violation(&field, problem);
            metadata.insert("field".to_owned(), field);
        }
        details.set_error_info(reason, DOMAIN, metadata);
        Status::with_error_details(code.into(), message, details)
    }
}

/// Converts the number in an enum field, and rejects one that this version does not define.
pub(crate) fn parse_enum<E: TryFrom<i32>>(field: &str, number: i32) -> Result<E, ValidationError> {
    E::try_from(number)
        .map_err(|_| ValidationError::new(field, format!("{number} is not a known value")))
}

/// Builds a status that carries `reason` in a `google.rpc.ErrorInfo`.
pub fn build_error_status(code: Code, reason: &str, message: impl Display) -> Status {
    let details = ErrorDetails::with_error_info(reason, DOMAIN, HashMap::new());
    Status::with_error_details(code, message.to_string(), details)
}

/// Returns the stable reason that a status carries, if any.
pub fn get_reason(status: &Status) -> Option<String> {
    status.get_details_error_info().map(|info| info.reason)
}

/// Formats an error and its causes on one line.
pub fn format_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut causes: Vec<String> = std::iter::successors(Some(error), |cause| cause.source())
        .map(ToString::to_string)
        .collect();
    causes.dedup();
    causes.join(": ")
}
