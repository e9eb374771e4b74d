//! Tells the scheduler which queues have work, whose share they use, and what an attempt holds.

use hookproof_proto::limits::KIB;

use super::{
    filter::{EVENT_TYPE_LABEL, TENANT_LABEL},
    transaction::Transaction,
};
use crate::{
    domain::{
        endpoint::Endpoint,
        ids::{EventTypeId, QueueId},
        scheduler::{Route, Scheduler},
    },
    store::{QueueRange, Result, format::DeliverySpec},
};

/// The task, the socket and the part of the response that has arrived.
const CONNECTION_BYTES: usize = 8 * KIB;
/// The additional state and buffers of TLS.
const TLS_BYTES: usize = 8 * KIB;
/// What a label takes in addition to its text.
const LABEL_OVERHEAD_BYTES: usize = 96;
/// How many queues one transaction reads from the store to find their routes.
const MAX_ROUTE_LOOKUPS: usize = 128;

/// Estimates the memory that an attempt holds. `endpoint_config` is that of `ClaimedAttempt`.
pub(super) fn estimate_attempt_bytes(spec: &DeliverySpec, endpoint_config: &[u8]) -> usize {
    let label_bytes: usize = spec
        .labels
        .iter()
        .map(|(name, value)| name.len() + value.len() + LABEL_OVERHEAD_BYTES)
        .sum();
    // A config is held encoded, and again as the request's head and the parsed policy.
    let config_bytes = 2 * (spec.config.len() + endpoint_config.len()) + spec.redacted_url.len();
    let is_tls = spec
        .redacted_url
        .get(.."https".len())
        .is_some_and(|scheme| scheme.eq_ignore_ascii_case("https"));
    let connection_bytes = CONNECTION_BYTES + if is_tls { TLS_BYTES } else { 0 };
    spec.get_payload_size() + spec.event_id.len() + label_bytes + config_bytes + connection_bytes
}

/// Returns the route of a delivery from Enqueue. Those with no tenant label share one tenant.
pub(super) fn build_delivery_route(spec: &DeliverySpec) -> Route {
    Route::new(spec.get_label(TENANT_LABEL), &spec.redacted_url)
}

pub(super) fn build_endpoint_route(endpoint: &Endpoint) -> Route {
    Route::new(&endpoint.settings.tenant, &endpoint.settings.url)
}

pub(super) fn compute_event_type_id(spec: &DeliverySpec) -> EventTypeId {
    EventTypeId::from_name(spec.get_label(EVENT_TYPE_LABEL))
}

impl Transaction<'_> {
    pub(super) fn flush_wakeups(&mut self, scheduler: &mut Scheduler) -> Result<()> {
        let mut wakeups = std::mem::take(&mut self.wakeups);
        // Only the earliest wakeup of each queue has an effect.
        wakeups.sort_unstable();
        wakeups.dedup_by_key(|(queue, _)| *queue);
        self.prefetch_endpoints(wakeups.iter().map(|(queue, _)| *queue))?;
        for (queue, time) in wakeups {
            if self.get_queue_termination(queue)?.is_some() {
                scheduler.schedule_termination(queue);
                continue;
            }
            scheduler.schedule_wakeup(queue, time);
            if let Some(endpoint) = self.find_endpoint(queue)? {
                scheduler.set_route(queue, build_endpoint_route(endpoint), None);
                if endpoint.health.breaker.scan_start.is_some() {
                    self.update_endpoint_health(queue, |endpoint| {
                        endpoint.health.breaker.rewind_scan(time);
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Gives the scheduler the routes that it lacks, from this transaction or else from the store.
    pub(super) fn resolve_routes(&mut self, scheduler: &mut Scheduler) -> Result<()> {
        if scheduler.list_unrouted_queues().next().is_none() {
            return Ok(());
        }
        for (id, change) in &self.changes.deliveries {
            if let Some(queue) = change.after.as_ref().map(|delivery| delivery.queue)
                && !queue.is_endpoint()
                && scheduler.is_unrouted(queue)
                && let Some(spec) = self.specs.get(id)
            {
                set_delivery_route(scheduler, queue, spec);
            }
        }
        let (endpoint_queues, other_queues): (Vec<_>, Vec<_>) = scheduler
            .list_unrouted_queues()
            .take(MAX_ROUTE_LOOKUPS)
            .partition(|queue| queue.is_endpoint());
        self.prefetch_endpoints(endpoint_queues.iter().copied())?;
        for queue in endpoint_queues {
            match self.find_endpoint(queue)?.filter(|endpoint| !endpoint.settings.disabled) {
                Some(endpoint) => scheduler.set_route(queue, build_endpoint_route(endpoint), None),
                None => {
                    scheduler.discard_unrouted(queue);
                    scheduler.schedule_termination(queue);
                }
            }
        }
        let ranges: Vec<_> =
            other_queues.iter().map(|queue| QueueRange::from_front(*queue, 1)).collect();
        let fronts = self.scan_queues(&ranges)?;
        self.prefetch_specs(fronts.iter().flatten().map(|(_, id)| *id))?;
        for (queue, front) in other_queues.into_iter().zip(fronts) {
            match front.first() {
                Some((_, id)) => set_delivery_route(scheduler, queue, &*self.get_spec(*id)?),
                None => scheduler.discard_unrouted(queue),
            }
        }
        Ok(())
    }
}

fn set_delivery_route(scheduler: &mut Scheduler, queue: QueueId, spec: &DeliverySpec) {
    scheduler.set_route(queue, build_delivery_route(spec), Some(estimate_attempt_bytes(spec, &[])));
}
