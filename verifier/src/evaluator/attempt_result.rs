//! Derives from the recorded data how and when an attempt ended for the sender.

use std::{ops::Range, time::Duration};

use hookproof_proto::{retry_on::AttemptFailure, v1::Fault};
use hookproof_runtime::virtual_time::VirtualInstant;

use super::{
    options::VerifyOptions,
    run::CorrelatedAttempt,
    timing::{MAX_DISCONNECT_LAG, TimingContext},
};
use crate::record::{Attempt, RecordedResponse, is_body_fault};

/// One way in which a sender can have classified an attempt. `None` is a success.
type Interpretation = Option<AttemptFailure>;

const TIMEOUT: Interpretation = Some(AttemptFailure::Timeout);
const CONNECTION_LOSS: Interpretation = Some(AttemptFailure::Connection);

/// How an attempt ended, as far as the verifier can determine.
#[derive(Debug, Clone, Default)]
pub struct AttemptResult {
    /// Has several items where a correct sender could classify the attempt in several ways.
    pub interpretations: Vec<Interpretation>,
    /// The interval in which the sender can have started its retry timer. `None` if the request
    /// never arrived.
    pub end_interval: Option<Range<VirtualInstant>>,
    /// The time from which the report measures the following delay.
    pub delay_start: Option<VirtualInstant>,
    /// Whether the request has no response yet. It times out at the end of `end_interval`.
    pub is_open: bool,
    /// The attempt's duration, if the sender still waited for the response after its declared
    /// timeout.
    pub overdue_duration: Option<Duration>,
    /// The shortest and the longest delay that the response's Retry-After header can mean.
    pub retry_after: Option<Duration>,
    pub max_retry_after: Option<Duration>,
}

impl AttemptResult {
    pub fn new(
        attempt: &CorrelatedAttempt,
        next_arrival: Option<VirtualInstant>,
        options: &VerifyOptions,
        timing: &TimingContext,
    ) -> Self {
        let mut result = match &attempt.received {
            Some(received) => Self::from_received(received, next_arrival, options, timing),
            None => Self::default(),
        };
        // A response can be lost in transit, which only the sender's report shows.
        if let Some(reported) = &attempt.reported
            && (attempt.received.is_none() || reported.status == 0)
        {
            result.interpretations.push(reported.failure_class);
        }
        result
    }

    fn from_received(
        attempt: &Attempt,
        next_arrival: Option<VirtualInstant>,
        options: &VerifyOptions,
        timing: &TimingContext,
    ) -> Self {
        let arrived_at = attempt.arrived_at;
        let timeout_interval = compute_timeout_interval(arrived_at, options, timing);
        let timeout_at = timeout_interval.end;
        let response = attempt.response.as_ref();
        let Some(response) =
            response.filter(|response| !is_superseded(response, next_arrival, timing))
        else {
            return Self {
                interpretations: vec![TIMEOUT],
                end_interval: Some(timeout_interval),
                delay_start: Some(timeout_at),
                is_open: next_arrival.is_none(),
                ..Self::default()
            };
        };

        let responded_at = response.started_at;
        let stall = timing.stalls.sum_duration(arrived_at..responded_at);
        let mut interpretations = interpret_response(response);
        let mut end_interval = responded_at..response.finished_at;
        let mut overdue_duration = None;
        if response.is_abandoned_before_status() {
            // Only a stall that lasted until shortly before the close can have delayed its record.
            let close_stall: Duration = (timing.stalls.list_overlapping(arrived_at..responded_at))
                .filter(|stall| stall.end + options.late_tolerance >= responded_at)
                .map(|stall| stall.end - stall.start)
                .sum();
            let lag = MAX_DISCONNECT_LAG.min(options.late_tolerance) + close_stall;
            end_interval.start =
                responded_at.min(timeout_at).checked_sub(lag).unwrap_or(arrived_at);
            if responded_at > timeout_at + lag {
                // The connection outlasted the timer, so its close does not show when that started.
                end_interval.start = end_interval.start.min(timeout_interval.start);
            }
            let is_before_timeout =
                options.has_declared_timeout && responded_at < timeout_interval.start;
            if is_before_timeout || !attempt.is_scripted() {
                interpretations.push(CONNECTION_LOSS);
            }
        } else if responded_at >= timeout_interval.start {
            let overdue_at = timeout_at + options.late_tolerance + stall;
            if options.has_declared_timeout && responded_at > overdue_at {
                interpretations.clear();
                end_interval.end = timeout_at;
                overdue_duration = Some(responded_at - arrived_at);
            }
            interpretations.push(TIMEOUT);
            end_interval.start = timeout_interval.start;
        }
        if !attempt.is_complete {
            end_interval.end = timeout_at.max(responded_at);
        }

        let delay_start = response.get_gap_start().min(end_interval.end);
        let retry_after = (response.retry_after.as_ref().and_then(|header| header.delay))
            .filter(|_| options.policy.applies_retry_after(response.status));
        Self {
            interpretations,
            end_interval: Some(end_interval),
            delay_start: Some(next_arrival.map_or(delay_start, |next| next.min(delay_start))),
            is_open: false,
            overdue_duration,
            retry_after: retry_after.map(|delay| delay.min),
            max_retry_after: retry_after.map(|delay| delay.max),
        }
    }

    /// Returns the failure if it is the only possible interpretation.
    pub fn get_unambiguous_failure(&self) -> Option<AttemptFailure> {
        let (first, others) = self.interpretations.split_first()?;
        if others.iter().all(|other| other == first) { *first } else { None }
    }
}

/// Returns the interval in which the sender's `attempt_timeout` can expire. Its timer started
/// before it connected, and possibly before a stall of the verifier.
fn compute_timeout_interval(
    arrived_at: VirtualInstant,
    options: &VerifyOptions,
    timing: &TimingContext,
) -> Range<VirtualInstant> {
    let timeout = options.policy.attempt_timeout;
    let earliest_start = arrived_at.checked_sub(timeout).unwrap_or(arrived_at);
    let max_lead = options.late_tolerance.min(timeout / 4)
        + timing.stalls.sum_duration(earliest_start..arrived_at);
    let timeout_at = arrived_at + timeout;
    timeout_at.checked_sub(max_lead).unwrap_or(arrived_at)..timeout_at
}

/// Whether the next attempt arrived before `response`, so that the sender cannot have used it.
fn is_superseded(
    response: &RecordedResponse,
    next_arrival: Option<VirtualInstant>,
    timing: &TimingContext,
) -> bool {
    let Some(next_arrival) = next_arrival else { return false };
    let lag = if response.is_abandoned { MAX_DISCONNECT_LAG } else { Duration::ZERO };
    let stall = timing.stalls.sum_duration(next_arrival..response.started_at);
    next_arrival + lag + stall < response.started_at
}

fn interpret_response(response: &RecordedResponse) -> Vec<Interpretation> {
    match (response.status, response.fault) {
        (0, Fault::Reset | Fault::Close | Fault::Garbage) => vec![CONNECTION_LOSS],
        (0, _) => vec![TIMEOUT],
        (status, fault) if is_body_fault(fault) => {
            vec![AttemptFailure::from_status(status), CONNECTION_LOSS, TIMEOUT]
        }
        (status, _) => vec![AttemptFailure::from_status(status)],
    }
}
