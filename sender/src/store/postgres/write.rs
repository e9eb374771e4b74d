//! The arguments of `hookproof_commit`, which takes each table's rows as one array per column.

use prost::Message;

use super::{
    conflict_keys::ConflictKeys, notifications::format_notification,
    row_statements::get_row_statements, rows::to_bigint, session::Query,
};
use crate::{
    domain::{
        delivery_state::Delivery,
        ids::{DeliveryId, OwnerId},
        metadata::StoreMetadata,
        time::MonotonicTime,
    },
    store::{
        changes::{Changes, PayloadChange, RowTable},
        format::{DeliveryRecord, FORMAT_VERSION, MetadataRecord},
    },
};

const COMMIT_CHANGES: &str = "
    SELECT hookproof_commit(
        $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20,
        $21, $22, $23, $24, $25, $26, $27, $28, $29, $30, $31, $32, $33, $34, $35, $36)";

#[derive(Default)]
struct DeliveryColumns {
    ids: Vec<i64>,
    states: Vec<i32>,
    due_times: Vec<Option<i64>>,
    owners: Vec<Option<i64>>,
    records: Vec<Vec<u8>>,
    deduplication_keys: Vec<i64>,
    queues: Vec<i64>,
}

impl DeliveryColumns {
    fn push_row(&mut self, id: DeliveryId, delivery: &Delivery) {
        self.ids.push(to_bigint(id));
        self.states.push(delivery.state.to_proto().into());
        self.due_times.push(delivery.get_due_time().map(MonotonicTime::as_micros));
        self.owners.push(delivery.state.get_claim().map(|claim| to_bigint(claim.owner)));
        self.records.push(DeliveryRecord::from(delivery).encode_to_vec());
        self.deduplication_keys.push(to_bigint(delivery.deduplication_key));
        self.queues.push(to_bigint(delivery.queue));
    }
}

/// The changes to a table that consists of a key and a value.
#[derive(Default)]
struct KeyValueColumns<K, V> {
    keys: Vec<K>,
    values: Vec<V>,
    deleted_keys: Vec<K>,
}

impl<K, V> KeyValueColumns<K, V> {
    fn push_change(&mut self, key: K, value: Option<V>) {
        match value {
            Some(value) => {
                self.keys.push(key);
                self.values.push(value);
            }
            None => self.deleted_keys.push(key),
        }
    }
}

impl<K, V: AsRef<[u8]>> KeyValueColumns<K, V> {
    fn count_bytes(&self) -> usize {
        self.values.iter().map(|value| value.as_ref().len()).sum()
    }
}

type RowColumns<'a> = KeyValueColumns<i64, &'a [u8]>;

#[derive(Default)]
pub struct CommitArguments<'a> {
    snapshot_commit_count: i64,
    conflict_keys: ConflictKeys,
    /// `None` if the metadata has changed only in the two counters that follow.
    head: Option<Vec<u8>>,
    last_delivery: i64,
    last_event: i64,
    snapshot_last_event: i64,
    inserts: DeliveryColumns,
    updates: DeliveryColumns,
    deleted_ids: Vec<i64>,
    new_specs: RowColumns<'a>,
    /// The substitutes for the lost specs of existing deliveries.
    replaced_specs: RowColumns<'a>,
    payloads: RowColumns<'a>,
    events: KeyValueColumns<i64, Vec<u8>>,
    previous_positions: Vec<i64>,
    records: KeyValueColumns<&'a [u8], &'a [u8]>,
    /// Each table's statement with its rows. Only an exclusive transaction has any.
    rewrites: Vec<(&'static str, RowColumns<'a>)>,
    notification: Option<String>,
}

impl<'a> CommitArguments<'a> {
    /// `initial` and `commit_count` describe the snapshot to which `changes` were made.
    pub fn new(
        initial: &StoreMetadata,
        commit_count: u64,
        conflict_keys: ConflictKeys,
        changes: &'a Changes,
        owner: OwnerId,
    ) -> Self {
        let StoreMetadata { last_delivery, last_event, .. } = changes.metadata;
        let has_new_head =
            changes.metadata != StoreMetadata { last_delivery, last_event, ..*initial };
        let mut arguments = Self {
            snapshot_commit_count: to_bigint(commit_count),
            conflict_keys,
            head: has_new_head.then(|| MetadataRecord::from(changes.metadata).encode_to_vec()),
            last_delivery: to_bigint(last_delivery),
            last_event: to_bigint(last_event),
            snapshot_last_event: to_bigint(initial.last_event),
            notification: (!changes.events.is_empty()).then(|| format_notification(changes, owner)),
            ..Self::default()
        };
        arguments.add_rows(changes);
        arguments
    }

    fn add_rows(&mut self, changes: &'a Changes) {
        for (id, change) in &changes.deliveries {
            match (&change.before, &change.after) {
                (None, Some(delivery)) => self.inserts.push_row(*id, delivery),
                (Some(_), Some(delivery)) => self.updates.push_row(*id, delivery),
                (_, None) => self.deleted_ids.push(to_bigint(*id)),
            }
        }
        for (id, spec) in &changes.specs {
            let is_new = changes.is_insertion(*id);
            let specs = if is_new { &mut self.new_specs } else { &mut self.replaced_specs };
            specs.push_change(to_bigint(*id), Some(spec));
        }
        for (id, change) in &changes.payloads {
            let payload = match change {
                PayloadChange::Put(payload) => Some(&payload[..]),
                PayloadChange::Remove { .. } => None,
            };
            self.payloads.push_change(to_bigint(*id), payload);
        }
        for (position, event) in &changes.events {
            let event = event.as_ref();
            self.events.push_change(to_bigint(*position), event.map(Message::encode_to_vec));
            self.previous_positions
                .extend(event.map(|event| to_bigint(event.get_previous_position())));
        }
        for (key, value) in &changes.records {
            self.records.push_change(key, value.as_deref());
        }
        for table in [RowTable::Specs, RowTable::Payloads, RowTable::Events] {
            let mut rows = RowColumns::default();
            for (_, id, value) in changes.rewritten_rows.iter().filter(|row| row.0 == table) {
                rows.push_change(to_bigint(*id), Some(value));
            }
            if !rows.keys.is_empty() {
                self.rewrites.push((get_row_statements(table).update_values, rows));
            }
        }
    }

    /// If the new payloads have more than `max_bytes`, leaves them out and returns their size. The
    /// caller must then insert them.
    pub fn omit_large_payloads(&mut self, max_bytes: usize) -> Option<usize> {
        let byte_count = self.payloads.count_bytes();
        (byte_count > max_bytes).then(|| {
            self.payloads.values.clear();
            byte_count
        })
    }

    /// Returns the size of the values, without the fixed cost of each row.
    pub fn count_bytes(&self) -> usize {
        let rewrites = self.rewrites.iter().map(|(_, rows)| rows);
        let tables = rewrites.chain([&self.new_specs, &self.payloads]);
        let row_bytes: usize = tables.map(RowColumns::count_bytes).sum();
        row_bytes + self.events.count_bytes() + self.records.count_bytes()
    }

    /// The first query returns whether the changes were written.
    pub fn list_queries(&self) -> Vec<Query<'_>> {
        let Self { inserts, updates, new_specs, replaced_specs, payloads, events, records, .. } =
            self;
        #[rustfmt::skip]
        let mut queries: Vec<Query<'_>> = vec![(COMMIT_CHANGES, vec![
            &const { FORMAT_VERSION as i32 }, &self.snapshot_commit_count,
            &self.conflict_keys.read, &self.conflict_keys.written,
            &self.head, &self.last_delivery, &self.snapshot_last_event, &self.last_event,
            &inserts.ids, &inserts.states, &inserts.due_times, &inserts.owners,
            &inserts.records, &inserts.deduplication_keys, &inserts.queues,
            &updates.ids, &updates.states, &updates.due_times, &updates.owners,
            &updates.records, &self.deleted_ids,
            &new_specs.keys, &new_specs.values, &replaced_specs.keys, &replaced_specs.values,
            &payloads.keys, &payloads.values, &payloads.deleted_keys,
            &events.keys, &self.previous_positions, &events.values, &events.deleted_keys,
            &records.keys, &records.values, &records.deleted_keys, &self.notification,
        ])];
        for (sql, rows) in &self.rewrites {
            queries.push((sql, vec![&rows.keys, &rows.values]));
        }
        queries
    }
}
