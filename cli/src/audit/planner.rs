//! Builds the scenarios that several checks share, within the contract and the time limit.

use std::{cell::Cell, collections::BTreeSet, time::Duration};

use hookproof_proto::{Policy, policy::PlannedRetry, retry_on::AttemptFailure, time, v1};

use super::scenario::{Scenario, build_fault_step, build_status_step};
use crate::config::contract::Contract;

/// Each is tested as retryable or as permanent, according to the policy. The first retryable one
/// is also the failure of baseline scenarios.
const COMMON_FAILURE_STATUSES: [u16; 13] =
    [503, 500, 502, 504, 429, 408, 400, 401, 403, 404, 422, 501, 410];
/// These tell a class of statuses from a list of its common members.
const RARE_FAILURE_STATUSES: [u16; 12] =
    [505, 507, 520, 599, 402, 405, 409, 413, 418, 425, 451, 499];
/// A sender that never gives up is observed until its waits repeat, and for up to this many retries
/// if they fit this duration.
const ENDLESS_RUN_RETRIES: usize = 24;
const ENDLESS_RUN_DURATION: Duration = Duration::from_secs(20);
/// A `VerifyResponse` lists 100 attempts, and therefore this many waits between them.
pub const MAX_WAITS: u32 = 99;
/// Under jitter, a check plans enough events that all of them miss the behaviour under test with
/// at most this probability.
const MAX_CHECK_MISS_PROBABILITY: f64 = 0.001;
/// If one event misses with a higher probability, a check would need more than 25 events.
pub const MAX_EVENT_MISS_PROBABILITY: f64 = 0.75;

pub type PlanResult<T> = Result<T, SkipReason>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SkipReason {
    #[error("{0}")]
    NotPromised(String),
    /// The contract makes a promise that the audit cannot observe, so it has no verdict.
    #[error("{0}")]
    Unobservable(String),
}

impl From<&str> for SkipReason {
    fn from(reason: &str) -> Self {
        Self::NotPromised(reason.into())
    }
}

pub struct Planner<'a> {
    pub contract: &'a Contract,
    /// The number of retries that must arrive when every attempt fails.
    pub required_retries: u32,
    pub time_limit: Duration,
    /// How many baseline events through all observable waits the checks have planned so far.
    wait_sample_size: Cell<usize>,
}

/// Returns how many events a check needs if each misses with `event_miss_probability`.
pub fn compute_sample_size(event_miss_probability: f64) -> usize {
    (MAX_CHECK_MISS_PROBABILITY.ln() / event_miss_probability.ln()).ceil().max(1.0) as usize
}

fn is_endless(policy: &Policy) -> bool {
    !policy.has_attempt_limit() && policy.max_age.is_none()
}

impl<'a> Planner<'a> {
    pub fn new(contract: &'a Contract, time_limit: Duration) -> Self {
        // Tolerated lateness counts toward max_age, so a correct sender may omit a retry that is
        // planned just before it.
        let max_age = contract.policy.max_age.unwrap_or(Duration::MAX);
        let retries = contract.policy.plan_retries().into_iter();
        let mut required: Vec<_> = retries
            .filter(|retry| retry.since_first.max + contract.timing.late <= max_age)
            .collect();
        if is_endless(&contract.policy) {
            let last_wait = required.last().map(|retry| retry.wait);
            let distinct_count =
                required.iter().take_while(|retry| Some(retry.wait) != last_wait).count() + 1;
            let is_quick = |retry: &&PlannedRetry| {
                contract.policy.scale_delay(retry.since_first.max) <= ENDLESS_RUN_DURATION
            };
            let quick_count = required.iter().take(ENDLESS_RUN_RETRIES).filter(is_quick).count();
            required.truncate(quick_count.max(distinct_count + 1).min(MAX_WAITS as usize));
        }
        Self {
            contract,
            required_retries: required.len() as u32,
            time_limit,
            wait_sample_size: Cell::new(0),
        }
    }

    pub fn is_within_time_limit(&self, scenario: &Scenario) -> bool {
        scenario.estimate_duration(self.contract) <= self.time_limit
    }

    pub fn check_time_limit(&self, scenario: &Scenario) -> PlanResult<()> {
        if self.is_within_time_limit(scenario) {
            return Ok(());
        }
        let duration = time::format(scenario.estimate_duration(self.contract));
        Err(SkipReason::Unobservable(format!(
            "would take {duration}, {}",
            self.describe_time_limit()
        )))
    }

    /// Fails unless each wait that follows one of `failed_attempts` can be observed.
    pub fn check_waits_fit(&self, failed_attempts: &[u32]) -> PlanResult<()> {
        let observable_count = self.count_observable_waits();
        let Some(last) = failed_attempts.last().filter(|last| **last > observable_count) else {
            return Ok(());
        };
        let first = failed_attempts[0].max(observable_count + 1);
        let waits = if first == *last {
            format!("the wait before attempt {}", last + 1)
        } else {
            format!("the waits before attempts {} to {}", first + 1, last + 1)
        };
        Err(SkipReason::Unobservable(format!("{waits} would end {}", self.describe_time_limit())))
    }

    pub fn describe_time_limit(&self) -> String {
        let alternative = match self.contract.sender {
            Some(_) if self.contract.has_virtual_clock() => "audit the sender with shorter waits",
            Some(_) => "set clock = \"virtual\" in [sender]",
            None => "set time_scale",
        };
        format!(
            "over the --time-limit of {}; raise that, or {alternative}",
            time::format(self.time_limit)
        )
    }

    /// Returns how many waits of one event fit the time limit.
    pub fn count_observable_waits(&self) -> u32 {
        let scenario = self
            .plan_recovery(MAX_WAITS)
            .ok()
            .filter(|scenario| self.is_within_time_limit(scenario));
        scenario.map_or(0, |scenario| scenario.count_waits())
    }

    pub fn require_retry(&self) -> PlanResult<()> {
        if self.required_retries == 0 {
            return Err("the policy requires no retry".into());
        }
        Ok(())
    }

    pub fn require_retry_on(&self) -> PlanResult<()> {
        if !self.contract.has_declared_statuses() {
            return Err("the policy has no retry_on".into());
        }
        Ok(())
    }

    pub fn is_retryable(&self, failure: AttemptFailure) -> bool {
        self.contract.policy.retry_on.is_retryable(failure)
    }

    pub fn list_retryable_statuses(&self) -> impl Iterator<Item = u16> {
        self.list_statuses().filter(|status| self.is_retryable(AttemptFailure::Status(*status)))
    }

    pub fn list_permanent_statuses(&self) -> impl Iterator<Item = u16> {
        self.list_statuses().filter(|status| !self.is_retryable(AttemptFailure::Status(*status)))
    }

    /// Lists the common failure statuses, then the others that `retry_on` names.
    fn list_statuses(&self) -> impl Iterator<Item = u16> {
        // A sender may disable a URL that responds 410, and every check shares a fixed URL.
        let has_fixed_url = self.contract.get_fixed_address().is_some();
        let common = COMMON_FAILURE_STATUSES
            .into_iter()
            .chain(RARE_FAILURE_STATUSES)
            .filter(move |status| !(has_fixed_url && *status == 410));
        let named = self.contract.list_retry_on_names().filter_map(|name| name.parse().ok());
        let mut listed = BTreeSet::new();
        common.chain(named).filter(move |status| *status >= 300 && listed.insert(*status))
    }

    /// Returns the failure of baseline scenarios: the most common one that the policy retries.
    pub fn choose_retryable_failure(&self) -> PlanResult<v1::Step> {
        if let Some(status) = self.list_retryable_statuses().next() {
            Ok(build_status_step(status))
        } else if self.is_retryable(AttemptFailure::Connection) {
            Ok(build_fault_step(v1::Fault::Reset))
        } else if self.is_retryable(AttemptFailure::Timeout) {
            Ok(build_fault_step(v1::Fault::Hang))
        } else {
            Err("the policy retries no failure that the audit can script".into())
        }
    }

    /// Plans a baseline scenario that fails at least once, and up to `max_failures` times if the
    /// policy and the time limit allow it.
    pub fn plan_recovery(&self, max_failures: u32) -> PlanResult<Scenario> {
        self.require_retry()?;
        let failure = self.choose_retryable_failure()?;
        let failure_count = (2..=max_failures.min(self.required_retries).min(MAX_WAITS))
            .take_while(|count| {
                self.is_within_time_limit(&Scenario::new_recovery(&failure, *count))
            })
            .last();
        Ok(Scenario::new_recovery(&failure, failure_count.unwrap_or(1)).into_baseline())
    }

    /// Plans the events that bring the sample of the first `wait_count` waits to `event_count`. The
    /// checks of waits share one sample, but each has at least one event of its own.
    pub fn plan_wait_sample(
        &self,
        wait_count: u32,
        event_count: usize,
    ) -> PlanResult<Vec<Scenario>> {
        let scenario = self.plan_recovery(wait_count)?;
        let added_count = event_count.saturating_sub(self.wait_sample_size.get()).max(1);
        if wait_count == MAX_WAITS {
            self.wait_sample_size.update(|size| size + added_count);
        }
        Ok(vec![scenario; added_count])
    }

    /// Plans a baseline scenario in which every attempt fails, or many do if the policy has no end.
    pub fn plan_exhaustion(&self) -> PlanResult<Scenario> {
        let failure = self.choose_retryable_failure()?;
        if is_endless(&self.contract.policy) {
            return Ok(Scenario::new_recovery(&failure, self.required_retries).into_baseline());
        }
        Ok(Scenario::new_exhaustion(failure, self.required_retries + 1).into_baseline())
    }

    /// Plans one response with `step`, which the policy classifies as `failure`.
    pub fn plan_single_failure(&self, step: v1::Step, failure: AttemptFailure) -> Scenario {
        if self.is_retryable(failure) && self.required_retries > 0 {
            Scenario::new_recovery(&step, 1)
        } else {
            Scenario::new_terminal(step)
        }
    }

    pub fn plan_single_status(&self, status: u16) -> Scenario {
        self.plan_single_failure(build_status_step(status), AttemptFailure::Status(status))
    }
}
