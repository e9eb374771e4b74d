//! Accepts connections, and records each request in its inbox before it responds.

use std::{mem, sync::Arc};

use hookproof_proto::{headers::EVENT_ID, limits::KIB, v1::Fault};
use hookproof_runtime::virtual_time::{VirtualInstant, get_wall_time, hold_clock};
use hookproof_runtime::{
    listener::{Listener, Stream},
    telemetry::Telemetry,
};
use http::{
    HeaderMap, HeaderValue, Method, Request, StatusCode, header::CONNECTION, request::Parts,
};
use http_body::Body;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use super::{
    body_reader::{BodyReadError, BodyReader},
    connection::{Connection, ConnectionIo, RequestGuard},
    exchange::Exchange,
    forwarder::{ForwardRequest, Forwarder},
    response::{AbortError, HttpResponse, build_text_response, to_http_response},
    span::{annotate_arrival, start_request_span},
};
use crate::{
    config::Config,
    inbox::{Classification, Inbox, RecordedArrival, get_header_text},
    record::{Attempt, MAX_EVENT_ID_BYTES, RecordedRequest},
    state::VerifierState,
};

const MAX_HEADER_COUNT: usize = 1000;
const MAX_HTTP2_STREAMS: u32 = 2000;
const HTTP2_STREAM_WINDOW_BYTES: u32 = 128 * KIB as u32;

pub struct WebhookServer {
    state: Arc<VerifierState>,
    telemetry: Arc<Telemetry>,
    body_reader: BodyReader,
    forwarder: Arc<Forwarder>,
    connection_permits: Semaphore,
    protocol: auto::Builder<TokioExecutor>,
    scheme: &'static str,
}

impl WebhookServer {
    pub fn new(
        state: Arc<VerifierState>,
        telemetry: Arc<Telemetry>,
        config: &Config,
        scheme: &'static str,
    ) -> Arc<Self> {
        let limits = config.limits;
        Arc::new(Self {
            state,
            telemetry,
            body_reader: BodyReader::new(limits),
            forwarder: Arc::new(Forwarder::new(config.forward_ca_file.clone(), limits.max_payload)),
            connection_permits: Semaphore::new(limits.max_connections as usize),
            protocol: configure_protocol(limits.max_headers),
            scheme,
        })
    }

    pub async fn serve_listener(self: Arc<Self>, listener: Listener, shutdown: CancellationToken) {
        let parent_token = shutdown.clone();
        let serve = move |stream| self.clone().serve_connection(stream, parent_token.child_token());
        listener.accept_connections(shutdown, serve).await;
    }

    async fn serve_connection(self: Arc<Self>, stream: Stream, shutdown: CancellationToken) {
        let permit = self.connection_permits.try_acquire();
        let has_permit = permit.is_ok();
        let connection = Connection::new(stream);
        let service = service_fn(|request: Request<Incoming>| {
            let (parts, body) = request.into_parts();
            let guard = connection.begin_request(parts.version);
            let head = connection.capture_head(&parts, body.size_hint().exact());
            self.clone().handle_request(guard, has_permit, parts, head, body)
        });
        let io = TokioIo::new(ConnectionIo(connection.clone()));
        tokio::select! {
            biased;
            // An orderly close lets the sender read a rejection that preceded the end of its request.
            _ = self.protocol.serve_connection(io, service) => connection.close_socket(Fault::Close),
            () = connection.wait_for_idle_timeout(self.state.inboxes.limits.upload_timeout) => {}
            () = shutdown.cancelled() => {}
        }
    }

    async fn handle_request(
        self: Arc<Self>,
        guard: RequestGuard,
        has_permit: bool,
        parts: Parts,
        mut head: RecordedRequest,
        body: Incoming,
    ) -> Result<HttpResponse, AbortError> {
        // A step during the upload would expire the sender's timeout.
        let hold = hold_clock();
        let arrived_at = VirtualInstant::now();
        let receive_time = get_wall_time();
        head.is_https = self.scheme == "https";
        let VerifierState { inboxes, metrics, .. } = &*self.state;
        if !has_permit {
            return Ok(build_connection_limit_response(inboxes.limits.max_connections));
        }
        let Some(inbox) = inboxes.find_by_path(parts.uri.path()) else {
            metrics.count_unrouted_request();
            let response = build_text_response(StatusCode::NOT_FOUND, "there is no such inbox");
            return Ok(to_http_response(response));
        };
        let span = start_request_span(&self.telemetry, &parts, self.scheme);

        let max_headers = inboxes.limits.max_headers;
        let read_result = if RecordedRequest::compute_head_size(&parts) > max_headers {
            Err(BodyReadError::HeadersTooLarge { limit: max_headers })
        } else {
            self.body_reader.read_body(body).await
        };
        let mut classification = match &read_result {
            Ok(body) => {
                let is_known = |event_id: &str| inbox.log.lock().has_scripted_attempt(event_id);
                inbox.classifier.classify_request(
                    &parts,
                    self.scheme,
                    &body.bytes,
                    receive_time,
                    is_known,
                )
            }
            Err(error) => {
                inbox.classifier.classify_incomplete_request(&parts, error.to_rejection())
            }
        };
        let is_redirected_get = parts.method == Method::GET
            && read_result.as_ref().is_ok_and(|body| body.bytes.is_empty())
            && inbox.reclassify_if_redirected(&head, &mut classification);
        let Classification { event_id, id_origin, content_hash, disposition, signature, rejection } =
            classification;
        head.content_hash = content_hash;
        metrics.count_request(disposition, signature);
        let is_disconnected = matches!(read_result, Err(BodyReadError::Disconnected { .. }));
        let mut body = read_result.unwrap_or_default();
        // Cloning `Bytes` allocates, so only an inbox that can forward does it.
        let (forwardable_head, bytes) = match inbox.forward_url {
            Some(_) => (Some(head.clone()), body.bytes.clone()),
            None => (None, mem::take(&mut body.bytes)),
        };

        let mut attempt = Attempt::new(head.with_body(bytes), arrived_at, receive_time);
        attempt.id_origin = id_origin;
        attempt.disposition = disposition;
        attempt.signature = signature;
        attempt.is_redirected_get = is_redirected_get;
        if let Some(rejection) = &rejection {
            attempt.detail = rejection.reason.clone().into();
        }
        let (arrival, barrier) = self.record_attempt(&inbox, &event_id, &parts.headers, attempt);
        let RecordedArrival { handle, attempt_number: number, step } = arrival;
        inboxes.enforce_memory_budget();
        annotate_arrival(&span, &event_id, number, signature);
        tracing::debug!(parent: &span, event_id = ?event_id, number, "received a request");

        let exchange = Exchange::new(inbox, handle, guard, span);
        match (step, rejection) {
            (Some(step), _) if step.is_deferred() => {
                // The closure consumes `body`, so a step that does not forward releases it here.
                let forward = forwardable_head.filter(|_| step.forward).map(|head| {
                    (self.forwarder.clone(), ForwardRequest { head, body: body.into() })
                });
                drop(hold);
                // Boxing keeps the future of an immediate response small.
                Box::pin(exchange.run_deferred_step(step, barrier, forward)).await
            }
            (Some(step), _) => exchange.apply_step(&step, None),
            (None, Some(rejection)) if !is_disconnected => {
                Ok(exchange.send_response(build_text_response(rejection.status, &rejection.reason)))
            }
            (None, _) => Err(AbortError),
        }
    }

    /// Records `attempt` and joins its step's barrier, if any, under one acquisition of the lock.
    fn record_attempt(
        &self,
        inbox: &Inbox,
        event_id: &str,
        headers: &HeaderMap,
        attempt: Attempt,
    ) -> (RecordedArrival, Option<watch::Receiver<bool>>) {
        let arrived_at = attempt.arrived_at;
        let mut log = inbox.log.lock();
        let arrival = log.record_arrival(event_id, attempt);
        if self.state.sender_watcher.is_some()
            && let Some(sender_event_id) = get_header_text(headers, &EVENT_ID)
            && sender_event_id != event_id
            && sender_event_id.len() <= MAX_EVENT_ID_BYTES
            && !event_id.is_empty()
        {
            log.record_alias(&sender_event_id, event_id, arrived_at);
        }
        let barrier_name = arrival.step.as_ref().and_then(|step| step.barrier.as_deref());
        let barrier = barrier_name.map(|name| inbox.join_barrier(name));
        (arrival, barrier)
    }
}

fn configure_protocol(max_headers: usize) -> auto::Builder<TokioExecutor> {
    // hyper's limit is above `max_headers`, so that the verifier sends the 431 and names the flag.
    let max_head_bytes = max_headers.saturating_mul(4).clamp(64 * KIB, u32::MAX as usize);
    let mut builder = auto::Builder::new(TokioExecutor::new());
    // Without `half_close`, hyper drops a request whose sender closes right after sending it.
    builder.http1().half_close(true).max_buf_size(max_head_bytes).max_headers(MAX_HEADER_COUNT);
    builder
        .http2()
        .max_header_list_size(max_head_bytes as u32)
        .max_concurrent_streams(MAX_HTTP2_STREAMS)
        .max_pending_accept_reset_streams(MAX_HTTP2_STREAMS as usize)
        .initial_stream_window_size(HTTP2_STREAM_WINDOW_BYTES)
        // Uploads that wait for a memory permit must not exhaust the connection's window, which
        // would block the upload that holds the permit.
        .initial_connection_window_size(MAX_HTTP2_STREAMS * HTTP2_STREAM_WINDOW_BYTES);
    builder
}

fn build_connection_limit_response(limit: u32) -> HttpResponse {
    let message = format!("over the limit of {limit} connections; raise --max-connections");
    let mut response = build_text_response(StatusCode::SERVICE_UNAVAILABLE, &message);
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    to_http_response(response)
}
