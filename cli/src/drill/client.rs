//! Sends requests to the receiver.

use std::net::IpAddr;

use anyhow::Context;
use bytes::Bytes;
use hookproof_proto::{ValidationError, v1};
use hookproof_sender::{Config, Network, RawClient};
use tokio::{
    net::lookup_host,
    runtime::{Builder, Runtime},
    task::JoinSet,
};
use url::{Host, Url};

use super::file::Drill;

/// A `RawClient` on its own thread. The checks' thread blocks while it spawns a hook, which would
/// inflate response times, and separate requests that must complete simultaneously.
pub struct ReceiverClient {
    pub raw_client: RawClient,
    /// `None` only during `drop`.
    runtime: Option<Runtime>,
}

impl ReceiverClient {
    pub async fn new(drill: &Drill) -> anyhow::Result<Self> {
        let config = Config {
            allow_net: resolve_allowed_networks(&drill.get_sample_url()).await?,
            ca_file: drill.ca_file.clone(),
            ..Config::default()
        };
        let raw_client = RawClient::new(&config)?;
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Self { raw_client, runtime: Some(runtime) })
    }

    /// Also returns each request as it was sent. Dropping the future cancels the requests and closes
    /// their connections.
    pub async fn fire(
        &self,
        request: v1::FireRequest,
    ) -> Result<(v1::FireResponse, Vec<Bytes>), ValidationError> {
        let runtime = self.runtime.as_ref().expect("the runtime exists until drop");
        let raw_client = self.raw_client.clone();
        let mut tasks = JoinSet::new();
        tasks.spawn_on(async move { raw_client.fire_and_record(request).await }, runtime.handle());
        tasks.join_all().await.remove(0)
    }
}

impl Drop for ReceiverClient {
    /// A plain drop of a runtime blocks, and so panics inside async code.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Returns the addresses of the host in `url`: the only non-public ones that a drill may reach.
async fn resolve_allowed_networks(url: &Url) -> anyhow::Result<Vec<Network>> {
    Ok(match url.host().context("the url has no host")? {
        Host::Ipv4(address) => vec![IpAddr::from(address).into()],
        Host::Ipv6(address) => vec![IpAddr::from(address).into()],
        Host::Domain(name) => lookup_host((name, 0))
            .await
            .with_context(|| format!("cannot resolve the receiver's host {name}"))?
            .map(|address| address.ip().into())
            .collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_exact_address_in_the_url_is_allowed() {
        for (url, expected_range) in [
            ("http://127.0.0.1/hook", "127.0.0.1/32"),
            ("http://10.1.2.3/hook", "10.1.2.3/32"),
            ("http://[::1]/hook", "::1/128"),
        ] {
            let networks = resolve_allowed_networks(&url.parse().unwrap()).await.unwrap();
            assert_eq!(networks, [expected_range.parse().unwrap()]);
        }
    }
}
