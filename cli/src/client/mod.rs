//! Starts the daemons in this process, wraps the calls that take several requests, and formats
//! the errors of calls.

pub mod attempt_pages;
pub mod call_error;
pub mod embedded;
pub mod traces;
