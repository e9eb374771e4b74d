//! Waits for what Verify needs before it can evaluate: the event, its delivery and its run.

use std::{sync::Arc, time::Duration};

use hookproof_proto::{ValidationError, headers::EVENT_ID, v1};
use hookproof_runtime::virtual_time::{VirtualInstant, run_until};
use tokio::time::{sleep, timeout};

use super::target::VerifyTarget;
use crate::{
    error::RequestError,
    evaluator::{RunStart, find_run_start},
    inbox::{Inbox, Subscription},
    record::{DeliveryId, LogEntry, LogPosition, to_system_time},
    sender_watcher::{OPTIONAL_LOOKUP_TIMEOUT, SenderWatcher},
    state::VerifierState,
};

const LOOKUP_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Returns the id of the first event that starts after `after`, or `None` at `deadline`.
pub async fn wait_for_new_event(
    inbox: &Arc<Inbox>,
    mut after: LogPosition,
    deadline: VirtualInstant,
) -> Result<Option<String>, RequestError> {
    let mut subscription = inbox.subscribe_to_entries("");
    let mut is_before_deadline = true;
    loop {
        {
            let log = inbox.log.lock();
            for (position, event, entry) in inbox.iter_entries(&log, "", after)? {
                // An outcome does not show whether its request would have satisfied `match`.
                let is_match = !inbox.classifier.has_match_filter()
                    || matches!(entry, LogEntry::AttemptArrived { .. });
                if event.first_position == Some(position) && is_match && !event.id.is_empty() {
                    return Ok(Some(event.id.to_string()));
                }
            }
            after = log.index.get_last_position();
        }
        if !is_before_deadline {
            return Ok(None);
        }
        is_before_deadline = subscription.wait_for_entry_until(deadline).await?;
    }
}

/// Returns the followed sender's delivery of the event. An event that has not arrived may not
/// have been enqueued yet, so the lookup is repeated until it arrives or `deadline` passes.
pub async fn wait_for_delivery(
    watcher: &SenderWatcher,
    target: &VerifyTarget,
    deadline: VirtualInstant,
    subscription: &mut Subscription,
) -> Result<Option<v1::Delivery>, RequestError> {
    let mut can_wait = !target.event_id.is_empty();
    loop {
        let has_started = {
            let log = target.inbox.log.lock();
            log.get_event(&target.event_id).is_some_and(|event| {
                let mut entries = event.history.iter_entries_after(target.after);
                event.first_position.is_some()
                    && entries.any(|(_, entry)| !matches!(entry, LogEntry::AttemptCompleted { .. }))
            })
        };
        match watcher.fetch_delivery(&target.inbox, &target.event_id).await {
            Ok(None) if can_wait && !has_started => {
                target.inbox.log.lock().check_retained(&target.event_id, target.after)?;
                can_wait = subscription.wait_for_entry_until(deadline).await?;
            }
            // The verdict on another sender's event does not depend on the followed sender.
            Err(_) if target.is_from_other_sender() => return Ok(None),
            Err(RequestError::SenderUnavailable { .. }) if VirtualInstant::now() < deadline => {
                sleep(LOOKUP_RETRY_DELAY).await;
            }
            result => return result,
        }
    }
}

/// Returns the followed sender's delivery of the event, for a call that can proceed without it.
pub async fn find_delivery(state: &VerifierState, target: &VerifyTarget) -> Option<v1::Delivery> {
    let lookup = state.sender_watcher.as_ref()?.fetch_delivery(&target.inbox, &target.event_id);
    timeout(OPTIONAL_LOOKUP_TIMEOUT, lookup).await.ok()?.ok()?
}

/// Whether `delivery` has attempts, and by the sender's clock they all preceded `inbox`.
pub fn is_older_than_inbox(delivery: &v1::Delivery, inbox: &Inbox) -> bool {
    let started_at = delivery.attempts.last().and_then(|last| to_system_time(last.start_time));
    started_at.is_some_and(|time| time < inbox.created_at)
}

/// Whether a restore of the sender's store has undone the latest recorded outcome of run
/// `run_number`. `delivery` was fetched when the log ended at `lookup_position`, so only a restore
/// makes it contradict an outcome up to that position.
pub fn is_outcome_undone(
    target: &VerifyTarget,
    delivery: &v1::Delivery,
    run_number: u32,
    lookup_position: LogPosition,
) -> bool {
    let log = target.inbox.log.lock();
    let Some(history) = log.get_history(&target.event_id) else { return false };
    let delivery_id = DeliveryId(delivery.id.clone());
    let latest = history.iter_outcomes().rfind(|(_, reported)| {
        reported.is_of_delivery(&delivery_id) && reported.outcome.run == run_number
    });
    latest.is_some_and(|(position, reported)| {
        (target.after + 1..=lookup_position).contains(&position)
            && delivery.run <= run_number
            && delivery.outcome.as_ref() != Some(&reported.outcome)
    })
}

/// Returns the position after which run `run_number` starts, or `None` if the previous run has
/// not ended by `deadline`.
pub async fn wait_for_run_start(
    target: &VerifyTarget,
    run_number: u32,
    deadline: VirtualInstant,
    subscription: &mut Subscription,
) -> Result<Option<LogPosition>, RequestError> {
    loop {
        {
            let log = target.inbox.log.lock();
            let start = find_run_start(
                log.get_history(&target.event_id),
                run_number,
                target.after,
                target.delivery.as_ref(),
            );
            if let RunStart::After(position) = start {
                return Ok(Some(position));
            }
            log.check_retained(&target.event_id, target.after)?;
            if start == RunStart::AlreadyEnded {
                let problem = format!(
                    "run {run_number} ended before after_cursor, or before the inbox was \
                     created; leave after_cursor empty, or request a later run"
                );
                return Err(ValidationError::new("run", problem).into());
            }
        }
        if !subscription.wait_for_entry_until(deadline).await? {
            return Ok(None);
        }
    }
}

/// Sets `target.is_followed` by asking the followed sender, because a request can arrive before
/// that sender's first report of it. Returns whether the result is final.
pub async fn detect_followed_sender(
    watcher: &SenderWatcher,
    target: &mut VerifyTarget,
    deadline: VirtualInstant,
) -> bool {
    let may_be_followed = {
        let log = target.inbox.log.lock();
        let Some(history) = log.get_history(&target.event_id) else { return false };
        let Some(latest_attempt) = history.attempts.back() else { return false };
        let request = &latest_attempt.request;
        if history.has_reported_attempt() || request.parse_attempt_header().is_none() {
            return true;
        }
        // Hookproof's sender sets both `x-attempt` and `x-event-id` on every attempt.
        request.get_header(&EVENT_ID).is_some()
    };
    let lookup = watcher.fetch_delivery(&target.inbox, &target.event_id);
    if let Some(Ok(delivery)) = run_until(deadline, lookup).await {
        target.is_followed = delivery.is_some();
        return true;
    }
    // An unreachable sender may have crashed during this attempt, which its report would excuse.
    target.is_followed = may_be_followed;
    false
}
