//! Observes every call to the store, so that other threads can read its health and queue
//! statistics while its own thread is blocked.

mod monitored_store;
mod stall_detector;
mod status;

pub use self::{monitored_store::StoreMonitor, status::StoreStatus};
