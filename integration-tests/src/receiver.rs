//! Webhook receivers that share no logic with the verifier, so that they test the sender
//! independently of it.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use hookproof_runtime::{listener::Listener, tls};
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{certificate::Certificate, timing::with_timeout};

#[derive(Debug, Clone)]
pub struct RecordedRequest {
    pub received_at: Instant,
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl RecordedRequest {
    /// Returns `None` if the connection fails before the body is complete.
    async fn from_request(request: Request<Incoming>) -> Option<Self> {
        let received_at = Instant::now();
        let (head, body) = request.into_parts();
        // Copy the body, so that the record does not retain the connection's read buffer.
        let body = Bytes::copy_from_slice(&body.collect().await.ok()?.to_bytes());
        Some(Self { received_at, target: head.uri.to_string(), headers: head.headers, body })
    }

    /// Returns an empty string if the header is absent.
    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().expect("the header is ASCII"))
    }

    pub fn get_event_id(&self) -> &str {
        self.get_header("x-event-id")
    }

    pub fn get_attempt_number(&self) -> u32 {
        self.get_header("x-attempt").parse().expect("x-attempt is a number")
    }

    /// Parses a body in which a test has put the status that it expects the receiver to return.
    pub fn parse_body_as_status(&self) -> u16 {
        String::from_utf8_lossy(&self.body).parse().expect("the body is a status code")
    }
}

/// An HTTP server that records each request and then calls its handler.
pub struct Receiver {
    pub url: String,
    requests: watch::Receiver<Vec<RecordedRequest>>,
    _shutdown_guard: DropGuard,
}

pub fn build_response(status: u16) -> Response<String> {
    Response::builder().status(status).body(String::new()).expect("the status is valid")
}

/// Binds a free loopback port, and returns the listener with its base URL.
pub(crate) fn bind_listener(certificate: Option<&Certificate>) -> (Listener, String) {
    let acceptor = certificate.map(|certificate| {
        tls::load_acceptor(&certificate.cert, &certificate.key).expect("the certificate is valid")
    });
    let scheme = if acceptor.is_some() { "https" } else { "http" };
    let listener = Listener::bind(([127, 0, 0, 1], 0).into(), acceptor).expect("a port is free");
    let url = format!("{scheme}://{}", listener.address);
    (listener, url)
}

impl Receiver {
    pub fn new<F: Future<Output = Response<String>> + Send>(
        handler: impl Fn(RecordedRequest) -> F + Send + Sync + 'static,
    ) -> Self {
        Self::with_certificate(None, handler)
    }

    pub fn with_status(status: u16) -> Self {
        Self::new(move |_| async move { build_response(status) })
    }

    /// Responds to attempt `n` with `statuses[n - 1]`. The last status repeats.
    pub fn with_statuses(statuses: &'static [u16]) -> Self {
        Self::new(move |request| async move {
            let attempt_number = request.get_attempt_number() as usize;
            build_response(statuses[attempt_number.min(statuses.len()) - 1])
        })
    }

    /// Responds with the current value of the returned status, which the test can change.
    pub fn with_mutable_status(initial_status: u16) -> (Self, Arc<AtomicU16>) {
        let status = Arc::new(AtomicU16::new(initial_status));
        let shared_status = status.clone();
        let handler = move |_| std::future::ready(build_response(shared_status.load(SeqCst)));
        (Self::new(handler), status)
    }

    /// Holds each request until the returned token is cancelled, then responds with the status
    /// that `choose_status` returns.
    pub fn with_barrier(choose_status: fn(&RecordedRequest) -> u16) -> (Self, CancellationToken) {
        let barrier = CancellationToken::new();
        let shared_barrier = barrier.clone();
        let receiver = Self::new(move |request| {
            let released = shared_barrier.clone().cancelled_owned();
            async move {
                released.await;
                build_response(choose_status(&request))
            }
        });
        (receiver, barrier)
    }

    /// Responds with 200 after `latency`, so that attempts can overlap. Also returns the peak
    /// number of concurrent requests.
    pub fn with_latency(latency: Duration) -> (Self, Arc<AtomicUsize>) {
        let in_flight = Arc::new(AtomicUsize::new(0));
        let peak_in_flight = Arc::new(AtomicUsize::new(0));
        let shared_peak = peak_in_flight.clone();
        let receiver = Self::new(move |_| {
            let in_flight = in_flight.clone();
            shared_peak.fetch_max(in_flight.fetch_add(1, SeqCst) + 1, SeqCst);
            async move {
                tokio::time::sleep(latency).await;
                in_flight.fetch_sub(1, SeqCst);
                build_response(200)
            }
        });
        (receiver, peak_in_flight)
    }

    pub fn with_certificate<F: Future<Output = Response<String>> + Send>(
        certificate: Option<&Certificate>,
        handler: impl Fn(RecordedRequest) -> F + Send + Sync + 'static,
    ) -> Self {
        let (listener, base_url) = bind_listener(certificate);
        let (recorder, requests) = watch::channel(Vec::new());
        let handler = Arc::new(handler);
        let shutdown = CancellationToken::new();
        tokio::spawn(listener.serve(shutdown.clone(), move |request: Request<Incoming>| {
            let recorder = recorder.clone();
            let handler = handler.clone();
            async move {
                let Some(request) = RecordedRequest::from_request(request).await else {
                    return build_response(400);
                };
                recorder.send_modify(|requests| requests.push(request.clone()));
                handler(request).await
            }
        }));
        Self { url: format!("{base_url}/hook"), requests, _shutdown_guard: shutdown.drop_guard() }
    }

    pub fn list_requests(&self) -> Vec<RecordedRequest> {
        self.requests.borrow().clone()
    }

    /// Waits until at least `count` requests have arrived, and returns all of them.
    pub async fn wait_for_requests(&self, count: usize) -> Vec<RecordedRequest> {
        let mut requests = self.requests.clone();
        let arrival = requests.wait_for(|requests| requests.len() >= count);
        let description = format!("request {count}");
        with_timeout(&description, arrival).await.expect("the receiver is running").clone()
    }
}

/// Starts a TCP server for responses that no HTTP server would send, and returns its URL.
/// `handler` gets each connection after its first request has been read, with that request's head.
pub async fn start_raw_receiver<F: Future<Output = io::Result<()>> + Send + 'static>(
    handler: impl Fn(BufReader<TcpStream>, String) -> F + Send + Sync + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port is free");
    let url = format!("http://{}", listener.local_addr().expect("the listener is bound"));
    let handler = Arc::new(handler);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let handler = handler.clone();
            tokio::spawn(async move {
                let mut socket = BufReader::new(socket);
                let head = read_raw_request(&mut socket).await?;
                handler(socket, head).await
            });
        }
    });
    url
}

/// Reads one request, discards its body, and returns its head.
async fn read_raw_request(socket: &mut BufReader<TcpStream>) -> io::Result<String> {
    let mut head = String::new();
    while socket.read_line(&mut head).await? > "\r\n".len() {}
    let content_length =
        head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    socket.read_exact(&mut vec![0; content_length.unwrap_or(0)]).await?;
    Ok(head)
}
