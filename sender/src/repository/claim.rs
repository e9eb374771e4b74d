//! Claims due deliveries. A claim is committed before its attempt is sent.

use std::{collections::BTreeMap, iter};

use bytes::Bytes;
use foldhash::HashMap;
use hookproof_proto::limits::MIB;

use super::{
    attempt::ClaimedAttempt,
    queue_scan::QueueEntries,
    scheduling::{
        build_delivery_route, build_endpoint_route, compute_event_type_id, estimate_attempt_bytes,
    },
    transaction::Transaction,
};
use crate::{
    domain::{
        endpoint::Endpoint,
        ids::{AttemptId, DeliveryId, QueueId},
        retry::Termination,
        scheduler::{Route, Scheduler},
        time::MonotonicTime,
    },
    store::{PayloadChange, QueueRange, Result, StoreError, format::encode_config},
};

/// The maximum number of attempts that one transaction claims from each of the scheduler's pools.
const MAX_CLAIMS: usize = 512;
/// One transaction ends up to `MAX_TERMINATIONS` deliveries in each of `MAX_TERMINATED_QUEUES`.
const MAX_TERMINATIONS: usize = 64;
const MAX_TERMINATED_QUEUES: usize = 8;
/// A new payload up to this size is copied, so that it does not keep its whole request in memory.
const MAX_COPIED_PAYLOAD_BYTES: usize = MIB;

/// The attempts that a transaction has claimed, and the scheduler whose slots they hold.
pub(super) struct Claims<'a> {
    pub scheduler: &'a mut Scheduler,
    pub attempts: &'a mut Vec<ClaimedAttempt>,
}

/// What the claims from one queue have in common.
pub(super) struct ClaimTarget {
    queue: QueueId,
    /// The route and the encoded config of the queue's endpoint, if it has one.
    endpoint: Option<(Route, Bytes)>,
    /// The current time, if the endpoint was at its concurrency limit before this transaction.
    limit_lifted_at: Option<MonotonicTime>,
}

/// What one queue may do in this transaction.
struct QueueQuota {
    queue: QueueId,
    max_deliveries: usize,
    /// See `ClaimTarget`.
    limit_lifted_at: Option<MonotonicTime>,
    /// Set if the queue's endpoint is deleted or disabled, so that its deliveries end unsent.
    termination: Option<Termination>,
}

impl Transaction<'_> {
    /// Claims the due deliveries for which `scheduler` has a slot. Each attempt is added to
    /// `attempts` as it acquires its slot, so the caller can release them all after a failure.
    /// Returns the queues whose wakeups it has consumed.
    pub fn claim_attempts(
        &mut self,
        scheduler: &mut Scheduler,
        attempts: &mut Vec<ClaimedAttempt>,
    ) -> Result<Vec<QueueId>> {
        self.flush_wakeups(scheduler)?;
        self.resolve_routes(scheduler)?;
        let now = self.now.monotonic;
        let mut grants = scheduler.take_due_queues(now, MAX_CLAIMS);
        for queue in iter::from_fn(|| scheduler.take_terminated_queue()).take(MAX_TERMINATED_QUEUES)
        {
            if grants.iter().all(|(granted_queue, _)| *granted_queue != queue) {
                grants.push((queue, 1));
            }
        }
        self.prefetch_endpoints(grants.iter().map(|(queue, _)| *queue))?;
        let claims = &mut Claims { scheduler, attempts };
        self.claim_past_breakers(&grants, claims)?;

        let quotas = self.compute_quotas(&grants)?;
        // One entry beyond `max_deliveries` gives the next wakeup time.
        let to_range =
            |quota: &QueueQuota| QueueRange::from_front(quota.queue, quota.max_deliveries + 1);
        let fronts = self.scan_queues(&Vec::from_iter(quotas.iter().map(to_range)))?;
        self.prefetch_fronts(&quotas, &fronts)?;
        for (quota, front) in quotas.into_iter().zip(fronts) {
            match &quota.termination {
                Some(termination) => {
                    for (_, id) in front.iter().take(quota.max_deliveries) {
                        self.terminate_run(*id, termination.clone())?;
                    }
                    if front.len() > quota.max_deliveries {
                        claims.scheduler.schedule_termination(quota.queue);
                    }
                }
                None => self.claim_from_queue(quota, front, claims)?,
            }
        }

        self.attach_payloads(attempts)?;
        while let Some(index) = attempts
            .iter()
            .position(|attempt| !attempt.has_payload() && !attempt.is_payload_deferred)
        {
            let attempt = attempts.remove(index);
            scheduler.release_slot(attempt.slot, None);
            self.end_attempt_without_payload(attempt.get_attempt_id())?;
        }
        self.flush_wakeups(scheduler)?;
        Ok(grants.into_iter().map(|(queue, _)| queue).collect())
    }

    /// Ends the delivery of an unsent `attempt` as damaged, unless that claim has ended already.
    pub fn end_attempt_without_payload(&mut self, attempt: AttemptId) -> Result<()> {
        let (id, number) = (attempt.delivery, attempt.number);
        let delivery = self.find_delivery(id)?;
        let Some(delivery) = delivery.filter(|delivery| delivery.is_attempt_in_flight(number))
        else {
            return Ok(());
        };
        delivery.revert_claim();
        let (queue, spec) = (delivery.queue, self.get_spec(id)?);
        self.terminate_run(id, Termination::from_lost_request())?;
        self.wakeups.push((queue, self.now.monotonic));
        self.record_interruption(queue, &spec)
    }

    /// Reads the deliveries that each of `quotas` can claim or end, from its queue's front.
    fn prefetch_fronts(&mut self, quotas: &[QueueQuota], fronts: &[QueueEntries]) -> Result<()> {
        let now = self.now.monotonic;
        let (mut ids, mut terminated_ids) = (Vec::new(), Vec::new());
        for (quota, front) in quotas.iter().zip(fronts) {
            let candidates = front.iter().take(quota.max_deliveries);
            let endpoint = self.find_endpoint(quota.queue)?;
            if quota.termination.is_some() {
                terminated_ids.extend(candidates.map(|(_, id)| *id));
            } else if endpoint.and_then(Endpoint::get_earliest_start) <= Some(now) {
                ids.extend(candidates.filter(|(due_at, _)| *due_at <= now).map(|(_, id)| *id));
                let breaker = endpoint.map(|endpoint| &endpoint.health.breaker);
                ids.extend(breaker.and_then(|breaker| breaker.get_preferred_probe()));
            }
        }
        ids.extend(&terminated_ids);
        self.prefetch_deliveries_and_specs(&ids)?;
        self.prefetch_ordering_links(&terminated_ids)
    }

    /// Omits an endpoint at its concurrency limit, which is polled again when an attempt completes.
    fn compute_quotas(&mut self, grants: &[(QueueId, usize)]) -> Result<Vec<QueueQuota>> {
        let now = self.now.monotonic;
        let mut limited_queues = Vec::new();
        for &(queue, _) in grants {
            if self.find_endpoint(queue)?.and_then(Endpoint::get_concurrency_limit).is_some() {
                limited_queues.push(queue);
            }
        }
        let in_flight_counts = self.count_in_flight(&limited_queues)?;
        let mut quotas = Vec::with_capacity(grants.len());
        for &(queue, slot_count) in grants {
            let termination = self.get_queue_termination(queue)?;
            let endpoint = self.find_endpoint(queue)?;
            let is_probing = endpoint.is_some_and(|endpoint| endpoint.health.breaker.is_open());
            let mut max_deliveries = if is_probing { 1 } else { slot_count };
            let mut limit_lifted_at = None;
            if termination.is_some() {
                max_deliveries = MAX_TERMINATIONS;
            } else if let Some(limit) = endpoint.and_then(Endpoint::get_concurrency_limit) {
                let in_flight_count = in_flight_counts[&queue];
                let allowed_count = limit.saturating_sub(in_flight_count.current);
                max_deliveries = max_deliveries.min(allowed_count);
                limit_lifted_at = (in_flight_count.stored >= limit).then_some(now);
                // The time is stored only if a later transaction can claim one of the released slots.
                if limit_lifted_at.is_some() && slot_count < allowed_count {
                    self.update_endpoint_health(queue, |endpoint| {
                        endpoint.health.limit_lifted_at = limit_lifted_at;
                    })?;
                }
            }
            if max_deliveries > 0 {
                quotas.push(QueueQuota { queue, max_deliveries, limit_lifted_at, termination });
            }
        }
        Ok(quotas)
    }

    /// Returns how the queue's deliveries end, if its endpoint is deleted or disabled.
    pub(super) fn get_queue_termination(&mut self, queue: QueueId) -> Result<Option<Termination>> {
        if !queue.is_endpoint() {
            return Ok(None);
        }
        Ok(match self.find_endpoint(queue)? {
            Some(endpoint) => endpoint.get_termination(),
            None => Some(Termination::ENDPOINT_DELETED),
        })
    }

    /// Claims the due deliveries at the `front` of a queue, and schedules a wakeup for the rest.
    fn claim_from_queue(
        &mut self,
        QueueQuota { queue, max_deliveries, limit_lifted_at, .. }: QueueQuota,
        front: QueueEntries,
        claims: &mut Claims<'_>,
    ) -> Result<()> {
        if front.is_empty() {
            return Ok(());
        }
        let now = self.now.monotonic;
        let target = self.build_claim_target(queue, limit_lifted_at)?;
        for (index, (due_at, id)) in front.into_iter().enumerate() {
            let endpoint = self.find_endpoint(queue)?;
            let ready_at =
                due_at.max(endpoint.and_then(Endpoint::get_earliest_start).unwrap_or(due_at));
            let is_probe = endpoint.is_some_and(|endpoint| endpoint.health.breaker.is_open());
            if index == max_deliveries || ready_at > now {
                claims.scheduler.schedule_wakeup(queue, ready_at);
                if ready_at <= now {
                    claims.scheduler.record_backlog(queue);
                }
                break;
            }
            let id = if is_probe { self.find_untried_delivery(queue)?.unwrap_or(id) } else { id };
            let claimed_count = claims.attempts.len();
            if !self.claim_delivery(id, &target, claims)? {
                break;
            }
            if is_probe && let Some(attempt) = claims.attempts.get(claimed_count) {
                let event_type = compute_event_type_id(&attempt.spec);
                self.update_endpoint_health(queue, |endpoint| {
                    endpoint.health.breaker.record_probe(event_type, now)
                })?;
                // The probe's result wakes the queue.
                break;
            }
        }
        Ok(())
    }

    /// Returns the delivery that the queue's open breaker prefers as a probe, if it is still due.
    fn find_untried_delivery(&mut self, queue: QueueId) -> Result<Option<DeliveryId>> {
        let endpoint = self.find_endpoint(queue)?;
        let Some(id) = endpoint.and_then(|endpoint| endpoint.health.breaker.get_preferred_probe())
        else {
            return Ok(None);
        };
        let now = self.now.monotonic;
        let due_at = self.find_delivery(id)?.and_then(|delivery| delivery.get_due_time());
        Ok(due_at.is_some_and(|due_at| due_at <= now).then_some(id))
    }

    pub(super) fn build_claim_target(
        &mut self,
        queue: QueueId,
        limit_lifted_at: Option<MonotonicTime>,
    ) -> Result<ClaimTarget> {
        let now = self.now.monotonic;
        let endpoint = self.find_endpoint(queue)?.map(|endpoint| {
            (build_endpoint_route(endpoint), encode_config(endpoint.build_config(now)).into())
        });
        Ok(ClaimTarget { queue, endpoint, limit_lifted_at })
    }

    /// Claims a due delivery, or ends it if it is damaged. Returns `false` if no slot is free, and
    /// the scheduler then polls the queue again.
    pub(super) fn claim_delivery(
        &mut self,
        id: DeliveryId,
        target: &ClaimTarget,
        claims: &mut Claims<'_>,
    ) -> Result<bool> {
        let (queue, now, owner) =
            (target.queue, self.now.monotonic, self.repository.store.get_owner());
        let spec = self.get_spec(id)?;
        if spec.is_damaged {
            self.terminate_run(id, Termination::from_lost_request())?;
            return Ok(true);
        }
        let endpoint = self.find_endpoint(queue)?;
        let limited_until = endpoint.and_then(Endpoint::get_limited_until);
        // Attempts that wait for one read start together, which would exceed a rate limit.
        let is_payload_deferred = endpoint
            .is_none_or(|endpoint| endpoint.settings.rate_limit.is_none())
            && self.repository.can_defer_payload(&spec);
        let (route, endpoint_config) = target.endpoint.clone().unzip();
        let route = route.unwrap_or_else(|| build_delivery_route(&spec));
        let bytes = estimate_attempt_bytes(&spec, endpoint_config.as_deref().unwrap_or_default());
        let delivery = self.get_delivery(id)?;
        let Some(slot) = claims.scheduler.try_acquire_slot(queue, route, bytes) else {
            return Ok(false);
        };
        let limited_until = limited_until.max(target.limit_lifted_at);
        let Some(number) = delivery.claim_attempt(now, owner, limited_until) else {
            claims.scheduler.release_slot(slot, None);
            return Err(StoreError::Damaged(format!(
                "delivery {} is queued but not scheduled",
                id.0
            )));
        };
        let (run, payload) = (delivery.run, Bytes::new());
        claims.attempts.push(ClaimedAttempt {
            id,
            number,
            run,
            slot,
            spec,
            payload,
            is_payload_deferred,
            endpoint_config,
        });
        self.update_endpoint_health(queue, |endpoint| endpoint.record_attempt_start(now))?;
        Ok(true)
    }

    /// An attempt whose payload is deferred or is missing from the store keeps an empty one.
    fn attach_payloads(&mut self, attempts: &mut [ClaimedAttempt]) -> Result<()> {
        let mut payloads = HashMap::default();
        let mut stored_sizes = BTreeMap::new();
        for attempt in attempts.iter().filter(|attempt| attempt.spec.get_payload_size() > 0) {
            let id = attempt.spec.get_payload_id();
            if let Some(PayloadChange::Put(payload)) = self.changes.payloads.get(&id) {
                payloads.entry(id).or_insert_with(|| detach_from_request(payload));
            } else if !attempt.is_payload_deferred {
                stored_sizes.insert(id, attempt.spec.get_payload_size());
            }
        }
        if !stored_sizes.is_empty() {
            payloads.extend(self.repository.store.get_payloads(&Vec::from_iter(stored_sizes))?);
        }
        for attempt in attempts.iter_mut().filter(|attempt| attempt.spec.get_payload_size() > 0) {
            attempt.payload =
                payloads.get(&attempt.spec.get_payload_id()).cloned().unwrap_or_default();
        }
        Ok(())
    }
}

fn detach_from_request(payload: &Bytes) -> Bytes {
    if payload.len() > MAX_COPIED_PAYLOAD_BYTES {
        payload.clone()
    } else {
        Bytes::copy_from_slice(payload)
    }
}
