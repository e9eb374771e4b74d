//! Reads a store's files without opening sled or the LSM trees, and without modifying them.
//!
//! sled's recovery skips or erases whatever follows damage, and reports nothing. It therefore runs
//! only on files that `inspection` has found intact. From any others, and from a store of format 1,
//! `copy` writes the readable rows to a new store.

mod copy;
mod format_1;
mod format_1_keys;
mod history;
mod inspection;
mod node;
mod page_table;
mod segment;
mod table_writer;
mod tree;

pub use self::inspection::Inspection;
