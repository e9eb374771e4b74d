//! The record of one batch of Purge or retention, which subscribers check their cursors against.

use std::collections::BTreeMap;

use prost::Message;

use super::{event::EventRecord, spec::DeliverySpec};
use crate::domain::time::MonotonicTime;

#[derive(Message)]
#[prost(skip_debug)]
pub struct RemovalRecord {
    #[prost(int64, tag = "1")]
    created_at: i64,
    #[prost(message, repeated, tag = "2")]
    pub deliveries: Vec<RemovedDelivery>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub struct RemovedDelivery {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(fixed64, tag = "2")]
    pub deduplication_key: u64,
    /// The position of the delivery's newest event that is not in `events`, or 0 if none.
    #[prost(uint64, tag = "3")]
    pub last_discarded_event: u64,
    /// Without its config, which holds secrets. `None` if `events` is empty.
    #[prost(message, optional, boxed, tag = "4")]
    pub spec: Option<Box<DeliverySpec>>,
    /// The delivery's newest events, by position.
    #[prost(btree_map = "uint64, message", tag = "5")]
    pub events: BTreeMap<u64, EventRecord>,
    /// The `Scope` of the delivery's tenant label, if it has one.
    #[prost(fixed64, optional, tag = "6")]
    pub tenant_scope: Option<u64>,
}

impl RemovalRecord {
    pub fn new(created_at: MonotonicTime, deliveries: Vec<RemovedDelivery>) -> Self {
        Self { created_at: created_at.as_micros(), deliveries }
    }

    pub fn get_creation_time(&self) -> MonotonicTime {
        MonotonicTime::from_micros(self.created_at)
    }
}
