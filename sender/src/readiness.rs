//! Derives readiness, which gRPC health and `/readyz` report, from the state of the store.

use std::time::Duration;

use hookproof_runtime::grpc::Health;
use tokio::{sync::watch, time::timeout};

use crate::store::monitor::StoreMonitor;

/// A blocked store call emits no event, so the monitor is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// `availability` is false while the engine waits to retry. Returns when the engine has stopped.
pub async fn report_readiness(
    monitor: StoreMonitor,
    mut availability: watch::Receiver<bool>,
    health: Health,
) {
    let mut was_stalled = false;
    loop {
        let is_stalled = monitor.get_status().stall_duration.is_some();
        health.set_serving(*availability.borrow_and_update() && !is_stalled);
        match (was_stalled, is_stalled) {
            (false, true) => tracing::warn!(
                "not ready: a store operation failed, or took longer than --stall-timeout"
            ),
            (true, false) => tracing::info!("the store is no longer stalled"),
            _ => {}
        }
        was_stalled = is_stalled;
        if let Ok(Err(_)) = timeout(POLL_INTERVAL, availability.changed()).await {
            return;
        }
    }
}
