//! Sends one attempt of a delivery: signs it, checks the address, posts it and reads the response.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bytes::Buf;
use hookproof_proto::{Policy, ValidationError, limits::KIB, retry_after, v1};
use hookproof_runtime::Error;
use parking_lot::Mutex;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout, timeout_at},
};
use url::{Position, Url};

use super::{
    address_filter::BlockedAddress,
    attempt_request::{AttemptName, EncodedRequest},
    connection::Connection,
    connection_pool::ConnectionPool,
    connector::Connector,
    deadline::Deadline,
    error::TransportError,
    raw_client::RawClient,
};
use crate::{
    config::Config,
    domain::scheduler::{MAX_SMALL_ATTEMPT_BYTES, ReleasedPayload},
    parsed_config::ConfigCache,
    repository::{AttemptCompletion, ClaimedAttempt, SendResult},
    telemetry::derive_attempt_context,
};

/// A larger payload is signed on a blocking thread, because hashing it would delay the other
/// attempts on the async thread.
const MAX_INLINE_SIGNING_BYTES: usize = 256 * KIB;
/// How long the registration of an endpoint waits for its host to resolve.
const REGISTRATION_DNS_TIMEOUT: Duration = Duration::from_secs(2);
/// How often expired idle connections are closed.
const POOL_SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct Transport {
    pub config_cache: ConfigCache,
    pub raw_client: RawClient,
    connector: Arc<Connector>,
    pool: Mutex<ConnectionPool<Connection>>,
}

impl Transport {
    pub fn new(config: &Config, max_idle_connections: usize) -> Result<Self, Error> {
        let connector = Arc::new(Connector::new(config)?);
        Ok(Self {
            config_cache: ConfigCache::default(),
            raw_client: RawClient::from_connector(connector.clone(), config.limits),
            connector,
            pool: Mutex::new(ConnectionPool::new(max_idle_connections)),
        })
    }

    /// A stored configuration that this version cannot parse fails the attempts of its own
    /// deliveries, and affects no other delivery. `release_payload` is called when a large payload
    /// has been uploaded and freed.
    pub async fn send_attempt(
        &self,
        attempt: ClaimedAttempt,
        release_payload: impl FnOnce(ReleasedPayload),
    ) -> AttemptCompletion {
        let ClaimedAttempt { id, number, run, mut slot, spec, payload, endpoint_config, .. } =
            attempt;
        // The policy is always the delivery's own. The URL, headers and secrets are the
        // endpoint's current ones, if the delivery belongs to an endpoint.
        let (policy, target_config) = {
            let delivery_config = self.config_cache.get_or_parse(&spec.config);
            let policy = delivery_config.as_ref().map(|config| config.policy.clone());
            let target_config =
                endpoint_config.map(|encoded| self.config_cache.get_or_parse(&encoded));
            (
                policy.unwrap_or_else(|_| build_default_policy()),
                target_config.unwrap_or(delivery_config),
            )
        };
        let url_scope = target_config.as_ref().ok().map(|config| config.scope);
        let span_context = derive_attempt_context(&spec, id, run, number);
        let payload_size = payload.len();
        let (connector, signed_spec) = (self.connector.clone(), spec.clone());
        let build_request = move || {
            let attempt = AttemptName { event_id: &signed_spec.event_id, number, span_context };
            EncodedRequest::new(&*target_config?, attempt, payload, connector.proxy.as_ref())
        };
        let request = if payload_size > MAX_INLINE_SIGNING_BYTES {
            let result = spawn_blocking(build_request).await;
            result.unwrap_or_else(|error| Err(ValidationError::new("signing", error)))
        } else {
            build_request()
        };

        let started = Instant::now();
        let deadline = Deadline::new(started, policy.attempt_timeout);
        let on_upload_end = || {
            if payload_size > MAX_SMALL_ATTEMPT_BYTES {
                release_payload(slot.release_payload(payload_size));
            }
        };
        let reply = match request {
            Ok(request) => self.post_request(request, deadline, on_upload_end).await,
            Err(error) => Err(error.into()),
        };
        let reply = reply.unwrap_or_else(v1::Reply::from);
        let retry_after = retry_after::parse_headers(&reply.headers, SystemTime::now());
        let result = SendResult { started, ended: Instant::now(), reply, retry_after };
        AttemptCompletion { id, number, slot, spec, policy, url_scope, result }
    }

    async fn post_request(
        &self,
        EncodedRequest { url, head, body, closes_connection }: EncodedRequest,
        deadline: Deadline,
        on_upload_end: impl FnOnce(),
    ) -> Result<v1::Reply, TransportError> {
        let origin = &url[..Position::AfterPort];
        let mut connection = timeout_at(deadline.expires_at, self.acquire_connection(&url, origin))
            .await
            .map_err(|_| deadline.to_timeout_error())??;
        connection.write_request(Buf::chain(head, body), deadline).await?;
        on_upload_end();
        let reply = connection.read_response(deadline).await?;
        if connection.is_reusable() && !closes_connection {
            self.pool.lock().put_connection(origin, connection, Instant::now());
        }
        Ok(reply)
    }

    /// The futures of the rare branches are boxed, so that they do not enlarge every attempt's.
    async fn acquire_connection(
        &self,
        url: &Url,
        origin: &str,
    ) -> Result<Connection, TransportError> {
        let Some(mut connection) = self.take_idle_connection(origin) else {
            return Box::pin(self.connector.open_connection(url)).await;
        };
        if self.connector.proxy.is_some() {
            // A proxy can resolve the host again for each request on one connection.
            Box::pin(self.connector.check_proxied_destination(url)).await?;
            if connection.is_stale() {
                return Box::pin(self.connector.open_connection(url)).await;
            }
        }
        Ok(connection)
    }

    fn take_idle_connection(&self, origin: &str) -> Option<Connection> {
        loop {
            let mut connection = self.pool.lock().take_connection(origin, Instant::now())?;
            if !connection.is_stale() {
                return Some(connection);
            }
        }
    }

    /// Runs until its task is dropped.
    pub async fn close_expired_connections(self: Arc<Self>) {
        loop {
            sleep(POOL_SWEEP_INTERVAL).await;
            let expired = self.pool.lock().remove_expired(Instant::now());
            drop(expired);
        }
    }

    /// Checks the `url` of an endpoint that is being registered. A host name that does not
    /// resolve yet is accepted.
    pub async fn check_destination(&self, url: &Url) -> Result<(), BlockedAddress> {
        if let Ok(Ok(addresses)) =
            timeout(REGISTRATION_DNS_TIMEOUT, self.connector.resolver.resolve_host(url)).await
        {
            self.connector.address_filter.retain_allowed(addresses)?;
        }
        Ok(())
    }
}

fn build_default_policy() -> Arc<Policy> {
    Policy::new(&v1::RetryPolicy::default()).expect("the defaults are valid").into()
}
