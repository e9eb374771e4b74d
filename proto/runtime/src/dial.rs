//! Connects to a daemon, with its token and TLS.

use std::{path::PathBuf, time::Duration};

use hookproof_proto::v1::{
    endpoint_service_client::EndpointServiceClient, producer_service_client::ProducerServiceClient,
    sender_service_client::SenderServiceClient, verifier_service_client::VerifierServiceClient,
};
use rustls::RootCertStore;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, ClientTlsConfig, Endpoint},
};

use crate::{auth::read_secret, error::Error, tls};

/// Clients set no practical limit, because a response can contain a full payload.
pub const MAX_DECODED_RESPONSE_BYTES: usize = i32::MAX as usize;

pub type Transport = InterceptedService<Channel, Token>;
pub type SenderClient = SenderServiceClient<Transport>;
pub type EndpointClient = EndpointServiceClient<Transport>;
pub type ProducerClient = ProducerServiceClient<Transport>;
pub type VerifierClient = VerifierServiceClient<Transport>;

/// A daemon's address and credentials.
#[derive(Debug, Clone, Default)]
pub struct Dial {
    /// `HOST:PORT`, or a URL. TLS is used for `https://`, or when `ca_file` is set.
    pub address: String,
    pub token_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
}

/// Connects on first use, and again whenever the connection is lost.
#[derive(Clone)]
pub struct Connection(Transport);

#[derive(Clone)]
pub struct Token(Option<AsciiMetadataValue>);

impl Dial {
    /// A daemon with no token and no TLS.
    pub fn plain(address: impl ToString) -> Self {
        Self { address: address.to_string(), ..Self::default() }
    }

    /// Must be called inside a tokio runtime.
    pub fn connect(&self) -> Result<Connection, Error> {
        let to_address_error = |_| Error::Address { address: self.address.clone() };
        let url = match (self.address.contains("://"), &self.ca_file) {
            (true, _) => self.address.clone(),
            (false, Some(_)) => format!("https://{}", self.address),
            (false, None) => format!("http://{}", self.address),
        };
        let mut endpoint = Endpoint::from_shared(url)
            .map_err(to_address_error)?
            .connect_timeout(Duration::from_secs(5))
            .http2_keep_alive_interval(Duration::from_secs(30));
        if endpoint.uri().scheme_str() == Some("https") {
            endpoint = self.configure_tls(endpoint)?;
        }
        let token = match &self.token_file {
            Some(path) => format!("Bearer {}", read_secret("a token file", path)?).parse().ok(),
            None => None,
        };
        Ok(Connection(InterceptedService::new(endpoint.connect_lazy(), Token(token))))
    }

    fn configure_tls(&self, endpoint: Endpoint) -> Result<Endpoint, Error> {
        tls::install_provider();
        let result = match &self.ca_file {
            Some(path) => {
                let verifier = tls::load_verifier(RootCertStore::empty(), path)?;
                endpoint.tls_config_with_verifier(ClientTlsConfig::new(), verifier)
            }
            None => endpoint.tls_config(ClientTlsConfig::new().with_enabled_roots()),
        };
        result.map_err(|_| Error::Address { address: self.address.clone() })
    }
}

impl Connection {
    /// Returns the channel, for the client of any other service, such as health.
    pub fn transport(&self) -> Transport {
        self.0.clone()
    }

    pub fn sender(&self) -> SenderClient {
        SenderClient::new(self.transport()).max_decoding_message_size(MAX_DECODED_RESPONSE_BYTES)
    }

    pub fn endpoints(&self) -> EndpointClient {
        EndpointClient::new(self.transport()).max_decoding_message_size(MAX_DECODED_RESPONSE_BYTES)
    }

    pub fn producer(&self) -> ProducerClient {
        ProducerClient::new(self.transport()).max_decoding_message_size(MAX_DECODED_RESPONSE_BYTES)
    }

    pub fn verifier(&self) -> VerifierClient {
        VerifierClient::new(self.transport()).max_decoding_message_size(MAX_DECODED_RESPONSE_BYTES)
    }
}

impl Interceptor for Token {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert("authorization", token.clone());
        }
        Ok(request)
    }
}
