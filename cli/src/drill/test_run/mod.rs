//! A test run: one new object, the operations that checks perform on it, and their log.

mod backoff;
mod clock;
mod delivery;
mod execution;
mod hooks;
mod object;
mod observation;
mod restart;
mod statements;
mod step_log;

pub use self::object::TestRun;
