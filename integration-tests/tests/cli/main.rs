//! Tests of the real `hookproof` binary, and of the Rust kit.

mod client;
mod contract_files;
mod deliveries;
mod event_ids;
mod inboxes;
mod kit;
mod kit_application;
mod kit_records;
mod masking;
mod original_request;
mod published_events;
mod real_receivers;
mod report_files;
mod signatures;
mod signing_validation;
mod up;
mod up_signals;
