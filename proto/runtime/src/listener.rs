//! Accepts connections, with or without TLS, and serves HTTP on them.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use http::{Request, Response};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::{either::Either, sync::CancellationToken, task::TaskTracker};

use crate::error::Error;

const BACKLOG: i32 = 4096;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long calls in progress may take to finish at shutdown.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

const MAX_STREAMS: u32 = 8000;
pub(crate) const STREAM_WINDOW_BYTES: u32 = 256 * 1024;
/// Each connection keeps a read buffer as large as the largest frame that it has received.
const MAX_FRAME_BYTES: u32 = 32 * 1024;
/// What each stream may queue for a client that has stopped reading.
const MAX_SEND_BUFFER_BYTES: usize = 64 * 1024;

/// A connection, after its TLS handshake if there is one.
pub type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub struct Listener {
    tcp: std::net::TcpListener,
    tls: Option<TlsAcceptor>,
    pub address: SocketAddr,
}

impl Listener {
    /// Binds without authentication. Ports that control a daemon use `Auth::listen`.
    pub fn bind(address: SocketAddr, tls: Option<TlsAcceptor>) -> Result<Self, Error> {
        let bind = || {
            let tcp = std::net::TcpListener::bind(address)?;
            tcp.set_nonblocking(true)?;
            rustix::net::listen(&tcp, BACKLOG)?;
            Ok(Self { address: tcp.local_addr()?, tcp, tls })
        };
        bind().map_err(|cause| Error::Listen { address, cause })
    }

    pub fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Gives each connection its own task until `shutdown`, then waits briefly for those tasks.
    pub async fn accept_connections<F, Fut>(self, shutdown: CancellationToken, handle_connection: F)
    where
        F: Fn(Stream) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = ()> + Send,
    {
        let listener = TcpListener::from_std(self.tcp).expect("a bound socket inside a runtime");
        let connections = TaskTracker::new();
        while let Some(accepted) = shutdown.run_until_cancelled(listener.accept()).await {
            let tcp = match accepted {
                Ok((tcp, _)) => tcp,
                Err(error) => {
                    // The likely cause is the file descriptor limit, so an immediate retry
                    // would busy-loop.
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_RETRY_DELAY).await;
                    continue;
                }
            };
            // Nagle's algorithm with delayed ACKs would delay a small response by 40 ms.
            let _ = tcp.set_nodelay(true);
            let (tls, handle_connection) = (self.tls.clone(), handle_connection.clone());
            connections.spawn(async move {
                let Some(tls) = tls else { return handle_connection(Either::Left(tcp)).await };
                match timeout(HANDSHAKE_TIMEOUT, Box::pin(tls.accept(tcp))).await {
                    Ok(Ok(stream)) => handle_connection(Either::Right(Box::new(stream))).await,
                    Ok(Err(error)) => tracing::debug!(%error, "TLS handshake failed"),
                    Err(_) => tracing::debug!("TLS handshake timed out"),
                }
            });
        }
        drop(listener);
        connections.close();
        let _ = timeout(DRAIN_TIMEOUT, connections.wait()).await;
    }

    /// Serves HTTP/1.1 and HTTP/2 until `shutdown`.
    pub async fn serve<F, Fut, B>(self, shutdown: CancellationToken, handle_request: F)
    where
        F: Fn(Request<Incoming>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Response<B>> + Send + 'static,
        B: http_body::Body<Data: Send> + Send + 'static,
        B::Error: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let connection_shutdown = shutdown.clone();
        let handle_connection = move |stream| {
            let (handle_request, connection_shutdown) =
                (handle_request.clone(), connection_shutdown.clone());
            async move {
                let service = service_fn(|request| {
                    let response = handle_request(request);
                    async { Ok::<_, Infallible>(response.await) }
                });
                let builder = build_http_server();
                let mut connection =
                    Box::pin(builder.serve_connection(TokioIo::new(stream), service));
                if connection_shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
                    connection.as_mut().graceful_shutdown();
                    let _ = connection.await;
                }
            }
        };
        self.accept_connections(shutdown, handle_connection).await;
    }
}

fn build_http_server() -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new());
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(Duration::from_mins(1))
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        // Uploads that wait for memory budget must not exhaust the connection window, which
        // would block the upload that holds the budget.
        .initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW_BYTES)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_send_buf_size(MAX_SEND_BUFFER_BYTES);
    builder
}
