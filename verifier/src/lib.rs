//! Receives webhooks, responds by script, and evaluates the recorded attempts against a retry
//! policy.
//!
//! A request enters through `http` and is stored in an `inbox`, as the types of `record`.
//! `sender_watcher` adds the followed sender's reports to the same log. `verify` passes a
//! snapshot of one run to the pure `evaluator`, for the gRPC `api` and for the live `page`.
//! `matching` compares the content of requests, and `diagnosis` explains an event's absence.

mod accepted_deliveries;
mod api;
mod config;
mod daemon;
mod diagnosis;
mod earlier_outcome;
mod error;
mod evaluator;
mod http;
mod inbox;
mod json_pointer;
mod matching;
mod memory;
mod metrics;
mod page;
mod record;
mod resync;
mod sender_clock;
mod sender_watcher;
mod state;
mod traces;
mod verify;

pub use self::{
    config::{Config, Limits},
    daemon::{start_observed_verifier, start_verifier},
    error::RequestError,
    evaluator::LastAttempt,
    verify::{Observer, RunObserver},
};
