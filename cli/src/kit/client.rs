//! The client that an application uses in production.

use std::time::Duration;

use bytes::Bytes;
use hookproof_proto::{
    headers::{TRACEPARENT, TRACESTATE},
    limits::MIB,
};
use hookproof_runtime::{Connection, Dial, telemetry::inject_span_context};
use http::HeaderMap;
use opentelemetry::{Context, trace::TraceContextExt};

use super::{
    delivery::NewDelivery,
    error::Result,
    producer::{Producer, TraceContext},
    submit_queue::QueueLimits,
    tenant::NewEvent,
};

/// The limits of a [`Client`].
#[derive(Debug, Clone, Copy)]
pub struct ClientOptions {
    /// Limits a call's time in the queue, and then its request. The default is 30 s.
    pub timeout: Duration,
    /// A call fails with the reason `QUEUE_FULL` while this much is queued. The default is 256 MiB.
    pub max_queued_bytes: usize,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(30), max_queued_bytes: 256 * MIB }
    }
}

/// Sends and publishes through a running sender. Concurrent calls share requests, also between
/// clones.
#[derive(Clone)]
pub struct Client {
    producer: Producer,
}

impl Client {
    /// Connects on first use. It must be called inside a tokio runtime with I/O and timers.
    pub fn connect(dial: &Dial) -> Result<Self> {
        Ok(Self::new(dial.connect()?, ClientOptions::default()))
    }

    /// Uses an existing connection to the sender, such as a test's `hookproof.sender()`.
    pub fn new(connection: Connection, options: ClientOptions) -> Self {
        let ClientOptions { timeout, max_queued_bytes } = options;
        let limits = QueueLimits { timeout: Some(timeout), max_queued_bytes };
        Self { producer: Producer::new(connection, limits) }
    }

    /// Enqueues a webhook. Awaiting the result returns once the delivery is durable.
    pub fn send(&self, url: impl AsRef<str>, payload: impl Into<Bytes>) -> NewDelivery {
        let mut delivery = NewDelivery::new(self.producer.clone(), url.into(), payload.into());
        delivery.trace = read_trace_context();
        delivery
    }

    /// Sends an event to each endpoint of `tenant` that subscribes to `event_type`.
    pub fn publish(&self, tenant: &str, event_type: &str, payload: impl Into<Bytes>) -> NewEvent {
        let mut event = NewEvent::new(self.producer.clone(), tenant, event_type, payload.into());
        event.trace = read_trace_context();
        event
    }

    /// Returns the sender's connection, for the rest of its API.
    pub fn sender(&self) -> &Connection {
        self.producer.get_connection()
    }

    /// Rejects new calls, also on clones, and waits for the pending ones. It cancels no delivery.
    pub async fn close(&self) {
        self.producer.0.close().await;
    }
}

/// Returns the context of the caller's active span.
fn read_trace_context() -> TraceContext {
    let span = Context::map_current(|context| context.span().span_context().clone());
    if !span.is_valid() {
        return TraceContext::default();
    }
    let mut headers = HeaderMap::new();
    inject_span_context(&span, &mut headers);
    let [traceparent, tracestate] = [TRACEPARENT, TRACESTATE].map(|name| {
        headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned()
    });
    TraceContext { traceparent, tracestate }
}
