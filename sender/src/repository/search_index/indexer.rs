//! Writes the index. A segment's specs are read outside any transaction, since they are immutable.
//! A removal marks its segment as stale, so that it is indexed again without the removed terms.

use std::sync::Arc;

use bytes::Bytes;

use super::postings::{PostingsBuilder, get_first_id, get_last_id, get_segment};
use crate::{
    domain::{delivery_state::ALL_STATES, ids::DeliveryId},
    repository::{handle::Repository, transaction::Transaction},
    store::{
        Result,
        format::{
            DeliverySpec, SegmentHeader,
            keys::{
                NEXT_SEGMENT, SEGMENT_HEADER_PREFIX, STALE_SEGMENT_PREFIX, build_segment_key,
                build_shard_key, parse_segment_key,
            },
        },
    },
};

/// One read takes this many specs, so that other work can use the store.
const READ_BATCH_SIZE: usize = 256;

/// What was true of a segment before its specs were read.
#[derive(Clone, Copy)]
struct IndexTask {
    segment: u64,
    /// The value of `NEXT_SEGMENT`.
    next_segment: u64,
    stale_marker: Option<u64>,
}

pub struct SegmentIndexer {
    task: IndexTask,
    read_position: Option<DeliveryId>,
    postings: PostingsBuilder,
}

pub struct IndexBatch {
    specs: Vec<(DeliveryId, Arc<DeliverySpec>)>,
    /// `None` at the end of the segment.
    next_position: Option<DeliveryId>,
}

#[derive(Clone)]
pub struct IndexUpdate {
    task: IndexTask,
    /// `None` if the segment has no delivery.
    records: Option<(SegmentHeader, Arc<[Vec<u8>]>)>,
}

impl SegmentIndexer {
    /// Selects the first stale segment, or else the first complete one that was never indexed.
    pub fn find_next(repository: &mut Repository) -> Result<Option<Self>> {
        let next_segment = repository.get_record(NEXT_SEGMENT)?.unwrap_or_default();
        let first_marker = repository.store.list_records(STALE_SEGMENT_PREFIX, &[], 1)?.pop();
        let stale_segment = first_marker.and_then(|(key, _)| parse_segment_key(&key));
        let segment = match stale_segment.filter(|segment| *segment < next_segment) {
            Some(segment) => segment,
            None => {
                let last_delivery = repository.store.get_metadata()?.last_delivery;
                if last_delivery < get_last_id(next_segment) {
                    return Ok(None);
                }
                let last_segment = get_segment(last_delivery.to_next()) - 1;
                repository.store.finalize_delivery_ids(get_last_id(last_segment))?;
                // Retention and a restore leave long ranges of ids without a delivery.
                let after = get_position_before(next_segment);
                let first_id = repository.store.find_by_states(&ALL_STATES, after, 1)?.pop();
                let first_segment = get_segment(first_id.unwrap_or(DeliveryId::MAX));
                first_segment.min(last_segment)
            }
        };
        let marker_key = build_segment_key(STALE_SEGMENT_PREFIX, segment);
        Ok(Some(Self {
            task: IndexTask {
                segment,
                next_segment,
                stale_marker: repository.get_record(&marker_key)?,
            },
            read_position: Some(get_position_before(segment)),
            postings: PostingsBuilder::default(),
        }))
    }

    /// Returns the argument for `read_index_batch`, or `None` once every spec has been added.
    pub fn get_read_position(&self) -> Option<DeliveryId> {
        self.read_position
    }

    pub fn add_batch(&mut self, batch: IndexBatch) {
        for (id, spec) in batch.specs {
            self.postings.add_spec(id, &spec);
        }
        self.read_position = batch.next_position;
    }

    pub fn build_update(self) -> IndexUpdate {
        let records = self.postings.build_shards().map(|(header, shards)| (header, shards.into()));
        IndexUpdate { task: self.task, records }
    }
}

fn get_position_before(segment: u64) -> DeliveryId {
    DeliveryId(get_first_id(segment).0.saturating_sub(1))
}

impl Repository {
    /// Reads the specs that follow `after`, within the segment of the next id.
    pub fn read_index_batch(&mut self, after: DeliveryId) -> Result<IndexBatch> {
        let last_id = get_last_id(get_segment(after.to_next()));
        let mut ids = self.store.find_by_states(&ALL_STATES, after, READ_BATCH_SIZE)?;
        ids.retain(|id| *id <= last_id);
        let next_position = ids.get(READ_BATCH_SIZE - 1).copied().filter(|id| *id < last_id);
        Ok(IndexBatch { specs: self.get_specs(&ids)?, next_position })
    }
}

impl Transaction<'_> {
    /// Replaces the segment's records. Returns `false` if another sender has done so meanwhile.
    pub fn update_index(&mut self, IndexUpdate { task, records }: IndexUpdate) -> Result<bool> {
        let IndexTask { segment, next_segment, stale_marker } = task;
        let marker_key = build_segment_key(STALE_SEGMENT_PREFIX, segment);
        let header_key = build_segment_key(SEGMENT_HEADER_PREFIX, segment);
        let values =
            self.get_stored_values(&[NEXT_SEGMENT.into(), marker_key.clone(), header_key.clone()])?;
        let cipher = self.repository.cipher.clone();
        let decode_number = |value: &Option<Bytes>| {
            value.as_ref().map(|value| cipher.decrypt_record::<u64>(value)).transpose()
        };
        let current_marker = decode_number(&values[1])?;
        if segment >= next_segment {
            if decode_number(&values[0])?.unwrap_or_default() != next_segment {
                return Ok(false);
            }
            self.put_record(NEXT_SEGMENT.into(), Some(&(segment + 1)));
        } else if current_marker.is_none() {
            return Ok(false);
        }
        if current_marker.is_some() && current_marker == stale_marker {
            self.changes.records.insert(marker_key, None);
        }
        if let Some(value) = &values[2] {
            let SegmentHeader { shard_bits, .. } = cipher.decrypt_record(value)?;
            let shard_keys = (0..=u16::MAX)
                .take(1 << shard_bits)
                .map(|shard| build_shard_key(shard_bits, shard, segment));
            self.changes
                .records
                .extend(shard_keys.chain([header_key.clone()]).map(|key| (key, None)));
        }
        if let Some((header, shards)) = records {
            self.put_record(header_key, Some(&header));
            for (shard, postings) in (0..=u16::MAX).zip(shards.iter()) {
                let key = build_shard_key(header.shard_bits, shard, segment);
                self.changes.records.insert(key, Some(cipher.encrypt_bytes(postings)));
            }
        }
        Ok(true)
    }

    /// `removed_ids` is in ascending order.
    pub(in crate::repository) fn mark_stale_segments(
        &mut self,
        removed_ids: impl Iterator<Item = DeliveryId>,
    ) {
        let mut segments = Vec::from_iter(removed_ids.map(get_segment));
        segments.dedup();
        for segment in segments {
            let key = build_segment_key(STALE_SEGMENT_PREFIX, segment);
            self.put_record(key, Some(&fastrand::u64(..)));
        }
    }
}
