//! Derives trace and span ids from a delivery, so that any process can compute them at any time.

use opentelemetry::trace::{SpanContext, SpanId, TraceFlags, TraceId};

use crate::{
    domain::{
        hash::{compute_digest_prefix, compute_hash64},
        ids::DeliveryId,
    },
    store::format::{DeliverySpec, TraceContext},
};

#[derive(Clone, Copy)]
pub enum SpanRole {
    /// The acceptance of the first run, or the replay that starts a later one.
    Root,
    Wait {
        attempt: u32,
    },
    Attempt {
        attempt: u32,
    },
    Outcome,
}

pub fn derive_span_context(
    trace: &TraceContext,
    delivery: DeliveryId,
    run: u32,
    role: SpanRole,
) -> SpanContext {
    let delivery = delivery.0.to_be_bytes();
    let trace_id: [u8; 16] = if run > 1 && trace.recorded {
        compute_digest_prefix(&[&trace.trace_id, &delivery, &run.to_be_bytes()])
    } else {
        trace.trace_id[..].try_into().unwrap_or_default()
    };
    let (role_tag, attempt) = match role {
        SpanRole::Root => (0, 0),
        SpanRole::Wait { attempt } => (1, attempt),
        SpanRole::Attempt { attempt } => (2, attempt),
        SpanRole::Outcome => (3, 0),
    };
    let span_id = if trace.recorded {
        compute_hash64(&[&trace_id, &delivery, &[role_tag], &attempt.to_be_bytes()])
    } else {
        trace.parent_span_id
    };
    SpanContext::new(
        TraceId::from_bytes(trace_id),
        SpanId::from(span_id),
        TraceFlags::default().with_sampled(trace.sampled),
        false,
        trace.trace_state.parse().unwrap_or_default(),
    )
}

pub fn derive_trace_id(spec: &DeliverySpec, delivery: DeliveryId, run: u32) -> Option<TraceId> {
    Some(derive_span_context(spec.trace.as_ref()?, delivery, run, SpanRole::Root).trace_id())
}

/// Returns the span that an attempt's request names as its parent.
pub fn derive_attempt_context(
    spec: &DeliverySpec,
    delivery: DeliveryId,
    run: u32,
    attempt: u32,
) -> Option<SpanContext> {
    Some(derive_span_context(spec.trace.as_ref()?, delivery, run, SpanRole::Attempt { attempt }))
}
