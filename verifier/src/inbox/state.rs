//! One inbox: its settings, its log, its barriers and its subscribers.

use std::{sync::Arc, time::SystemTime};

use foldhash::HashMap;
use hookproof_proto::{headers::parse_url, v1};
use hookproof_runtime::virtual_time::{VirtualInstant, run_until};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use url::Url;

use super::{classify::Classifier, event_log::EventLog, script::Script};
use crate::{
    config::Limits,
    error::RequestError,
    memory::{MemoryReservation, MemoryTracker},
};

/// Estimated sizes in memory, without the strings that the client supplies.
const INBOX_BYTES: usize = 4096;
const BARRIER_BYTES: usize = 512;
/// The limit for each inbox. It also ends the recursion of an inbox that forwards to itself.
pub const MAX_CONCURRENT_FORWARDS: usize = 1024;

pub struct Inbox {
    pub name: String,
    /// A random number that distinguishes its cursors from those of an earlier inbox of this name.
    pub(super) epoch: u32,
    pub created_at: SystemTime,
    pub classifier: Classifier,
    pub forward_url: Option<Url>,
    pub forward_permits: Semaphore,
    pub log: Mutex<EventLog>,
    barriers: Mutex<HashMap<String, Barrier>>,
    /// Cancelled when the inbox is deleted, and at shutdown.
    pub closed: CancellationToken,
    shutdown: CancellationToken,
    _reservation: MemoryReservation,
}

#[derive(Default)]
struct Barrier {
    /// Each held request has a receiver.
    is_released: watch::Sender<bool>,
    /// Set by Release. The name of an unreleased barrier is already counted in a script.
    reservation: Option<MemoryReservation>,
}

impl Inbox {
    pub(super) fn new(
        name: String,
        request: &v1::CreateInboxRequest,
        limits: &Limits,
        memory: &Arc<MemoryTracker>,
        shutdown: &CancellationToken,
    ) -> Result<Self, RequestError> {
        let forward_url = match request.forward_url.as_str() {
            "" => None,
            url => Some(parse_url("forward_url", url)?),
        };
        let classifier = Classifier::new(request, limits.max_payload)?;
        let script = Script::new(&request.script, forward_url.is_some(), limits, memory)?;
        let settings = v1::CreateInboxRequest { script: Vec::new(), ..request.clone() };
        Ok(Self {
            name,
            epoch: fastrand::u32(..),
            created_at: SystemTime::now(),
            classifier,
            forward_url,
            forward_permits: Semaphore::new(MAX_CONCURRENT_FORWARDS),
            log: Mutex::new(EventLog::new(script, memory)),
            barriers: Mutex::default(),
            closed: shutdown.child_token(),
            shutdown: shutdown.clone(),
            _reservation: memory.reserve_setup(INBOX_BYTES + 2 * settings.encoded_len())?,
        })
    }

    /// Whether a request has arrived for the event that the followed sender calls `sender_event_id`.
    pub fn has_received_event(&self, sender_event_id: &str) -> bool {
        let log = self.log.lock();
        let history = log.get_history(log.resolve_alias(sender_event_id));
        history.is_some_and(|history| !history.attempts.is_empty())
    }

    /// Registers a held request. The receiver's value becomes `true` when the barrier is released.
    pub fn join_barrier(&self, name: &str) -> watch::Receiver<bool> {
        self.barriers.lock().entry(name.into()).or_default().is_released.subscribe()
    }

    /// Returns the number of requests that were held at the barrier.
    pub fn release_barrier(
        &self,
        name: &str,
        memory: &Arc<MemoryTracker>,
    ) -> Result<usize, RequestError> {
        let reservation = memory.reserve_setup(BARRIER_BYTES + name.len())?;
        // A request joins its barrier under the log's lock. Taking that lock here guarantees that
        // every request which a client has already observed is counted.
        let _log = self.log.lock();
        let mut barriers = self.barriers.lock();
        let barrier = barriers.entry(name.into()).or_default();
        barrier.reservation = Some(reservation);
        let held_count = barrier.is_released.receiver_count();
        let was_released = barrier.is_released.send_replace(true);
        Ok(if was_released { 0 } else { held_count })
    }

    /// Subscribes to the new entries of one event, or of all events if `event_id` is empty.
    pub fn subscribe_to_entries(self: &Arc<Self>, event_id: &str) -> Subscription {
        let receiver = self.log.lock().index.add_subscriber(event_id);
        Subscription {
            inbox: self.clone(),
            event_id: event_id.into(),
            opened_at: VirtualInstant::now(),
            receiver: Some(receiver),
        }
    }
}

/// While it exists, its event is not evicted.
pub struct Subscription {
    inbox: Arc<Inbox>,
    event_id: String,
    opened_at: VirtualInstant,
    /// `None` only during `drop`.
    receiver: Option<watch::Receiver<Option<VirtualInstant>>>,
}

impl Subscription {
    /// Whether the followed sender may have lost an outcome that this subscription waits for.
    pub fn has_sender_gap(&self) -> bool {
        self.receiver.as_ref().is_some_and(|receiver| Some(self.opened_at) < *receiver.borrow())
    }

    /// Returns whether a new entry was recorded before `deadline`.
    pub async fn wait_for_entry_until(
        &mut self,
        deadline: VirtualInstant,
    ) -> Result<bool, RequestError> {
        match run_until(deadline, self.wait_for_entry()).await {
            Some(result) => result.map(|()| VirtualInstant::now() < deadline),
            None => Ok(false),
        }
    }

    /// Fails once the inbox is deleted or the verifier shuts down.
    pub async fn wait_for_entry(&mut self) -> Result<(), RequestError> {
        let receiver = self.receiver.as_mut().expect("only drop clears the receiver");
        match self.inbox.closed.run_until_cancelled(receiver.changed()).await {
            Some(_) => Ok(()),
            None if self.inbox.shutdown.is_cancelled() => Err(RequestError::ShuttingDown),
            None => Err(RequestError::InboxDeleted { name: self.inbox.name.clone() }),
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut log = self.inbox.log.lock();
        self.receiver = None;
        log.index.remove_unused_channel(&self.event_id);
    }
}
