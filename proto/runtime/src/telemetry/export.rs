//! Chooses where each signal goes, and owns the thread that exports it.

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, mpsc},
};

use tokio::runtime::{Builder, Runtime};
use tokio_util::task::TaskTracker;
use tracing::Dispatch;

use super::{
    collector_client::CollectorClient,
    failure_log::FailureLog,
    metric_export::DaemonMetricExporter,
    settings::{CollectorSettings, is_signal_disabled},
    span_export::Destination,
};
use crate::{error::Error, flags::TraceTarget, tls};

pub(super) struct Exporters {
    /// Receives this daemon's spans.
    pub traces: Option<Arc<Destination>>,
    /// Receives a copy of each export that this daemon's port accepts.
    pub relay: Option<Arc<Destination>>,
    metrics: Option<CollectorSettings>,
    metric_failure_log: Arc<FailureLog>,
    /// Exporters have their own thread, so that a slow collector does not delay the daemon.
    background: Option<Arc<BackgroundRuntime>>,
    tasks: TaskTracker,
    paired_verifier: Option<TraceTarget>,
}

/// Unlike a `Runtime`, it can be dropped on an async thread.
struct BackgroundRuntime(Option<Runtime>);

impl Drop for BackgroundRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

impl Exporters {
    pub fn new(
        paired_verifier: Option<TraceTarget>,
        own_address: SocketAddr,
    ) -> Result<Self, Error> {
        let collector = CollectorSettings::from_environment("TRACES")?;
        let (traces, relay) = match paired_verifier {
            _ if is_signal_disabled("TRACES") => (None, None),
            None => (collector, None),
            Some(TraceTarget::At(address)) => {
                (Some(CollectorSettings::for_verifier(address)?), None)
            }
            Some(TraceTarget::Own) => (
                Some(CollectorSettings::for_verifier(own_address)?),
                // A verifier that relayed to itself would never stop.
                collector.filter(|collector| !collector.is_local_port(own_address.port())),
            ),
        };
        let metrics = CollectorSettings::from_environment("METRICS")?;
        let tasks = TaskTracker::new();
        let mut exporters = Self {
            traces: None,
            relay: None,
            metrics,
            metric_failure_log: Arc::default(),
            background: None,
            tasks,
            paired_verifier,
        };
        if traces.is_none() && exporters.metrics.is_none() {
            return Ok(exporters);
        }
        tls::install_provider();
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).thread_name("otlp").enable_all().build()?;
        let handle = runtime.handle().clone();
        exporters.background = Some(BackgroundRuntime(Some(runtime)).into());
        let tasks = exporters.tasks.clone();
        let build_destination = |settings| {
            let client = CollectorClient::new(settings)?;
            Ok::<_, Error>(Destination::new(client, handle.clone(), tasks.clone()))
        };
        exporters.traces = traces.map(&build_destination).transpose()?;
        exporters.relay = relay.map(&build_destination).transpose()?;
        Ok(exporters)
    }

    /// Whether spans go to this daemon's own port.
    pub fn exports_to_self(&self) -> bool {
        matches!(self.paired_verifier, Some(TraceTarget::Own))
    }

    /// Logs failed exports to the user's collector. Those to a paired verifier fail only at its exit.
    pub fn log_failures_to(&self, dispatch: &Dispatch) {
        let collector = if self.paired_verifier.is_some() { &self.relay } else { &self.traces };
        if let Some(collector) = collector {
            collector.failure_log.set_dispatch(dispatch);
        }
        self.metric_failure_log.set_dispatch(dispatch);
    }

    /// Drops `guard` once no trace export is in progress.
    pub fn drop_when_idle(&self, guard: mpsc::Sender<()>) {
        let Some(runtime) = self.get_runtime() else { return };
        let tasks = self.tasks.clone();
        tasks.close();
        runtime.spawn(async move {
            tasks.wait().await;
            drop(guard);
        });
    }

    /// Keeps the export thread until the process exits. The SDK's thread for metrics polls that
    /// runtime's timers, so it would panic if the runtime shut down during an export.
    pub fn leak_runtime(&self) {
        mem::forget(self.background.clone());
    }

    fn get_runtime(&self) -> Option<&Runtime> {
        self.background.as_ref()?.0.as_ref()
    }

    pub fn build_metric_exporter(&self) -> Result<Option<DaemonMetricExporter>, Error> {
        let (Some(settings), Some(runtime)) = (&self.metrics, self.get_runtime()) else {
            return Ok(None);
        };
        let failure_log = self.metric_failure_log.clone();
        DaemonMetricExporter::new(settings, runtime.handle(), failure_log).map(Some)
    }
}
