//! The values that pass between the repository and the transport for one attempt.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use hookproof_proto::{Policy, v1};

use crate::{
    domain::{
        ids::{AttemptId, DeliveryId, Scope},
        scheduler::Slot,
    },
    store::format::DeliverySpec,
};

pub struct ClaimedAttempt {
    pub id: DeliveryId,
    pub number: u32,
    pub run: u32,
    pub slot: Slot,
    pub spec: Arc<DeliverySpec>,
    pub payload: Bytes,
    /// Whether the claim may leave `payload` empty, for `Repository::get_claimed_payloads` to read.
    pub is_payload_deferred: bool,
    /// For an endpoint's delivery, the endpoint's encoded config at the time of the claim.
    pub endpoint_config: Option<Bytes>,
}

impl ClaimedAttempt {
    pub fn get_attempt_id(&self) -> AttemptId {
        AttemptId { delivery: self.id, number: self.number }
    }

    pub fn has_payload(&self) -> bool {
        self.payload.len() == self.spec.get_payload_size()
    }
}

#[derive(Debug, Clone)]
pub struct SendResult {
    pub started: Instant,
    pub ended: Instant,
    pub reply: v1::Reply,
    pub retry_after: Option<Duration>,
}

impl SendResult {
    pub fn compute_duration(&self) -> Duration {
        self.ended.saturating_duration_since(self.started)
    }
}

pub struct AttemptCompletion {
    pub id: DeliveryId,
    pub number: u32,
    pub slot: Slot,
    pub spec: Arc<DeliverySpec>,
    /// The delivery's own policy, which decides the retry.
    pub policy: Arc<Policy>,
    /// The hash of the URL that the request was sent to, or `None` if its config was unusable.
    pub url_scope: Option<Scope>,
    pub result: SendResult,
}
