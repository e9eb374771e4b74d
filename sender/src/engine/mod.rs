//! The single thread that writes to the store, and the handle through which other tasks reach it.
//! Work that arrives during one commit is grouped into the next.

pub mod backup;
mod command;
mod deferred_payloads;
mod handle;
pub mod key_rotation;
pub mod maintenance;
mod reader;
mod slow_results;
mod worker;

pub use self::{
    command::{EngineError, WriteHint},
    handle::Engine,
    reader::ReadRepositories,
    worker::{EngineOutputs, RepairStore},
};
