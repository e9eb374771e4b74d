//! Starts, signals, clocks and stops a user's programs.

pub mod blocked_signals;
pub mod captured_output;
pub mod clock;
mod clock_variables;
pub mod managed;
pub mod masker;
pub mod secret_forms;
pub mod shell;
pub mod signal_relay;
pub mod signals;
pub mod subreaper;
pub mod supervisor;
