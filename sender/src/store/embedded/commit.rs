//! One transaction's changes in encoded form, as the write-ahead log and the tables take them.

use bytes::{Bytes, BytesMut};
use hookproof_proto::limits::KIB;
use prost::Message;

use super::layout::{SEGMENT_BITS, SEGMENT_BYTES, build_ended_row_id};
use crate::{
    domain::{
        delivery_state::{Delivery, DeliveryState},
        ids::{DeliveryId, PayloadId},
    },
    store::{
        changes::{Changes, DeliveryChange, PayloadChange, RowTable},
        format::{DeliveryRecord, KeyValueChange, MetadataRecord},
    },
};

/// The totals of a store after one commit.
#[derive(Clone, Copy, Default)]
pub struct CommitState {
    pub number: u64,
    pub metadata: MetadataRecord,
    pub dead_letter_count: u64,
}

/// Each change overwrites or removes a row, so applying a commit twice is harmless.
#[derive(Message)]
pub struct Commit {
    /// Commits are numbered consecutively from 1.
    #[prost(uint64, tag = "1")]
    pub number: u64,
    #[prost(message, required, tag = "2")]
    pub metadata: MetadataRecord,
    /// In format 1, this has the ended deliveries too.
    #[prost(message, repeated, tag = "3")]
    pub pending: Vec<RowChange>,
    #[prost(message, repeated, tag = "4")]
    pub specs: Vec<RowChange>,
    #[prost(message, repeated, tag = "5")]
    pub payloads: Vec<RowChange>,
    #[prost(message, repeated, tag = "6")]
    pub events: Vec<RowChange>,
    #[prost(message, repeated, tag = "7")]
    pub records: Vec<KeyValueChange>,
    #[prost(message, repeated, tag = "8")]
    pub ended: Vec<RowChange>,
    #[prost(message, repeated, tag = "9")]
    pub keys: Vec<KeyChange>,
    #[prost(uint64, tag = "10")]
    pub dead_letter_count: u64,
    #[prost(uint64, tag = "11")]
    pub added_payload_bytes: u64,
    #[prost(uint64, tag = "12")]
    pub removed_payload_bytes: u64,
}

/// The uncompressed size of the rows in the tree of payloads. It only schedules compactions, so it
/// may be inexact.
#[derive(Clone, Copy, Message)]
pub struct PayloadUsage {
    #[prost(uint64, tag = "1")]
    pub live_bytes: u64,
    /// The removed rows that no major compaction has dropped yet.
    #[prost(uint64, tag = "2")]
    pub garbage_bytes: u64,
}

impl PayloadUsage {
    pub fn add_changes(&mut self, added_bytes: u64, removed_bytes: u64) {
        self.live_bytes = (self.live_bytes + added_bytes).saturating_sub(removed_bytes);
        self.garbage_bytes += removed_bytes;
    }
}

/// The tag of `Commit::payloads`.
pub const PAYLOADS_TAG: u32 = 5;

/// A change to the index of deliveries by deduplication key.
#[derive(Message)]
pub struct KeyChange {
    #[prost(fixed64, tag = "1")]
    pub key: u64,
    #[prost(uint64, tag = "2")]
    pub id: u64,
    #[prost(bool, tag = "3")]
    pub is_removed: bool,
}

#[derive(Message)]
pub struct RowChange {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// `None` removes the row.
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub value: Option<Bytes>,
}

impl Commit {
    /// Returns the commit that follows `previous`.
    pub fn new(previous: CommitState, changes: &Changes) -> Self {
        let mut buffer = BytesMut::with_capacity(8 * KIB);
        let events = changes
            .events
            .iter()
            .map(|(position, event)| encode_row(position.0, event.as_ref(), &mut buffer));
        let specs = changes.deliveries.iter().filter_map(|(id, change)| {
            let value = match change.after {
                Some(_) => Some(changes.specs.get(id)?.clone()),
                None => None,
            };
            Some(RowChange { id: id.0, value })
        });
        let payloads = changes.payloads.iter().flat_map(|(id, change)| split_payload(*id, change));
        let records = changes
            .records
            .iter()
            .map(|(key, value)| KeyValueChange { key: key.clone(), value: value.clone() });
        let mut commit = Self {
            number: previous.number + 1,
            metadata: changes.metadata.into(),
            specs: specs.collect(),
            payloads: payloads.collect(),
            events: events.collect(),
            records: records.collect(),
            dead_letter_count: previous.dead_letter_count,
            ..Self::default()
        };
        for change in changes.payloads.values() {
            match change {
                PayloadChange::Put(payload) => commit.added_payload_bytes += payload.len() as u64,
                PayloadChange::Remove { size } => commit.removed_payload_bytes += *size as u64,
            }
        }
        for (id, change) in &changes.deliveries {
            commit.add_delivery_change(*id, change, &mut buffer);
        }
        for (table, id, value) in changes.rewritten_rows.iter().cloned() {
            match table {
                RowTable::Specs => commit.specs.push(RowChange { id, value: Some(value) }),
                RowTable::Events => commit.events.push(RowChange { id, value: Some(value) }),
                // Encrypting a payload again never shortens it, so this replaces every segment.
                RowTable::Payloads => {
                    commit.payloads.extend(split_payload(id.into(), &PayloadChange::Put(value)));
                }
            }
        }
        commit
    }

    /// Adds the delivery's row, moves it if its state requires that, and updates its indexes.
    pub fn add_delivery_change(
        &mut self,
        id: DeliveryId,
        change: &DeliveryChange,
        buffer: &mut BytesMut,
    ) {
        let (before, after) = (change.before.as_ref(), change.after.as_ref());
        let find_ended_row_id = |delivery: &Delivery| {
            delivery.state.get_end_time().map(|_| build_ended_row_id(delivery.state.to_proto(), id))
        };
        let mut add_row =
            |delivery, record: Option<DeliveryRecord>| match find_ended_row_id(delivery) {
                Some(row_id) => self.ended.push(encode_row(row_id, record.as_ref(), buffer)),
                None => self.pending.push(encode_row(id.0, record.as_ref(), buffer)),
            };
        if let Some(before) = before
            && after.map(find_ended_row_id) != Some(find_ended_row_id(before))
        {
            add_row(before, None);
        }
        if let Some(after) = after {
            add_row(after, Some(after.into()));
        }

        let [old_key, new_key] = [before, after].map(|row| row.map(|row| row.deduplication_key.0));
        if old_key != new_key {
            self.keys.extend(old_key.map(|key| KeyChange { key, id: id.0, is_removed: true }));
            self.keys.extend(new_key.map(|key| KeyChange { key, id: id.0, is_removed: false }));
        }
        let [removed_count, added_count] = [before, after].map(|row| {
            row.is_some_and(|row| matches!(row.state, DeliveryState::DeadLettered { .. })) as u64
        });
        self.dead_letter_count =
            (self.dead_letter_count + added_count).saturating_sub(removed_count);
    }

    pub fn get_state(&self) -> CommitState {
        let Self { number, metadata, dead_letter_count, .. } = *self;
        CommitState { number, metadata, dead_letter_count }
    }
}

/// Encodes `record` into the shared `buffer`, so that many rows need few allocations.
fn encode_row(id: u64, record: Option<&impl Message>, buffer: &mut BytesMut) -> RowChange {
    let Some(record) = record else { return RowChange { id, value: None } };
    buffer.reserve(KIB);
    record.encode_raw(buffer);
    RowChange { id, value: Some(buffer.split().freeze()) }
}

fn split_payload(id: PayloadId, change: &PayloadChange) -> impl Iterator<Item = RowChange> {
    let (size, payload) = match change {
        PayloadChange::Put(payload) => (payload.len(), Some(payload)),
        PayloadChange::Remove { size } => (*size, None),
    };
    (id.0 << SEGMENT_BITS..).zip((0..size).step_by(SEGMENT_BYTES)).map(move |(id, start)| {
        let end = size.min(start + SEGMENT_BYTES);
        RowChange { id, value: payload.map(|payload| payload.slice(start..end)) }
    })
}
