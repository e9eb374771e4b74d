//! Chooses the scripted responses, and the wait and the attempt that a kill interrupts.

use std::time::Duration;

use hookproof_proto::{policy::Window, v1};

use crate::{
    audit::{
        planner::{MAX_WAITS, Planner},
        scenario::{Scenario, build_fault_step},
    },
    config::contract::Contract,
};

/// The number of failures before a 200, if `max_attempts` is not what ends a run.
const MAX_FAILURES_BEFORE_SUCCESS: u32 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KillPoint {
    /// `delay` after the end of attempt `number`.
    Wait { number: u32, delay: Duration },
    /// While attempt `number` has no response.
    Attempt { number: u32 },
}

impl KillPoint {
    /// Returns how many attempts precede the kill.
    pub fn count_attempts(self) -> u32 {
        let (Self::Wait { number, .. } | Self::Attempt { number }) = self;
        number
    }
}

pub struct CrashPlan<'a> {
    pub contract: &'a Contract,
    /// The number of attempts in a run without a crash. It is at least 2.
    pub attempt_count: u32,
    /// Every attempt fails, and `max_attempts` ends the run. Otherwise the last attempt gets 200.
    pub is_exhausting: bool,
    failure: v1::Step,
}

impl<'a> CrashPlan<'a> {
    /// The error says why the check cannot run.
    pub fn new(planner: &Planner<'a>) -> Result<Self, String> {
        planner.require_retry().map_err(|reason| reason.to_string())?;
        let failure = planner.choose_retryable_failure().map_err(|reason| reason.to_string())?;
        let retry_count = planner.required_retries;
        let is_exhausting =
            retry_count <= MAX_WAITS && retry_count + 1 == planner.contract.policy.max_attempts;
        let max_retries = if is_exhausting { MAX_WAITS } else { MAX_FAILURES_BEFORE_SUCCESS };
        let attempt_count = retry_count.min(max_retries) + 1;
        let plan = Self { contract: planner.contract, attempt_count, is_exhausting, failure };
        let scenario = Scenario::new_recovery(&plan.failure, attempt_count - 1);
        planner.check_time_limit(&scenario).map_err(|reason| reason.to_string())?;
        Ok(plan)
    }

    /// Returns the range of the wait after attempt `number`.
    pub fn get_window(&self, number: u32) -> Window {
        self.contract.policy.compute_scaled_window(number.max(1), None)
    }

    /// Chooses the longest wait, because the restart must finish within it. The kill is delayed so
    /// that the sender can store the response, and delayed further if `is_confirmation` is set.
    pub fn choose_wait(&self, is_confirmation: bool) -> KillPoint {
        let get_bounds = |number: &u32| {
            let window = self.get_window(*number);
            (window.min, window.max)
        };
        let number = (1..self.attempt_count).max_by_key(get_bounds).unwrap_or(1);
        let window = self.get_window(number);
        let wait = if window.min.is_zero() { window.max / 2 } else { window.min };
        let delay =
            if is_confirmation { wait / 3 } else { (wait / 10).min(Duration::from_secs(1)) };
        KillPoint::Wait { number, delay }
    }

    /// Chooses the last attempt but one. It must have a successor even if the sender counts it,
    /// and a restarted count then adds more attempts than a repetition does.
    pub fn choose_attempt(&self) -> KillPoint {
        KillPoint::Attempt { number: self.attempt_count - 1 }
    }

    /// Allows one repetition of an interrupted attempt.
    pub fn get_max_attempts(&self, kill_point: Option<KillPoint>) -> u32 {
        self.attempt_count + u32::from(matches!(kill_point, Some(KillPoint::Attempt { .. })))
    }

    /// Returns the silence that ends a run. A sender that restarted its count may be in any wait.
    pub fn get_quiet_period(&self) -> Duration {
        if !self.is_exhausting {
            return Duration::ZERO;
        }
        let waits = (1..self.attempt_count).map(|number| self.get_window(number).max);
        waits.max().unwrap_or_default() + self.contract.timing.late * 2
    }

    /// Estimates both runs, without the restarts and the sender's recovery time.
    pub fn estimate_duration(&self) -> Duration {
        let waits = (1..self.attempt_count).map(|number| self.get_window(number).max);
        (waits.sum::<Duration>() + self.get_quiet_period()) * 2
    }

    pub fn build_scenario(&self, kill_point: Option<KillPoint>) -> Scenario {
        let mut scenario = Scenario::new_recovery(&self.failure, self.attempt_count - 1);
        let last_step = scenario.script.pop().filter(|_| !self.is_exhausting);
        scenario.script = vec![self.failure.clone(); self.attempt_count as usize - 1];
        if let Some(KillPoint::Attempt { number }) = kill_point {
            scenario.script[number as usize - 1] = build_fault_step(v1::Fault::Hang);
        }
        scenario.script.push(last_step.unwrap_or_else(|| self.failure.clone()));
        scenario
    }
}
