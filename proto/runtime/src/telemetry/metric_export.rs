//! Exports metrics by the first protocol that the collector accepts, and logs failures.

use std::{
    fs,
    path::Path,
    sync::{Arc, OnceLock},
    time::Duration,
};

use opentelemetry_otlp::{
    MetricExporter, Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::{
    error::{OTelSdkError, OTelSdkResult},
    metrics::{Temporality, data::ResourceMetrics, exporter::PushMetricExporter},
};
use tokio::runtime::Handle;
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use super::{failure_log::FailureLog, settings::CollectorSettings};
use crate::error::Error;

pub(super) struct DaemonMetricExporter {
    /// One for each protocol to try. There is at least one.
    exporters: Vec<MetricExporter>,
    /// The index in `exporters` of the first that succeeded.
    detected_index: OnceLock<usize>,
    failure_log: Arc<FailureLog>,
}

impl DaemonMetricExporter {
    pub fn new(
        settings: &CollectorSettings,
        runtime: &Handle,
        failure_log: Arc<FailureLog>,
    ) -> Result<Self, Error> {
        let exporters =
            settings.protocols.iter().map(|protocol| build_exporter(settings, *protocol, runtime));
        let exporters = exporters.collect::<Result<_, _>>()?;
        Ok(Self { exporters, detected_index: OnceLock::new(), failure_log })
    }
}

impl PushMetricExporter for DaemonMetricExporter {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        for (index, exporter) in self.exporters.iter().enumerate() {
            if self.detected_index.get().is_none_or(|detected| *detected == index)
                && exporter.export(metrics).await.is_ok()
            {
                let _ = self.detected_index.set(index);
                self.failure_log.record_success();
                return Ok(());
            }
        }
        // The exporter's error is omitted, because it can quote a URL that contains a key.
        let cause = "it is unreachable, or it refused the export";
        self.failure_log.record_failure("metrics", &cause);
        Err(OTelSdkError::InternalFailure(cause.into()))
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.exporters.iter().try_for_each(MetricExporter::force_flush)
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporters.iter().try_for_each(|exporter| exporter.shutdown_with_timeout(timeout))
    }

    fn temporality(&self) -> Temporality {
        self.exporters[0].temporality()
    }
}

/// The exporter reads the endpoint, the headers and the compression from the variables itself.
fn build_exporter(
    settings: &CollectorSettings,
    protocol: Protocol,
    runtime: &Handle,
) -> Result<MetricExporter, Error> {
    let builder = MetricExporter::builder();
    let exporter = if protocol == Protocol::Grpc {
        let _entered = runtime.enter();
        let mut builder = builder.with_tonic();
        if settings.is_tls() {
            builder = builder.with_tls_config(load_grpc_tls_config(settings)?);
        }
        builder.build()
    } else {
        let client = reqwest::blocking::Client::builder()
            .tls_backend_preconfigured(settings.load_tls_config()?)
            .no_proxy()
            .timeout(settings.timeout)
            .build()
            .map_err(|error| Error::Telemetry(error.to_string()))?;
        builder.with_http().with_http_client(client).with_protocol(protocol).build()
    };
    exporter.map_err(|error| Error::Telemetry(error.to_string()))
}

fn load_grpc_tls_config(settings: &CollectorSettings) -> Result<ClientTlsConfig, Error> {
    let read_file =
        |role, path: &Path| fs::read(path).map_err(|error| Error::file(role, path, error));
    // tonic fails if it is configured to use the system's roots and there are none.
    let has_system_roots = !rustls_native_certs::load_native_certs().certs.is_empty();
    let mut config = ClientTlsConfig::new().with_webpki_roots();
    if has_system_roots {
        config = config.with_native_roots();
    }
    if let Some(path) = &settings.ca_file {
        config = config.ca_certificate(Certificate::from_pem(read_file("a CA file", path)?));
    }
    if let Some((certificate_file, key_file)) = &settings.identity_files {
        config = config.identity(Identity::from_pem(
            read_file("a client certificate", certificate_file)?,
            read_file("a client key", key_file)?,
        ));
    }
    Ok(config)
}
