//! Implements [`Store`] with SQL queries.

use std::{
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use bytes::Bytes;
use hookproof_proto::v1::State;
use tokio_postgres::Row;

use super::{
    background::BackgroundConnection,
    config::PostgresConfig,
    conflict_keys::ConflictKey,
    contention::{ContentionTracker, LockMode},
    lease::Lease,
    prefetch::RowCache,
    queries::{
        SELECT_BY_KEY_RANGES, SELECT_DELIVERIES, SELECT_QUEUE_ENTRIES, SELECT_RECORDS,
        build_prefix_end, to_queue_columns, to_queue_entry,
    },
    row_statements::{RowStatements, get_row_statements},
    rows::{
        copy_bytes, decode_deliveries, decode_events, decode_metadata, decode_rows, get_time,
        get_unsigned, to_bigint, to_key_values, to_payload, to_sql_limit,
    },
    schema::{ACQUIRE_LOCK, migrate_schema},
    session::Session,
    transaction::{OpenTransaction, SELECT_METADATA, SET_LOCK_TIMEOUT},
};
use crate::{
    domain::{
        delivery_state::Delivery,
        ids::{AttemptId, DeduplicationKey, DeliveryId, LogPosition, OwnerId, PayloadId, QueueId},
        metadata::StoreMetadata,
        time::ClockReading,
    },
    store::{
        changes::{Changes, RowTable},
        error::{Result, StoreError},
        format::{EventRecord, decode_delivery, keys},
        interface::{QueueEntry, QueueRange, QueueStats, RecoveryScan, Store},
        read_batch::ReadBatch,
    },
};

const TOTAL_LOCK_TIMEOUT: Duration = Duration::from_secs(15);
/// The server releases this lock when the migration's connection closes.
const ACQUIRE_MIGRATION_LOCK: &str =
    "SELECT pg_advisory_lock(hashtext('hookproof migration'), hashtext(current_schema()))";
/// The backend of a killed migration first finishes the statement that it is running.
const SET_MIGRATION_LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '3s'";
const SELECT_ABANDONED: &str = "
    SELECT id, progress FROM hookproof_deliveries
    WHERE owner IS NOT NULL AND owner NOT IN (SELECT owner FROM hookproof_senders) ORDER BY lane";
/// Seeks from each queue to the next in the index, so its cost does not depend on their lengths.
const SELECT_QUEUES: &str = "
    WITH RECURSIVE fronts AS (
        (SELECT lane, due FROM hookproof_deliveries WHERE due IS NOT NULL AND lane >= $1 ORDER BY lane, due LIMIT 1)
        UNION ALL
        SELECT next.* FROM fronts, LATERAL (
            SELECT lane, due FROM hookproof_deliveries WHERE due IS NOT NULL AND lane > fronts.lane ORDER BY lane, due LIMIT 1) next)
    SELECT * FROM fronts LIMIT $2";
/// A scan delays every commit, so it is long only after a start or another sender's failure.
const MAX_QUEUES_PER_URGENT_SCAN: usize = 5000;
const MAX_QUEUES_PER_SCAN: usize = 250;

pub struct PostgresStore {
    session: Session,
    /// A migration or a reader claims no attempts, and has no lease that could outlive it.
    lease: Option<Lease>,
    transaction: Option<OpenTransaction>,
    contention: ContentionTracker,
    /// The clock at the start of the last transaction.
    clock: Option<ClockReading>,
    /// The queue id, as a `bigint`, at which the next recovery scan starts.
    next_scanned_queue: i64,
    /// Whether a sender that has stopped may have left work in the queues that are yet to be scanned.
    is_scan_urgent: bool,
}

impl PostgresStore {
    pub fn open(config: PostgresConfig) -> Result<Self> {
        Self::from_session(Session::open(config)?, Some(Lease::with_random_owner()))
    }

    /// Excludes other migrations until the store is dropped or its process ends.
    pub fn open_for_migration(config: PostgresConfig) -> Result<Self> {
        let mut session = Session::open(config)?;
        let queries = ["BEGIN", SET_MIGRATION_LOCK_TIMEOUT, ACQUIRE_MIGRATION_LOCK, "COMMIT"];
        if session.try_begin_transaction(&queries.map(|sql| (sql, vec![])))?.is_none() {
            let cause = "cannot migrate: another migration into the database is running";
            return Err(StoreError::Failed(cause.into()));
        }
        Self::from_session(session, None)
    }

    /// Opens another connection to the same database, for reads alone.
    pub fn open_reader(&self) -> Result<Self> {
        Ok(Self::new(Session::new(self.session.config.clone())?, None))
    }

    fn from_session(mut session: Session, lease: Option<Lease>) -> Result<Self> {
        migrate_schema(&mut session)?;
        Ok(Self::new(session, lease))
    }

    fn new(session: Session, lease: Option<Lease>) -> Self {
        Self {
            session,
            lease,
            transaction: None,
            contention: ContentionTracker::default(),
            clock: None,
            next_scanned_queue: i64::MIN,
            is_scan_urgent: true,
        }
    }

    pub fn build_background_connection(&self) -> BackgroundConnection {
        BackgroundConnection {
            config: self.session.config.clone(),
            owner: self.get_owner(),
            activity: self.session.activity.clone(),
        }
    }

    pub fn has_running_senders(&mut self) -> Result<bool> {
        let sql = "SELECT FROM hookproof_senders WHERE expires > clock_timestamp()";
        Ok(!self.session.run_query(sql, vec![])?.is_empty())
    }

    /// Removes the data of an unfinished migration, but keeps its marker record.
    pub fn discard_partial_migration(&mut self) -> Result<()> {
        self.session.run_script(
            "TRUNCATE hookproof_deliveries, hookproof_specs, hookproof_payloads, hookproof_events;
             DELETE FROM hookproof_records WHERE key <> 'f'",
        )
    }

    /// Returns whether expired leases were removed.
    fn renew_lease(&mut self) -> Result<bool> {
        let lease = self.lease.as_mut();
        lease.map_or(Ok(false), |lease| lease.renew_and_expire_others(&mut self.session))
    }

    fn count_by_queue(&mut self, sql: &'static str, queues: &[QueueId]) -> Result<Vec<usize>> {
        let queues: Vec<_> = queues.iter().copied().map(to_bigint).collect();
        let rows = self.session.run_query(sql, vec![&queues])?;
        Ok(rows.iter().map(|row| get_unsigned::<u64>(row, 0) as usize).collect())
    }

    fn select_by_ids<Id: Into<u64> + Copy>(
        &mut self,
        sql: &'static str,
        ids: &[Id],
    ) -> Result<Vec<Row>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        self.session.run_query(sql, vec![&Vec::from_iter(ids.iter().copied().map(to_bigint))])
    }

    /// Repeats `attempt`, which waits briefly for a lock, until it returns a value.
    fn wait_for_lock<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Session) -> Result<Option<T>>,
    ) -> Result<T> {
        let started_at = Instant::now();
        loop {
            if let Some(value) = attempt(&mut self.session)? {
                return Ok(value);
            }
            if started_at.elapsed() >= TOTAL_LOCK_TIMEOUT {
                return Err(build_lock_error());
            }
            self.renew_lease()?;
        }
    }

    fn begin_with_mode(
        &mut self,
        mut mode: LockMode,
        reads: &ReadBatch,
    ) -> Result<(StoreMetadata, ClockReading)> {
        if let Ok(abandoned) = self.take_transaction() {
            abandoned.roll_back(&mut self.session)?;
        }
        if self.lease.as_ref().is_some_and(|lease| !lease.is_registered) {
            self.renew_lease()?;
        }
        let transaction = self.wait_for_lock(|session| {
            let transaction = OpenTransaction::try_begin(session, mode, reads);
            // The contention lock only saves work, so its holder is not awaited a second time.
            if mode == LockMode::Contended {
                mode = LockMode::Optimistic;
            }
            transaction
        })?;
        let OpenTransaction { metadata, clock, .. } = *self.transaction.insert(transaction);
        let clock = self.clock.map_or(clock, |previous| clock.compensate_latency(previous));
        self.clock = Some(clock);
        Ok((metadata, clock))
    }

    fn find_transaction(&mut self) -> Option<(&mut OpenTransaction, &mut Session)> {
        self.transaction.take_if(|transaction| !transaction.is_open(&self.session));
        Some((self.transaction.as_mut()?, &mut self.session))
    }

    fn take_transaction(&mut self) -> Result<OpenTransaction> {
        let transaction = self.transaction.take();
        transaction.filter(|open| open.is_open(&self.session)).ok_or_else(build_closed_error)
    }

    /// In a transaction, notes that it depends on `keys`, and returns its prefetched rows.
    fn record_reads<'a>(
        &mut self,
        keys: impl IntoIterator<Item = ConflictKey<'a>>,
    ) -> Option<&RowCache> {
        let (transaction, _) = self.find_transaction()?;
        transaction.conflict_keys.add_reads(keys);
        Some(&transaction.cache)
    }
}

fn build_lock_error() -> StoreError {
    StoreError::Unavailable("another session holds the store's lock".into())
}

fn build_closed_error() -> StoreError {
    StoreError::Unavailable("the transaction's connection was closed".into())
}

impl Drop for PostgresStore {
    fn drop(&mut self) {
        if let Some(lease) = &self.lease {
            let _ = lease.release_claims(&mut self.session);
        }
    }
}

impl Store for PostgresStore {
    fn begin_transaction(&mut self) -> Result<(StoreMetadata, ClockReading)> {
        self.begin_with_mode(LockMode::Exclusive, &ReadBatch::default())
    }

    fn begin_concurrent_transaction(
        &mut self,
        reads: &ReadBatch,
    ) -> Result<(StoreMetadata, ClockReading)> {
        self.begin_with_mode(self.contention.select_mode(), reads)
    }

    fn prefetch_rows(&mut self, reads: &ReadBatch) -> Result<()> {
        let (transaction, session) = self.find_transaction().ok_or_else(build_closed_error)?;
        transaction.prefetch_rows(session, reads)
    }

    fn allocate_delivery_ids(&mut self, _: DeliveryId, count: usize) -> Result<Vec<DeliveryId>> {
        let (transaction, session) = self.find_transaction().ok_or_else(build_closed_error)?;
        transaction.allocate_delivery_ids(session, count)
    }

    fn finalize_delivery_ids(&mut self, through: DeliveryId) -> Result<()> {
        let sql = "UPDATE hookproof_head SET last_final_delivery = $1 WHERE single AND last_final_delivery < $1";
        self.session.run_query(sql, vec![&to_bigint(through)]).map(drop)
    }

    fn commit_transaction(&mut self, changes: &Changes) -> Result<()> {
        let (owner, transaction) = (self.get_owner(), self.take_transaction()?);
        let is_exclusive = transaction.mode == LockMode::Exclusive;
        let result = if changes.is_empty() && changes.metadata == transaction.metadata {
            transaction.roll_back(&mut self.session)?;
            Ok(true)
        } else {
            transaction.try_commit(&mut self.session, changes, owner)
        };
        match result {
            Ok(true) => {
                self.contention.record_commit();
                self.session.activity.lock().has_timed_out = false;
                Ok(())
            }
            Ok(false) if is_exclusive => Err(build_lock_error()),
            Ok(false) => {
                self.contention.record_conflict();
                Err(StoreError::Conflict)
            }
            Err(error) => {
                // After a transient error the commit may have succeeded, with claims that this
                // sender will never send. With a new owner id, those expire like a crashed sender's.
                if error.is_transient()
                    && let Some(lease) = &mut self.lease
                {
                    *lease = Lease::with_random_owner();
                }
                Err(error)
            }
        }
    }

    fn get_owner(&self) -> OwnerId {
        self.lease.as_ref().map_or(OwnerId::EXCLUSIVE, |lease| lease.owner)
    }

    fn run_recovery_scan(&mut self) -> Result<RecoveryScan> {
        let mut scan = RecoveryScan::default();
        if self.renew_lease()? {
            (self.next_scanned_queue, self.is_scan_urgent) = (i64::MIN, true);
            let rows = self.session.run_query(SELECT_ABANDONED, vec![])?;
            for (id, delivery) in decode_rows(&rows, decode_delivery)? {
                scan.abandoned_attempts
                    .push(AttemptId { delivery: id, number: delivery.attempt_count });
            }
        }
        let limit =
            if self.is_scan_urgent { MAX_QUEUES_PER_URGENT_SCAN } else { MAX_QUEUES_PER_SCAN };
        let rows = self
            .session
            .run_query(SELECT_QUEUES, vec![&self.next_scanned_queue, &to_sql_limit(limit)])?;
        self.next_scanned_queue = rows.get(limit - 1).map_or(i64::MIN, |row| row.get(0));
        self.is_scan_urgent &= rows.len() == limit;
        scan.queues = rows.iter().map(|row| (get_unsigned(row, 0), get_time(row, 1))).collect();
        Ok(scan)
    }

    /// Takes the store's lock. The recovery scan's renewal of the lease is the durable write.
    fn probe_write_path(&mut self) -> Result<()> {
        let queries = ["BEGIN", SET_LOCK_TIMEOUT, ACQUIRE_LOCK, SELECT_METADATA, "ROLLBACK"];
        let queries = queries.map(|sql| (sql, vec![]));
        let results = self.wait_for_lock(|session| session.try_begin_transaction(&queries))?;
        decode_metadata(&results[3]).map(drop)
    }

    fn get_metadata(&mut self) -> Result<StoreMetadata> {
        if let Some((transaction, _)) = self.find_transaction() {
            return Ok(transaction.metadata);
        }
        Ok(decode_metadata(&self.session.run_query(SELECT_METADATA, vec![])?)?.0)
    }

    fn get_deliveries(&mut self, ids: &[DeliveryId]) -> Result<Vec<(DeliveryId, Delivery)>> {
        let cache = self.record_reads(ids.iter().copied().map(ConflictKey::Delivery));
        if let Some(deliveries) = cache.and_then(|cache| cache.deliveries.get_rows(ids)) {
            return Ok(deliveries);
        }
        decode_deliveries(&self.select_by_ids(SELECT_DELIVERIES, ids)?)
    }

    fn get_specs(&mut self, ids: &[DeliveryId]) -> Result<Vec<(DeliveryId, Bytes)>> {
        let cache = self.record_reads(ids.iter().copied().map(ConflictKey::Spec));
        if let Some(specs) = cache.and_then(|cache| cache.specs.get_rows(ids)) {
            return Ok(specs);
        }
        let sql = get_row_statements(RowTable::Specs).select_values;
        decode_rows(&self.select_by_ids(sql, ids)?, copy_bytes)
    }

    fn get_payloads(&mut self, sizes: &[(PayloadId, usize)]) -> Result<Vec<(PayloadId, Bytes)>> {
        let ids: Vec<_> = sizes.iter().map(|(id, _)| *id).collect();
        if let Some(payloads) =
            self.record_reads([]).and_then(|cache| cache.payloads.get_rows(&ids))
        {
            return Ok(payloads);
        }
        let sql = get_row_statements(RowTable::Payloads).select_values;
        self.session.extend_timeouts(sizes.iter().map(|(_, size)| size).sum())?;
        Ok(self.select_by_ids(sql, &ids)?.into_iter().map(to_payload).collect())
    }

    fn get_event_records(
        &mut self,
        positions: &[LogPosition],
    ) -> Result<Vec<(LogPosition, EventRecord)>> {
        let sql =
            "SELECT id, event, previous FROM hookproof_events WHERE id = ANY ($1) ORDER BY id";
        decode_events(&self.select_by_ids(sql, positions)?)
    }

    fn read_log_records(
        &mut self,
        after: LogPosition,
        limit: usize,
    ) -> Result<Vec<(LogPosition, EventRecord)>> {
        let sql =
            "SELECT id, event, previous FROM hookproof_events WHERE id > $1 ORDER BY id LIMIT $2";
        decode_events(&self.session.run_query(sql, vec![&to_bigint(after), &to_sql_limit(limit)])?)
    }

    fn list_event_chains(
        &mut self,
        last_events: &[LogPosition],
        after: LogPosition,
        limit: usize,
    ) -> Result<Vec<LogPosition>> {
        if last_events.iter().all(|position| *position <= after) {
            return Ok(Vec::new());
        }
        let sql = "
            WITH RECURSIVE chain AS (
                SELECT id, previous, 1::bigint AS length FROM hookproof_events WHERE id = ANY ($1)
                UNION ALL
                SELECT e.id, e.previous, length + 1 FROM chain JOIN hookproof_events e ON e.id = chain.previous
                WHERE chain.previous > $2 AND length < $3)
            SELECT id FROM chain WHERE id > $2 ORDER BY id";
        let last_events: Vec<_> = last_events.iter().copied().map(to_bigint).collect();
        let (after, limit) = (to_bigint(after), to_sql_limit(limit));
        let rows = self.session.run_query(sql, vec![&last_events, &after, &limit])?;
        Ok(rows.iter().map(|row| get_unsigned(row, 0)).collect())
    }

    fn find_by_keys(
        &mut self,
        ranges: &[RangeInclusive<DeduplicationKey>],
    ) -> Result<Vec<(DeduplicationKey, DeliveryId)>> {
        // A wider range is a search by event id.
        let keys = ranges.iter().filter(|range| range.start() == range.end());
        let keys: Vec<_> = keys.map(|range| *range.start()).collect();
        let cache = self.record_reads(keys.iter().copied().map(ConflictKey::Deduplication));
        let cache = cache.filter(|_| keys.len() == ranges.len());
        let mut matches = Vec::new();
        if let Some(groups) = cache.and_then(|cache| cache.ids_by_key.get_rows(&keys)) {
            for (key, ids) in groups {
                matches.extend(ids.into_iter().map(|id| (key, id)));
            }
        } else {
            let (starts, ends): (Vec<_>, Vec<_>) = ranges
                .iter()
                .map(|range| (to_bigint(*range.start()), to_bigint(*range.end())))
                .unzip();
            let rows = self.session.run_query(SELECT_BY_KEY_RANGES, vec![&starts, &ends])?;
            matches.extend(rows.iter().map(|row| (get_unsigned(row, 0), get_unsigned(row, 1))));
        }
        matches.sort_unstable();
        matches.dedup();
        Ok(matches)
    }

    fn find_by_states(
        &mut self,
        states: &[State],
        after: DeliveryId,
        limit: usize,
    ) -> Result<Vec<DeliveryId>> {
        // The row comparison makes the planner use the index on (state, id).
        let sql = "
            SELECT id FROM unnest($1::integer[]) requested, LATERAL (
                SELECT id FROM hookproof_deliveries WHERE (state, id) > (requested, $2) AND state <= requested
                ORDER BY state, id LIMIT $3) found
            ORDER BY id LIMIT $3";
        let states: Vec<i32> = states.iter().map(|state| (*state).into()).collect();
        let (after, limit) = (to_bigint(after), to_sql_limit(limit));
        let rows = self.session.run_query(sql, vec![&states, &after, &limit])?;
        Ok(rows.iter().map(|row| get_unsigned(row, 0)).collect())
    }

    fn peek_queues(&mut self, ranges: &[QueueRange]) -> Result<Vec<QueueEntry>> {
        if let Some(entries) = self.record_reads([]).and_then(|cache| cache.peek_queues(ranges)) {
            return Ok(entries);
        }
        let [queues, times, ids, limits] = &to_queue_columns(ranges.iter().copied());
        let rows =
            self.session.run_query(SELECT_QUEUE_ENTRIES, vec![queues, times, ids, limits])?;
        Ok(rows.iter().map(to_queue_entry).collect())
    }

    fn count_in_flight(&mut self, queues: &[QueueId]) -> Result<Vec<usize>> {
        self.record_reads(queues.iter().copied().map(ConflictKey::Queue));
        let sql = "
            SELECT (SELECT count(*) FROM hookproof_deliveries WHERE lane = queue AND owner IS NOT NULL)
            FROM unnest($1::bigint[]) WITH ORDINALITY q (queue, position) ORDER BY position";
        self.count_by_queue(sql, queues)
    }

    fn count_pending(&mut self, queues: &[QueueId]) -> Result<Vec<usize>> {
        // Each count matches a partial index. The last is for those that an ordering key holds.
        let sql = "
            SELECT (SELECT count(*) FROM hookproof_deliveries WHERE lane = queue AND owner IS NOT NULL)
                + (SELECT count(*) FROM hookproof_deliveries WHERE lane = queue AND due IS NOT NULL)
                + (SELECT count(*) FROM hookproof_deliveries WHERE lane = queue AND state = 1 AND due IS NULL)
            FROM unnest($1::bigint[]) WITH ORDINALITY q (queue, position) ORDER BY position";
        self.count_by_queue(sql, queues)
    }

    fn get_queue_stats(&mut self) -> Result<QueueStats> {
        let count_sql = "SELECT count(*) FROM hookproof_deliveries WHERE state = ANY ($1)";
        let pending_states = vec![State::Scheduled as i32, State::InFlight as i32];
        let dead_letter_states = vec![State::DeadLettered as i32];
        let results = self.session.run_pipeline(&[
            (count_sql, vec![&pending_states]),
            (count_sql, vec![&dead_letter_states]),
            (SELECT_QUEUES, vec![&i64::MIN, &i64::MAX]),
            (SELECT_METADATA, vec![]),
        ])?;
        let now = decode_metadata(&results[3])?.1.monotonic;
        let due_ages = results[2].iter().map(|row| now.saturating_duration_since(get_time(row, 1)));
        Ok(QueueStats {
            pending_count: get_unsigned(&results[0][0], 0),
            dead_letter_count: get_unsigned(&results[1][0], 0),
            oldest_due_age: due_ages.max().unwrap_or_default(),
            available_disk_bytes: None,
        })
    }

    fn get_records(&mut self, keys: &[Vec<u8>]) -> Result<Vec<(Vec<u8>, Bytes)>> {
        let cache = self.record_reads(keys.iter().map(|key| ConflictKey::Record(key)));
        if let Some(records) = cache.and_then(|cache| cache.records.get_rows(keys)) {
            return Ok(records);
        }
        Ok(to_key_values(&self.session.run_query(SELECT_RECORDS, vec![&keys])?))
    }

    fn list_records(
        &mut self,
        prefix: &[u8],
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Bytes)>> {
        let cache =
            self.record_reads(keys::get_endpoint_index_prefix(prefix).map(ConflictKey::Record));
        let records = match cache.and_then(|cache| cache.list_records(prefix, after, limit)) {
            Some(records) => records,
            None => {
                let sql = "SELECT key, value FROM hookproof_records WHERE key >= $1 AND key > $2 AND key < $3 ORDER BY key LIMIT $4";
                let (end, limit) = (build_prefix_end(prefix), to_sql_limit(limit));
                to_key_values(&self.session.run_query(sql, vec![&prefix, &after, &end, &limit])?)
            }
        };
        self.record_reads(records.iter().map(|(key, _)| ConflictKey::Record(key)));
        Ok(records)
    }

    fn scan_rows(
        &mut self,
        table: RowTable,
        after: u64,
        max_rows: usize,
        max_bytes: usize,
    ) -> Result<Vec<(u64, Bytes)>> {
        let RowStatements { select_sizes, select_values, .. } = get_row_statements(table);
        let (after, limit) = (to_bigint(after), to_sql_limit(max_rows));
        let (mut ids, mut byte_count) = (Vec::new(), 0);
        for row in self.session.run_query(select_sizes, vec![&after, &limit])? {
            if byte_count < max_bytes {
                ids.push(get_unsigned::<u64>(&row, 0));
                byte_count += row.get::<_, i32>(1) as usize;
            }
        }
        self.session.extend_timeouts(byte_count)?;
        decode_rows(&self.select_by_ids(select_values, &ids)?, copy_bytes)
    }

    /// Includes expired leases that are not yet removed, since an outage expires every lease.
    fn list_owners(&mut self) -> Result<Vec<OwnerId>> {
        // A migration has checked that no sender is running.
        if self.lease.is_none() {
            return Ok(Vec::new());
        }
        let rows = self.session.run_query("SELECT owner FROM hookproof_senders", vec![])?;
        Ok(rows.iter().map(|row| get_unsigned(row, 0)).collect())
    }

    /// The server's files are left to its vacuum.
    fn erase_replaced_values(&mut self) -> Result<()> {
        Ok(())
    }
}
