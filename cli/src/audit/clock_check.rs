//! The self-test that precedes a run on the virtual clock. The retries of a sender on real time
//! would all appear late or missing, and its silence would prove nothing.

use std::time::Duration;

use anyhow::bail;
use hookproof_proto::v1;
use tokio::time::{Instant, sleep};

use super::{
    scenario::Scenario,
    scripted_inbox::{FIXED_INBOX_NAME, ScriptedInbox},
    sender_clock::SenderClock,
    trigger::{TriggerInput, wait_for_first_attempt},
};
use crate::{
    client::embedded::EmbeddedDaemon,
    config::contract::Contract,
    process::{clock::build_unreached_error, shell::ChildProcess},
};

const BARRIER: &str = "clock";
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Holds one event's request, to find the process that sends it. Returns the trigger, which may
/// go on to deliver other events. It does nothing without `clock`.
pub async fn check_sending_process(
    clock: Option<&SenderClock>,
    contract: &Contract,
    daemon: &EmbeddedDaemon,
) -> anyhow::Result<Option<ChildProcess>> {
    let Some(clock) = clock else { return Ok(None) };
    let mut verifier = daemon.connection.verifier();
    let webhook_port = daemon.get_addresses().http.expect("a verifier has a webhook port").port();
    let sender = contract.sender.as_ref().expect("only [sender] can select the virtual clock");
    let name = if sender.listen.is_some() { FIXED_INBOX_NAME } else { BARRIER };
    let inbox = ScriptedInbox::new(verifier.clone(), contract, name.into()).await?;
    let step = v1::Step { barrier: BARRIER.into(), ..Default::default() };
    let event_number = inbox.queue_script(&Scenario::new_recovery(&step, 1)).await?;
    let wait = clock.track_trigger();
    let input = TriggerInput::new(contract, inbox.url.clone());
    let mut trigger = sender.trigger.start_process(&input.to_env())?;
    let event_id =
        wait_for_first_attempt(contract, &inbox, event_number, &mut trigger, None).await?;
    drop(wait);

    match clock.clock.get_processes().check_client(webhook_port) {
        Some(Ok(())) => {}
        Some(Err(cause)) => return Err(build_unreached_error("the sender", cause)),
        None => bail!(
            "the sender closed its connection without waiting for a response, so the virtual clock \
             cannot find its process; remove clock = \"virtual\""
        ),
    }
    verifier
        .release(v1::ReleaseRequest { inbox: inbox.name.clone(), barrier: BARRIER.into() })
        .await?;
    // Deleting the inbox would abort a request that is still held, and cause a retry.
    let deadline = Instant::now() + contract.timing.first_attempt;
    let is_answered = |attempt: &v1::ReceivedAttempt| {
        attempt.answer.as_ref().is_some_and(|answer| answer.status == 200)
    };
    while !inbox.list_attempts(&event_id, false).await?.iter().any(is_answered)
        && Instant::now() < deadline
    {
        sleep(POLL_INTERVAL).await;
    }
    verifier.delete_inbox(v1::DeleteInboxRequest { inbox: inbox.name }).await?;
    clock.rule_out_foreign_server()?;
    Ok(Some(trigger))
}
