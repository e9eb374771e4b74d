//! Reads the index, to find the ids that can match a filter.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::postings::{Term, get_first_id, get_last_id, get_segment, list_query_terms};
use crate::{
    domain::ids::DeliveryId,
    repository::{filter::Filter, handle::Repository},
    store::{
        Result,
        format::{SegmentHeader, keys},
    },
};

/// The first read is short, for a search that fills its page early. Each further one is longer.
const MIN_SEGMENTS_PER_READ: usize = 16;
const MAX_SEGMENTS_PER_READ: usize = 1024;

/// The ids that follow those of the previous range, up to `last`.
struct IdRange {
    last: DeliveryId,
    /// In ascending order. `None` if any id of the range can match.
    candidates: Option<Vec<DeliveryId>>,
}

/// Reads the index in ascending order of id.
pub struct IndexCursor<'a> {
    filter: &'a Filter,
    terms: Vec<Term>,
    ranges: VecDeque<IdRange>,
    segments_per_read: usize,
    /// The number of index records read so far.
    pub record_count: usize,
}

impl<'a> IndexCursor<'a> {
    pub fn new(filter: &'a Filter) -> Self {
        Self {
            filter,
            terms: list_query_terms(&filter.url_prefix, &filter.labels),
            ranges: VecDeque::new(),
            segments_per_read: MIN_SEGMENTS_PER_READ,
            record_count: 0,
        }
    }

    /// Returns up to `limit` candidates above `after`, and the id through which there is no other.
    /// The candidates are `None` if any id through that one can match.
    pub fn find_candidates(
        &mut self,
        repository: &mut Repository,
        after: DeliveryId,
        limit: usize,
    ) -> Result<(Option<Vec<DeliveryId>>, DeliveryId)> {
        while self.ranges.pop_front_if(|range| range.last <= after).is_some() {}
        if self.ranges.is_empty() {
            self.read_ranges(repository, get_segment(after.to_next()))?;
        }
        let IdRange { last, candidates } = &self.ranges[0];
        let Some(ids) = candidates else { return Ok((None, *last)) };
        let ids = &ids[ids.partition_point(|id| *id <= after)..];
        let last = if ids.len() > limit { ids[limit - 1] } else { *last };
        Ok((Some(ids[..limit.min(ids.len())].to_vec()), last))
    }

    /// Adds at least one range, which starts with `first_segment`.
    fn read_ranges(&mut self, repository: &mut Repository, first_segment: u64) -> Result<()> {
        let prefix = keys::SEGMENT_HEADER_PREFIX;
        let after =
            first_segment.checked_sub(1).map(|segment| keys::build_segment_key(prefix, segment));
        let limit = self.segments_per_read;
        self.segments_per_read = MAX_SEGMENTS_PER_READ.min(8 * limit);
        let records = repository.store.list_records(prefix, &after.unwrap_or_default(), limit)?;
        self.record_count += records.len();
        let is_end_of_index = records.len() < limit;
        let mut segments = Vec::with_capacity(records.len());
        for (key, value) in records {
            let header: SegmentHeader = repository.cipher.decrypt_record(&value)?;
            let overlaps_in_time = header.max_accept_time > self.filter.accepted_after.as_micros()
                && header.min_accept_time < self.filter.accepted_before.as_micros();
            segments.extend(keys::parse_segment_key(&key).map(|number| IndexedSegment {
                number,
                shard_bits: header.shard_bits,
                candidates: (!overlaps_in_time).then(Vec::new),
            }));
        }
        for term in &self.terms {
            self.record_count += intersect_with_term(repository, &mut segments, *term)?;
        }
        let mut next_segment = first_segment;
        for IndexedSegment { number, candidates, .. } in segments {
            if number > next_segment {
                self.append_range(get_first_id(number).to_previous(), None);
            }
            self.append_range(get_last_id(number), candidates);
            next_segment = number + 1;
        }
        if is_end_of_index {
            self.append_range(DeliveryId::MAX, None);
        }
        Ok(())
    }

    /// Merges ranges of one kind, so that their deliveries are read together.
    fn append_range(&mut self, last: DeliveryId, candidates: Option<Vec<DeliveryId>>) {
        match self.ranges.back_mut() {
            Some(previous) if previous.candidates.is_some() == candidates.is_some() => {
                previous.last = last;
                if let Some((ids, added_ids)) = previous.candidates.as_mut().zip(candidates) {
                    ids.extend(added_ids);
                }
            }
            _ => self.ranges.push_back(IdRange { last, candidates }),
        }
    }
}

struct IndexedSegment {
    number: u64,
    shard_bits: u32,
    /// See `IdRange`.
    candidates: Option<Vec<DeliveryId>>,
}

/// Removes the candidates that lack `term`, and returns the number of shards read.
fn intersect_with_term(
    repository: &mut Repository,
    segments: &mut [IndexedSegment],
    term: Term,
) -> Result<usize> {
    let (shard_keys, segments): (Vec<_>, Vec<_>) = (segments.iter_mut())
        .filter(|segment| segment.candidates.as_ref().is_none_or(|ids| !ids.is_empty()))
        .map(|segment| {
            let IndexedSegment { number, shard_bits, .. } = *segment;
            (keys::build_shard_key(shard_bits, term.get_shard(shard_bits), number), segment)
        })
        .unzip();
    if shard_keys.is_empty() {
        return Ok(0);
    }
    let shards = HashMap::from_iter(repository.store.get_records(&shard_keys)?);
    for (key, segment) in shard_keys.iter().zip(segments) {
        // The segment has too many labels for postings, or was indexed again just now.
        let Some(shard) = shards.get(key) else { continue };
        let postings = repository.cipher.decrypt_bytes(shard)?;
        let Some(mut ids) = term.find_ids(&postings, segment.number) else { continue };
        if let Some(candidates) = &segment.candidates {
            ids.retain(|id| candidates.binary_search(id).is_ok());
        }
        segment.candidates = Some(ids);
    }
    Ok(shards.len())
}
