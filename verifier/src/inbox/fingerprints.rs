//! The ids of the events whose tombstones were dropped, in four bytes each.
//!
//! A lookup can report an id that was never added, which makes a verdict inconclusive. It never
//! misses an id that was added, which would let a repeated event pass as a new one.

use std::collections::VecDeque;

use crate::{memory::MemoryReservation, record::LogPosition};

pub struct Fingerprints {
    /// Oldest first.
    batches: VecDeque<Batch>,
    /// Any event can have had entries up to this position, since their batches were discarded.
    discarded_through: LogPosition,
    reservation: MemoryReservation,
}

/// The events of one generation of tombstones.
struct Batch {
    /// The low 32 bits of the hash of each event id, in ascending order.
    sorted_fingerprints: Box<[u32]>,
    /// The position of the last entry of any of these events.
    last_position: LogPosition,
}

impl Batch {
    fn estimate_size(&self) -> usize {
        2 * size_of::<Self>() + size_of_val(&*self.sorted_fingerprints)
    }
}

impl Fingerprints {
    pub fn new(reservation: MemoryReservation) -> Self {
        Self { batches: VecDeque::new(), discarded_through: LogPosition::START, reservation }
    }

    /// Each item of `events` is the hash of an event id and the position of its last entry.
    pub fn add_batch(&mut self, events: impl Iterator<Item = (u64, LogPosition)>) {
        let mut fingerprints = Vec::new();
        let mut last_position = LogPosition::START;
        for (id_hash, position) in events.filter(|(_, position)| *position > LogPosition::START) {
            fingerprints.push(id_hash as u32);
            last_position = last_position.max(position);
        }
        if fingerprints.is_empty() {
            return;
        }
        fingerprints.sort_unstable();
        let batch = Batch { sorted_fingerprints: fingerprints.into(), last_position };
        self.reservation.add_bytes(batch.estimate_size());
        self.batches.push_back(batch);
    }

    /// Whether the event with `id_hash` may have been added with an entry after `after`.
    pub fn may_contain(&self, id_hash: u64, after: LogPosition) -> bool {
        after < self.discarded_through
            || self.batches.iter().any(|batch| {
                after < batch.last_position
                    && batch.sorted_fingerprints.binary_search(&(id_hash as u32)).is_ok()
            })
    }

    pub fn get_reserved_bytes(&self) -> usize {
        self.reservation.get_bytes()
    }

    /// Returns `false` if there is no batch.
    pub fn discard_oldest_batch(&mut self) -> bool {
        let Some(batch) = self.batches.pop_front() else { return false };
        self.reservation.release_bytes(batch.estimate_size());
        self.discarded_through = self.discarded_through.max(batch.last_position);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{MemoryPool, MemoryTracker};

    #[test]
    fn added_event_is_never_missed_and_others_match_only_after_a_discard() {
        let mut rng = fastrand::Rng::with_seed(1);
        let memory = MemoryTracker::new(usize::MAX);
        let mut fingerprints =
            Fingerprints::new(memory.create_reservation(MemoryPool::Fingerprints));
        let events: Vec<_> =
            (1..=1000).map(|index| (rng.u64(..), LogPosition::START + index)).collect();
        for batch in events.chunks(100) {
            fingerprints.add_batch(batch.iter().copied());
        }
        assert!(!(0..1000).any(|_| fingerprints.may_contain(rng.u64(..), LogPosition::START)));

        while fingerprints.discard_oldest_batch() {
            for (id_hash, position) in &events {
                assert!(fingerprints.may_contain(*id_hash, position.saturating_sub(1)));
                assert!(!fingerprints.may_contain(*id_hash, LogPosition::START + 1000));
            }
        }
        assert_eq!(memory.get_total_usage(), 0);
    }
}
