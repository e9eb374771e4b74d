//! The stored format, which the embedded store, PostgreSQL and backups share.
//!
//! The records here are independent of the API messages, so a change to the API changes neither
//! stored bytes nor deduplication, which compares and hashes these bytes. Each conversion from an
//! API message destructures it exhaustively, so the compiler lists the record to extend when a
//! field is added. To extend a record, use a new tag and leave the field unset when it has its
//! default value. Never renumber or reuse a tag.

mod config;
mod delivery;
mod endpoint;
mod endpoint_health;
mod event;
mod fingerprint;
pub mod keys;
mod metadata;
mod published_event;
mod removal;
mod rotation;
mod segment_header;
mod snapshot;
mod spec;
#[cfg(test)]
mod tests;

pub use self::{
    config::{decode_config, encode_config},
    delivery::{DeliveryRecord, decode_delivery},
    endpoint::EndpointRecord,
    event::{EventRecord, decode_event_record, decode_previous_position},
    fingerprint::{compute_publish_fingerprint, compute_replay_fingerprint},
    metadata::{BulkCursor, ExportLease, IdempotencyRecord, MetadataRecord, generate_metadata},
    published_event::{PublishedEventRecord, RecipientRecord, UnmatchedEventRecord},
    removal::{RemovalRecord, RemovedDelivery},
    rotation::{RotationPhase, RotationRecord},
    segment_header::SegmentHeader,
    snapshot::{KeyValueChange, SnapshotChunk, SnapshotDelivery},
    spec::{DeliverySpec, TraceContext},
};

/// The version of these records, and of each store's layout. Every row of format 1 is valid in
/// format 2, which adds kinds of row that a sender of format 1 would misread or corrupt.
pub const FORMAT_VERSION: u32 = 2;
