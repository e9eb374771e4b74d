//! Hashes of requests, which tell a repeated request from a different one with the same id.

use std::collections::BTreeMap;

use hookproof_proto::v1;
use prost::Message;
use prost_types::Timestamp;

use crate::domain::hash::compute_hash64;

#[derive(Message)]
struct FilterRecord {
    #[prost(string, repeated, tag = "1")]
    delivery_ids: Vec<String>,
    #[prost(string, tag = "2")]
    event_id: String,
    #[prost(int32, repeated, tag = "3")]
    states: Vec<i32>,
    #[prost(string, tag = "4")]
    url_prefix: String,
    #[prost(btree_map = "string, string", tag = "5")]
    labels: BTreeMap<String, String>,
    #[prost(message, optional, tag = "6")]
    accepted_after: Option<Timestamp>,
    #[prost(message, optional, tag = "7")]
    accepted_before: Option<Timestamp>,
}

pub fn compute_replay_fingerprint(filter: v1::DeliveryFilter) -> u64 {
    let v1::DeliveryFilter {
        delivery_ids,
        event_id,
        states,
        url_prefix,
        labels,
        accepted_after,
        accepted_before,
    } = filter;
    let record = FilterRecord {
        delivery_ids,
        event_id,
        states,
        url_prefix,
        labels,
        accepted_after,
        accepted_before,
    };
    compute_hash64(&[&record.encode_to_vec()])
}

pub fn compute_publish_fingerprint(event_type: &str, payload: &[u8]) -> u64 {
    compute_hash64(&[event_type.as_bytes(), payload])
}
