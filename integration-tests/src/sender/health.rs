//! Reads a sender's probes, gRPC health and gauges.

use hookproof_runtime::tls;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::fixture::SenderFixture;
use crate::timing::{wait_until, with_timeout};

/// The flag that every method here needs.
pub const METRICS_FLAG: &str = "--metrics-listen=127.0.0.1:0";

impl SenderFixture {
    /// Returns the status and the body of a GET to the metrics port.
    pub async fn fetch_metrics_path(&self, path: &str) -> (u16, String) {
        let client = tls::configure_http_client(tls::build_rootless_config()).build();
        let url = format!("http://{}{path}", self.process.get_address("metrics"));
        let request = client.expect("the configuration is valid").get(url).send();
        let response = with_timeout(path, request).await.expect("the metrics port responds");
        (response.status().as_u16(), response.text().await.expect("the body is UTF-8"))
    }

    /// Returns the value of the series `hookproof_sender_{name}`.
    pub async fn scrape_gauge(&self, name: &str) -> f64 {
        let (_, text) = self.fetch_metrics_path("/metrics").await;
        let prefix = format!("hookproof_sender_{name}{{");
        let line = text.lines().find(|line| line.starts_with(&prefix));
        let value = line.and_then(|line| line.rsplit(' ').next()?.parse().ok());
        value.unwrap_or_else(|| panic!("the scrape has no {name}:\n{text}"))
    }

    /// Returns the status of `/readyz`, and that of gRPC health.
    pub async fn get_readiness(&self) -> (u16, ServingStatus) {
        let mut health = HealthClient::new(self.process.connect().transport());
        let response = health.check(HealthCheckRequest::default()).await.expect("Check succeeds");
        (self.fetch_metrics_path("/readyz").await.0, response.into_inner().status())
    }

    /// Waits until readiness, gRPC health and the gauges all show a stall of over a second.
    pub async fn wait_until_stalled(&self) {
        wait_until("every signal to show the stall", async || {
            self.get_readiness().await == (503, ServingStatus::NotServing)
                && self.scrape_gauge("store_stall_seconds").await > 1.0
                && self.scrape_gauge("queue_oldest_due_age_seconds").await > 1.0
        })
        .await;
        assert_eq!(self.fetch_metrics_path("/livez").await.0, 200);
    }

    pub async fn wait_until_recovered(&self) {
        wait_until("every signal to show the recovery", async || {
            self.get_readiness().await == (200, ServingStatus::Serving)
                && self.scrape_gauge("store_stall_seconds").await == 0.0
                && self.scrape_gauge("queue_oldest_due_age_seconds").await == 0.0
        })
        .await;
    }
}
