//! A validated delivery config, ready for sending. Many deliveries share one config, so parsed
//! configs are cached.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use hookproof_proto::{
    Policy, Signer, ValidationError,
    headers::{self, ATTEMPT, EVENT_ID},
    limits::{KIB, MIB},
};
use http::{HeaderMap, HeaderValue, header};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use quick_cache::{Weighter, unsync::Cache};
use url::Url;

use crate::{
    domain::{
        delivery_config::DeliveryConfig,
        ids::{QueueId, Scope},
    },
    store::format::{decode_config, encode_config},
};

const MAX_URL_BYTES: usize = 16 * KIB;
const CACHE_BYTES: u64 = 16 * MIB as u64;
/// The approximate memory that a parsed config uses in addition to the copies of its text.
const ENTRY_OVERHEAD_BYTES: usize = 1200;
const HEADER_OVERHEAD_BYTES: usize = 150;

pub struct ParsedConfig {
    /// The form that is stored and compared: header names in lower case, the scheme's canonical
    /// name, and the policy with its defaults filled in.
    pub canonical_bytes: Bytes,
    /// The URL without its user and password, which are in `headers`.
    pub url: Url,
    pub redacted_url: String,
    /// The hash of the URL exactly as the request gave it.
    pub scope: Scope,
    pub queue: QueueId,
    pub headers: HeaderMap,
    pub policy: Arc<Policy>,
    pub signer: Option<Signer>,
}

impl ParsedConfig {
    pub fn new(mut config: DeliveryConfig) -> Result<Self, ValidationError> {
        if config.url.len() > MAX_URL_BYTES {
            let length = config.url.len();
            return Err(ValidationError::new(
                "url",
                format!("{length} bytes is over the limit of {MAX_URL_BYTES}"),
            ));
        }
        let mut url = headers::parse_url("url", &config.url)?;
        let policy = Policy::new(&config.policy.take().unwrap_or_default())
            .map_err(|error| error.nest_in("policy"))?;
        let signer = config.signing.as_ref().map(Signer::for_sending).transpose();
        let signer = signer.map_err(|error| error.nest_in("signing"))?;

        let mut headers = headers::parse("headers", &config.headers)?;
        if headers.keys_len() < headers.len() {
            return Err(ValidationError::new(
                "headers",
                "two names differ only in letter case; keep one",
            ));
        }
        reject_reserved_headers(&headers, signer.as_ref())?;
        if let Some(credentials) = take_credentials(&mut url) {
            headers.entry(header::AUTHORIZATION).or_insert(credentials);
        }
        headers.entry(header::CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        let user_agent = format!("hookproof/{}", env!("CARGO_PKG_VERSION"));
        headers
            .entry(header::USER_AGENT)
            .or_insert(user_agent.try_into().expect("the user agent is ASCII"));
        url.set_fragment(None);
        if url.as_str().parse::<http::Uri>().is_err() {
            return Err(ValidationError::new(
                "url",
                "has a character that HTTP cannot carry; percent-encode it",
            ));
        }

        let origin = url.origin().ascii_serialization();
        config.policy = Some(policy.to_proto());
        config.headers =
            config.headers.into_iter().map(|(name, value)| (name.to_lowercase(), value)).collect();
        if let (Some(signing), Some(signer)) = (&mut config.signing, &signer) {
            signing.scheme = signer.scheme.name.into();
        }
        Ok(Self {
            redacted_url: headers::mask_password(&config.url),
            scope: Scope::from_url(&config.url),
            queue: QueueId::from_destination(&origin, url.path()),
            canonical_bytes: encode_config(config).into(),
            url,
            headers,
            policy: policy.into(),
            signer,
        })
    }

    /// Fails if `payload` cannot be signed, so that every attempt to send it would fail.
    pub fn validate_payload(&self, payload: &[u8]) -> Result<(), ValidationError> {
        match &self.signer {
            Some(signer) if !signer.can_sign_body(&self.headers, payload) => {
                let problem = format!(
                    "must be a JSON object, or a form with the content-type \
                     application/x-www-form-urlencoded, because {} puts its signature there",
                    signer.scheme.name
                );
                Err(ValidationError::new("payload", problem))
            }
            _ => Ok(()),
        }
    }
}

fn reject_reserved_headers(
    headers: &HeaderMap,
    signer: Option<&Signer>,
) -> Result<(), ValidationError> {
    let sender_headers =
        [header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::UPGRADE, EVENT_ID, ATTEMPT];
    let signature_headers = signer.into_iter().flat_map(|Signer { scheme, .. }| {
        [
            scheme.has_signature_header().then_some(&scheme.signature_header),
            scheme.timestamp_header.as_ref(),
            scheme.id_header.as_ref(),
        ]
    });
    match sender_headers
        .iter()
        .chain(signature_headers.flatten())
        .find(|name| headers.contains_key(*name))
    {
        Some(name) => {
            Err(ValidationError::new("headers", format!("{name} is set by the sender; remove it")))
        }
        None => Ok(()),
    }
}

/// Removes a URL's user and password, and returns them as a Basic header value.
pub fn take_credentials(url: &mut Url) -> Option<HeaderValue> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    url.set_username("").and(url.set_password(None)).ok()?;
    format!("Basic {}", STANDARD.encode(percent_decode_str(&pair).collect::<Vec<u8>>()))
        .try_into()
        .ok()
}

/// Parsed configs, keyed by their encoded form and bounded by their estimated memory use.
pub struct ConfigCache(Mutex<Cache<Vec<u8>, Arc<ParsedConfig>, MemoryWeighter>>);

#[derive(Clone)]
struct MemoryWeighter;

impl Weighter<Vec<u8>, Arc<ParsedConfig>> for MemoryWeighter {
    fn weight(&self, encoded: &Vec<u8>, config: &Arc<ParsedConfig>) -> u64 {
        // The text is held in the key, the canonical bytes, the parsed fields and the redacted URL.
        // Two keys usually share one config, so each is charged half.
        let header_bytes = config.headers.len() * HEADER_OVERHEAD_BYTES;
        (ENTRY_OVERHEAD_BYTES + header_bytes + 4 * encoded.len()) as u64 / 2
    }
}

impl Default for ConfigCache {
    fn default() -> Self {
        Self(Mutex::new(Cache::with_weighter(CACHE_BYTES, MemoryWeighter)))
    }
}

impl ConfigCache {
    pub fn get_or_parse(&self, encoded: &[u8]) -> Result<Arc<ParsedConfig>, ValidationError> {
        if let Some(config) = self.0.lock().get(encoded) {
            return Ok(config.clone());
        }
        let decoded =
            decode_config(encoded).map_err(|error| ValidationError::new("config", error))?;
        let config = Arc::new(ParsedConfig::new(decoded)?);
        let mut cache = self.0.lock();
        cache.insert(encoded.to_vec(), config.clone());
        // Attempts look a config up by its stored form, which usually differs from the request's.
        if config.canonical_bytes != encoded {
            cache.insert(config.canonical_bytes.to_vec(), config.clone());
        }
        Ok(config)
    }
}
