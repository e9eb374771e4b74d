//! Storage. A store keeps rows and serves a few indexed queries; `repository` makes every decision.

pub mod backup;
mod changes;
pub mod embedded;
pub mod encryption;
mod error;
pub mod format;
mod interface;
pub mod monitor;
pub mod postgres;
mod read_batch;
mod salvage_report;

pub use self::{
    changes::{Changes, DeliveryChange, PayloadChange},
    error::{Result, StoreError},
    interface::{QueueRange, Store},
    read_batch::ReadBatch,
    salvage_report::SalvageReport,
};
