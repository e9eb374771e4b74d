//! Reconciles each published event with its payload and its deliveries.

use hookproof_proto::text::quote_text;
use roaring::RoaringTreemap;

use super::Reconciliation;
use crate::{
    repository::{
        filter::TENANT_LABEL,
        published_events::{EVENT_BATCH_SIZE, get_event_key, get_unmatched_event_key},
    },
    store::{
        Result, StoreError,
        format::{PublishedEventRecord, UnmatchedEventRecord, keys},
    },
};

impl Reconciliation<'_> {
    /// `referenced_payloads` has the payloads of the deliveries that can be sent. Those of the
    /// events that have no delivery are added to it.
    pub(super) fn reconcile_published_events(
        &mut self,
        referenced_payloads: &mut RoaringTreemap,
    ) -> Result<()> {
        if !self.report.integrity.records {
            self.remove_records(keys::UNMATCHED_EVENT_PREFIX)?;
        }
        let mut after = Vec::new();
        loop {
            let store = &mut self.repository.store;
            let records =
                store.list_records(keys::PUBLISHED_EVENT_PREFIX, &after, EVENT_BATCH_SIZE)?;
            if records.is_empty() {
                return Ok(());
            }
            for (key, value) in records {
                let is_retained =
                    match self.repository.cipher.decrypt_record::<PublishedEventRecord>(&value) {
                        Err(error @ StoreError::KeyMissing) => return Err(error),
                        Ok(event) if key == get_event_key(&event.spec) => {
                            self.reconcile_published_event(&event, referenced_payloads)?
                        }
                        _ => false,
                    };
                if !is_retained {
                    self.changes.records.insert(key.clone(), None);
                }
                after = key;
            }
            self.commit_changes()?;
        }
    }

    /// Returns whether `event` is retained.
    fn reconcile_published_event(
        &mut self,
        event: &PublishedEventRecord,
        referenced_payloads: &mut RoaringTreemap,
    ) -> Result<bool> {
        let PublishedEventRecord { spec, recipients, .. } = event;
        let (payload, metadata) = (spec.get_payload_id(), &mut self.changes.metadata);
        metadata.last_delivery = metadata.last_delivery.max(payload.to_first_delivery());
        let (event_id, tenant) =
            (quote_text(&spec.event_id), quote_text(spec.get_label(TENANT_LABEL)));
        // A backfill would send a corrected payload with nobody having checked it.
        let is_corrected = self.report.corrected_payloads.contains(payload.0);
        if referenced_payloads.contains(payload.0) {
            if is_corrected {
                self.losses.push(format!(
                    "event {event_id} of tenant {tenant} cannot be listed or backfilled: \
                     a flipped bit in its payload was corrected by checksum"
                ));
            }
            return Ok(!is_corrected);
        }
        // Its deliveries were purged, or each is reported as damaged.
        if !recipients.is_empty() {
            return Ok(false);
        }

        let index_key = get_unmatched_event_key(spec);
        if is_corrected || self.repository.get_payload(spec)?.is_none() {
            // An event whose payload is missing from an intact table had been removed.
            if is_corrected || !self.report.integrity.payloads {
                self.losses.push(format!(
                    "event {event_id} of tenant {tenant}, which matched no endpoint, is removed: \
                     its payload is damaged; publish it again"
                ));
            }
            self.changes.records.entry(index_key).or_insert(None);
            return Ok(false);
        }
        if !self.report.integrity.records {
            let offset = self.changes.metadata.clock_offset;
            let created_at = spec.get_publish_time().to_monotonic_time(offset);
            let record = UnmatchedEventRecord::new(created_at, get_event_key(spec));
            self.changes
                .records
                .insert(index_key, Some(self.repository.cipher.encrypt_record(&record)));
        }
        referenced_payloads.insert(payload.0);
        Ok(true)
    }
}
