//! Accepts deliveries atomically for each request, and deduplicates them.

use std::{collections::hash_map::Entry, sync::Arc};

use bytes::Bytes;
use foldhash::HashMap;
use hookproof_proto::v1;
use prost::Message;

use super::{
    error::{RequestError, Result, build_missing_row_error},
    transaction::Transaction,
};
use crate::{
    domain::{
        delivery_state::Delivery,
        event_log::LogEventKind,
        ids::{DeduplicationKey, DeliveryId, OrderingGroupId, PayloadId, QueueId, Scope},
        time::WallTime,
    },
    identifiers::validate_signed_event_id,
    store::{
        self, DeliveryChange, PayloadChange,
        format::{DeliverySpec, decode_config},
    },
};

/// The approximate space that a delivery uses in addition to its payload and spec.
const DELIVERY_OVERHEAD_BYTES: usize = 300;
/// The approximate memory that a delivery takes in its transaction, in addition to its spec.
const DELIVERY_MEMORY_BYTES: usize = 1500;

/// The validated fields that Enqueue and Publish have in common.
#[derive(Clone)]
pub struct NewEvent {
    /// Its payload id is assigned on insertion.
    pub spec: DeliverySpec,
    pub payload: Bytes,
    pub deduplication_key: DeduplicationKey,
    pub ordering_key: String,
}

impl NewEvent {
    pub fn estimate_stored_size(&self) -> usize {
        self.payload.len() + self.spec.encoded_len() + DELIVERY_OVERHEAD_BYTES
    }
}

/// A validated Enqueue request.
#[derive(Clone)]
pub struct NewDelivery {
    pub event: NewEvent,
    pub queue: QueueId,
    pub scope: Scope,
    pub not_before: Option<WallTime>,
}

/// The earlier delivery of the same event to the same URL.
#[derive(Clone, Copy)]
enum DuplicateOf {
    Stored(DeliveryId),
    InRequest { index: usize },
}

fn has_same_url(left: &DeliverySpec, right: &DeliverySpec) -> bool {
    let decode_url = |spec: &DeliverySpec| decode_config(&spec.config).unwrap_or_default().url;
    left.config == right.config || decode_url(left) == decode_url(right)
}

/// Fails if `new` reuses the event id of the original delivery for a different request.
fn check_identical(
    new: &NewEvent,
    original: &DeliverySpec,
    original_payload: &Bytes,
) -> Result<()> {
    let difference = if new.payload != original_payload {
        "payload"
    } else if new.spec.config != original.config {
        "set of headers, policy or signing"
    } else {
        return Ok(());
    };
    let event_id = original.event_id.clone();
    Err(RequestError::EventConflict { event_id, scope: "url", difference }.into())
}

impl Transaction<'_> {
    pub fn enqueue_deliveries(
        &mut self,
        requests: Vec<NewDelivery>,
    ) -> Result<Vec<v1::EnqueueResponse>> {
        let duplicates = self.find_duplicates(&requests)?;
        let new_requests = requests.iter().zip(&duplicates).filter(|(_, of)| of.is_none());
        for (NewDelivery { event: NewEvent { spec, .. }, .. }, _) in new_requests.clone() {
            validate_signed_event_id(&spec.event_id, || decode_config(&spec.config).ok()?.signing)?;
        }
        self.reserve_space(
            new_requests.clone().map(|(new, _)| new.event.estimate_stored_size()).sum(),
        )?;
        self.prefetch_ordering_groups(requests.iter().filter_map(|request| {
            OrderingGroupId::new(request.scope, &request.event.ordering_key)
        }))?;

        let mut new_ids = self.allocate_delivery_ids(new_requests.count())?.into_iter();
        let mut ids = Vec::with_capacity(requests.len());
        let mut responses = Vec::with_capacity(requests.len());
        for (request, duplicate_of) in requests.into_iter().zip(duplicates) {
            let event_id = request.event.spec.event_id.clone();
            let id = match duplicate_of {
                Some(DuplicateOf::Stored(id)) => id,
                Some(DuplicateOf::InRequest { index }) => ids[index],
                None => {
                    let id = new_ids.next().expect("each new request has an id");
                    self.insert_request(id, request)?;
                    id
                }
            };
            ids.push(id);
            responses.push(v1::EnqueueResponse {
                delivery_id: self.changes.metadata.format_delivery_name(id),
                event_id,
                duplicate: duplicate_of.is_some(),
            });
        }
        Ok(responses)
    }

    fn find_duplicates(&mut self, requests: &[NewDelivery]) -> Result<Vec<Option<DuplicateOf>>> {
        let mut first_indexes: HashMap<(&str, Scope), usize> = HashMap::default();
        let mut duplicates = Vec::with_capacity(requests.len());
        for (index, NewDelivery { event, scope, .. }) in requests.iter().enumerate() {
            let first_index = *first_indexes.entry((&event.spec.event_id, *scope)).or_insert(index);
            let first = &requests[first_index].event;
            let mut stored =
                self.find_by_event_id(event, |queue| !queue.is_endpoint())?.into_iter();
            if let Some((id, spec)) = stored.find(|(_, spec)| has_same_url(spec, &event.spec)) {
                check_identical(event, &spec, &self.get_payload(&spec)?)?;
                duplicates.push(Some(DuplicateOf::Stored(id)));
            } else if first_index < index && has_same_url(&first.spec, &event.spec) {
                check_identical(event, &first.spec, &first.payload)?;
                duplicates.push(Some(DuplicateOf::InRequest { index: first_index }));
            } else {
                duplicates.push(None);
            }
        }
        Ok(duplicates)
    }

    fn insert_request(&mut self, id: DeliveryId, request: NewDelivery) -> store::Result<()> {
        let NewEvent { mut spec, payload, deduplication_key, ordering_key } = request.event;
        spec.set_payload_id(self.put_payload(id, payload));
        let group = OrderingGroupId::new(request.scope, &ordering_key);
        let not_before = request.not_before.map(|time| time.to_monotonic_time(self.now.offset));
        let now = self.now.monotonic;
        self.insert_delivery(
            id,
            spec,
            Delivery::new(request.queue, deduplication_key, group, now, not_before),
        )
    }

    /// Looks up many deduplication keys with one query.
    pub fn prefetch_keys(
        &mut self,
        keys: impl IntoIterator<Item = DeduplicationKey>,
    ) -> store::Result<()> {
        let mut ranges = Vec::new();
        for key in keys {
            if let Entry::Vacant(entry) = self.ids_by_key.entry(key) {
                entry.insert(Vec::new());
                ranges.push(key..=key);
            }
        }
        if !ranges.is_empty() {
            for (key, id) in self.repository.store.find_by_keys(&ranges)? {
                self.ids_by_key.entry(key).or_default().push(id);
            }
        }
        Ok(())
    }

    /// Returns the retained deliveries with the deduplication key and event id of `event`, in the
    /// queues that `is_relevant` selects.
    pub(super) fn find_by_event_id(
        &mut self,
        event: &NewEvent,
        is_relevant: impl Fn(QueueId) -> bool,
    ) -> store::Result<Vec<(DeliveryId, Arc<DeliverySpec>)>> {
        self.prefetch_keys([event.deduplication_key])?;
        let ids = self.ids_by_key[&event.deduplication_key].clone();
        self.prefetch_deliveries(ids.iter().copied())?;
        self.prefetch_specs(ids.iter().copied())?;
        let mut matches = Vec::new();
        for id in ids {
            if self.find_delivery(id)?.is_some_and(|delivery| is_relevant(delivery.queue)) {
                matches.push((id, self.get_spec(id)?));
            }
        }
        // An event whose stored copy was destroyed can be sent again.
        matches.retain(|(_, spec)| spec.event_id == event.spec.event_id && !spec.is_damaged);
        Ok(matches)
    }

    pub(super) fn get_payload(&mut self, spec: &DeliverySpec) -> store::Result<Bytes> {
        let id = spec.get_payload_id();
        if let Some(PayloadChange::Put(payload)) = self.changes.payloads.get(&id) {
            return Ok(payload.clone());
        }
        let payload = self.repository.get_payload(spec)?;
        payload.ok_or_else(|| build_missing_row_error("payload", id.to_first_delivery()))
    }

    /// Rejects only the current request if the disk is short of space.
    pub(super) fn reserve_space(&mut self, bytes: usize) -> Result<()> {
        if bytes > 0 {
            self.repository.store.reserve_space(bytes).map_err(RequestError::InsufficientSpace)?;
        }
        Ok(())
    }

    pub(super) fn allocate_delivery_ids(&mut self, count: usize) -> store::Result<Vec<DeliveryId>> {
        let last_delivery = &mut self.changes.metadata.last_delivery;
        let ids = self.repository.store.allocate_delivery_ids(*last_delivery, count)?;
        *last_delivery = ids.last().copied().unwrap_or(*last_delivery);
        Ok(ids)
    }

    pub(super) fn put_payload(&mut self, first_delivery: DeliveryId, payload: Bytes) -> PayloadId {
        let id = PayloadId::from_first_delivery(first_delivery);
        if !payload.is_empty() {
            self.changes.payloads.insert(id, PayloadChange::Put(payload));
        }
        id
    }

    pub(super) fn insert_delivery(
        &mut self,
        id: DeliveryId,
        spec: DeliverySpec,
        delivery: Delivery,
    ) -> store::Result<()> {
        self.ids_by_key.entry(delivery.deduplication_key).or_default().push(id);
        self.changes.specs.insert(id, self.repository.cipher.encrypt_record(&spec));
        self.inserted_bytes += 2 * self.changes.specs[&id].len() + DELIVERY_MEMORY_BYTES;
        self.specs.insert(id, Arc::new(spec));
        self.changes.deliveries.insert(id, DeliveryChange { before: None, after: Some(delivery) });
        self.append_event(id, LogEventKind::Accepted)?;
        self.open_run(id)
    }
}
