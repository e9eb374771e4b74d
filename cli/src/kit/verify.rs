//! Requests a verdict, and asserts on it.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use hookproof_proto::{time::to_proto, v1};
use hookproof_runtime::Connection;

use super::{
    error::{CallFuture, Error, Result},
    matching::Matcher,
};
use crate::config::contract::Contract;

/// A request to the verifier. Await it for the verdict, or call one of its assertions.
#[must_use = "await it, or call an assertion"]
pub struct Verify {
    verifier: Connection,
    contract_path: Option<PathBuf>,
    pub(super) request: v1::VerifyRequest,
}

impl Verify {
    pub(super) fn new(verifier: Connection, inbox: &str) -> Self {
        let request =
            v1::VerifyRequest { inbox: inbox.into(), latest_run: true, ..Default::default() };
        Self { verifier, contract_path: None, request }
    }

    /// Sets the whole policy that the attempts must follow. Its unset fields have their defaults.
    pub fn policy(mut self, policy: impl Into<v1::RetryPolicy>) -> Self {
        self.request.policy = Some(policy.into());
        self
    }

    /// Requires each field that `fields` sets to have that value in the delivery's policy.
    pub fn expect_policy(mut self, fields: impl Into<v1::RetryPolicy>) -> Self {
        self.request.expect_policy = Some(fields.into());
        self
    }

    /// Takes the policy from a contract file, and the tolerances unless [`Self::tolerance`] is set.
    pub fn contract(mut self, path: impl Into<PathBuf>) -> Self {
        self.contract_path = Some(path.into());
        self
    }

    /// Requires every attempt to satisfy `matcher`.
    pub fn expect_request(mut self, matcher: Matcher) -> Self {
        self.request.expect_request = Some(matcher.0);
        self
    }

    /// Requires exactly `count` attempts.
    pub fn expect_attempts(mut self, count: u32) -> Self {
        self.request.expect_attempts = Some(count);
        self
    }

    /// Selects a run of the delivery, counted from 1. The default is the latest run.
    pub fn run(mut self, number: u32) -> Self {
        self.request.run = number;
        self.request.latest_run = false;
        self
    }

    /// Selects the event to evaluate. The default is the inbox's first.
    pub fn event_id(mut self, id: impl Into<String>) -> Self {
        self.request.event_id = id.into();
        self
    }

    /// Sets how far outside its window a retry may arrive. The defaults are 15 ms and 150 ms.
    pub fn tolerance(mut self, early: Duration, late: Duration) -> Self {
        self.request.early_tolerance = Some(to_proto(early));
        self.request.late_tolerance = Some(to_proto(late));
        self
    }

    /// Sets how long to wait for a verdict. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.request.timeout = Some(to_proto(timeout));
        self
    }

    /// Sets how long to wait for an extra attempt after the run should have ended.
    pub fn quiet_period(mut self, period: Duration) -> Self {
        self.request.quiet_period = Some(to_proto(period));
        self
    }

    /// Evaluates the run that follows the verdict `earlier`. The default is the latest run.
    pub fn after(mut self, earlier: &v1::VerifyResponse) -> Self {
        self.request.after_cursor = earlier.cursor.clone();
        self
    }

    /// Panics with the verifier's report unless the policy was followed.
    pub async fn assert_passed(self) -> v1::VerifyResponse {
        let verdict =
            self.await.unwrap_or_else(|error| panic!("Verify returned no verdict: {error}"));
        assert!(verdict.passed, "\n{}", verdict.report);
        verdict
    }

    /// Panics with the verifier's report unless the policy was followed and the event delivered.
    pub async fn assert_delivered(self) -> v1::VerifyResponse {
        self.expect_state(v1::State::Delivered).assert_passed().await
    }

    /// Like [`Self::assert_delivered`], for a dead letter. The absence of further attempts does
    /// not prove one, so your own sender must report it with `Inbox::report_outcome`.
    pub async fn assert_dead_lettered(self) -> v1::VerifyResponse {
        self.expect_state(v1::State::DeadLettered).assert_passed().await
    }

    pub(super) fn expect_state(mut self, state: v1::State) -> Self {
        self.request.set_expect_state(state);
        self
    }
}

impl IntoFuture for Verify {
    type Output = Result<v1::VerifyResponse>;
    type IntoFuture = CallFuture<v1::VerifyResponse>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let request = match &self.contract_path {
                Some(path) => apply_contract(path, self.request)?,
                None => self.request,
            };
            Ok(self.verifier.verifier().verify(request).await?.into_inner())
        })
    }
}

fn apply_contract(path: &Path, request: v1::VerifyRequest) -> Result<v1::VerifyRequest> {
    if request.policy.is_some() {
        let message = format!("give the policy in {} or as a value, not in both", path.display());
        return Err(Error::Contract(message));
    }
    let contract =
        Contract::from_file(path).map_err(|error| Error::Contract(format!("{error:#}")))?;
    let (early_tolerance, late_tolerance) = (request.early_tolerance, request.late_tolerance);
    let request = contract.apply_to_request(request);
    Ok(v1::VerifyRequest {
        early_tolerance: early_tolerance.or(request.early_tolerance),
        late_tolerance: late_tolerance.or(request.late_tolerance),
        compare_policy: true,
        ..request
    })
}
