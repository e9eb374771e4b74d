//! Writes salvaged rows to a new store, and derives its indexes and the report of the copy.

use bytes::{Bytes, BytesMut};
use hookproof_proto::limits::MIB;

use crate::{
    domain::{delivery_state::Delivery, ids::DeliveryId, metadata::StoreMetadata},
    store::{
        changes::DeliveryChange,
        embedded::{
            commit::{Commit, CommitState, RowChange},
            data_directory::{DataDirectory, to_store_error},
            layout::{
                SEGMENT_BITS, SEGMENT_BYTES, TreeKind, build_ended_row_id, parse_ended_row_id,
            },
            tables::Tables,
        },
        error::{Result, StoreError},
        format::{KeyValueChange, decode_delivery, decode_event_record},
        salvage_report::{SalvageReport, TableIntegrity},
    },
};

const CHECKPOINT_BYTES: usize = 8 * MIB;

#[derive(Clone, Copy, PartialEq)]
pub enum SourceTable {
    Payloads,
    Specs,
    Events,
    Pending,
    Ended,
    /// The table of format 1, which has the deliveries of every state.
    AllDeliveries,
}

pub struct TableWriter<'a> {
    tables: &'a mut Tables,
    directory: &'a DataDirectory,
    metadata: StoreMetadata,
    row_buffer: BytesMut,
    pub report: SalvageReport,
}

impl<'a> TableWriter<'a> {
    pub fn new(
        tables: &'a mut Tables,
        directory: &'a DataDirectory,
        state: CommitState,
        integrity: TableIntegrity,
    ) -> Self {
        tables.staged.state = state;
        let report = SalvageReport { integrity, ..SalvageReport::default() };
        let metadata = state.metadata.into();
        Self { tables, directory, metadata, row_buffer: BytesMut::new(), report }
    }

    /// A `value` of `None` removes the row. `is_altered` means that `value` differs from the stored
    /// bytes, by a correction.
    pub fn write_row(
        &mut self,
        table: SourceTable,
        id: u64,
        value: Option<Bytes>,
        is_altered: bool,
    ) -> Result<()> {
        let mut commit = self.build_commit();
        let Self { metadata, report, .. } = self;
        let rows = match table {
            SourceTable::Payloads => {
                let payload_id = id >> SEGMENT_BITS;
                let extent = (id % (1 << SEGMENT_BITS) + 1) as usize * SEGMENT_BYTES;
                let known_extent = report.payload_extents.entry(payload_id.into()).or_default();
                *known_extent = extent.max(*known_extent);
                report.corrected_payloads.extend(is_altered.then_some(payload_id));
                metadata.last_delivery = metadata.last_delivery.max(payload_id.into());
                let replaced = self.tables.get_row(TreeKind::Payloads, id)?;
                commit.removed_payload_bytes = replaced.map_or(0, |row| row.len() as u64);
                commit.added_payload_bytes = value.as_ref().map_or(0, |row| row.len() as u64);
                &mut commit.payloads
            }
            SourceTable::Specs => {
                report.spec_ids.insert(id);
                report.corrected_specs.extend(is_altered.then_some(id));
                metadata.last_delivery = metadata.last_delivery.max(id.into());
                &mut commit.specs
            }
            SourceTable::Events => {
                if value.as_ref().is_some_and(|value| decode_event_record(value).is_err()) {
                    report.integrity.events = false;
                    return Ok(());
                }
                metadata.last_event = metadata.last_event.max(id.into());
                &mut commit.events
            }
            _ => return self.write_delivery(table, id, value),
        };
        let size = value.as_ref().map_or(0, Bytes::len);
        rows.push(RowChange { id, value });
        self.stage_commit(commit, size)
    }

    /// A delivery moves between rows as its state changes, and those can be read in any order.
    fn write_delivery(
        &mut self,
        table: SourceTable,
        row_id: u64,
        row: Option<Bytes>,
    ) -> Result<()> {
        let Ok(after) = row.as_deref().map(decode_delivery).transpose() else {
            self.report.integrity.deliveries = false;
            return Ok(());
        };
        let id = parse_ended_row_id(row_id);
        self.metadata.last_delivery = self.metadata.last_delivery.max(id);
        let before = self.find_delivery(id)?;
        let is_superseded = before.as_ref().is_some_and(|before| {
            let is_same_row = match table {
                SourceTable::Pending => before.state.get_end_time().is_none(),
                SourceTable::Ended => build_ended_row_id(before.state.to_proto(), id) == row_id,
                _ => true,
            };
            let is_older = |after: &Delivery| after.history.last_event < before.history.last_event;
            !is_same_row && after.as_ref().is_none_or(is_older)
        });
        if is_superseded {
            return Ok(());
        }
        let mut commit = self.build_commit();
        commit.add_delivery_change(id, &DeliveryChange { before, after }, &mut self.row_buffer);
        self.stage_commit(commit, row.map_or(0, |row| row.len()))
    }

    fn find_delivery(&self, id: DeliveryId) -> Result<Option<Delivery>> {
        let mut rows = self.tables.get_pending(&[id])?;
        rows.append(&mut self.tables.get_ended(vec![id])?);
        Ok(rows.pop().map(|(_, delivery)| delivery))
    }

    pub fn write_record(&mut self, record: KeyValueChange) -> Result<()> {
        let size = record.key.len() + record.value.as_ref().map_or(0, Bytes::len);
        self.stage_commit(Commit { records: vec![record], ..self.build_commit() }, size)
    }

    /// Makes the rows durable.
    pub fn finish(mut self) -> Result<SalvageReport> {
        self.start_checkpoint()?;
        self.tables.finish_checkpoint()?;
        Ok(self.report)
    }

    fn build_commit(&self) -> Commit {
        let CommitState { number, metadata, dead_letter_count } = self.tables.get_state();
        Commit { number, metadata, dead_letter_count, ..Commit::default() }
    }

    fn stage_commit(&mut self, commit: Commit, size: usize) -> Result<()> {
        self.tables.stage_commit(commit, size);
        if self.tables.staged.memory_bytes < CHECKPOINT_BYTES {
            return Ok(());
        }
        self.start_checkpoint()
    }

    fn start_checkpoint(&mut self) -> Result<()> {
        let space = self.directory.get_disk_space();
        let space = space.map_err(|error| to_store_error(&self.directory.path, error))?;
        let staged_bytes = self.tables.count_staged_bytes() as u64;
        let (free_bytes, required_bytes) =
            (space.free_bytes, space.get_default_reserve() / 4 + staged_bytes);
        if free_bytes < required_bytes {
            return Err(StoreError::NoSpaceForCopy { free_bytes, required_bytes });
        }
        self.tables.staged.state.metadata = self.metadata.into();
        self.tables.start_checkpoint()?;
        self.tables.compactor.start_compactions(false, (free_bytes - required_bytes) / 2)
    }
}
