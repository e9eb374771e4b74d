//! The writes of one transaction.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::format::EventRecord;
use crate::{
    domain::{
        delivery_state::Delivery,
        ids::{DeliveryId, LogPosition, PayloadId},
        metadata::StoreMetadata,
    },
    notify::Topic,
};

/// In `events` and `records`, `None` removes a row.
#[derive(Debug, Default)]
pub struct Changes {
    pub metadata: StoreMetadata,
    pub deliveries: BTreeMap<DeliveryId, DeliveryChange>,
    /// A spec is written when its delivery is inserted, and removed together with it.
    pub specs: BTreeMap<DeliveryId, Bytes>,
    pub payloads: BTreeMap<PayloadId, PayloadChange>,
    pub events: BTreeMap<LogPosition, Option<EventRecord>>,
    pub records: BTreeMap<Vec<u8>, Option<Bytes>>,
    /// The keys in `records` whose change is only a statistic. It conflicts with no other
    /// transaction, and a concurrent one may overwrite it.
    pub statistics_keys: BTreeSet<Vec<u8>>,
    /// New stored bytes for rows that exist and have no other change, as from `Store::scan_rows`.
    pub rewritten_rows: Vec<(RowTable, u64, Bytes)>,
}

/// The tables of immutable rows, which only a key rotation rewrites.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowTable {
    Specs,
    Payloads,
    Events,
}

/// A delivery before and after a transaction. `None` means that it does not exist.
#[derive(Debug, Clone, Default)]
pub struct DeliveryChange {
    pub before: Option<Delivery>,
    pub after: Option<Delivery>,
}

#[derive(Debug, Clone)]
pub enum PayloadChange {
    Put(Bytes),
    Remove { size: usize },
}

impl Changes {
    pub fn new(metadata: StoreMetadata) -> Self {
        Self { metadata, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.deliveries.is_empty()
            && self.records.is_empty()
            && self.events.is_empty()
            && self.payloads.is_empty()
            && self.rewritten_rows.is_empty()
    }

    pub fn is_insertion(&self, id: DeliveryId) -> bool {
        self.deliveries.get(&id).is_some_and(|change| change.before.is_none())
    }

    /// Returns the topics whose events these changes add or remove.
    pub fn list_topics(&self) -> impl Iterator<Item = Topic> {
        let delivery_topics = self.deliveries.iter().filter_map(|(id, change)| {
            let [old_last_event, new_last_event] = [&change.before, &change.after]
                .map(|delivery| delivery.as_ref().map(|delivery| delivery.history.last_event));
            if old_last_event == new_last_event {
                return None;
            }
            let key = change.after.as_ref().or(change.before.as_ref())?.deduplication_key;
            Some([Topic::from_delivery(*id), Topic::from_deduplication_key(key)])
        });
        delivery_topics.flatten().chain((!self.events.is_empty()).then_some(Topic::ANY))
    }
}
