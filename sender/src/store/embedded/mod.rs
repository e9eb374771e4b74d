//! The default store: one directory, used by one sender.
//!
//! A commit becomes durable in the write-ahead log, and is then staged in memory. A checkpoint
//! writes the staged rows to `pending`, which is sled, and to the LSM trees of `history`.

mod bit_error;
mod commit;
mod data_directory;
mod embedded_store;
mod history;
mod index;
mod layout;
mod pending;
mod replacement;
mod salvage;
#[cfg(test)]
mod space_tests;
mod staged_rows;
mod tables;
#[cfg(test)]
mod tests;
mod wal;

pub use self::{
    data_directory::{DataDirectory, DiskSpace},
    embedded_store::EmbeddedStore,
    layout::MAX_PAYLOAD_BYTES,
    replacement::OriginalFiles,
    salvage::Inspection,
};
