//! The time limit of one request. No socket option imposes a shorter one.

use std::time::Duration;

use tokio::time::Instant;

use super::error::TransportError;

#[derive(Clone, Copy)]
pub struct Deadline {
    pub expires_at: Instant,
    timeout: Duration,
}

impl Deadline {
    pub fn new(started: std::time::Instant, timeout: Duration) -> Self {
        Self { expires_at: (started + timeout).into(), timeout }
    }

    pub fn to_timeout_error(self) -> TransportError {
        TransportError::from_timeout(self.timeout)
    }
}
