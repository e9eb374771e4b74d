//! The operations on existing deliveries: RetryNow, and Cancel, Replay, Purge and retention, which
//! apply to every delivery that a filter matches, in batches.

use std::time::Duration;

use hookproof_proto::v1::{self, State};

use super::{
    batch::{MAX_BATCH_PAYLOAD_BYTES, MAX_BATCH_ROWS},
    error::{RequestError, Result},
    filter::Filter,
    removal::RemovalCause,
    transaction::Transaction,
};
use crate::{
    domain::{event_log::LogEventKind, ids::DeliveryId, retry::Termination},
    store::{
        self,
        format::{BulkCursor, IdempotencyRecord, keys},
    },
};

/// GetDelivery returns only this many of a delivery's most recent replays.
const MAX_LISTED_REPLAYS: usize = 100;

#[derive(Clone)]
pub enum BulkAction {
    Cancel(Termination),
    Replay {
        operator: String,
        reason: String,
    },
    Purge,
    /// Purges the deliveries that ended at least `retention` ago.
    Expire {
        retention: Duration,
    },
}

impl BulkAction {
    pub fn list_applicable_states(&self) -> &'static [State] {
        match self {
            Self::Cancel(_) => &[State::Scheduled, State::InFlight],
            Self::Replay { .. } | Self::Purge => {
                &[State::Delivered, State::DeadLettered, State::Cancelled]
            }
            Self::Expire { .. } => &[State::Delivered, State::Cancelled],
        }
    }
}

#[derive(Clone)]
pub struct IdempotencyKey {
    pub request_id: String,
    pub fingerprint: u64,
}

#[derive(Clone)]
pub struct BulkOperation {
    pub action: BulkAction,
    pub filter: Filter,
    /// If set, the cursor is stored, and a repeated request resumes from it.
    pub idempotency_key: Option<IdempotencyKey>,
    /// `None` before the first batch.
    pub cursor: Option<BulkCursor>,
}

impl BulkOperation {
    pub fn new(action: BulkAction, filter: Filter) -> Self {
        Self { action, filter, idempotency_key: None, cursor: None }
    }

    pub fn estimate_batch_size(&self) -> usize {
        if self.filter.is_indexed() { self.filter.delivery_names.len() } else { MAX_BATCH_ROWS }
    }
}

impl Transaction<'_> {
    pub fn skip_delay(&mut self, name: &str, after_attempt: Option<u32>) -> Result<()> {
        let to_not_found = || RequestError::DeliveryNotFound { name: name.into() };
        let id = self.changes.metadata.parse_delivery_name(name).ok_or_else(to_not_found)?;
        let now = self.now.monotonic;
        let delivery = self.find_delivery(id)?.ok_or_else(to_not_found)?;
        delivery
            .skip_delay(after_attempt, now)
            .map_err(|cause| RequestError::NoDelayToSkip { name: name.into(), cause })?;
        Ok(self.schedule_wakeup(id)?)
    }

    /// Processes the next batch of `operation`, and returns it with its cursor advanced. A purge
    /// makes no progress while a snapshot is being exported.
    pub fn run_bulk_batch(&mut self, mut operation: BulkOperation) -> Result<BulkOperation> {
        let is_purge = matches!(operation.action, BulkAction::Purge | BulkAction::Expire { .. });
        if is_purge && self.repository.snapshot.is_some() {
            return Ok(operation);
        }
        let record = self.find_idempotency_record(operation.idempotency_key.as_ref())?;
        let mut cursor =
            match record.as_ref().map(IdempotencyRecord::get_cursor).or(operation.cursor) {
                Some(cursor) => cursor,
                None => {
                    // A search sees durable deliveries only, not this transaction's insertions.
                    let last_delivery = self.repository.store.get_metadata()?.last_delivery;
                    BulkCursor { last_delivery, ..BulkCursor::default() }
                }
            };
        let BulkOperation { action, filter, .. } = &mut operation;
        filter.states.retain(|state| action.list_applicable_states().contains(state));
        let page = self.repository.search_deliveries(
            filter,
            cursor.processed_through,
            cursor.last_delivery,
            MAX_BATCH_ROWS,
        )?;
        if is_purge {
            self.prefetch_deliveries_and_specs(&page.ids)?;
        } else {
            self.prefetch_deliveries(page.ids.iter().copied())?;
            self.prefetch_ordering_links(&page.ids)?;
        }
        cursor.processed_through = page.scanned_through;
        self.apply_action(&operation, page.ids, &mut cursor)?;

        if let Some(key) = &operation.idempotency_key {
            let created_at = record.map_or(self.now.monotonic, |record| record.get_creation_time());
            let record = IdempotencyRecord::new(created_at, key.fingerprint, cursor);
            self.put_record(keys::build_replay_key(&key.request_id), Some(&record));
        }
        operation.cursor = Some(cursor);
        Ok(operation)
    }

    fn find_idempotency_record(
        &mut self,
        key: Option<&IdempotencyKey>,
    ) -> Result<Option<IdempotencyRecord>> {
        let Some(IdempotencyKey { request_id, fingerprint }) = key else { return Ok(None) };
        match self.get_record::<IdempotencyRecord>(&keys::build_replay_key(request_id))? {
            Some(record) if record.fingerprint != *fingerprint => {
                Err(RequestError::RequestIdConflict { request_id: request_id.clone() }.into())
            }
            record => Ok(record),
        }
    }

    /// Applies the action to `ids`, and adjusts `cursor` if it stops before the last of them.
    fn apply_action(
        &mut self,
        operation: &BulkOperation,
        ids: Vec<DeliveryId>,
        cursor: &mut BulkCursor,
    ) -> store::Result<()> {
        let now = self.now.monotonic;
        let mut purged_ids = Vec::new();
        let mut purged_bytes = 0;
        for id in ids {
            // An earlier operation in this transaction may have purged or changed the delivery.
            let Some(delivery) = self.find_delivery(id)? else { continue };
            if !operation.filter.states.contains(&delivery.state.to_proto()) {
                continue;
            }
            let is_affected = match &operation.action {
                BulkAction::Cancel(termination) => {
                    delivery.request_cancellation()
                        || self.terminate_run(id, termination.clone())?
                }
                BulkAction::Replay { operator, reason } => {
                    self.replay_delivery(id, operator, reason)?
                }
                BulkAction::Expire { retention } if delivery.accepted_at > now - *retention => {
                    // Ids are in order of acceptance, so no later delivery has expired either.
                    cursor.processed_through = cursor.last_delivery;
                    break;
                }
                BulkAction::Expire { retention }
                    if delivery.state.get_end_time() > Some(now - *retention) =>
                {
                    false
                }
                BulkAction::Purge | BulkAction::Expire { .. } => {
                    purged_bytes += self.get_spec(id)?.get_payload_size();
                    purged_ids.push(id);
                    true
                }
            };
            cursor.affected_count += u64::from(is_affected);
            if purged_bytes > MAX_BATCH_PAYLOAD_BYTES {
                cursor.processed_through = id;
                break;
            }
        }
        let cause = match operation.action {
            BulkAction::Expire { .. } => RemovalCause::Retention,
            _ => RemovalCause::Purge { log_end: self.changes.metadata.last_event },
        };
        self.remove_deliveries(&purged_ids, cause)?;
        Ok(())
    }

    /// Returns `false` if the delivery has not ended.
    pub(super) fn replay_delivery(
        &mut self,
        id: DeliveryId,
        operator: &str,
        reason: &str,
    ) -> store::Result<bool> {
        let now = self.now;
        if !self.get_delivery(id)?.start_replay(now.monotonic) {
            return Ok(false);
        }
        let record = v1::ReplayRecord {
            time: Some(now.to_wall_time().to_timestamp()),
            operator: operator.into(),
            reason: reason.into(),
        };
        let position = self.append_event(id, LogEventKind::Replayed(record))?;
        let replays = &mut self.get_delivery(id)?.history.replays;
        replays.push(position);
        replays.drain(..replays.len().saturating_sub(MAX_LISTED_REPLAYS));
        self.open_run(id)?;
        Ok(true)
    }
}
