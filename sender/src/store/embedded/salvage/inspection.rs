//! Checks a store's files against the checksums and the commit count that they carry.

use std::{collections::BTreeMap, io, mem};

use prost::Message;

use super::{
    format_1_keys::{self, DELIVERIES, EVENTS, PAYLOADS, RECORDS, SPECS},
    history::{TreeSalvage, is_history_intact},
    page_table::{PageTable, ReplayEnd},
    tree::{Entries, Entry, Leaf},
};
use crate::store::{
    embedded::{
        commit::Commit,
        data_directory::{DataDirectory, to_store_error},
        layout::{CHUNK_BYTES, HISTORY_DIRECTORY, PENDING, ROOT_KEY, TreeKind},
        pending::{Root, compute_checksum},
        wal::{LoggedCommit, WalScan, read_commits},
    },
    error::{Result, StoreError},
    format::KeyValueChange,
    salvage_report::TableIntegrity,
};

pub struct Inspection {
    pub(super) pages: PageTable,
    pub(super) leaves: Vec<Leaf>,
    pub(super) root: Option<Root>,
    /// The changes of the root's batch, which a crash may have left unapplied.
    journal: Vec<KeyValueChange>,
    /// The commits of the write-ahead log that follow the root, in ascending order.
    pub(super) commits: Vec<LoggedCommit>,
    /// The number of the newest commit that is known to have been durable.
    pub(in crate::store::embedded) expected_commit: u64,
    /// Whether every commit up to `expected_commit` is in a checkpoint or in the write-ahead log.
    pub has_all_commits: bool,
    pub integrity: TableIntegrity,
    /// Whether every table is in sled.
    pub(in crate::store::embedded) has_format_1_layout: bool,
    /// What is readable in each LSM tree. Only `from_damaged` fills this.
    pub(super) trees: Vec<TreeSalvage>,
}

impl Inspection {
    /// Fails with `Damaged` unless recovery will find every commit, and every row that is in sled.
    pub(in crate::store::embedded) fn from_intact(directory: &DataDirectory) -> Result<Self> {
        let inspection = Self::new(directory, ReplayEnd::FirstDefect)?;
        let is_intact = inspection.integrity == TableIntegrity::ALL_INTACT
            && !inspection.pages.is_truncated()
            && !inspection.pages.has_defect_in_live_segment()
            && inspection.commits.iter().all(|logged| logged.corrected_frame.is_none())
            && is_history_intact(&directory.path, inspection.get_tree_mask());
        if !is_intact {
            return Err(StoreError::Damaged("its files do not match their checksums".into()));
        }
        Ok(inspection)
    }

    /// Finds all that is readable, with single flipped bits corrected.
    pub fn from_damaged(directory: &DataDirectory) -> Result<Self> {
        let mut inspection = Self::new(directory, ReplayEnd::FirstUncorrectableDefect)?;
        if !inspection.has_all_commits {
            inspection = Self::new(directory, ReplayEnd::EndOfLog)?;
        }
        for kind in TreeKind::ALL {
            // If commits are missing, the root can be older than the tree.
            let may_exist = !inspection.has_all_commits && kind.get_path(&directory.path).exists();
            if !kind.is_in(inspection.get_tree_mask()) && !may_exist {
                continue;
            }
            let tree = TreeSalvage::from_files(kind, &directory.path);
            let integrity = &mut inspection.integrity;
            match kind {
                TreeKind::Ended => integrity.deliveries &= tree.is_complete,
                TreeKind::Events => integrity.events &= tree.is_complete,
                TreeKind::Specs => integrity.specs &= tree.is_complete,
                TreeKind::Payloads => integrity.payloads &= tree.is_complete,
                TreeKind::Records => integrity.records &= tree.has_all_source_records()?,
                // The copy derives this index from the deliveries.
                TreeKind::Keys => {}
            }
            inspection.trees.push(tree);
        }
        Ok(inspection)
    }

    /// Returns the number of damaged ranges in the files.
    pub fn count_defects(&self) -> usize {
        let corrected = self.commits.iter().filter(|logged| logged.corrected_frame.is_some());
        let tree_defect_count: usize = self.trees.iter().map(|tree| tree.defect_count).sum();
        self.pages.defects.len() + corrected.count() + tree_defect_count
    }

    /// Returns the commits that follow the last checkpoint, in ascending order.
    pub(in crate::store::embedded) fn into_commits(self) -> Vec<Commit> {
        self.commits.into_iter().map(|logged| logged.commit).collect()
    }

    fn get_tree_mask(&self) -> u32 {
        self.root.as_ref().map_or(0, |root| root.tree_mask)
    }

    fn new(directory: &DataDirectory, end: ReplayEnd) -> Result<Self> {
        let to_error = |error| to_store_error(&directory.path, error);
        let pages = PageTable::from_log(&directory.path, end).map_err(to_error)?;
        let mut inspection = Self {
            leaves: pages.list_leaves(),
            pages,
            root: None,
            journal: Vec::new(),
            commits: Vec::new(),
            expected_commit: directory.read_acknowledged_commit(),
            has_all_commits: false,
            integrity: TableIntegrity::default(),
            has_format_1_layout: false,
            trees: Vec::new(),
        };
        inspection.read_root(directory).map_err(to_error)?;
        let scan = if end == ReplayEnd::EndOfLog { WalScan::WholeFile } else { WalScan::Frames };
        let checkpointed_commit = inspection.root.as_ref().map_or(0, |root| root.last_commit);
        let commits = read_commits(&directory.path, scan, checkpointed_commit).map_err(to_error)?;
        inspection.add_commits(commits, checkpointed_commit);
        if inspection.has_all_commits && !inspection.has_format_1_layout {
            let deliveries = inspection.is_table_intact(PENDING)?;
            inspection.integrity = TableIntegrity { deliveries, ..TableIntegrity::ALL_INTACT };
        } else if inspection.has_all_commits {
            inspection.integrity = TableIntegrity {
                deliveries: inspection.is_table_intact(DELIVERIES)?,
                specs: inspection.is_table_intact(SPECS)?,
                payloads: inspection.is_table_intact(PAYLOADS)?,
                events: inspection.is_table_intact(EVENTS)?,
                records: inspection.is_table_intact(RECORDS)?,
            };
        }
        Ok(inspection)
    }

    fn read_root(&mut self, directory: &DataDirectory) -> io::Result<()> {
        // The roots of both formats and the journal have the highest keys.
        let mut entries = Entries::new();
        for leaf in self.leaves.iter().filter(|leaf| !leaf.is_below(format_1_keys::ROOT_KEY)) {
            entries.append(&mut self.pages.read_leaf(leaf)?);
        }
        self.has_format_1_layout = entries.contains_key(format_1_keys::ROOT_KEY)
            || !(entries.contains_key(ROOT_KEY) || directory.path.join(HISTORY_DIRECTORY).exists());
        let root = entries.get(format_1_keys::ROOT_KEY).or(entries.get(ROOT_KEY));
        self.root = root.and_then(|entry| Root::decode(entry.value.clone()).ok());
        if let Some(root) = &self.root {
            let journal = root.read_journal(|key| Ok(entries.get(key).map(|entry| &entry.value)));
            self.journal = journal.unwrap_or_default();
        }
        Ok(())
    }

    fn add_commits(&mut self, mut commits: Vec<LoggedCommit>, checkpointed_commit: u64) {
        // Without a count of commits, a truncated file is the only sign that some are missing.
        let may_lack_commits = self.expected_commit == 0 && self.pages.is_truncated();
        // A torn frame can resemble a correctable one, so a corrected frame is no evidence.
        let intact_commits = commits.iter().filter(|logged| logged.corrected_frame.is_none());
        self.expected_commit = intact_commits
            .map(|logged| logged.commit.number)
            .fold(self.expected_commit.max(checkpointed_commit), u64::max);
        // The last commit of each number is kept, which must be the intact one if there is any.
        commits.sort_by_key(|logged| logged.corrected_frame.is_none());
        let mut by_number: BTreeMap<_, _> =
            commits.into_iter().map(|logged| (logged.commit.number, logged)).collect();
        by_number
            .retain(|number, _| (checkpointed_commit + 1..=self.expected_commit).contains(number));
        self.commits = by_number.into_values().collect();
        self.has_all_commits = self.root.is_some()
            && !may_lack_commits
            && checkpointed_commit + self.commits.len() as u64 == self.expected_commit;
    }

    fn is_table_intact(&self, table: u8) -> Result<bool> {
        let mut sum = 0u64;
        self.visit_table(table, |key, entry| {
            sum = sum.wrapping_add(compute_checksum(&key, &entry.value).into());
            Ok(())
        })?;
        let expected = self.root.as_ref().and_then(|root| root.table_checksums.get(&table.into()));
        Ok(sum == expected.copied().unwrap_or_default())
    }

    /// Calls `visitor` with the key and the chunks of each complete value of `table`. A chunk's key
    /// ends in its index, and the last chunk is never full.
    pub(super) fn visit_chunked_values(
        &self,
        table: u8,
        mut visitor: impl FnMut(&[u8], &[Entry]) -> Result<()>,
    ) -> Result<()> {
        let (mut value_key, mut chunks) = (Vec::new(), Vec::new());
        self.visit_table(table, |key, entry| {
            let Some((key, index)) = key[1..].split_last_chunk() else { return Ok(()) };
            let index = usize::from(u16::from_be_bytes(*index));
            if index == 0 {
                value_key = key.into();
                chunks.clear();
            } else if key != value_key || index != chunks.len() {
                return Ok(());
            }
            let is_last = entry.value.len() < CHUNK_BYTES;
            chunks.push(entry);
            if is_last { visitor(key, &mem::take(&mut chunks)) } else { Ok(()) }
        })
    }

    /// Calls `visitor` for each entry that `table` has after recovery, in order of key.
    pub(super) fn visit_table(
        &self,
        table: u8,
        mut visitor: impl FnMut(Vec<u8>, Entry) -> Result<()>,
    ) -> Result<()> {
        let mut end_key = vec![table + 1];
        // If commits are missing, the root may be older than blocks that were committed.
        if let Some(root) = self.root.as_ref().filter(|_| self.has_all_commits)
            && let Some(key) =
                format_1_keys::find_first_uncommitted_key(table, root.metadata.into())
        {
            end_key = key.into();
        }
        let mut journal = self.journal.iter().peekable();
        for leaf in self.leaves.iter().filter(|leaf| leaf.overlaps_table(table)) {
            let mut entries = self.pages.read_leaf(leaf).map_err(sled::Error::Io)?;
            while let Some(change) = journal.next_if(|change| !leaf.is_below(&change.key)) {
                let Some(value) = change.value.clone() else {
                    entries.remove(&change.key);
                    continue;
                };
                // A stored copy with the same value keeps the record of its correction.
                if entries.get(&change.key).is_none_or(|stored| stored.value != value) {
                    let entry = Entry { value, lsn: u64::MAX, ..Entry::default() };
                    entries.insert(change.key.clone(), entry);
                }
            }
            for (key, entry) in entries {
                if key.first() == Some(&table) && key < end_key {
                    visitor(key, entry)?;
                }
            }
        }
        Ok(())
    }
}
