//! The trait that each store implements.

use std::{ops::RangeInclusive, time::Duration};

use bytes::Bytes;
use hookproof_proto::v1::State;

use super::{
    changes::{Changes, RowTable},
    error::Result,
    format::EventRecord,
    read_batch::ReadBatch,
};
use crate::domain::{
    delivery_state::Delivery,
    event_log::LogEvent,
    ids::{AttemptId, DeduplicationKey, DeliveryId, LogPosition, OwnerId, PayloadId, QueueId},
    metadata::StoreMetadata,
    time::{ClockReading, MonotonicTime},
};

/// Work that this sender did not learn of through its own commits.
#[derive(Debug, Default)]
pub struct RecoveryScan {
    /// Queues, each with the due time of its first delivery.
    pub queues: Vec<(QueueId, MonotonicTime)>,
    /// Attempts in flight whose sender has stopped.
    pub abandoned_attempts: Vec<AttemptId>,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct QueueStats {
    pub pending_count: u64,
    pub dead_letter_count: u64,
    /// How long the most overdue delivery has been due.
    pub oldest_due_age: Duration,
    /// The free disk space above the reserve, if the store is on a local disk.
    pub available_disk_bytes: Option<u64>,
}

/// A delivery that can be claimed at `due_at`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueEntry {
    pub queue: QueueId,
    pub due_at: MonotonicTime,
    pub id: DeliveryId,
}

/// Up to `limit` entries of a queue, from the due time and id in `start`.
#[derive(Debug, Clone, Copy)]
pub struct QueueRange {
    pub queue: QueueId,
    pub start: (MonotonicTime, DeliveryId),
    pub limit: usize,
}

impl QueueRange {
    pub fn from_front(queue: QueueId, limit: usize) -> Self {
        Self { queue, start: (MonotonicTime::MIN, DeliveryId::MIN), limit }
    }
}

/// A store is used by one thread. Reads return only durable rows, in ascending order, and omit
/// the rows that do not exist.
pub trait Store: Send {
    /// Starts a transaction, which excludes every other writer until it is committed.
    fn begin_transaction(&mut self) -> Result<(StoreMetadata, ClockReading)>;
    /// Starts a transaction beside those of other senders, and prefetches `reads`. Its commit can
    /// fail with `Conflict`, though not three times in a row. The positions of its new events are
    /// provisional: the commit moves them to the end of the log.
    fn begin_concurrent_transaction(
        &mut self,
        _reads: &ReadBatch,
    ) -> Result<(StoreMetadata, ClockReading)> {
        self.begin_transaction()
    }
    /// Lets a remote store read together what the transaction is about to read in several calls.
    fn prefetch_rows(&mut self, _reads: &ReadBatch) -> Result<()> {
        Ok(())
    }
    /// Returns `count` unused ids in ascending order, above the transaction's `last_delivery`.
    fn allocate_delivery_ids(
        &mut self,
        last_delivery: DeliveryId,
        count: usize,
    ) -> Result<Vec<DeliveryId>> {
        Ok(last_delivery.to_next().list_consecutive(count as u64).collect())
    }
    /// Concurrent transactions can commit their ids out of order. After this call, none commits an
    /// id up to `through`, which must not exceed the committed `last_delivery`.
    fn finalize_delivery_ids(&mut self, _through: DeliveryId) -> Result<()> {
        Ok(())
    }
    /// Makes `changes` durable atomically, and ends the transaction.
    fn commit_transaction(&mut self, changes: &Changes) -> Result<()>;
    /// Finalises the store after its last commit. An imported snapshot is incomplete without this.
    fn close(&mut self) -> Result<()> {
        Ok(())
    }
    /// Fails with `DiskFull` if new work of this many bytes would use the disk reserve.
    fn reserve_space(&mut self, _bytes: usize) -> Result<()> {
        Ok(())
    }
    /// Returns the id under which this sender claims attempts.
    fn get_owner(&self) -> OwnerId;
    /// Is called about once a second, outside a transaction.
    fn run_recovery_scan(&mut self) -> Result<RecoveryScan>;
    /// Changes no row, but blocks or fails if a transaction would. Is called outside a transaction.
    fn probe_write_path(&mut self) -> Result<()>;

    fn get_metadata(&mut self) -> Result<StoreMetadata>;
    fn get_deliveries(&mut self, ids: &[DeliveryId]) -> Result<Vec<(DeliveryId, Delivery)>>;
    fn get_specs(&mut self, ids: &[DeliveryId]) -> Result<Vec<(DeliveryId, Bytes)>>;
    /// Takes each payload's id with its size, which must not be zero. A store below the
    /// encryption layer returns the stored bytes, whatever their size.
    fn get_payloads(&mut self, sizes: &[(PayloadId, usize)]) -> Result<Vec<(PayloadId, Bytes)>>;
    fn get_event_records(
        &mut self,
        positions: &[LogPosition],
    ) -> Result<Vec<(LogPosition, EventRecord)>>;
    fn read_log_records(
        &mut self,
        after: LogPosition,
        limit: usize,
    ) -> Result<Vec<(LogPosition, EventRecord)>>;
    fn get_events(&mut self, positions: &[LogPosition]) -> Result<Vec<(LogPosition, LogEvent)>> {
        to_log_events(self.get_event_records(positions)?)
    }
    fn read_log(
        &mut self,
        after: LogPosition,
        limit: usize,
    ) -> Result<Vec<(LogPosition, LogEvent)>> {
        to_log_events(self.read_log_records(after, limit)?)
    }
    /// Follows the chain of events back from each of `last_events`, and returns the newest `limit`
    /// positions of each chain that are greater than `after`.
    fn list_event_chains(
        &mut self,
        last_events: &[LogPosition],
        after: LogPosition,
        limit: usize,
    ) -> Result<Vec<LogPosition>>;

    /// Returns the deliveries whose deduplication key is in one of `ranges`.
    fn find_by_keys(
        &mut self,
        ranges: &[RangeInclusive<DeduplicationKey>],
    ) -> Result<Vec<(DeduplicationKey, DeliveryId)>>;
    fn find_by_states(
        &mut self,
        states: &[State],
        after: DeliveryId,
        limit: usize,
    ) -> Result<Vec<DeliveryId>>;
    /// Returns the entries in each of `ranges`. A delivery is in its queue while
    /// [`Delivery::get_due_time`] returns a time.
    fn peek_queues(&mut self, ranges: &[QueueRange]) -> Result<Vec<QueueEntry>>;
    /// Returns a count for each of `queues`, in their order.
    fn count_in_flight(&mut self, queues: &[QueueId]) -> Result<Vec<usize>>;
    /// Counts the scheduled and in-flight deliveries of each of `queues`, which are endpoints'.
    fn count_pending(&mut self, queues: &[QueueId]) -> Result<Vec<usize>>;
    fn get_queue_stats(&mut self) -> Result<QueueStats>;

    fn get_records(&mut self, keys: &[Vec<u8>]) -> Result<Vec<(Vec<u8>, Bytes)>>;
    /// Returns the records whose key starts with `prefix` and is greater than `after`.
    fn list_records(
        &mut self,
        prefix: &[u8],
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Bytes)>>;

    /// Returns the stored bytes of the rows that follow the id `after`. It stops at `max_rows`, or
    /// after the row that reaches `max_bytes`.
    fn scan_rows(
        &mut self,
        table: RowTable,
        after: u64,
        max_rows: usize,
        max_bytes: usize,
    ) -> Result<Vec<(u64, Bytes)>>;
    /// Returns the senders that can be running on the store. It need not include this one.
    fn list_owners(&mut self) -> Result<Vec<OwnerId>>;
    /// Removes replaced and deleted values from the files, if the sender owns those.
    fn erase_replaced_values(&mut self) -> Result<()>;
}

fn to_log_events(records: Vec<(LogPosition, EventRecord)>) -> Result<Vec<(LogPosition, LogEvent)>> {
    records.into_iter().map(|(position, record)| Ok((position, record.try_into()?))).collect()
}

/// Implements the listed methods of [`Store`] for a type that wraps another store, by passing each
/// call to that type's `forward_call`.
macro_rules! forward_store_methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $name(&mut self, $($argument: $type),*) -> Result<$output> {
            self.forward_call(|store| store.$name($($argument),*))
        }
    )*};
}
pub(super) use forward_store_methods;
