//! One connection to the webhook port. hyper shares its socket with the steps that detect a
//! disconnection or inject a connection fault.

use std::{
    future::{pending, poll_fn},
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use hookproof_proto::v1::Fault;
use hookproof_runtime::listener::Stream;
use hookproof_runtime::virtual_time::VirtualInstant;
use http::{Version, request::Parts};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    time::{sleep, timeout},
};
use tokio_util::either::Either;

use super::header_capture::HeaderCapture;
use crate::{
    inbox::{AttemptHandle, Inbox},
    record::RecordedRequest,
};

const GARBAGE_BYTES: &[u8] = b"\x00\xff\xfeThis is not HTTP.\x00\r\n\r\n";
const MAX_READ_AHEAD_BYTES: usize = 4096;
/// How long a closing connection waits for the sender to close its side too.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
/// This is long because a retry that reuses a connection just as it closes is never recorded.
const IDLE_TIMEOUT: Duration = Duration::from_mins(17);

pub struct Connection {
    socket: Mutex<Socket>,
    is_http2: AtomicBool,
    total_request_count: AtomicU64,
    active_request_count: AtomicU32,
}

struct Socket {
    /// `None` after `close_socket`.
    stream: Option<Stream>,
    /// Bytes that `wait_for_disconnect` has read, and that hyper must still receive.
    read_ahead: Vec<u8>,
    header_capture: HeaderCapture,
    /// The attempts whose responses hyper has not flushed yet.
    unflushed_attempts: Vec<(Arc<Inbox>, AttemptHandle)>,
    /// True when nothing was written since the last read, so request headers can be incomplete.
    is_reading_request: bool,
}

/// Counts a request as active until it is dropped.
pub struct RequestGuard {
    pub connection: Arc<Connection>,
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.connection.active_request_count.fetch_sub(1, Relaxed);
    }
}

impl Connection {
    pub fn new(stream: Stream) -> Arc<Self> {
        let socket = Socket {
            stream: Some(stream),
            read_ahead: Vec::new(),
            header_capture: HeaderCapture::new(),
            unflushed_attempts: Vec::new(),
            is_reading_request: true,
        };
        Arc::new(Self {
            socket: Mutex::new(socket),
            is_http2: false.into(),
            total_request_count: 0.into(),
            active_request_count: 0.into(),
        })
    }

    pub fn begin_request(self: &Arc<Self>, version: Version) -> RequestGuard {
        self.is_http2.store(version == Version::HTTP_2, Relaxed);
        self.total_request_count.fetch_add(1, Relaxed);
        self.active_request_count.fetch_add(1, Relaxed);
        RequestGuard { connection: self.clone() }
    }

    /// Must be called for each request before hyper reads on. `body_size` is `None` if unknown.
    pub fn capture_head(&self, parts: &Parts, body_size: Option<u64>) -> RecordedRequest {
        let read_lines = |lines: &[u8]| RecordedRequest::from_header_lines(parts, lines);
        let captured = self.socket.lock().header_capture.take_header_lines(body_size, read_lines);
        captured.unwrap_or_else(|| RecordedRequest::from_parts(parts))
    }

    /// Whether other requests can be in flight on this connection.
    pub fn is_shared(&self) -> bool {
        self.is_http2.load(Relaxed) && self.total_request_count.load(Relaxed) > 1
    }

    /// Makes the next flush set the `finished_at` time of the attempt's response.
    pub fn track_flush(&self, inbox: Arc<Inbox>, handle: AttemptHandle) {
        self.socket.lock().unflushed_attempts.push((inbox, handle));
    }

    /// Returns when the sender has closed its side. On HTTP/1, hyper does not read while it waits
    /// for a response. On HTTP/2 it detects the close itself and drops the request, so this never
    /// returns.
    pub async fn wait_for_disconnect(&self) {
        if self.is_http2.load(Relaxed) {
            return pending().await;
        }
        poll_fn(|context| self.socket.lock().poll_disconnect(context)).await;
    }

    /// Returns when the request headers stay incomplete for `header_timeout`, or the connection is
    /// idle for `IDLE_TIMEOUT`.
    pub async fn wait_for_idle_timeout(&self, header_timeout: Duration) {
        let read_activity =
            || (self.total_request_count.load(Relaxed), self.socket.lock().is_reading_request);
        let mut idle_duration = Duration::ZERO;
        loop {
            let previous_activity = read_activity();
            sleep(header_timeout).await;
            if read_activity() != previous_activity || self.active_request_count.load(Relaxed) > 0 {
                idle_duration = Duration::ZERO;
                continue;
            }
            idle_duration += header_timeout;
            // On HTTP/2 a read with no reply is normal, since some frames need none.
            let (_, is_reading_request) = previous_activity;
            let has_incomplete_headers = is_reading_request && !self.is_http2.load(Relaxed);
            if has_incomplete_headers || idle_duration >= IDLE_TIMEOUT {
                return;
            }
        }
    }

    /// Takes the socket from hyper and closes it: with a reset, after garbage bytes, or for any
    /// other `fault` in an orderly way.
    pub fn close_socket(&self, fault: Fault) {
        let Some(mut stream) = self.socket.lock().stream.take() else { return };
        if fault == Fault::Reset {
            let tcp = match &stream {
                Either::Left(tcp) => tcp,
                Either::Right(tls) => tls.get_ref().0,
            };
            // With a linger time of zero, closing the socket sends RST.
            let _ = socket2::SockRef::from(tcp).set_linger(Some(Duration::ZERO));
            return;
        }
        tokio::spawn(timeout(LINGER_TIMEOUT, async move {
            if fault == Fault::Garbage {
                stream.write_all(GARBAGE_BYTES).await?;
            }
            // Closing a socket with unread bytes sends RST, which discards what was written.
            let _ = stream.shutdown().await;
            let mut discarded = vec![0; MAX_READ_AHEAD_BYTES];
            while stream.read(&mut discarded).await? > 0 {}
            io::Result::Ok(())
        }));
    }
}

impl Socket {
    fn get_stream(&mut self) -> io::Result<Pin<&mut Stream>> {
        self.stream.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// Reads into `read_ahead` until the stream ends or fails. Stays pending once that is full.
    fn poll_disconnect(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while let Some(stream) = &mut self.stream {
            if self.read_ahead.len() >= MAX_READ_AHEAD_BYTES {
                return Poll::Pending;
            }
            let mut storage = [0; 512];
            let mut buffer = ReadBuf::new(&mut storage);
            let result = ready!(Pin::new(stream).poll_read(context, &mut buffer));
            if result.is_err() || buffer.filled().is_empty() {
                break;
            }
            self.read_ahead.extend(buffer.filled());
        }
        Poll::Ready(())
    }

    fn record_flush(&mut self) {
        for (inbox, handle) in self.unflushed_attempts.drain(..) {
            inbox.log.lock().record_flush(&handle, VirtualInstant::now());
        }
    }
}

/// The I/O half of a connection, which hyper owns.
pub struct ConnectionIo(pub Arc<Connection>);

impl Drop for ConnectionIo {
    fn drop(&mut self) {
        self.0.socket.lock().record_flush();
    }
}

impl AsyncRead for ConnectionIo {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut socket = self.0.socket.lock();
        let filled_bytes = buffer.filled().len();
        if socket.read_ahead.is_empty() {
            ready!(socket.get_stream()?.poll_read(context, buffer))?;
        } else {
            let count = socket.read_ahead.len().min(buffer.remaining());
            buffer.put_slice(socket.read_ahead.drain(..count).as_slice());
        }
        socket.header_capture.observe_bytes(&buffer.filled()[filled_bytes..]);
        socket.is_reading_request = true;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ConnectionIo {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut socket = self.0.socket.lock();
        socket.is_reading_request = false;
        match slices {
            // `send` costs less in the kernel than `writev`.
            [slice] => socket.get_stream()?.poll_write(context, slice),
            _ => socket.get_stream()?.poll_write_vectored(context, slices),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut socket = self.0.socket.lock();
        ready!(socket.get_stream()?.poll_flush(context))?;
        socket.record_flush();
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.socket.lock().get_stream()?.poll_shutdown(context)
    }
}
