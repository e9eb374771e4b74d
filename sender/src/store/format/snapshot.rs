//! A copy of a whole store, as a series of chunks. A backup file contains these.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

use super::{delivery::DeliveryRecord, event::EventRecord, metadata::MetadataRecord};

#[derive(Message)]
pub struct SnapshotChunk {
    #[prost(message, repeated, tag = "1")]
    pub deliveries: Vec<SnapshotDelivery>,
    /// A later chunk may replace or remove the records of an earlier one.
    #[prost(message, repeated, tag = "2")]
    pub records: Vec<KeyValueChange>,
    /// Set only in the last chunk.
    #[prost(message, optional, tag = "3")]
    pub metadata: Option<MetadataRecord>,
    /// The payloads of the published events that have no delivery, by id.
    #[prost(btree_map = "uint64, bytes", tag = "4")]
    pub payloads: BTreeMap<u64, Bytes>,
    /// In the backup of a store that has a key, the only field: the real chunk, compressed and
    /// then encrypted.
    #[prost(bytes = "bytes", tag = "15")]
    pub encrypted_chunk: Bytes,
}

/// A delivery with its spec, payload and events.
#[derive(Message)]
pub struct SnapshotDelivery {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(message, required, tag = "2")]
    pub delivery: DeliveryRecord,
    /// The stored bytes, which are encrypted if the store is.
    #[prost(bytes = "bytes", tag = "3")]
    pub spec: Bytes,
    /// Empty if an earlier delivery references the same payload.
    #[prost(bytes = "bytes", tag = "4")]
    pub payload: Bytes,
    #[prost(btree_map = "uint64, message", tag = "5")]
    pub events: BTreeMap<u64, EventRecord>,
}

#[derive(Message)]
pub struct KeyValueChange {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    /// `None` removes the key.
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub value: Option<Bytes>,
}
