//! The changes of the commits that are only in the write-ahead log.

use std::{collections::BTreeMap, iter};

use bytes::Bytes;
use lsm_tree::Slice;

use super::{
    commit::{Commit, CommitState},
    history::{
        History,
        key_index::{self, KeyChanges},
    },
    layout::{NUMBERED_TREE_COUNT, TreeKind},
    pending::PendingTable,
};
use crate::store::error::Result;

/// The approximate memory of a row in a map, without its value.
const ROW_OVERHEAD_BYTES: usize = 64;

/// In each map of rows, `None` is a removed row.
#[derive(Default)]
pub struct StagedRows {
    /// The state after the last of the commits.
    pub state: CommitState,
    pub pending: BTreeMap<u64, Option<Bytes>>,
    /// Indexed by `TreeKind`.
    pub numbered: [BTreeMap<u64, Option<Bytes>>; NUMBERED_TREE_COUNT],
    pub records: BTreeMap<Vec<u8>, Option<Bytes>>,
    pub keys: KeyChanges,
    pub memory_bytes: usize,
    /// Whether a checkpoint would allow disk space to be freed.
    pub has_removals: bool,
    added_payload_bytes: u64,
    removed_payload_bytes: u64,
}

impl StagedRows {
    pub fn new(state: CommitState) -> Self {
        Self { state, ..Self::default() }
    }

    /// `encoded_bytes` is the memory that the commit's values refer to.
    pub fn add_commit(&mut self, commit: Commit, encoded_bytes: usize) {
        self.state = commit.get_state();
        self.added_payload_bytes += commit.added_payload_bytes;
        self.removed_payload_bytes += commit.removed_payload_bytes;
        let Commit { pending, ended, events, specs, payloads, records, keys, .. } = commit;
        // A removal from `pending` or `ended` can be a move between them.
        self.has_removals |=
            specs.iter().chain(&payloads).chain(&events).any(|row| row.value.is_none())
                || records.iter().any(|record| record.value.is_none());
        let mut row_count = records.len() + keys.len();
        let maps = iter::once(&mut self.pending).chain(&mut self.numbered);
        for (map, rows) in maps.zip([pending, ended, events, specs, payloads]) {
            row_count += rows.len();
            map.extend(rows.into_iter().map(|row| (row.id, row.value)));
        }
        self.records.extend(records.into_iter().map(|record| (record.key, record.value)));
        self.keys.extend(keys.into_iter().map(|entry| ((entry.key, entry.id), !entry.is_removed)));
        self.memory_bytes += encoded_bytes + row_count * ROW_OVERHEAD_BYTES;
    }

    /// Makes the rows durable in the trees, and last in sled, whose root completes the checkpoint.
    /// Until then, recovery replays these commits over whichever trees have them already.
    pub fn write_checkpoint(&self, history: &History, pending: &PendingTable) -> Result<()> {
        for (kind, rows) in TreeKind::ALL.into_iter().zip(&self.numbered) {
            let changes = rows.iter().map(|(id, value)| to_change(&id.to_be_bytes(), value));
            history[kind].write_changes(changes)?;
        }
        let changes = self.records.iter().map(|(key, value)| to_change(key, value));
        history[TreeKind::Records].write_changes(changes)?;
        key_index::write_changes(&history[TreeKind::Keys], &self.keys)?;
        let mut usage = *history.payload_usage.lock();
        usage.add_changes(self.added_payload_bytes, self.removed_payload_bytes);
        pending.write_checkpoint(&self.pending, self.state, history.get_tree_mask(), usage)?;
        // A failed checkpoint is repeated, so only a complete one is counted.
        history
            .payload_usage
            .lock()
            .add_changes(self.added_payload_bytes, self.removed_payload_bytes);
        Ok(())
    }
}

fn to_change(key: &[u8], value: &Option<Bytes>) -> Result<(Slice, Option<Slice>)> {
    Ok((key.into(), value.as_deref().map(Slice::from)))
}

/// Applies `changes` to `rows`. Both must be in ascending order of key.
pub fn merge_changes<'a, K: Ord + Clone + 'a>(
    rows: impl Iterator<Item = Result<(K, Bytes)>>,
    changes: impl Iterator<Item = (&'a K, &'a Option<Bytes>)>,
) -> impl Iterator<Item = Result<(K, Bytes)>> {
    let (mut rows, mut changes) = (rows.peekable(), changes.peekable());
    iter::from_fn(move || {
        loop {
            let Some(&(changed_key, value)) = changes.peek() else { return rows.next() };
            match rows.peek() {
                Some(Ok((key, _))) if key == changed_key => drop(rows.next()),
                Some(Ok((key, _))) if key > changed_key => {}
                Some(_) => return rows.next(),
                None => {}
            }
            changes.next();
            if let Some(value) = value {
                return Some(Ok((changed_key.clone(), value.clone())));
            }
        }
    })
}
