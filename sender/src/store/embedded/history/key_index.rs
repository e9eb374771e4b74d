//! The index of deliveries by deduplication key.
//!
//! Almost every lookup is for a new event. A Bloom filter answers that without reading the tree,
//! but only for a whole key. The tree's key is therefore the event's half of a deduplication key,
//! and its value lists the scope's half and the id of each delivery.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use bytes::{Buf, BufMut};
use lsm_tree::Slice;
use prost::encoding::{decode_varint, encode_varint};

use super::tree::HistoryTree;
use crate::store::error::Result;

/// A deduplication key and a delivery id.
pub type KeyEntry = (u64, u64);
/// Whether each entry was added or removed.
pub type KeyChanges = BTreeMap<KeyEntry, bool>;

fn get_event_hash(key: u64) -> u32 {
    (key >> u32::BITS) as u32
}

/// Returns the entries whose key has `event_hash`.
pub fn read_entries(tree: &HistoryTree, event_hash: u32) -> Result<BTreeSet<KeyEntry>> {
    let Some(value) = tree.get_value(&event_hash.to_be_bytes())? else {
        return Ok(BTreeSet::new());
    };
    let (mut entries, mut remaining) = (Vec::new(), &value[..]);
    while let Ok(scope) = remaining.try_get_u32() {
        let key = u64::from(event_hash) << u32::BITS | u64::from(scope);
        entries.push((key, decode_varint(&mut remaining)?));
    }
    Ok(entries.into_iter().collect())
}

/// Returns the entries whose key is in one of `ranges`. Calls `read_entries` once for each event
/// hash, because its cost grows with the event's number of deliveries.
pub fn find_entries(
    ranges: &[RangeInclusive<u64>],
    mut read_entries: impl FnMut(u32) -> Result<BTreeSet<KeyEntry>>,
) -> Result<BTreeSet<KeyEntry>> {
    let mut lookups = Vec::with_capacity(ranges.len());
    for range in ranges.iter().filter(|range| !range.is_empty()) {
        let event_hashes = get_event_hash(*range.start())..=get_event_hash(*range.end());
        lookups.extend(event_hashes.map(|event_hash| (event_hash, range)));
    }
    lookups.sort_unstable_by_key(|(event_hash, _)| *event_hash);
    let mut matches = BTreeSet::new();
    for group in lookups.chunk_by(|left, right| left.0 == right.0) {
        let entries = read_entries(group[0].0)?;
        for (_, range) in group {
            matches.extend(entries.range((*range.start(), 0)..=(*range.end(), u64::MAX)));
        }
    }
    Ok(matches)
}

pub fn apply_change(entries: &mut BTreeSet<KeyEntry>, entry: KeyEntry, is_added: bool) {
    if is_added {
        entries.insert(entry);
    } else {
        entries.remove(&entry);
    }
}

pub fn write_changes(tree: &HistoryTree, changes: &KeyChanges) -> Result<()> {
    let changes: Vec<_> = changes.iter().collect();
    let groups = changes.chunk_by(|((left, _), _), ((right, _), _)| {
        get_event_hash(*left) == get_event_hash(*right)
    });
    let mut value = Vec::new();
    tree.write_changes(groups.map(|group| {
        let event_hash = get_event_hash(group[0].0.0);
        let mut entries = read_entries(tree, event_hash)?;
        for (entry, is_added) in group {
            apply_change(&mut entries, **entry, **is_added);
        }
        value.clear();
        for (key, id) in entries {
            value.put_u32(key as u32);
            encode_varint(id, &mut value);
        }
        Ok((event_hash.to_be_bytes().into(), (!value.is_empty()).then(|| Slice::from(&value[..]))))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_of_an_event_are_read_once_for_all_of_its_ranges() {
        let build_key = |event_hash: u32, scope: u64| u64::from(event_hash) << u32::BITS | scope;
        let keys: Vec<_> = (0..50).map(|scope| build_key(scope as u32 % 2, scope)).collect();
        let ranges: Vec<_> = keys.iter().map(|key| *key..=*key).collect();
        let mut read_hashes = Vec::new();
        let entries = find_entries(&ranges, |event_hash| {
            read_hashes.push(event_hash);
            Ok((0..100).map(|scope| (build_key(event_hash, scope), 7)).collect())
        });
        assert_eq!(entries.unwrap(), keys.into_iter().map(|key| (key, 7)).collect());
        assert_eq!(read_hashes, [0, 1]);
    }
}
