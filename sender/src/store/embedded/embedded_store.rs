//! Implements [`Store`] over the write-ahead log, the tables and the indexes.

use std::{
    collections::{BTreeMap, BinaryHeap},
    io::ErrorKind::{QuotaExceeded, StorageFull},
    mem,
    ops::RangeInclusive,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    time::{Duration, Instant},
};

use bytes::Bytes;
use hookproof_proto::{
    limits::{KIB, MIB},
    v1::State,
};
use prost::Message;

use super::{
    commit::Commit,
    data_directory::{DataDirectory, mark_store_complete, to_store_error},
    index::Index,
    layout::{PARTITION_SHIFT, SEGMENT_BITS, TreeKind, build_ended_row_id, parse_ended_row_id},
    pending::{collect_garbage, fsync_shim},
    replacement::OriginalFiles,
    salvage::Inspection,
    tables::Tables,
    wal::{MAX_COPIED_COMMIT_BYTES, Wal},
};
use crate::{
    domain::{
        delivery_state::Delivery,
        ids::{AttemptId, DeduplicationKey, DeliveryId, LogPosition, OwnerId, PayloadId, QueueId},
        metadata::StoreMetadata,
        time::{ClockReading, WallTime},
    },
    store::{
        changes::{Changes, RowTable},
        error::{Result, StoreError},
        format::{EventRecord, decode_event_record, decode_previous_position},
        interface::{QueueEntry, QueueRange, QueueStats, RecoveryScan, Store},
        salvage_report::SalvageReport,
    },
};

/// Each byte is written to the write-ahead log and to a table, which a compaction can copy.
const WRITE_AMPLIFICATION: u64 = 3;
/// A checkpoint starts when the staged rows take this much memory, or a 64th of a small disk.
const MAX_STAGED_BYTES: usize = 16 * MIB;
/// After `IDLE_DELAY` without a commit, a checkpoint starts at this size.
const IDLE_STAGED_BYTES: usize = 256 * KIB;
const IDLE_DELAY: Duration = Duration::from_secs(2);
/// Staged removals wait for a checkpoint for at most this long, since it frees their disk space.
const MAX_REMOVAL_DELAY: Duration = Duration::from_mins(1);
/// An idle sender keeps the space of its write-ahead log this long, since reusing it is faster.
const WAL_RETENTION: Duration = Duration::from_mins(1);

pub struct EmbeddedStore {
    pub(super) tables: Tables,
    index: Index,
    /// For each state, a lower bound on the ids of its ended deliveries. Retention removes the
    /// oldest rows, and a scan would otherwise step over all of their tombstones.
    min_ended_ids: [DeliveryId; State::Cancelled as usize + 1],
    wal: Wal,
    max_staged_bytes: usize,
    pub(super) last_commit_at: Instant,
    last_checkpoint_at: Instant,
    /// Whether the files of the write-ahead log can have rows that were removed since.
    has_removed_rows_in_wal: bool,
    /// Declared after `tables`, so that the lock is released after their last write.
    directory: DataDirectory,
    reserve_bytes: u64,
    /// The free space at the start of the transaction, less what the transaction has reserved.
    free_bytes: u64,
    clock: ClockReading,
    /// The work found at startup, until the first recovery scan returns it.
    recovered_work: RecoveryScan,
}

impl EmbeddedStore {
    #[cfg(test)]
    pub fn open(path: &Path, reserve_bytes: Option<usize>) -> Result<Self> {
        Self::from_directory(DataDirectory::open(path)?, reserve_bytes, |_| Ok(()))
    }

    /// Fails with `Damaged`, and leaves every row in the files, if their inspection finds damage.
    /// Migrates a store that has the layout of format 1. That cannot be undone, so the original
    /// stays as it is unless `check_migrated_copy` accepts the copy.
    pub fn from_directory(
        directory: DataDirectory,
        reserve_bytes: Option<usize>,
        check_migrated_copy: impl FnOnce(Self) -> Result<()>,
    ) -> Result<Self> {
        let (mut commits, mut expected_commit) = (Vec::new(), 0);
        if !directory.is_new {
            let inspection = Inspection::from_intact(&directory)?;
            expected_commit = inspection.expected_commit;
            if inspection.has_format_1_layout {
                tracing::info!("migrating the store from format 1");
                let write_copy = |path: &_| {
                    Self::create_from_salvage(path, &inspection, |copy, _| {
                        check_migrated_copy(copy)
                    })
                };
                directory.replace_store(OriginalFiles::Delete, write_copy)?;
            } else {
                commits = inspection.into_commits();
            }
        }
        let open_store = || {
            let mut tables = Tables::open(&directory)?;
            for commit in commits {
                if commit.number == tables.get_state().number + 1 {
                    let encoded_bytes = commit.encoded_len();
                    tables.stage_commit(commit, encoded_bytes);
                }
            }
            let commit_count = tables.get_state().number;
            if commit_count < expected_commit {
                let cause = format!("only {commit_count} of {expected_commit} commits can be read");
                return Err(StoreError::Damaged(cause));
            }
            Self::from_tables(tables, directory, reserve_bytes)
        };
        let store = catch_unwind(AssertUnwindSafe(open_store))
            .map_err(|_| StoreError::Damaged("reading its files caused a panic".into()))??;
        let DataDirectory { path, is_new, .. } = &store.directory;
        if *is_new {
            mark_store_complete(path).map_err(|error| to_store_error(path, error))?;
        }
        Ok(store)
    }

    pub fn is_present_in(path: &Path) -> bool {
        path.join("db").exists()
    }

    /// Creates a store and passes it to `populate`. No sender can open it unless that succeeds.
    pub fn create_populated(path: &Path, populate: impl FnOnce(Self) -> Result<()>) -> Result<()> {
        Self::create_with_rows(path, |_, _| Ok(()), |store, ()| populate(store))
    }

    /// Like `create_populated`, but the store starts with the rows that `inspection` can read.
    pub fn create_from_salvage<T>(
        path: &Path,
        inspection: &Inspection,
        reconcile: impl FnOnce(Self, SalvageReport) -> Result<T>,
    ) -> Result<T> {
        let copy_rows = |tables: &mut _, directory: &_| inspection.copy_rows(tables, directory);
        Self::create_with_rows(path, copy_rows, reconcile)
    }

    fn create_with_rows<R, T>(
        path: &Path,
        write_rows: impl FnOnce(&mut Tables, &DataDirectory) -> Result<R>,
        populate: impl FnOnce(Self, R) -> Result<T>,
    ) -> Result<T> {
        let directory = DataDirectory::open_for_restore(path)?;
        // The lock must outlive the store, until the directory is marked complete.
        let _lock = directory.try_clone()?;
        let mut tables = Tables::open(&directory)?;
        let written = write_rows(&mut tables, &directory)?;
        let result = populate(Self::from_tables(tables, directory, None)?, written)?;
        mark_store_complete(path).map_err(|error| to_store_error(path, error))?;
        Ok(result)
    }

    fn from_tables(
        mut tables: Tables,
        directory: DataDirectory,
        reserve_bytes: Option<usize>,
    ) -> Result<Self> {
        let to_error = |error| to_store_error(&directory.path, error);
        let space = directory.get_disk_space().map_err(to_error)?;
        let index = Index::from_tables(&tables)?;
        let state = tables.get_state();
        let wal = Wal::open(&directory.path, state.number).map_err(to_error)?;
        directory.finish_opening().map_err(to_error)?;

        let in_flight_ids = index.find_by_state(State::InFlight, DeliveryId::MIN);
        let mut in_flight =
            tables.get_pending(&Vec::from_iter(in_flight_ids.into_iter().flatten()))?;
        in_flight.sort_unstable_by_key(|(id, _)| *id);
        let recovered_work = RecoveryScan {
            queues: index.list_queues().collect(),
            abandoned_attempts: in_flight
                .into_iter()
                .map(|(id, delivery)| AttemptId { delivery: id, number: delivery.attempt_count })
                .collect(),
        };
        let clock_offset = StoreMetadata::from(state.metadata).clock_offset;
        // This writes the root of a new store. Its flush shows whether `fsync_shim` is linked in.
        let root = tables.pending.get_root();
        tables.pending.write_checkpoint(
            &BTreeMap::new(),
            root.get_state(),
            root.tree_mask,
            root.payload_usage,
        )?;
        if !fsync_shim::was_flush_durable() {
            let cause = "this build links sled to a flush that is not durable";
            return Err(StoreError::Failed(cause.into()));
        }
        directory.write_acknowledged_commit(state.number);
        let reserve_bytes = reserve_bytes.map_or(space.get_default_reserve(), |bytes| bytes as u64);
        tables.compactor.set_reserve(reserve_bytes);
        let mut store = Self {
            tables,
            index,
            min_ended_ids: Default::default(),
            wal,
            max_staged_bytes: MAX_STAGED_BYTES.min((space.total_bytes / 64) as usize),
            last_commit_at: Instant::now(),
            last_checkpoint_at: Instant::now(),
            has_removed_rows_in_wal: false,
            directory,
            reserve_bytes,
            free_bytes: space.free_bytes,
            clock: ClockReading::new(WallTime::now(), clock_offset, Instant::now()),
            recovered_work,
        };
        // The files of the write-ahead log cannot be reused until their commits are checkpointed.
        if store.tables.staged.memory_bytes > 0 && store.check_writable().is_ok() {
            ignore_disk_full(store.start_checkpoint())?;
        }
        Ok(store)
    }

    pub(super) fn start_checkpoint(&mut self) -> Result<()> {
        self.has_removed_rows_in_wal |= self.tables.staged.has_removals;
        self.tables.start_checkpoint()?;
        self.wal.seal_active_file();
        self.last_checkpoint_at = Instant::now();
        Ok(())
    }

    /// Writes every commit to the tables, and empties the write-ahead log.
    fn complete_checkpoint(&mut self) -> Result<()> {
        if self.tables.staged.memory_bytes > 0 {
            self.start_checkpoint()?;
        }
        self.tables.finish_checkpoint()?;
        self.truncate_wal()
    }

    fn truncate_wal(&mut self) -> Result<()> {
        self.has_removed_rows_in_wal = false;
        let result = self.wal.truncate_free_files(self.tables.checkpointed_commit);
        result.map_err(|error| to_store_error(&self.directory.path, error))
    }

    /// Compactions may use half of the reserve, so that a Purge can free a full disk.
    fn start_compactions(&mut self, is_idle: bool) -> Result<()> {
        let available_bytes = self.free_bytes.saturating_sub(self.reserve_bytes / 2);
        self.tables.compactor.start_compactions(is_idle, available_bytes)
    }

    /// Starts the checkpoint and the compactions that are due after a delay.
    fn run_maintenance(&mut self) -> Result<()> {
        self.tables.poll_checkpoint()?;
        if self.tables.is_checkpoint_running() {
            return Ok(());
        }
        // A read can make sled write its buffers, so they are flushed while the disk has space.
        self.tables.pending.flush()?;
        let is_idle = self.last_commit_at.elapsed() >= IDLE_DELAY;
        self.start_compactions(is_idle)?;
        let staged = &self.tables.staged;
        let is_removal_due = is_idle || self.last_checkpoint_at.elapsed() >= MAX_REMOVAL_DELAY;
        if (is_idle && staged.memory_bytes >= IDLE_STAGED_BYTES)
            || (staged.has_removals && is_removal_due)
        {
            self.start_checkpoint()?;
        } else if is_idle {
            if self.has_removed_rows_in_wal || self.last_commit_at.elapsed() >= WAL_RETENTION {
                self.truncate_wal()?;
            }
            // The allocator returns freed memory to the system only while it is in use.
            mimalloc::collect(true);
        }
        Ok(())
    }

    fn find_ended(
        &mut self,
        state: State,
        after: DeliveryId,
        limit: usize,
    ) -> Result<Vec<DeliveryId>> {
        let max_id = DeliveryId((1 << PARTITION_SHIFT) - 1);
        let min_id = &mut self.min_ended_ids[state as usize];
        if after >= max_id || limit == 0 {
            return Ok(Vec::new());
        }
        let [first, last] =
            [after.to_next().max(*min_id), max_id].map(|id| build_ended_row_id(state, id));
        let rows = self.tables.scan_rows(TreeKind::Ended, first..=last).take(limit);
        let ids: Vec<_> = rows.map(|row| Ok(parse_ended_row_id(row?.0))).collect::<Result<_>>()?;
        if after < *min_id || after == DeliveryId::MIN {
            *min_id = ids.first().copied().unwrap_or(max_id);
        }
        Ok(ids)
    }

    /// Decodes the rows among `ids` that exist, in ascending order of id.
    fn get_rows<Id: Copy + Into<u64> + From<u64>, T>(
        &self,
        kind: TreeKind,
        ids: &[Id],
        decode: impl Fn(Bytes) -> Result<T>,
    ) -> Result<Vec<(Id, T)>> {
        let mut ids: Vec<u64> = ids.iter().map(|id| (*id).into()).collect();
        ids.sort_unstable();
        ids.dedup();
        let rows = self.tables.get_rows(kind, &ids)?.into_iter();
        rows.map(|(id, row)| Ok((id.into(), decode(row)?))).collect()
    }

    /// sled does not recover from a failed write, so nothing is written to a nearly full disk.
    fn check_writable(&mut self) -> Result<()> {
        let space = self.directory.get_disk_space();
        self.free_bytes =
            space.map_err(|error| to_store_error(&self.directory.path, error))?.free_bytes;
        self.check_free_space(self.reserve_bytes / 8)
    }

    fn check_free_space(&self, required_bytes: u64) -> Result<()> {
        if self.free_bytes < required_bytes {
            return Err(StoreError::DiskFull { free_bytes: self.free_bytes, required_bytes });
        }
        Ok(())
    }
}

/// A store on a full disk still serves reads, so work that can be postponed must not fail it.
fn ignore_disk_full(result: Result<()>) -> Result<()> {
    match result {
        Err(StoreError::DiskFull { .. }) => Ok(()),
        result => result,
    }
}

impl Store for EmbeddedStore {
    fn begin_transaction(&mut self) -> Result<(StoreMetadata, ClockReading)> {
        self.check_writable()?;
        if self.tables.poll_checkpoint()? {
            self.start_compactions(false)?;
        }
        // Waiting here instead of at commit does not delay that commit's responses and attempts.
        if self.tables.staged.memory_bytes >= self.max_staged_bytes {
            self.start_checkpoint()?;
            self.start_compactions(false)?;
        }
        self.free_bytes = self.free_bytes.saturating_sub(self.tables.count_staged_bytes() as u64);
        self.clock = self.clock.advance_to(Instant::now(), WallTime::now());
        Ok((StoreMetadata { clock_offset: self.clock.offset, ..self.get_metadata()? }, self.clock))
    }

    fn commit_transaction(&mut self, changes: &Changes) -> Result<()> {
        if changes.is_empty() && changes.metadata == self.get_metadata()? {
            return Ok(());
        }
        let commit = Commit::new(self.tables.get_state(), changes);
        let appended = self.wal.append_commit(commit, self.tables.checkpointed_commit);
        let (commit, encoded_bytes) =
            appended.map_err(|error| to_store_error(&self.directory.path, error))?;
        self.directory.write_acknowledged_commit(commit.number);
        self.tables.stage_commit(commit, encoded_bytes);
        self.last_commit_at = Instant::now();
        for (id, change) in &changes.deliveries {
            self.index.apply_change(*id, change);
            if let Some(delivery) = &change.after {
                let min_id = &mut self.min_ended_ids[delivery.state.to_proto() as usize];
                *min_id = (*id).min(*min_id);
            }
        }
        if encoded_bytes <= MAX_COPIED_COMMIT_BYTES {
            return Ok(());
        }
        // The staged rows refer to the requests, whose memory is counted only until the response.
        match self.complete_checkpoint() {
            // The commit is durable, so it must not be repeated. The next transaction fails instead.
            Err(error) if error.is_transient() || matches!(error, StoreError::Damaged(_)) => Ok(()),
            result => result,
        }
    }

    fn close(&mut self) -> Result<()> {
        self.check_writable()?;
        self.complete_checkpoint()?;
        let result = self.directory.sync_acknowledged_commit();
        result.map_err(|error| to_store_error(&self.directory.path, error))
    }

    fn reserve_space(&mut self, bytes: usize) -> Result<()> {
        let written_bytes = bytes as u64 * WRITE_AMPLIFICATION;
        self.check_free_space(self.reserve_bytes + written_bytes)?;
        self.free_bytes -= written_bytes;
        Ok(())
    }

    fn get_owner(&self) -> OwnerId {
        OwnerId::EXCLUSIVE
    }

    fn run_recovery_scan(&mut self) -> Result<RecoveryScan> {
        self.tables.compactor.poll_compactions()?;
        if self.check_writable().is_ok() {
            ignore_disk_full(self.run_maintenance())?;
        }
        collect_garbage();
        Ok(mem::take(&mut self.recovered_work))
    }

    fn probe_write_path(&mut self) -> Result<()> {
        // A sync of a file with no dirty page need not reach the disk.
        self.directory.write_acknowledged_commit(self.tables.get_state().number);
        match self.directory.sync_acknowledged_commit() {
            // A copy-on-write file system needs space even to overwrite, and commits report that.
            Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => Ok(()),
            result => result.map_err(|error| to_store_error(&self.directory.path, error)),
        }
    }

    fn get_metadata(&mut self) -> Result<StoreMetadata> {
        Ok(self.tables.get_state().metadata.into())
    }

    fn get_deliveries(&mut self, ids: &[DeliveryId]) -> Result<Vec<(DeliveryId, Delivery)>> {
        let mut ids = ids.to_vec();
        ids.sort_unstable();
        ids.dedup();
        let ended_ids: Vec<_> = ids.extract_if(.., |id| !self.index.is_pending(*id)).collect();
        let mut deliveries = self.tables.get_pending(&ids)?;
        if !ended_ids.is_empty() {
            deliveries.append(&mut self.tables.get_ended(ended_ids)?);
        }
        deliveries.sort_unstable_by_key(|(id, _)| *id);
        Ok(deliveries)
    }

    fn get_specs(&mut self, ids: &[DeliveryId]) -> Result<Vec<(DeliveryId, Bytes)>> {
        // The copy keeps a cached spec from retaining its whole commit.
        self.get_rows(TreeKind::Specs, ids, |row| Ok(Bytes::copy_from_slice(&row)))
    }

    fn get_payloads(&mut self, sizes: &[(PayloadId, usize)]) -> Result<Vec<(PayloadId, Bytes)>> {
        let mut payloads = Vec::with_capacity(sizes.len());
        for &(id, size) in sizes {
            let payload = self.tables.read_payload(id, size)?;
            if !payload.is_empty() {
                payloads.push((id, payload));
            }
        }
        payloads.sort_unstable_by_key(|(id, _)| *id);
        Ok(payloads)
    }

    fn get_event_records(
        &mut self,
        positions: &[LogPosition],
    ) -> Result<Vec<(LogPosition, EventRecord)>> {
        self.get_rows(TreeKind::Events, positions, |row| decode_event_record(&row))
    }

    fn read_log_records(
        &mut self,
        after: LogPosition,
        limit: usize,
    ) -> Result<Vec<(LogPosition, EventRecord)>> {
        let rows = self.tables.scan_rows(TreeKind::Events, after.to_next().0..=u64::MAX);
        let decode =
            |(position, row): (u64, Bytes)| Ok((position.into(), decode_event_record(&row)?));
        rows.take(limit).map(|row| decode(row?)).collect()
    }

    fn list_event_chains(
        &mut self,
        last_events: &[LogPosition],
        after: LogPosition,
        limit: usize,
    ) -> Result<Vec<LogPosition>> {
        // Following all chains together, in descending order, reads each block only once.
        let mut pending: BinaryHeap<_> = last_events.iter().map(|last| (*last, limit)).collect();
        let mut positions = Vec::new();
        while let Some((position, remaining)) = pending.pop()
            && position > after
        {
            let Some(row) = self.tables.get_row(TreeKind::Events, position.0)? else { continue };
            positions.push(position);
            if remaining > 1 {
                pending.push((decode_previous_position(&row)?, remaining - 1));
            }
        }
        positions.reverse();
        Ok(positions)
    }

    fn find_by_keys(
        &mut self,
        ranges: &[RangeInclusive<DeduplicationKey>],
    ) -> Result<Vec<(DeduplicationKey, DeliveryId)>> {
        let ranges: Vec<_> = ranges.iter().map(|range| range.start().0..=range.end().0).collect();
        let entries = self.tables.find_by_keys(&ranges)?;
        Ok(entries.into_iter().map(|(key, id)| (key.into(), id.into())).collect())
    }

    fn find_by_states(
        &mut self,
        states: &[State],
        after: DeliveryId,
        limit: usize,
    ) -> Result<Vec<DeliveryId>> {
        let mut ids = Vec::new();
        for state in states {
            let pending = self.index.find_by_state(*state, after);
            ids.append(&mut match pending.map(|ids| ids.take(limit).collect()) {
                Some(ids) => ids,
                None => self.find_ended(*state, after, limit)?,
            });
        }
        ids.sort_unstable();
        ids.dedup();
        ids.truncate(limit);
        Ok(ids)
    }

    fn peek_queues(&mut self, ranges: &[QueueRange]) -> Result<Vec<QueueEntry>> {
        Ok(ranges.iter().flat_map(|range| self.index.list_queue_entries(*range)).collect())
    }

    fn count_in_flight(&mut self, queues: &[QueueId]) -> Result<Vec<usize>> {
        Ok(queues.iter().map(|queue| self.index.count_in_flight(*queue)).collect())
    }

    fn count_pending(&mut self, queues: &[QueueId]) -> Result<Vec<usize>> {
        Ok(queues.iter().map(|queue| self.index.count_pending(*queue)).collect())
    }

    fn get_queue_stats(&mut self) -> Result<QueueStats> {
        let index = &self.index;
        let now = self.clock.advance_to(Instant::now(), WallTime::now()).monotonic;
        let due_ages = index.list_queues().map(|(_, due_at)| now.saturating_duration_since(due_at));
        Ok(QueueStats {
            pending_count: index.count_all_pending(),
            dead_letter_count: self.tables.get_state().dead_letter_count,
            oldest_due_age: due_ages.max().unwrap_or_default(),
            available_disk_bytes: Some(self.free_bytes.saturating_sub(self.reserve_bytes)),
        })
    }

    fn get_records(&mut self, keys: &[Vec<u8>]) -> Result<Vec<(Vec<u8>, Bytes)>> {
        let mut records = BTreeMap::new();
        for key in keys {
            if let Some(value) = self.tables.get_record(key)? {
                records.insert(key.clone(), value);
            }
        }
        Ok(records.into_iter().collect())
    }

    fn list_records(
        &mut self,
        prefix: &[u8],
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Bytes)>> {
        self.tables.list_records(prefix, after, limit)
    }

    fn scan_rows(
        &mut self,
        table: RowTable,
        after: u64,
        max_rows: usize,
        max_bytes: usize,
    ) -> Result<Vec<(u64, Bytes)>> {
        let (kind, shift) = match table {
            RowTable::Specs => (TreeKind::Specs, 0),
            RowTable::Events => (TreeKind::Events, 0),
            RowTable::Payloads => (TreeKind::Payloads, SEGMENT_BITS),
        };
        let (mut rows, mut byte_count) = (Vec::<(u64, Bytes)>::new(), 0);
        while rows.len() < max_rows && byte_count < max_bytes {
            let first_id = (rows.last().map_or(after, |(id, _)| *id) + 1) << shift;
            let Some(row) = self.tables.scan_rows(kind, first_id..=u64::MAX).next() else { break };
            let (row_id, mut value) = row?;
            if table == RowTable::Payloads {
                value = self.tables.read_payload(PayloadId(row_id >> shift), value.len())?;
            }
            byte_count += value.len();
            rows.push((row_id >> shift, value));
        }
        Ok(rows)
    }

    fn list_owners(&mut self) -> Result<Vec<OwnerId>> {
        Ok(Vec::new())
    }

    fn erase_replaced_values(&mut self) -> Result<()> {
        self.check_writable()?;
        self.complete_checkpoint()?;
        // sled has only the states of deliveries, which contain no request or response.
        self.check_writable()?;
        self.tables.compactor.rewrite_trees(self.free_bytes)
    }
}
