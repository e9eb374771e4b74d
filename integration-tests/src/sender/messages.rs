//! Builders and accessors for the sender's API messages.

use hookproof_proto::{time::to_proto, v1};

use crate::timing::{TEST_TIMEOUT, from_millis};

pub const HOUR_MS: u64 = 3_600_000;

/// Builds a policy with a constant delay. Its attempt timeout exceeds [`TEST_TIMEOUT`], so that
/// no attempt times out on a loaded machine.
pub fn build_policy(delay_ms: u64, max_attempts: u32) -> v1::RetryPolicy {
    v1::RetryPolicy {
        max_attempts: Some(max_attempts),
        schedule: from_millis(delay_ms).into_iter().collect(),
        attempt_timeout: Some(to_proto(TEST_TIMEOUT * 2)),
        ..Default::default()
    }
}

pub fn build_request(url: &str, policy: v1::RetryPolicy) -> v1::EnqueueRequest {
    v1::EnqueueRequest {
        url: url.into(),
        payload: "{}".into(),
        policy: Some(policy),
        ..Default::default()
    }
}

/// Selects all stored events.
pub fn build_backfill_request(tenant: &str, id: &str) -> v1::BackfillEndpointRequest {
    v1::BackfillEndpointRequest {
        tenant: tenant.into(),
        id: id.into(),
        published_after: Some(Default::default()),
        published_before: None,
    }
}

pub fn filter_by_id(delivery_id: &str) -> Option<v1::DeliveryFilter> {
    Some(v1::DeliveryFilter { delivery_ids: vec![delivery_id.into()], ..Default::default() })
}

pub fn filter_by_event_id(event_id: &str) -> Option<v1::DeliveryFilter> {
    Some(v1::DeliveryFilter { event_id: event_id.into(), ..Default::default() })
}

pub fn filter_by_state(state: v1::State) -> Option<v1::DeliveryFilter> {
    Some(v1::DeliveryFilter { states: vec![state.into()], ..Default::default() })
}

pub fn filter_by_label(name: &str, value: &str) -> Option<v1::DeliveryFilter> {
    Some(v1::DeliveryFilter { labels: [(name.into(), value.into())].into(), ..Default::default() })
}

/// Lists the HTTP status of each attempt, with 0 for an attempt that got no response.
pub fn list_statuses(delivery: &v1::Delivery) -> Vec<u32> {
    let attempts = delivery.attempts.iter();
    attempts.map(|attempt| attempt.reply.as_ref().map_or(0, |reply| reply.status)).collect()
}

pub fn get_last_reply(delivery: &v1::Delivery) -> &v1::Reply {
    let last_attempt = delivery.attempts.last().expect("the delivery has an attempt");
    last_attempt.reply.as_ref().expect("the attempt has a reply")
}

pub fn get_outcome(delivery: &v1::Delivery) -> (v1::State, v1::DeadLetterReason) {
    let outcome = delivery.outcome.as_ref().expect("the delivery has ended");
    (outcome.state(), outcome.reason())
}
