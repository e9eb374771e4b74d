//! The policy, tolerances and assertions against which a run is evaluated.

use std::time::Duration;

use hookproof_proto::{
    Policy, ValidationError,
    policy::{DEFAULT_EARLY_TOLERANCE, DEFAULT_LATE_TOLERANCE, DelayStrategy, Window},
    time,
    v1::{self, State},
};

use super::body::BodyDigest;

#[derive(Debug, Clone)]
pub struct VerifyOptions {
    pub policy: Policy,
    /// False if nothing declares a policy. `policy` then allows one attempt, and the verdict is
    /// valid only if [`Run::needs_policy`](super::Run::needs_policy) is false.
    pub has_policy: bool,
    /// Whether the policy sets `attempt_timeout`. The default timeout is never evaluated.
    pub has_declared_timeout: bool,
    pub early_tolerance: Duration,
    pub late_tolerance: Duration,
    pub quiet_period: Option<Duration>,
    pub await_run_end: bool,
    pub expect_state: Option<State>,
    pub expect_attempts: Option<u32>,
    pub expect_body: Option<BodyDigest>,
    /// The violations of `expect_policy` and `expect_request`. They do not depend on time, so the
    /// caller finds them once, and each evaluation repeats them.
    pub fixed_findings: Vec<v1::Finding>,
}

impl VerifyOptions {
    pub fn new(
        request: &v1::VerifyRequest,
        policy: &v1::RetryPolicy,
    ) -> Result<Self, ValidationError> {
        let policy = policy.expand_preset().map_err(|error| error.nest_in("policy"))?;
        Ok(Self {
            policy: Policy::new(&policy).map_err(|error| error.nest_in("policy"))?,
            has_policy: true,
            has_declared_timeout: policy.attempt_timeout.is_some(),
            early_tolerance: time::from_optional_proto("early_tolerance", request.early_tolerance)?
                .unwrap_or(DEFAULT_EARLY_TOLERANCE),
            late_tolerance: time::from_optional_proto("late_tolerance", request.late_tolerance)?
                .unwrap_or(DEFAULT_LATE_TOLERANCE),
            quiet_period: time::from_optional_proto("quiet_period", request.quiet_period)?,
            await_run_end: request.await_run_end,
            expect_state: match request.expect_state {
                0 => None,
                number => Some(parse_final_state("expect_state", number)?),
            },
            expect_attempts: request.expect_attempts,
            expect_body: request.expect_body.clone().map(BodyDigest::new),
            fixed_findings: Vec::new(),
        })
    }

    pub fn new_without_policy(request: &v1::VerifyRequest) -> Result<Self, ValidationError> {
        let policy = v1::RetryPolicy { max_attempts: Some(1), ..Default::default() };
        Ok(Self { has_policy: false, ..Self::new(request, &policy)? })
    }

    /// Returns a copy that is small enough to retain: `expect_body` keeps only its size and hash.
    pub fn clone_without_body(&self) -> Self {
        let expect_body = self.expect_body.as_ref().map(BodyDigest::clone_without_bytes);
        Self { expect_body, ..self.clone() }
    }

    /// Estimates the size in memory of the result of [`Self::clone_without_body`].
    pub fn estimate_size(&self) -> usize {
        let list_size = match &self.policy.delays {
            DelayStrategy::Backoff { .. }
            | DelayStrategy::Polynomial(_)
            | DelayStrategy::Decorrelated { .. } => 0,
            DelayStrategy::Schedule(delays) => size_of_val(&delays[..]),
            DelayStrategy::Windows(windows) => size_of_val(&windows[..]),
        };
        let message_size: usize =
            self.fixed_findings.iter().map(|finding| finding.message.len()).sum();
        2 * size_of::<Self>() + list_size + message_size
    }

    /// Converts a window of the policy to real time, by applying `time_scale`.
    pub fn scale_window(&self, window: Window) -> Window {
        Window {
            min: self.policy.scale_delay(window.min),
            max: self.policy.scale_delay(window.max),
        }
    }
}

/// Converts the enum value in `field`, and rejects a state that does not end a run.
pub fn parse_final_state(field: &str, number: i32) -> Result<State, ValidationError> {
    let name = match State::try_from(number) {
        Ok(state @ (State::Delivered | State::DeadLettered | State::Cancelled)) => {
            return Ok(state);
        }
        Ok(state @ (State::Unspecified | State::Scheduled | State::InFlight)) => {
            state.as_str_name().to_owned()
        }
        Err(_) => number.to_string(),
    };
    let problem = format!(
        "{name} is not a final state; use STATE_DELIVERED, STATE_DEAD_LETTERED or STATE_CANCELLED"
    );
    Err(ValidationError::new(field, problem))
}
