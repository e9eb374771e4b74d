//! The state that the checks share during one evaluation.

use std::{ops::Range, time::Duration};

use hookproof_runtime::stall_intervals::StallIntervals;
use hookproof_runtime::virtual_time::VirtualInstant;

use super::{
    allowed_transitions::AllowedTransitions,
    attempt_result::AttemptResult,
    options::VerifyOptions,
    run::{CorrelatedAttempt, Run},
    run_age::RunAge,
    timing::TimingContext,
    verdict::{ExtraTolerance, Verdict},
};
use crate::record::RedirectTarget;

/// A request that belongs to the attempt of the request before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Continuation {
    Redirect(RedirectTarget),
    InstantRetry,
}

/// An attempt with its result, and what the policy allows after it.
pub struct EvaluatedAttempt<'a> {
    pub attempt: &'a CorrelatedAttempt,
    pub result: AttemptResult,
    pub allowed: AllowedTransitions,
    /// Set if the next request is part of the same attempt.
    pub continuation: Option<Continuation>,
}

impl EvaluatedAttempt<'_> {
    /// Whether the followed sender planned a retry within the policy's window, and the limits of an
    /// endpoint can postpone it. Only the retry's report says whether they did.
    pub fn can_endpoint_postpone_retry(&self, options: &VerifyOptions) -> bool {
        let planned_delay =
            self.attempt.reported.as_ref().and_then(|reported| reported.earliest_retry_delay);
        planned_delay.zip(self.allowed.retry_window).is_some_and(|(delay, window)| {
            delay <= options.scale_window(window).max + options.late_tolerance
        })
    }
}

pub struct Evaluation<'a> {
    pub options: &'a VerifyOptions,
    pub run: &'a Run,
    pub timing: &'a TimingContext,
    pub verdict: Verdict,
    /// The number of attempts so far that count toward `max_attempts`.
    pub counted_attempts: u32,
    /// The number of requests so far that followed a redirect, as the policy requires.
    pub followed_redirect_count: usize,
    /// The upper bound of the latest backoff, before `time_scale`. Decorrelated jitter depends on it.
    pub max_previous_delay: Option<Duration>,
    pub run_age: RunAge,
}

impl<'a> Evaluation<'a> {
    pub fn new(options: &'a VerifyOptions, run: &'a Run, timing: &'a TimingContext) -> Self {
        Self {
            options,
            run,
            timing,
            verdict: Verdict::default(),
            counted_attempts: 0,
            followed_redirect_count: 0,
            max_previous_delay: None,
            run_age: RunAge::new(options),
        }
    }

    /// Sums the stalls and outages before `observed_at` that can have postponed a timer of length
    /// `delay` set at `timer_start`: those that kept the sender from starting the timer, and those
    /// that lasted until it expired.
    pub fn compute_extra_tolerance(
        &self,
        timer_start: VirtualInstant,
        delay: Duration,
        observed_at: VirtualInstant,
    ) -> ExtraTolerance {
        let is_relevant = |interval: &Range<VirtualInstant>| {
            interval.start <= timer_start + self.options.late_tolerance
                || interval.end >= timer_start + delay
        };
        let sum_relevant = |intervals: &StallIntervals| {
            let overlapping = intervals.list_overlapping(timer_start..observed_at);
            overlapping.filter(is_relevant).map(|interval| interval.end - interval.start).sum()
        };
        ExtraTolerance {
            verifier_stall: sum_relevant(&self.timing.stalls),
            sender_outage: if self.run.is_followed {
                sum_relevant(&self.timing.outages)
            } else {
                Duration::ZERO
            },
            endpoint_wait: Duration::ZERO,
        }
    }

    /// Returns the total duration of the verifier's stalls from `start` until now.
    pub fn sum_stalls_since(&self, start: VirtualInstant) -> Duration {
        self.timing.stalls.sum_duration(start..self.timing.now)
    }
}
