//! The records that describe the store itself and the operations in progress on it.

use prost::Message;

use crate::domain::{
    ids::{DeliveryId, LogPosition, OwnerId},
    metadata::{KeyId, StoreMetadata},
    time::{ClockOffset, MonotonicTime},
};

#[derive(Clone, Copy, Message)]
pub struct MetadataRecord {
    #[prost(fixed32, tag = "1")]
    store_id: u32,
    #[prost(fixed32, tag = "2")]
    log_id: u32,
    #[prost(uint64, tag = "3")]
    last_delivery: u64,
    #[prost(uint64, tag = "4")]
    last_event: u64,
    #[prost(uint64, tag = "5")]
    last_expired_event: u64,
    #[prost(sint64, tag = "6")]
    clock_offset: i64,
    #[prost(uint64, tag = "7")]
    removal_count: u64,
    #[prost(uint64, tag = "8")]
    last_removed_event: u64,
    #[prost(fixed64, tag = "15")]
    active_key_id: u64,
}

/// Returns the metadata of a new store, with random ids.
pub fn generate_metadata() -> MetadataRecord {
    StoreMetadata::new(fastrand::u32(..), fastrand::u32(..)).into()
}

impl From<StoreMetadata> for MetadataRecord {
    fn from(metadata: StoreMetadata) -> Self {
        Self {
            store_id: metadata.store_id,
            log_id: metadata.log_id,
            last_delivery: metadata.last_delivery.0,
            last_event: metadata.last_event.0,
            last_expired_event: metadata.last_expired_event.0,
            clock_offset: metadata.clock_offset.0,
            active_key_id: metadata.active_key_id.0,
            removal_count: metadata.removal_count,
            last_removed_event: metadata.last_removed_event.0,
        }
    }
}

impl From<MetadataRecord> for StoreMetadata {
    fn from(record: MetadataRecord) -> Self {
        Self {
            store_id: record.store_id,
            log_id: record.log_id,
            last_delivery: record.last_delivery.into(),
            last_event: record.last_event.into(),
            last_expired_event: record.last_expired_event.into(),
            clock_offset: ClockOffset(record.clock_offset),
            active_key_id: KeyId(record.active_key_id),
            removal_count: record.removal_count,
            last_removed_event: record.last_removed_event.into(),
        }
    }
}

/// The progress of a bulk operation, which processes deliveries in order of id.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct BulkCursor {
    pub processed_through: DeliveryId,
    /// The last delivery that the operation covers.
    pub last_delivery: DeliveryId,
    pub affected_count: u64,
}

/// Records a call that must not take effect twice, and that leaves no delivery to identify it by.
#[derive(Message)]
pub struct IdempotencyRecord {
    #[prost(int64, tag = "1")]
    created_at: i64,
    #[prost(fixed64, tag = "2")]
    pub fingerprint: u64,
    #[prost(uint64, tag = "3")]
    processed_through: u64,
    #[prost(uint64, tag = "4")]
    last_delivery: u64,
    #[prost(uint64, tag = "5")]
    affected_count: u64,
}

impl IdempotencyRecord {
    pub fn new(created_at: MonotonicTime, fingerprint: u64, cursor: BulkCursor) -> Self {
        Self {
            created_at: created_at.as_micros(),
            fingerprint,
            processed_through: cursor.processed_through.0,
            last_delivery: cursor.last_delivery.0,
            affected_count: cursor.affected_count,
        }
    }

    pub fn get_creation_time(&self) -> MonotonicTime {
        MonotonicTime::from_micros(self.created_at)
    }

    pub fn get_cursor(&self) -> BulkCursor {
        BulkCursor {
            processed_through: self.processed_through.into(),
            last_delivery: self.last_delivery.into(),
            affected_count: self.affected_count,
        }
    }
}

/// How much of the log has been exported as spans, and which sender exports it.
#[derive(Message)]
pub struct ExportLease {
    #[prost(uint64, tag = "1")]
    exported_through: u64,
    #[prost(uint64, tag = "2")]
    owner: u64,
    #[prost(int64, tag = "3")]
    expires_at: i64,
}

impl ExportLease {
    pub fn new(exported_through: LogPosition, owner: OwnerId, expires_at: MonotonicTime) -> Self {
        Self {
            exported_through: exported_through.0,
            owner: owner.0,
            expires_at: expires_at.as_micros(),
        }
    }

    pub fn get_position(&self) -> LogPosition {
        LogPosition(self.exported_through)
    }

    pub fn is_available_to(&self, owner: OwnerId, now: MonotonicTime) -> bool {
        self.owner == owner.0 || self.expires_at <= now.as_micros()
    }
}
