//! sled has a high cost for each insert, so the rows of consecutive ids share a bucket. A bucket
//! is split into chunks, each keyed by the bucket's number and its own index. The last chunk is
//! never full, which marks the end without another read.

use std::{
    collections::BTreeMap,
    path::Path,
    time::{Duration, Instant},
};

use bytes::Bytes;
use hookproof_proto::limits::{KIB, MIB};
use parking_lot::Mutex;
use prost::Message;
use sled::IVec;

use super::write_batch::{Root, WriteBatch, collect_garbage};
use crate::store::{
    embedded::{
        commit::{CommitState, PayloadUsage, RowChange},
        data_directory::DataDirectory,
        layout::{CHUNK_BYTES, PENDING, ROOT_KEY},
    },
    error::{Result, StoreError},
};

const IDS_PER_BUCKET: u64 = 32;
/// Reads wait while a batch is written, so a checkpoint is split into batches of about this size.
const BATCH_BYTES: usize = 128 * KIB;
const CACHE_BYTES: u64 = 4 * MIB as u64;
const SLED_LOCK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Message)]
struct Bucket {
    #[prost(message, repeated, tag = "1")]
    rows: Vec<RowChange>,
}

pub struct PendingTable {
    db: sled::Db,
    /// Is locked during a batch and a read, so that a read sees all chunks of one version.
    root: Mutex<Root>,
}

fn build_chunk_key(bucket: u64, index: usize) -> Vec<u8> {
    [&[PENDING][..], &bucket.to_be_bytes(), &(index as u16).to_be_bytes()].concat()
}

/// Returns the rows of a bucket, from the concatenation of its chunks.
pub fn decode_bucket(stored: &[u8]) -> Result<BTreeMap<u64, Bytes>> {
    if stored.is_empty() {
        return Ok(BTreeMap::new());
    }
    let encoded = lz4_flex::block::decompress_size_prepended(stored)
        .map_err(|error| StoreError::Damaged(format!("pending deliveries: {error}")))?;
    let rows = Bucket::decode(Bytes::from(encoded))?.rows.into_iter();
    Ok(rows.filter_map(|row| Some((row.id, row.value?))).collect())
}

impl PendingTable {
    /// Recovers sled to its last complete batch.
    pub fn open(directory: &DataDirectory) -> Result<Self> {
        let db = open_database(&directory.path)?;
        let root = match db.get(ROOT_KEY)? {
            Some(root) => Root::decode(&root[..])?,
            None if directory.is_new => Root::for_new_store(),
            None => return Err(StoreError::Damaged("none of its commits can be read".into())),
        };
        root.replay_journal(&db)?;
        Ok(Self { db, root: root.into() })
    }

    pub fn get_root(&self) -> Root {
        self.root.lock().clone()
    }

    /// Returns the rows among `ids` that exist. `ids` must be in ascending order.
    pub fn get_rows(&self, ids: &[u64]) -> Result<Vec<(u64, Bytes)>> {
        let mut rows = Vec::with_capacity(ids.len());
        for ids in ids.chunk_by(|left, right| left / IDS_PER_BUCKET == right / IDS_PER_BUCKET) {
            let mut bucket = decode_bucket(&self.read_chunks(ids[0] / IDS_PER_BUCKET)?.concat())?;
            rows.extend(ids.iter().filter_map(|id| bucket.remove_entry(id)));
        }
        Ok(rows)
    }

    pub fn visit_rows(&self, mut visitor: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        for (index, key) in self.db.scan_prefix([PENDING]).keys().enumerate() {
            let [_, bucket @ .., 0, 0] = &key?[..] else { continue };
            let Ok(bucket) = bucket.try_into().map(u64::from_be_bytes) else { continue };
            // sled evicts pages only after 16,384 accesses, and a scan makes few for each page.
            // Reading each value by its key keeps the pages that await eviction few.
            for (id, row) in decode_bucket(&self.read_chunks(bucket)?.concat())? {
                visitor(id, &row)?;
            }
            if index.is_multiple_of(64) {
                collect_garbage();
            }
        }
        Ok(())
    }

    /// Applies `changes`, and then durably records that the checkpoint of `state` is complete.
    /// `None` removes a row.
    pub fn write_checkpoint(
        &self,
        changes: &BTreeMap<u64, Option<Bytes>>,
        state: CommitState,
        tree_mask: u32,
        payload_usage: PayloadUsage,
    ) -> Result<()> {
        let mut batch = WriteBatch::new(self.get_root());
        let mut changes = changes.iter().peekable();
        while let Some(bucket) = changes.peek().map(|(id, _)| *id / IDS_PER_BUCKET) {
            let chunks = self.read_chunks(bucket)?;
            let mut rows = decode_bucket(&chunks.concat())?;
            while let Some((id, value)) = changes.next_if(|(id, _)| *id / IDS_PER_BUCKET == bucket)
            {
                match value {
                    Some(value) => rows.insert(*id, value.clone()),
                    None => rows.remove(id),
                };
            }
            replace_bucket(&mut batch, bucket, &chunks, rows);
            if batch.byte_count >= BATCH_BYTES {
                batch = WriteBatch::new(self.commit_batch(batch)?);
            }
        }
        let root = &mut batch.root;
        (root.last_commit, root.metadata) = (state.number, state.metadata);
        (root.dead_letter_count, root.tree_mask) = (state.dead_letter_count, tree_mask);
        root.payload_usage = payload_usage;
        self.commit_batch(batch)?;
        self.flush()
    }

    pub fn flush(&self) -> Result<()> {
        self.db.flush()?;
        Ok(())
    }

    fn commit_batch(&self, batch: WriteBatch) -> Result<Root> {
        let mut root = self.root.lock();
        *root = batch.commit(&self.db)?;
        Ok(root.clone())
    }

    fn read_chunks(&self, bucket: u64) -> Result<Vec<IVec>> {
        let _root = self.root.lock();
        let mut chunks: Vec<IVec> = Vec::new();
        while chunks.last().is_none_or(|last| last.len() == CHUNK_BYTES) {
            let Some(chunk) = self.db.get(build_chunk_key(bucket, chunks.len()))? else { break };
            chunks.push(chunk);
        }
        Ok(chunks)
    }
}

fn replace_bucket(
    batch: &mut WriteBatch,
    bucket: u64,
    stored_chunks: &[IVec],
    rows: BTreeMap<u64, Bytes>,
) {
    for (index, chunk) in stored_chunks.iter().enumerate() {
        batch.remove_entry(build_chunk_key(bucket, index), chunk);
    }
    if rows.is_empty() {
        return;
    }
    let rows = rows.into_iter().map(|(id, value)| RowChange { id, value: Some(value) }).collect();
    let value = lz4_flex::block::compress_prepend_size(&Bucket { rows }.encode_to_vec());
    let value = Bytes::from(value);
    for (index, start) in (0..=value.len()).step_by(CHUNK_BYTES).enumerate() {
        let chunk = value.slice(start..value.len().min(start + CHUNK_BYTES));
        batch.put_entry(build_chunk_key(bucket, index), chunk);
    }
}

/// The directory is locked already, but sled's own lock can briefly outlive its previous user.
fn open_database(path: &Path) -> sled::Result<sled::Db> {
    let deadline = Instant::now() + SLED_LOCK_TIMEOUT;
    loop {
        // Without a background flusher, the sender can check for free space before sled writes.
        let config =
            sled::Config::new().path(path).cache_capacity(CACHE_BYTES).flush_every_ms(None);
        match config.open() {
            Err(error)
                if error.to_string().contains("could not acquire lock")
                    && Instant::now() < deadline =>
            {
                collect_garbage();
                std::thread::sleep(Duration::from_millis(5));
            }
            result => return result,
        }
    }
}
