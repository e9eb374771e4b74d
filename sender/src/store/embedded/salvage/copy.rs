//! Writes the readable rows of a store to the tables of a new one.

use bytes::Bytes;

use super::{
    history::{SalvagedItem, TreeSalvage},
    inspection::Inspection,
    table_writer::{SourceTable, TableWriter},
    tree::join_chunks,
};
use crate::store::{
    embedded::{
        commit::{Commit, CommitState, RowChange},
        data_directory::DataDirectory,
        layout::{PENDING, TreeKind},
        pending::decode_bucket,
        tables::{Tables, parse_row_id},
        wal::LoggedCommit,
    },
    error::Result,
    format::{KeyValueChange, keys::ENDPOINT_PREFIX},
    salvage_report::SalvageReport,
};

impl Inspection {
    /// Fills `tables`, which belong to the new store in `directory`.
    pub(in crate::store::embedded) fn copy_rows(
        &self,
        tables: &mut Tables,
        directory: &DataDirectory,
    ) -> Result<SalvageReport> {
        let metadata = (self.commits.last().map(|logged| logged.commit.metadata))
            .or(self.root.as_ref().map(|root| root.metadata))
            .unwrap_or(tables.get_state().metadata);
        // The new store continues the numbering, so the count in the lock file stays valid.
        let state = CommitState { number: self.expected_commit, metadata, dead_letter_count: 0 };
        let mut writer = TableWriter::new(tables, directory, state, self.integrity);
        if self.has_format_1_layout {
            self.copy_format_1_tables(&mut writer)?;
        }
        for tree in &self.trees {
            self.copy_tree(tree, &mut writer)?;
        }
        self.visit_chunked_values(PENDING, |_, chunks| {
            let mut rows = decode_bucket(&join_chunks(chunks)).unwrap_or_default().into_iter();
            rows.try_for_each(|(id, row)| {
                writer.write_row(SourceTable::Pending, id, Some(row), false)
            })
        })?;
        for logged in &self.commits {
            self.copy_commit(logged, &mut writer)?;
        }
        writer.finish()
    }

    fn copy_tree(&self, tree: &TreeSalvage, writer: &mut TableWriter<'_>) -> Result<()> {
        let source = match tree.kind {
            TreeKind::Ended => SourceTable::Ended,
            TreeKind::Events => SourceTable::Events,
            TreeKind::Specs => SourceTable::Specs,
            TreeKind::Payloads => SourceTable::Payloads,
            TreeKind::Records => return self.copy_record_tree(tree, writer),
            TreeKind::Keys => return Ok(()),
        };
        tree.visit_items(|item| match item {
            SalvagedItem::Change(key, value) => {
                let value = value.map(Bytes::copy_from_slice);
                writer.write_row(source, parse_row_id(key)?, value, false)
            }
            SalvagedItem::Gap { .. } => Ok(()),
        })
    }

    /// An endpoint may be stale if a newer table has a gap at its key.
    fn copy_record_tree(&self, tree: &TreeSalvage, writer: &mut TableWriter<'_>) -> Result<()> {
        let is_order_known = self.has_all_commits && tree.has_manifest;
        let mut endpoint_keys = Vec::new();
        tree.visit_items(|item| {
            let stale_keys = &mut writer.report.possibly_stale_records;
            match item {
                SalvagedItem::Change(key, value) => {
                    if key.starts_with(ENDPOINT_PREFIX) {
                        endpoint_keys.push(key.to_vec());
                        if is_order_known {
                            stale_keys.remove(key);
                        } else {
                            stale_keys.insert(key.into());
                        }
                    }
                    let value = value.map(Bytes::copy_from_slice);
                    writer.write_record(KeyValueChange { key: key.into(), value })
                }
                SalvagedItem::Gap { after, before } => {
                    let is_in_gap = |key: &&Vec<u8>| {
                        *after < key[..] && before.is_none_or(|end| key[..] < *end)
                    };
                    stale_keys.extend(endpoint_keys.iter().filter(is_in_gap).cloned());
                    Ok(())
                }
            }
        })
    }

    fn copy_commit(&self, logged: &LoggedCommit, writer: &mut TableWriter<'_>) -> Result<()> {
        let Commit { pending, ended, specs, payloads, events, records, .. } = &logged.commit;
        let pending_table = if self.has_format_1_layout {
            SourceTable::AllDeliveries
        } else {
            SourceTable::Pending
        };
        for (table, rows) in [
            (SourceTable::Payloads, payloads),
            (SourceTable::Specs, specs),
            (SourceTable::Events, events),
            (pending_table, pending),
            (SourceTable::Ended, ended),
        ] {
            for RowChange { id, value } in rows {
                let is_altered = value.as_ref().is_some_and(|value| logged.is_corrected_in(value));
                writer.write_row(table, *id, value.clone(), is_altered)?;
            }
        }
        records.iter().try_for_each(|KeyValueChange { key, value }| {
            writer.write_record(KeyValueChange { key: key.clone(), value: value.clone() })
        })
    }
}
