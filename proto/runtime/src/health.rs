//! The standard gRPC health service. tonic-health's implementation cannot end its watches, and
//! fails the watch of an unknown service.

use futures_util::{StreamExt, stream::BoxStream};
use hookproof_proto::{error::build_error_status, text::quote_text};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Request, Response, Status};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_server,
};

/// The status that the health service reports for the daemon and each of its services.
#[derive(Clone)]
pub struct Health {
    pub(crate) services: &'static [&'static str],
    is_serving: watch::Sender<bool>,
    shutdown: CancellationToken,
}

/// Builds the status that ends open streams and blocking calls when a daemon shuts down.
pub fn build_shutdown_status() -> Status {
    build_error_status(
        Code::Unavailable,
        "SHUTTING_DOWN",
        "the daemon is shutting down; try again when it is back",
    )
}

impl Health {
    pub(crate) fn new(services: &'static [&'static str], shutdown: CancellationToken) -> Self {
        Self { services, is_serving: watch::Sender::new(false), shutdown }
    }

    /// Has no effect once shutdown has begun.
    pub fn set_serving(&self, is_serving: bool) {
        self.is_serving.send_replace(is_serving);
    }

    /// False until the daemon has started, and once shutdown has begun.
    pub(crate) fn is_ready(&self) -> bool {
        *self.is_serving.borrow() && !self.shutdown.is_cancelled()
    }

    /// The empty name stands for the whole daemon.
    fn get_status(&self, service: &str) -> ServingStatus {
        if !service.is_empty() && !self.services.contains(&service) {
            ServingStatus::ServiceUnknown
        } else if self.is_ready() {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        }
    }
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let service = &request.get_ref().service;
        match self.get_status(service) {
            ServingStatus::ServiceUnknown => {
                let (service, known) = (quote_text(service), self.services.join(", "));
                let message = format!("the service {service} is not one of {known}");
                Err(build_error_status(Code::NotFound, "SERVICE_UNKNOWN", message))
            }
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    /// Streams each change of the status, the one at shutdown included, and then ends.
    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let (health, service) = (self.clone(), request.into_inner().service);
        let mut changes = health.is_serving.subscribe();
        let statuses = async_stream::stream! {
            let mut previous_status = None;
            loop {
                // This is read before the status, so that the last status reflects the shutdown.
                let is_shutting_down = health.shutdown.is_cancelled();
                let status = health.get_status(&service);
                if previous_status.replace(status) != Some(status) {
                    yield Ok(HealthCheckResponse { status: status.into() });
                }
                if is_shutting_down {
                    break;
                }
                health.shutdown.run_until_cancelled(changes.changed()).await;
            }
            yield Err(build_shutdown_status());
        };
        Ok(Response::new(statuses.boxed()))
    }
}
