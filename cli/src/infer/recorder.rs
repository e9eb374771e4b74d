//! Causes the planned events, and records their attempts until none is expected any more.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    rc::Rc,
    time::{Duration, SystemTime},
};

use anyhow::{bail, ensure};
use futures_util::{StreamExt, stream::FuturesUnordered};
use hookproof_proto::{
    time,
    v1::{self, watch_response::Event},
};
use hookproof_runtime::{dial::VerifierClient, virtual_time::get_wall_time};
use tokio::time::{Instant, MissedTickBehavior, interval};

use super::{
    expected_windows::{ExpectedWaits, add_expected_windows},
    probe::{Failure, Probe},
    recording::{AttemptRecord, EventRecord, Recording},
};
use crate::{
    audit::{
        scenario::{REDIRECT_TARGET, Scenario},
        scenario_result::get_receive_time,
        scripted_inbox::{FIXED_INBOX_NAME, ScriptedInbox},
        sender_clock::SenderClock,
        start_limiter::{StartLimiter, StartPermit},
        trigger::{TriggerInput, wait_for_first_attempt},
    },
    config::contract::Contract,
    output::{self, PROGRESS_INTERVAL},
    process::{clock::TrackedWait, shell::ChildProcess},
};

const PLANNING_INTERVAL: Duration = Duration::from_millis(50);
/// Between two ticks, the virtual clock advances by at most this many seconds.
const MAX_LOOKAHEAD: f64 = 86_400.0;

/// It can make several recordings, one at a time.
pub struct Recorder<'a> {
    contract: &'a Contract,
    verifier: VerifierClient,
    clock: Option<&'a SenderClock>,
    limits: RecordingLimits,
    start_limiter: StartLimiter,
    started_at: SystemTime,
    fixed_inbox: Option<Rc<ScriptedInbox>>,
    inbox_count: Cell<usize>,
    recording: RefCell<Recording>,
    /// On the virtual clock, the wait of each event that has arrived, by its index.
    waits: RefCell<Vec<(usize, TrackedWait<'a>)>>,
}

#[derive(Clone, Copy)]
pub struct RecordingLimits {
    pub quiet_period: Duration,
    /// At most this many events are unsettled at a time.
    pub max_jobs: usize,
    /// In real time.
    pub deadline: Instant,
}

/// Runs the trigger, and waits for the event that receives `script`. Returns that event's id.
pub async fn start_event(
    contract: &Contract,
    inbox: &ScriptedInbox,
    script: Vec<v1::Step>,
    permit: Option<StartPermit<'_>>,
) -> anyhow::Result<(String, ChildProcess)> {
    let sender = contract.sender.as_ref().expect("`infer` requires [sender]");
    let scenario = Scenario { script, ..Scenario::new_terminal(v1::Step::default()) };
    let event_number = inbox.queue_script(&scenario).await?;
    let input = TriggerInput::new(contract, inbox.url.clone());
    let mut trigger = sender.trigger.start_process(&input.to_env())?;
    let event_id =
        wait_for_first_attempt(contract, inbox, event_number, &mut trigger, permit).await?;
    Ok((event_id, trigger))
}

impl<'a> Recorder<'a> {
    pub async fn new(
        contract: &'a Contract,
        verifier: VerifierClient,
        clock: Option<&'a SenderClock>,
        limits: RecordingLimits,
    ) -> anyhow::Result<Self> {
        let mut recorder = Self {
            contract,
            verifier,
            clock,
            limits,
            start_limiter: StartLimiter::new(),
            started_at: get_wall_time(),
            fixed_inbox: None,
            inbox_count: Cell::new(0),
            recording: RefCell::default(),
            waits: RefCell::default(),
        };
        if contract.get_fixed_address().is_some() {
            recorder.fixed_inbox = Some(recorder.create_inbox(FIXED_INBOX_NAME.into()).await?);
        }
        Ok(recorder)
    }

    /// Records `probes`, and those that `plan_probes` adds. Returns when every event has settled,
    /// or at the deadline. The virtual clock steps through `expected_waits`.
    pub async fn record_events(
        &self,
        mut probes: Vec<Probe>,
        plan_probes: impl Fn(&Recording) -> Vec<Probe>,
        expected_waits: &ExpectedWaits,
    ) -> anyhow::Result<Recording> {
        let RecordingLimits { quiet_period, max_jobs, deadline } = self.limits;
        self.recording.borrow_mut().quiet_period = quiet_period.as_secs_f64();
        self.recording.borrow_mut().expected_waits = expected_waits.clone();
        let inboxes = RefCell::new(Vec::new());
        let mut tasks = FuturesUnordered::new();
        let mut ticks = interval(PLANNING_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut next_progress_at = Instant::now() + PROGRESS_INTERVAL;
        loop {
            let due_at = tokio::select! {
                Some(Err(error)) = tasks.next() => return Err(error),
                due_at = ticks.tick() => due_at,
            };
            let mut recording = self.recording.borrow_mut();
            // Only the load while waits are measured matters.
            if recording.has_recent_attempt() {
                recording.timer_delays.push(due_at.elapsed().as_secs_f64());
            }
            let now = self.clock.map_or_else(get_wall_time, |clock| clock.clock.get_settled_time());
            recording.settle_events(self.to_seconds(now));
            for (index, wait) in &*self.waits.borrow() {
                let EventRecord { is_settled, settles_at, .. } = recording.events[*index];
                wait.set_paused(is_settled);
                let limit = settles_at.clamp(0.0, recording.now + MAX_LOOKAHEAD);
                wait.set_limit(self.started_at + Duration::from_secs_f64(limit));
            }
            if probes.is_empty() {
                probes = plan_probes(&recording);
            }
            recording.events.extend(probes.drain(..).map(EventRecord::new));
            let event_count = recording.events.len();
            let settled_count = recording.events.iter().filter(|event| event.is_settled).count();
            if settled_count == event_count || Instant::now() >= deadline {
                break;
            }
            // A task ends only with an error, so `tasks` has one for each started event.
            for index in tasks.len()..event_count.min(settled_count.saturating_add(max_jobs)) {
                tasks.push(self.record_event(index, expected_waits, &inboxes));
            }
            if Instant::now() >= next_progress_at {
                next_progress_at += PROGRESS_INTERVAL;
                output::print_status(recording.describe_progress());
            }
        }
        self.waits.take();
        drop(tasks);
        self.find_uncorrelated_requests(&inboxes.take()).await?;
        Ok(self.recording.take())
    }

    async fn create_inbox(&self, name: String) -> anyhow::Result<Rc<ScriptedInbox>> {
        Ok(Rc::new(ScriptedInbox::new(self.verifier.clone(), self.contract, name).await?))
    }

    /// Keeps recording after the event has settled, because a retry can still arrive.
    async fn record_event(
        &self,
        index: usize,
        expected_waits: &ExpectedWaits,
        inboxes: &RefCell<Vec<(usize, Rc<ScriptedInbox>)>>,
    ) -> anyhow::Result<Infallible> {
        let permit = self.start_limiter.acquire_permit().await;
        let trigger_wait = self.clock.map(SenderClock::track_trigger);
        self.inbox_count.update(|count| count + 1);
        let inbox = match &self.fixed_inbox {
            Some(inbox) => inbox.clone(),
            None => self.create_inbox(format!("infer-{}", self.inbox_count.get())).await?,
        };
        let probe = self.recording.borrow().events[index].probe;
        let (event_id, mut trigger) =
            start_event(self.contract, &inbox, probe.build_script(), Some(permit)).await?;
        if let Some(clock) = self.clock {
            let expected_waits = expected_waits.clone();
            let wait = clock.track_event_with(
                self.contract,
                &inbox.name,
                &event_id,
                move |attempt, wait| {
                    Some(add_expected_windows(wait, attempt, probe, &expected_waits))
                },
            )?;
            // The next tick sets the real limit.
            wait.set_limit(get_wall_time());
            self.waits.borrow_mut().push((index, wait));
        }
        drop(trigger_wait);
        inboxes.borrow_mut().push((index, Rc::clone(&inbox)));

        let request =
            v1::WatchRequest { inbox: inbox.name.clone(), event_id, ..Default::default() };
        let mut stream = self.verifier.clone().watch(request).await?.into_inner();
        // In a shared inbox, the event may come from another trigger.
        let mut awaits_exit = !inbox.is_shared;
        loop {
            tokio::select! {
                _ = trigger.wait_for_exit(), if awaits_exit => {
                    awaits_exit = false;
                    let exited_at = self.to_seconds(get_wall_time());
                    self.recording.borrow_mut().events[index].trigger_exited_at = Some(exited_at);
                }
                message = stream.message() => match message? {
                    Some(message) => self.record_message(index, message),
                    None => bail!("the verifier closed the Watch stream of {}", inbox.name),
                },
            }
        }
    }

    fn record_message(&self, index: usize, message: v1::WatchResponse) {
        let event = &mut self.recording.borrow_mut().events[index];
        let response = match message.event {
            _ if event.is_redirect_followed => None,
            Some(Event::Attempt(attempt)) if attempt.path.contains(REDIRECT_TARGET) => {
                event.is_redirect_followed = true;
                None
            }
            Some(Event::Attempt(attempt)) if attempt.number > 0 => {
                let arrived_at = self.to_seconds(get_receive_time(&attempt));
                let wait = match event.attempts.last() {
                    // The gap starts at the close, which can come long after the sender's decision.
                    Some(previous) if previous.has_unread_body => arrived_at - previous.arrived_at,
                    _ => time::from_proto_or_zero(attempt.gap).as_secs_f64(),
                };
                let end = get_receive_time(&attempt);
                let span = end - Duration::from_secs_f64(wait.max(0.0))..end;
                let resolution =
                    self.clock.map_or(0.0, |clock| clock.clock.get_resolution(span).as_secs_f64());
                event.attempts.push(AttemptRecord {
                    arrived_at,
                    wait,
                    resolution,
                    ..Default::default()
                });
                attempt.answer
            }
            Some(Event::Answered(response)) => Some(response),
            Some(Event::Attempt(_) | Event::Outcome(_)) | None => None,
        };
        if let Some(response) = response
            && let Some(attempt) =
                event.attempts.get_mut((response.number as usize).wrapping_sub(1))
        {
            let duration = time::from_proto_or_zero(response.duration).as_secs_f64();
            attempt.ended_at = Some(attempt.arrived_at + duration);
            attempt.status = response.status;
            attempt.is_abandoned = response.abandoned && response.status == 0;
            let is_delayed = matches!(event.probe, Probe::DelayedExhaustion(_));
            attempt.has_unread_body = response.abandoned && response.status > 0 && !is_delayed;
        }
    }

    /// Searches for requests that lack their event's id: a followed redirect, which can lose the
    /// body, and a retry, which would make the sender appear to retry nothing.
    async fn find_uncorrelated_requests(
        &self,
        inboxes: &[(usize, Rc<ScriptedInbox>)],
    ) -> anyhow::Result<()> {
        let has_retries = !self.recording.borrow().collect_waits().is_empty();
        for (index, inbox) in inboxes {
            let probe = self.recording.borrow().events[*index].probe;
            if let Probe::Recovery(Failure::Status(300..400)) = probe {
                let requests = inbox.list_requests("", false).await?;
                self.recording.borrow_mut().events[*index].is_redirect_followed =
                    requests.iter().any(|request| request.path.contains(REDIRECT_TARGET));
            } else if matches!(probe, Probe::Exhaustion(_)) && !has_retries {
                let requests = inbox.list_requests("", false).await?;
                let is_new = |request: &&v1::ReceivedAttempt| {
                    let is_rejected =
                        request.answer.as_ref().is_some_and(|answer| answer.status == 400);
                    let lacks_id = request.number == 0 && is_rejected;
                    (request.number == 1 || lacks_id) && !request.path.contains(REDIRECT_TARGET)
                };
                ensure!(
                    requests.iter().filter(is_new).count() <= inbox.count_queued_scripts(),
                    "no retry had the id of its event, but further requests arrived. If they are \
                     retries, set event_id in [sender] to a value that they keep; if they are \
                     other events, set match"
                );
            }
        }
        Ok(())
    }

    fn to_seconds(&self, time: SystemTime) -> f64 {
        time.duration_since(self.started_at).unwrap_or_default().as_secs_f64()
    }
}
