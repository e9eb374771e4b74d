//! Opens, reads and writes the LSM trees.

use std::{
    fs::{self, File},
    io::ErrorKind,
    ops::{Bound, Index},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
};

use hookproof_proto::limits::{KIB, MIB};
use lsm_tree::{
    AbstractTree, AnyTree, Cache, Config, DescriptorTable, Guard, SeqNo, SequenceNumberCounter,
    Slice,
    config::{BlockSizePolicy, CompressionPolicy, FilterPolicy, PartitioningPolicy, PinningPolicy},
    file::TABLES_FOLDER,
};
use parking_lot::Mutex;

use super::{compaction_guard::CompactionGuard, manifest::remove_orphan_tables};
use crate::store::{
    embedded::{
        commit::PayloadUsage,
        data_directory::{classify_io_error, to_store_error},
        layout::TreeKind,
        replacement::remove_directory,
    },
    error::{Result, StoreError},
};

/// The one cache of all trees also holds their indexes and Bloom filters, so it bounds their memory.
const CACHE_BYTES: usize = 16 * MIB;
const MAX_OPEN_TABLE_COUNT: usize = 64;

impl From<lsm_tree::Error> for StoreError {
    fn from(error: lsm_tree::Error) -> Self {
        let lsm_tree::Error::Io(error) = error else {
            return Self::Damaged(format!("a file in history/ is invalid: {error:?}"));
        };
        // `CompactionGuard` reports its own error through the library's.
        let error = match error.downcast::<Self>() {
            Ok(error) => return error,
            Err(error) => error,
        };
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::InvalidData | ErrorKind::NotFound => {
                Self::Damaged(format!("a file in history/ is incomplete: {error}"))
            }
            _ => classify_io_error(&error, format!("cannot read or write the store: {error}")),
        }
    }
}

pub struct History {
    trees: [HistoryTree; TreeKind::ALL.len()],
    pub(super) guard: CompactionGuard,
    pub payload_usage: Mutex<PayloadUsage>,
}

pub struct HistoryTree {
    pub kind: TreeKind,
    data_directory: PathBuf,
    cache: Arc<Cache>,
    descriptors: Arc<DescriptorTable>,
    guard: CompactionGuard,
    /// Is locked while a checkpoint has tables that the manifest does not list yet.
    ingestion_lock: Mutex<()>,
    /// Is created by the first write, because that takes several syncs.
    handle: OnceLock<AnyTree>,
}

impl History {
    /// Opens the trees in `tree_mask`. Any other is the remains of an interrupted checkpoint.
    pub fn open(
        data_directory: &Path,
        tree_mask: u32,
        payload_usage: PayloadUsage,
    ) -> Result<Self> {
        let cache = Arc::new(Cache::with_capacity_bytes(CACHE_BYTES as u64));
        let descriptors = Arc::new(DescriptorTable::new(MAX_OPEN_TABLE_COUNT));
        let guard = CompactionGuard::new(data_directory)
            .map_err(|error| to_store_error(data_directory, error))?;
        let trees = TreeKind::ALL.map(|kind| HistoryTree {
            kind,
            data_directory: data_directory.into(),
            cache: cache.clone(),
            descriptors: descriptors.clone(),
            guard: guard.clone(),
            ingestion_lock: Mutex::default(),
            handle: OnceLock::new(),
        });
        for tree in &trees {
            if tree.kind.is_in(tree_mask) {
                tree.open_handle()?;
            } else {
                remove_directory(&tree.kind.get_path(data_directory))
                    .map_err(|error| to_store_error(data_directory, error))?;
            }
        }
        Ok(Self { trees, guard, payload_usage: payload_usage.into() })
    }

    pub fn get_tree_mask(&self) -> u32 {
        let existing = self.trees.iter().filter(|tree| tree.get_handle().is_some());
        existing.map(|tree| 1 << tree.kind as u32).sum()
    }

    /// Fails every running and later compaction.
    pub fn cancel_compactions(&self) {
        self.guard.is_cancelled.store(true, Relaxed);
    }
}

impl Index<TreeKind> for History {
    type Output = HistoryTree;

    fn index(&self, kind: TreeKind) -> &HistoryTree {
        &self.trees[kind as usize]
    }
}

impl HistoryTree {
    pub(super) fn get_handle(&self) -> Option<&AnyTree> {
        self.handle.get()
    }

    fn open_handle(&self) -> Result<&AnyTree> {
        let (path, seqno) =
            (self.kind.get_path(&self.data_directory), SequenceNumberCounter::new(1));
        let mut config = Config::new(&path, seqno.clone(), SequenceNumberCounter::default())
            .data_block_compression_policy(CompressionPolicy::all(self.kind.get_compression()))
            .use_cache(self.cache.clone())
            .use_descriptor_table(Some(self.descriptors.clone()))
            .index_block_pinning_policy(PinningPolicy::disabled())
            .filter_block_pinning_policy(PinningPolicy::disabled())
            .index_block_partitioning_policy(PartitioningPolicy::new([false, false, true]))
            .filter_block_partitioning_policy(PartitioningPolicy::new([false, false, true]))
            .with_compaction_filter_factory(Some(Arc::new(self.guard.clone())));
        if let TreeKind::Events | TreeKind::Specs | TreeKind::Payloads = self.kind {
            // These are read by ids that exist, and mostly in order.
            config = config
                .filter_policy(FilterPolicy::disabled())
                .data_block_size_policy(BlockSizePolicy::all(16 * KIB as u32));
        }
        let tree = config.open()?;
        seqno.fetch_max(tree.get_highest_seqno().unwrap_or(0) + 1);
        Ok(self.handle.get_or_init(|| tree))
    }

    fn create_handle(&self) -> Result<&AnyTree> {
        let path = self.kind.get_path(&self.data_directory);
        fs::create_dir_all(&path).map_err(|error| to_store_error(&self.data_directory, error))?;
        path.ancestors().skip(1).take(2).try_for_each(|parent| self.sync_directory(parent))?;
        self.open_handle()
    }

    /// Runs `compact`, and deletes its partial output if it fails. Only one thread may call this
    /// at a time.
    pub(super) fn compact_with(
        &self,
        compact: impl FnOnce(&AnyTree) -> lsm_tree::Result<()>,
    ) -> Result<()> {
        let Some(tree) = self.get_handle() else { return Ok(()) };
        // An unlisted table with a lower id was replaced earlier, and a read can still be using it.
        let first_output_id = tree.next_table_id();
        let Err(error) = compact(tree) else { return Ok(()) };
        let _lock = self.ingestion_lock.lock();
        remove_orphan_tables(&self.kind.get_path(&self.data_directory), first_output_id)
            .map_err(|error| to_store_error(&self.data_directory, error))?;
        Err(error.into())
    }

    /// Makes the deletion of compacted tables durable.
    pub(super) fn sync_deletions(&self) -> Result<()> {
        let path = self.kind.get_path(&self.data_directory).join(TABLES_FOLDER);
        self.get_handle().map_or(Ok(()), |_| self.sync_directory(&path))
    }

    fn sync_directory(&self, path: &Path) -> Result<()> {
        let result = File::open(path).and_then(|directory| directory.sync_all());
        result.map_err(|error| to_store_error(&self.data_directory, error))
    }

    pub fn get_value(&self, key: &[u8]) -> Result<Option<Slice>> {
        let Some(tree) = self.get_handle() else { return Ok(None) };
        Ok(tree.get(key, SeqNo::MAX)?)
    }

    pub fn scan_range(
        &self,
        range: (Bound<&[u8]>, Bound<&[u8]>),
    ) -> impl Iterator<Item = Result<(Slice, Slice)>> + use<> {
        let entries = self.get_handle().map(|tree| tree.range::<&[u8], _>(range, SeqNo::MAX, None));
        entries.into_iter().flatten().map(|entry| Ok(entry.into_inner()?))
    }

    /// Makes `changes` durable atomically. They must be in ascending order of key, and `None`
    /// removes a key. Only one thread may call this at a time.
    pub fn write_changes(
        &self,
        changes: impl Iterator<Item = Result<(Slice, Option<Slice>)>>,
    ) -> Result<()> {
        let mut changes = changes.peekable();
        if changes.peek().is_none() {
            return Ok(());
        }
        let tree = self.get_handle().map_or_else(|| self.create_handle(), Ok)?;
        let _lock = self.ingestion_lock.lock();
        let mut ingestion = tree.ingestion()?;
        for change in changes {
            match change? {
                (key, Some(value)) => ingestion.write(key, value)?,
                (key, None) => ingestion.write_tombstone(key)?,
            }
        }
        ingestion.finish()?;
        // No read needs an earlier version, and an ingestion does not delete their files.
        let path = self.kind.get_path(&self.data_directory);
        Ok(tree.get_version_history_lock().maintenance(&path, SeqNo::MAX)?)
    }
}
