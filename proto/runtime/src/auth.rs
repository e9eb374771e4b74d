//! The bearer token and TLS settings of a daemon's authenticated ports.

use std::{fs, net::SocketAddr, path::Path, sync::Arc};

use http::{HeaderMap, header::AUTHORIZATION};
use subtle::ConstantTimeEq;
use tokio_rustls::TlsAcceptor;

use crate::{error::Error, flags::DaemonFlags, listener::Listener, tls};

#[derive(Clone)]
pub struct Auth {
    token: Option<Arc<str>>,
    tls: Option<TlsAcceptor>,
}

/// Reads a secret from a file, without the byte order mark and newline that editors add.
pub fn read_secret(role: &'static str, path: &Path) -> Result<String, Error> {
    let text = fs::read_to_string(path).map_err(|error| Error::file(role, path, error))?;
    let secret = text.trim_start_matches('\u{feff}').trim();
    if secret.is_empty() || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::file(role, path, "it must hold one line of ASCII with no spaces"));
    }
    Ok(secret.to_owned())
}

impl Auth {
    pub fn new(flags: &DaemonFlags) -> Result<Self, Error> {
        let token = flags.token_file.as_deref().map(|path| read_secret("a token file", path));
        let tls = flags.tls_cert.as_deref().zip(flags.tls_key.as_deref());
        Ok(Self {
            token: token.transpose()?.map(Arc::from),
            tls: tls.map(|(cert, key)| tls::load_acceptor(cert, key)).transpose()?,
        })
    }

    /// Binds an authenticated port. Fails for a non-loopback `address` if there is no token.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener, Error> {
        if self.token.is_none() && !address.ip().to_canonical().is_loopback() {
            return Err(Error::TokenRequired { address });
        }
        Listener::bind(address, self.tls.clone())
    }

    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    pub fn accepts_token(&self, given: &[u8]) -> bool {
        self.token.as_ref().is_none_or(|token| token.as_bytes().ct_eq(given).into())
    }

    /// Whether a request carries the token as `authorization: Bearer …`, or none is needed.
    pub fn is_authorized(&self, headers: &HeaderMap) -> bool {
        let bearer = headers
            .get(AUTHORIZATION)
            .and_then(|value| value.as_bytes().split_at_checked("bearer ".len()))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        self.accepts_token(bearer.map_or(b"", |(_, token)| token))
    }
}
