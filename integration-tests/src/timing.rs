//! Timeouts, polling and duration conversion.

use std::time::Duration;

/// Long enough that only a failing test reaches it, even on a loaded machine.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Awaits `future`, and panics with `description` after [`TEST_TIMEOUT`].
pub async fn with_timeout<T>(description: &str, future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(TEST_TIMEOUT, future).await;
    result.unwrap_or_else(|_| panic!("timed out after {TEST_TIMEOUT:?} waiting for {description}"))
}

/// Polls `condition` until it is true. Use it only for a change that emits no event, such as
/// the creation of a file or a deletion by retention.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    with_timeout(description, poll).await;
}

/// Converts `milliseconds` to the value of an optional protobuf duration field.
pub fn from_millis(milliseconds: u64) -> Option<prost_types::Duration> {
    Some(hookproof_proto::time::to_proto(Duration::from_millis(milliseconds)))
}
