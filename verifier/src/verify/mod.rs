//! The async shell around the evaluator: it finds the event, its policy and its run, and
//! evaluates snapshots of that run until the recording is complete.

mod expected_policy;
mod expected_request;
mod find_delivery;
mod handler;
mod hints;
mod latest_run;
mod lookup;
mod observer;
mod recorded_run;
mod response;
mod target;

pub use self::{
    find_delivery::wait_for_inbox_delivery,
    handler::verify_run,
    hints::diagnose_attempt_signature,
    latest_run::select_latest_run,
    observer::{Observer, RunObserver},
    recorded_run::{RunEvaluation, RunRange, list_runs},
    response::build_response,
    target::VerifyTarget,
};
