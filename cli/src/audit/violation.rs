//! How a sender deviates from its contract, in the terms that the report shows.

use std::time::Duration;

use crate::report::Finding;

/// A report shows the first attempt beside the requests with this mark.
pub const CHANGED_BODY_MARK: &str = "changed body";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Violation {
    /// One sentence, which the report prints beside the check's name.
    pub message: String,
    pub expected: String,
    pub observed: String,
    /// The usual fix for this violation, whichever check reports it.
    pub advice: Option<&'static str>,
    pub target: Target,
    /// The few words with which the report marks each request of `target`.
    pub mark: &'static str,
}

/// The requests that show a violation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Attempt(u32),
    LastAttempt,
    /// The request of `ScenarioResult::uncorrelated_request`.
    UncorrelatedRequest,
    /// In every event of the `WaitSample`, the retry after `failed_attempt`.
    SampledWait {
        failed_attempt: u32,
    },
    /// In each of the check's events, the retry after a Retry-After of this scaled length.
    WaitAfterRetryAfter(Duration),
}

impl Violation {
    pub fn to_finding(&self) -> Finding {
        Finding { advice: self.advice, ..Finding::new(&self.expected, &self.observed) }
    }
}
