//! Forwards a request to the real receiver at an inbox's `forward_url`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use bytes::Bytes;
use hookproof_proto::time;
use hookproof_runtime::{
    relay::{self, RelayError, RequestHead},
    tls,
};
use http::Response;
use rustls::ClientConfig;
use tokio::{sync::OnceCell, time::timeout};
use url::Url;

use super::body_reader::HeldBody;
use crate::{
    inbox::{Inbox, MAX_CONCURRENT_FORWARDS},
    record::RecordedRequest,
};

const FORWARD_TIMEOUT: Duration = Duration::from_mins(5);

/// No message includes the URL, which can contain a secret.
#[derive(Debug, thiserror::Error)]
pub enum ForwardError {
    #[error("the inbox is at its limit of {MAX_CONCURRENT_FORWARDS} concurrent forwarded requests")]
    TooManyRequests,
    #[error("cannot load the root certificates: {0}")]
    TlsSetup(String),
    #[error(transparent)]
    Relay(#[from] RelayError),
    #[error("the receiver did not respond within {}", time::format(FORWARD_TIMEOUT))]
    TimedOut,
    #[error("the response body is incomplete, or is larger than --max-payload")]
    InvalidBody,
}

pub struct ForwardRequest {
    /// Has no body, so that it does not retain one that `body` has on disk.
    pub head: RecordedRequest,
    pub body: HeldBody,
}

pub struct Forwarder {
    ca_file: Option<PathBuf>,
    max_body_bytes: usize,
    /// Loaded on first use, because reading the system's root certificates would slow every start.
    tls_config: OnceCell<Arc<ClientConfig>>,
}

impl Forwarder {
    pub fn new(ca_file: Option<PathBuf>, max_body_bytes: usize) -> Self {
        Self { ca_file, max_body_bytes, tls_config: OnceCell::new() }
    }

    pub async fn send_request(
        &self,
        inbox: &Inbox,
        url: &Url,
        mut request: ForwardRequest,
    ) -> Result<Response<Bytes>, ForwardError> {
        let _permit =
            inbox.forward_permits.try_acquire().map_err(|_| ForwardError::TooManyRequests)?;
        let tls_config = self.tls_config.get_or_try_init(|| self.load_tls_config()).await?.clone();
        let head = RequestHead {
            inbox_name: &inbox.name,
            method: &request.head.get_method(),
            target: &request.head.get_path(),
            headers: &request.head.list_headers(),
            body_size: request.body.get_size(),
        };
        let body = request.body.open_reader();
        let exchange = relay::send_request(url, tls_config, &head, body, self.max_body_bytes);
        let received =
            timeout(FORWARD_TIMEOUT, exchange).await.map_err(|_| ForwardError::TimedOut)??;
        if !received.is_body_complete {
            return Err(ForwardError::InvalidBody);
        }
        let mut response = Response::new(received.body.into());
        *response.status_mut() = received.status;
        *response.headers_mut() = received.headers;
        Ok(response)
    }

    async fn load_tls_config(&self) -> Result<Arc<ClientConfig>, ForwardError> {
        let ca_file = self.ca_file.clone();
        let task = tokio::task::spawn_blocking(move || {
            let config = tls::load_client_config(ca_file.as_deref());
            config.map(Arc::new).map_err(|error| ForwardError::TlsSetup(error.to_string()))
        });
        task.await.map_err(|error| ForwardError::TlsSetup(error.to_string()))?
    }
}
