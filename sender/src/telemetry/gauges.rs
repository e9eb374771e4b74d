//! The gauges. They read the store's monitor, so a scrape never waits for the store.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use opentelemetry::metrics::Meter;

use crate::store::monitor::{StoreMonitor, StoreStatus};

pub fn register_gauges(
    meter: &Meter,
    monitor: &StoreMonitor,
    is_rotation_pending: Arc<AtomicBool>,
) {
    meter
        .u64_observable_gauge("hookproof.sender.key_rotation.pending")
        .with_description("1 while some stored data lacks the key of --secret-key-file")
        .with_callback(move |gauge| gauge.observe(is_rotation_pending.load(Relaxed).into(), &[]))
        .build();
    let register_gauge = |name, unit, description, get_value: fn(StoreStatus) -> Option<f64>| {
        let monitor = monitor.clone();
        let builder =
            meter.f64_observable_gauge(name).with_unit(unit).with_description(description);
        builder
            .with_callback(move |gauge| {
                if let Some(value) = get_value(monitor.get_status()) {
                    gauge.observe(value, &[]);
                }
            })
            .build();
    };
    register_gauge(
        "hookproof.sender.queue.depth",
        "{delivery}",
        "Deliveries that have not ended",
        |status| Some(status.stats.pending_count as f64),
    );
    register_gauge(
        "hookproof.sender.dead_letter.depth",
        "{delivery}",
        "Dead letters kept",
        |status| Some(status.stats.dead_letter_count as f64),
    );
    register_gauge(
        "hookproof.sender.queue.oldest_due_age",
        "s",
        "How long the oldest due delivery has waited past its time",
        |status| Some(status.stats.oldest_due_age.as_secs_f64()),
    );
    register_gauge(
        "hookproof.sender.store.stall",
        "s",
        "How long the disk or the database has been stalled or unavailable",
        |status| Some(status.stall_duration.unwrap_or_default().as_secs_f64()),
    );
    register_gauge(
        "hookproof.sender.disk.available",
        "By",
        "Free disk space above --disk-reserve",
        |status| status.stats.available_disk_bytes.map(|bytes| bytes as f64),
    );
}
