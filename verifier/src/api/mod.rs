//! The services of the gRPC port.

mod otlp_collector;
mod sign;
mod status;
mod trace_service;
mod validation;
mod verifier_service;

use std::sync::Arc;

use hookproof_proto::v1::{
    trace_service_server::TraceServiceServer, verifier_service_server::VerifierServiceServer,
};
use hookproof_runtime::telemetry::Telemetry;
use tonic::service::Routes;

pub use self::sign::sign_request;
use crate::state::VerifierState;

pub fn build_routes(
    state: Arc<VerifierState>,
    telemetry: Arc<Telemetry>,
    max_request_bytes: usize,
) -> Routes {
    let verifier_service =
        VerifierServiceServer::from_arc(state.clone()).max_decoding_message_size(max_request_bytes);
    let trace_service = TraceServiceServer::from_arc(state.clone());
    otlp_collector::add_collectors(
        Routes::new(verifier_service).add_service(trace_service),
        state,
        telemetry,
    )
}
