//! The script progress of evicted events.

use std::sync::Arc;

use foldhash::HashMap;

use super::{event::EventProgress, fingerprints::Fingerprints, script::Script};
use crate::{
    memory::{MemoryPool, MemoryReservation, MemoryTracker},
    record::{LogPosition, hash_bytes},
};

/// The estimated size of a tombstone in memory, including the table's spare capacity.
const TOMBSTONE_BYTES: usize = 72;

/// Two generations, keyed by the hash of the event id. The older one is dropped as a whole.
pub struct Tombstones {
    newer: HashMap<u64, EventProgress>,
    older: HashMap<u64, EventProgress>,
    reservation: MemoryReservation,
    pub(super) dropped_ids: Fingerprints,
    /// Whether a dropped tombstone had progress that changes the response to a retry.
    pub has_dropped_progress: bool,
}

impl Tombstones {
    pub fn new(memory: &Arc<MemoryTracker>) -> Self {
        Self {
            newer: HashMap::default(),
            older: HashMap::default(),
            reservation: memory.create_reservation(MemoryPool::Tombstones),
            dropped_ids: Fingerprints::new(memory.create_reservation(MemoryPool::Fingerprints)),
            has_dropped_progress: false,
        }
    }

    pub fn get_progress(&self, event_id: &str) -> Option<&EventProgress> {
        let key = hash_bytes(event_id.as_bytes());
        self.newer.get(&key).or_else(|| self.older.get(&key))
    }

    /// Whether a dropped tombstone may have belonged to this event, with an entry after `after`.
    pub fn may_have_dropped(&self, event_id: &str, after: LogPosition) -> bool {
        self.dropped_ids.may_contain(hash_bytes(event_id.as_bytes()), after)
    }

    pub fn insert_progress(&mut self, event_id: &str, progress: EventProgress) {
        if self.newer.insert(hash_bytes(event_id.as_bytes()), progress).is_none() {
            self.reservation.add_bytes(TOMBSTONE_BYTES);
        }
    }

    pub fn get_reserved_bytes(&self) -> usize {
        self.reservation.get_bytes()
    }

    /// Drops the older generation, and starts a new one. A retry of a dropped event will start
    /// `default_script` from its first step.
    pub fn drop_older_generation(&mut self, default_script: &Arc<Script>) {
        let dropped = std::mem::replace(&mut self.older, std::mem::take(&mut self.newer));
        self.reservation.release_bytes(dropped.len() * TOMBSTONE_BYTES);
        self.dropped_ids.add_batch(
            dropped.iter().map(|(id_hash, progress)| (*id_hash, progress.evicted_through)),
        );
        self.has_dropped_progress |= dropped
            .values()
            .filter_map(|progress| progress.script.as_ref())
            .any(|script| script.has_multiple_steps() || !Arc::ptr_eq(script, default_script));
    }
}
