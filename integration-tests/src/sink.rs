//! A receiver for high load that records only timestamps. Every benchmarked sender delivers to it.
//!
//! An event id of the form `NUMBER-NANOSECONDS` carries its enqueue time, on the monotonic clock
//! that all processes share. The request path selects the response: `/retry` fails each event's
//! first attempt, `/half` fails every second request, and `/slow` responds after 200 ms.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{certificate::Certificate, receiver::bind_listener};

const SLOW_RESPONSE_DELAY: Duration = Duration::from_millis(200);

pub fn read_monotonic_clock() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().expect("the monotonic clock is not negative")
}

#[derive(Default)]
pub struct Timings {
    /// The start and arrival time of each successful request. The start is the enqueue time or,
    /// under `/retry`, the time of the failed attempt.
    pub spans: Vec<(Duration, Duration)>,
    failure_times: HashMap<Vec<u8>, Duration>,
    request_count: usize,
    /// Waiters are notified only at this number of successes, so waiting costs nothing per request.
    awaited_count: usize,
}

#[derive(Clone)]
pub struct Sink {
    pub url: String,
    timings: watch::Sender<Timings>,
    shutdown: CancellationToken,
    _shutdown_guard: Arc<DropGuard>,
}

impl Sink {
    pub fn start(certificate: Option<&Certificate>) -> Self {
        let shutdown = CancellationToken::new();
        let mut sink = Self {
            url: String::new(),
            timings: watch::Sender::default(),
            _shutdown_guard: shutdown.clone().drop_guard().into(),
            shutdown,
        };
        sink.url = sink.open_port(certificate);
        sink
    }

    /// Listens on an additional port, and returns its URL.
    pub fn open_port(&self, certificate: Option<&Certificate>) -> String {
        let (listener, url) = bind_listener(certificate);
        let timings = self.timings.clone();
        tokio::spawn(listener.accept_connections(self.shutdown.clone(), move |stream| {
            let timings = timings.clone();
            async move {
                let service = service_fn(|request| handle_request(&timings, request));
                let _ = http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
            }
        }));
        url
    }

    pub async fn wait_for_successes(&self, count: usize) {
        self.timings.send_modify(|timings| timings.awaited_count = count);
        let _ = self.timings.subscribe().wait_for(|timings| timings.spans.len() >= count).await;
    }

    /// Returns the recorded timings, and resets them.
    pub fn take_timings(&self) -> Timings {
        self.timings.send_replace(Timings::default())
    }
}

fn parse_enqueue_time(event_id: &[u8]) -> Option<Duration> {
    let (_, nanoseconds) = str::from_utf8(event_id).ok()?.split_once('-')?;
    Some(Duration::from_nanos(nanoseconds.parse().ok()?))
}

async fn handle_request(
    timings: &watch::Sender<Timings>,
    request: Request<Incoming>,
) -> Result<Response<Empty<Bytes>>, Infallible> {
    let (head, mut body) = request.into_parts();
    while let Some(Ok(_)) = body.frame().await {}
    let path = head.uri.path();
    let event_id = head.headers.get("x-event-id").map_or(&[][..], |value| value.as_bytes());
    if path == "/slow" {
        tokio::time::sleep(SLOW_RESPONSE_DELAY).await;
    }
    let enqueue_time = parse_enqueue_time(event_id).unwrap_or_default();
    let mut response = Response::new(Empty::new());
    let now = read_monotonic_clock();
    timings.send_if_modified(|timings| {
        timings.request_count += 1;
        // A request without a start time gets a 500.
        let start_time = match path {
            "/retry" => timings.failure_times.insert(event_id.into(), now),
            "/half" if timings.request_count.is_multiple_of(2) => None,
            _ => Some(enqueue_time),
        };
        match start_time {
            Some(start_time) => timings.spans.push((start_time, now)),
            None => *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR,
        }
        timings.spans.len() == timings.awaited_count
    });
    Ok(response)
}
