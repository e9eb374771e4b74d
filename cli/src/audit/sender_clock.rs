//! Tells the virtual clock what a sender's events are waiting for.

use std::time::{Duration, Instant};

use hookproof_proto::{time, v1};
use hookproof_runtime::virtual_time::VirtualInstant;
use hookproof_verifier::{LastAttempt, Observer};

use super::scenario_result::{VirtualWait, get_receive_time};
use crate::{
    config::contract::Contract,
    process::clock::{TrackedWait, VirtualClock, Wait, build_unreached_error},
};

/// No step occurs for this long after a trigger starts, so that concurrent events stay close
/// together and share their steps.
const TRIGGER_HOLD_DURATION: Duration = Duration::from_secs(1);
/// Until a first attempt arrives, such as after a queue's next poll, steps are at most this long.
const MAX_TRIGGER_STEP: Duration = Duration::from_millis(250);

pub struct SenderClock {
    pub clock: VirtualClock,
    observer: Observer,
}

impl SenderClock {
    /// Returns `None` unless `contract` selects the virtual clock.
    pub fn start(contract: &Contract, observer: Observer) -> anyhow::Result<Option<Self>> {
        let clock = contract.has_virtual_clock().then(VirtualClock::start).transpose()?;
        Ok(clock.map(|clock| Self { clock, observer }))
    }

    /// Keep the result from before a trigger starts until its event is tracked.
    pub fn track_trigger(&self) -> TrackedWait<'_> {
        let started_at = Instant::now();
        let wait = Wait::new(VirtualInstant::now());
        self.clock.track_wait(move || {
            let is_held = started_at.elapsed() < TRIGGER_HOLD_DURATION;
            Some(Wait {
                max_step: if is_held { Duration::ZERO } else { MAX_TRIGGER_STEP },
                ..wait.clone()
            })
        })
    }

    /// Steps through the windows in which `contract` allows the event's timeouts and retries.
    pub fn track_event(
        &self,
        contract: &Contract,
        inbox: &str,
        event_id: &str,
    ) -> anyhow::Result<TrackedWait<'_>> {
        let timeout = contract.policy.attempt_timeout;
        self.track_event_with(contract, inbox, event_id, move |attempt, mut wait| {
            wait.windows.push(attempt.retry_window.clone());
            let timeout_at = attempt.arrived_at + timeout;
            wait.windows.extend(wait.is_request_open.then_some(timeout_at..timeout_at));
            Some(wait)
        })
    }

    /// `complete_wait` adds the windows to the wait that follows the event's last attempt.
    pub fn track_event_with(
        &self,
        contract: &Contract,
        inbox: &str,
        event_id: &str,
        mut complete_wait: impl FnMut(&LastAttempt, Wait) -> Option<Wait> + Send + 'static,
    ) -> anyhow::Result<TrackedWait<'_>> {
        let request = v1::VerifyRequest {
            inbox: inbox.into(),
            event_id: event_id.into(),
            ..Default::default()
        };
        let mut run = self.observer.observe_run(&contract.apply_to_request(request))?;
        let timing = contract.timing;
        Ok(self.clock.track_wait(move || {
            let attempt = run.read_last_attempt()?;
            let wait = Wait {
                attempt: attempt.arrived_at..attempt.ended_at.unwrap_or(attempt.arrived_at),
                is_request_open: attempt.ended_at.is_none(),
                early_tolerance: timing.early,
                late_tolerance: timing.late,
                ..Wait::new(attempt.arrived_at)
            };
            complete_wait(&attempt, wait)
        }))
    }

    /// Fails if the sender has used a server that is on real time. A program that awaits its
    /// response appears idle, so a step can make any retry late, or an early one on time.
    pub fn rule_out_foreign_server(&self) -> anyhow::Result<()> {
        let processes = self.clock.get_processes();
        let server = (self.clock.get_foreign_server())
            .or_else(|| processes.find_foreign_server())
            .or_else(|| processes.take_foreign_connection());
        server.map_or(Ok(()), |cause| Err(build_unreached_error("the sender", cause)))
    }

    /// Returns how the wait before each of `attempts` but the first was measured.
    pub fn measure_waits(&self, attempts: &[v1::ReceivedAttempt]) -> Vec<VirtualWait> {
        let measure_wait = |attempt| {
            let (end, gap) = (get_receive_time(attempt), time::from_proto_or_zero(attempt.gap));
            VirtualWait {
                resolution: self.clock.get_resolution(end - gap..end),
                real_duration: gap.saturating_sub(self.clock.sum_steps(end - gap..end)),
            }
        };
        attempts.iter().skip(1).map(measure_wait).collect()
    }
}
