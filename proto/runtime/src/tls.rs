//! TLS for servers and for clients, on rustls.

use std::{path::Path, sync::Arc};

use rustls::{
    ClientConfig, ConfigBuilder, RootCertStore, ServerConfig, WantsVerifier,
    client::danger::ServerCertVerifier,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio_rustls::TlsAcceptor;

use crate::{
    certificate_verifier::{CertificateVerifier, NameRule, TrustPolicy},
    error::Error,
};

/// Replaces hyper's limit of 100 headers in a response.
const MAX_RESPONSE_HEADERS: usize = 2000;

/// Libraries that build their own TLS clients look for a process-wide provider.
pub fn install_provider() {
    // This fails only when one is installed already.
    let _ = default_provider().install_default();
}

pub fn read_certificates(
    role: &'static str,
    path: &Path,
) -> Result<Vec<CertificateDer<'static>>, Error> {
    let certificates = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .map_err(|error| Error::file(role, path, error))?;
    if certificates.is_empty() {
        return Err(Error::file(role, path, "it holds no PEM certificate"));
    }
    Ok(certificates)
}

/// Offers HTTP/2 and HTTP/1.1.
pub fn build_acceptor(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<TlsAcceptor, rustls::Error> {
    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

pub fn load_acceptor(cert: &Path, key: &Path) -> Result<TlsAcceptor, Error> {
    let chain = read_certificates("a TLS certificate", cert)?;
    let to_key_error = |cause: String| Error::file("a TLS key", key, cause);
    let key = PrivateKeyDer::from_pem_file(key).map_err(|error| to_key_error(error.to_string()))?;
    build_acceptor(chain, key).map_err(|error| to_key_error(error.to_string()))
}

/// Trusts the system's roots, Mozilla's (a bare container has none) and `ca_file`.
/// Reading the system's roots takes milliseconds, so call this once and only when needed.
pub fn load_client_config(ca_file: Option<&Path>) -> Result<ClientConfig, Error> {
    let mut roots: RootCertStore = webpki_roots::TLS_SERVER_ROOTS.iter().cloned().collect();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let builder = match ca_file {
        Some(path) => configure_client()
            .dangerous()
            .with_custom_certificate_verifier(load_verifier(roots, path)?),
        None => configure_client().with_root_certificates(roots),
    };
    Ok(builder.with_no_client_auth())
}

/// Trusts `roots` and the certificates in `ca_file`, which may include a server's own.
pub fn load_verifier(
    mut roots: RootCertStore,
    ca_file: &Path,
) -> Result<Arc<dyn ServerCertVerifier>, Error> {
    let to_file_error = |cause: String| Error::file("a CA file", ca_file, cause);
    let private_roots = read_certificates("a CA file", ca_file)?;
    for certificate in &private_roots {
        roots.add(certificate.clone()).map_err(|error| to_file_error(error.to_string()))?;
    }
    let policy = TrustPolicy::new(roots, &private_roots, Vec::new(), Some(NameRule::Curl))
        .map_err(|error| to_file_error(error.to_string()))?;
    Ok(Arc::new(CertificateVerifier::new(Some(policy))))
}

/// Trusts no certificate. A client that uses only plain HTTP avoids the cost of reading roots.
pub fn build_rootless_config() -> ClientConfig {
    configure_client().with_root_certificates(RootCertStore::empty()).with_no_client_auth()
}

fn configure_client() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("the provider supports the default versions")
}

/// Configures an HTTP client that follows no redirect, ignores proxy variables and never
/// retries, so that one call sends exactly one request to the given URL. It tolerates the invalid
/// response headers that real servers send, and leaves the timeout to its caller.
pub fn configure_http_client(config: ClientConfig) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder()
        .tls_backend_preconfigured(config)
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .no_proxy()
        .http1_allow_obsolete_multiline_headers_in_responses(true)
        .http1_allow_spaces_after_header_name_in_responses(true)
        .http1_ignore_invalid_headers_in_responses(true)
        .http1_max_headers(MAX_RESPONSE_HEADERS);
    // By default, an upload fails once the server has read nothing for 30 seconds.
    #[cfg(target_os = "linux")]
    let builder = builder.tcp_user_timeout(None);
    builder
}
