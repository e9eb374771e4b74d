//! Causes one event at a time, kills the sender at the planned point, and records the attempts.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use hookproof_proto::{time, v1};
use hookproof_runtime::virtual_time::{get_wall_time, hold_clock};
use tokio::time::sleep;

use super::{
    evaluation::{Crash, Recording, get_end_time, measure_interval},
    plan::{CrashPlan, KillPoint},
};
use crate::{
    audit::{
        scenario::{Scenario, build_status_step},
        scenario_result::get_receive_time,
        scripted_inbox::ScriptedInbox,
        sender_clock::SenderClock,
        trigger::{TriggerInput, wait_for_first_attempt},
    },
    process::{
        clock::TrackedWait,
        managed::ManagedProcess,
        shell::{ChildProcess, UserCommand},
    },
};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// On the virtual clock, the steps after a restart grow from this length.
const MIN_RECOVERY_STEP: Duration = Duration::from_millis(100);
/// How long after a kill the held connection may take to close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// Added to the time for which a control request is held.
const CONTROL_MARGIN: Duration = Duration::from_millis(50);

/// Why a recording does not prove that the kill ended its held attempt.
pub enum KillProblem {
    StayedOpen,
    /// The attempt ended after this duration, and the sender does not wait that long anyway.
    MayHaveTimedOut(Duration),
}

pub struct CrashDriver<'a> {
    pub plan: &'a CrashPlan<'a>,
    pub process: &'a ManagedProcess,
    pub clock: Option<&'a SenderClock>,
    pub trigger: &'a UserCommand,
    pub inbox: ScriptedInbox,
    /// A trigger may keep running through its event's retries.
    pub triggers: Vec<ChildProcess>,
}

impl<'a> CrashDriver<'a> {
    /// Records one event until its run ends, or until it has one attempt too many.
    pub async fn record_run(&mut self, kill_point: Option<KillPoint>) -> anyhow::Result<Recording> {
        let (event_id, wait) = self.start_event(&self.plan.build_scenario(kill_point)).await?;
        let timing = self.plan.contract.timing;
        let mut recording = Recording::default();
        loop {
            // The time is read first, so that a stall of this process cannot hide an attempt.
            let now = self.clock.map_or_else(get_wall_time, |clock| clock.clock.get_settled_time());
            recording.attempts = self.inbox.list_attempts(&event_id, false).await?;
            let count = recording.attempts.len() as u32;
            let Some(last) = recording.attempts.last() else { return Ok(recording) };
            let end_time = get_end_time(last);
            let mut kill_time = None;
            if let Some(point) = kill_point
                && recording.crash.is_none()
                && count >= point.count_attempts()
            {
                kill_time = match point {
                    KillPoint::Wait { delay, .. } => end_time.map(|end_time| end_time + delay),
                    KillPoint::Attempt { .. } => Some(now),
                };
                if kill_time.is_some_and(|kill_time| kill_time <= now) {
                    recording.crash = Some(self.crash_sender(point).await?);
                    continue;
                }
            }

            let is_held = recording
                .crash
                .is_some_and(|crash| crash.point == KillPoint::Attempt { number: count });
            let timeout = match end_time {
                None if is_held => CLOSE_TIMEOUT + timing.late,
                None => self.plan.contract.policy.attempt_timeout + timing.recovery,
                Some(_) if count >= self.plan.attempt_count => self.plan.get_quiet_period(),
                Some(_) => self.plan.get_window(count).max + timing.late + timing.recovery,
            };
            let last_activity = end_time.unwrap_or_else(|| get_receive_time(last));
            let start =
                recording.crash.map_or(last_activity, |crash| crash.ready_at.max(last_activity));
            if count > self.plan.get_max_attempts(kill_point)
                || measure_interval(start, now) > timeout
            {
                return Ok(recording);
            }
            if let Some((wait, seen_count)) = &wait {
                let limit = kill_time.unwrap_or(start + timeout);
                // A sender that has restarted can still have several waits before it reads its
                // queue. If each were a long step, a forgotten wait would appear to be kept.
                let recovery_limit = (recording.crash)
                    .filter(|crash| crash.ready_at >= last_activity)
                    .map(|crash| {
                        now + (measure_interval(crash.ready_at, now) / 2).max(MIN_RECOVERY_STEP)
                    });
                wait.set_limit(recovery_limit.map_or(limit, |time| time.min(limit)));
                seen_count.store(
                    count - u32::from(end_time.is_none() && recording.crash.is_none()),
                    SeqCst,
                );
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    pub async fn find_kill_problem(
        &mut self,
        recording: &Recording,
    ) -> anyhow::Result<Option<KillProblem>> {
        let Some(crash @ Crash { point: KillPoint::Attempt { number }, .. }) = recording.crash
        else {
            return Ok(None);
        };
        let held = &recording.attempts[number as usize - 1];
        let close_deadline = crash.ready_at + CLOSE_TIMEOUT + self.plan.contract.timing.late;
        let Some(closed_at) = get_end_time(held).filter(|time| *time <= close_deadline) else {
            return Ok(Some(KillProblem::StayedOpen));
        };
        // The sender's own timeout also closes a connection, so a control request is held as long.
        let held_duration = measure_interval(get_receive_time(held), closed_at);
        let delay = held_duration.mul_f64(1.25) + CONTROL_MARGIN;
        let step = v1::Step { delay: Some(time::to_proto(delay)), ..build_status_step(200) };
        let (event_id, _) = self.start_event(&Scenario::new_terminal(step)).await?;
        loop {
            let attempts = self.inbox.list_attempts(&event_id, false).await?;
            let Some(attempt) = attempts.first() else {
                anyhow::bail!("the verifier evicted the control request")
            };
            if let Some(answer) = &attempt.answer {
                let may_have_timed_out = answer.abandoned || closed_at < crash.started_at;
                return Ok(
                    may_have_timed_out.then_some(KillProblem::MayHaveTimedOut(held_duration))
                );
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// On the virtual clock, also returns the event's wait and a counter. No step follows an
    /// attempt whose number is above the counter, since a kill may be due.
    async fn start_event(
        &mut self,
        scenario: &Scenario,
    ) -> anyhow::Result<(String, Option<(TrackedWait<'a>, Arc<AtomicU32>)>)> {
        let contract = self.plan.contract;
        let _trigger_wait = self.clock.map(SenderClock::track_trigger);
        let event_number = self.inbox.queue_script(scenario).await?;
        let input = TriggerInput::new(contract, self.inbox.url.clone());
        let trigger = self.triggers.push_mut(self.trigger.start_process(&input.to_env())?);
        let event_id =
            wait_for_first_attempt(contract, &self.inbox, event_number, trigger, None).await?;
        let Some(clock) = self.clock else { return Ok((event_id, None)) };
        let seen_count = Arc::new(AtomicU32::new(0));
        let shared_count = seen_count.clone();
        let wait = clock.track_event_with(
            contract,
            &self.inbox.name,
            &event_id,
            move |attempt, mut wait| {
                wait.windows.push(attempt.retry_window.clone());
                if attempt.number > shared_count.load(SeqCst) {
                    wait.max_step = Duration::ZERO;
                }
                Some(wait)
            },
        )?;
        Ok((event_id, Some((wait, seen_count))))
    }

    async fn crash_sender(&self, point: KillPoint) -> anyhow::Result<Crash> {
        let _hold = hold_clock();
        // After the kill, another program can take a port on which the sender listened.
        self.clock.map_or(Ok(()), SenderClock::rule_out_foreign_server)?;
        let started_at = get_wall_time();
        self.process.restart_program().await?;
        let restarted_at = get_wall_time();
        self.process.wait_until_ready().await?;
        Ok(Crash { point, started_at, restarted_at, ready_at: get_wall_time() })
    }
}
