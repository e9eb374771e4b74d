//! The LSM trees, which hold everything but the states of pending deliveries.
//!
//! They are `lsm-tree`, the storage engine of fjall, without fjall's journal and memtables: each
//! checkpoint adds one sorted run to a tree.

mod compaction;
mod compaction_guard;
pub mod key_index;
pub mod manifest;
mod tree;

pub use self::{compaction::Compactor, tree::History};
