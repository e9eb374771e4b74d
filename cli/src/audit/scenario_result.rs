//! Everything that the audit recorded for one scenario's event.

use std::{
    ops::RangeInclusive,
    time::{Duration, SystemTime},
};

use hookproof_proto::{
    FindingRule,
    describe::{self, RetryWait},
    policy::compute_min_timeout,
    retry_on::is_success,
    time, v1,
};

use super::{
    outcome_records::OutcomeRecords,
    scenario::Scenario,
    violation::{Target, Violation},
};
use crate::{config::contract::Contract, process::shell::CommandError};

#[derive(Debug)]
pub struct ScenarioResult {
    pub scenario: Scenario,
    pub inbox: String,
    pub verdict: v1::VerifyResponse,
    /// Every attempt with its body. `verdict` lists only the first 100, without bodies.
    pub attempts: Vec<v1::ReceivedAttempt>,
    pub uncorrelated_request: Option<UncorrelatedRequest>,
    /// Requests that only the report shows: that of `uncorrelated_request`, and the attempts that
    /// arrived after `attempts` was read.
    pub later_requests: Vec<v1::ReceivedAttempt>,
    /// `scenario.script` with the bodies and the headers that the inbox sent.
    pub served_script: Vec<v1::Step>,
    pub outcome_records: Option<OutcomeRecords>,
    pub trigger_failure: Option<CommandError>,
    /// The recording ended before the run did.
    pub is_cut_short: bool,
    /// A rerun of the scenario was late too.
    pub is_lateness_confirmed: bool,
    /// No further attempt is possible: the sender reported an outcome, or its process has exited.
    pub has_sender_stopped: bool,
    /// How long the audit listened after the last attempt, if the sender had not stopped.
    pub observed_silence: Option<Duration>,
    pub elapsed: Duration,
    /// The longest stall of the audit's own thread around the last attempt.
    pub max_stall: Duration,
    /// On the virtual clock, one for each attempt of `verdict` after the first.
    pub virtual_waits: Option<Vec<VirtualWait>>,
}

/// How a wait on the virtual clock was measured.
#[derive(Debug, Clone, Copy)]
pub struct VirtualWait {
    /// The sender's timer can have expired this much earlier than observed.
    pub resolution: Duration,
    pub real_duration: Duration,
}

/// A request that the event caused, but that the verifier did not record as one of its attempts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum UncorrelatedRequest {
    FollowedRedirect,
    RetryWithNewId(String),
    /// `header_names` are the headers that the retry still had.
    RetryWithoutId {
        header_names: Vec<String>,
    },
}

impl ScenarioResult {
    pub fn new(
        scenario: Scenario,
        inbox: String,
        verdict: v1::VerifyResponse,
        attempts: Vec<v1::ReceivedAttempt>,
    ) -> Self {
        Self {
            served_script: scenario.script.clone(),
            later_requests: Vec::new(),
            scenario,
            inbox,
            verdict,
            attempts,
            uncorrelated_request: None,
            outcome_records: None,
            trigger_failure: None,
            is_cut_short: false,
            is_lateness_confirmed: false,
            has_sender_stopped: false,
            observed_silence: None,
            elapsed: Duration::ZERO,
            max_stall: Duration::ZERO,
            virtual_waits: None,
        }
    }

    pub fn count_attempts(&self) -> u32 {
        self.attempts.len() as u32
    }

    /// Returns the interval from the arrival of the first attempt to that of the last.
    pub fn get_time_span(&self) -> RangeInclusive<SystemTime> {
        let first = self.attempts.first().map_or(SystemTime::UNIX_EPOCH, get_receive_time);
        let last = self.attempts.last().map_or(SystemTime::UNIX_EPOCH, get_receive_time);
        first..=last
    }

    /// Returns the resolution of the wait before `attempt`, if the virtual clock measured it.
    pub fn get_resolution(&self, attempt: u32) -> Option<Duration> {
        Some(self.virtual_waits.as_ref()?.get((attempt as usize).checked_sub(2)?)?.resolution)
    }

    /// Whether any attempt received a 2xx response.
    pub fn has_succeeded(&self) -> bool {
        let mut responses = self.attempts.iter().filter_map(|attempt| attempt.answer.as_ref());
        responses.any(|response| is_success(response.status))
    }

    /// Whether the event reached the end of its script, and the verifier reached a verdict.
    pub fn is_complete(&self) -> bool {
        self.count_attempts() >= self.scenario.min_attempts
            && !self.verdict.inconclusive
            && !self.is_cut_short
    }

    pub fn has_finding(&self, rule: FindingRule) -> bool {
        self.verdict.findings.iter().any(|finding| finding.parse_rule() == Some(rule))
    }

    pub fn is_mistimed(&self) -> bool {
        self.has_finding(FindingRule::RetryEarly) || self.has_finding(FindingRule::RetryLate)
    }

    /// Whether a busy machine can have made a correct sender violate `rule`.
    pub fn is_load_sensitive(&self, contract: &Contract, rule: FindingRule) -> bool {
        match rule {
            // A timeout appears early if the sender stalls before its request arrives.
            FindingRule::RetryLate | FindingRule::TimeoutLate | FindingRule::TimeoutEarly => true,
            // Such a stall also makes the event older than it appears.
            FindingRule::RetryMissing => {
                contract.policy.max_age.is_some()
                    && self.verdict.waits.iter().any(|wait| wait.widened.is_some())
            }
            _ => false,
        }
    }

    /// Whether the result passed only because of a stall. After a long one, the verifier must allow
    /// that the sender timed out and never saw its response.
    pub fn is_masked_by_stall(&self, contract: &Contract) -> bool {
        let policy = &contract.policy;
        let scenario = &self.scenario;
        let has_extra_attempt = self.count_attempts() > scenario.min_attempts
            && !scenario.is_exhausting
            && scenario.script.iter().all(|step| step.fault() == v1::Fault::Unspecified)
            && scenario.get_first_step().delay.is_none()
            && !scenario.watches_redirect_target;
        let is_wait_masked = |wait: &v1::Wait| {
            let failed = wait.attempt - 1;
            let step = scenario.get_step(failed);
            // An HTTP date can mean up to a second less.
            let rounding = Duration::from_secs(step.retry_after_as_date.into());
            let retry_after = step
                .retry_after
                .filter(|_| policy.applies_retry_after(step.status as u16))
                .map(|delay| time::from_proto_or_zero(Some(delay)).saturating_sub(rounding));
            let expected = policy.compute_scaled_window(failed, retry_after);
            let allowed = RetryWait::from(wait).allowed.as_window();
            step.retry_after.is_some_and(|delay| delay.seconds > 0)
                && (wait.widened.is_some()
                    || allowed.is_none_or(|allowed| allowed.min * 2 < expected.min))
        };
        let is_wait_masked = self.verdict.waits.iter().any(is_wait_masked);
        self.verdict.passed
            && (has_extra_attempt || is_wait_masked || self.is_timeout_masked(contract))
    }

    /// Whether a held attempt ended further from the declared timeout than `late` alone allows.
    fn is_timeout_masked(&self, contract: &Contract) -> bool {
        let (timeout, late) = (contract.policy.attempt_timeout, contract.timing.late);
        let Some(number) = self.scenario.timed_attempt else { return false };
        let Some([attempt @ v1::ReceivedAttempt { answer: Some(response), .. }, later @ ..]) =
            self.attempts.get(number as usize - 1..)
        else {
            return false;
        };
        let duration = time::from_proto_or_zero(response.duration);
        let closed_at = get_receive_time(attempt) + duration;
        let retry_gap =
            later.first().map(|retry| get_receive_time(retry).duration_since(closed_at));
        let is_closed_before_retry = retry_gap.as_ref().is_none_or(Result::is_ok);
        let max_duration =
            contract.policy.compute_max_open_duration(number, retry_gap.and_then(Result::ok));
        duration + late < compute_min_timeout(timeout)
            || (duration.saturating_sub(late) > max_duration && is_closed_before_retry)
    }

    /// Describes the problem if the sender recorded a delivery although no attempt succeeded.
    pub fn find_false_delivery_record(&self) -> Option<Violation> {
        if self.has_succeeded() || self.outcome_records.as_ref()?.delivered_count == 0 {
            return None;
        }
        let response = self.verdict.attempts.last().and_then(|attempt| attempt.answer.as_ref());
        let response = response.map(describe::format_answer).unwrap_or_default();
        Some(Violation {
            message: format!(
                "the sender records the event as delivered, though its last response was {response}"
            ),
            expected: "no record of a delivery without a 2xx response".into(),
            observed: format!("a record of a delivery after {response}"),
            advice: Some("record a delivery only for a status from 200 to 299"),
            target: Target::LastAttempt,
            mark: "recorded as delivered",
        })
    }
}

pub fn get_receive_time(attempt: &v1::ReceivedAttempt) -> SystemTime {
    attempt.receive_time.and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH)
}
