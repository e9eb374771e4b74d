//! Lets a search by label, URL prefix or time skip most of the store.
//!
//! Delivery ids are divided into segments. When all the ids of a segment have been issued, a
//! background task stores its postings: the hash of each label and URL prefix, with the deliveries
//! that have it. The postings are ordinary records, so they work on every store, take no memory,
//! and are encrypted. They are grouped by hash into shards, and a search reads one shard of each
//! segment. The index only excludes deliveries: a segment that lacks a record is scanned.

mod indexer;
mod lookup;
mod postings;
#[cfg(test)]
mod tests;

pub use self::indexer::SegmentIndexer;
pub(super) use self::lookup::IndexCursor;
