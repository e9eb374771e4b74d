//! Stores, finds and removes published events.
//!
//! An event shares its payload with its deliveries, and is removed together with the last of them.
//! `unmatched_events` removes those that have no delivery.

use std::collections::BTreeSet;

use hookproof_proto::v1;

use super::{
    endpoints::matches_event_type,
    error::{RequestError, Result},
    filter::{EVENT_TYPE_LABEL, TENANT_LABEL},
    handle::Repository,
    transaction::Transaction,
};
use crate::{
    domain::{
        ids::{DeduplicationKey, PayloadId, Scope},
        metadata::StoreMetadata,
        time::WallTime,
    },
    store::{
        self, PayloadChange,
        format::{DeliverySpec, PublishedEventRecord, UnmatchedEventRecord, keys},
    },
};

/// How many events one query reads. A record with 1,000 recipients can have 300 KiB.
pub(super) const EVENT_BATCH_SIZE: usize = 64;

/// A position in the events of one tenant, which are ordered by time and then by payload id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct EventCursor {
    published_at: WallTime,
    payload: PayloadId,
}

impl EventCursor {
    /// Returns the position that follows every event that was published at `time`.
    pub fn from_time(time: WallTime) -> Self {
        Self { published_at: time, payload: PayloadId(u64::MAX) }
    }

    pub(super) fn from_spec(spec: &DeliverySpec) -> Self {
        Self { published_at: spec.get_publish_time(), payload: spec.get_payload_id() }
    }

    pub fn from_page_token(token: &str) -> Option<Self> {
        let bytes = hex::decode(token).ok()?;
        let (&[time, payload], []) = bytes.as_chunks() else { return None };
        Some(Self {
            published_at: WallTime::from_micros(i64::from_be_bytes(time)),
            payload: PayloadId(u64::from_be_bytes(payload)),
        })
    }

    pub fn to_page_token(self) -> String {
        format!("{:016x}{:016x}", self.published_at.as_micros(), self.payload.0)
    }
}

/// The events of `tenant` between two exclusive bounds.
#[derive(Clone)]
pub struct EventRange {
    pub tenant: String,
    pub after: EventCursor,
    pub before: WallTime,
}

/// One batch of an [`EventRange`].
pub struct EventBatch<T> {
    pub events: Vec<T>,
    /// The position of the last event that was read, or `None` if the range has no more.
    pub next_cursor: Option<EventCursor>,
}

/// `spec` is that of the event, or of one of its deliveries.
pub(super) fn get_event_key(spec: &DeliverySpec) -> Vec<u8> {
    let tenant = spec.get_label(TENANT_LABEL);
    keys::build_event_key(tenant, spec.get_publish_time(), spec.get_payload_id())
}

pub(super) fn get_unmatched_event_key(spec: &DeliverySpec) -> Vec<u8> {
    keys::build_unmatched_event_key(spec.get_label(TENANT_LABEL), &spec.event_id)
}

/// Returns the key of every delivery of the event of `spec`.
pub(super) fn compute_deduplication_key(spec: &DeliverySpec) -> DeduplicationKey {
    DeduplicationKey::new(&spec.event_id, Scope::from_tenant(spec.get_label(TENANT_LABEL)))
}

fn build_event_message(
    metadata: &StoreMetadata,
    event: PublishedEventRecord,
) -> v1::PublishedEvent {
    let PublishedEventRecord { mut spec, ordering_key, recipients } = event;
    let recipients = recipients.into_iter().map(|recipient| v1::EventRecipient {
        delivery_id: metadata.format_delivery_name(recipient.get_delivery_id()),
        endpoint_id: recipient.endpoint_id,
        backfilled: recipient.is_backfilled,
    });
    v1::PublishedEvent {
        tenant: spec.labels.remove(TENANT_LABEL).unwrap_or_default(),
        event_type: spec.labels.remove(EVENT_TYPE_LABEL).unwrap_or_default(),
        publish_time: Some(spec.get_publish_time().to_timestamp()),
        payload_size: spec.get_payload_size() as u64,
        payload: Default::default(),
        event_id: spec.event_id,
        labels: spec.labels,
        ordering_key,
        recipients: recipients.collect(),
    }
}

impl Repository {
    pub fn get_event(
        &mut self,
        tenant: &str,
        event_id: &str,
        include_payload: bool,
    ) -> Result<v1::PublishedEvent> {
        let to_not_found =
            || RequestError::EventNotFound { tenant: tenant.into(), event_id: event_id.into() };
        let event = self.find_event(tenant, event_id)?.ok_or_else(to_not_found)?;
        let mut payload = Default::default();
        if include_payload {
            payload = self.get_payload(&event.spec)?.ok_or_else(to_not_found)?;
        }
        Ok(v1::PublishedEvent {
            payload,
            ..build_event_message(&self.store.get_metadata()?, event)
        })
    }

    /// Returns the events that match `event_types` in the first batch of `range`.
    pub fn list_events(
        &mut self,
        range: &EventRange,
        event_types: &[String],
    ) -> Result<EventBatch<(EventCursor, v1::PublishedEvent)>> {
        let metadata = self.store.get_metadata()?;
        let EventBatch { mut events, next_cursor } = self.read_event_batch(range)?;
        events.retain(|event| {
            matches_event_type(event_types, event.spec.get_label(EVENT_TYPE_LABEL))
        });
        let events = events.into_iter().map(|event| {
            (EventCursor::from_spec(&event.spec), build_event_message(&metadata, event))
        });
        Ok(EventBatch { events: events.collect(), next_cursor })
    }

    /// Reads one batch of the unmatched events of all tenants, in no useful order. An empty
    /// `event_id` selects any. Also returns the `after_key` of the next batch, if there can be one.
    pub fn list_unmatched_events(
        &mut self,
        event_id: &str,
        after_key: &[u8],
    ) -> Result<(Vec<v1::PublishedEvent>, Option<Vec<u8>>)> {
        let metadata = self.store.get_metadata()?;
        let prefix = match event_id {
            "" => keys::UNMATCHED_EVENT_PREFIX.into(),
            _ => keys::build_unmatched_event_prefix(event_id),
        };
        let records = self.store.list_records(&prefix, after_key, EVENT_BATCH_SIZE)?;
        let mut events = Vec::new();
        for (_, value) in &records {
            let record: UnmatchedEventRecord = self.cipher.decrypt_record(value)?;
            let event = self.get_record(&record.event_key)?;
            events.extend(event.map(|event| build_event_message(&metadata, event)));
        }
        Ok((events, records.get(EVENT_BATCH_SIZE - 1).map(|(key, _)| key.to_vec())))
    }

    fn find_event(
        &mut self,
        tenant: &str,
        event_id: &str,
    ) -> store::Result<Option<PublishedEventRecord>> {
        // A backfill on another sender replaces this record with a delivery, so it is read first.
        let unmatched_key = keys::build_unmatched_event_key(tenant, event_id);
        if let Some(record) = self.get_record::<UnmatchedEventRecord>(&unmatched_key)? {
            return self.get_record(&record.event_key);
        }
        let key = DeduplicationKey::new(event_id, Scope::from_tenant(tenant));
        for (_, id) in self.store.find_by_keys(&[key..=key])? {
            if let Some((_, spec)) = self.get_specs(&[id])?.pop()
                && (spec.event_id == event_id && spec.get_label(TENANT_LABEL) == tenant)
                && let Some(event) = self.get_record(&get_event_key(&spec))?
            {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    fn read_event_batch(
        &mut self,
        range: &EventRange,
    ) -> store::Result<EventBatch<PublishedEventRecord>> {
        let EventRange { tenant, after, before } = range;
        let after = keys::build_event_key(tenant, after.published_at, after.payload);
        let prefix = keys::build_event_prefix(tenant);
        let mut events = Vec::new();
        for (_, value) in self.store.list_records(&prefix, &after, EVENT_BATCH_SIZE)? {
            let event: PublishedEventRecord = self.cipher.decrypt_record(&value)?;
            if event.spec.get_publish_time() >= *before {
                break;
            }
            events.push(event);
        }
        let last_of_full_batch = events.get(EVENT_BATCH_SIZE - 1);
        let next_cursor = last_of_full_batch.map(|event| EventCursor::from_spec(&event.spec));
        Ok(EventBatch { events, next_cursor })
    }
}

impl Transaction<'_> {
    /// Returns the first batch of the committed events in `range`, with this transaction's changes
    /// to them.
    pub(super) fn read_event_batch(
        &mut self,
        range: &EventRange,
    ) -> store::Result<EventBatch<PublishedEventRecord>> {
        let EventBatch { events: stored_events, next_cursor } =
            self.repository.read_event_batch(range)?;
        let mut events = Vec::with_capacity(stored_events.len());
        for event in stored_events {
            let key = get_event_key(&event.spec);
            let is_changed = self.changes.records.contains_key(&key);
            events.extend(if is_changed { self.get_record(&key)? } else { Some(event) });
        }
        Ok(EventBatch { events, next_cursor })
    }

    pub(super) fn insert_event(&mut self, event: &PublishedEventRecord) {
        let key = get_event_key(&event.spec);
        if event.recipients.is_empty() {
            let record = UnmatchedEventRecord::new(self.now.monotonic, key.clone());
            self.put_record(get_unmatched_event_key(&event.spec), Some(&record));
        }
        self.put_record(key, Some(event));
    }

    /// Removes the records of `event`, but not its payload.
    pub(super) fn remove_event(&mut self, event: &PublishedEventRecord) {
        if event.recipients.is_empty() {
            self.changes.records.insert(get_unmatched_event_key(&event.spec), None);
        }
        self.changes.records.insert(get_event_key(&event.spec), None);
    }

    pub(super) fn remove_payload(&mut self, spec: &DeliverySpec) {
        let size = spec.get_payload_size();
        if size > 0 {
            self.changes.payloads.insert(spec.get_payload_id(), PayloadChange::Remove { size });
        }
    }

    /// Returns the payloads of the events of `specs` that a delivery references. The deliveries of
    /// an event share a deduplication key, so this usually takes two queries for all of them.
    pub(super) fn find_referenced_payloads(
        &mut self,
        specs: &[&DeliverySpec],
    ) -> store::Result<BTreeSet<PayloadId>> {
        let keys: Vec<_> = specs.iter().map(|spec| compute_deduplication_key(spec)).collect();
        self.prefetch_keys(keys.iter().copied())?;
        let is_removed =
            |id: &_| self.changes.deliveries.get(id).is_some_and(|change| change.after.is_none());
        let list_candidates = |key| -> Vec<_> {
            self.ids_by_key[key].iter().copied().filter(|id| !is_removed(id)).collect()
        };
        let candidates: Vec<_> = keys.iter().map(list_candidates).collect();
        self.prefetch_specs(candidates.iter().filter_map(|ids| ids.first().copied()))?;

        let mut referenced = BTreeSet::new();
        for (spec, ids) in specs.iter().zip(candidates) {
            let payload = spec.get_payload_id();
            for id in ids {
                self.prefetch_specs([id])?;
                if self.specs.get(&id).is_some_and(|other| other.get_payload_id() == payload) {
                    referenced.insert(payload);
                    break;
                }
            }
        }
        Ok(referenced)
    }
}
