//! The port of `--metrics-listen`: Prometheus metrics, and the liveness and readiness probes.

use std::{future, sync::Arc};

use http::{Request, Response, StatusCode, header::CONTENT_TYPE};
use tokio_util::sync::CancellationToken;

use crate::{auth::Auth, health::Health, listener::Listener, telemetry::Telemetry};

#[derive(Clone)]
pub struct MetricsPort {
    pub access: Auth,
    pub health: Health,
    pub telemetry: Arc<Telemetry>,
}

impl MetricsPort {
    pub async fn serve_requests(self, listener: Listener, shutdown: CancellationToken) {
        let handle_request = move |request: Request<_>| {
            let (status, text) = self.route_request(&request);
            let response =
                Response::builder().status(status).header(CONTENT_TYPE, prometheus::TEXT_FORMAT);
            future::ready(response.body(text).expect("the header is valid"))
        };
        listener.serve(shutdown, handle_request).await;
    }

    /// The probes need no token, so their responses contain nothing but the status.
    fn route_request<B>(&self, request: &Request<B>) -> (StatusCode, String) {
        let (status, text) = match request.uri().path() {
            "/livez" => (StatusCode::OK, "live\n"),
            "/readyz" if self.health.is_ready() => (StatusCode::OK, "ready\n"),
            "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
            _ if !self.access.is_authorized(request.headers()) => {
                (StatusCode::UNAUTHORIZED, "Send the daemon's token as a bearer token.\n")
            }
            "/metrics" => {
                return match self.telemetry.encode_metrics() {
                    Ok(text) => (StatusCode::OK, text),
                    Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
                };
            }
            _ => (StatusCode::NOT_FOUND, "The paths are /metrics, /livez and /readyz.\n"),
        };
        (status, text.into())
    }
}
