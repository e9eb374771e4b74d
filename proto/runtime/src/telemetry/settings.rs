//! The standard `OTEL_*` variables that describe a collector.

use std::{
    env,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use http::{HeaderMap, HeaderName, HeaderValue};
use opentelemetry_otlp::Protocol;
use percent_encoding::percent_decode_str;
use rustls::{
    ClientConfig,
    pki_types::{PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use url::Url;

use crate::{error::Error, tls};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const GRPC_PORT: u16 = 4317;

/// Where and how one signal is exported.
pub(super) struct CollectorSettings {
    /// The URL for OTLP over HTTP. gRPC uses only its origin.
    pub url: Url,
    /// The protocols to try, in order.
    pub protocols: Vec<Protocol>,
    pub headers: HeaderMap,
    pub is_gzip: bool,
    pub timeout: Duration,
    pub ca_file: Option<PathBuf>,
    /// The files of a client certificate and of its key.
    pub identity_files: Option<(PathBuf, PathBuf)>,
}

/// The specification treats an empty variable as unset.
pub(super) fn read_variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// `signal` is `TRACES` or `METRICS`.
pub(super) fn is_signal_disabled(signal: &str) -> bool {
    let has_value = |name: &str, expected| {
        read_variable(name).is_some_and(|value| value.eq_ignore_ascii_case(expected))
    };
    has_value("OTEL_SDK_DISABLED", "true") || has_value(&format!("OTEL_{signal}_EXPORTER"), "none")
}

impl CollectorSettings {
    pub fn for_verifier(address: SocketAddr) -> Result<Self, Error> {
        Ok(Self {
            url: format!("http://{address}").parse().map_err(Error::daemon)?,
            protocols: vec![Protocol::Grpc],
            headers: HeaderMap::new(),
            is_gzip: false,
            timeout: DEFAULT_TIMEOUT,
            ca_file: None,
            identity_files: None,
        })
    }

    /// Returns `None` if `signal` is disabled or has no endpoint.
    pub fn from_environment(signal: &str) -> Result<Option<Self>, Error> {
        if is_signal_disabled(signal) {
            return Ok(None);
        }
        Self::from_variables(signal, read_variable).map_err(Error::Telemetry)
    }

    /// An error never quotes the endpoint or the headers, which can contain a key.
    fn from_variables(
        signal: &str,
        get_variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, String> {
        let get_specific = |name| get_variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"));
        let get_setting = |name| {
            get_specific(name).or_else(|| get_variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
        };
        let get_keyword = |name| get_setting(name).map(|value| value.to_lowercase());
        let Some(mut endpoint) = get_setting("ENDPOINT") else { return Ok(None) };
        if !endpoint.contains("://") {
            let is_insecure = get_keyword("INSECURE").as_deref() == Some("true");
            endpoint.insert_str(0, if is_insecure { "http://" } else { "https://" });
        }
        let url = Url::parse(&endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or("the endpoint is not an http or https URL")?;
        if get_specific("ENDPOINT").is_none() {
            let base_path = url.path().trim_end_matches('/');
            url.set_path(&format!("{base_path}/v1/{}", signal.to_lowercase()));
        }
        let protocols = match get_keyword("PROTOCOL").as_deref() {
            Some("grpc") => vec![Protocol::Grpc],
            Some("http/protobuf") => vec![Protocol::HttpBinary],
            Some("http/json") => vec![Protocol::HttpJson],
            Some(other) => {
                return Err(format!(
                    "the protocol {other:?} is not grpc, http/protobuf or http/json"
                ));
            }
            // SDKs differ in their default, so an endpoint with no protocol may serve either.
            None if url.port() == Some(GRPC_PORT) => vec![Protocol::Grpc, Protocol::HttpBinary],
            None => vec![Protocol::HttpBinary, Protocol::Grpc],
        };
        let is_gzip = match get_keyword("COMPRESSION").as_deref() {
            None | Some("none") => false,
            Some("gzip") => true,
            Some(other) => return Err(format!("the compression {other:?} is not gzip or none")),
        };
        let timeout_millis = get_setting("TIMEOUT").and_then(|text| text.parse().ok());
        let get_path = |name| get_setting(name).map(PathBuf::from);
        Ok(Some(Self {
            url,
            protocols,
            headers: get_setting("HEADERS").iter().flat_map(|text| parse_headers(text)).collect(),
            is_gzip,
            timeout: timeout_millis
                .filter(|millis| *millis > 0)
                .map_or(DEFAULT_TIMEOUT, Duration::from_millis),
            ca_file: get_path("CERTIFICATE"),
            identity_files: get_path("CLIENT_CERTIFICATE").zip(get_path("CLIENT_KEY")),
        }))
    }

    pub fn is_tls(&self) -> bool {
        self.url.scheme() == "https"
    }

    /// Whether the collector is this machine's listener on `port`.
    pub fn is_local_port(&self, port: u16) -> bool {
        let host = self.url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let is_local_address = |address: IpAddr| address.is_loopback() || address.is_unspecified();
        self.url.port_or_known_default() == Some(port)
            && (host == "localhost" || host.parse().is_ok_and(is_local_address))
    }

    pub fn load_tls_config(&self) -> Result<ClientConfig, Error> {
        if !self.is_tls() {
            return Ok(tls::build_rootless_config());
        }
        let mut config = tls::load_client_config(self.ca_file.as_deref())?;
        if let Some((certificate_file, key_file)) = &self.identity_files {
            let chain = tls::read_certificates("a client certificate", certificate_file)?;
            let to_key_error = |cause: String| Error::file("a client key", key_file, cause);
            let key = PrivateKeyDer::from_pem_file(key_file)
                .map_err(|error| to_key_error(error.to_string()))?;
            let identity = CertifiedKey::from_der(chain, key, config.crypto_provider())
                .map_err(|error| to_key_error(error.to_string()))?;
            config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
        }
        Ok(config)
    }
}

/// Parses `name=value,…` with percent-encoded values. Like the SDKs, it skips an invalid pair.
fn parse_headers(text: &str) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
    text.split(',').filter_map(|pair| {
        let (name, value) = pair.split_once('=')?;
        let value: Vec<u8> = percent_decode_str(value.trim()).collect();
        Some((name.trim().parse().ok()?, value.try_into().ok()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_settings(variables: &[(&str, &str)]) -> Result<CollectorSettings, String> {
        let get_variable = |name: &str| {
            let name = name.strip_prefix("OTEL_EXPORTER_OTLP_")?;
            variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        CollectorSettings::from_variables("TRACES", get_variable).map(Option::unwrap)
    }

    #[test]
    fn signal_path_is_appended_only_to_the_general_endpoint() {
        for (variables, expected_url) in [
            (&[("ENDPOINT", "http://a:1")][..], "http://a:1/v1/traces"),
            (&[("ENDPOINT", "http://a/Base/")], "http://a/Base/v1/traces"),
            (&[("ENDPOINT", "http://a"), ("TRACES_ENDPOINT", "http://b/X")], "http://b/X"),
            (&[("TRACES_ENDPOINT", "a:1")], "https://a:1/"),
            (&[("TRACES_ENDPOINT", "a:1"), ("INSECURE", "TRUE")], "http://a:1/"),
        ] {
            assert_eq!(parse_settings(variables).unwrap().url.as_str(), expected_url);
        }
        let error = parse_settings(&[("ENDPOINT", "ftp://key@a")]).err().unwrap();
        assert!(!error.contains("key"), "{error}");
    }

    #[test]
    fn headers_are_decoded_and_invalid_pairs_are_skipped() {
        let variables = [("ENDPOINT", "http://a"), ("HEADERS", "a=Bearer%20x=, B = 2,c,d=%0A")];
        let headers = parse_settings(&variables).unwrap().headers;
        assert_eq!(headers.len(), 2);
        assert_eq!([&headers["a"], &headers["b"]], ["Bearer x=", "2"]);
    }

    #[test]
    fn local_port_needs_a_local_host_and_the_same_port() {
        for (endpoint, expected) in [
            ("http://localhost:9", true),
            ("http://[::1]:9", true),
            ("http://127.0.0.1:8", false),
            ("http://collector:9", false),
        ] {
            let settings = parse_settings(&[("ENDPOINT", endpoint)]).unwrap();
            assert_eq!(settings.is_local_port(9), expected, "{endpoint}");
        }
    }
}
