//! Reads large payloads after their claim has committed, so that the transfer delays no transaction.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use hookproof_proto::limits::KIB;

use super::handle::Repository;
use crate::{
    domain::ids::AttemptId,
    store::{Result, format::DeliverySpec},
};

/// Up to this size, the transfer costs less than the round trips of a separate read.
const MAX_INLINE_PAYLOAD_BYTES: usize = 64 * KIB;

impl Repository {
    pub(super) fn can_defer_payload(&self, spec: &DeliverySpec) -> bool {
        self.defers_large_payloads && spec.get_payload_size() > MAX_INLINE_PAYLOAD_BYTES
    }

    /// Returns a payload for each of `claims`. It is empty if the store lacks it, or if the claim
    /// has ended: a request sent after that could overtake a later delivery of its ordering group.
    pub fn get_claimed_payloads(
        &mut self,
        claims: &[(AttemptId, Arc<DeliverySpec>)],
    ) -> Result<Vec<Bytes>> {
        let specs = claims.iter().map(|(_, spec)| spec);
        let sizes =
            Vec::from_iter(specs.map(|spec| (spec.get_payload_id(), spec.get_payload_size())));
        let payloads = HashMap::from_iter(self.store.get_payloads(&sizes)?);
        let ids = Vec::from_iter(claims.iter().map(|(attempt, _)| attempt.delivery));
        let deliveries = HashMap::from_iter(self.store.get_deliveries(&ids)?);
        let get_payload = |(attempt, spec): &(AttemptId, Arc<DeliverySpec>)| {
            let is_in_flight = (deliveries.get(&attempt.delivery))
                .is_some_and(|delivery| delivery.is_attempt_in_flight(attempt.number));
            let payload = payloads.get(&spec.get_payload_id()).filter(|_| is_in_flight);
            payload.cloned().unwrap_or_default()
        };
        Ok(claims.iter().map(get_payload).collect())
    }
}
