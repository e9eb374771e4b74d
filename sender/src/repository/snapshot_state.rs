//! Keeps a snapshot consistent while transactions continue.
//!
//! A snapshot shows the store at the moment when its export began. Specs, payloads and events are
//! immutable, and purges wait for the export, so it is sufficient to save each delivery and record
//! before its first change.

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::HashMap;
use roaring::RoaringTreemap;

use crate::{
    domain::{delivery_state::Delivery, ids::DeliveryId, metadata::StoreMetadata},
    store::{Changes, Result, Store},
};

#[derive(Default)]
pub(super) struct SnapshotState {
    /// Set if the store was repaired during the export, which must then start over.
    pub is_abandoned: bool,
    pub metadata: StoreMetadata,
    pub last_exported_delivery: DeliveryId,
    /// The ids of the payloads that were exported with a delivery.
    pub exported_payloads: RoaringTreemap,
    pub last_scanned_event_key: Vec<u8>,
    pub has_exported_event_payloads: bool,
    pub last_exported_key: Vec<u8>,
    pub original_deliveries: HashMap<DeliveryId, Delivery>,
    /// `None` is a record that did not exist when the export began.
    pub original_records: BTreeMap<Vec<u8>, Option<Bytes>>,
}

impl SnapshotState {
    /// Must be called before `changes` are committed to `store`.
    pub fn save_original_rows(&mut self, changes: &Changes, store: &mut dyn Store) -> Result<()> {
        let unexported_ids = self.last_exported_delivery.to_next()..=self.metadata.last_delivery;
        for (id, change) in &changes.deliveries {
            if unexported_ids.contains(id)
                && let Some(before) = &change.before
            {
                self.original_deliveries.entry(*id).or_insert_with(|| before.clone());
            }
        }
        let unsaved_keys =
            changes.records.keys().filter(|key| !self.original_records.contains_key(*key));
        let keys: Vec<_> = unsaved_keys.cloned().collect();
        let records = store.get_records(&keys)?;
        self.original_records.extend(keys.into_iter().map(|key| (key, None)));
        self.original_records.extend(records.into_iter().map(|(key, value)| (key, Some(value))));
        Ok(())
    }
}
