//! Tells the virtual clock when the retry of a probe is likely, so that it is measured precisely.

use std::time::Duration;

use hookproof_proto::policy::Window;
use hookproof_runtime::virtual_time::VirtualInstant;
use hookproof_verifier::LastAttempt;

use super::probe::{Probe, RetryAfterPurpose};
use crate::process::clock::Wait;

const WINDOW_STEP_COUNT: u32 = 32;

/// What earlier recordings have shown. It is empty in real time.
#[derive(Debug, Clone, Default)]
pub struct ExpectedWaits {
    /// The range of the backoff after each attempt, as far as that is known.
    pub windows: Vec<Window>,
    /// Each window is reached in one step, which makes a sender poll at its start.
    pub has_direct_steps: bool,
    /// An upper bound in seconds on the poll interval of a sender that is known to poll, or 0.
    pub poll_bound: f64,
    /// Like `poll_bound`, but also set if jitter may hide a poll.
    pub possible_poll_bound: f64,
}

impl ExpectedWaits {
    pub fn from_windows(windows: &[Window]) -> Self {
        Self { windows: windows.to_vec(), ..Self::default() }
    }
}

pub fn add_expected_windows(
    mut wait: Wait,
    attempt: &LastAttempt,
    probe: Probe,
    expected_waits: &ExpectedWaits,
) -> Wait {
    wait.window_step_count = WINDOW_STEP_COUNT;
    let Some(ended_at) = attempt.ended_at else {
        // The scripted response must not be sent late, or it could miss the sender's timeout.
        if let Probe::Hang(delay) | Probe::DelayedExhaustion(delay) = probe {
            wait.windows.push(attempt.arrived_at + delay..attempt.arrived_at + delay);
        }
        return wait;
    };
    // A wait is rarely much shorter than the one before it.
    wait.min_step = attempt.previous_wait.unwrap_or_default() / 8;
    let backoff = expected_waits.windows.get(attempt.number as usize - 1);
    if let Some(window) = backoff.filter(|_| expected_waits.has_direct_steps) {
        let step = ended_at + window.min - VirtualInstant::now();
        if !step.is_zero() {
            return Wait { min_step: step, max_step: step, ..wait };
        }
    }
    wait.windows.extend(backoff.map(|window| ended_at + window.min..ended_at + window.max));
    if let Probe::RetryAfter(probe) = probe
        && probe.failed_attempt == attempt.number
    {
        // An HTTP date is rounded up to a whole second.
        let rounding = Duration::from_secs((probe.purpose == RetryAfterPurpose::Date).into());
        wait.windows.push(ended_at + probe.delay..ended_at + probe.delay + rounding);
        let limit = probe.limit_window;
        wait.windows.extend(limit.map(|window| ended_at + window.min..ended_at + window.max));
    }
    wait
}
