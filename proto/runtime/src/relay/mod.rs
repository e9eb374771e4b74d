//! Sends a recorded request to another receiver, for a `forward` step and for `inbox resend`.
//!
//! The request is written directly to the socket, because HTTP client libraries change the case
//! and order of headers, add their own, and normalize the path.

mod request;
mod response;

use std::{future::pending, io, sync::Arc};

use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;
use url::Url;

pub use self::{
    request::{DotSegmentError, RequestHead},
    response::RelayResponse,
};

/// No message includes the URL, which can contain a secret.
#[derive(Debug, thiserror::Error)]
pub enum RelayError {
    #[error(transparent)]
    DotSegment(#[from] DotSegmentError),
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("the TLS handshake failed: {0}")]
    Tls(io::Error),
    #[error("cannot read the response: {0}")]
    Response(io::Error),
}

/// Sends one request on a new connection, and reads at most `max_body_bytes` of the response's
/// body. `body` must have `head.body_size` bytes. The caller applies the timeout.
pub async fn send_request(
    url: &Url,
    tls_config: Arc<ClientConfig>,
    head: &RequestHead<'_>,
    body: impl AsyncRead + Unpin,
    max_body_bytes: usize,
) -> Result<RelayResponse, RelayError> {
    let head_bytes = head.encode_for_url(url)?;
    let request = AsyncReadExt::chain(&head_bytes[..], body);
    let is_head_method = head.method == "HEAD";
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let port = url.port_or_known_default().unwrap_or_default();
    let socket = TcpStream::connect((host, port)).await.map_err(RelayError::Connect)?;
    socket.set_nodelay(true).map_err(RelayError::Connect)?;
    if url.scheme() != "https" {
        return run_exchange(socket, request, is_head_method, max_body_bytes).await;
    }
    let server_name = ServerName::try_from(host.to_owned())
        .map_err(|error| RelayError::Tls(io::Error::other(error)))?;
    let handshake = TlsConnector::from(tls_config).connect(server_name, socket);
    let socket = handshake.await.map_err(RelayError::Tls)?;
    run_exchange(socket, request, is_head_method, max_body_bytes).await
}

/// Reads while it writes, because a receiver can respond before it has read the whole request.
async fn run_exchange(
    socket: impl AsyncRead + AsyncWrite,
    mut request: impl AsyncRead + Unpin,
    is_head_method: bool,
    max_body_bytes: usize,
) -> Result<RelayResponse, RelayError> {
    let (reader, mut writer) = tokio::io::split(socket);
    let (written_sender, written_receiver) = tokio::sync::oneshot::channel();
    let write_request = async {
        // After a write error, the read returns either an early response or the error.
        let _ = tokio::io::copy(&mut request, &mut writer).await;
        let _ = writer.flush().await;
        let _ = written_sender.send(());
        pending().await
    };
    let read_response = async {
        let response = response::read_response(reader, is_head_method, max_body_bytes).await?;
        // A receiver that accepts the request early can still be reading its body.
        if response.status.is_success() {
            let _ = written_receiver.await;
        }
        io::Result::Ok(response)
    };
    tokio::select! {
        result = read_response => result.map_err(RelayError::Response),
        never = write_request => never,
    }
}
