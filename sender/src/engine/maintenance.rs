//! Background tasks that share the engine with requests and attempts.

use std::time::{Duration, Instant};

use tokio::task::spawn_blocking;

use super::{
    command::{EngineError, WriteHint},
    handle::Engine,
};
use crate::{
    repository::{
        BulkAction, BulkOperation, Filter, Repository, SegmentIndexer, Transaction,
        UnmatchedEventRemoval, UnmatchedEventSelector,
    },
    store::monitor::StoreMonitor,
};

/// Unmatched events, idempotency records and removal records are scanned only once in this many passes.
const PASSES_PER_RECORD_SCAN: usize = 10;
/// A removal record is kept for the retention period, within these bounds. The minimum exceeds the
/// interval at which an idle Watch stream reads. The maximum limits how long purged events remain.
const MIN_REMOVAL_LIFETIME: Duration = Duration::from_secs(15);
const MAX_REMOVAL_LIFETIME: Duration = Duration::from_hours(1);
/// PostgreSQL counts rows to sample the queues, so samples are this many times their duration
/// apart, within the two bounds.
const SAMPLE_INTERVAL_FACTOR: u32 = 50;
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_secs(30);
const INDEXING_INTERVAL: Duration = Duration::from_secs(1);

/// Takes one sample of the queues for the gauges, and returns the delay until the next.
pub async fn sample_queues(engine: &Engine, monitor: &StoreMonitor) -> Duration {
    let monitor = monitor.clone();
    let sample = engine.run_background_read(move |repository| {
        let started_at = Instant::now();
        monitor.record_sample(repository.store.get_queue_stats()?);
        Ok(started_at.elapsed() * SAMPLE_INTERVAL_FACTOR)
    });
    sample.await.unwrap_or_default().clamp(MIN_SAMPLE_INTERVAL, MAX_SAMPLE_INTERVAL)
}

/// Keeps the search index current. The next pass retries a failed one. Never returns.
pub async fn maintain_search_index(engine: Engine) {
    loop {
        while let Ok(true) = index_next_segment(&engine).await {}
        tokio::time::sleep(INDEXING_INTERVAL).await;
    }
}

/// Returns `false` if no segment needs indexing, or if another sender has just indexed it.
async fn index_next_segment(engine: &Engine) -> Result<bool, EngineError> {
    let find = engine.run_background_read(|repository| Ok(SegmentIndexer::find_next(repository)?));
    let Some(mut indexer) = find.await? else { return Ok(false) };
    while let Some(after) = indexer.get_read_position() {
        let read = move |repository: &mut Repository| Ok(repository.read_index_batch(after)?);
        indexer.add_batch(engine.run_background_read(read).await?);
    }
    let update = spawn_blocking(|| indexer.build_update()).await;
    let update = update.map_err(|_| EngineError::Stopped)?;
    let write = move |transaction: &mut Transaction<'_>| Ok(transaction.update_index(update)?);
    engine.run_write(WriteHint::default(), write).await
}

/// Periodically removes data that is older than `retention`. The next pass retries a failed one.
pub async fn enforce_retention(engine: Engine, retention: Duration) {
    let interval = (retention / 10).clamp(Duration::from_millis(100), Duration::from_mins(1));
    for pass in (0..PASSES_PER_RECORD_SCAN).cycle() {
        tokio::time::sleep(interval).await;
        let operation = BulkOperation::new(BulkAction::Expire { retention }, Filter::default());
        if let Ok(removed @ 1..) = engine.run_bulk(operation).await {
            tracing::debug!(removed, "retention removed ended deliveries");
        }
        if pass == 0 {
            let expired = UnmatchedEventSelector::OlderThan(retention);
            let _ = engine.run_batches(UnmatchedEventRemoval::new(expired)).await;
            expire_idempotency_records(&engine, retention).await;
            expire_removal_records(&engine, retention).await;
        }
    }
}

async fn expire_removal_records(engine: &Engine, retention: Duration) {
    let lifetime = retention.clamp(MIN_REMOVAL_LIFETIME, MAX_REMOVAL_LIFETIME);
    while let Ok(true) = engine
        .run_write(WriteHint::default(), move |transaction| {
            transaction.expire_removal_records(lifetime)
        })
        .await
    {}
}

async fn expire_idempotency_records(engine: &Engine, retention: Duration) {
    let mut after = Vec::new();
    while let Ok(Some(last_key)) = engine
        .run_write(WriteHint::default(), move |transaction| {
            transaction.expire_idempotency_records(&after, retention)
        })
        .await
    {
        after = last_key;
    }
}
