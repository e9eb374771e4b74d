//! Claims the deliveries that an open circuit breaker does not hold, wherever they are in the
//! endpoint's queue. Each held delivery is read once, because the breaker stores the scan's position.

use super::{
    claim::Claims, queue_scan::QueueEntries, scheduling::compute_event_type_id,
    transaction::Transaction,
};
use crate::{
    domain::ids::QueueId,
    store::{QueueRange, Result},
};

/// The approximate maximum number of held deliveries that one transaction reads.
const MAX_SCANNED_DELIVERIES: usize = 64;

impl Transaction<'_> {
    /// `grants` has each due queue with the number of attempts that it may start.
    pub(super) fn claim_past_breakers(
        &mut self,
        grants: &[(QueueId, usize)],
        claims: &mut Claims<'_>,
    ) -> Result<()> {
        let (mut ranges, mut limited_queues) = (Vec::new(), Vec::new());
        for &(queue, slot_count) in grants {
            let Some(endpoint) = self.find_endpoint(queue)? else { continue };
            if endpoint.health.breaker.has_bypass() && !endpoint.settings.disabled {
                let mut range = QueueRange::from_front(queue, slot_count);
                range.start = endpoint.health.breaker.scan_start.unwrap_or(range.start);
                ranges.push(range);
                limited_queues.extend(endpoint.settings.max_in_flight.map(|_| queue));
            }
        }
        let slot_counts: Vec<_> = ranges.iter().map(|range| range.limit).collect();
        for range in &mut ranges {
            // One entry beyond those that are processed gives the next wakeup time.
            range.limit = range.limit.max(MAX_SCANNED_DELIVERIES / slot_counts.len()) + 1;
        }
        let scans = self.scan_queues(&ranges)?;
        let now = self.now.monotonic;
        let due_entries = scans.iter().flatten().filter(|(due_at, _)| *due_at <= now);
        self.prefetch_deliveries_and_specs(&Vec::from_iter(due_entries.map(|(_, id)| *id)))?;
        let in_flight_counts = self.count_in_flight(&limited_queues)?;
        for ((range, entries), slot_count) in ranges.into_iter().zip(scans).zip(slot_counts) {
            let limit = self
                .find_endpoint(range.queue)?
                .and_then(|endpoint| endpoint.settings.max_in_flight);
            let allowed_count = limit.map_or(usize::MAX, |limit| {
                (limit as usize).saturating_sub(in_flight_counts[&range.queue].current)
            });
            self.scan_past_breaker(range, entries, slot_count, allowed_count, claims)?;
        }
        Ok(())
    }

    /// `allowed_count` is how many more attempts the endpoint's `max_in_flight` permits.
    fn scan_past_breaker(
        &mut self,
        QueueRange { queue, limit, .. }: QueueRange,
        entries: QueueEntries,
        slot_count: usize,
        allowed_count: usize,
        claims: &mut Claims<'_>,
    ) -> Result<()> {
        let now = self.now.monotonic;
        let Some(mut breaker) =
            self.find_endpoint(queue)?.map(|endpoint| endpoint.health.breaker.clone())
        else {
            return Ok(());
        };
        let target = self.build_claim_target(queue, None)?;
        let (mut claimed_count, mut held_count) = (0, 0);
        for (index, (due_at, id)) in entries.into_iter().enumerate() {
            if index + 1 == limit || due_at > now {
                claims.scheduler.schedule_wakeup(queue, due_at);
                break;
            }
            let event_type = compute_event_type_id(&*self.get_spec(id)?);
            if breaker.is_holding(event_type) {
                held_count += 1;
                if self.get_delivery(id)?.attempt_count == 0 {
                    breaker.untried_delivery = breaker.untried_delivery.max(Some(id));
                }
            } else {
                // An endpoint at its concurrency limit is polled again when an attempt completes.
                if claimed_count == allowed_count {
                    break;
                }
                let earliest_bypass =
                    self.find_endpoint(queue)?.and_then(|endpoint| endpoint.get_earliest_bypass());
                let ready_at = earliest_bypass.unwrap_or(now);
                if claimed_count == slot_count || ready_at > now {
                    claims.scheduler.schedule_wakeup(queue, ready_at);
                    break;
                }
                if !self.claim_delivery(id, &target, claims)? {
                    break;
                }
                claimed_count += 1;
                breaker.record_bypass(event_type);
            }
            breaker.scan_start = Some((due_at, id.to_next()));
        }
        claims.scheduler.charge_scan(queue, held_count);
        self.update_endpoint_health(queue, |endpoint| endpoint.health.breaker = breaker)
    }
}
