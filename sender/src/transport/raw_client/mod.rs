//! The client behind Fire. It writes requests directly to the socket, because an HTTP library
//! would correct invalid requests and could not withhold the last byte.

mod request;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use hookproof_proto::{
    ValidationError,
    limits::MAX_RESPONSE_BYTES,
    signing::RequestChanges,
    time,
    v1::{self, fire_response},
};
use hookproof_runtime::Error;
use http::HeaderMap;
use prost::Message;
use tokio::{sync::Barrier, time::timeout_at};

use self::request::{RawRequest, RawRequestBatch};
use super::{
    connection::Connection, connector::Connector, deadline::Deadline, error::TransportError,
    response::truncate_reply,
};
use crate::config::{Config, Limits};

/// How long a request waits for the others of a `together` batch. Without a limit, a receiver
/// that accepts one connection at a time would block the batch forever.
const BARRIER_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause after each piece of a split body, so that the receiver reads the pieces separately.
const SPLIT_PAUSE: Duration = Duration::from_millis(20);

/// Sends webhook requests exactly as described, valid or not, once each.
///
/// This is the implementation of the `Fire` RPC. It needs a Tokio runtime, but no store and no
/// running sender. Clones share their settings.
///
/// ```no_run
/// use hookproof_proto::v1::{FireRequest, Shot};
/// use hookproof_sender::{Config, Network, RawClient};
///
/// # async fn run_example(url: String) -> Result<(), Box<dyn std::error::Error>> {
/// let client = RawClient::new(&Config { allow_net: vec![Network::Loopback], ..Config::default() })?;
/// let shots = vec![Shot { payload: "{}".into(), ..Shot::default() }];
/// let response = client.fire(FireRequest { url, shots, ..FireRequest::default() }).await?;
/// println!("{:?}", response.results[0].reply);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct RawClient {
    connector: Arc<Connector>,
    limits: Limits,
}

/// A connection, and the bytes of its request that have not been written yet.
struct PendingRequest {
    connection: Connection,
    unsent_bytes: Bytes,
}

impl RawClient {
    /// Uses only `allow_net`, `ca_file`, `name_server`, `proxy` and `limits` of `config`. Fails if the CA file
    /// or the proxy URL is invalid.
    pub fn new(config: &Config) -> Result<Self, Error> {
        Ok(Self::from_connector(Arc::new(Connector::new(config)?), config.limits))
    }

    pub(super) fn from_connector(connector: Arc<Connector>, limits: Limits) -> Self {
        Self { connector, limits }
    }

    /// Sends the shots of `request`, and returns one result for each, in the same order.
    ///
    /// If `request` is invalid or exceeds a limit, nothing is sent. A blocked address, a network
    /// error or a timeout is not an `Err`: it is the `failure` in that shot's reply.
    pub async fn fire(
        &self,
        request: v1::FireRequest,
    ) -> Result<v1::FireResponse, ValidationError> {
        Ok(self.send_batch(request, false).await?.0)
    }

    /// Like [`Self::fire`], but also returns the encoded request of each shot. It is empty if the
    /// shot did not connect.
    pub async fn fire_and_record(
        &self,
        request: v1::FireRequest,
    ) -> Result<(v1::FireResponse, Vec<Bytes>), ValidationError> {
        self.send_batch(request, true).await
    }

    /// Without `is_recorded`, each encoded request is freed as soon as it is written.
    async fn send_batch(
        &self,
        request: v1::FireRequest,
        is_recorded: bool,
    ) -> Result<(v1::FireResponse, Vec<Bytes>), ValidationError> {
        let batch = RawRequestBatch::new(request, &self.limits)?;
        let mut results = Vec::new();
        if batch.is_simultaneous {
            let barrier = Barrier::new(batch.requests.len());
            let send =
                |request| self.send_request(request, batch.timeout, Some(&barrier), is_recorded);
            results = join_all(batch.requests.iter().map(send)).await;
        } else {
            for request in &batch.requests {
                results.push(self.send_request(request, batch.timeout, None, is_recorded).await);
            }
        }
        let (mut results, encoded_requests): (Vec<_>, _) = results.into_iter().unzip();
        truncate_results(&mut results);
        Ok((v1::FireResponse { results }, encoded_requests))
    }

    /// Signs the shots of `request` as [`Self::fire`] does, and sends nothing. The headers are
    /// those from before a shot's `set_headers` and `remove_headers` are applied.
    pub fn sign_shots(
        &self,
        request: v1::FireRequest,
    ) -> Result<Vec<(HeaderMap, RequestChanges)>, ValidationError> {
        let batch = RawRequestBatch::new(request, &self.limits)?;
        batch.requests.iter().map(RawRequest::sign_shot).collect()
    }

    /// With a `barrier`, withholds the last byte until every request of the batch is ready and
    /// `start_delay` has passed, and measures `timeout` and the duration from that moment.
    async fn send_request(
        &self,
        request: &RawRequest,
        timeout: Duration,
        barrier: Option<&Barrier>,
        is_recorded: bool,
    ) -> (fire_response::Result, Bytes) {
        if barrier.is_none() {
            wait_for_start_delay(request).await;
        }
        let mut started = Instant::now();
        let deadline = Deadline::new(started, timeout);
        let mut encoded = Bytes::new();
        let recording = is_recorded.then_some(&mut encoded);
        let pending = self.start_request(request, barrier.is_some(), deadline, recording).await;
        if let Some(barrier) = barrier {
            let _ = tokio::time::timeout(BARRIER_TIMEOUT, barrier.wait()).await;
            if pending.is_ok() {
                wait_for_start_delay(request).await;
                started = Instant::now();
            }
        }
        let reply = match pending {
            Ok(pending) => pending.complete_request(request, Deadline::new(started, timeout)).await,
            Err(error) => Err(error),
        };
        let result = fire_response::Result {
            reply: Some(reply.unwrap_or_else(v1::Reply::from)),
            duration: Some(time::to_proto(started.elapsed())),
        };
        (result, encoded)
    }

    /// Connects, signs, and writes all pieces of a split body except the last. With
    /// `is_simultaneous`, writes all bytes except the last. `recording` receives the whole request.
    async fn start_request(
        &self,
        request: &RawRequest,
        is_simultaneous: bool,
        deadline: Deadline,
        recording: Option<&mut Bytes>,
    ) -> Result<PendingRequest, TransportError> {
        let open = self.connector.open_connection(request.get_url());
        let mut connection = timeout_at(deadline.expires_at, open)
            .await
            .map_err(|_| deadline.to_timeout_error())??;
        let mut unsent_bytes = request.sign_and_encode(self.connector.proxy.as_ref())?;
        if let Some(recording) = recording {
            *recording = unsent_bytes.clone();
        }
        for remainder in request.list_split_remainders() {
            let piece = unsent_bytes.split_to(unsent_bytes.len().saturating_sub(remainder));
            connection.write_request(piece, deadline).await?;
            tokio::time::sleep(SPLIT_PAUSE).await;
        }
        if is_simultaneous {
            let prefix = unsent_bytes.split_to(unsent_bytes.len() - 1);
            connection.write_request(prefix, deadline).await?;
        }
        Ok(PendingRequest { connection, unsent_bytes })
    }
}

impl PendingRequest {
    async fn complete_request(
        self,
        request: &RawRequest,
        deadline: Deadline,
    ) -> Result<v1::Reply, TransportError> {
        let Self { mut connection, unsent_bytes } = self;
        connection.write_request(unsent_bytes, deadline).await?;
        if request.is_abandoned() && !connection.is_request_truncated() {
            timeout_at(deadline.expires_at, connection.shut_down())
                .await
                .map_err(|_| deadline.to_timeout_error())?;
            let detail = "abandoned: the request was sent, and the response was not read".into();
            return Ok(v1::Reply { detail, ..Default::default() });
        }
        connection.read_response(deadline).await
    }
}

async fn wait_for_start_delay(request: &RawRequest) {
    // Even a sleep of zero waits for the timer's next tick, which would spread out a batch.
    if !request.start_delay.is_zero() {
        tokio::time::sleep(request.start_delay).await;
    }
}

/// Gives each reply an equal share of `MAX_RESPONSE_BYTES` if together they exceed it.
fn truncate_results(results: &mut [fire_response::Result]) {
    let total_bytes: usize = results.iter().map(Message::encoded_len).sum();
    if total_bytes <= MAX_RESPONSE_BYTES {
        return;
    }
    let max_reply_bytes = MAX_RESPONSE_BYTES / results.len();
    for reply in results.iter_mut().flat_map(|result| &mut result.reply) {
        truncate_reply(reply, max_reply_bytes);
    }
}

#[cfg(test)]
mod tests {
    use hookproof_proto::v1::Failure;
    use tokio::{io::AsyncWriteExt, net::TcpListener};

    use super::*;
    use crate::transport::address_filter::Network;

    /// Fires one request at a listener that writes `response` and keeps the connection open.
    async fn fire_at_listener(allow_net: Vec<Network>, response: &'static str) -> v1::Reply {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            let (mut socket, _) = listener.accept().await.unwrap();
            socket.write_all(response.as_bytes()).await.unwrap();
            std::future::pending::<()>().await;
        });
        let client = RawClient::new(&Config { allow_net, ..Config::default() }).unwrap();
        let request =
            v1::FireRequest { url, shots: vec![v1::Shot::default()], ..Default::default() };
        client.fire(request).await.unwrap().results.remove(0).reply.unwrap()
    }

    #[tokio::test]
    async fn loopback_is_blocked_unless_it_is_allowed() {
        let response = "HTTP/1.1 204 No Content\r\n\r\n";
        assert_eq!(fire_at_listener(vec![], response).await.failure(), Failure::Blocked);
        assert_eq!(fire_at_listener(vec![Network::Loopback], response).await.status, 204);
    }

    #[tokio::test]
    async fn a_stalled_body_is_recorded_in_part_with_its_status() {
        let response = "HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nabc";
        let reply = fire_at_listener(vec![Network::Loopback], response).await;
        assert_eq!((reply.status, &reply.body[..]), (200, &b"abc"[..]));
    }
}
