//! Runs trace exports on the export thread, and logs their failures.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use hookproof_proto::limits::{KIB, MIB};
use opentelemetry_proto::{
    tonic::collector::trace::v1::ExportTraceServiceRequest,
    transform::{
        common::tonic::ResourceAttributesWithSchema,
        trace::tonic::group_spans_by_resource_and_scope,
    },
};
use opentelemetry_sdk::{
    Resource,
    error::{OTelSdkError, OTelSdkResult},
    trace::{SpanData, SpanExporter},
};
use prost::Message;
use tokio::{runtime::Handle, sync::Semaphore, task::JoinHandle};
use tokio_util::task::TaskTracker;

use super::{collector_client::CollectorClient, failure_log::FailureLog};

/// The attempts for an export whose caller does not repeat it.
pub(super) const MAX_EXPORT_ATTEMPTS: u32 = 3;
/// The total size of the relayed exports that the collector has not yet accepted.
const RELAY_BUDGET_BYTES: usize = 32 * MIB;
/// Each relayed export can have its own connection, so this limits those to 256.
const MIN_RELAY_SHARE_BYTES: usize = 128 * KIB;

/// A collector, and the exports that are in progress to it.
pub(super) struct Destination {
    client: CollectorClient,
    runtime: Handle,
    tasks: TaskTracker,
    relay_budget: Arc<Semaphore>,
    pub failure_log: FailureLog,
}

impl Destination {
    pub fn new(client: CollectorClient, runtime: Handle, tasks: TaskTracker) -> Arc<Self> {
        Arc::new(Self {
            client,
            runtime,
            tasks,
            relay_budget: Semaphore::new(RELAY_BUDGET_BYTES).into(),
            failure_log: FailureLog::default(),
        })
    }

    /// Sends `export` in the background, or drops it if too many others are in progress.
    pub fn relay_export(self: &Arc<Self>, export: Bytes) {
        let share_bytes = export.len().clamp(MIN_RELAY_SHARE_BYTES, RELAY_BUDGET_BYTES);
        match self.relay_budget.clone().try_acquire_many_owned(share_bytes as u32) {
            Ok(share) => drop(self.spawn_export(export, MAX_EXPORT_ATTEMPTS, share)),
            Err(_) => self
                .failure_log
                .record_failure("spans", &"it accepts spans more slowly than they arrive"),
        }
    }

    /// Only the export thread polls the request. A timer that another thread polled would panic
    /// once its runtime had shut down. The task holds `guard` until it ends.
    fn spawn_export(
        self: &Arc<Self>,
        export: Bytes,
        max_attempts: u32,
        guard: impl Send + 'static,
    ) -> JoinHandle<OTelSdkResult> {
        let destination = self.clone();
        let task = async move {
            let _guard = guard;
            let result = destination.client.send_export(&export, max_attempts).await;
            match &result {
                Ok(()) => destination.failure_log.record_success(),
                Err(error) => destination.failure_log.record_failure("spans", error),
            }
            result.map_err(|error| OTelSdkError::InternalFailure(error.to_string()))
        };
        self.tasks.spawn_on(task, &self.runtime)
    }
}

/// Exports a daemon's own spans. Any executor can poll its futures.
pub struct DaemonSpanExporter {
    destination: Arc<Destination>,
    resource: ResourceAttributesWithSchema,
    max_attempts: u32,
}

impl DaemonSpanExporter {
    pub(super) fn new(
        destination: Arc<Destination>,
        resource: &Resource,
        max_attempts: u32,
    ) -> Self {
        Self { destination, resource: resource.into(), max_attempts }
    }
}

impl fmt::Debug for DaemonSpanExporter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("DaemonSpanExporter").finish_non_exhaustive()
    }
}

impl SpanExporter for DaemonSpanExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let resource_spans = group_spans_by_resource_and_scope(batch, &self.resource);
        let export = ExportTraceServiceRequest { resource_spans }.encode_to_vec();
        let task = self.destination.spawn_export(export.into(), self.max_attempts, ());
        task.await.unwrap_or(Err(OTelSdkError::AlreadyShutdown))
    }
}
