//! Deletes everything that belongs to one tenant.
//!
//! The endpoints go first, so that the tenant gains no delivery and starts no attempt meanwhile.

use std::mem;

use hookproof_proto::{
    Policy,
    limits::KIB,
    v1::{self, Failure},
};
use prost::Message;

use super::{
    batch::{BatchOperation, BatchStatus, MAX_BATCH_PAYLOAD_BYTES, MAX_BATCH_ROWS},
    error::Result,
    filter::{Filter, TENANT_LABEL},
    published_events::{EventBatch, EventCursor, EventRange},
    removal::RemovalCause,
    transaction::Transaction,
};
use crate::{
    domain::{
        delivery_state::CompletedAttempt,
        event_log::LogEventKind,
        ids::{DeliveryId, LogPosition},
        retry::{AttemptResult, Termination},
        time::WallTime,
    },
    store::{self, format::keys},
};

const ENDPOINT_BATCH_SIZE: usize = 64;
/// Well below the size of a removal record, so that it has space for the outcome of each delivery
/// in its batch. A subscriber that has read everything else then gets no error.
const MAX_BATCH_SPEC_BYTES: usize = 512 * KIB;

#[derive(Clone)]
enum Phase {
    DeleteEndpoints {
        after_id: String,
    },
    /// A pass of its own, during which subscribers read the outcomes from the log. The scheduler
    /// ends these deliveries too, much faster than a subscriber reads.
    EndDeliveries {
        after: DeliveryId,
    },
    RemoveDeliveries {
        after: DeliveryId,
    },
    RemoveEvents {
        after: EventCursor,
    },
    Complete,
}

#[derive(Clone)]
pub struct TenantDeletion {
    tenant: String,
    phase: Phase,
    /// The newest delivery or event to delete, as of the deletion of the last endpoint.
    last_delivery: DeliveryId,
    /// The newest log event before the first batch.
    initial_log_end: Option<LogPosition>,
    pub response: v1::DeleteTenantResponse,
}

impl BatchOperation for TenantDeletion {
    fn run_batch(&mut self, transaction: &mut Transaction<'_>) -> Result<BatchStatus> {
        let is_removal =
            matches!(self.phase, Phase::RemoveDeliveries { .. } | Phase::RemoveEvents { .. });
        if is_removal && transaction.repository.snapshot.is_some() {
            return Ok(BatchStatus::Blocked);
        }
        let log_end = *self.initial_log_end.get_or_insert(transaction.changes.metadata.last_event);
        self.phase = match mem::replace(&mut self.phase, Phase::Complete) {
            Phase::DeleteEndpoints { after_id } => self.delete_endpoints(transaction, after_id)?,
            Phase::EndDeliveries { after } => match self.end_deliveries(transaction, after)?.1 {
                Some(after) => Phase::EndDeliveries { after },
                None => Phase::RemoveDeliveries { after: DeliveryId::MIN },
            },
            Phase::RemoveDeliveries { after } => {
                // A delivery may have been replayed since the previous pass.
                let (ids, next_after) = self.end_deliveries(transaction, after)?;
                let cause = RemovalCause::Purge { log_end };
                self.response.deleted_events += transaction.remove_deliveries(&ids, cause)?;
                self.response.deleted_deliveries += ids.len() as u64;
                match next_after {
                    Some(after) => Phase::RemoveDeliveries { after },
                    None => Phase::RemoveEvents { after: EventCursor::from_time(WallTime::MIN) },
                }
            }
            Phase::RemoveEvents { after } => self.remove_events(transaction, after)?,
            Phase::Complete => Phase::Complete,
        };
        let is_complete = matches!(self.phase, Phase::Complete);
        Ok(if is_complete { BatchStatus::Complete } else { BatchStatus::Incomplete })
    }
}

impl TenantDeletion {
    pub fn new(tenant: String) -> Self {
        Self {
            tenant,
            phase: Phase::DeleteEndpoints { after_id: String::new() },
            last_delivery: DeliveryId::MIN,
            initial_log_end: None,
            response: Default::default(),
        }
    }

    fn delete_endpoints(
        &mut self,
        transaction: &mut Transaction<'_>,
        mut after_id: String,
    ) -> store::Result<Phase> {
        let prefix = keys::build_endpoint_name_prefix(&self.tenant);
        let after = keys::build_endpoint_name_key(&self.tenant, &after_id);
        let queues =
            transaction.repository.list_indexed_queues(&prefix, &after, ENDPOINT_BATCH_SIZE)?;
        if queues.is_empty() {
            self.last_delivery = transaction.changes.metadata.last_delivery;
            return Ok(Phase::EndDeliveries { after: DeliveryId::MIN });
        }
        transaction.prefetch_endpoints(queues.iter().copied())?;
        let mut row_count = 0;
        for queue in queues {
            let Some(endpoint) = transaction.find_endpoint(queue)? else { continue };
            after_id.clone_from(&endpoint.settings.id);
            row_count += endpoint.settings.event_types.len();
            transaction.replace_endpoint(queue, None);
            self.response.deleted_endpoints += 1;
            if row_count >= MAX_BATCH_ROWS {
                break;
            }
        }
        Ok(Phase::DeleteEndpoints { after_id })
    }

    /// Finds the tenant's next batch of deliveries, and ends those that are pending. Returns the
    /// batch, and the id to continue after unless it was the last.
    fn end_deliveries(
        &self,
        transaction: &mut Transaction<'_>,
        after: DeliveryId,
    ) -> store::Result<(Vec<DeliveryId>, Option<DeliveryId>)> {
        let labels = [(TENANT_LABEL.into(), self.tenant.clone())].into();
        let filter = Filter { labels, ..Filter::default() };
        let page = transaction.repository.search_deliveries(
            &filter,
            after,
            self.last_delivery,
            MAX_BATCH_ROWS,
        )?;
        transaction.prefetch_deliveries_and_specs(&page.ids)?;
        transaction.prefetch_ordering_links(&page.ids)?;

        let (mut ids, mut scanned_through) = (Vec::new(), page.scanned_through);
        let (mut spec_bytes, mut payload_bytes) = (0, 0);
        for id in page.ids {
            // A delivery from Enqueue belongs to no tenant, whatever its labels are.
            if !transaction.find_delivery(id)?.is_some_and(|delivery| delivery.queue.is_endpoint())
            {
                continue;
            }
            transaction.cancel_immediately(id)?;
            ids.push(id);
            let spec = transaction.get_spec(id)?;
            spec_bytes += spec.encoded_len();
            payload_bytes += spec.get_payload_size();
            if spec_bytes > MAX_BATCH_SPEC_BYTES || payload_bytes > MAX_BATCH_PAYLOAD_BYTES {
                scanned_through = id;
                break;
            }
        }
        Ok((ids, (scanned_through < self.last_delivery).then_some(scanned_through)))
    }

    /// Removes the next batch of the events that were not removed with a delivery.
    fn remove_events(
        &mut self,
        transaction: &mut Transaction<'_>,
        after: EventCursor,
    ) -> store::Result<Phase> {
        let range = EventRange { tenant: self.tenant.clone(), after, before: WallTime::MAX };
        let EventBatch { mut events, mut next_cursor } = transaction.read_event_batch(&range)?;
        let read_count = events.len();
        events
            .retain(|event| event.spec.get_payload_id().to_first_delivery() <= self.last_delivery);
        // Events that are published during the deletion must not keep it from ending.
        if read_count > 0 && events.is_empty() {
            return Ok(Phase::Complete);
        }
        // An endpoint that was created during the deletion can have been backfilled.
        let specs: Vec<_> = events.iter().map(|event| &event.spec).collect();
        let referenced_payloads = transaction.find_referenced_payloads(&specs)?;
        let mut payload_bytes = 0;
        for event in events {
            transaction.remove_event(&event);
            if !referenced_payloads.contains(&event.spec.get_payload_id()) {
                transaction.remove_payload(&event.spec);
            }
            self.response.deleted_events += 1;
            payload_bytes += event.spec.get_payload_size();
            if payload_bytes > MAX_BATCH_PAYLOAD_BYTES {
                next_cursor = Some(EventCursor::from_spec(&event.spec));
                break;
            }
        }
        Ok(next_cursor.map_or(Phase::Complete, |after| Phase::RemoveEvents { after }))
    }
}

impl Transaction<'_> {
    /// Ends the delivery's run if it is pending. An attempt in flight is logged as interrupted,
    /// which makes its real result stale.
    fn cancel_immediately(&mut self, id: DeliveryId) -> store::Result<()> {
        let (now, termination) = (self.now, Termination::TENANT_DELETED);
        let delivery = self.get_delivery(id)?;
        let Some(claim) = delivery.state.get_claim() else {
            return self.terminate_run(id, termination).map(drop);
        };
        let result = AttemptResult {
            number: delivery.attempt_count,
            started_at: claim.claimed_at.min(now.monotonic),
            ended_at: now.monotonic,
            reply: v1::Reply {
                failure: Failure::Interrupted.into(),
                detail: "the tenant was deleted during the attempt".into(),
                ..Default::default()
            },
            retry_after: None,
        };
        // With a termination, neither the policy nor the jitter is used.
        let policy = Policy::new(&Default::default()).expect("the default policy is valid");
        if let Some(CompletedAttempt { attempt, delay_started_at, outcome: Some(outcome) }) =
            delivery.complete_attempt(result, &policy, |_| 0.0, Some(termination), now.offset)
        {
            let position =
                self.append_event(id, LogEventKind::Attempt { attempt, delay_started_at })?;
            self.get_delivery(id)?.history.last_attempt = position;
            self.close_run(id, outcome)?;
        }
        Ok(())
    }
}
