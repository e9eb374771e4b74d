//! Tracks the deliveries that the followed sender has accepted but not reported on. No inbox has a
//! report of them, so only this shows that the sender lost one.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use hookproof_runtime::virtual_time::VirtualInstant;

use crate::inbox::Inbox;

/// Bounds the memory. The loss of any further delivery is reported only as a sender gap.
const MAX_TRACKED_DELIVERIES: usize = 10_000;
/// The number of insertions after which the deliveries to deleted inboxes are removed.
const CLEANUP_INTERVAL: u64 = 1000;

#[derive(Default)]
pub struct AcceptedDeliveries {
    /// By inbox name and the sender's event id, the inbox and when the acceptance was last read.
    deliveries: HashMap<(String, String), (Weak<Inbox>, VirtualInstant)>,
    insertion_count: u64,
}

impl AcceptedDeliveries {
    pub fn insert_delivery(&mut self, inbox: &Arc<Inbox>, sender_event_id: &str) {
        // The later events of a deleted inbox match no inbox, so they remove no delivery.
        self.insertion_count += 1;
        if self.insertion_count.is_multiple_of(CLEANUP_INTERVAL) {
            self.deliveries.retain(|_, (inbox, _)| inbox.strong_count() > 0);
        }
        let key = (inbox.name.clone(), sender_event_id.into());
        if self.deliveries.len() < MAX_TRACKED_DELIVERIES || self.deliveries.contains_key(&key) {
            self.deliveries.insert(key, (Arc::downgrade(inbox), VirtualInstant::now()));
        }
    }

    pub fn remove_delivery(&mut self, inbox: &Inbox, sender_event_id: &str) {
        self.deliveries.remove(&(inbox.name.clone(), sender_event_id.into()));
    }

    /// Records a lost outcome for each delivery that the sender's log has not contained since
    /// `resync_started_at`. That log must have been read to its end.
    pub fn record_losses(&mut self, resync_started_at: VirtualInstant) {
        let lost = self.deliveries.extract_if(|_, (_, read_at)| *read_at < resync_started_at);
        for ((_, sender_event_id), (inbox, _)) in lost {
            let Some(inbox) = inbox.upgrade() else { continue };
            let mut log = inbox.log.lock();
            let event_id = log.resolve_alias(&sender_event_id).to_owned();
            log.record_lost_outcome(&event_id, VirtualInstant::now());
        }
    }
}
