//! Sends an endpoint the stored events that it missed.
//!
//! Each event lists its recipients, and the commit that creates a delivery also extends that list.
//! The list outlives the delivery, so no sequence of backfills and purges creates a second one.

use foldhash::HashMap;
use hookproof_proto::v1::{self, DeadLetterReason};
use prost::Message;

use super::{
    batch::{BatchOperation, BatchStatus, MAX_BATCH_PAYLOAD_BYTES},
    endpoints::matches_event_type,
    error::{RequestError, Result},
    filter::EVENT_TYPE_LABEL,
    publish::{Subscriber, restricts_payloads, validate_payload},
    published_events::{
        EventBatch, EventCursor, EventRange, compute_deduplication_key, get_event_key,
        get_unmatched_event_key,
    },
    transaction::Transaction,
};
use crate::{
    domain::{
        delivery_state::DeliveryState,
        endpoint::Endpoint,
        event_log::{LogEvent, LogEventKind},
        ids::{DeliveryId, QueueId},
        retry::Termination,
    },
    identifiers::validate_signed_event_id,
    store::{
        self, ReadBatch,
        format::{DeliverySpec, PublishedEventRecord, RecipientRecord, decode_event_record},
    },
};

/// A batch reads the existing deliveries of its events, and ends at about this many.
const MAX_BATCH_RECIPIENTS: usize = 2048;
const REPLAY_OPERATOR: &str = "backfill";
const REPLAY_REASON: &str = "its endpoint was disabled or deleted before the first attempt";

#[derive(Clone)]
pub struct Backfill {
    endpoint_id: String,
    /// The events that remain to be examined.
    range: EventRange,
    pub response: v1::BackfillEndpointResponse,
}

impl Backfill {
    pub fn new(endpoint_id: String, range: EventRange) -> Self {
        Self { endpoint_id, range, response: Default::default() }
    }

    /// Returns the next batch of the events to which `endpoint` subscribes.
    fn read_next_batch(
        &self,
        transaction: &mut Transaction<'_>,
        endpoint: &Endpoint,
    ) -> store::Result<EventBatch<PublishedEventRecord>> {
        let mut batch = transaction.read_event_batch(&self.range)?;
        let event_types = &endpoint.settings.event_types;
        batch.events.retain(|event| {
            matches_event_type(event_types, event.spec.get_label(EVENT_TYPE_LABEL))
        });
        let reads_payloads = restricts_payloads(endpoint);
        let (mut recipient_count, mut payload_bytes) = (0, 0);
        let last_index = batch.events.iter().position(|event| {
            recipient_count += event.recipients.len();
            payload_bytes += if reads_payloads { event.spec.get_payload_size() } else { 0 };
            recipient_count > MAX_BATCH_RECIPIENTS || payload_bytes > MAX_BATCH_PAYLOAD_BYTES
        });
        if let Some(index) = last_index {
            batch.next_cursor = Some(EventCursor::from_spec(&batch.events[index].spec));
            batch.events.truncate(index + 1);
        }
        Ok(batch)
    }
}

impl BatchOperation for Backfill {
    fn run_batch(&mut self, transaction: &mut Transaction<'_>) -> Result<BatchStatus> {
        let (tenant, id) = (self.range.tenant.clone(), self.endpoint_id.clone());
        let endpoint = transaction.get_endpoint_by_name(&tenant, &id)?.clone();
        if endpoint.settings.disabled {
            return Err(RequestError::EndpointDisabled { tenant, id }.into());
        }
        let Some(subscriber) = transaction.build_subscriber(endpoint.compute_queue_id()) else {
            return Err(RequestError::EndpointNotFound { tenant, id }.into());
        };
        let EventBatch { events, next_cursor } = self.read_next_batch(transaction, &endpoint)?;
        let existing_ids = transaction.find_existing_deliveries(&events, &subscriber)?;
        let outcomes =
            transaction.load_unattempted_outcomes(existing_ids.iter().flatten().copied())?;
        let undelivered = events.iter().zip(&existing_ids).filter(|(_, id)| id.is_none());
        let stored_sizes = undelivered.clone().map(|(event, _)| {
            event.encoded_len() + event.spec.encoded_len() + subscriber.estimate_stored_size()
        });
        transaction.reserve_space(stored_sizes.sum())?;
        let mut reads = ReadBatch::default();
        for (PublishedEventRecord { spec, .. }, _) in undelivered {
            reads.new_delivery_count += 1;
            if spec.get_payload_size() > 0 && restricts_payloads(&endpoint) {
                reads.payloads.push((spec.get_payload_id(), spec.get_payload_size()));
            }
        }
        transaction.repository.store.prefetch_rows(&reads)?;
        transaction.prefetch_ordering_groups(
            events.iter().filter_map(|event| subscriber.get_ordering_group(&event.ordering_key)),
        )?;

        // One pass for both kinds keeps each ordering group in order of publication.
        for (event, existing_id) in events.into_iter().zip(existing_ids) {
            match existing_id {
                Some(id) if outcomes.get(&id).is_some_and(is_caused_by_absent_endpoint) => {
                    let is_replayed =
                        transaction.replay_delivery(id, REPLAY_OPERATOR, REPLAY_REASON)?;
                    self.response.replayed += u64::from(is_replayed);
                }
                Some(id) => {
                    let state = transaction.find_delivery(id)?.map(|delivery| &delivery.state);
                    let is_dead_letter = matches!(state, Some(DeliveryState::DeadLettered { .. }));
                    self.response.skipped_dead_letters += u64::from(is_dead_letter);
                }
                None if transaction.is_signable(&endpoint, &event.spec)? => {
                    transaction.add_recipient(event, subscriber.clone())?;
                    self.response.created += 1;
                }
                None => self.response.skipped_unsignable += 1,
            }
        }
        let Some(cursor) = next_cursor else { return Ok(BatchStatus::Complete) };
        self.range.after = cursor;
        Ok(BatchStatus::Incomplete)
    }
}

fn is_caused_by_absent_endpoint(outcome: &v1::Outcome) -> bool {
    outcome.reason() == DeadLetterReason::EndpointDisabled
        || matches!(Termination::ENDPOINT_DELETED, Termination::Cancelled { detail } if detail == outcome.detail)
}

impl Transaction<'_> {
    /// For each event, returns the delivery to `subscriber` if one was ever created.
    fn find_existing_deliveries(
        &mut self,
        events: &[PublishedEventRecord],
        subscriber: &Subscriber,
    ) -> store::Result<Vec<Option<DeliveryId>>> {
        let find_listed = |event: &PublishedEventRecord| {
            let mut recipients = event.recipients.iter();
            let recipient =
                recipients.find(|recipient| recipient.endpoint_id == subscriber.endpoint_id);
            recipient.map(RecipientRecord::get_delivery_id)
        };
        let mut ids: Vec<_> = events.iter().map(find_listed).collect();

        // After a repair, an event's list of recipients can be out of date.
        let unlisted = events.iter().zip(&ids).filter(|(_, id)| id.is_none());
        let keys: Vec<_> =
            unlisted.map(|(event, _)| compute_deduplication_key(&event.spec)).collect();
        self.prefetch_keys(keys.iter().copied())?;
        let candidates = keys.iter().flat_map(|key| &self.ids_by_key[key]);
        self.prefetch_deliveries(Vec::from_iter(candidates.chain(ids.iter().flatten()).copied()))?;
        for (event, id) in events.iter().zip(&mut ids).filter(|(_, id)| id.is_none()) {
            *id = self.find_delivery_in_queue(&event.spec, subscriber.queue)?;
        }
        Ok(ids)
    }

    /// The deduplication key of `event` must have been prefetched.
    fn find_delivery_in_queue(
        &mut self,
        event: &DeliverySpec,
        queue: QueueId,
    ) -> store::Result<Option<DeliveryId>> {
        for id in self.ids_by_key[&compute_deduplication_key(event)].clone() {
            if self.find_delivery(id)?.is_some_and(|delivery| delivery.queue == queue)
                && self.get_spec(id)?.event_id == event.event_id
            {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    /// Returns the outcome of each of `ids` that has ended with no attempt in any run.
    fn load_unattempted_outcomes(
        &mut self,
        ids: impl Iterator<Item = DeliveryId>,
    ) -> store::Result<HashMap<DeliveryId, v1::Outcome>> {
        let mut events: Vec<LogEvent> = Vec::new();
        let mut stored_positions = Vec::new();
        for id in ids {
            let Some(delivery) = self.find_delivery(id)? else { continue };
            if delivery.attempt_count == 0 && delivery.state.get_end_time().is_some() {
                let position = delivery.history.last_event;
                match self.changes.events.get(&position) {
                    Some(Some(uncommitted)) => {
                        events.push(decode_event_record(&uncommitted.encode_to_vec())?.try_into()?)
                    }
                    _ => stored_positions.push(position),
                }
            }
        }
        let stored_events = self.repository.store.get_events(&stored_positions)?;
        events.extend(stored_events.into_iter().map(|(_, event)| event));
        let outcomes = events.into_iter().filter_map(|event| match event.kind {
            LogEventKind::Outcome(outcome) => Some((event.delivery, outcome)),
            _ => None,
        });
        Ok(outcomes.collect())
    }

    /// Applies the checks with which Publish would have rejected the event for `endpoint`.
    fn is_signable(&mut self, endpoint: &Endpoint, event: &DeliverySpec) -> store::Result<bool> {
        if validate_signed_event_id(&event.event_id, || endpoint.settings.signing.clone()).is_err()
        {
            return Ok(false);
        }
        Ok(!restricts_payloads(endpoint)
            || validate_payload(endpoint, &self.get_payload(event)?, self.now.monotonic).is_ok())
    }

    fn add_recipient(
        &mut self,
        mut event: PublishedEventRecord,
        subscriber: Subscriber,
    ) -> store::Result<()> {
        if event.recipients.is_empty() {
            self.changes.records.insert(get_unmatched_event_key(&event.spec), None);
        }
        let endpoint_id = subscriber.endpoint_id.clone();
        let spec = event.spec.to_backfilled(self.now.to_wall_time());
        let key = compute_deduplication_key(&spec);
        let id = self.allocate_delivery_ids(1)?[0];
        self.insert_endpoint_delivery(id, spec, subscriber, key, &event.ordering_key)?;
        event.recipients.push(RecipientRecord::new(endpoint_id, id, true));
        self.put_record(get_event_key(&event.spec), Some(&event));
        Ok(())
    }
}
