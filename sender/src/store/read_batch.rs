//! The reads that a transaction announces in advance, so that they share one round trip.

use crate::domain::ids::{DeduplicationKey, DeliveryId, PayloadId, QueueId};

/// Each list can be in any order, and can have duplicates.
#[derive(Debug, Default)]
pub struct ReadBatch {
    pub deliveries: Vec<DeliveryId>,
    pub specs: Vec<DeliveryId>,
    /// Each payload's id with its size.
    pub payloads: Vec<(PayloadId, usize)>,
    pub deduplication_keys: Vec<DeduplicationKey>,
    pub record_keys: Vec<Vec<u8>>,
    /// The prefixes of calls to `Store::list_records`.
    pub record_prefixes: Vec<Vec<u8>>,
    /// The queues of calls to `Store::peek_queues`.
    pub queues: Vec<QueueId>,
    /// How many ids `Store::allocate_delivery_ids` will be asked for, at most.
    pub new_delivery_count: usize,
}
