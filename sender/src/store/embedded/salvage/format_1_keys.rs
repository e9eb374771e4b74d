//! The sled keys of format 1.

use crate::{domain::metadata::StoreMetadata, store::embedded::layout::SEGMENT_BITS};

// The first byte of a sled key identifies its table.
pub const EVENTS: u8 = b'e';
pub const PAYLOADS: u8 = b'p';
pub const RECORDS: u8 = b'r';
pub const SPECS: u8 = b's';
pub const DELIVERIES: u8 = b't';
pub const ROOT_KEY: &[u8] = b"u";

pub fn build_chunk_key(table: u8, last_id: u64, index: usize, chunk_count: usize) -> [u8; 13] {
    let mut key = [table; 13];
    key[1..9].copy_from_slice(&last_id.to_be_bytes());
    key[9..11].copy_from_slice(&(index as u16).to_be_bytes());
    key[11..].copy_from_slice(&(chunk_count as u16).to_be_bytes());
    key
}

/// Returns the block's last id and its number of chunks.
pub fn parse_chunk_key(key: &[u8]) -> Option<(u64, usize)> {
    let [_, last_id @ .., _, _, high, low] = key else { return None };
    Some((u64::from_be_bytes(last_id.try_into().ok()?), u16::from_be_bytes([*high, *low]).into()))
}

/// Blocks were appended before their commit, so those that `metadata` does not cover are invalid.
pub fn find_first_uncommitted_key(table: u8, metadata: StoreMetadata) -> Option<[u8; 13]> {
    let next_delivery = metadata.last_delivery.to_next().0;
    let first_id = match table {
        PAYLOADS => next_delivery << SEGMENT_BITS,
        SPECS | DELIVERIES => next_delivery,
        EVENTS => metadata.last_event.to_next().0,
        _ => return None,
    };
    Some(build_chunk_key(table, first_id, 0, 0))
}
