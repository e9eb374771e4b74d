//! Opens outbound connections: TCP to an allowed address, then optionally a proxy tunnel and TLS.

use std::{
    convert::Infallible,
    future, io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use hookproof_proto::{headers::parse_url, limits::MAX_HEADER_BYTES, v1::Failure};
use hookproof_runtime::{Error, tls};
use http::Uri;
use hyper_util::client::legacy::connect::{HttpConnector, dns::Name};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsConnector;
use tower::{ServiceExt, service_fn};
use url::Url;

use super::{
    address_filter::{AddressFilter, BlockedAddress},
    connection::{Connection, Socket},
    dns::Resolver,
    error::TransportError,
    request_encoder::encode_connect_request,
};
use crate::config::Config;

/// Probes keep a NAT mapping alive while a slow receiver prepares its response.
const TCP_KEEPALIVE_TIME: Duration = Duration::from_mins(1);
#[cfg(target_os = "linux")]
const MAX_UNSENT_BYTES: u32 = 128 * 1024;
/// The encrypted bytes that a connection holds while its socket is full: one record.
const MAX_TLS_BUFFER_BYTES: usize = 16 * 1024;

pub struct Connector {
    pub address_filter: AddressFilter,
    pub proxy: Option<Url>,
    pub resolver: Resolver,
    /// Without `--ca-file` this is loaded on first use, because reading the system's root
    /// certificates would slow every start.
    tls_config: OnceLock<Arc<ClientConfig>>,
}

impl Connector {
    pub fn new(config: &Config) -> Result<Self, Error> {
        let proxy = match &config.proxy {
            Some(url) => Some(parse_url("--proxy", url).map_err(Error::daemon)?),
            None => None,
        };
        let tls_config = match &config.ca_file {
            Some(path) => OnceLock::from(Arc::new(tls::load_client_config(Some(path))?)),
            None => OnceLock::new(),
        };
        let address_filter = AddressFilter::new(config.allow_net.clone());
        let resolver = Resolver::new(config.name_server.clone());
        Ok(Self { address_filter, proxy, resolver, tls_config })
    }

    /// Connects to the host of `url`, if the address filter allows it.
    pub async fn open_connection(&self, url: &Url) -> Result<Connection, TransportError> {
        let socket = match &self.proxy {
            Some(proxy) => self.connect_through_proxy(url, proxy).await?,
            None => {
                let addresses =
                    self.address_filter.retain_allowed(self.resolver.resolve_host(url).await?)?;
                connect_tcp(url, addresses).await?
            }
        };
        Ok(Connection::new(self.negotiate_tls(socket, url).await?))
    }

    /// The proxy chooses the address, so every address of the host must be allowed. A name that
    /// does not resolve here is accepted: networks that need a proxy often have no external DNS.
    pub async fn check_proxied_destination(&self, url: &Url) -> Result<(), BlockedAddress> {
        for address in self.resolver.resolve_host(url).await.unwrap_or_default() {
            self.address_filter.check_address(address)?;
        }
        Ok(())
    }

    async fn connect_through_proxy(
        &self,
        url: &Url,
        proxy: &Url,
    ) -> Result<Box<dyn Socket>, TransportError> {
        self.check_proxied_destination(url).await?;
        let socket = connect_tcp(proxy, self.resolver.resolve_host(proxy).await?).await?;
        let mut socket = self.negotiate_tls(socket, proxy).await?;
        if url.scheme() == "https" {
            open_tunnel(&mut socket, url, proxy)
                .await
                .map_err(|error| TransportError::from_error(&error, Failure::Connect))?;
        }
        Ok(socket)
    }

    /// Wraps `socket` in TLS if `url` is https.
    async fn negotiate_tls(
        &self,
        socket: Box<dyn Socket>,
        url: &Url,
    ) -> Result<Box<dyn Socket>, TransportError> {
        if url.scheme() != "https" {
            return Ok(socket);
        }
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let server_name =
            ServerName::try_from(host).map_err(|error| TransportError::new(Failure::Tls, error))?;
        let load_default_config =
            || Arc::new(tls::load_client_config(None).expect("only a CA file can fail to load"));
        let socket = TlsConnector::from(self.tls_config.get_or_init(load_default_config).clone())
            .connect_with(server_name, socket, |tls| {
                tls.set_buffer_limit(Some(MAX_TLS_BUFFER_BYTES))
            })
            .await
            .map_err(|error| TransportError::from_error(&error, Failure::Connect))?;
        Ok(Box::new(socket))
    }
}

/// Connects to the port of `url` at one of `addresses`. The host is not resolved again, so the
/// address that was checked is the one in use. An unresponsive IPv6 address falls back to IPv4.
async fn connect_tcp(url: &Url, addresses: Vec<IpAddr>) -> Result<Box<dyn Socket>, TransportError> {
    let origin = Uri::try_from(url.origin().ascii_serialization())
        .map_err(|error| TransportError::new(Failure::Connect, error))?;
    let resolver = service_fn(move |_: Name| {
        let addresses = addresses.clone().into_iter();
        future::ready(Ok::<_, Infallible>(addresses.map(to_socket_address as fn(_) -> _)))
    });
    let mut connector = HttpConnector::new_with_resolver(resolver);
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_keepalive(Some(TCP_KEEPALIVE_TIME));
    match connector.oneshot(origin).await {
        Ok(socket) => {
            let socket = socket.into_inner();
            // Otherwise the kernel would hold megabytes for each receiver that does not read.
            #[cfg(target_os = "linux")]
            let _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(MAX_UNSENT_BYTES);
            Ok(Box::new(socket))
        }
        Err(error) => Err(TransportError::from_error(&error, Failure::Connect)),
    }
}

/// `HttpConnector` replaces port 0 with the port of the URL.
fn to_socket_address(address: IpAddr) -> SocketAddr {
    SocketAddr::new(address, 0)
}

async fn open_tunnel(socket: &mut Box<dyn Socket>, url: &Url, proxy: &Url) -> io::Result<()> {
    socket.write_all(&encode_connect_request(url, proxy)).await?;
    socket.flush().await?;
    // The head is read one byte at a time, so that no tunnelled byte is consumed.
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_HEADER_BYTES {
        head.push(socket.read_u8().await?);
    }
    match head.get("HTTP/1.1 ".len().."HTTP/1.1 200".len()).unwrap_or_default() {
        [b'2', ..] => Ok(()),
        status => Err(io::Error::other(format!(
            "the proxy refused to open a tunnel, with status {}",
            status.escape_ascii()
        ))),
    }
}
