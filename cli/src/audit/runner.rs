//! Runs scenarios against the sender and collects the verifier's verdicts. It has no knowledge of
//! checks.

use std::{
    cell::{Cell, RefCell},
    future::pending,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use hookproof_proto::{
    FindingRule, time,
    v1::{self, locator::Place},
};
use hookproof_runtime::{Connection, dial::VerifierClient, virtual_time::get_wall_time};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{
    early_stop::{EarlyStop, GRACE_PERIOD, Severity},
    outcome_records::{self, OutcomeRecords},
    scenario::{OutcomeQuery, Scenario},
    scenario_result::ScenarioResult,
    scripted_inbox::{FIXED_INBOX_NAME, ScriptedInbox},
    sender_clock::SenderClock,
    start_limiter::{StartLimiter, StartPermit},
    trigger::{TriggerInput, wait_for_first_attempt},
};
use crate::{
    client::attempt_pages::AttemptPages, config::contract::Contract, process::shell::ChildProcess,
};

/// Added to the timeout of Verify, after which a run without findings is inconclusive.
const VERIFY_TIMEOUT_MARGIN: Duration = Duration::from_secs(20);

/// A retry that appears to be missing is evaluated again at this interval, as it may only be late.
const MISSING_RETRY_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// With this timeout, Verify returns the run as it is.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_millis(1);

/// Connects a running group to its round.
pub struct GroupMonitor<'a> {
    pub classify: &'a dyn Fn(&ScenarioResult) -> Severity,
    pub early_stop: &'a EarlyStop,
    pub started_at: &'a Cell<Option<Instant>>,
}

pub struct Runner<'a> {
    pub contract: &'a Contract,
    pub max_jobs: usize,
    pub clock: Option<&'a SenderClock>,
    verifier: VerifierClient,
    builtin_sender: Option<&'a Connection>,
    fixed_inbox: Option<ScriptedInbox>,
    inbox_count: Cell<usize>,
    job_permits: Semaphore,
    start_limiter: StartLimiter,
    /// Triggers live as long as the runner, because one may also deliver other triggers' events.
    triggers: RefCell<Vec<ChildProcess>>,
}

impl<'a> Runner<'a> {
    /// At most `max_jobs` groups run concurrently.
    pub async fn new(
        contract: &'a Contract,
        verifier: VerifierClient,
        builtin_sender: Option<&'a Connection>,
        clock: Option<&'a SenderClock>,
        max_jobs: usize,
    ) -> anyhow::Result<Self> {
        let fixed_inbox = match contract.get_fixed_address() {
            Some(_) => {
                Some(ScriptedInbox::new(verifier.clone(), contract, FIXED_INBOX_NAME.into()).await?)
            }
            None => None,
        };
        Ok(Self {
            contract,
            max_jobs,
            clock,
            verifier,
            builtin_sender,
            fixed_inbox,
            inbox_count: Cell::new(0),
            job_permits: Semaphore::new(if contract.has_shared_batches() { 1 } else { max_jobs }),
            start_limiter: StartLimiter::new(),
            triggers: RefCell::default(),
        })
    }

    /// Runs `scenarios` concurrently in one inbox: the fixed one, or else a new one whose name
    /// starts with `inbox_prefix`. Returns no results if the round ends before they can start.
    pub async fn run_group(
        &self,
        inbox_prefix: &str,
        scenarios: &[Scenario],
        monitor: &GroupMonitor<'_>,
    ) -> anyhow::Result<Vec<ScenarioResult>> {
        // The scenarios must start together, so the first one holds the start permit for all.
        let permits = async {
            (self.job_permits.acquire().await, Some(self.start_limiter.acquire_permit().await))
        };
        let (_job_permit, mut start_permit) = tokio::select! {
            biased;
            () = monitor.early_stop.wait_for_deadline() => return Ok(Vec::new()),
            permits = permits => permits,
        };
        let inbox = match &self.fixed_inbox {
            Some(inbox) => inbox,
            None => &self.create_inbox(inbox_prefix).await?,
        };
        let runs = scenarios
            .iter()
            .map(|scenario| self.run_scenario(scenario, inbox, start_permit.take(), monitor));
        try_join_all(runs).await
    }

    /// Evaluates `result` again, since a surplus or very late attempt can arrive after its verdict.
    pub async fn recheck_result(&self, result: &mut ScenarioResult) -> anyhow::Result<()> {
        let can_change = (result.scenario.expects_silence && result.verdict.passed)
            || result.has_finding(FindingRule::RetryMissing);
        // Once its event is no longer tracked, a long step can come between two bytes of a drip.
        let is_dripping = result.scenario.get_first_step().fault() == v1::Fault::Drip;
        if !can_change || result.has_sender_stopped || is_dripping {
            return Ok(());
        }
        let verdict = self.take_snapshot(&result.inbox, &result.verdict.event_id).await?;
        if verdict.attempts.len() > result.verdict.attempts.len() {
            result.virtual_waits = self.clock.map(|clock| clock.measure_waits(&verdict.attempts));
            let pages =
                AttemptPages::new(self.verifier.clone(), &result.inbox, &verdict.event_id, false);
            let requests = pages.fetch_all_pages().await?.into_iter();
            let known_count = result.count_attempts();
            result.later_requests.extend(requests.filter(|request| request.number > known_count));
            result.verdict = verdict;
            result.is_cut_short |= result.has_finding(FindingRule::RetryLate);
        }
        Ok(())
    }

    /// Kills the triggers, and returns the inbox of a sender whose URL is fixed.
    pub fn into_fixed_inbox(self) -> Option<ScriptedInbox> {
        self.fixed_inbox
    }

    async fn create_inbox(&self, prefix: &str) -> anyhow::Result<ScriptedInbox> {
        self.inbox_count.update(|count| count + 1);
        let name = format!("{prefix}-{}", self.inbox_count.get());
        ScriptedInbox::new(self.verifier.clone(), self.contract, name).await
    }

    async fn run_scenario(
        &self,
        scenario: &Scenario,
        inbox: &ScriptedInbox,
        start_permit: Option<StartPermit<'_>>,
        monitor: &GroupMonitor<'_>,
    ) -> anyhow::Result<ScenarioResult> {
        let started_at = Instant::now();
        let trigger_wait = self.clock.map(SenderClock::track_trigger);
        let event_number = inbox.queue_script(scenario).await?;
        let mut input = TriggerInput::new(self.contract, inbox.url.clone());
        let (event_id, mut trigger) =
            self.start_event(&input, inbox, event_number, start_permit).await?;

        monitor.started_at.set(Some(Instant::now()));
        let event_wait =
            self.clock.map(|clock| clock.track_event(self.contract, &inbox.name, &event_id));
        let event_wait = event_wait.transpose()?;
        drop(trigger_wait);

        let trigger_exit_time = Cell::new(None);
        let record_trigger_exit = async {
            if let Some(trigger) = &mut trigger {
                let _ = trigger.wait_for_exit().await;
                trigger_exit_time.set(Some(get_wall_time()));
            }
            pending().await
        };
        let (verdict, is_cut_short) = tokio::select! {
            recorded = self.record_event(scenario, inbox, &event_id, monitor) => recorded?,
            never = record_trigger_exit => never,
        };
        drop(event_wait);
        // A signature can be verified only against the complete body.
        let attempts = inbox.list_attempts(&event_id, self.contract.signing.is_some()).await?;
        let mut result =
            ScenarioResult::new(scenario.clone(), inbox.name.clone(), verdict, attempts);
        result.is_cut_short = is_cut_short;
        result.virtual_waits =
            self.clock.map(|clock| clock.measure_waits(&result.verdict.attempts));
        // A trigger that ran through the retries is the sender. In a shared inbox, the event may
        // have come from another trigger.
        let is_trigger_the_sender = result.count_attempts() > 1 && !inbox.is_shared;
        result.has_sender_stopped = self.builtin_sender.is_some()
            || (is_trigger_the_sender
                && trigger_exit_time.get() > Some(*result.get_time_span().end()));
        result.served_script = inbox.build_script(scenario);
        if let Some((kind, request)) = inbox.find_uncorrelated_request(&result).await? {
            result.uncorrelated_request = Some(kind);
            result.later_requests.push(request);
        }
        if let Some(query) = scenario.outcome_query.filter(|_| !is_cut_short) {
            // The sender does not know a body hash or a URL as an id, so it gets the proposed id.
            let is_derived_id =
                matches!(self.contract.get_event_id_location(), Place::BodyHash(_) | Place::Url(_));
            if inbox.is_shared || !is_derived_id {
                input.event_id = event_id;
            }
            result.outcome_records = self.read_outcome_records(query, &input, &result).await?;
        }
        if let Some(mut trigger) = trigger {
            // With several scripts in one inbox, this event may come from another trigger.
            if let Ok(Err(failure)) = timeout(Duration::ZERO, trigger.wait_for_exit()).await
                && inbox.count_queued_scripts() == 1
            {
                result.trigger_failure = Some(failure);
            }
            self.triggers.borrow_mut().push(trigger);
        }
        result.elapsed = started_at.elapsed();
        if (monitor.classify)(&result) == Severity::Certain {
            monitor.early_stop.start_grace_period();
        }
        Ok(result)
    }

    /// Causes one event and waits for event `event_number`. Returns its id, and the trigger's
    /// process if the sender is external.
    async fn start_event(
        &self,
        input: &TriggerInput,
        inbox: &ScriptedInbox,
        event_number: u64,
        permit: Option<StartPermit<'_>>,
    ) -> anyhow::Result<(String, Option<ChildProcess>)> {
        if let Some(sender) = &self.contract.sender {
            let mut trigger = sender.trigger.start_process(&input.to_env())?;
            let event_id =
                wait_for_first_attempt(self.contract, inbox, event_number, &mut trigger, permit)
                    .await?;
            return Ok((event_id, Some(trigger)));
        }
        if let Some(sender) = self.builtin_sender {
            input.enqueue_delivery(self.contract, sender).await?;
        }
        let event_id = inbox.wait_for_event(event_number).await?;
        if let Some(permit) = permit {
            permit.complete_startup();
        }
        Ok((event_id, None))
    }

    /// Returns the event's verdict, and whether its recording was cut short. Recording continues
    /// after a finding, because other checks need the later attempts.
    async fn record_event(
        &self,
        scenario: &Scenario,
        inbox: &ScriptedInbox,
        event_id: &str,
        monitor: &GroupMonitor<'_>,
    ) -> anyhow::Result<(v1::VerifyResponse, bool)> {
        let verify_timeout = scenario.estimate_duration(self.contract) * 2
            + self.contract.timing.late * scenario.min_attempts
            + self.contract.policy.max_age.filter(|_| scenario.is_exhausting).unwrap_or_default()
            + VERIFY_TIMEOUT_MARGIN;
        let request = v1::VerifyRequest {
            inbox: inbox.name.clone(),
            event_id: event_id.into(),
            timeout: Some(time::to_proto(verify_timeout)),
            quiet_period: (!scenario.expects_silence).then(|| time::to_proto(Duration::ZERO)),
            ..Default::default()
        };
        tokio::select! {
            biased;
            verdict = self.call_verify(v1::VerifyRequest { await_run_end: true, ..request.clone() }) => {
                return Ok((verdict?, false));
            }
            result = self.wait_past_first_problem(scenario, &request, monitor) => result?,
            () = monitor.early_stop.wait_for_deadline() => {}
        }
        Ok((self.take_snapshot(&inbox.name, event_id).await?, true))
    }

    /// Returns one grace period after the event has a finding that matters to the verdict.
    async fn wait_past_first_problem(
        &self,
        scenario: &Scenario,
        request: &v1::VerifyRequest,
        monitor: &GroupMonitor<'_>,
    ) -> anyhow::Result<()> {
        loop {
            let verdict = self.call_verify(request.clone()).await?;
            let attempts = verdict.attempts.clone();
            let mut result =
                ScenarioResult::new(scenario.clone(), request.inbox.clone(), verdict, attempts);
            result.is_cut_short = true;
            match (monitor.classify)(&result) {
                Severity::None => sleep(MISSING_RETRY_POLL_INTERVAL).await,
                severity => {
                    if severity == Severity::Certain {
                        monitor.early_stop.start_grace_period();
                    }
                    sleep(GRACE_PERIOD).await;
                    return Ok(());
                }
            }
        }
    }

    async fn take_snapshot(
        &self,
        inbox: &str,
        event_id: &str,
    ) -> anyhow::Result<v1::VerifyResponse> {
        let request = v1::VerifyRequest {
            inbox: inbox.into(),
            event_id: event_id.into(),
            timeout: Some(time::to_proto(SNAPSHOT_TIMEOUT)),
            quiet_period: Some(time::to_proto(Duration::ZERO)),
            ..Default::default()
        };
        self.call_verify(request).await
    }

    async fn call_verify(&self, request: v1::VerifyRequest) -> anyhow::Result<v1::VerifyResponse> {
        Ok(self
            .verifier
            .clone()
            .verify(self.contract.apply_to_request(request))
            .await?
            .into_inner())
    }

    /// Returns `None` for an external sender without an `outcome` command.
    async fn read_outcome_records(
        &self,
        query: OutcomeQuery,
        input: &TriggerInput,
        result: &ScenarioResult,
    ) -> anyhow::Result<Option<OutcomeRecords>> {
        let command = self.contract.sender.as_ref().and_then(|sender| sender.outcome.as_ref());
        let records = match (self.builtin_sender, command) {
            (Some(sender), _) => {
                outcome_records::query_builtin_sender(sender.sender(), &input.event_id).await?
            }
            (None, Some(command))
                if query == OutcomeQuery::PollAfterFailure && !result.has_succeeded() =>
            {
                outcome_records::poll_command(command, &input.to_env()).await?
            }
            (None, Some(command)) => {
                outcome_records::query_command(command, &input.to_env()).await?
            }
            (None, None) => return Ok(None),
        };
        Ok(Some(records))
    }
}
