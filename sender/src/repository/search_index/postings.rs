//! Builds and reads the postings of one segment. The hashes are stored, and so must never change.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::{
    domain::ids::DeliveryId,
    store::format::{DeliverySpec, SegmentHeader},
};

pub const SEGMENT_SIZE: u64 = 2048;
/// Longer URL prefixes are checked only by the exact comparison.
const MAX_PREFIX_BYTES: usize = 128;
/// A term with more deliveries than this in a segment gets one posting, with `DENSE_OFFSET`.
const MAX_OFFSETS_PER_TERM: usize = 64;
const DENSE_OFFSET: u32 = SEGMENT_SIZE as u32;
/// A posting is 32 bits: a fingerprint of the term, and then a delivery's offset in the segment.
const OFFSET_BITS: u32 = 12;
/// Bounds the builder's memory. A segment with this many labels gets no shard, and so is scanned.
const MAX_LABEL_POSTINGS: usize = 64 * SEGMENT_SIZE as usize;
const MAX_MEAN_SHARD_POSTINGS: usize = 128;

pub fn get_segment(id: DeliveryId) -> u64 {
    id.0 / SEGMENT_SIZE
}

pub fn get_first_id(segment: u64) -> DeliveryId {
    DeliveryId(segment * SEGMENT_SIZE)
}

pub fn get_last_id(segment: u64) -> DeliveryId {
    get_first_id(segment + 1).to_previous()
}

/// The hash of a label or of a URL prefix. A collision only adds candidates to a search.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Term(u64);

impl Term {
    pub fn get_shard(self, shard_bits: u32) -> u16 {
        ((self.0 >> 48) >> u16::BITS.saturating_sub(shard_bits)) as u16
    }

    fn get_fingerprint(self) -> u32 {
        (self.0 >> 16) as u32 >> OFFSET_BITS
    }

    /// Returns the term's deliveries in ascending order, or `None` if any of the segment can have it.
    pub fn find_ids(self, shard: &[u8], segment: u64) -> Option<Vec<DeliveryId>> {
        let postings = shard.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes));
        let mut ids = postings
            .filter(|posting| posting >> OFFSET_BITS == self.get_fingerprint())
            .map(|posting| posting % (1 << OFFSET_BITS))
            .map(|offset| {
                (offset < DENSE_OFFSET)
                    .then(|| DeliveryId(get_first_id(segment).0 + u64::from(offset)))
            })
            .collect::<Option<Vec<_>>>()?;
        ids.sort_unstable();
        ids.dedup();
        Some(ids)
    }
}

/// Returns the term of every prefix of `bytes`, in one pass of FNV-1a.
fn hash_prefixes(bytes: impl Iterator<Item = u8>) -> impl Iterator<Item = Term> {
    bytes.scan(0xcbf2_9ce4_8422_2325, |hash: &mut u64, byte| {
        *hash = (*hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        // FNV leaves the high bits, which select the shard, nearly independent of the last byte.
        Some(Term((*hash ^ (*hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
    })
}

fn hash_labels(labels: &BTreeMap<String, String>) -> impl Iterator<Item = Term> {
    labels.iter().filter_map(|(name, value)| {
        hash_prefixes(name.bytes().chain([0]).chain(value.bytes())).last()
    })
}

fn truncate_url(url: &str) -> &[u8] {
    &url.as_bytes()[..url.len().min(MAX_PREFIX_BYTES)]
}

/// Returns the terms that a delivery has if it matches `url_prefix` and `labels`.
pub fn list_query_terms(url_prefix: &str, labels: &BTreeMap<String, String>) -> Vec<Term> {
    hash_labels(labels)
        .chain(hash_prefixes(truncate_url(url_prefix).iter().copied()).last())
        .collect()
}

#[derive(Default)]
pub struct PostingsBuilder {
    /// Most deliveries share their URL, so each distinct one is hashed once.
    offsets_by_url: HashMap<Vec<u8>, Vec<u16>>,
    offsets_by_term: HashMap<Term, Vec<u16>>,
    label_count: usize,
    accept_times: Option<(i64, i64)>,
}

impl PostingsBuilder {
    pub fn add_spec(&mut self, id: DeliveryId, spec: &DeliverySpec) {
        let offset = (id.0 % SEGMENT_SIZE) as u16;
        self.offsets_by_url
            .entry(truncate_url(&spec.redacted_url).into())
            .or_default()
            .push(offset);
        for term in hash_labels(&spec.labels).take(MAX_LABEL_POSTINGS - self.label_count) {
            self.label_count += 1;
            add_offsets(self.offsets_by_term.entry(term).or_default(), &[offset]);
        }
        let time = spec.get_accept_time().as_micros();
        let (min_time, max_time) = self.accept_times.unwrap_or((time, time));
        self.accept_times = Some((min_time.min(time), max_time.max(time)));
    }

    /// Returns the header and every shard, or `None` if no spec was added.
    pub fn build_shards(self) -> Option<(SegmentHeader, Vec<Vec<u8>>)> {
        let Self { offsets_by_url, mut offsets_by_term, label_count, accept_times } = self;
        let (min_accept_time, max_accept_time) = accept_times?;
        let header = SegmentHeader { shard_bits: 0, min_accept_time, max_accept_time };
        if label_count == MAX_LABEL_POSTINGS {
            return Some((header, Vec::new()));
        }
        for (url, offsets) in offsets_by_url {
            for term in hash_prefixes(url.into_iter()) {
                add_offsets(offsets_by_term.entry(term).or_default(), &offsets);
            }
        }
        for offsets in offsets_by_term.values_mut() {
            if offsets.len() > MAX_OFFSETS_PER_TERM {
                *offsets = vec![DENSE_OFFSET as u16];
            }
        }
        let posting_count: usize = offsets_by_term.values().map(Vec::len).sum();
        let shard_count = posting_count.div_ceil(MAX_MEAN_SHARD_POSTINGS).next_power_of_two();
        let shard_bits = shard_count.ilog2();
        let mut shards = vec![Vec::new(); 1 << shard_bits];
        for (term, offsets) in offsets_by_term {
            let to_posting = |offset| term.get_fingerprint() << OFFSET_BITS | u32::from(offset);
            let postings = offsets.into_iter().map(to_posting).flat_map(u32::to_le_bytes);
            shards[usize::from(term.get_shard(shard_bits))].extend(postings);
        }
        Some((SegmentHeader { shard_bits, ..header }, shards))
    }
}

/// Stops at one more than `MAX_OFFSETS_PER_TERM`, which shows that the term is dense.
fn add_offsets(offsets: &mut Vec<u16>, added: &[u16]) {
    offsets.extend(added.iter().take(MAX_OFFSETS_PER_TERM + 1 - offsets.len()));
}
