//! What has been observed of each event, and whether another attempt can still be expected.
//! Times are seconds since the start of the recording.

use hookproof_proto::retry_on::is_success;

use super::{
    expected_windows::ExpectedWaits,
    probe::{Failure, Probe, RetryAfterProbe, RetryAfterPurpose},
    round_number::format_seconds,
};

/// A run has ended after a silence of this many times the longest wait, or the quiet period.
const SILENCE_FACTOR: f64 = 3.5;
/// Added to a silence whose expected wait is known, for latency.
const SILENCE_MARGIN: f64 = 1.0;
/// A trigger that performs the attempts itself exits within this time of the last one's end.
const MAX_EXIT_LAG: f64 = 0.4;
/// A wait of less than twice this is indistinguishable from the time that a client needs to reconnect.
const MIN_DEFERRED_WAIT: f64 = 0.02;
const MAX_NOISE: f64 = 0.4;

#[derive(Debug, Clone, Default)]
pub struct AttemptRecord {
    pub arrived_at: f64,
    /// From the end of the previous attempt.
    pub wait: f64,
    /// On the virtual clock, `wait` can exceed the sender's delay by this much.
    pub resolution: f64,
    /// `None` until the response is complete or the sender closes the connection.
    pub ended_at: Option<f64>,
    pub status: u32,
    /// The sender closed the connection before any status was sent.
    pub is_abandoned: bool,
    /// The sender closed the connection after the status of an immediate response.
    pub has_unread_body: bool,
}

#[derive(Debug, Clone)]
pub struct EventRecord {
    pub probe: Probe,
    /// Empty until the event arrives. It has no request to the target of a redirect.
    pub attempts: Vec<AttemptRecord>,
    pub is_redirect_followed: bool,
    pub trigger_exited_at: Option<f64>,
    /// Whether no other attempt is expected. A later attempt clears it.
    pub is_settled: bool,
    /// When the event is settled if no attempt arrives first.
    pub settles_at: f64,
}

/// Each sample of one wait bounds a delay from below and from above.
#[derive(Debug, Clone, Copy)]
pub struct DelayBounds {
    pub min: f64,
    pub max: f64,
    max_lower_bound: f64,
    min_upper_bound: f64,
}

impl DelayBounds {
    pub fn from_attempt(attempt: &AttemptRecord) -> Self {
        let (min, max) = (attempt.wait - attempt.resolution, attempt.wait);
        Self { min, max, max_lower_bound: min, min_upper_bound: max }
    }

    pub fn merge_with(self, other: Self) -> Self {
        Self {
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            max_lower_bound: self.max_lower_bound.max(other.max_lower_bound),
            min_upper_bound: self.min_upper_bound.min(other.min_upper_bound),
        }
    }

    /// Returns by how much two of the delays certainly differ.
    pub fn compute_spread(self) -> f64 {
        (self.max_lower_bound - self.min_upper_bound).max(0.0)
    }
}

#[derive(Default)]
pub struct Recording {
    pub events: Vec<EventRecord>,
    pub quiet_period: f64,
    pub expected_waits: ExpectedWaits,
    pub now: f64,
    /// How late each of the recorder's own periodic timers fired.
    pub timer_delays: Vec<f64>,
}

impl EventRecord {
    pub fn new(probe: Probe) -> Self {
        Self {
            probe,
            attempts: Vec::new(),
            is_redirect_followed: false,
            trigger_exited_at: None,
            is_settled: false,
            settles_at: f64::INFINITY,
        }
    }

    /// Returns the wait after `failed_attempt`, counted from 1.
    pub fn get_wait(&self, failed_attempt: u32) -> Option<f64> {
        Some(self.get_retry(failed_attempt)?.wait)
    }

    pub fn get_retry(&self, failed_attempt: u32) -> Option<&AttemptRecord> {
        self.attempts.get(failed_attempt as usize)
    }

    pub fn get_end_time(&self) -> Option<f64> {
        self.attempts.last()?.ended_at
    }

    pub fn is_delivered(&self) -> bool {
        self.attempts.last().is_some_and(|attempt| is_success(attempt.status))
    }

    /// Returns `None` while a retry may still arrive.
    pub fn is_retried(&self) -> Option<bool> {
        let is_retried = self.attempts.len() > 1;
        (is_retried || self.is_settled).then_some(is_retried)
    }
}

impl Recording {
    /// Returns how much the machine's load may have lengthened a typical wait.
    pub fn estimate_noise(&self) -> f64 {
        let mut delays = self.timer_delays.clone();
        delays.sort_by(f64::total_cmp);
        // A wait has four wake-ups, two in the sender and two in the verifier.
        delays.get(delays.len() * 9 / 10).map_or(0.0, |delay| (delay * 4.0).min(MAX_NOISE))
    }

    pub fn has_recent_attempt(&self) -> bool {
        let mut attempts = self.events.iter().filter_map(|event| event.attempts.last());
        attempts.any(|attempt| attempt.arrived_at > self.now - SILENCE_MARGIN / 4.0)
    }

    pub fn find_event(&self, probe: Probe) -> Option<&EventRecord> {
        self.events.iter().find(|event| event.probe == probe)
    }

    /// Returns the failure whose runs define the waits: 503, unless only others are retried.
    pub fn get_baseline_failure(&self) -> Failure {
        let failures = self.events.iter().rev().filter_map(|event| match event.probe {
            Probe::Exhaustion(failure) if event.attempts.len() > 1 => Some(failure),
            _ => None,
        });
        failures
            .min_by_key(|failure| *failure != Failure::Status(503))
            .unwrap_or(Failure::Status(503))
    }

    pub fn list_baseline_events(&self) -> Vec<&EventRecord> {
        let probe = Probe::Exhaustion(self.get_baseline_failure());
        self.events.iter().filter(|event| event.probe == probe).collect()
    }

    /// Returns the waits of the baseline events, as one ascending list for each failed attempt.
    pub fn collect_waits(&self) -> Vec<Vec<f64>> {
        let events = self.list_baseline_events();
        let collect_samples = |failed_attempt| {
            let mut samples: Vec<_> =
                events.iter().filter_map(|event| event.get_wait(failed_attempt)).collect();
            samples.sort_by(f64::total_cmp);
            samples
        };
        (1..).map(collect_samples).take_while(|samples| !samples.is_empty()).collect()
    }

    /// Returns the range of the delays that can have caused each wait of the baseline events.
    pub fn bound_delays(&self) -> Vec<DelayBounds> {
        let events = self.list_baseline_events();
        let bound_delay = |index: usize| {
            let attempts = events.iter().filter_map(|event| event.attempts.get(index));
            attempts.map(DelayBounds::from_attempt).reduce(DelayBounds::merge_with)
        };
        (1..).map_while(bound_delay).collect()
    }

    /// Lists each failure of a `Recovery` probe whose result is known, and if it was retried.
    pub fn list_retry_decisions(&self) -> Vec<(Failure, bool)> {
        let decisions = self.events.iter().filter_map(|event| match event.probe {
            Probe::Recovery(failure) if !event.is_redirect_followed => {
                Some((failure, event.is_retried()?))
            }
            _ => None,
        });
        decisions.collect()
    }

    /// Omits the probes of `purpose` that were replaced by those with a longer Retry-After.
    pub fn list_retry_after_events(
        &self,
        purpose: RetryAfterPurpose,
    ) -> Vec<(RetryAfterProbe, &EventRecord)> {
        let events = self.events.iter().filter_map(|event| match event.probe {
            Probe::RetryAfter(probe) if probe.purpose == purpose => Some((probe, event)),
            _ => None,
        });
        let max_delay = events.clone().map(|(probe, _)| probe.delay).max();
        events.filter(|(probe, _)| Some(probe.delay) == max_delay).collect()
    }

    /// Returns how long the sender waited for a response.
    pub fn measure_timeout(&self) -> Option<f64> {
        let waits = self.collect_waits();
        let (mut durations, mut upper_bounds) = (Vec::new(), Vec::new());
        for event in &self.events {
            if !matches!(event.probe, Probe::Hang(_) | Probe::DelayedExhaustion(_)) {
                continue;
            }
            for (index, attempt) in event.attempts.iter().enumerate() {
                let Some(closed_at) = attempt.ended_at.filter(|_| attempt.is_abandoned) else {
                    continue;
                };
                let duration = closed_at - attempt.arrived_at;
                let min_wait = waits.get(index).map_or(0.0, |samples| samples[0]);
                match event.attempts.get(index + 1).map(|retry| retry.arrived_at - closed_at) {
                    // A connection that is closed only after the retry does not show the timeout.
                    Some(gap) if gap < -MAX_EXIT_LAG => {}
                    // Some clients, such as urllib3, close the connection only after the wait.
                    Some(gap)
                        if gap + MIN_DEFERRED_WAIT < min_wait / 2.0 && min_wait < duration =>
                    {
                        upper_bounds.push(duration + gap - min_wait);
                    }
                    _ => durations.push(duration),
                }
            }
        }
        // The sender's timer starts before its request arrives, so the longest is the most exact.
        let longest_duration = durations.into_iter().reduce(f64::max);
        longest_duration.or_else(|| upper_bounds.into_iter().reduce(f64::min))
    }

    /// Whether each trigger performs its event's attempts itself, so that its exit ends the run.
    pub fn has_synchronous_trigger(&self) -> bool {
        let mut has_evidence = false;
        for event in &self.events {
            let Some(exited_at) = event.trigger_exited_at else { continue };
            let Some(last_attempt) = event.attempts.last() else { continue };
            if last_attempt.arrived_at > exited_at + MAX_EXIT_LAG / 4.0 {
                return false;
            }
            let ended_at = last_attempt.ended_at.unwrap_or(self.now);
            if ended_at > exited_at + MAX_EXIT_LAG {
                return false;
            }
            let is_long = ended_at - event.attempts[0].arrived_at > MAX_EXIT_LAG;
            has_evidence |= is_long && exited_at < ended_at + MAX_EXIT_LAG;
        }
        has_evidence
    }

    /// Returns the silence that ends a run which no other run has outlasted.
    pub fn compute_final_silence(&self) -> f64 {
        let longest_wait = self.collect_waits().into_iter().flatten().fold(0.0, f64::max);
        self.quiet_period.max(longest_wait * SILENCE_FACTOR)
    }

    pub fn describe_progress(&self) -> String {
        let settled_count = self.events.iter().filter(|event| event.is_settled).count();
        let attempt_count = self.events.iter().map(|event| event.attempts.len()).max();
        format!(
            "{}: {settled_count} of {} events have ended; the highest attempt number is {}; {} of \
             silence ends an event (see --quiet-period)",
            format_seconds(self.now),
            self.events.len(),
            attempt_count.unwrap_or_default(),
            format_seconds(self.compute_final_silence())
        )
    }

    /// Advances the time to `now`, and updates `is_settled` of every event.
    pub fn settle_events(&mut self, now: f64) {
        self.now = now;
        let waits = self.collect_waits();
        let final_silence = self.compute_final_silence();
        let is_synchronous = self.has_synchronous_trigger();
        let baseline_probe = Probe::Exhaustion(self.get_baseline_failure());
        let has_final_silence = |event: &EventRecord| {
            event.get_end_time().is_some_and(|ended_at| now - ended_at >= final_silence)
        };
        let is_limit_known = (self.list_baseline_events().into_iter())
            .any(|event| event.attempts.len() > waits.len() && has_final_silence(event));

        for event in &mut self.events {
            let Some(ended_at) = event.get_end_time() else {
                (event.is_settled, event.settles_at) = (false, f64::INFINITY);
                continue;
            };
            let retry_after = match event.probe {
                Probe::RetryAfter(probe) => probe.delay.as_secs_f64() * 1.25 + 1.0,
                _ => 0.0,
            };
            // The first samples of a widely jittered wait can be a small fraction of the next.
            let index = event.attempts.len() - 1;
            let window = self.expected_waits.windows.get(index);
            let expected_wait = (waits.get(index).and_then(|waits| waits.last()))
                .map(|wait| wait.max(window.map_or(0.0, |window| window.max.as_secs_f64())));
            let has_exited = is_synchronous && event.trigger_exited_at.is_some();
            let required_silence = match expected_wait {
                _ if event.is_delivered() || event.is_redirect_followed || has_exited => {
                    f64::NEG_INFINITY
                }
                Some(wait) => wait * 2.0 + retry_after + SILENCE_MARGIN,
                None if is_synchronous && event.probe == baseline_probe => f64::INFINITY,
                None if is_limit_known => SILENCE_MARGIN,
                None => final_silence,
            };
            event.settles_at = ended_at + required_silence;
            event.is_settled = now >= event.settles_at;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hookproof_proto::policy::Window;

    use super::*;

    #[test]
    fn short_sample_does_not_settle_an_event_within_its_expected_window() {
        let build_event = |arrival_times: &[f64]| {
            let to_attempt = |&time: &f64| AttemptRecord {
                arrived_at: time,
                wait: time,
                ended_at: Some(time),
                ..Default::default()
            };
            let attempts = arrival_times.iter().map(to_attempt).collect();
            EventRecord { attempts, ..EventRecord::new(Probe::Exhaustion(Failure::Status(503))) }
        };
        let window = Window { min: Duration::ZERO, max: Duration::from_secs(600) };
        let mut recording = Recording {
            events: vec![build_event(&[0.0]), build_event(&[0.0, 10.0])],
            expected_waits: ExpectedWaits::from_windows(&[window]),
            ..Default::default()
        };
        for (now, is_settled) in [(600.0, false), (1300.0, true)] {
            recording.settle_events(now);
            assert_eq!(recording.events[0].is_settled, is_settled, "at {now}s");
        }
    }
}
