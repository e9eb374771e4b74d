//! Tests of `hookproof audit` through the real binary, with `hookproof send` as the external
//! sender. The Python tests in this directory audit senders that are written in other languages.

mod builtin_sender;
mod crash_recovery;
mod external_sender;
mod managed_sender;
mod report;
mod triggers;
