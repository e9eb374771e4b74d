//! What the policy expects after the last attempt of a run.

use std::{ops::Range, time::Duration};

use hookproof_runtime::virtual_time::VirtualInstant;

#[derive(Debug, Clone)]
pub struct LastAttempt {
    pub number: u32,
    pub arrived_at: VirtualInstant,
    /// `None` until the response is complete, or the sender has closed the connection.
    pub ended_at: Option<VirtualInstant>,
    /// The wait before this attempt.
    pub previous_wait: Option<Duration>,
    /// When the policy allows a retry. If it allows none, the empty range at the end of the silence
    /// that Verify requires.
    pub retry_window: Range<VirtualInstant>,
}
