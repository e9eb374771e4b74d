//! Selects the TLS mode, and loads the files that it uses.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use hookproof_runtime::{
    certificate_verifier::{CertificateVerifier, NameRule, TrustPolicy},
    tls::{build_rootless_config, read_certificates},
};
use rustls::{
    ClientConfig, RootCertStore, SupportedProtocolVersion,
    crypto::{CryptoProvider, aws_lc_rs::default_provider},
    pki_types::{CertificateRevocationListDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
    version::{TLS12, TLS13},
};

use super::{
    error::{ConfigError, Result},
    parameters::Parameters,
};

/// The value of `sslrootcert` that selects the public roots.
const SYSTEM_ROOTS: &str = "system";

/// The values of `sslmode`, from the weakest to the strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

pub fn select_tls_mode(parameters: &Parameters, is_loopback: bool) -> Result<TlsMode> {
    let choices = [
        ("disable", TlsMode::Disable),
        ("allow", TlsMode::Allow),
        ("prefer", TlsMode::Prefer),
        ("require", TlsMode::Require),
        ("verify-ca", TlsMode::VerifyCa),
        ("verify-full", TlsMode::VerifyFull),
    ];
    let root_file = parameters.get_text("sslrootcert");
    let is_direct = parameters.get_text("sslnegotiation") == Some("direct");
    Ok(match parameters.get_choice("sslmode", &choices)? {
        Some(mode) if is_direct && mode < TlsMode::Require => {
            let expected = "require or stronger with sslnegotiation=direct";
            return Err(ConfigError::invalid_value("sslmode", expected));
        }
        Some(TlsMode::Disable) => TlsMode::Disable,
        _ if root_file == Some(SYSTEM_ROOTS) => TlsMode::VerifyFull,
        Some(mode) => mode,
        // libpq's default, `prefer`, would expose secrets to anyone on the network path.
        None if !is_loopback || root_file.is_some() => TlsMode::VerifyFull,
        None if is_direct || parameters.get_text("channel_binding") == Some("require") => {
            TlsMode::Require
        }
        None if parameters.get_text("sslcert").is_some() => TlsMode::Prefer,
        None => TlsMode::Allow,
    })
}

pub fn load_tls_config(
    parameters: &Parameters,
    mode: TlsMode,
    ca_file: Option<&Path>,
) -> Result<ClientConfig> {
    if mode == TlsMode::Disable {
        return Ok(build_rootless_config());
    }
    let provider = Arc::new(default_provider());
    let verifier = CertificateVerifier::new(load_trust_policy(parameters, mode, ca_file)?);
    let client_certificate = load_client_certificate(parameters, &provider)?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&select_protocol_versions(parameters)?)
        .map_err(|error| ConfigError::Tls(error.to_string()))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match client_certificate {
        Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
        None => builder.with_no_client_auth(),
    };
    // A server requires this with sslnegotiation=direct.
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    config.enable_sni = parameters.get_integer::<i32>("sslsni")? != Some(0);
    Ok(config)
}

fn select_protocol_versions(
    parameters: &Parameters,
) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let minor_versions = [("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)];
    let minimum = parameters.get_choice("ssl_min_protocol_version", &minor_versions)?;
    let maximum = parameters.get_choice("ssl_max_protocol_version", &minor_versions[2..])?;
    let range = minimum.unwrap_or(2)..=maximum.unwrap_or(3);
    let versions = [(3, &TLS13), (2, &TLS12)].into_iter();
    Ok(versions.filter(|(minor, _)| range.contains(minor)).map(|(_, version)| version).collect())
}

/// Returns the file that `keyword` names, or else the default file if that exists. libpq also
/// ignores a named file that is missing, but a mistyped path must not turn verification off.
fn find_file(parameters: &Parameters, keyword: &str, default_path: &str) -> Option<PathBuf> {
    let path = parameters.get_path(keyword, default_path);
    path.filter(|path| parameters.get_text(keyword).is_some() || path.exists())
}

/// Returns `None` if the server's certificate is not verified.
fn load_trust_policy(
    parameters: &Parameters,
    mode: TlsMode,
    ca_file: Option<&Path>,
) -> Result<Option<TrustPolicy>> {
    let root_file = find_file(parameters, "sslrootcert", ".postgresql/root.crt")
        .filter(|path| path.as_os_str() != SYSTEM_ROOTS);
    // As with a root file in libpq, naming a CA makes `require` verify the certificate.
    let requires_verification =
        mode >= TlsMode::VerifyCa || (mode == TlsMode::Require && ca_file.is_some());
    if root_file.is_none() && !requires_verification {
        return Ok(None);
    }
    let is_default_policy = mode == TlsMode::VerifyFull
        && parameters.get_text("sslmode").or(parameters.get_text("sslrootcert")).is_none();
    let trusts_public_roots = root_file.is_none() || is_default_policy;

    let mut roots = RootCertStore::empty();
    let mut private_roots = Vec::new();
    if trusts_public_roots {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    for path in root_file.as_deref().into_iter().chain(ca_file.filter(|_| trusts_public_roots)) {
        private_roots.extend(read_certificates("the database's CA file", path)?);
    }
    roots.add_parsable_certificates(private_roots.iter().cloned());
    // Anyone can get a certificate from a public CA, so its chain alone proves nothing.
    let verifies_name = mode == TlsMode::VerifyFull || trusts_public_roots;
    let revocation_lists = load_revocation_lists(parameters)?;
    TrustPolicy::new(
        roots,
        &private_roots,
        revocation_lists,
        verifies_name.then_some(NameRule::Libpq),
    )
    .map(Some)
    .map_err(|error| ConfigError::Tls(error.to_string()))
}

fn load_revocation_lists(
    parameters: &Parameters,
) -> Result<Vec<CertificateRevocationListDer<'static>>> {
    let mut paths = Vec::from_iter(find_file(parameters, "sslcrl", ".postgresql/root.crl"));
    if let Some(directory) = parameters.get_text("sslcrldir") {
        let entries = fs::read_dir(directory)
            .map_err(|error| ConfigError::file("sslcrldir", directory, error))?;
        paths.extend(entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()));
    }
    let mut lists = Vec::new();
    for path in paths {
        let file_lists = CertificateRevocationListDer::pem_file_iter(&path)
            .and_then(Iterator::collect::<std::result::Result<Vec<_>, _>>);
        lists.extend(file_lists.map_err(|error| ConfigError::file("sslcrl", &path, error))?);
    }
    Ok(lists)
}

fn load_client_certificate(
    parameters: &Parameters,
    provider: &CryptoProvider,
) -> Result<Option<CertifiedKey>> {
    let is_enabled = parameters.get_text("sslcertmode") != Some("disable");
    let path = parameters.get_path("sslcert", ".postgresql/postgresql.crt");
    let Some(path) = path.filter(|path| is_enabled && path.exists()) else { return Ok(None) };
    let chain = read_certificates("sslcert", &path)?;

    let key_path = parameters
        .get_path("sslkey", ".postgresql/postgresql.key")
        .ok_or_else(|| ConfigError::invalid_value("sslkey", "set with sslcert"))?;
    let to_key_error =
        |cause: &dyn ToString| ConfigError::file("sslkey", &key_path, cause.to_string());
    let bytes = fs::read(&key_path).map_err(|error| to_key_error(&error))?;
    let key = PrivateKeyDer::from_pem_slice(&bytes).ok().or_else(|| bytes.try_into().ok());
    let key = key.ok_or_else(|| {
        to_key_error(&"it holds no unencrypted private key; decrypt it with `openssl pkey`")
    })?;
    let key = provider.key_provider.load_private_key(key).map_err(|error| to_key_error(&error))?;
    // `CertifiedKey::from_der` would reject a version 1 certificate, which servers accept.
    Ok(Some(CertifiedKey::new(chain, key)))
}
