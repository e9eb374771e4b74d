//! Causes the first events, which show that the trigger works and where the event id is.

use std::time::Duration;

use anyhow::Context;
use hookproof_proto::v1::{self, locator::Place};
use hookproof_runtime::{dial::VerifierClient, virtual_time::get_wall_time};
use tokio::time::sleep;

use super::{
    event_id::{find_stable_location, list_id_candidates},
    probe::{Failure, Probe},
    recorder::start_event,
};
use crate::{
    audit::{
        scripted_inbox::{FIXED_INBOX_NAME, ScriptedInbox},
        sender_clock::SenderClock,
    },
    config::contract::Contract,
    process::shell::ChildProcess,
};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Discovery<'a> {
    verifier: VerifierClient,
    clock: Option<&'a SenderClock>,
    /// How long to wait for a retry.
    quiet_period: Duration,
    /// Triggers live as long as this value, because one may also deliver other triggers' events.
    triggers: Vec<ChildProcess>,
}

impl<'a> Discovery<'a> {
    pub fn new(
        verifier: VerifierClient,
        clock: Option<&'a SenderClock>,
        quiet_period: Duration,
    ) -> Self {
        Self { verifier, clock, quiet_period, triggers: Vec::new() }
    }

    /// Sets `event_id` of `contract`, and returns it, if the id is not where the contract says.
    pub async fn locate_event_id(
        &mut self,
        contract: &mut Contract,
    ) -> anyhow::Result<Option<Place>> {
        let success = || vec![v1::Step::default()];
        if contract.sender.as_ref().is_some_and(|sender| sender.event_id.is_some()) {
            self.capture_requests(contract, success()).await?;
            return Ok(None);
        }
        let default_location = contract.get_event_id_location();
        // Every request has a body hash, so the inbox rejects none.
        set_event_id(contract, Some(Place::BodyHash(true)));
        let first = self.capture_requests(contract, success()).await?;
        let second = self.capture_requests(contract, success()).await?;
        let candidates = list_id_candidates(&first[0], &second[0], &default_location);
        let likeliest =
            candidates.first().map_or(Place::BodyHash(true), |(location, _)| location.clone());
        let location = if likeliest == default_location {
            likeliest
        } else {
            let script = Probe::Recovery(Failure::Status(503)).build_script();
            match &self.capture_requests(contract, script).await?[..] {
                [attempt, retry, ..] => find_stable_location(&candidates, attempt, retry).context(
                    "found no event id: the request after a 503 had another body, and kept no \
                     header or JSON field that differs between events. Set event_id in [sender]; \
                     if the trigger causes several events, set match",
                )?,
                _ => likeliest,
            }
        };
        let location = Some(location).filter(|location| *location != default_location);
        set_event_id(contract, location.clone());
        Ok(location)
    }

    /// Causes one event, and returns its requests: one for each step of `script`, or at least one.
    async fn capture_requests(
        &mut self,
        contract: &Contract,
        script: Vec<v1::Step>,
    ) -> anyhow::Result<Vec<v1::ReceivedAttempt>> {
        let name = match contract.get_fixed_address() {
            Some(_) => FIXED_INBOX_NAME.into(),
            None => format!("discovery-{}", self.triggers.len()),
        };
        let inbox = ScriptedInbox::new(self.verifier.clone(), contract, name).await?;
        let expected_count = script.len();
        let trigger_wait = self.clock.map(SenderClock::track_trigger);
        let (event_id, trigger) = start_event(contract, &inbox, script, None).await?;
        self.triggers.push(trigger);
        let deadline = get_wall_time() + self.quiet_period;
        let mut retry_wait = None;
        if let Some(clock) = self.clock.filter(|_| expected_count > 1) {
            let wait =
                clock.track_event_with(contract, &inbox.name, &event_id, |attempt, wait| {
                    (attempt.number == 1).then_some(wait)
                })?;
            retry_wait.insert(wait).set_limit(deadline);
        }
        drop(trigger_wait);
        let requests = loop {
            let now = self
                .clock
                .filter(|_| retry_wait.is_some())
                .map_or_else(get_wall_time, |clock| clock.clock.get_settled_time());
            let requests = inbox.list_attempts("", true).await?;
            let response_count = requests.iter().filter(|request| request.answer.is_some()).count();
            if response_count >= expected_count || now >= deadline {
                break requests;
            }
            sleep(POLL_INTERVAL).await;
        };
        if inbox.is_shared {
            self.verifier.delete_inbox(v1::DeleteInboxRequest { inbox: inbox.name }).await?;
        }
        Ok(requests)
    }
}

fn set_event_id(contract: &mut Contract, location: Option<Place>) {
    if let Some(sender) = &mut contract.sender {
        sender.event_id = location;
    }
}
