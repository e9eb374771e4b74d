//! Applies each operation to both a transaction and the model, and compares their results.

use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use hookproof_proto::v1::{self, State};

use super::model::{Model, ModelDelivery};
use crate::{
    domain::{
        ids::{DeduplicationKey, DeliveryId},
        retry::Termination,
        time::WallTime,
    },
    parsed_config::ParsedConfig,
    repository::{
        attempt::{AttemptCompletion, ClaimedAttempt, SendResult},
        bulk::{BulkAction, BulkOperation},
        enqueue::{NewDelivery, NewEvent},
        filter::Filter,
        transaction::Transaction,
    },
    store::format::DeliverySpec,
};

pub fn build_payload(event: u32) -> Bytes {
    vec![event as u8; [0, 10, 5000, 40_000][event as usize % 4]].into()
}

pub struct OperationRunner<'a, 't> {
    pub transaction: &'a mut Transaction<'t>,
    pub model: &'a mut Model,
    /// Bulk operations select their deliveries from the last committed state.
    pub committed_model: &'a Model,
    /// Every claim ever made, so that stale and repeated results are tested too.
    pub claims: &'a [ClaimedAttempt],
    pub config: &'a Arc<ParsedConfig>,
    pub rng: &'a mut Rng,
}

impl OperationRunner<'_, '_> {
    pub fn run_random_operation(&mut self) {
        let id = self.rng.choice(self.model.deliveries.keys()).copied().unwrap_or(DeliveryId(1));
        match self.rng.u32(..14) {
            0..3 => self.enqueue_delivery(),
            3..8 => self.complete_attempt(),
            8..10 => self.skip_delay(id),
            10 => self.apply_action(id, BulkAction::Cancel(Termination::CANCEL_REQUESTED)),
            11 => {
                self.apply_action(id, BulkAction::Replay { operator: "".into(), reason: "".into() })
            }
            _ => self.apply_action(id, BulkAction::Purge),
        }
    }

    fn enqueue_delivery(&mut self) {
        let event = self.rng.u32(..40);
        let ordering_key = Some(event % 3).filter(|key| *key > 0);
        let ParsedConfig { queue, scope, .. } = **self.config;
        let payload = build_payload(event);
        let mut spec = DeliverySpec::new(event.to_string(), WallTime::UNIX_EPOCH, payload.len());
        spec.config = self.config.canonical_bytes.clone();
        let new_event = NewEvent {
            deduplication_key: DeduplicationKey::new(&spec.event_id, scope),
            spec,
            payload,
            ordering_key: ordering_key.map(|key| key.to_string()).unwrap_or_default(),
        };
        let request = NewDelivery { event: new_event, queue, scope, not_before: None };
        let is_duplicate = self.model.deliveries.values().any(|delivery| delivery.event == event);
        let responses = self.transaction.enqueue_deliveries(vec![request]).unwrap();
        assert_eq!(responses[0].duplicate, is_duplicate);
        if !is_duplicate {
            let delivery = ModelDelivery {
                event,
                ordering_key,
                state: State::Scheduled,
                sequence_number: self.model.allocate_sequence_number(),
                history: "a".into(),
                ..ModelDelivery::default()
            };
            // PostgreSQL does not reuse the ids of a transaction that was discarded.
            let id = DeliveryId::from_name(&responses[0].delivery_id).unwrap();
            assert!(id > self.model.last_id);
            self.model.last_id = id;
            self.model.deliveries.insert(self.model.last_id, delivery);
        }
    }

    fn complete_attempt(&mut self) {
        let recent_claims = &self.claims[self.claims.len().saturating_sub(12)..];
        let Some(claim) = self.rng.choice(recent_claims) else { return };
        let status = [200, 400, 500, 500, 500][self.rng.usize(..5)];
        let now = self.transaction.now;
        let reply = v1::Reply { status, ..Default::default() };
        let completion = AttemptCompletion {
            id: claim.id,
            number: claim.number,
            slot: claim.slot,
            spec: claim.spec.clone(),
            policy: self.config.policy.clone(),
            url_scope: None,
            result: SendResult {
                started: now.instant,
                ended: now.instant,
                reply,
                retry_after: None,
            },
        };
        self.transaction.complete_attempts(&[completion]).unwrap();
        if let Some(delivery) = self.model.deliveries.get_mut(&claim.id) {
            delivery.complete_attempt(claim.number, status, now.monotonic);
        }
    }

    fn skip_delay(&mut self, id: DeliveryId) {
        let name = self.transaction.changes.metadata.format_delivery_name(id);
        let Some(delivery) = self.model.deliveries.get_mut(&id) else {
            assert!(self.transaction.skip_delay(&name, None).is_err());
            return;
        };
        let latest = delivery.attempt_count;
        let after = self.rng.u32(latest.saturating_sub(1)..latest + 3);
        let is_scheduled = delivery.state == State::Scheduled;
        let is_rejected = after > latest + 1 || (after == 0 && !is_scheduled);
        let result = self.transaction.skip_delay(&name, (after != 0).then_some(after));
        assert_eq!(result.is_err(), is_rejected);
        if is_scheduled && (after == 0 || after == latest) {
            delivery.due_at = None;
        } else if delivery.is_pending() && !is_rejected {
            delivery.skip_delay_after.push(after);
        }
    }

    fn apply_action(&mut self, id: DeliveryId, action: BulkAction) {
        let is_applicable_in = |model: &Model| {
            model.deliveries.get(&id).is_some_and(|delivery| {
                action.list_applicable_states().contains(&delivery.state)
                    && !delivery.cancel_requested
            })
        };
        let is_applicable = is_applicable_in(self.model) && is_applicable_in(self.committed_model);
        let name = self.transaction.changes.metadata.format_delivery_name(id);
        let filter = Filter { delivery_names: vec![name], ..Filter::default() };
        let operation = self.transaction.run_bulk_batch(BulkOperation::new(action.clone(), filter));
        assert_eq!(operation.unwrap().cursor.unwrap().affected_count, u64::from(is_applicable));
        if !is_applicable {
            return;
        }
        let sequence_number = self.model.allocate_sequence_number();
        let delivery = self.model.deliveries.get_mut(&id).unwrap();
        match action {
            BulkAction::Cancel(_) if delivery.state == State::InFlight => {
                delivery.cancel_requested = true
            }
            BulkAction::Cancel(_) => delivery.end_run(State::Cancelled),
            BulkAction::Replay { .. } => {
                delivery.state = State::Scheduled;
                delivery.sequence_number = sequence_number;
                delivery.history.push('r');
            }
            BulkAction::Purge | BulkAction::Expire { .. } => {
                self.model.deliveries.remove(&id);
            }
        }
    }
}
