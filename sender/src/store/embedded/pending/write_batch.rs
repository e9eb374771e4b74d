//! A batch of writes to sled, made atomic without a sync.
//!
//! sled's own batches sync three times and free no memory until they end. However, sled recovers
//! its log in order, so plain inserts are sufficient if they are made in this order:
//!
//! 1. The journal, which lists the changes.
//! 2. The root. This is the commit point.
//! 3. The changes in the journal. Recovery applies them again.

use std::{collections::BTreeMap, io::ErrorKind};

use bytes::Bytes;
use prost::Message;
use sled::Tree;

use crate::store::{
    embedded::{
        commit::{CommitState, PayloadUsage},
        layout::{CHUNK_BYTES, JOURNAL, ROOT_KEY},
    },
    error::{Result, StoreError},
    format::{KeyValueChange, MetadataRecord, generate_metadata},
};

impl From<sled::Error> for StoreError {
    fn from(error: sled::Error) -> Self {
        match error {
            sled::Error::Io(error)
                if !matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::InvalidData) =>
            {
                Self::Failed(format!("cannot read or write the store: {error}"))
            }
            error => Self::Damaged(error.to_string()),
        }
    }
}

pub fn compute_checksum(key: &[u8], value: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(value);
    hasher.finalize()
}

/// sled frees replaced pages only when its epoch advances, which a busy writer must force.
pub fn collect_garbage() {
    for _ in 0..64 {
        crossbeam_epoch::pin().flush();
    }
}

/// Describes the last complete checkpoint, and the last complete batch.
#[derive(Clone, Message)]
pub struct Root {
    #[prost(message, required, tag = "1")]
    pub metadata: MetadataRecord,
    #[prost(uint64, tag = "2")]
    pub last_commit: u64,
    /// For each table, the wrapping sum of the checksums of its entries.
    #[prost(btree_map = "uint32, fixed64", tag = "3")]
    pub table_checksums: BTreeMap<u32, u64>,
    #[prost(uint32, tag = "4")]
    journal_chunk_count: u32,
    #[prost(fixed32, tag = "5")]
    journal_checksum: u32,
    #[prost(uint64, tag = "6")]
    pub dead_letter_count: u64,
    /// The bit of each `TreeKind` that exists.
    #[prost(uint32, tag = "7")]
    pub tree_mask: u32,
    /// Makes each root differ from the previous one, since sled skips the insert of an equal value.
    #[prost(uint64, tag = "8")]
    batch_count: u64,
    #[prost(message, required, tag = "9")]
    pub payload_usage: PayloadUsage,
}

#[derive(Message)]
struct Journal {
    #[prost(message, repeated, tag = "1")]
    changes: Vec<KeyValueChange>,
}

fn build_journal_key(index: u32) -> Vec<u8> {
    [&[JOURNAL][..], &index.to_be_bytes()].concat()
}

impl Root {
    pub fn for_new_store() -> Self {
        Self { metadata: generate_metadata(), ..Self::default() }
    }

    /// Returns the changes of this batch's journal, or none if the batch is known to be complete.
    pub fn read_journal<T: AsRef<[u8]>>(
        &self,
        mut get_entry: impl FnMut(&[u8]) -> Result<Option<T>>,
    ) -> Result<Vec<KeyValueChange>> {
        let mut journal = Vec::new();
        for index in 0..self.journal_chunk_count {
            let chunk = get_entry(&build_journal_key(index))?;
            journal.extend_from_slice(chunk.as_ref().map_or(&[], T::as_ref));
        }
        // A mismatch means that the next batch overwrote the journal, so this one was complete.
        if compute_checksum(&self.last_commit.to_be_bytes(), &journal) != self.journal_checksum {
            return Ok(Vec::new());
        }
        Ok(Journal::decode(Bytes::from(journal))?.changes)
    }

    /// Applies this batch's journal again, in case a crash interrupted the batch.
    pub fn replay_journal(&self, tree: &Tree) -> Result<()> {
        apply_changes(tree, &self.read_journal(|key| Ok(tree.get(key)?))?)
    }

    pub fn get_state(&self) -> CommitState {
        let Self { last_commit: number, metadata, dead_letter_count, .. } = *self;
        CommitState { number, metadata, dead_letter_count }
    }
}

pub struct WriteBatch {
    /// The root that the batch will write.
    pub root: Root,
    changes: BTreeMap<Vec<u8>, Option<Bytes>>,
    pub byte_count: usize,
}

impl WriteBatch {
    pub fn new(root: Root) -> Self {
        Self { root, changes: BTreeMap::new(), byte_count: 0 }
    }

    pub fn put_entry(&mut self, key: Vec<u8>, value: Bytes) {
        debug_assert!(value.len() <= CHUNK_BYTES);
        self.update_table_checksum(&key, compute_checksum(&key, &value).into());
        self.byte_count += value.len();
        self.changes.insert(key, Some(value));
    }

    pub fn remove_entry(&mut self, key: Vec<u8>, stored_value: &[u8]) {
        let checksum = compute_checksum(&key, stored_value);
        self.update_table_checksum(&key, u64::from(checksum).wrapping_neg());
        self.byte_count += stored_value.len();
        self.changes.insert(key, None);
    }

    /// Returns the new root.
    pub fn commit(self, tree: &Tree) -> Result<Root> {
        let Self { mut root, changes, .. } = self;
        let changes = changes.into_iter().map(|(key, value)| KeyValueChange { key, value });
        let journal = Journal { changes: changes.collect() };
        let encoded = journal.encode_to_vec();
        let journal_chunk_count = encoded.len().div_ceil(CHUNK_BYTES) as u32;
        // The indexes past the new journal's end remove the rest of the previous journal.
        let mut chunks = encoded.chunks(CHUNK_BYTES);
        for index in 0..journal_chunk_count.max(root.journal_chunk_count) {
            write_entry(tree, &build_journal_key(index), chunks.next())?;
        }
        root.batch_count += 1;
        root.journal_chunk_count = journal_chunk_count;
        root.journal_checksum = compute_checksum(&root.last_commit.to_be_bytes(), &encoded);
        tree.insert(ROOT_KEY, root.encode_to_vec())?;
        apply_changes(tree, &journal.changes)?;
        collect_garbage();
        Ok(root)
    }

    fn update_table_checksum(&mut self, key: &[u8], amount: u64) {
        let sum = self.root.table_checksums.entry(key[0].into()).or_default();
        *sum = sum.wrapping_add(amount);
    }
}

fn apply_changes(tree: &Tree, changes: &[KeyValueChange]) -> Result<()> {
    changes.iter().try_for_each(|change| write_entry(tree, &change.key, change.value.as_deref()))
}

fn write_entry(tree: &Tree, key: &[u8], value: Option<&[u8]>) -> Result<()> {
    match value {
        Some(value) => tree.insert(key, value)?,
        None => tree.remove(key)?,
    };
    Ok(())
}
