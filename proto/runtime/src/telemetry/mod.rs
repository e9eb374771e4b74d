//! Logs, traces and metrics. With no endpoint set, nothing leaves the process.

mod collector_client;
mod export;
mod failure_log;
mod logs;
mod metric_export;
mod resource;
mod settings;
mod span_export;

use std::{
    collections::HashMap, env, net::SocketAddr, sync::mpsc::RecvTimeoutError, thread,
    time::Duration,
};

use bytes::Bytes;
use hookproof_proto::headers::{TRACEPARENT, TRACESTATE};
use http::HeaderMap;
use opentelemetry::{
    metrics::{Meter, MeterProvider},
    propagation::TextMapPropagator,
    trace::{SpanContext, TraceContextExt, TracerProvider},
};
use opentelemetry_sdk::{
    Resource,
    metrics::SdkMeterProvider,
    propagation::TraceContextPropagator,
    trace::{BatchConfigBuilder, BatchSpanProcessor, SdkTracerProvider},
};
use tokio::{task::spawn_blocking, time::timeout};
use tracing::{Dispatch, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

pub use self::span_export::DaemonSpanExporter;
use self::{export::Exporters, resource::build_resource, span_export::MAX_EXPORT_ATTEMPTS};
use crate::{error::Error, flags::DaemonFlags};

/// The maximum time by which an unreachable collector delays shutdown.
pub const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Telemetry {
    /// Threads that the daemon starts itself set this as their default.
    pub dispatch: Dispatch,
    /// Its instruments have almost no cost while there is no metrics reader.
    pub meter: Meter,
    /// Whether anything reads the metrics.
    pub is_metered: bool,
    traces: Option<SdkTracerProvider>,
    metrics: SdkMeterProvider,
    prometheus: prometheus::Registry,
    resource: Resource,
    exporters: Exporters,
}

impl Telemetry {
    pub(crate) fn new(
        name: &'static str,
        flags: &DaemonFlags,
        own_address: SocketAddr,
    ) -> Result<Self, Error> {
        let resource = build_resource(name, flags.paired_verifier.is_some());
        let exporters = Exporters::new(flags.paired_verifier, own_address)?;
        let traces = exporters.traces.clone().map(|destination| {
            // Nothing reopens a daemon's own port, so a retry would only delay its shutdown.
            let max_attempts = if exporters.exports_to_self() { 1 } else { MAX_EXPORT_ATTEMPTS };
            let exporter = DaemonSpanExporter::new(destination, &resource, max_attempts);
            let mut batch_config = BatchConfigBuilder::default();
            // Tests and people wait for these spans, and the SDK's default is five seconds.
            if env::var_os("OTEL_BSP_SCHEDULE_DELAY").is_none() {
                batch_config = batch_config.with_scheduled_delay(Duration::from_millis(100));
            }
            if env::var_os("OTEL_BSP_MAX_QUEUE_SIZE").is_none() {
                batch_config = batch_config.with_max_queue_size(16_384);
            }
            let processor =
                BatchSpanProcessor::builder(exporter).with_batch_config(batch_config.build());
            let provider = SdkTracerProvider::builder().with_resource(resource.clone());
            provider.with_span_processor(processor.build()).build()
        });

        let prometheus = prometheus::Registry::new();
        let mut metrics = SdkMeterProvider::builder().with_resource(resource.clone());
        let exporter = exporters.build_metric_exporter()?;
        let is_metered = exporter.is_some() || flags.metrics_listen.is_some();
        if let Some(exporter) = exporter {
            metrics = metrics.with_periodic_exporter(exporter);
        }
        if flags.metrics_listen.is_some() {
            let reader = opentelemetry_prometheus::exporter().with_registry(prometheus.clone());
            metrics = metrics
                .with_reader(reader.build().map_err(|error| Error::Telemetry(error.to_string()))?);
        }
        let metrics = metrics.build();

        let dispatch =
            logs::build_dispatch(flags, traces.as_ref().map(|traces| traces.tracer(name)))?;
        exporters.log_failures_to(&dispatch);
        Ok(Self {
            dispatch,
            meter: metrics.meter(name),
            is_metered,
            traces,
            metrics,
            prometheus,
            resource,
            exporters,
        })
    }

    /// Whether spans are exported. When not, skip the cost of making them.
    pub fn is_tracing(&self) -> bool {
        self.traces.is_some()
    }

    /// Builds another exporter to the same collector, for spans that are built from stored history.
    /// It makes one attempt for each export.
    pub fn build_span_exporter(&self) -> Option<DaemonSpanExporter> {
        let destination = self.exporters.traces.clone()?;
        Some(DaemonSpanExporter::new(destination, &self.resource, 1))
    }

    /// Sends an encoded OTLP trace export on to the user's collector, if this daemon relays spans.
    pub fn relay_export(&self, export: Bytes) {
        if let Some(relay) = &self.exporters.relay {
            relay.relay_export(export);
        }
    }

    /// A daemon that relays spans also relays its own, so it exports them before its port closes.
    pub(crate) async fn flush_to_own_port(&self) {
        if let Some(traces) = self.traces.clone().filter(|_| self.exporters.relay.is_some()) {
            let _ = timeout(FLUSH_TIMEOUT, spawn_blocking(move || traces.force_flush())).await;
        }
    }

    /// Returns a request's parent span, if spans are exported and the request has one.
    pub fn get_traced_parent(&self, headers: &HeaderMap) -> Option<SpanContext> {
        self.traces.as_ref().and_then(|_| extract_span_context(headers))
    }

    /// Returns the metrics in Prometheus's text format.
    pub(crate) fn encode_metrics(&self) -> prometheus::Result<String> {
        prometheus::TextEncoder::new().encode_to_string(&self.prometheus.gather())
    }

    /// Exports the buffered spans and metrics, and waits at most `FLUSH_TIMEOUT`.
    pub(crate) fn flush(&self) {
        // A daemon that collects its own spans has already closed that port, so it does not wait.
        let span_timeout =
            if self.exporters.exports_to_self() { Duration::ZERO } else { FLUSH_TIMEOUT };
        // Nothing is sent on this channel. It disconnects when every export has finished.
        let (traces_done, all_done) = std::sync::mpsc::channel::<()>();
        let metrics_done = traces_done.clone();
        self.exporters.drop_when_idle(traces_done.clone());
        let (traces, metrics) = (self.traces.clone(), self.metrics.clone());
        thread::spawn(move || {
            if let Some(traces) = traces {
                let _ = traces.shutdown_with_timeout(span_timeout);
            }
            drop(traces_done);
        });
        thread::spawn(move || {
            let _ = metrics.shutdown();
            drop(metrics_done);
        });
        if all_done.recv_timeout(FLUSH_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            tracing::error!(
                "the collector did not accept the last spans or metrics within {FLUSH_TIMEOUT:?}, \
                 so they may be lost; check the OTEL_EXPORTER_OTLP_* variables"
            );
            self.exporters.leak_runtime();
        }
    }
}

/// Parses a request's `traceparent` and `tracestate`.
pub fn extract_span_context(headers: &HeaderMap) -> Option<SpanContext> {
    let parent = headers.get(TRACEPARENT)?.to_str().ok()?;
    // Several `tracestate` headers form one list.
    let states = headers.get_all(TRACESTATE).iter().filter_map(|value| value.to_str().ok());
    let state = states.filter(|state| !state.is_empty()).collect::<Vec<_>>().join(",");
    let fields =
        HashMap::from([("traceparent".into(), parent.into()), ("tracestate".into(), state)]);
    let context =
        TraceContextPropagator::new().extract_with_context(&opentelemetry::Context::new(), &fields);
    Some(context.span().span_context().clone()).filter(SpanContext::is_valid)
}

/// Sets `traceparent` and `tracestate`, so that `span` becomes the parent of the receiver's span.
pub fn inject_span_context(span: &SpanContext, headers: &mut HeaderMap) {
    let parent = format!("00-{}-{}-{:02x}", span.trace_id(), span.span_id(), span.trace_flags());
    for (name, value) in [(TRACEPARENT, parent), (TRACESTATE, span.trace_state().header())] {
        if let Some(value) =
            http::HeaderValue::try_from(value).ok().filter(|value| !value.is_empty())
        {
            headers.insert(name, value);
        }
    }
}

/// Makes a span that has not been entered yet the child of a remote one.
pub fn set_parent(span: &Span, parent: SpanContext) {
    // This fails only for a span that is not exported.
    let _ = span.set_parent(opentelemetry::Context::new().with_remote_span_context(parent));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tracestate_header_is_kept() {
        let mut headers = HeaderMap::new();
        let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        headers.insert(TRACEPARENT, parent.parse().unwrap());
        assert_eq!(extract_span_context(&headers).unwrap().trace_state().header(), "");
        for state in ["a=1,b=2", "", "c=3"] {
            headers.append(TRACESTATE, state.parse().unwrap());
        }
        assert_eq!(extract_span_context(&headers).unwrap().trace_state().header(), "a=1,b=2,c=3");
    }
}
