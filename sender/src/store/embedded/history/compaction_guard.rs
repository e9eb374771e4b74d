//! A compaction filter that aborts its compaction at shutdown, and before it fills the disk.

use std::{
    fs::File,
    io::{self, ErrorKind},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use hookproof_proto::limits::KIB;
use lsm_tree::compaction::{CompactionFilter, Factory, ItemAccessor, Verdict, filter::Context};

use crate::store::{embedded::data_directory::DiskSpace, error::StoreError};

/// The free space is checked after this much output. A smaller compaction is never aborted, so a
/// tree whose rows were all removed is compacted on a full disk too.
const CHECK_INTERVAL_BYTES: usize = 128 * KIB;

/// Clones share `is_cancelled` and `min_free_bytes`.
#[derive(Clone)]
pub struct CompactionGuard {
    pub is_cancelled: Arc<AtomicBool>,
    pub min_free_bytes: Arc<AtomicU64>,
    data_directory: Arc<File>,
    unchecked_bytes: usize,
}

impl CompactionGuard {
    pub fn new(data_directory: &Path) -> io::Result<Self> {
        Ok(Self {
            is_cancelled: Arc::default(),
            min_free_bytes: Arc::default(),
            data_directory: File::open(data_directory)?.into(),
            unchecked_bytes: 0,
        })
    }
}

impl Factory for CompactionGuard {
    fn name(&self) -> &str {
        "guard"
    }

    fn make_filter(&self, _: &Context) -> Box<dyn CompactionFilter> {
        Box::new(self.clone())
    }
}

impl CompactionFilter for CompactionGuard {
    fn filter_item(&mut self, item: ItemAccessor<'_>, _: &Context) -> lsm_tree::Result<Verdict> {
        if self.is_cancelled.load(Relaxed) {
            return Err(lsm_tree::Error::Io(ErrorKind::Interrupted.into()));
        }
        let item_bytes = item.key().len() + item.value()?.len();
        self.unchecked_bytes += item_bytes;
        if self.unchecked_bytes >= CHECK_INTERVAL_BYTES {
            self.unchecked_bytes = 0;
            let free_bytes = DiskSpace::from_file(&self.data_directory)?.free_bytes;
            let required_bytes = self.min_free_bytes.load(Relaxed) + item_bytes as u64;
            if free_bytes < required_bytes {
                let error = StoreError::DiskFull { free_bytes, required_bytes };
                return Err(io::Error::other(error).into());
            }
        }
        Ok(Verdict::Keep)
    }
}
