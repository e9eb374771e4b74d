//! TLS for the webhook port, with a configured certificate or a generated one.

use std::{
    fs,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use hookproof_runtime::{Error, tls};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, date_time_ymd,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;
use url::Url;

use crate::config::Config;

const DAY: Duration = Duration::from_hours(24);

struct GeneratedCertificate {
    ca_pem: String,
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
}

/// Returns `None` if no flag enables TLS on the webhook port.
pub fn build_tls_acceptor(
    config: &Config,
    public_url: Option<&Url>,
) -> Result<Option<TlsAcceptor>, Error> {
    if let (Some(cert_file), Some(key_file)) = (&config.http_tls_cert, &config.http_tls_key) {
        return tls::load_acceptor(cert_file, key_file).map(Some);
    }
    let Some(ca_file) = &config.http_tls_self_signed else { return Ok(None) };
    let mut host_names = ["localhost", "127.0.0.1", "::1"].map(String::from).to_vec();
    host_names.push(config.http_listen.ip().to_string());
    if let Some(host) = public_url.and_then(Url::host_str) {
        host_names.push(host.trim_matches(['[', ']']).into());
    }
    let GeneratedCertificate { ca_pem, certificate, key } =
        generate_certificate(host_names).map_err(Error::daemon)?;
    fs::write(ca_file, ca_pem)
        .map_err(|error| Error::file("the file for the CA", ca_file, error))?;
    tls::build_acceptor(vec![certificate], key).map(Some).map_err(Error::daemon)
}

/// Issues a certificate under a new CA. The CA's key is discarded, so a client that trusts the CA
/// trusts only this certificate.
fn generate_certificate(host_names: Vec<String>) -> Result<GeneratedCertificate, rcgen::Error> {
    let mut ca_params = build_params(Vec::new(), "Hookproof verifier CA")?;
    ca_params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca_params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(ca_params, KeyPair::generate()?)?;

    let mut leaf_params = build_params(host_names, "Hookproof verifier")?;
    leaf_params.use_authority_key_identifier_extension = true;
    leaf_params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = KeyPair::generate()?;
    Ok(GeneratedCertificate {
        ca_pem: ca.pem(),
        certificate: leaf_params.signed_by(&key, &ca)?.into(),
        key: PrivateKeyDer::Pkcs8(key.serialize_der().into()),
    })
}

fn build_params(
    host_names: Vec<String>,
    common_name: &str,
) -> Result<CertificateParams, rcgen::Error> {
    let unix_time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let now = date_time_ymd(1970, 1, 1) + unix_time;
    let mut params = CertificateParams::new(host_names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = now - DAY;
    // Some clients reject a certificate that is valid for much more than a year.
    params.not_after = now + 365 * DAY;
    Ok(params)
}
