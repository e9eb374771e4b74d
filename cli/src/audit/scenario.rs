//! One event of an audit, and the scripted responses to its attempts.

use std::time::Duration;

use hookproof_proto::{describe, time, v1};

use super::response_bodies::describe_body;
use crate::config::contract::Contract;

/// The path below the inbox's URL to which a scripted redirect points.
pub const REDIRECT_TARGET: &str = "/redirected-by-hookproof";

#[derive(Debug, Clone)]
pub struct Scenario {
    /// Never empty. The last step repeats.
    pub script: Vec<v1::Step>,
    /// A sender that meets the contract makes at least this many attempts.
    pub min_attempts: u32,
    /// Whether to wait after the last attempt, to prove that no other follows.
    pub expects_silence: bool,
    /// The scenario varies nothing but the number of ordinary failures. A wrong wait or attempt
    /// count in it is therefore a bug in the sender's retry loop, whichever check planned it.
    pub is_baseline: bool,
    /// Every attempt fails, so the sender must stop by itself.
    pub is_exhausting: bool,
    /// The held attempt whose duration shows that the sender's timeout is not too short.
    pub timed_attempt: Option<u32>,
    /// Whether to search the inbox for a request to [`REDIRECT_TARGET`].
    pub watches_redirect_target: bool,
    pub outcome_query: Option<OutcomeQuery>,
}

/// How to read the sender's own records of the event, after its last attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutcomeQuery {
    Once,
    /// If no attempt succeeded, poll until the sender has written a record.
    PollAfterFailure,
}

/// A phase can disturb the earlier ones, so it starts after them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Ordinary,
    /// A held request occupies a worker, and a Retry-After can pause all events for its URL.
    Holding,
    /// A sender may remember a redirect, or disable a URL that is gone.
    Redirecting,
}

pub fn has_retry_after(step: &v1::Step) -> bool {
    step.retry_after.is_some() || step.headers.contains_key("retry-after")
}

/// Returns the step of `script`, which is not empty, that responds to attempt `number`.
pub fn get_script_step(script: &[v1::Step], number: u32) -> &v1::Step {
    let mut covered_count = 0;
    let mut steps = script.iter().skip_while(|step| {
        covered_count += step.times.max(1);
        covered_count < number
    });
    steps.next().unwrap_or(&script[script.len() - 1])
}

/// Scenarios that start together and share one inbox.
pub type ScenarioGroup = Vec<Scenario>;

/// Gives each scenario a group of its own.
pub fn group_separately(scenarios: impl IntoIterator<Item = Scenario>) -> Vec<ScenarioGroup> {
    scenarios.into_iter().map(|scenario| vec![scenario]).collect()
}

pub fn build_status_step(status: u16) -> v1::Step {
    v1::Step { status: status.into(), ..Default::default() }
}

pub fn build_fault_step(fault: v1::Fault) -> v1::Step {
    v1::Step { fault: fault.into(), ..Default::default() }
}

impl Scenario {
    fn new(script: Vec<v1::Step>, min_attempts: u32) -> Self {
        Self {
            script,
            min_attempts,
            expects_silence: false,
            is_baseline: false,
            is_exhausting: false,
            timed_attempt: None,
            watches_redirect_target: false,
            outcome_query: None,
        }
    }

    /// Responds with `failure` to `failure_count` attempts, and then with 200.
    pub fn new_recovery(failure: &v1::Step, failure_count: u32) -> Self {
        let mut script = Vec::new();
        if failure_count > 0 {
            script.push(v1::Step { times: failure_count, ..failure.clone() });
        }
        script.push(build_status_step(200));
        Self::new(script, failure_count + 1)
    }

    /// Responds with `step`, which must end the run. A wrong retry gets 200, so that it produces
    /// only one finding.
    pub fn new_terminal(step: v1::Step) -> Self {
        Self { expects_silence: true, ..Self::new(vec![step, build_status_step(200)], 1) }
    }

    /// Responds with `failure` to every attempt.
    pub fn new_exhaustion(failure: v1::Step, min_attempts: u32) -> Self {
        Self {
            expects_silence: true,
            is_exhausting: true,
            ..Self::new(vec![failure], min_attempts)
        }
    }

    /// Responds with `step` to attempt `number` instead, which is one of the first step's attempts.
    pub fn replace_response(mut self, number: u32, step: v1::Step) -> Self {
        let first = self.script.remove(0);
        let later_count = first.times.saturating_sub(number);
        let is_repeated = self.script.is_empty();
        let earlier = (number > 1).then(|| v1::Step { times: number - 1, ..first.clone() });
        let later =
            (later_count > 0 || is_repeated).then_some(v1::Step { times: later_count, ..first });
        self.script.splice(..0, earlier.into_iter().chain([step]).chain(later));
        Self { is_baseline: false, ..self }
    }

    /// Returns the step that responds to attempt `number`.
    pub fn get_step(&self, number: u32) -> &v1::Step {
        get_script_step(&self.script, number)
    }

    /// Returns when the scenario runs, if its events share a URL or workers with the others.
    pub fn get_phase(&self) -> Phase {
        let get_step_phase = |step: &v1::Step| match step.fault() {
            _ if matches!(step.status, 300..400 | 410) => Phase::Redirecting,
            v1::Fault::Hang | v1::Fault::Drip | v1::Fault::Stall => Phase::Holding,
            _ if has_retry_after(step) => Phase::Holding,
            _ => Phase::Ordinary,
        };
        self.script.iter().map(get_step_phase).max().unwrap_or(Phase::Ordinary)
    }

    pub fn into_baseline(self) -> Self {
        Self { is_baseline: true, ..self }
    }

    pub fn get_first_step(&self) -> &v1::Step {
        &self.script[0]
    }

    pub fn count_waits(&self) -> u32 {
        self.min_attempts - 1
    }

    /// Formats the first step's status or fault, such as "503" or "connection reset".
    pub fn format_first_response(&self) -> String {
        format_response(self.get_first_step())
    }

    /// Formats the responses that a correct sender receives, such as "503 x3, 200".
    pub fn format_label(&self) -> String {
        let mut parts = Vec::new();
        let mut remaining_attempts = self.min_attempts;
        for (index, step) in self.script.iter().enumerate() {
            let is_last = index + 1 == self.script.len();
            let max_uses = if is_last { u32::MAX } else { step.times.max(1) };
            let use_count = max_uses.min(remaining_attempts);
            remaining_attempts -= use_count;
            match use_count {
                0 => break,
                1 => parts.push(format_step(step)),
                _ => parts.push(format!("{} x{use_count}", format_step(step))),
            }
        }
        parts.join(", ")
    }

    /// Returns the maximum duration, after `time_scale`, for a sender that is never late.
    pub fn estimate_duration(&self, contract: &Contract) -> Duration {
        let policy = &contract.policy;
        let mut duration = Duration::ZERO;
        for number in 1..=self.min_attempts {
            let step = self.get_step(number);
            duration += match step.fault() {
                v1::Fault::Hang | v1::Fault::Drip | v1::Fault::Stall => policy.attempt_timeout,
                _ => time::from_proto_or_zero(step.delay),
            };
            // An HTTP date is rounded up to a whole second.
            let rounding = Duration::from_secs(step.retry_after_as_date.into());
            let retry_after =
                step.retry_after.map(|delay| time::from_proto_or_zero(Some(delay)) + rounding);
            if number < self.min_attempts {
                duration += policy.compute_scaled_window(number, retry_after).max;
            }
        }
        // The built-in sender reports the end of each run, so the verifier waits for no silence.
        let quiet_period = if self.expects_silence && contract.sender.is_some() {
            policy.compute_scaled_window(self.min_attempts, None).max + contract.timing.late
        } else {
            Duration::ZERO
        };
        duration + quiet_period
    }
}

fn format_response(step: &v1::Step) -> String {
    describe::format_response(step.status, step.fault())
}

fn format_step(step: &v1::Step) -> String {
    let response = match describe_body(step) {
        Some(body) => format!("{} with {body}", format_response(step)),
        None => format_response(step),
    };
    let format_duration = |duration| time::format(time::from_proto_or_zero(duration));
    match (step.retry_after, step.delay) {
        (Some(_), _) if step.retry_after_as_date => {
            format!("{response} (Retry-After: a date in {})", format_duration(step.retry_after))
        }
        (Some(retry_after), _) => format!("{response} (Retry-After: {})", retry_after.seconds),
        (None, Some(_)) => format!("{response} after {}", format_duration(step.delay)),
        (None, None) if has_retry_after(step) => format!("{response} (Retry-After: a past date)"),
        (None, None) => response,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_lists_only_the_responses_that_a_correct_sender_receives() {
        let unavailable = build_status_step(503);
        let reset = build_fault_step(v1::Fault::Reset);
        assert_eq!(Scenario::new_recovery(&unavailable, 3).format_label(), "503 x3, 200");
        assert_eq!(Scenario::new_recovery(&unavailable, 0).format_label(), "200");
        assert_eq!(Scenario::new_terminal(reset).format_label(), "connection reset");
        let exhaustion = Scenario::new_exhaustion(unavailable.clone(), 4);
        assert_eq!(exhaustion.format_label(), "503 x4");
        assert_eq!(
            exhaustion.replace_response(2, build_status_step(429)).format_label(),
            "503, 429, 503 x2"
        );
        let recovery =
            Scenario::new_recovery(&unavailable, 2).replace_response(2, build_status_step(429));
        assert_eq!(recovery.format_label(), "503, 429, 200");
        assert_eq!(
            [1, 2, 3, 4].map(|number| recovery.get_step(number).status),
            [503, 429, 200, 200]
        );
    }
}
