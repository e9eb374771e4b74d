//! Records the results of attempts, including the attempts that a stopped sender abandoned.

use hookproof_proto::{
    Policy,
    v1::{self, Failure},
};

use super::{
    attempt::AttemptCompletion, scheduling::compute_event_type_id, transaction::Transaction,
};
use crate::{
    domain::{
        delivery_state::CompletedAttempt,
        event_log::LogEventKind,
        ids::{AttemptId, DeliveryId, QueueId, Scope},
        retry::AttemptResult,
    },
    store::{
        Result, StoreError,
        format::{DeliverySpec, decode_config},
    },
};

impl Transaction<'_> {
    pub fn complete_attempts(&mut self, completions: &[AttemptCompletion]) -> Result<()> {
        self.prefetch_deliveries(completions.iter().map(|completion| completion.id))?;
        self.prefetch_endpoints(completions.iter().map(|completion| completion.slot.queue))?;
        for AttemptCompletion { id, number, spec, policy, url_scope, result, .. } in completions {
            let result = AttemptResult {
                number: *number,
                started_at: self.now.convert_instant(result.started),
                ended_at: self.now.convert_instant(result.ended),
                reply: result.reply.clone(),
                retry_after: result.retry_after,
            };
            self.specs.insert(*id, spec.clone());
            self.apply_result(*id, result, spec, policy, *url_scope)?;
        }
        Ok(())
    }

    /// Completes the attempts of a stopped sender as interrupted, so that they are sent again.
    pub fn interrupt_attempts(&mut self, abandoned: &[AttemptId]) -> Result<()> {
        let ids = Vec::from_iter(abandoned.iter().map(|attempt| attempt.delivery));
        self.prefetch_deliveries_and_specs(&ids)?;
        self.prefetch_ordering_links(&ids)?;
        let deliveries = ids.iter().filter_map(|id| self.changes.deliveries[id].after.as_ref());
        self.prefetch_endpoints(Vec::from_iter(deliveries.map(|delivery| delivery.queue)))?;
        for &AttemptId { delivery: id, number } in abandoned {
            let Some(claim) =
                self.find_delivery(id)?.and_then(|delivery| delivery.state.get_claim())
            else {
                continue;
            };
            let spec = self.get_spec(id)?;
            let policy = decode_config(&spec.config).unwrap_or_default().policy.unwrap_or_default();
            let policy =
                Policy::new(&policy).map_err(|error| StoreError::Damaged(error.to_string()))?;
            let result = AttemptResult {
                number,
                started_at: claim.claimed_at.min(self.now.monotonic),
                ended_at: self.now.monotonic,
                reply: v1::Reply {
                    failure: Failure::Interrupted.into(),
                    detail: "the sender stopped during the attempt".into(),
                    ..Default::default()
                },
                retry_after: None,
            };
            self.apply_result(id, result, &spec, &policy, None)?;
        }
        Ok(())
    }

    /// Tells the queue's endpoint that an attempt with `spec` will have no result.
    pub(super) fn record_interruption(
        &mut self,
        queue: QueueId,
        spec: &DeliverySpec,
    ) -> Result<()> {
        let now = self.now.monotonic;
        self.update_endpoint_health(queue, |endpoint| {
            endpoint.health.breaker.record_interruption(compute_event_type_id(spec), now);
        })
    }

    /// Ignores a stale `result`. `url_scope` identifies the URL that the attempt was sent to.
    fn apply_result(
        &mut self,
        id: DeliveryId,
        result: AttemptResult,
        spec: &DeliverySpec,
        policy: &Policy,
        url_scope: Option<Scope>,
    ) -> Result<()> {
        let queue = match self.find_delivery(id)? {
            Some(delivery) if delivery.is_attempt_in_flight(result.number) => delivery.queue,
            _ => return Ok(()),
        };
        let was_limited = self.find_endpoint(queue)?.is_some_and(|endpoint| {
            endpoint.get_concurrency_limit().is_some() || endpoint.health.breaker.is_open()
        });
        let mut endpoint_change = None;
        if result.reply.failure() == Failure::Interrupted {
            self.record_interruption(queue, spec)?;
        } else {
            self.update_endpoint_health(queue, |endpoint| {
                // A late response from the endpoint's previous URL says nothing about its health.
                if url_scope == Some(Scope::from_url(&endpoint.settings.url)) {
                    let event_type = compute_event_type_id(spec);
                    endpoint_change = endpoint.record_attempt_result(&result, event_type, policy);
                }
            })?;
        }
        let termination = self.get_queue_termination(queue)?;
        // A limit may have blocked other deliveries, or the endpoint may have just been disabled.
        if was_limited || termination.is_some() {
            self.wakeups.push((queue, self.now.monotonic));
        }

        let draw_jitter = |failure_count| {
            policy.derive_seeded_draw(&spec.event_id, failure_count).unwrap_or_else(fastrand::f64)
        };
        let offset = self.now.offset;
        let completed = self.get_delivery(id)?.complete_attempt(
            result,
            policy,
            draw_jitter,
            termination,
            offset,
        );
        let Some(CompletedAttempt { mut attempt, delay_started_at, outcome }) = completed else {
            return Ok(());
        };
        attempt.endpoint_change = endpoint_change;
        let position =
            self.append_event(id, LogEventKind::Attempt { attempt, delay_started_at })?;
        self.get_delivery(id)?.history.last_attempt = position;
        match outcome {
            Some(outcome) => self.close_run(id, outcome),
            None => self.schedule_wakeup(id),
        }
    }
}
