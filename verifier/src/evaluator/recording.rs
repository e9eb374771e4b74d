//! Decides for how long Verify keeps recording a run. The evaluator decides what the recorded
//! attempts mean.

use std::time::Duration;

use hookproof_proto::{policy::DelayStrategy, retry_on::is_success, time};
use hookproof_runtime::virtual_time::{VirtualInstant, are_steps_enabled};

use super::{options::VerifyOptions, run::Run, verdict::Verdict};
use crate::record::LogPosition;

/// The idle timeout for a late retry is its expected delay, at most `MAX_LATE_RETRY_DELAY`, plus
/// this margin.
const LATE_RETRY_MARGIN: Duration = Duration::from_secs(1);
const MAX_LATE_RETRY_DELAY: Duration = Duration::from_secs(60);
/// A late retry is awaited for at least this multiple of the longest delay so far.
const MIN_DELAY_GROWTH: f64 = 2.0;
/// Recording stops this many attempts past `max_attempts`, since the sender may never stop.
const MAX_SURPLUS_ATTEMPTS: usize = 2;
const MAX_RECORDED_ATTEMPTS: usize = 100;

/// The deadlines of one Verify call.
pub struct Recording {
    started_at: VirtualInstant,
    timeout: Duration,
    await_run_end: bool,
    /// When a pending verdict is returned as inconclusive.
    verdict_deadline: VirtualInstant,
    /// When the recording of a failed run is complete, if the run still ends at this position.
    idle_deadline: Option<(LogPosition, VirtualInstant)>,
}

impl Recording {
    pub fn new(started_at: VirtualInstant, timeout: Duration, await_run_end: bool) -> Self {
        let verdict_deadline = started_at + timeout;
        Self { started_at, timeout, await_run_end, verdict_deadline, idle_deadline: None }
    }

    pub fn get_verdict_deadline(&self) -> VirtualInstant {
        self.verdict_deadline
    }

    /// Returns when to evaluate again if no entry is recorded first, or `None` if the recording
    /// is complete. `verdict` is the evaluation of `run` at `now`.
    pub fn schedule_evaluation(
        &mut self,
        options: &VerifyOptions,
        run: &Run,
        verdict: &Verdict,
        now: VirtualInstant,
    ) -> Option<VirtualInstant> {
        if verdict.has_missing_records {
            return None;
        }
        if !verdict.is_conclusive() {
            let deadline = self.compute_pending_deadline(options, run);
            let reevaluate_at = verdict.pending.as_ref().and_then(|pending| pending.reevaluate_at);
            return (now < deadline).then(|| reevaluate_at.unwrap_or(deadline).min(deadline));
        }
        if !self.await_run_end {
            return None;
        }
        let idle_deadline = match self.idle_deadline {
            Some((position, deadline)) if position == run.last_position => deadline,
            _ => now + compute_idle_timeout(options, run, verdict)?,
        };
        self.idle_deadline = Some((run.last_position, idle_deadline));
        // A further attempt can make the verdict pending again, which gets a full timeout.
        self.verdict_deadline = idle_deadline + self.timeout;
        (now < idle_deadline).then_some(idle_deadline)
    }

    /// A request that expects no attempt waits only for its `quiet_period`, unless one arrives.
    fn compute_pending_deadline(&self, options: &VerifyOptions, run: &Run) -> VirtualInstant {
        match options.quiet_period {
            Some(quiet_period) if options.expect_attempts == Some(0) && run.attempts.is_empty() => {
                self.verdict_deadline.min(self.started_at + quiet_period)
            }
            _ => self.verdict_deadline,
        }
    }
}

/// Returns how long a run with a conclusive `verdict` must stay idle before its recording is
/// complete, or `None` if it is complete now.
fn compute_idle_timeout(options: &VerifyOptions, run: &Run, verdict: &Verdict) -> Option<Duration> {
    let policy = &options.policy;
    let received_count = run.iter_received().count();
    let max_received_count =
        (policy.max_attempts as usize + MAX_SURPLUS_ATTEMPTS).min(MAX_RECORDED_ATTEMPTS);
    if verdict.is_passed() || run.reported_outcome.is_some() || received_count >= max_received_count
    {
        return None;
    }
    // On the virtual clock, a long wait costs no real time.
    let max_delay = if are_steps_enabled() { Duration::MAX } else { MAX_LATE_RETRY_DELAY };
    let add_margin = |delay: Duration| delay.min(max_delay) + LATE_RETRY_MARGIN;
    let last_received = run.iter_received().last()?;
    let response = match &last_received.response {
        Some(response) if last_received.is_complete => response,
        _ => return Some(add_margin(policy.attempt_timeout)),
    };
    let next_window = policy.compute_window(received_count as u32, None);
    let next_delay = policy.scale_delay(next_window.max) + options.late_tolerance;
    let is_retry_due =
        verdict.delays.last().is_some_and(|delay| delay.attempt as usize > received_count);
    if !is_retry_due && !run.is_followed {
        let has_quiet_period = options.quiet_period != Some(Duration::ZERO);
        return (has_quiet_period && !is_success(response.status.into())).then_some(next_delay);
    }
    // A sender that ignores `max_delay` grows its next delay from the longest one so far.
    let max_observed_delay =
        verdict.delays.iter().map(|delay| delay.observed.unwrap_or_default()).max()?;
    let growth = match policy.delays {
        DelayStrategy::Backoff { multiplier, .. }
        | DelayStrategy::Decorrelated { multiplier, .. } => multiplier.max(MIN_DELAY_GROWTH),
        DelayStrategy::Polynomial(_) | DelayStrategy::Schedule(_) | DelayStrategy::Windows(_) => {
            MIN_DELAY_GROWTH
        }
    };
    Some(add_margin(time::multiply_saturating(next_delay.max(max_observed_delay), growth)))
}
