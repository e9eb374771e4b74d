//! All rows of the store: those in sled and the LSM trees, overlaid with the staged ones.

use std::{
    collections::BTreeSet,
    iter, mem,
    ops::{Bound, RangeInclusive},
    panic::resume_unwind,
    sync::Arc,
    thread::{self, JoinHandle},
};

use bytes::Bytes;
use lsm_tree::util::prefix_to_range;

use super::{
    commit::{Commit, CommitState},
    data_directory::{DataDirectory, to_store_error},
    history::{
        Compactor, History,
        key_index::{self, KeyEntry},
        manifest::remove_orphan_tables,
    },
    layout::{ENDED_STATES, SEGMENT_BITS, SEGMENT_BYTES, TreeKind, build_ended_row_id},
    pending::PendingTable,
    staged_rows::{StagedRows, merge_changes},
};
use crate::{
    domain::{
        delivery_state::Delivery,
        ids::{DeliveryId, PayloadId},
    },
    store::{
        error::{Result, StoreError},
        format::decode_delivery,
    },
};

/// A scan is cheaper than this many lookups, if at least half of the rows in it are requested.
const MIN_SCANNED_ID_COUNT: usize = 8;

pub struct Tables {
    pub pending: Arc<PendingTable>,
    history: Arc<History>,
    pub compactor: Compactor,
    pub staged: StagedRows,
    /// The rows of the checkpoint that is running, or that failed and must be repeated.
    frozen: Option<Arc<StagedRows>>,
    checkpoint_thread: Option<JoinHandle<Result<()>>>,
    /// The last commit that a complete checkpoint covers.
    pub checkpointed_commit: u64,
}

impl Tables {
    /// Opens the rows of the last complete checkpoint.
    pub fn open(directory: &DataDirectory) -> Result<Self> {
        // sled writes while it opens, and an interrupted compaction can have filled the disk.
        for kind in TreeKind::ALL {
            remove_orphan_tables(&kind.get_path(&directory.path), 0)
                .map_err(|error| to_store_error(&directory.path, error))?;
        }
        let pending = Arc::new(PendingTable::open(directory)?);
        let root = pending.get_root();
        let history = Arc::new(History::open(&directory.path, root.tree_mask, root.payload_usage)?);
        Ok(Self {
            pending,
            compactor: Compactor::new(history.clone()),
            history,
            staged: StagedRows::new(root.get_state()),
            frozen: None,
            checkpoint_thread: None,
            checkpointed_commit: root.last_commit,
        })
    }

    pub fn get_state(&self) -> CommitState {
        self.staged.state
    }

    /// Makes `commit` visible to reads.
    pub fn stage_commit(&mut self, commit: Commit, encoded_bytes: usize) {
        self.staged.add_commit(commit, encoded_bytes);
    }

    /// Returns an upper bound on what checkpoints have yet to write.
    pub fn count_staged_bytes(&self) -> usize {
        self.list_layers().map(|layer| layer.memory_bytes).sum()
    }

    /// Waits for the previous checkpoint, and starts one of the staged rows in the background.
    pub fn start_checkpoint(&mut self) -> Result<()> {
        self.finish_checkpoint()?;
        self.compactor.apply_backpressure()?;
        let next_rows = StagedRows::new(self.get_state());
        let rows = self.frozen.insert(mem::replace(&mut self.staged, next_rows).into()).clone();
        let (history, pending) = (self.history.clone(), self.pending.clone());
        let thread = thread::Builder::new()
            .name("checkpoint".into())
            .spawn(move || rows.write_checkpoint(&history, &pending));
        // If no thread can be started, `finish_checkpoint` writes the rows.
        self.checkpoint_thread = thread.ok();
        Ok(())
    }

    /// Finishes the checkpoint if its thread has ended. Returns whether it did.
    pub fn poll_checkpoint(&mut self) -> Result<bool> {
        let has_ended = self.frozen.is_some()
            && self.checkpoint_thread.as_ref().is_none_or(JoinHandle::is_finished);
        if has_ended {
            self.finish_checkpoint()?;
        }
        Ok(has_ended)
    }

    pub fn is_checkpoint_running(&self) -> bool {
        self.frozen.is_some()
    }

    /// Waits for the running checkpoint, or repeats one that failed.
    pub fn finish_checkpoint(&mut self) -> Result<()> {
        let Some(rows) = &self.frozen else { return Ok(()) };
        match self.checkpoint_thread.take() {
            Some(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic))?,
            None => rows.write_checkpoint(&self.history, &self.pending)?,
        }
        self.checkpointed_commit = rows.state.number;
        self.frozen = None;
        Ok(())
    }

    /// Returns the staged changes, from the newest to the oldest.
    fn list_layers(&self) -> impl DoubleEndedIterator<Item = &StagedRows> {
        iter::once(&self.staged).chain(self.frozen.as_deref())
    }

    /// Returns the pending deliveries among `ids`, which must be ascending, in no particular order.
    pub fn get_pending(&self, ids: &[DeliveryId]) -> Result<Vec<(DeliveryId, Delivery)>> {
        let (mut deliveries, mut stored_ids) = (Vec::with_capacity(ids.len()), Vec::new());
        for id in ids {
            match self.list_layers().find_map(|layer| layer.pending.get(&id.0)) {
                Some(Some(row)) => deliveries.push((*id, decode_delivery(row)?)),
                Some(None) => {}
                None => stored_ids.push(id.0),
            }
        }
        for (id, row) in self.pending.get_rows(&stored_ids)? {
            deliveries.push((DeliveryId(id), decode_delivery(&row)?));
        }
        Ok(deliveries)
    }

    /// Visits the pending deliveries in no particular order. No checkpoint may be running.
    pub fn visit_pending(&self, mut visitor: impl FnMut(DeliveryId, Delivery)) -> Result<()> {
        let mut visit_row = |id, row: &[u8]| {
            visitor(DeliveryId(id), decode_delivery(row)?);
            Ok(())
        };
        let staged = &self.staged.pending;
        self.pending.visit_rows(|id, row| {
            if staged.contains_key(&id) { Ok(()) } else { visit_row(id, row) }
        })?;
        staged
            .iter()
            .try_for_each(|(id, row)| row.as_ref().map_or(Ok(()), |row| visit_row(*id, row)))
    }

    /// Returns the ended deliveries among `ids`, which must be ascending, in no particular order.
    pub fn get_ended(&self, mut ids: Vec<DeliveryId>) -> Result<Vec<(DeliveryId, Delivery)>> {
        let mut deliveries = Vec::with_capacity(ids.len());
        for state in ENDED_STATES {
            let row_ids: Vec<_> = ids.iter().map(|id| build_ended_row_id(state, *id)).collect();
            let mut rows = self.get_rows(TreeKind::Ended, &row_ids)?.into_iter().peekable();
            let mut missing_ids = Vec::new();
            for (id, row_id) in ids.into_iter().zip(row_ids) {
                match rows.next_if(|(found_id, _)| *found_id == row_id) {
                    Some((_, row)) => deliveries.push((id, decode_delivery(&row)?)),
                    None => missing_ids.push(id),
                }
            }
            ids = missing_ids;
        }
        Ok(deliveries)
    }

    pub fn get_row(&self, kind: TreeKind, id: u64) -> Result<Option<Bytes>> {
        match self.list_layers().find_map(|layer| layer.numbered[kind as usize].get(&id)) {
            Some(staged) => Ok(staged.clone()),
            None => self.get_stored_value(kind, &id.to_be_bytes()),
        }
    }

    /// Returns the rows among `ids` that exist. `ids` must be distinct and ascending.
    pub fn get_rows(&self, kind: TreeKind, ids: &[u64]) -> Result<Vec<(u64, Bytes)>> {
        let mut rows = Vec::with_capacity(ids.len());
        if let [first, .., last] = *ids
            && ids.len() >= MIN_SCANNED_ID_COUNT
            && last - first < 2 * ids.len() as u64
        {
            for row in self.scan_rows(kind, first..=last) {
                rows.extend(Some(row?).filter(|(id, _)| ids.binary_search(id).is_ok()));
            }
            return Ok(rows);
        }
        for id in ids {
            rows.extend(self.get_row(kind, *id)?.map(|row| (*id, row)));
        }
        Ok(rows)
    }

    /// `ids` must not be empty.
    pub fn scan_rows(
        &self,
        kind: TreeKind,
        ids: RangeInclusive<u64>,
    ) -> impl Iterator<Item = Result<(u64, Bytes)>> {
        let [first, last] = [ids.start(), ids.end()].map(|id| id.to_be_bytes());
        let entries =
            self.history[kind].scan_range((Bound::Included(&first), Bound::Included(&last)));
        let stored = entries.map(|entry| {
            let (key, value) = entry?;
            Ok((parse_row_id(&key)?, Bytes::copy_from_slice(&value)))
        });
        let frozen =
            self.frozen.as_ref().map(|rows| rows.numbered[kind as usize].range(ids.clone()));
        let rows = merge_changes(stored, frozen.into_iter().flatten());
        merge_changes(rows, self.staged.numbered[kind as usize].range(ids))
    }

    /// Joins the segments of a payload. The result is empty if it has none.
    pub fn read_payload(&self, id: PayloadId, size_hint: usize) -> Result<Bytes> {
        // The extra capacity is for the overhead of encryption.
        let mut payload = Vec::with_capacity(size_hint + 64);
        for row_id in id.0 << SEGMENT_BITS..(id.0 + 1) << SEGMENT_BITS {
            let segment = self.get_row(TreeKind::Payloads, row_id)?.unwrap_or_default();
            payload.extend_from_slice(&segment);
            if segment.len() < SEGMENT_BYTES {
                break;
            }
        }
        Ok(payload.into())
    }

    pub fn get_record(&self, key: &[u8]) -> Result<Option<Bytes>> {
        match self.list_layers().find_map(|layer| layer.records.get(key)) {
            Some(staged) => Ok(staged.clone()),
            None => self.get_stored_value(TreeKind::Records, key),
        }
    }

    /// Returns up to `limit` records whose key starts with `prefix` and is greater than `after`.
    pub fn list_records(
        &self,
        prefix: &[u8],
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Bytes)>> {
        if after > prefix && !after.starts_with(prefix) {
            return Ok(Vec::new());
        }
        let (start, end) = prefix_to_range(prefix);
        let [mut start, end] = [&start, &end].map(|bound| bound.as_ref().map(|key| &key[..]));
        if after >= prefix && !after.is_empty() {
            start = Bound::Excluded(after);
        }
        let stored = self.history[TreeKind::Records]
            .scan_range((start, end))
            .map(|entry| entry.map(|(key, value)| (key.to_vec(), Bytes::copy_from_slice(&value))));
        let frozen = self.frozen.as_ref().map(|rows| rows.records.range::<[u8], _>((start, end)));
        let records = merge_changes(stored, frozen.into_iter().flatten());
        merge_changes(records, self.staged.records.range::<[u8], _>((start, end)))
            .take(limit)
            .collect()
    }

    /// Returns the entries of the index whose deduplication key is in one of `ranges`.
    pub fn find_by_keys(&self, ranges: &[RangeInclusive<u64>]) -> Result<BTreeSet<KeyEntry>> {
        let tree = &self.history[TreeKind::Keys];
        let mut entries = key_index::find_entries(ranges, |event_hash| {
            key_index::read_entries(tree, event_hash)
        })?;
        for layer in self.list_layers().rev() {
            for range in ranges {
                let changes = layer.keys.range((*range.start(), 0)..);
                for (entry, is_added) in changes.take_while(|((key, _), _)| key <= range.end()) {
                    key_index::apply_change(&mut entries, *entry, *is_added);
                }
            }
        }
        Ok(entries)
    }

    fn get_stored_value(&self, kind: TreeKind, key: &[u8]) -> Result<Option<Bytes>> {
        // The copy keeps a row that outlives the read from retaining its whole block.
        Ok(self.history[kind].get_value(key)?.as_deref().map(Bytes::copy_from_slice))
    }
}

pub fn parse_row_id(key: &[u8]) -> Result<u64> {
    let bytes = key.try_into().map_err(|_| StoreError::Damaged("a row id is malformed".into()))?;
    Ok(u64::from_be_bytes(bytes))
}

impl Drop for Tables {
    fn drop(&mut self) {
        // The write-ahead log has the rows of a checkpoint that fails.
        let _ = self.checkpoint_thread.take().map(JoinHandle::join);
    }
}
