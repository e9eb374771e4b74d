//! Decides, when a delivery is accepted, which trace it belongs to and whether it is sampled.

use hookproof_runtime::telemetry::{Telemetry, extract_span_context};
use http::HeaderMap;
use opentelemetry::{
    Context,
    trace::{SpanContext, SpanKind, TraceContextExt, TraceId},
};
use opentelemetry_sdk::trace::{Config, SamplingDecision, ShouldSample};

use crate::store::format::TraceContext;

pub struct Tracer {
    /// `None` if no spans are exported.
    sampler: Option<Box<dyn ShouldSample>>,
}

/// Starts the trace of each delivery in one request.
pub struct RequestTracer<'a> {
    sampler: Option<&'a dyn ShouldSample>,
    caller: Option<SpanContext>,
}

impl Tracer {
    pub fn new(telemetry: &Telemetry) -> Self {
        Self { sampler: telemetry.is_tracing().then(|| Config::default().sampler) }
    }

    pub fn for_request(&self, headers: &HeaderMap) -> RequestTracer<'_> {
        RequestTracer { sampler: self.sampler.as_deref(), caller: extract_span_context(headers) }
    }
}

impl RequestTracer<'_> {
    /// Returns `None` if the caller sent no trace context and the sender exports no spans.
    pub fn start_trace(&self) -> Option<TraceContext> {
        let caller = self.caller.as_ref();
        let trace_id = match (caller, self.sampler) {
            (Some(caller), _) => caller.trace_id(),
            (None, Some(_)) => TraceId::from(fastrand::u128(1..)),
            (None, None) => return None,
        };
        Some(TraceContext {
            trace_id: trace_id.to_bytes().into(),
            parent_span_id: caller.map_or(0, |span| u64::from_be_bytes(span.span_id().to_bytes())),
            sampled: self.is_sampled(trace_id),
            trace_state: caller.map(|span| span.trace_state().header()).unwrap_or_default(),
            recorded: self.sampler.is_some(),
        })
    }

    fn is_sampled(&self, trace_id: TraceId) -> bool {
        let Some(sampler) = self.sampler else {
            return self.caller.as_ref().is_some_and(SpanContext::is_sampled);
        };
        let parent = self.caller.clone().map(|span| Context::new().with_remote_span_context(span));
        let result = sampler.should_sample(
            parent.as_ref(),
            trace_id,
            "accept",
            &SpanKind::Producer,
            &[],
            &[],
        );
        result.decision == SamplingDecision::RecordAndSample
    }
}
