//! Starts and ends a transaction, under the locks that its [`LockMode`] takes.

use std::{mem, time::Instant};

use hookproof_proto::limits::MIB;

use super::{
    conflict_keys::ConflictKeys,
    contention::LockMode,
    payload_upload::upload_payloads,
    prefetch::{Prefetch, RowCache},
    rows::{decode_metadata, get_unsigned},
    schema::ACQUIRE_LOCK,
    session::{Query, Session},
    write::CommitArguments,
};
use crate::{
    domain::{
        ids::{DeliveryId, OwnerId},
        metadata::StoreMetadata,
        time::ClockReading,
    },
    store::{
        changes::Changes,
        error::{Result, StoreError},
        read_batch::ReadBatch,
    },
};

pub const SELECT_METADATA: &str = "
    SELECT format, head, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint, last_delivery, last_event, commit_count
    FROM hookproof_head WHERE single";
/// Each wait for a lock is short, so that a waiting sender can expire the lease of its holder.
pub const SET_LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '1s'";
const BEGIN_SNAPSHOT: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ";
/// A transaction without a lock delays only vacuum, so it may compute for longer between queries.
const EXTEND_IDLE_TIMEOUT: &str = "SET LOCAL idle_in_transaction_session_timeout = '20s'";
/// This lock is for the session, since it is taken before the snapshot and released after the commit.
const ACQUIRE_CONTENTION_LOCK: &str =
    "SELECT pg_advisory_lock(hashtext('hookproof'), hashtext(current_schema() || ' contention'))";
const RELEASE_CONTENTION_LOCK: &str =
    "SELECT pg_advisory_unlock(hashtext('hookproof'), hashtext(current_schema() || ' contention'))";
/// More than this is streamed before the commit, which takes further round trips.
const MAX_PAYLOAD_ARGUMENT_BYTES: usize = 8 * MIB;

pub struct OpenTransaction {
    pub mode: LockMode,
    pub metadata: StoreMetadata,
    pub clock: ClockReading,
    pub cache: RowCache,
    pub conflict_keys: ConflictKeys,
    /// The number of commits that its snapshot includes.
    commit_count: u64,
    started_at: Instant,
}

fn to_queries<'a>(statements: &[&'static str]) -> Vec<Query<'a>> {
    statements.iter().map(|sql| (*sql, vec![])).collect()
}

impl OpenTransaction {
    /// Takes one round trip, which includes `reads`. Returns `None` if the lock was not available.
    pub fn try_begin(
        session: &mut Session,
        mode: LockMode,
        reads: &ReadBatch,
    ) -> Result<Option<Self>> {
        let mut queries = to_queries(match mode {
            LockMode::Optimistic => &[BEGIN_SNAPSHOT, EXTEND_IDLE_TIMEOUT, SELECT_METADATA],
            LockMode::Contended => &[
                "BEGIN",
                SET_LOCK_TIMEOUT,
                ACQUIRE_CONTENTION_LOCK,
                "COMMIT",
                BEGIN_SNAPSHOT,
                SELECT_METADATA,
            ],
            LockMode::Exclusive => &["BEGIN", SET_LOCK_TIMEOUT, ACQUIRE_LOCK, SELECT_METADATA],
        });
        let metadata_index = queries.len() - 1;
        let mut cache = RowCache::default();
        let prefetch = Prefetch::new(&cache, reads);
        queries.extend(prefetch.list_queries());
        let Some(mut results) = session.try_begin_transaction(&queries)? else { return Ok(None) };
        let head = &results[metadata_index];
        let (metadata, clock) = decode_metadata(head)?;
        let commit_count = get_unsigned(&head[0], 5);
        cache.insert_results(prefetch, results.split_off(metadata_index + 1))?;
        let (conflict_keys, started_at) = (ConflictKeys::default(), Instant::now());
        Ok(Some(Self { mode, metadata, clock, cache, conflict_keys, commit_count, started_at }))
    }

    /// A failed call closes the connection, which ends the transaction.
    pub fn is_open(&self, session: &Session) -> bool {
        session.last_failure_at.is_none_or(|time| time < self.started_at)
    }

    pub fn prefetch_rows(&mut self, session: &mut Session, reads: &ReadBatch) -> Result<()> {
        let prefetch = Prefetch::new(&self.cache, reads);
        let queries = prefetch.list_queries();
        if queries.is_empty() {
            return Ok(());
        }
        session.extend_timeouts(reads.payloads.iter().map(|(_, size)| size).sum())?;
        let results = session.run_pipeline(&queries)?;
        self.cache.insert_results(prefetch, results)
    }

    pub fn allocate_delivery_ids(
        &mut self,
        session: &mut Session,
        count: usize,
    ) -> Result<Vec<DeliveryId>> {
        if self.cache.reserved_ids.len() < count {
            let reads = ReadBatch { new_delivery_count: count, ..ReadBatch::default() };
            self.prefetch_rows(session, &reads)?;
        }
        let ids: Vec<_> = self.cache.reserved_ids.drain(..count).collect();
        if ids.first().is_some_and(|id| *id <= self.metadata.last_delivery) {
            return Err(StoreError::Failed(
                "the sequence hookproof_delivery_ids is behind the stored deliveries, as after \
                 logical replication; start the sender again, which advances it"
                    .into(),
            ));
        }
        Ok(ids)
    }

    pub fn roll_back(self, session: &mut Session) -> Result<()> {
        let mut queries = to_queries(&["ROLLBACK"]);
        if self.mode == LockMode::Contended {
            queries.push((RELEASE_CONTENTION_LOCK, vec![]));
        }
        session.run_pipeline(&queries).map(drop)
    }

    /// Takes one round trip. Returns `false`, and changes nothing, if another commit conflicts or
    /// the store's lock is not available.
    pub fn try_commit(
        mut self,
        session: &mut Session,
        changes: &Changes,
        owner: OwnerId,
    ) -> Result<bool> {
        self.conflict_keys.add_changes(&self.metadata, changes);
        let mut arguments = CommitArguments::new(
            &self.metadata,
            self.commit_count,
            self.conflict_keys,
            changes,
            owner,
        );
        drop(self.cache);
        // Except under the store's lock, the commit must see what has followed the snapshot.
        let mut has_snapshot = self.mode != LockMode::Exclusive;
        if let Some(byte_count) = arguments.omit_large_payloads(MAX_PAYLOAD_ARGUMENT_BYTES) {
            if mem::take(&mut has_snapshot) {
                session.run_script("ROLLBACK; BEGIN")?;
            }
            session.extend_timeouts(byte_count)?;
            upload_payloads(session, changes)?;
        }
        let mut queries = to_queries(if has_snapshot { &["ROLLBACK"] } else { &[] });
        let result_index = queries.len();
        queries.extend(arguments.list_queries());
        queries.extend((!has_snapshot).then_some(("COMMIT", vec![])));
        if self.mode == LockMode::Contended {
            queries.push((RELEASE_CONTENTION_LOCK, vec![]));
        }
        session.extend_timeouts(arguments.count_bytes())?;
        Ok(session.run_pipeline(&queries)?[result_index][0].get(0))
    }
}
