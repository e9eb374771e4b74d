//! The OTLP services. Spans are stored and relayed. Metrics and logs are accepted and discarded, so that an
//! SDK can use one endpoint for all signals.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::{Buf, Bytes};
use futures_util::future::{BoxFuture, FutureExt};
use hookproof_proto::limits::MIB;
use hookproof_runtime::telemetry::Telemetry;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use tonic::{
    Request, Response, Status,
    body::Body,
    codec::{Codec, DecodeBuf, Decoder},
    server::{Grpc, NamedService},
    service::Routes,
};
use tonic_prost::ProstEncoder;
use tower::Service;

use crate::{error::RequestError, state::VerifierState, traces::ingest_export};

const SERVICE_NAMES: [&str; 3] = [
    "opentelemetry.proto.collector.trace.v1.TraceService",
    "opentelemetry.proto.collector.metrics.v1.MetricsService",
    "opentelemetry.proto.collector.logs.v1.LogsService",
];
const TRACES: usize = 0;
const METRICS: usize = 1;
const LOGS: usize = 2;

const MAX_EXPORT_BYTES: usize = 16 * MIB;

pub fn add_collectors(
    routes: Routes,
    state: Arc<VerifierState>,
    telemetry: Arc<Telemetry>,
) -> Routes {
    routes
        .add_service(Collector::<TRACES>(state.clone(), telemetry.clone()))
        .add_service(Collector::<METRICS>(state.clone(), telemetry.clone()))
        .add_service(Collector::<LOGS>(state, telemetry))
}

/// The service at index `SIGNAL` of `SERVICE_NAMES`. An empty message means success for all
/// three, so they share one response type.
#[derive(Clone)]
struct Collector<const SIGNAL: usize>(Arc<VerifierState>, Arc<Telemetry>);

impl<const SIGNAL: usize> NamedService for Collector<SIGNAL> {
    const NAME: &str = SERVICE_NAMES[SIGNAL];
}

impl<const SIGNAL: usize> Service<http::Request<Body>> for Collector<SIGNAL> {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let Self(state, telemetry) = self.clone();
        let handler = tower::service_fn(move |request: Request<Bytes>| {
            let export = if SIGNAL == TRACES { request.into_inner() } else { Bytes::new() };
            handle_export(state.clone(), telemetry.clone(), export)
        });
        let mut grpc = Grpc::new(RawCodec).max_decoding_message_size(MAX_EXPORT_BYTES);
        async move { Ok(grpc.unary(handler, request).await) }.boxed()
    }
}

/// Decodes on a blocking thread, because a stall of the runtime would distort arrival times.
async fn handle_export(
    state: Arc<VerifierState>,
    telemetry: Arc<Telemetry>,
    export: Bytes,
) -> Result<Response<ExportTraceServiceResponse>, Status> {
    let task = tokio::task::spawn_blocking(move || {
        let result = ingest_export(&state.traces, export.clone());
        if result.is_ok() && !export.is_empty() {
            telemetry.relay_export(export);
        }
        state.inboxes.enforce_memory_budget();
        result
    });
    let result = task.await.map_err(|_| RequestError::ShuttingDown)?;
    result.map(Response::new).map_err(|error| Status::invalid_argument(error.to_string()))
}

/// Passes the request on as bytes. A fully decoded export of tiny spans would need a hundred
/// times its encoded size.
struct RawCodec;

impl Codec for RawCodec {
    type Encode = ExportTraceServiceResponse;
    type Decode = Bytes;
    type Encoder = ProstEncoder<Self::Encode>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(Default::default())
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Decoder for RawCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
