//! The gRPC services. They validate a request, pass it to the engine and build the response.

mod await_outcome;
mod deliveries;
mod endpoints;
mod producer;
mod published_events;
mod service;
mod status;
mod validation;
mod watch;

use std::sync::Arc;

use hookproof_proto::v1::{
    endpoint_service_server::EndpointServiceServer, producer_service_server::ProducerServiceServer,
    sender_service_server::SenderServiceServer,
};
use tonic::service::Routes;

pub use self::service::Service;

pub const SERVICE_NAMES: &[&str] =
    &["hookproof.v1.SenderService", "hookproof.v1.EndpointService", "hookproof.v1.ProducerService"];

pub fn build_routes(service: Service, max_request_bytes: usize) -> Routes {
    let service = Arc::new(service);
    let sender = SenderServiceServer::from_arc(service.clone());
    let producer = ProducerServiceServer::from_arc(service.clone());
    let endpoints = EndpointServiceServer::from_arc(service);
    Routes::new(sender.max_decoding_message_size(max_request_bytes))
        .add_service(producer.max_decoding_message_size(max_request_bytes))
        .add_service(endpoints.max_decoding_message_size(max_request_bytes))
}
