//! Opens a byte stream to a server, for a proxy whose client logs in by itself.

use std::{io, sync::Arc};

use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpStream, UnixStream},
};
use tokio_postgres::config::SslNegotiation;
use tokio_rustls::TlsConnector;

use super::{target::Target, tls::TlsMode};

/// The length and the code of an SSLRequest.
const SSL_REQUEST: [u32; 2] = [8, 80_877_103];

pub trait PostgresStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> PostgresStream for T {}

/// A rejected login cannot be repeated here, so `allow` and `prefer` both use TLS if it is offered.
pub async fn open_stream(
    target: &Target,
    tls: Arc<ClientConfig>,
) -> io::Result<Box<dyn PostgresStream>> {
    let Target { host, port, .. } = target;
    let mut stream = match target.address {
        _ if target.is_unix_socket() => {
            return Ok(Box::new(UnixStream::connect(format!("{host}/.s.PGSQL.{port}")).await?));
        }
        Some(address) => TcpStream::connect((address, *port)).await?,
        None => TcpStream::connect((host.as_str(), *port)).await?,
    };
    stream.set_nodelay(true)?;
    let is_tls = match (target.tls_mode, target.driver_config.get_ssl_negotiation()) {
        (TlsMode::Disable, _) => false,
        (_, SslNegotiation::Direct) => true,
        _ => {
            stream.write_all(SSL_REQUEST.map(u32::to_be_bytes).as_flattened()).await?;
            stream.read_u8().await? == b'S'
        }
    };
    if is_tls {
        let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
        Ok(Box::new(TlsConnector::from(tls).connect(name, stream).await?))
    } else if target.tls_mode < TlsMode::Require {
        Ok(Box::new(stream))
    } else {
        Err(io::Error::other("the server does not offer TLS, which sslmode requires"))
    }
}
