//! Stores the traces that arrive by OTLP, and returns them by trace, delivery or event id.

mod ids;
mod otlp;
mod store;
mod waterfall;

pub use self::{otlp::ingest_export, store::TraceStore};
