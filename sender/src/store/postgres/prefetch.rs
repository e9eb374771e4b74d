//! Runs the reads of a [`ReadBatch`] in one round trip, and keeps their rows until the transaction
//! ends. A transaction reads one snapshot, so the rows cannot become stale.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::Hash,
};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use tokio_postgres::Row;

use super::{
    queries::{
        SELECT_BY_KEY_RANGES, SELECT_DELIVERIES, SELECT_QUEUE_ENTRIES, SELECT_RECORDS,
        build_prefix_end, to_queue_columns, to_queue_entry,
    },
    row_statements::get_row_statements,
    rows::{
        copy_bytes, decode_deliveries, decode_rows, get_unsigned, to_bigint, to_key_values,
        to_payload, to_sql_limit,
    },
    session::Query,
};
use crate::{
    domain::{
        delivery_state::Delivery,
        ids::{DeduplicationKey, DeliveryId, PayloadId, QueueId},
    },
    store::{
        changes::RowTable,
        error::Result,
        interface::{QueueEntry, QueueRange},
        read_batch::ReadBatch,
    },
};

const SELECT_BY_PREFIXES: &str = "
    SELECT key, value, position
    FROM unnest($1::bytea[], $2::bytea[]) WITH ORDINALITY r (low, high, position), LATERAL (
        SELECT key, value FROM hookproof_records WHERE key >= low AND key < high ORDER BY key LIMIT $3) found
    ORDER BY position, key LIMIT $3";
const RESERVE_DELIVERY_IDS: &str =
    "SELECT ARRAY(SELECT nextval('hookproof_delivery_ids') FROM generate_series(1, $1::bigint))";
/// The prefixes beyond this many rows are left to later reads.
const MAX_PREFIX_ROWS: usize = 4096;
/// A queue with this many entries is left to a later read, which knows how many it needs.
const MAX_QUEUE_ENTRIES: usize = 8;

/// Has an entry for each key that was read, with `None` if the row does not exist.
pub struct CachedRows<K, V>(HashMap<K, Option<V>>);

impl<K, V> Default for CachedRows<K, V> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Clone + Ord + Hash, V: Clone> CachedRows<K, V> {
    /// Returns the existing rows in ascending order, or `None` unless every key was read.
    pub fn get_rows<'a>(&'a self, keys: impl IntoIterator<Item = &'a K>) -> Option<Vec<(K, V)>> {
        let entries = keys.into_iter().map(|key| Some((key, self.0.get(key)?)));
        let entries: BTreeMap<_, _> = entries.collect::<Option<_>>()?;
        let rows = entries.into_iter().filter_map(|(key, row)| Some((key.clone(), row.clone()?)));
        Some(rows.collect())
    }

    fn list_missing_keys<'a>(&self, keys: impl IntoIterator<Item = &'a K>) -> Vec<K>
    where
        K: 'a,
    {
        let mut distinct_keys = HashSet::default();
        let is_missing = |key: &&'a K| !self.0.contains_key(key) && distinct_keys.insert(*key);
        keys.into_iter().filter(is_missing).cloned().collect()
    }

    fn insert_rows(
        &mut self,
        keys: impl IntoIterator<Item = K>,
        rows: impl IntoIterator<Item = (K, V)>,
    ) {
        self.0.extend(keys.into_iter().map(|key| (key, None)));
        self.0.extend(rows.into_iter().map(|(key, value)| (key, Some(value))));
    }
}

impl<K: Clone + Ord + Hash, V: Clone> CachedRows<K, Vec<V>> {
    fn insert_groups(
        &mut self,
        keys: impl IntoIterator<Item = K>,
        rows: impl IntoIterator<Item = (K, V)>,
    ) {
        self.insert_rows(keys, []);
        for (key, value) in rows {
            self.0.entry(key).or_default().get_or_insert_default().push(value);
        }
    }
}

#[derive(Default)]
pub struct RowCache {
    pub deliveries: CachedRows<DeliveryId, Delivery>,
    pub specs: CachedRows<DeliveryId, Bytes>,
    pub payloads: CachedRows<PayloadId, Bytes>,
    pub ids_by_key: CachedRows<DeduplicationKey, Vec<DeliveryId>>,
    pub records: CachedRows<Vec<u8>, Bytes>,
    records_by_prefix: CachedRows<Vec<u8>, Vec<(Vec<u8>, Bytes)>>,
    queues: CachedRows<QueueId, Vec<QueueEntry>>,
    /// The ids that the transaction has taken from the sequence and not yet used.
    pub reserved_ids: VecDeque<DeliveryId>,
}

/// The parameters of the queries for what a [`RowCache`] lacks.
pub struct Prefetch {
    delivery_ids: Vec<i64>,
    spec_ids: Vec<i64>,
    payload_ids: Vec<i64>,
    deduplication_keys: Vec<i64>,
    record_keys: Vec<Vec<u8>>,
    prefixes: Vec<Vec<u8>>,
    prefix_ends: Vec<Vec<u8>>,
    max_prefix_rows: i64,
    queue_columns: [Vec<i64>; 4],
    id_count: i64,
}

fn to_bigints(ids: Vec<impl Into<u64>>) -> Vec<i64> {
    ids.into_iter().map(to_bigint).collect()
}

fn to_ids<Id: From<u64>>(values: &[i64]) -> impl Iterator<Item = Id> {
    values.iter().map(|value| Id::from(*value as u64))
}

impl Prefetch {
    pub fn new(cache: &RowCache, reads: &ReadBatch) -> Self {
        let prefixes = cache.records_by_prefix.list_missing_keys(&reads.record_prefixes);
        let queues = cache.queues.list_missing_keys(&reads.queues).into_iter();
        let payload_ids = reads.payloads.iter().map(|(id, _)| id);
        let keys = cache.ids_by_key.list_missing_keys(&reads.deduplication_keys);
        Self {
            delivery_ids: to_bigints(cache.deliveries.list_missing_keys(&reads.deliveries)),
            spec_ids: to_bigints(cache.specs.list_missing_keys(&reads.specs)),
            payload_ids: to_bigints(cache.payloads.list_missing_keys(payload_ids)),
            deduplication_keys: to_bigints(keys),
            record_keys: cache.records.list_missing_keys(&reads.record_keys),
            prefix_ends: prefixes.iter().map(|prefix| build_prefix_end(prefix)).collect(),
            prefixes,
            max_prefix_rows: to_sql_limit(MAX_PREFIX_ROWS),
            queue_columns: to_queue_columns(
                queues.map(|queue| QueueRange::from_front(queue, MAX_QUEUE_ENTRIES)),
            ),
            id_count: to_sql_limit(
                reads.new_delivery_count.saturating_sub(cache.reserved_ids.len()),
            ),
        }
    }

    /// Returns each possible query, or `None` in its position if it has nothing to read.
    fn build_queries(&self) -> [Option<Query<'_>>; 8] {
        let select_values = |table| get_row_statements(table).select_values;
        let (keys, [queues, times, ids, limits]) = (&self.deduplication_keys, &self.queue_columns);
        let queries: [(usize, Query<'_>); 8] = [
            (self.delivery_ids.len(), (SELECT_DELIVERIES, vec![&self.delivery_ids])),
            (self.spec_ids.len(), (select_values(RowTable::Specs), vec![&self.spec_ids])),
            (self.payload_ids.len(), (select_values(RowTable::Payloads), vec![&self.payload_ids])),
            (keys.len(), (SELECT_BY_KEY_RANGES, vec![keys, keys])),
            (self.record_keys.len(), (SELECT_RECORDS, vec![&self.record_keys])),
            (
                self.prefixes.len(),
                (
                    SELECT_BY_PREFIXES,
                    vec![&self.prefixes, &self.prefix_ends, &self.max_prefix_rows],
                ),
            ),
            (queues.len(), (SELECT_QUEUE_ENTRIES, vec![queues, times, ids, limits])),
            (self.id_count as usize, (RESERVE_DELIVERY_IDS, vec![&self.id_count])),
        ];
        queries.map(|(key_count, query)| (key_count > 0).then_some(query))
    }

    pub fn list_queries(&self) -> Vec<Query<'_>> {
        self.build_queries().into_iter().flatten().collect()
    }
}

impl RowCache {
    /// `results` has the rows of each of `prefetch.list_queries()`.
    pub fn insert_results(&mut self, prefetch: Prefetch, results: Vec<Vec<Row>>) -> Result<()> {
        let mut results = results.into_iter();
        let [deliveries, specs, payloads, matches, records, prefix_rows, entries, reserved_ids] =
            prefetch
                .build_queries()
                .map(|query| query.and_then(|_| results.next()).unwrap_or_default());

        self.deliveries
            .insert_rows(to_ids(&prefetch.delivery_ids), decode_deliveries(&deliveries)?);
        self.specs.insert_rows(to_ids(&prefetch.spec_ids), decode_rows(&specs, copy_bytes)?);
        let payloads = payloads.into_iter().map(to_payload);
        self.payloads.insert_rows(to_ids(&prefetch.payload_ids), payloads);
        let matches = matches.iter().map(|row| (get_unsigned(row, 0), get_unsigned(row, 1)));
        self.ids_by_key.insert_groups(to_ids(&prefetch.deduplication_keys), matches);
        self.records.insert_rows(prefetch.record_keys, to_key_values(&records));
        self.insert_prefix_rows(&prefetch.prefixes, &prefix_rows);
        let entries = entries.iter().map(to_queue_entry).map(|entry| (entry.queue, entry));
        self.queues.insert_groups(to_ids(&prefetch.queue_columns[0]), entries);
        for row in reserved_ids {
            self.reserved_ids.extend(to_ids::<DeliveryId>(&row.get::<_, Vec<i64>>(0)));
        }
        Ok(())
    }

    fn insert_prefix_rows(&mut self, prefixes: &[Vec<u8>], rows: &[Row]) {
        let get_index = |row: &Row| row.get::<_, i64>(2) as usize - 1;
        let complete_count = rows.get(MAX_PREFIX_ROWS - 1).map_or(prefixes.len(), get_index);
        let rows = &rows[..rows.partition_point(|row| get_index(row) < complete_count)];
        let row_prefixes = rows.iter().map(|row| prefixes[get_index(row)].clone());
        self.records_by_prefix.insert_groups(
            prefixes[..complete_count].iter().cloned(),
            row_prefixes.zip(to_key_values(rows)),
        );
    }

    /// Returns `None` unless all the records with `prefix` were read.
    pub fn list_records(
        &self,
        prefix: &[u8],
        after: &[u8],
        limit: usize,
    ) -> Option<Vec<(Vec<u8>, Bytes)>> {
        let records = self.records_by_prefix.0.get(prefix)?.iter().flatten();
        Some(records.filter(|(key, _)| &key[..] > after).take(limit).cloned().collect())
    }

    /// Returns `None` unless all the entries of each queue were read.
    pub fn peek_queues(&self, ranges: &[QueueRange]) -> Option<Vec<QueueEntry>> {
        let mut found = Vec::new();
        for range in ranges {
            let entries = self.queues.0.get(&range.queue)?.as_deref().unwrap_or_default();
            if entries.len() == MAX_QUEUE_ENTRIES {
                return None;
            }
            let entries = entries.iter().filter(|entry| (entry.due_at, entry.id) >= range.start);
            found.extend(entries.take(range.limit));
        }
        Some(found)
    }
}
