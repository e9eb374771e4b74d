//! Tests of the real verifier binary, with raw HTTP clients and the real sender.

mod application_deliveries;
mod cluster;
mod default_ids;
mod endpoint_waits;
mod faults;
mod fixture;
mod inboxes;
mod limits;
mod lost_records;
mod matching;
mod memory;
mod original_request;
mod policy_rules;
mod requests;
mod run_selection;
mod sender_gaps;
mod sender_watcher;
mod simulation;
mod soak;
mod traces;
mod unreported_runs;
mod uploads;
mod verify;
