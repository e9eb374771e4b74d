//! Follows the log, and exports the spans of its events.

use std::{sync::Arc, time::Duration};

use hookproof_runtime::telemetry::Telemetry;
use opentelemetry_sdk::trace::SpanExporter;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::spans::build_spans;
use crate::{
    domain::{ids::LogPosition, metadata::StoreMetadata},
    engine::{Engine, EngineError, WriteHint},
    notify::Topic,
    repository::{Filter, LogEntry},
};

/// New events accumulate for this long before an export.
const BATCHING_DELAY: Duration = Duration::from_millis(20);
/// Pages are added to an export until it has this many events, so that they share one request and
/// one write of the position.
const TARGET_BATCH_EVENTS: usize = 1024;
/// How often a sender without new events, or without the export lease, checks again.
const POLL_INTERVAL: Duration = Duration::from_secs(3);
const MAX_EXPORT_ATTEMPTS: u32 = 4;
const BASE_RETRY_DELAY: Duration = Duration::from_millis(250);

/// Exports spans until `stop` is cancelled, and then exports those that remain.
pub async fn export_spans(engine: Engine, telemetry: Arc<Telemetry>, stop: CancellationToken) {
    let Some(exporter) = telemetry.build_span_exporter() else { return };
    let exporter = Arc::new(exporter);
    let subscription = engine.notifier.subscribe_to(vec![Topic::ANY]);
    let mut exported_through = LogPosition::START;
    loop {
        let is_last_pass = stop.is_cancelled();
        if let Err(error) = export_new_events(&engine, &exporter, &mut exported_through).await {
            tracing::debug!(cause = %error, "cannot read the log to export its spans");
        }
        if is_last_pass {
            break;
        }
        let wait_for_events = async {
            let _ = timeout(POLL_INTERVAL, subscription.wait_for_notification()).await;
            sleep(BATCHING_DELAY).await;
        };
        stop.run_until_cancelled(wait_for_events).await;
    }
}

fn is_exported(entry: &LogEntry) -> bool {
    entry.spec.trace.as_ref().is_some_and(|trace| trace.recorded && trace.sampled)
}

async fn export_new_events(
    engine: &Engine,
    exporter: &Arc<impl SpanExporter + 'static>,
    exported_through: &mut LogPosition,
) -> Result<(), EngineError> {
    let mut is_caught_up = false;
    loop {
        let position = *exported_through;
        let lease = engine.run_write(WriteHint::default(), move |transaction| {
            transaction.renew_export_lease(position)
        });
        let Some(mut after) = lease.await? else { return Ok(()) };
        if is_caught_up {
            return Ok(());
        }
        let mut metadata = StoreMetadata::default();
        let mut entries = Vec::new();
        while !is_caught_up && entries.len() < TARGET_BATCH_EVENTS {
            let page = engine
                .run_background_read(move |repository| {
                    Ok(repository.read_log_page(&Filter::default(), after)?)
                })
                .await?;
            metadata = page.metadata;
            after = page.scanned_through;
            is_caught_up = page.is_last();
            entries.extend(page.entries.into_iter().filter(is_exported));
        }
        if !entries.is_empty() {
            send_batch(exporter, metadata, entries.into()).await;
        } else if after == position {
            return Ok(());
        }
        *exported_through = after;
    }
}

/// Drops the batch after `MAX_EXPORT_ATTEMPTS` failures, so that it does not block later spans.
async fn send_batch(
    exporter: &Arc<impl SpanExporter + 'static>,
    metadata: StoreMetadata,
    entries: Arc<[LogEntry]>,
) {
    for attempt in 1..=MAX_EXPORT_ATTEMPTS {
        let (exporter, entries) = (exporter.clone(), entries.clone());
        let export = move || {
            let spans = entries.iter().flat_map(|entry| build_spans(&metadata, entry)).collect();
            futures_executor::block_on(exporter.export(spans))
        };
        let Ok(Err(_)) = spawn_blocking(export).await else { return };
        if attempt < MAX_EXPORT_ATTEMPTS {
            sleep(BASE_RETRY_DELAY * attempt).await;
        }
    }
    // The exporter's error is omitted, because it can quote a collector URL that contains a key.
    tracing::warn!("exporting to the trace collector failed, so some spans were dropped");
}
