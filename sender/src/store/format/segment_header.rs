//! The record that describes one segment of the search index.

use prost::Message;

#[derive(Clone, Copy, Message)]
pub struct SegmentHeader {
    /// The segment's postings are divided among 2 to this power shards.
    #[prost(uint32, tag = "1")]
    pub shard_bits: u32,
    /// The range of its deliveries' accept times, in microseconds since 1970.
    #[prost(int64, tag = "2")]
    pub min_accept_time: i64,
    #[prost(int64, tag = "3")]
    pub max_accept_time: i64,
}
