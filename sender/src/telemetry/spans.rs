//! Builds the spans of one log event, in OpenTelemetry's messaging and HTTP conventions. Spans
//! include only the origin of a URL, because its path and query may contain a secret.

use std::time::Duration;

use hookproof_proto::{
    retry_on::is_success,
    time::from_proto_or_zero,
    v1::{self, State},
};
use opentelemetry::{
    InstrumentationScope, KeyValue,
    trace::{Link, SpanId, SpanKind, Status},
};
use opentelemetry_sdk::trace::SpanData;
use url::Url;

use super::span_context::{SpanRole, derive_span_context};
use crate::{
    domain::{event_log::LogEventKind, metadata::StoreMetadata, time::WallTime},
    repository::{ENDPOINT_LABEL, EVENT_TYPE_LABEL, LogEntry, TENANT_LABEL},
    store::format::TraceContext,
};

struct SpanBuilder<'a> {
    metadata: &'a StoreMetadata,
    entry: &'a LogEntry,
    trace: &'a TraceContext,
}

pub fn build_spans(metadata: &StoreMetadata, entry: &LogEntry) -> Vec<SpanData> {
    let Some(trace) = &entry.spec.trace else { return Vec::new() };
    let builder = SpanBuilder { metadata, entry, trace };
    match &entry.event.kind {
        LogEventKind::Accepted => vec![builder.build_accept_span()],
        LogEventKind::Replayed(record) => vec![builder.build_replay_span(record)],
        LogEventKind::Attempt { attempt, delay_started_at: Some(delay_started_at) } => {
            vec![
                builder.build_wait_span(attempt, *delay_started_at),
                builder.build_attempt_span(attempt),
            ]
        }
        LogEventKind::Attempt { attempt, .. } => vec![builder.build_attempt_span(attempt)],
        LogEventKind::Outcome(outcome) => vec![builder.build_outcome_span(outcome)],
    }
}

/// Returns how long after its due time an attempt started.
pub fn compute_lateness(attempt: &v1::Attempt) -> Duration {
    to_wall_time(attempt.start_time).saturating_duration_since(to_wall_time(attempt.scheduled_time))
}

fn to_wall_time(timestamp: Option<prost_types::Timestamp>) -> WallTime {
    timestamp.map_or(WallTime::UNIX_EPOCH, WallTime::from_timestamp)
}

fn to_integer_attribute(key: &'static str, value: u32) -> KeyValue {
    KeyValue::new(key, i64::from(value))
}

fn to_seconds_attribute(
    key: &'static str,
    value: Option<prost_types::Duration>,
) -> Option<KeyValue> {
    value.map(|value| KeyValue::new(key, from_proto_or_zero(Some(value)).as_secs_f64()))
}

impl SpanBuilder<'_> {
    /// Builds a child of the run's root span, with the attributes that every span has.
    fn build_span(
        &self,
        role: SpanRole,
        name: &'static str,
        kind: SpanKind,
        start: WallTime,
        end: WallTime,
    ) -> SpanData {
        let LogEntry { event, spec, .. } = self.entry;
        let mut attributes = Vec::with_capacity(16);
        attributes.extend([
            KeyValue::new("hookproof.event.id", spec.event_id.clone()),
            KeyValue::new(
                "hookproof.delivery.id",
                self.metadata.format_delivery_name(event.delivery),
            ),
            to_integer_attribute("hookproof.run", event.run),
        ]);
        SpanData {
            span_context: derive_span_context(self.trace, event.delivery, event.run, role),
            parent_span_id: derive_span_context(
                self.trace,
                event.delivery,
                event.run,
                SpanRole::Root,
            )
            .span_id(),
            parent_span_is_remote: false,
            span_kind: kind,
            name: name.into(),
            start_time: start.to_system_time(),
            end_time: end.max(start).to_system_time(),
            attributes,
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: Status::Unset,
            instrumentation_scope: InstrumentationScope::builder("hookproof-sender").build(),
        }
    }

    fn build_root_span(&self, name: &'static str, start: WallTime) -> SpanData {
        let spec = &self.entry.spec;
        let mut span =
            self.build_span(SpanRole::Root, name, SpanKind::Producer, start, self.entry.event.time);
        span.attributes.extend([
            KeyValue::new("messaging.system.name", "hookproof"),
            KeyValue::new("messaging.operation.name", name),
            KeyValue::new("messaging.operation.type", "send"),
            KeyValue::new("messaging.message.id", spec.event_id.clone()),
            KeyValue::new("messaging.message.body.size", spec.get_payload_size() as i64),
        ]);
        let label_attributes = [
            (TENANT_LABEL, "hookproof.tenant"),
            (ENDPOINT_LABEL, "hookproof.endpoint.id"),
            (EVENT_TYPE_LABEL, "hookproof.event.type"),
        ];
        let to_attribute = |(label, key)| Some(KeyValue::new(key, spec.labels.get(label)?.clone()));
        span.attributes.extend(label_attributes.into_iter().filter_map(to_attribute));
        span
    }

    fn build_accept_span(&self) -> SpanData {
        let parent_span_id = SpanId::from(self.trace.parent_span_id);
        let parent_span_is_remote = self.trace.parent_span_id != 0;
        SpanData {
            parent_span_id,
            parent_span_is_remote,
            ..self.build_root_span("accept", self.entry.spec.get_accept_time())
        }
    }

    fn build_replay_span(&self, record: &v1::ReplayRecord) -> SpanData {
        let mut span = SpanData {
            parent_span_id: SpanId::INVALID,
            ..self.build_root_span("replay", self.entry.event.time)
        };
        span.links.links.push(Link::with_context(derive_span_context(
            self.trace,
            self.entry.event.delivery,
            1,
            SpanRole::Root,
        )));
        span.attributes.push(KeyValue::new("hookproof.replay.operator", record.operator.clone()));
        span
    }

    fn build_wait_span(&self, attempt: &v1::Attempt, start: WallTime) -> SpanData {
        let role = SpanRole::Wait { attempt: attempt.number };
        let end = to_wall_time(attempt.start_time);
        let mut span = self.build_span(role, "wait", SpanKind::Internal, start, end);
        span.attributes.extend([
            to_integer_attribute("hookproof.attempt.number", attempt.number),
            KeyValue::new("hookproof.wait.hastened", attempt.hastened),
            KeyValue::new("hookproof.attempt.lateness", compute_lateness(attempt).as_secs_f64()),
        ]);
        span
    }

    fn build_attempt_span(&self, attempt: &v1::Attempt) -> SpanData {
        let start = to_wall_time(attempt.start_time);
        let end = start + from_proto_or_zero(attempt.duration);
        let mut span = self.build_span(
            SpanRole::Attempt { attempt: attempt.number },
            "POST",
            SpanKind::Client,
            start,
            end,
        );
        let attributes = &mut span.attributes;
        attributes.extend([
            KeyValue::new("http.request.method", "POST"),
            KeyValue::new("http.request.body.size", self.entry.spec.get_payload_size() as i64),
            to_integer_attribute("hookproof.attempt.number", attempt.number),
            KeyValue::new("hookproof.attempt.lateness", compute_lateness(attempt).as_secs_f64()),
        ]);
        attributes.extend(
            (attempt.number > 1)
                .then(|| to_integer_attribute("http.request.resend_count", attempt.number - 1)),
        );
        attributes
            .extend(to_seconds_attribute("hookproof.retry.planned_delay", attempt.planned_delay));
        attributes.extend(to_seconds_attribute("hookproof.retry.retry_after", attempt.retry_after));
        if let Ok(url) = Url::parse(&self.entry.spec.redacted_url) {
            attributes.push(KeyValue::new("url.scheme", url.scheme().to_owned()));
            attributes.extend(
                url.host_str().map(|host| KeyValue::new("server.address", host.to_owned())),
            );
            attributes.extend(
                url.port_or_known_default()
                    .map(|port| to_integer_attribute("server.port", port.into())),
            );
        }
        let Some(reply) = &attempt.reply else { return span };
        attributes.extend(
            (reply.status != 0)
                .then(|| to_integer_attribute("http.response.status_code", reply.status)),
        );
        if !is_success(reply.status) {
            let kind = if reply.status == 0 {
                reply.failure().to_keyword()
            } else {
                reply.status.to_string()
            };
            attributes.push(KeyValue::new("error.type", kind));
            span.status = Status::error(reply.detail.clone());
        }
        span
    }

    fn build_outcome_span(&self, outcome: &v1::Outcome) -> SpanData {
        let time = self.entry.event.time;
        let mut span =
            self.build_span(SpanRole::Outcome, "outcome", SpanKind::Internal, time, time);
        span.attributes.extend([
            KeyValue::new("hookproof.outcome.state", outcome.state().to_keyword()),
            to_integer_attribute("hookproof.outcome.attempts", outcome.attempts),
        ]);
        if outcome.state() == State::DeadLettered {
            span.attributes
                .push(KeyValue::new("hookproof.outcome.reason", outcome.reason().to_keyword()));
            span.status = Status::error(outcome.detail.clone());
        }
        span
    }
}
