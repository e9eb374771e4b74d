//! Emits logs and metrics for the events of each commit.

use std::time::Duration;

use hookproof_proto::{
    time,
    v1::{self, DeadLetterReason, Failure, State},
};
use opentelemetry::{
    KeyValue,
    metrics::{Counter, Histogram, Meter},
};

use super::{span_context::derive_trace_id, spans::compute_lateness};
use crate::{
    domain::{
        event_log::{LogEvent, LogEventKind},
        metadata::StoreMetadata,
    },
    repository::CommittedTransaction,
    store::format::DeliverySpec,
};

const HISTOGRAM_BOUNDS_SECONDS: [f64; 14] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0, 300.0];

pub struct CommitRecorder {
    /// `None` if metrics are not exported.
    instruments: Option<Instruments>,
}

struct Instruments {
    accepted: Counter<u64>,
    attempts: Counter<u64>,
    outcomes: Counter<u64>,
    lateness: Histogram<f64>,
    commits: Histogram<f64>,
}

/// Returns `2xx`, `5xx` or the kind of failure, which are few enough values for a metric label.
fn classify_result(attempt: &v1::Attempt) -> String {
    match attempt.reply.as_ref().map(|reply| (reply.status, reply.failure())).unwrap_or_default() {
        (0, failure) => failure.to_keyword(),
        (status, _) => format!("{}xx", status / 100),
    }
}

impl CommitRecorder {
    pub fn new(meter: Option<&Meter>) -> Self {
        let instruments = meter.map(|meter| {
            let build_counter =
                |name, description| meter.u64_counter(name).with_description(description).build();
            let build_histogram = |name, description| {
                meter
                    .f64_histogram(name)
                    .with_description(description)
                    .with_unit("s")
                    .with_boundaries(HISTOGRAM_BOUNDS_SECONDS.into())
                    .build()
            };
            Instruments {
                accepted: build_counter("hookproof.sender.accepted", "Deliveries accepted"),
                attempts: build_counter("hookproof.sender.attempts", "Attempts, by result"),
                outcomes: build_counter(
                    "hookproof.sender.outcomes",
                    "Ended runs, by state and dead-letter reason",
                ),
                lateness: build_histogram(
                    "hookproof.sender.retry.lateness",
                    "How long after its due time a retry started",
                ),
                commits: build_histogram(
                    "hookproof.sender.commit.duration",
                    "Time of one group commit",
                ),
            }
        });
        if let Some(instruments) = &instruments {
            instruments.initialize_counters();
        }
        Self { instruments }
    }

    pub fn record_commit(&self, committed: CommittedTransaction, elapsed: Duration) {
        let CommittedTransaction { changes, specs } = committed;
        if let Some(instruments) = &self.instruments
            && !changes.is_empty()
        {
            instruments.commits.record(elapsed.as_secs_f64(), &[]);
        }
        for record in changes.events.into_values().flatten() {
            let Ok(event) = LogEvent::try_from(record) else { continue };
            if let Some(instruments) = &self.instruments {
                instruments.record_event(&event.kind);
            }
            log_event(&event, specs.get(&event.delivery).map(AsRef::as_ref), &changes.metadata);
        }
    }
}

fn log_event(event: &LogEvent, spec: Option<&DeliverySpec>, metadata: &StoreMetadata) {
    // This is a macro so that its fields are evaluated only if the level is enabled.
    macro_rules! log {
        ($level:ident, $($fields:tt)*) => {
            tracing::$level!(
                delivery_id = metadata.format_delivery_name(event.delivery),
                event_id = spec.map(|spec| &spec.event_id),
                trace_id = spec
                    .and_then(|spec| derive_trace_id(spec, event.delivery, event.run))
                    .map(tracing::field::display),
                $($fields)*
            )
        };
    }
    match &event.kind {
        LogEventKind::Accepted => log!(debug, "accepted"),
        LogEventKind::Attempt { attempt, .. } => log!(
            debug,
            attempt = attempt.number,
            result = classify_result(attempt),
            status = attempt.reply.as_ref().map(|reply| reply.status),
            retry_in = attempt
                .planned_delay
                .map(|delay| time::format(time::from_proto_or_zero(Some(delay)))),
            "attempted"
        ),
        LogEventKind::Outcome(outcome) if outcome.state() == State::DeadLettered => {
            log!(
                warn,
                reason = outcome.reason().to_keyword(),
                detail = outcome.detail,
                "dead-lettered"
            );
        }
        LogEventKind::Outcome(outcome) => {
            log!(debug, state = outcome.state().to_keyword(), "ended")
        }
        LogEventKind::Replayed(record) => log!(info, operator = record.operator, "replayed"),
    }
}

fn build_outcome_labels(state: State, reason: DeadLetterReason) -> [KeyValue; 2] {
    let reason =
        if reason == DeadLetterReason::Unspecified { "none".into() } else { reason.to_keyword() };
    [KeyValue::new("state", state.to_keyword()), KeyValue::new("reason", reason)]
}

/// Lists the values of a protobuf enum whose numbers are consecutive, except the unspecified one.
fn list_enum_values<T: TryFrom<i32>>() -> impl Iterator<Item = T> {
    (1..).map_while(|number| T::try_from(number).ok())
}

impl Instruments {
    /// Creates each series at 0, since Prometheus's `increase` misses the first sample of a series.
    fn initialize_counters(&self) {
        self.accepted.add(0, &[]);
        let failures = list_enum_values::<Failure>().map(|failure| failure.to_keyword());
        for result in (2..=5).map(|class| format!("{class}xx")).chain(failures) {
            self.attempts.add(0, &[KeyValue::new("result", result)]);
        }
        for state in [State::Delivered, State::Cancelled] {
            self.outcomes.add(0, &build_outcome_labels(state, DeadLetterReason::Unspecified));
        }
        for reason in list_enum_values() {
            self.outcomes.add(0, &build_outcome_labels(State::DeadLettered, reason));
        }
    }

    fn record_event(&self, kind: &LogEventKind) {
        match kind {
            LogEventKind::Accepted => self.accepted.add(1, &[]),
            LogEventKind::Attempt { attempt, delay_started_at } => {
                self.attempts.add(1, &[KeyValue::new("result", classify_result(attempt))]);
                if delay_started_at.is_some() {
                    self.lateness.record(compute_lateness(attempt).as_secs_f64(), &[]);
                }
            }
            LogEventKind::Outcome(outcome) => {
                self.outcomes.add(1, &build_outcome_labels(outcome.state(), outcome.reason()));
            }
            LogEventKind::Replayed(_) => {}
        }
    }
}
