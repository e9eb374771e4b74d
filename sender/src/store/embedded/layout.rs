//! The names, keys and sizes that determine where data is stored.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use hookproof_proto::{limits::KIB, v1::State};
use lsm_tree::CompressionType;

use crate::domain::ids::DeliveryId;

/// The name of the first file of the write-ahead log, and the prefix of the others.
pub const WAL_FILE: &str = "wal";
pub const FORMAT_FILE: &str = "FORMAT";
/// The running sender locks this file, and writes the number of the last acknowledged commit to it.
pub const LOCK_FILE: &str = "LOCK";
pub const HISTORY_DIRECTORY: &str = "history";

// The first byte of a sled key identifies its table.
pub const PENDING: u8 = b'b';
pub const JOURNAL: u8 = b'v';
pub const ROOT_KEY: &[u8] = b"w";

/// The maximum size of a sled value. sled moves a large node to a blob file, which it never
/// syncs, and values of this size keep every node below that threshold.
pub const CHUNK_BYTES: usize = 4096;

/// A payload is stored as rows of this size, numbered from its id shifted left by `SEGMENT_BITS`.
pub const SEGMENT_BYTES: usize = 16 * KIB;
pub const SEGMENT_BITS: u32 = 16;
pub const MAX_PAYLOAD_BYTES: usize = SEGMENT_BYTES << SEGMENT_BITS;

pub const ENDED_STATES: [State; 3] = [State::Delivered, State::DeadLettered, State::Cancelled];
/// The bits of a row id from this one up are the row's partition, which only `Ended` uses.
pub const PARTITION_SHIFT: u32 = 60;

/// The LSM trees. The keys of the first `NUMBERED_TREE_COUNT` are big-endian row ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TreeKind {
    /// The ended deliveries, under `build_ended_row_id`, which makes it the index by state too.
    Ended,
    Events,
    Specs,
    Payloads,
    Records,
    /// The index of all deliveries by deduplication key.
    Keys,
}

pub const NUMBERED_TREE_COUNT: usize = 4;

impl TreeKind {
    pub const ALL: [Self; 6] =
        [Self::Ended, Self::Events, Self::Specs, Self::Payloads, Self::Records, Self::Keys];

    pub fn get_path(self, data_directory: &Path) -> PathBuf {
        let name = match self {
            Self::Ended => "ended",
            Self::Events => "events",
            Self::Specs => "specs",
            Self::Payloads => "payloads",
            Self::Records => "records",
            Self::Keys => "keys",
        };
        data_directory.join(HISTORY_DIRECTORY).join(name)
    }

    pub fn get_compression(self) -> CompressionType {
        // Hashes do not compress.
        if self == Self::Keys { CompressionType::None } else { CompressionType::Lz4 }
    }

    /// Returns whether this tree's bit is set in `tree_mask`.
    pub fn is_in(self, tree_mask: u32) -> bool {
        tree_mask & 1 << self as u32 != 0
    }
}

pub fn build_ended_row_id(state: State, id: DeliveryId) -> u64 {
    (state as u64) << PARTITION_SHIFT | id.0
}

pub fn parse_ended_row_id(row_id: u64) -> DeliveryId {
    DeliveryId(row_id % (1 << PARTITION_SHIFT))
}

pub fn is_sled_file(name: &OsStr) -> bool {
    name == "db" || name == "conf" || name.as_encoded_bytes().starts_with(b"snap.")
}

pub fn is_wal_file(name: &OsStr) -> bool {
    let Some(suffix) = name.to_str().and_then(|name| name.strip_prefix(WAL_FILE)) else {
        return false;
    };
    suffix.is_empty() || suffix.strip_prefix('-').is_some_and(|index| index.parse::<u32>().is_ok())
}

/// Returns whether `name` is an entry of the data directory that contains rows.
pub fn is_store_file(name: &OsStr) -> bool {
    is_sled_file(name) || is_wal_file(name) || name == HISTORY_DIRECTORY
}
