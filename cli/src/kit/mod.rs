//! The library's API: a thin layer over the gRPC clients. The daemons do all evaluation.

mod builders;
mod checks;
mod client;
mod delivery;
mod destination;
mod error;
mod fire;
mod inbox;
mod matching;
mod producer;
mod sign;
mod submit_queue;
mod tenant;
mod verify;

use std::env;

use bytes::Bytes;
use hookproof_proto::v1::{self, trace_service_client::TraceServiceClient};
use hookproof_runtime::{Connection, Dial};

pub use self::{
    builders::{Retry, Step, shot, signing},
    checks::{CheckReport, CheckResult, Checks, audit, drill},
    client::{Client, ClientOptions},
    delivery::{Delivery, FindDelivery, NewDelivery},
    destination::Destination,
    error::{Error, Result},
    fire::Fire,
    inbox::{Events, Inbox, NewInbox},
    matching::{MatchEvents, Matcher, RequestExt},
    sign::Sign,
    tenant::{Endpoint, NewEndpoint, NewEvent, Published, Tenant},
    verify::Verify,
};
use self::{producer::Producer, submit_queue::QueueLimits};
use crate::client::embedded::{self, DaemonPair};

/// A sender, and a verifier that follows it. Dropping this stops the daemons that it started.
pub struct Hookproof {
    sender: Connection,
    verifier: Connection,
    producer: Producer,
    _embedded_daemons: Option<DaemonPair>,
}

impl Hookproof {
    /// Starts both daemons in this process, on free ports and with a temporary store.
    pub async fn start() -> Result<Self> {
        let daemons =
            DaemonPair::start(embedded::build_sender_config(), embedded::build_verifier_config())
                .await?;
        let joined =
            Self::join(daemons.sender.connection.clone(), daemons.verifier.connection.clone());
        Ok(Self { _embedded_daemons: Some(daemons), ..joined })
    }

    /// Uses daemons that are already running. The verifier must follow the sender.
    pub fn join(sender: Connection, verifier: Connection) -> Self {
        let limits = QueueLimits { timeout: None, max_queued_bytes: usize::MAX };
        let producer = Producer::new(sender.clone(), limits);
        Self { sender, verifier, producer, _embedded_daemons: None }
    }

    /// Joins the daemons that `HOOKPROOF_SENDER` and `HOOKPROOF_VERIFIER` name, as under
    /// `hookproof up -- cargo test`, and starts its own otherwise.
    pub async fn join_or_start() -> Result<Self> {
        let read_dial = |variable| {
            Some(Dial {
                address: env::var(variable).ok().filter(|address| !address.is_empty())?,
                token_file: env::var_os("HOOKPROOF_TOKEN_FILE").map(Into::into),
                ca_file: env::var_os("HOOKPROOF_CA_FILE").map(Into::into),
            })
        };
        match (read_dial("HOOKPROOF_SENDER"), read_dial("HOOKPROOF_VERIFIER")) {
            (Some(sender), Some(verifier)) => {
                Ok(Self::join(sender.connect()?, verifier.connect()?))
            }
            _ => Self::start().await,
        }
    }

    /// Creates an inbox that responds to each event with `script`. The last step repeats.
    pub fn inbox(&self, script: impl IntoIterator<Item = impl Into<Step>>) -> NewInbox {
        NewInbox::new(self.sender.clone(), self.verifier.clone(), builders::build_script(script))
    }

    /// Enqueues a webhook on the sender, for an inbox or a URL.
    pub fn send(&self, to: impl Into<Destination>, payload: impl Into<Bytes>) -> NewDelivery {
        NewDelivery::new(self.producer.clone(), to.into(), payload.into())
    }

    /// Sends each request once, exactly as specified, even if it is invalid. A reply has at most
    /// the first 4 KiB of its body.
    pub fn fire(
        &self,
        to: impl Into<Destination>,
        shots: impl IntoIterator<Item = v1::Shot>,
    ) -> Fire {
        Fire::new(self.sender.clone(), to.into(), shots.into_iter().collect())
    }

    /// Returns the tenant `name`. Tests that share daemons need different names.
    pub fn tenant(&self, name: impl Into<String>) -> Tenant {
        Tenant { name: name.into(), producer: self.producer.clone() }
    }

    /// Signs a request without sending it, so that a test can call its receiver directly.
    pub fn sign(&self, payload: impl Into<Bytes>, signing: v1::Signing) -> Sign {
        Sign::new(self.verifier.clone(), payload.into(), signing)
    }

    /// Returns the trace of a trace, delivery or event `id`, once `await_spans` have arrived.
    pub async fn trace(&self, id: &str, await_spans: &[&str]) -> Result<v1::GetTraceResponse> {
        let await_spans = await_spans.iter().map(ToString::to_string).collect();
        let request = v1::GetTraceRequest { id: id.into(), await_spans, ..Default::default() };
        let mut client = TraceServiceClient::new(self.verifier.transport());
        Ok(client.get_trace(request).await?.into_inner())
    }

    /// Returns the sender's connection, for the rest of its API.
    pub fn sender(&self) -> &Connection {
        &self.sender
    }

    /// Returns the verifier's connection, for the rest of its API.
    pub fn verifier(&self) -> &Connection {
        &self.verifier
    }
}
