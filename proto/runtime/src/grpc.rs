//! Serves gRPC and Connect: the token check, request limits, health, reflection and a span for each call.

use std::{pin::pin, sync::Arc};

use hookproof_proto::error::build_error_status;
use http::{Method, Request, Response, StatusCode, Version, header};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, body::Body, service::Routes};
use tonic_health::pb::health_server::HealthServer;
use tower::ServiceExt;
use tracing::{Instrument, Span, field::Empty};

pub use crate::health::{Health, build_shutdown_status};
use crate::{
    auth::Auth,
    call_deadline::{parse_timeout, run_with_timeout},
    error::Error,
    listener::Listener,
    request_body::RequestBody,
    request_limit::{HEALTH_PATH, RequestLimiter},
    response_budget::attach_reservation,
    telemetry::Telemetry,
    transcoding::{
        HttpCall, get_code_name, get_media_type, parse_connect_timeout, reject_browser_request,
    },
};

const API_PATH: &str = "/hookproof.";

/// The bound gRPC port of a daemon.
pub struct GrpcPort {
    pub(crate) listener: Listener,
    pub(crate) middleware: GrpcMiddleware,
    pub(crate) health: Health,
    pub(crate) shutdown: CancellationToken,
}

pub(crate) struct GrpcMiddleware {
    pub access: Auth,
    pub request_limiter: RequestLimiter,
    pub telemetry: Arc<Telemetry>,
}

impl GrpcPort {
    /// Serves `routes`, with health and reflection, until shutdown.
    pub async fn serve(self, routes: Routes) -> Result<(), Error> {
        let configure_reflection = || {
            let builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(hookproof_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                // Clients resolve the types of error details, such as ErrorInfo, by reflection.
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
                .with_service_name("grpc.health.v1.Health");
            self.health
                .services
                .iter()
                .fold(builder, |builder, name| builder.with_service_name(*name))
        };
        let routes = routes
            .add_service(HealthServer::new(self.health.clone()))
            .add_service(configure_reflection().build_v1().map_err(Error::daemon)?)
            .add_service(configure_reflection().build_v1alpha().map_err(Error::daemon)?)
            .prepare();
        let telemetry = self.middleware.telemetry.clone();
        let middleware = Arc::new(self.middleware);
        let handle_request = move |request| {
            let request = RequestBody::wrap_request(request);
            let (middleware, routes) = (middleware.clone(), routes.clone());
            // The future is several KiB large. Boxing it avoids a copy at each move.
            Box::pin(async move { middleware.handle_request(routes, request).await })
        };
        let port_shutdown = CancellationToken::new();
        let close_port = async {
            self.shutdown.cancelled().await;
            telemetry.flush_to_own_port().await;
            port_shutdown.cancel();
        };
        tokio::join!(self.listener.serve(port_shutdown.clone(), handle_request), close_port);
        Ok(())
    }
}

impl GrpcMiddleware {
    async fn handle_request(
        &self,
        routes: Routes,
        request: Request<RequestBody>,
    ) -> Response<Body> {
        let is_authorized = self.access.is_authorized(request.headers())
            || request.uri().path().starts_with(HEALTH_PATH);
        let http_call = HttpCall::from_request(&request);
        if let Some(response) = reject_other_protocol(&request, http_call.is_some(), is_authorized)
        {
            return response;
        }
        let result = if is_authorized {
            self.handle_call(routes, request, http_call.as_ref()).await
        } else {
            let message = "this daemon needs its token, as \"authorization: Bearer TOKEN\"; \
                           the hookproof command takes --token-file";
            Err(build_error_status(Code::Unauthenticated, "TOKEN_REQUIRED", message))
        };
        let response = result.unwrap_or_else(Status::into_http);
        attach_reservation(match http_call {
            Some(http_call) => Box::pin(http_call.convert_response(response)).await,
            None => response,
        })
    }

    /// Returns a gRPC response, also for an `http_call`.
    async fn handle_call(
        &self,
        routes: Routes,
        request: Request<RequestBody>,
        http_call: Option<&HttpCall>,
    ) -> Result<Response<Body>, Status> {
        if http_call.is_some() && !self.access.has_token() {
            reject_browser_request(&request)?;
        }
        let (timeout, system_name) = match http_call {
            Some(_) => (parse_connect_timeout(request.headers())?, "connectrpc"),
            None => (parse_timeout(request.headers()), "grpc"),
        };
        let span = self.create_span(&request, system_name);
        let call = pin!(async {
            let limiter = &self.request_limiter;
            let (request, _permit) = match http_call {
                Some(http_call) => Box::pin(http_call.convert_request(request, limiter)).await?,
                None => limiter.admit_request(request).await?,
            };
            let Ok(response) = routes.oneshot(request).instrument(span.clone()).await;
            Ok(response)
        });
        let response = run_with_timeout(timeout, call).await.unwrap_or_else(Status::into_http);
        if !span.is_disabled() {
            let status = Status::from_header_map(response.headers());
            record_status(&span, status.map_or(Code::Ok, |status| status.code()));
        }
        Ok(response)
    }

    /// Only a call with a `traceparent` gets a span. Any other call would start an unrelated trace.
    fn create_span(&self, request: &Request<RequestBody>, system_name: &str) -> Span {
        let path = request.uri().path();
        let parent = self.telemetry.get_traced_parent(request.headers());
        let Some(parent) = parent.filter(|_| path.starts_with(API_PATH)) else {
            return Span::none();
        };
        let span = tracing::info_span!(
            "rpc",
            otel.name = &path[1..],
            otel.kind = "server",
            otel.status_code = Empty,
            rpc.system.name = system_name,
            rpc.method = &path[1..],
            rpc.status_code = Empty,
            "error.type" = Empty,
            trace_id = %parent.trace_id(),
        );
        crate::telemetry::set_parent(&span, parent);
        span
    }
}

fn record_status(span: &Span, code: Code) {
    use Code::*;
    span.record("rpc.status_code", get_code_name(code));
    // The semantic conventions count only these codes as errors of a server.
    if matches!(
        code,
        Unknown | DeadlineExceeded | Unimplemented | Internal | Unavailable | DataLoss
    ) {
        span.record("error.type", get_code_name(code)).record("otel.status_code", "error");
    }
}

/// Returns an HTTP error for a request that is neither gRPC nor an `HttpCall`. A gRPC error has
/// the HTTP status 200, which any other client would take for success.
fn reject_other_protocol(
    request: &Request<RequestBody>,
    is_http_call: bool,
    is_authorized: bool,
) -> Option<Response<Body>> {
    // gRPC-Web and other message formats have the same prefix, but cannot read the response.
    let is_grpc = matches!(
        get_media_type(request.headers()),
        b"application/grpc" | b"application/grpc+proto"
    );
    // A web page can POST to loopback, but each supported content type requires a CORS preflight,
    // which this server never approves.
    let status = if !is_grpc && !is_http_call {
        StatusCode::UNSUPPORTED_MEDIA_TYPE
    } else if request.method() != Method::POST {
        StatusCode::METHOD_NOT_ALLOWED
    } else if is_grpc && request.version() != Version::HTTP_2 {
        StatusCode::HTTP_VERSION_NOT_SUPPORTED
    } else {
        return None;
    };
    let response = if is_authorized {
        Response::builder().status(status).header(header::ALLOW, "POST")
    } else {
        Response::builder()
            .status(StatusCode::UNAUTHORIZED)
            .header(header::WWW_AUTHENTICATE, "Bearer")
    };
    let text = "This port serves gRPC over HTTP/2, and the Connect protocol. To call a method, POST \
                to /hookproof.v1.SERVICE/METHOD with \"content-type: application/json\".\n";
    Some(response.body(Body::new(text.to_owned())).expect("the status and headers are valid"))
}
