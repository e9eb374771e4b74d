//! Names what a transaction has read and written. A transaction commits only if no commit since its
//! snapshot wrote a key that it read. Keys can collide, which costs only a retry.
//!
//! These reads have no key, because the repository does not need them to be current:
//!
//! - The entries of a queue, and searches. Each delivery that the transaction then changes has a
//!   key, and the sender that adds an entry to a queue also polls that queue.
//! - Payloads and events, which are immutable and are removed together with their deliveries.
//! - The absence of further records in a range, except in a tenant's indexes of endpoints.

use crate::{
    domain::{
        hash::compute_hash64,
        ids::{DeduplicationKey, DeliveryId, QueueId},
        metadata::StoreMetadata,
    },
    store::{changes::Changes, format::keys},
};

#[derive(Clone, Copy)]
pub enum ConflictKey<'a> {
    /// The active key and whatever else of the metadata every transaction depends on.
    Settings,
    /// The numbering of removal records.
    RemovalCount,
    /// The end of the log.
    LogEnd,
    Delivery(DeliveryId),
    Spec(DeliveryId),
    /// The set of deliveries that have this key.
    Deduplication(DeduplicationKey),
    /// All the deliveries of an endpoint's queue.
    Queue(QueueId),
    /// A record's key, or a prefix from [`keys::get_endpoint_index_prefix`].
    Record(&'a [u8]),
}

impl ConflictKey<'_> {
    /// Senders compare these values, so they must not change within a format.
    pub fn to_bigint(self) -> i64 {
        let (kind, value): (u64, u64) = match self {
            Self::Settings => (1, 0),
            Self::RemovalCount => (2, 0),
            Self::LogEnd => (3, 0),
            Self::Delivery(id) => (4, id.0),
            Self::Spec(id) => (5, id.0),
            Self::Deduplication(key) => (6, key.0),
            Self::Queue(queue) => (7, queue.0),
            Self::Record(key) => (8, compute_hash64(&[key])),
        };
        (kind << 56 ^ value) as i64
    }
}

#[derive(Default)]
pub struct ConflictKeys {
    pub read: Vec<i64>,
    pub written: Vec<i64>,
}

impl ConflictKeys {
    pub fn add_reads<'a>(&mut self, keys: impl IntoIterator<Item = ConflictKey<'a>>) {
        self.read.extend(keys.into_iter().map(ConflictKey::to_bigint));
    }

    /// Two transactions that only write `key` can both commit.
    fn add_write(&mut self, key: ConflictKey<'_>) {
        self.written.push(key.to_bigint());
    }

    fn add_update(&mut self, key: ConflictKey<'_>) {
        let key = key.to_bigint();
        self.read.push(key);
        self.written.push(key);
    }

    /// Adds the keys of `changes`, which were made to a snapshot that has the metadata `initial`.
    pub fn add_changes(&mut self, initial: &StoreMetadata, changes: &Changes) {
        self.add_metadata_changes(initial, &changes.metadata);
        for (id, change) in &changes.deliveries {
            let Some(delivery) = change.after.as_ref().or(change.before.as_ref()) else { continue };
            if change.before.is_some() {
                self.add_update(ConflictKey::Delivery(*id));
            }
            if change.after.is_none() {
                self.add_write(ConflictKey::Spec(*id));
            }
            if change.before.is_none() || change.after.is_none() {
                self.add_write(ConflictKey::Deduplication(delivery.deduplication_key));
            }
            if delivery.queue.is_endpoint() {
                self.add_write(ConflictKey::Queue(delivery.queue));
            }
        }
        for id in changes.specs.keys().filter(|id| !changes.is_insertion(**id)) {
            self.add_update(ConflictKey::Spec(*id));
        }
        for key in changes.records.keys() {
            if changes.statistics_keys.contains(key) {
                self.add_reads([ConflictKey::Record(key)]);
                continue;
            }
            self.add_update(ConflictKey::Record(key));
            if let Some(prefix) = keys::get_endpoint_index_prefix(key) {
                self.add_write(ConflictKey::Record(prefix));
            }
            // A deletion, a disabled endpoint and a breaker's scan apply to the whole queue.
            self.add_reads(keys::parse_endpoint_key(key).map(ConflictKey::Queue));
        }
        for keys in [&mut self.read, &mut self.written] {
            keys.sort_unstable();
            keys.dedup();
        }
    }

    fn add_metadata_changes(&mut self, initial: &StoreMetadata, metadata: &StoreMetadata) {
        let StoreMetadata { last_delivery, last_event, removal_count, last_removed_event, .. } =
            *metadata;
        self.add_reads([ConflictKey::Settings]);
        if *metadata
            != (StoreMetadata {
                last_delivery,
                last_event,
                removal_count,
                last_removed_event,
                ..*initial
            })
        {
            self.add_update(ConflictKey::Settings);
            self.add_update(ConflictKey::RemovalCount);
        }
        if removal_count != initial.removal_count {
            self.add_update(ConflictKey::RemovalCount);
        }
        if last_event != initial.last_event {
            self.add_write(ConflictKey::LogEnd);
        }
        // A removal record then holds the positions of new events, which the commit cannot move.
        if last_removed_event > initial.last_event {
            self.add_reads([ConflictKey::LogEnd]);
        }
    }
}
