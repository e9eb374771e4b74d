//! The state of one check while it runs.

use std::cell::RefCell;

use tokio::time::Instant;

use super::{
    error::{CheckError, Finding},
    exchange_log::ExchangeLog,
    file::Drill,
    session::Session,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Concurrency {
    /// Other checks are running, and this check's test runs overlap too.
    Concurrent,
    /// No other check is running, and this check's test runs are sequential.
    Exclusive,
}

pub struct CheckContext<'a> {
    pub session: &'a Session<'a>,
    pub drill: &'a Drill,
    pub started_at: Instant,
    /// Every request of the check with its response, for the report.
    pub exchange_log: RefCell<ExchangeLog>,
    /// The finding of each test run that failed, of which the check returns only one.
    pub failures: RefCell<Vec<Finding>>,
    /// A warning for the first event that was resent although the provider would not resend it.
    pub manual_redelivery: RefCell<Option<CheckError>>,
    concurrency: Concurrency,
}

impl<'a> CheckContext<'a> {
    pub fn new(session: &'a Session<'a>, concurrency: Concurrency) -> Self {
        Self {
            session,
            drill: session.drill,
            started_at: Instant::now(),
            exchange_log: RefCell::default(),
            failures: RefCell::default(),
            manual_redelivery: RefCell::default(),
            concurrency,
        }
    }

    pub fn is_exclusive(&self) -> bool {
        self.concurrency == Concurrency::Exclusive
    }
}
