//! The identity and counters of a store.

use super::{
    ids::{DeliveryId, LogPosition},
    time::ClockOffset,
};

/// A hash of an encryption key.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct KeyId(pub u64);

impl KeyId {
    pub const PLAINTEXT: Self = Self(0);
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct StoreMetadata {
    /// Part of every delivery name, so that one store rejects the names of another.
    pub store_id: u32,
    /// Part of every cursor. A restore changes it, because events may have been lost.
    pub log_id: u32,
    pub last_delivery: DeliveryId,
    pub last_event: LogPosition,
    /// The newest event that was removed with no removal record: by damage, or by version 0.1.
    pub last_expired_event: LogPosition,
    /// The number of batches that Purge and retention have removed. Each has a removal record.
    pub removal_count: u64,
    /// The newest event in those batches.
    pub last_removed_event: LogPosition,
    pub clock_offset: ClockOffset,
    /// The key that encrypts new values.
    pub active_key_id: KeyId,
}

impl StoreMetadata {
    pub fn new(store_id: u32, log_id: u32) -> Self {
        Self { store_id, log_id, ..Self::default() }
    }

    /// Returns the `dlv_…` name by which clients refer to a delivery.
    pub fn format_delivery_name(&self, id: DeliveryId) -> String {
        format!("dlv_{:08x}{:012x}", self.store_id, id.0)
    }

    /// Returns `None` if this store did not issue `name`.
    pub fn parse_delivery_name(&self, name: &str) -> Option<DeliveryId> {
        DeliveryId::from_name(name)
            .filter(|id| *id <= self.last_delivery && self.format_delivery_name(*id) == name)
    }
}
