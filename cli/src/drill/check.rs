//! The definition of a check.

use futures_util::future::LocalBoxFuture;

use super::{context::CheckContext, error::CheckResult, file::Case};

#[derive(Clone, Copy)]
pub struct Check<'a> {
    pub name: &'a str,
    pub stage: Stage,
    /// The usual fix. It is reported with each finding that has no advice of its own.
    pub advice: &'static str,
    pub procedure: Procedure<'a>,
}

/// When a check runs. The stages run in this order, and only `Concurrent` checks overlap.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// Records the `Baseline`. If no event is applied, all other checks are skipped.
    Baseline,
    /// Tests that objects do not affect each other, which concurrent checks depend on.
    Isolation,
    Concurrent,
    /// For a check that measures time, or runs a hook that may affect the whole receiver.
    Exclusive,
    /// Late, so that a receiver that fails to restart affects few other checks.
    Restart,
    /// For a check that advances the virtual clock, which would expire the timeouts of others.
    Clock,
    /// Reads what the receiver printed during all other checks.
    Output,
}

#[derive(Clone, Copy)]
pub enum Procedure<'a> {
    BuiltIn(for<'c> fn(&'c CheckContext<'c>) -> LocalBoxFuture<'c, CheckResult>),
    /// One of the file's `[[cases]]`.
    Case(&'a Case),
}
