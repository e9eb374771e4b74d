//! The record of which keys a store still needs, and of how far its key rotation has come.

use std::collections::BTreeMap;

use prost::{Enumeration, Message};

use crate::domain::metadata::{KeyId, StoreMetadata};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum RotationPhase {
    Specs = 0,
    Payloads = 1,
    Events = 2,
    Records = 3,
    Erasure = 4,
}

#[derive(Clone, PartialEq, Message)]
pub struct RotationRecord {
    /// The keys, other than the active one, that can have encrypted a stored value.
    #[prost(fixed64, repeated, tag = "1")]
    old_keys: Vec<u64>,
    #[prost(enumeration = "RotationPhase", tag = "2")]
    phase: i32,
    /// The last row of the phase's table that has been processed.
    #[prost(uint64, tag = "3")]
    pub after_id: u64,
    /// The last record that has been processed.
    #[prost(bytes = "vec", tag = "4")]
    pub after_key: Vec<u8>,
    /// This and `last_event` are the last ids that were issued before the key became active.
    #[prost(uint64, tag = "5")]
    pub last_delivery: u64,
    #[prost(uint64, tag = "6")]
    pub last_event: u64,
    /// The key that each owner is waiting to activate.
    #[prost(btree_map = "fixed64, fixed64", tag = "7")]
    pub target_keys: BTreeMap<u64, u64>,
}

impl RotationRecord {
    pub fn new(old_keys: Vec<KeyId>, metadata: StoreMetadata) -> Self {
        Self {
            old_keys: old_keys.into_iter().map(|id| id.0).collect(),
            last_delivery: metadata.last_delivery.0,
            last_event: metadata.last_event.0,
            ..Self::default()
        }
    }

    pub fn has_old_keys(&self) -> bool {
        !self.old_keys.is_empty()
    }

    pub fn list_old_keys(&self) -> impl Iterator<Item = KeyId> {
        self.old_keys.iter().copied().map(KeyId)
    }
}
