//! The states of the pending deliveries, in sled.

pub mod fsync_shim;
mod pending_table;
mod write_batch;

pub use self::{
    pending_table::{PendingTable, decode_bucket},
    write_batch::{Root, collect_garbage, compute_checksum},
};
