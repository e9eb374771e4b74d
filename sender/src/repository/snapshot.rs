//! Exports and imports a whole store as a series of chunks, for backup, restore and migration.

use std::{collections::BTreeMap, mem};

use bytes::Bytes;
use hookproof_proto::limits::MIB;
use prost::Message;

use super::{error::build_missing_row_error, handle::Repository, snapshot_state::SnapshotState};
use crate::{
    domain::{
        delivery_state::ALL_STATES,
        ids::{DeliveryId, LogPosition, PayloadId},
    },
    store::{
        Changes, DeliveryChange, PayloadChange, Result, StoreError,
        format::{
            DeliverySpec, KeyValueChange, PublishedEventRecord, SnapshotChunk, SnapshotDelivery,
            keys::{
                KEY_ROTATION, Marker, PUBLISHED_EVENT_PREFIX, REMOVAL_PREFIX, SEARCH_INDEX_PREFIX,
            },
        },
    },
};

const MAX_CHUNK_ROWS: usize = 2048;
/// Records are read with no limit on their bytes, and an event's list of recipients can be large.
const MAX_CHUNK_RECORDS: usize = 256;
const MAX_CHUNK_BYTES: usize = 8 * MIB;

impl Repository {
    /// Returns the next chunk of the snapshot, and starts one if none is in progress.
    pub fn export_next_chunk(&mut self) -> Result<SnapshotChunk> {
        if self.snapshot.as_ref().is_some_and(|snapshot| snapshot.is_abandoned) {
            return Err(StoreError::Repairing);
        }
        let metadata = self.store.get_metadata()?;
        let mut snapshot = self
            .snapshot
            .take()
            .unwrap_or_else(|| SnapshotState { metadata, ..Default::default() });
        let chunk = self.export_chunk(&mut snapshot);
        self.snapshot = Some(snapshot);
        chunk
    }

    pub fn release_snapshot(&mut self) {
        self.snapshot = None;
    }

    fn export_chunk(&mut self, snapshot: &mut SnapshotState) -> Result<SnapshotChunk> {
        let deliveries = self.export_deliveries(snapshot)?;
        if !deliveries.is_empty() {
            Ok(SnapshotChunk { deliveries, ..Default::default() })
        } else if !snapshot.has_exported_event_payloads {
            Ok(SnapshotChunk {
                payloads: self.export_event_payloads(snapshot)?,
                ..Default::default()
            })
        } else {
            self.export_records(snapshot)
        }
    }

    fn export_deliveries(&mut self, snapshot: &mut SnapshotState) -> Result<Vec<SnapshotDelivery>> {
        let mut ids = self.store.find_by_states(
            &ALL_STATES,
            snapshot.last_exported_delivery,
            MAX_CHUNK_ROWS,
        )?;
        ids.retain(|id| *id <= snapshot.metadata.last_delivery);
        let mut exported = Vec::new();
        let mut chunk_bytes = 0;
        for (id, current) in self.store.get_deliveries(&ids)? {
            let delivery = snapshot.original_deliveries.remove(&id).unwrap_or(current);
            let (_, stored_spec) = self
                .store
                .get_specs(&[id])?
                .pop()
                .ok_or_else(|| build_missing_row_error("request", id))?;
            let spec: DeliverySpec = self.cipher.decrypt_record(&stored_spec)?;
            let positions = self.list_all_events(&[delivery.history.last_event])?;
            let events = self.store.get_events(&positions)?.into_iter();
            let mut payload = Bytes::new();
            if snapshot.exported_payloads.insert(spec.get_payload_id().0) {
                payload = self
                    .get_payload(&spec)?
                    .ok_or_else(|| build_missing_row_error("payload", id))?;
            }
            let entry = SnapshotDelivery {
                id: id.0,
                delivery: (&delivery).into(),
                spec: stored_spec,
                payload,
                events: events.map(|(position, event)| (position.0, event.into())).collect(),
            };
            snapshot.last_exported_delivery = id;
            chunk_bytes += entry.encoded_len();
            exported.push(entry);
            if chunk_bytes > MAX_CHUNK_BYTES {
                break;
            }
        }
        Ok(exported)
    }

    /// Exports the payloads in the next batch of events that no exported delivery references.
    fn export_event_payloads(
        &mut self,
        snapshot: &mut SnapshotState,
    ) -> Result<BTreeMap<u64, Bytes>> {
        let after = &snapshot.last_scanned_event_key;
        let records = self.store.list_records(PUBLISHED_EVENT_PREFIX, after, MAX_CHUNK_RECORDS)?;
        let mut payloads = BTreeMap::new();
        let mut chunk_bytes = 0;
        snapshot.has_exported_event_payloads = records.is_empty();
        for (key, value) in records {
            let PublishedEventRecord { spec, .. } = self.cipher.decrypt_record(&value)?;
            let id = spec.get_payload_id().to_first_delivery();
            if id <= snapshot.metadata.last_delivery
                && spec.get_payload_size() > 0
                && !snapshot.exported_payloads.contains(id.0)
            {
                let payload = self.get_payload(&spec)?;
                payloads
                    .insert(id.0, payload.ok_or_else(|| build_missing_row_error("payload", id))?);
                chunk_bytes += spec.get_payload_size();
            }
            snapshot.last_scanned_event_key = key;
            if chunk_bytes > MAX_CHUNK_BYTES {
                break;
            }
        }
        Ok(payloads)
    }

    fn export_records(&mut self, snapshot: &mut SnapshotState) -> Result<SnapshotChunk> {
        let records =
            self.store.list_records(&[], &snapshot.last_exported_key, MAX_CHUNK_RECORDS)?;
        if let Some((key, _)) = records.last() {
            snapshot.last_exported_key.clone_from(key);
        }
        let records =
            records.into_iter().map(|(key, value)| KeyValueChange { key, value: Some(value) });
        let mut chunk = SnapshotChunk { records: records.collect(), ..SnapshotChunk::default() };
        if chunk.records.len() < MAX_CHUNK_RECORDS {
            // The last chunk reverts the records that changed during the export.
            let originals = mem::take(&mut snapshot.original_records).into_iter();
            chunk.records.extend(originals.map(|(key, value)| KeyValueChange { key, value }));
            chunk.metadata = Some(snapshot.metadata.into());
        }
        // Removal records hold purged events, which must not outlive them in a backup.
        chunk.records.retain(|record| !record.key.starts_with(REMOVAL_PREFIX));
        // The importing store builds its own search index.
        chunk.records.retain(|record| !record.key.starts_with(SEARCH_INDEX_PREFIX));
        // An import encrypts every value with its own store's key.
        chunk.records.retain(|record| record.key != KEY_ROTATION);
        Ok(chunk)
    }

    /// Fills the store from `read_chunk`, and encrypts plaintext values if there is a key.
    pub fn import_snapshot(
        &mut self,
        mut read_chunk: impl FnMut() -> Result<SnapshotChunk>,
    ) -> Result<()> {
        loop {
            let SnapshotChunk { deliveries, records, metadata, payloads, encrypted_chunk: _ } =
                read_chunk()?;
            let (current_metadata, _) = self.store.begin_transaction()?;
            let mut changes = Changes::new(metadata.map_or(current_metadata, Into::into));
            for KeyValueChange { key, value } in records {
                let value = value.map(|value| self.cipher.reencrypt_value(&value)).transpose()?;
                changes.records.insert(key, value);
            }
            for (id, payload) in payloads {
                changes.payloads.insert(PayloadId(id), PayloadChange::Put(payload));
            }
            for delivery in deliveries {
                self.import_delivery(delivery, &mut changes)?;
            }
            self.store.commit_transaction(&changes)?;
            if metadata.is_some() {
                return self.store.close();
            }
        }
    }

    fn import_delivery(&self, entry: SnapshotDelivery, changes: &mut Changes) -> Result<()> {
        let id = DeliveryId(entry.id);
        if !entry.payload.is_empty() {
            let spec: DeliverySpec = self.cipher.decrypt_record(&entry.spec)?;
            changes.payloads.insert(spec.get_payload_id(), PayloadChange::Put(entry.payload));
        }
        changes.specs.insert(id, self.cipher.reencrypt_value(&entry.spec)?);
        for (position, event) in entry.events {
            changes.events.insert(LogPosition(position), Some(event));
        }
        let after = Some(entry.delivery.try_into()?);
        changes.deliveries.insert(id, DeliveryChange { before: None, after });
        Ok(())
    }

    pub fn set_marker(&mut self, marker: Marker, is_set: bool) -> Result<()> {
        let mut transaction = self.begin_transaction()?;
        transaction.put_record(marker.to_key(), is_set.then_some(&true));
        transaction.commit()?;
        Ok(())
    }
}
