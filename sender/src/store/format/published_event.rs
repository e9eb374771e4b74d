//! The stored form of a published event. It has no transitions, so the record is used directly.

use prost::Message;

use super::spec::DeliverySpec;
use crate::domain::{ids::DeliveryId, time::MonotonicTime};

#[derive(Message)]
#[prost(skip_debug)]
pub struct PublishedEventRecord {
    /// What the specs of the event's deliveries have in common, including the payload's id and the
    /// labels for the tenant and the event type.
    #[prost(message, required, tag = "1")]
    pub spec: DeliverySpec,
    #[prost(string, tag = "2")]
    pub ordering_key: String,
    /// Every delivery that was ever created for the event, including those that were removed.
    #[prost(message, repeated, tag = "3")]
    pub recipients: Vec<RecipientRecord>,
}

#[derive(Message)]
pub struct RecipientRecord {
    #[prost(string, tag = "1")]
    pub endpoint_id: String,
    #[prost(uint64, tag = "2")]
    delivery: u64,
    #[prost(bool, tag = "3")]
    pub is_backfilled: bool,
}

impl RecipientRecord {
    pub fn new(endpoint_id: String, delivery: DeliveryId, is_backfilled: bool) -> Self {
        Self { endpoint_id, delivery: delivery.0, is_backfilled }
    }

    pub fn get_delivery_id(&self) -> DeliveryId {
        DeliveryId(self.delivery)
    }
}

/// Exists for as long as an event has no recipient. Any other event is found by its id, and
/// expires, through its deliveries.
#[derive(Message)]
pub struct UnmatchedEventRecord {
    #[prost(int64, tag = "1")]
    created_at: i64,
    /// The key of the `PublishedEventRecord`.
    #[prost(bytes = "vec", tag = "2")]
    pub event_key: Vec<u8>,
}

impl UnmatchedEventRecord {
    pub fn new(created_at: MonotonicTime, event_key: Vec<u8>) -> Self {
        Self { created_at: created_at.as_micros(), event_key }
    }

    pub fn get_creation_time(&self) -> MonotonicTime {
        MonotonicTime::from_micros(self.created_at)
    }
}
