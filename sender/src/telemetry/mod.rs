//! Logs, metrics and traces. Each run of a delivery is one trace.
//!
//! A retry delay can last for days and outlive the process, so spans are never held open. Their
//! ids are derived from the delivery, and an exporter builds them from the log and stores its
//! position. A crash therefore loses no span, and a slow collector delays no attempt.

mod exporter;
mod gauges;
mod metrics;
mod span_context;
mod spans;
mod tracer;

pub use self::{
    exporter::export_spans, gauges::register_gauges, metrics::CommitRecorder,
    span_context::derive_attempt_context, tracer::Tracer,
};
