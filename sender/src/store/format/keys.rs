//! The keys of the key-value records. The first byte of a key is its record's kind.

use crate::domain::{
    hash::{compute_digest, compute_digest_prefix},
    ids::{DeliveryId, OrderingGroupId, PayloadId, QueueId},
    time::WallTime,
};

const DAMAGE: u8 = b'd';
const ENDPOINT: u8 = b'e';
const SEARCH_INDEX: u8 = b'i';
const ENDPOINT_NAME: u8 = b'n';
const ORDERING_GROUP: u8 = b'o';
const PUBLISHED_EVENT: u8 = b'p';
const IDEMPOTENCY: u8 = b'r';
const SUBSCRIPTION: u8 = b's';
const UNMATCHED_EVENT: u8 = b'u';
const REMOVAL: u8 = b'x';

pub const DAMAGE_PREFIX: &[u8] = &[DAMAGE];
pub const ENDPOINT_NAME_PREFIX: &[u8] = &[ENDPOINT_NAME];
pub const ORDERING_GROUP_PREFIX: &[u8] = &[ORDERING_GROUP];
pub const PUBLISHED_EVENT_PREFIX: &[u8] = &[PUBLISHED_EVENT];
pub const UNMATCHED_EVENT_PREFIX: &[u8] = &[UNMATCHED_EVENT];
pub const SUBSCRIPTION_PREFIX: &[u8] = &[SUBSCRIPTION];
/// The prefix of every [`build_endpoint_key`].
pub const ENDPOINT_PREFIX: &[u8] = &[ENDPOINT];
/// The prefix of the key of every `IdempotencyRecord`.
pub const IDEMPOTENCY_PREFIX: &[u8] = &[IDEMPOTENCY];
/// The prefix of every [`build_removal_key`].
pub const REMOVAL_PREFIX: &[u8] = &[REMOVAL];
/// The prefix of every record of the search index, all of which can be rebuilt from the specs.
pub const SEARCH_INDEX_PREFIX: &[u8] = &[SEARCH_INDEX];
pub const SEGMENT_HEADER_PREFIX: &[u8] = &[SEARCH_INDEX, b'h'];
pub const STALE_SEGMENT_PREFIX: &[u8] = &[SEARCH_INDEX, b's'];
/// The value is the number of the first segment that has never been indexed.
pub const NEXT_SEGMENT: &[u8] = &[SEARCH_INDEX, b'n'];
/// The key of the `ExportLease`.
pub const EXPORT_LEASE: &[u8] = b"t";
/// The key of the `RotationRecord`.
pub const KEY_ROTATION: &[u8] = b"K";

/// A record whose presence is a flag on the whole store.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Marker {
    /// An encrypted constant, which identifies the active key if the metadata does not.
    KeyCheck = b'k',
    /// Set in the destination store while a migration fills it.
    MigrationInProgress = b'f',
    /// Set in the source store once a migration has copied it.
    Migrated = b'm',
}

impl Marker {
    pub fn to_key(self) -> Vec<u8> {
        vec![self as u8]
    }
}

/// Each part ends in a zero byte, so the key of fewer parts is a prefix of the key of more.
fn build_key(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    let mut key = Vec::with_capacity(1 + parts.iter().map(|part| part.len() + 1).sum::<usize>());
    key.push(kind);
    for part in parts {
        key.extend_from_slice(part);
        key.push(0);
    }
    key
}

/// The value is the detail with which the delivery must be dead-lettered, after a repair.
pub fn build_damage_key(id: DeliveryId) -> Vec<u8> {
    build_key(DAMAGE, &[&id.0.to_be_bytes()])
}

pub fn parse_damage_key(key: &[u8]) -> Option<DeliveryId> {
    let [DAMAGE, id @ .., 0] = key else { return None };
    Some(DeliveryId(u64::from_be_bytes(id.try_into().ok()?)))
}

/// The value is an `EndpointRecord`.
pub fn build_endpoint_key(queue: QueueId) -> Vec<u8> {
    build_key(ENDPOINT, &[&queue.0.to_be_bytes()])
}

pub fn parse_endpoint_key(key: &[u8]) -> Option<QueueId> {
    let [ENDPOINT, queue @ .., 0] = key else { return None };
    Some(QueueId(u64::from_be_bytes(queue.try_into().ok()?)))
}

/// Returns the kind and the tenant of a key, or of a prefix, in an index of endpoints.
pub fn get_endpoint_index_prefix(key: &[u8]) -> Option<&[u8]> {
    let [ENDPOINT_NAME | SUBSCRIPTION, ..] = key else { return None };
    key.split_inclusive(|byte| *byte == 0).next()
}

/// The value is the endpoint's queue id.
pub fn build_endpoint_name_key(tenant: &str, endpoint_id: &str) -> Vec<u8> {
    build_key(ENDPOINT_NAME, &[tenant.as_bytes(), endpoint_id.as_bytes()])
}

/// Returns the tenant and the endpoint id.
pub fn parse_endpoint_name(key: &[u8]) -> Option<(&str, &str)> {
    let [ENDPOINT_NAME, parts @ .., 0] = key else { return None };
    str::from_utf8(parts).ok()?.split_once('\0')
}

pub fn build_endpoint_name_prefix(tenant: &str) -> Vec<u8> {
    build_key(ENDPOINT_NAME, &[tenant.as_bytes()])
}

/// The value is the endpoint's queue id.
pub fn build_subscription_key(tenant: &str, pattern: &str, endpoint_id: &str) -> Vec<u8> {
    build_key(SUBSCRIPTION, &[tenant.as_bytes(), pattern.as_bytes(), endpoint_id.as_bytes()])
}

pub fn build_subscription_prefix(tenant: &str, pattern: &str) -> Vec<u8> {
    build_key(SUBSCRIPTION, &[tenant.as_bytes(), pattern.as_bytes()])
}

/// The value is a `RemovalRecord`. Removals are numbered from 1.
pub fn build_removal_key(removal_number: u64) -> Vec<u8> {
    build_key(REMOVAL, &[&removal_number.to_be_bytes()])
}

/// The value is the id of the group's last pending delivery.
pub fn build_ordering_group_key(group: OrderingGroupId) -> Vec<u8> {
    build_key(ORDERING_GROUP, &[&group.0])
}

pub(super) fn parse_ordering_group_key(key: &[u8]) -> Option<OrderingGroupId> {
    let [ORDERING_GROUP, group @ .., 0] = key else { return None };
    group.try_into().ok().map(OrderingGroupId)
}

/// The value is a `PublishedEventRecord`. A tenant's keys are in order of `published_at`.
pub fn build_event_key(tenant: &str, published_at: WallTime, payload: PayloadId) -> Vec<u8> {
    // Flipping the sign bit makes the order of the bytes that of the signed times.
    let time = (published_at.as_micros() ^ i64::MIN).to_be_bytes();
    build_key(PUBLISHED_EVENT, &[tenant.as_bytes(), &time, &payload.0.to_be_bytes()])
}

pub fn build_event_prefix(tenant: &str) -> Vec<u8> {
    build_key(PUBLISHED_EVENT, &[tenant.as_bytes()])
}

/// The value is an `UnmatchedEventRecord`.
pub fn build_unmatched_event_key(tenant: &str, event_id: &str) -> Vec<u8> {
    let tenant_digest: [u8; 16] = compute_digest_prefix(&[tenant.as_bytes()]);
    [&build_unmatched_event_prefix(event_id)[..], &tenant_digest].concat()
}

/// The prefix of the keys of `event_id` in all tenants.
pub fn build_unmatched_event_prefix(event_id: &str) -> Vec<u8> {
    let digest: [u8; 16] = compute_digest_prefix(&[event_id.as_bytes()]);
    build_key(UNMATCHED_EVENT, &[&digest])
}

/// The value is the `IdempotencyRecord` of a Publish that matched no endpoint. Only format 1 wrote
/// these records.
pub fn build_publish_key(tenant: &str, event_id: &str) -> Vec<u8> {
    build_key(
        IDEMPOTENCY,
        &[&compute_digest(&[b"publish", tenant.as_bytes(), event_id.as_bytes()])],
    )
}

/// The value is the `IdempotencyRecord` of a Replay.
pub fn build_replay_key(request_id: &str) -> Vec<u8> {
    build_key(IDEMPOTENCY, &[&compute_digest(&[b"replay", request_id.as_bytes()])])
}

/// With `SEGMENT_HEADER_PREFIX` the value is a `SegmentHeader`. With `STALE_SEGMENT_PREFIX` it is a
/// random number, which each removal from the segment replaces.
pub fn build_segment_key(prefix: &[u8], segment: u64) -> Vec<u8> {
    [prefix, &segment.to_be_bytes()].concat()
}

/// Returns the segment of a key from [`build_segment_key`].
pub fn parse_segment_key(key: &[u8]) -> Option<u64> {
    key.last_chunk().map(|segment| u64::from_be_bytes(*segment))
}

/// The value is a shard of the segment's postings. The segment comes last, so that the rows which
/// one search reads are adjacent.
pub fn build_shard_key(shard_bits: u32, shard: u16, segment: u64) -> Vec<u8> {
    let [high, low] = shard.to_be_bytes();
    build_segment_key(&[SEARCH_INDEX, b'p', shard_bits as u8, high, low], segment)
}
