//! Removes deliveries, and logs each removal so that no subscriber skips an event unknowingly.
//! `watch_page` reads that log.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use hookproof_proto::limits::MIB;
use prost::Message;

use super::{
    error::Result, filter::TENANT_LABEL, published_events::get_event_key, transaction::Transaction,
};
use crate::{
    domain::ids::{DeliveryId, LogPosition, Scope},
    store::{
        self,
        format::{DeliverySpec, EventRecord, RemovalRecord, RemovedDelivery, keys},
    },
};

/// Purge copies its events among this many newest of the log into the removal record, so that a
/// subscriber that is a little behind still receives them.
const RECENT_EVENT_COUNT: u64 = 8192;
/// The limit on the copied events and specs of one removal record.
const MAX_COPIED_BYTES: usize = MIB;
const EXPIRY_BATCH_SIZE: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RemovalCause {
    /// The events that follow `log_end`, and the `RECENT_EVENT_COUNT` before it, count as recent.
    Purge {
        log_end: LogPosition,
    },
    Retention,
}

impl Transaction<'_> {
    /// Removes the deliveries with their log events, and the payloads and published events that no
    /// other delivery references. Returns the number of those published events.
    pub(super) fn remove_deliveries(
        &mut self,
        ids: &[DeliveryId],
        cause: RemovalCause,
    ) -> store::Result<u64> {
        let mut event_specs = BTreeMap::new();
        let mut removed = BTreeMap::new();
        let mut last_stored_events = Vec::with_capacity(ids.len());
        let mut uncommitted_events = BTreeMap::new();
        for id in ids {
            let change = self.changes.deliveries.get_mut(id);
            let Some(delivery) = change.and_then(|change| change.after.take()) else { continue };
            let spec = self.get_spec(*id)?;
            let mut position = delivery.history.last_event;
            let last_removed_event = &mut self.changes.metadata.last_removed_event;
            *last_removed_event = position.max(*last_removed_event);
            let entry = RemovedDelivery {
                id: id.0,
                deduplication_key: delivery.deduplication_key.0,
                last_discarded_event: position.0,
                tenant_scope: spec
                    .labels
                    .get(TENANT_LABEL)
                    .map(|tenant| Scope::from_tenant(tenant).0),
                ..Default::default()
            };
            removed.insert(*id, entry);
            if !delivery.queue.is_endpoint() {
                self.remove_payload(&spec);
            } else if !spec.is_damaged {
                event_specs.insert(spec.get_payload_id(), spec);
            }
            // The newest events may belong to this transaction, and so not be stored yet.
            while let Some(Some(event)) = self.changes.events.remove(&position) {
                let previous = event.get_previous_position();
                uncommitted_events.insert(position, event);
                position = previous;
            }
            last_stored_events.push(position);
        }
        if removed.is_empty() {
            return Ok(0);
        }
        self.mark_stale_segments(removed.keys().copied());
        let positions = self.repository.list_all_events(&last_stored_events)?;
        if let RemovalCause::Purge { log_end } = cause {
            self.copy_recent_events(log_end, &positions, uncommitted_events, &mut removed)?;
        }
        self.changes.events.extend(positions.into_iter().map(|position| (position, None)));

        self.changes.metadata.removal_count += 1;
        let record = RemovalRecord::new(self.now.monotonic, removed.into_values().collect());
        let key = keys::build_removal_key(self.changes.metadata.removal_count);
        self.put_record(key, Some(&record));
        self.remove_unreferenced_events(event_specs.values().map(|spec| &**spec).collect())
    }

    /// Copies the recent events among `stored_positions` and `events` into `removed`, newest first,
    /// until `MAX_COPIED_BYTES` is reached.
    fn copy_recent_events(
        &mut self,
        log_end: LogPosition,
        stored_positions: &[LogPosition],
        mut events: BTreeMap<LogPosition, EventRecord>,
        removed: &mut BTreeMap<DeliveryId, RemovedDelivery>,
    ) -> store::Result<()> {
        let oldest_recent = log_end.0.saturating_sub(RECENT_EVENT_COUNT);
        let mut positions = stored_positions.to_vec();
        positions.retain(|position| position.0 > oldest_recent);
        let stored_events = self.repository.store.get_events(&positions)?.into_iter();
        events.extend(stored_events.map(|(position, event)| (position, event.into())));

        let mut copied_bytes = 0;
        for (position, event) in events.into_iter().rev() {
            let id = event.get_delivery_id();
            let Some(entry) = removed.get_mut(&id) else { continue };
            if copied_bytes > MAX_COPIED_BYTES {
                break;
            }
            if entry.spec.is_none() {
                let mut spec = DeliverySpec::clone(&*self.get_spec(id)?);
                spec.config = Bytes::new();
                copied_bytes += spec.encoded_len();
                entry.spec = Some(Box::new(spec));
            }
            copied_bytes += event.encoded_len();
            entry.last_discarded_event = event.get_previous_position().0;
            entry.events.insert(position.0, event);
        }
        Ok(())
    }

    /// Removes one batch of the removal records that are older than `lifetime`. Returns whether
    /// more may remain.
    pub fn expire_removal_records(&mut self, lifetime: Duration) -> Result<bool> {
        // Records are in order of age, and can be large, so the oldest is first read alone.
        for limit in [1, EXPIRY_BATCH_SIZE] {
            let records = self.repository.store.list_records(keys::REMOVAL_PREFIX, &[], limit)?;
            let is_last_batch = records.len() < limit;
            for (key, value) in records {
                let record: RemovalRecord = self.repository.cipher.decrypt_record(&value)?;
                if record.get_creation_time() > self.now.monotonic - lifetime {
                    return Ok(false);
                }
                self.changes.records.insert(key, None);
            }
            if is_last_batch {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `specs` has one removed delivery of each event. Returns the number of removed events.
    fn remove_unreferenced_events(&mut self, mut specs: Vec<&DeliverySpec>) -> store::Result<u64> {
        let referenced_payloads = self.find_referenced_payloads(&specs)?;
        specs.retain(|spec| !referenced_payloads.contains(&spec.get_payload_id()));
        for spec in &specs {
            self.remove_payload(spec);
            self.changes.records.insert(get_event_key(spec), None);
        }
        Ok(specs.len() as u64)
    }
}
