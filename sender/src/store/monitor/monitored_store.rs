//! A [`Store`] that times each call to another, and probes it while it is idle.

use std::{
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use hookproof_proto::{
    limits::{MAX_PAYLOAD_BYTES, MIB},
    v1::State,
};
use parking_lot::Mutex;

use super::{
    stall_detector::CallResult,
    status::{MonitorState, StoreStatus},
};
use crate::{
    domain::{
        delivery_state::Delivery,
        ids::{DeduplicationKey, DeliveryId, LogPosition, OwnerId, PayloadId, QueueId},
        metadata::StoreMetadata,
        time::ClockReading,
    },
    store::{
        changes::{Changes, PayloadChange, RowTable},
        error::{Result, StoreError},
        format::EventRecord,
        interface::{
            QueueEntry, QueueRange, QueueStats, RecoveryScan, Store, forward_store_methods,
        },
        read_batch::ReadBatch,
    },
};

/// A call that transfers much data gets this much time for each MiB, beyond the stall timeout.
const TIMEOUT_PER_MIB: Duration = Duration::from_millis(250);
/// A row counts as this many bytes towards that time.
const ROW_COST_BYTES: usize = 512;
/// A commit that is more recent than this makes a probe redundant.
const MIN_IDLE_TIME: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct StoreMonitor {
    /// Never locked during a call to the store.
    state: Arc<Mutex<MonitorState>>,
    stall_timeout: Duration,
    should_sample_queues: bool,
}

impl StoreMonitor {
    pub fn new(stall_timeout: Duration, should_sample_queues: bool) -> Self {
        Self { state: Arc::default(), stall_timeout, should_sample_queues }
    }

    pub fn wrap_store(&self, inner: Box<dyn Store>) -> Box<dyn Store> {
        Box::new(MonitoredStore { inner, monitor: self.clone(), last_commit_at: None })
    }

    pub fn record_sample(&self, stats: QueueStats) {
        self.state.lock().stats = stats;
    }

    pub fn get_status(&self) -> StoreStatus {
        self.state.lock().get_status(Instant::now())
    }

    /// Starts a stall, for a store that is closed.
    pub fn report_failure(&self) {
        let (detector, now) = (&mut self.state.lock().detector, Instant::now());
        detector.start_call(now, self.stall_timeout);
        detector.finish_call(now, CallResult::Unavailable);
    }
}

struct MonitoredStore {
    inner: Box<dyn Store>,
    monitor: StoreMonitor,
    last_commit_at: Option<Instant>,
}

impl MonitoredStore {
    fn time_call<T>(
        &mut self,
        byte_count: usize,
        result_on_success: CallResult,
        call: impl FnOnce(&mut dyn Store) -> Result<T>,
    ) -> Result<T> {
        let transfer_time = TIMEOUT_PER_MIB * (byte_count / MIB) as u32;
        let timeout = self.monitor.stall_timeout.saturating_add(transfer_time);
        self.monitor.state.lock().detector.start_call(Instant::now(), timeout);
        let result = call(self.inner.as_mut());
        let call_result = match &result {
            Ok(_) => result_on_success,
            Err(StoreError::Unavailable(_)) => CallResult::Unavailable,
            Err(_) => CallResult::Inconclusive,
        };
        self.monitor.state.lock().detector.finish_call(Instant::now(), call_result);
        result
    }

    fn forward_call<T>(&mut self, call: impl FnOnce(&mut dyn Store) -> Result<T>) -> Result<T> {
        self.time_call(0, CallResult::Inconclusive, call)
    }
}

fn estimate_commit_bytes(changes: &Changes) -> usize {
    let payload_sizes = changes.payloads.values().map(|change| match change {
        PayloadChange::Put(payload) => payload.len(),
        PayloadChange::Remove { size } => *size,
    });
    let row_count = changes.deliveries.len() + changes.events.len() + changes.records.len();
    let values = changes.specs.values().chain(changes.rewritten_rows.iter().map(|row| &row.2));
    let value_bytes: usize = payload_sizes.chain(values.map(Bytes::len)).sum();
    value_bytes + row_count * ROW_COST_BYTES
}

impl Store for MonitoredStore {
    fn commit_transaction(&mut self, changes: &Changes) -> Result<()> {
        if changes.is_empty() {
            return self.forward_call(|store| store.commit_transaction(changes));
        }
        self.time_call(estimate_commit_bytes(changes), CallResult::Wrote, |store| {
            store.commit_transaction(changes)
        })?;
        self.last_commit_at = Some(Instant::now());
        if self.monitor.should_sample_queues {
            self.monitor.state.lock().apply_commit(changes);
        }
        Ok(())
    }

    fn run_recovery_scan(&mut self) -> Result<RecoveryScan> {
        if self.last_commit_at.is_some_and(|time| time.elapsed() < MIN_IDLE_TIME) {
            return self.forward_call(|store| store.run_recovery_scan());
        }
        // They are timed together, because only both show that a commit would succeed.
        self.time_call(0, CallResult::Wrote, |store| {
            store.probe_write_path()?;
            store.run_recovery_scan()
        })
    }

    fn prefetch_rows(&mut self, reads: &ReadBatch) -> Result<()> {
        let byte_count = reads.payloads.iter().map(|(_, size)| size).sum();
        self.time_call(byte_count, CallResult::Inconclusive, |store| store.prefetch_rows(reads))
    }

    fn get_payloads(&mut self, sizes: &[(PayloadId, usize)]) -> Result<Vec<(PayloadId, Bytes)>> {
        let byte_count = sizes.iter().map(|(_, size)| size).sum();
        self.time_call(byte_count, CallResult::Inconclusive, |store| store.get_payloads(sizes))
    }

    fn scan_rows(
        &mut self,
        table: RowTable,
        after: u64,
        max_rows: usize,
        max_bytes: usize,
    ) -> Result<Vec<(u64, Bytes)>> {
        let byte_count = if table == RowTable::Payloads { MAX_PAYLOAD_BYTES } else { max_bytes };
        self.time_call(byte_count, CallResult::Inconclusive, |store| {
            store.scan_rows(table, after, max_rows, max_bytes)
        })
    }

    fn get_owner(&self) -> OwnerId {
        self.inner.get_owner()
    }

    forward_store_methods! {
        fn begin_transaction() -> (StoreMetadata, ClockReading);
        fn begin_concurrent_transaction(reads: &ReadBatch) -> (StoreMetadata, ClockReading);
        fn allocate_delivery_ids(last_delivery: DeliveryId, count: usize) -> Vec<DeliveryId>;
        fn finalize_delivery_ids(through: DeliveryId) -> ();
        fn close() -> ();
        fn reserve_space(bytes: usize) -> ();
        fn probe_write_path() -> ();
        fn list_owners() -> Vec<OwnerId>;
        fn erase_replaced_values() -> ();
        fn get_metadata() -> StoreMetadata;
        fn get_deliveries(ids: &[DeliveryId]) -> Vec<(DeliveryId, Delivery)>;
        fn get_specs(ids: &[DeliveryId]) -> Vec<(DeliveryId, Bytes)>;
        fn get_event_records(positions: &[LogPosition]) -> Vec<(LogPosition, EventRecord)>;
        fn read_log_records(after: LogPosition, limit: usize) -> Vec<(LogPosition, EventRecord)>;
        fn list_event_chains(last_events: &[LogPosition], after: LogPosition, limit: usize)
            -> Vec<LogPosition>;
        fn find_by_keys(ranges: &[RangeInclusive<DeduplicationKey>])
            -> Vec<(DeduplicationKey, DeliveryId)>;
        fn find_by_states(states: &[State], after: DeliveryId, limit: usize) -> Vec<DeliveryId>;
        fn peek_queues(ranges: &[QueueRange]) -> Vec<QueueEntry>;
        fn count_in_flight(queues: &[QueueId]) -> Vec<usize>;
        fn count_pending(queues: &[QueueId]) -> Vec<usize>;
        fn get_queue_stats() -> QueueStats;
        fn get_records(keys: &[Vec<u8>]) -> Vec<(Vec<u8>, Bytes)>;
        fn list_records(prefix: &[u8], after: &[u8], limit: usize) -> Vec<(Vec<u8>, Bytes)>;
    }
}
