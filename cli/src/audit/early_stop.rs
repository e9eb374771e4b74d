//! Ends a round soon after its verdict is certain.

use std::time::Duration;

use tokio::{
    sync::SetOnce,
    time::{Instant, sleep_until},
};

/// Recording continues for this long after a finding, so that a short audit still reports every
/// check, and a longer one has the results that identify the finding's cause.
pub const GRACE_PERIOD: Duration = Duration::from_secs(5);

/// What a scenario's findings mean for the audit's verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    None,
    /// A busy machine can cause the findings, so only a rerun confirms them.
    Suspected,
    Certain,
}

#[derive(Default)]
pub struct EarlyStop {
    deadline: SetOnce<Instant>,
}

impl EarlyStop {
    pub fn start_grace_period(&self) {
        // The first call determines the deadline.
        let _ = self.deadline.set(Instant::now() + GRACE_PERIOD);
    }

    pub async fn wait_for_deadline(&self) {
        sleep_until(*self.deadline.wait().await).await;
    }
}
