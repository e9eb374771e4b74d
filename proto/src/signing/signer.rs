//! A scheme with its keys, and the headers that it signs.

use std::{
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use ed25519_dalek::Signer as _;
use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use url::{Position, Url};

use super::{
    body_signature::{BodySignature, is_json_object},
    key::{Key, generate_random_bytes},
    provider::{KeyFormat, Mechanism},
    scheme::Scheme,
    template::Token,
    url_signature,
};
use crate::{error::ValidationError, text::quote_text, time, v1};

pub(super) const ED25519_TAG: &str = "v1a,";
pub const MAX_SECRETS: usize = 16;

/// What a signature covers. The timestamp is a string, so that a test can sign a malformed one.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub id: &'a str,
    pub timestamp: &'a str,
    pub body: &'a [u8],
}

/// What signing changes in a request, apart from its headers.
#[derive(Debug, Default)]
#[must_use]
pub struct RequestChanges {
    pub url: Option<Url>,
    pub body: Option<Vec<u8>>,
}

/// A scheme with its keys.
#[derive(Clone)]
pub struct Signer {
    pub scheme: Scheme,
    pub(super) keys: Vec<Key>,
    pub(super) tolerance: Duration,
}

/// Returns whole seconds since the Unix epoch, the timestamp format of every scheme.
pub fn to_unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// Whether `body` is a form, by its content type or, if `headers` has none, by its first byte.
fn is_form(headers: &HeaderMap, body: &[u8]) -> bool {
    match headers.get(CONTENT_TYPE) {
        Some(value) => {
            value.as_bytes().to_ascii_lowercase().starts_with(b"application/x-www-form-urlencoded")
        }
        None => !matches!(body.trim_ascii_start(), [b'{' | b'[', ..]),
    }
}

impl Signer {
    /// Accepts public keys, which can only verify. Errors never contain a secret.
    pub fn new(signing: &v1::Signing) -> Result<Self, ValidationError> {
        let scheme = Scheme::new(signing)?;
        if !(usize::from(scheme.needs_secret())..=MAX_SECRETS).contains(&signing.secrets.len()) {
            let problem = format!("has {} secrets; give 1 to {MAX_SECRETS}", signing.secrets.len());
            return Err(ValidationError::new("secrets", problem));
        }
        let parse_key = |(index, secret): (usize, &String)| {
            let key = Key::parse(scheme.key_format, scheme.hash, secret);
            key.map_err(|problem| ValidationError::new(format!("secrets[{index}]"), problem))
        };
        Ok(Self {
            keys: signing.secrets.iter().enumerate().map(parse_key).collect::<Result<_, _>>()?,
            tolerance: time::from_positive_proto_or(
                "tolerance",
                signing.tolerance,
                scheme.tolerance,
            )?,
            scheme,
        })
    }

    /// Like [`Self::new`], but rejects a public key, which cannot sign.
    pub fn for_sending(signing: &v1::Signing) -> Result<Self, ValidationError> {
        let signer = Self::new(signing)?;
        match signer.keys.iter().position(|key| !key.can_sign()) {
            Some(index) => Err(ValidationError::new(
                format!("secrets[{index}]"),
                match signer.scheme.key_format {
                    KeyFormat::StandardWebhooks => {
                        "is a public key (whpk_); signing needs the private one (whsk_)"
                    }
                    _ => {
                        "is a public key; signing needs a private one (whsk_ or PEM), which \
                         `hookproof generate-secret` prints"
                    }
                },
            )),
            None => Ok(signer),
        }
    }

    /// Returns the accepted distance of a signed timestamp from the current time.
    pub fn get_tolerance(&self) -> Duration {
        self.tolerance
    }

    /// Returns the public key of each secret that has one, as the provider displays it.
    pub fn list_public_keys(&self) -> Vec<String> {
        self.keys.iter().filter_map(|key| key.format_public_key(self.scheme.key_format)).collect()
    }

    /// Returns each secret that requests carry, as they encode it.
    pub fn list_credentials(&self) -> Vec<String> {
        let get_credential = |key: &Key| match key {
            Key::Credential(credential) => Some(credential.clone()),
            _ => None,
        };
        self.keys.iter().filter_map(get_credential).collect()
    }

    /// Whether `sign_request` can sign `body`. Only a signature inside the body restricts it.
    pub fn can_sign_body(&self, headers: &HeaderMap, body: &[u8]) -> bool {
        self.scheme.mechanism != Mechanism::BodySignature
            || is_json_object(body)
            || is_form(headers, body)
    }

    /// Like [`Self::sign_request`], for the schemes that need no URL and change only headers.
    pub fn sign(
        &self,
        message: Message<'_>,
        headers: &mut HeaderMap,
    ) -> Result<(), ValidationError> {
        match self.sign_request(message, None, headers)?.body {
            Some(_) => Err(ValidationError::new("scheme", "changes the body; call sign_request")),
            None => Ok(()),
        }
    }

    /// Adds the scheme's headers to `headers`, which must already have any content type. Fails if
    /// the id or timestamp is not a valid header value, or the scheme signs a `url` that is `None`.
    pub fn sign_request(
        &self,
        message: Message<'_>,
        url: Option<&Url>,
        headers: &mut HeaderMap,
    ) -> Result<RequestChanges, ValidationError> {
        let name = self.scheme.name;
        let mut changes = RequestChanges::default();
        match self.scheme.mechanism {
            Mechanism::Unauthenticated => {}
            Mechanism::HeaderSignature | Mechanism::Credential { .. } => {
                self.insert_headers(message, headers)?;
            }
            Mechanism::UrlSignature => {
                let url = url.ok_or_else(|| {
                    ValidationError::new("url", format!("is required, because {name} signs it"))
                })?;
                let mut form = message.body;
                if !form.is_empty() && !is_form(headers, form) {
                    changes.url = Some(url_signature::append_body_hash(url, form));
                    form = &[];
                }
                let url = changes.url.as_ref().unwrap_or(url);
                let address = &url[Position::BeforeHost..Position::AfterQuery];
                let content =
                    url_signature::build_content(&format!("{}://{address}", url.scheme()), form);
                self.insert_headers(Message { body: &content, ..message }, headers)?;
            }
            Mechanism::BodySignature => {
                if !self.can_sign_body(headers, message.body) {
                    let problem = format!(
                        "must be a JSON object or a URL-encoded form, because {name} puts its \
                         signature there"
                    );
                    return Err(ValidationError::new("payload", problem));
                }
                let token = hex::encode(generate_random_bytes::<25>());
                let signature = self.format_signature_header(Message { id: &token, ..message });
                let fields =
                    BodySignature { timestamp: message.timestamp.into(), token, signature };
                changes.body = Some(fields.embed_in_body(message.body));
            }
        }
        Ok(changes)
    }

    fn insert_headers(
        &self,
        message: Message<'_>,
        headers: &mut HeaderMap,
    ) -> Result<(), ValidationError> {
        let scheme = &self.scheme;
        let to_header_value = |field, text: &str, field_value| {
            HeaderValue::from_bytes(text.as_bytes()).map_err(|_| {
                ValidationError::new(
                    field,
                    format!("{} is not a valid header value", quote_text(field_value)),
                )
            })
        };
        if let Some(name) = &scheme.id_header {
            headers.insert(name, to_header_value("event_id", message.id, message.id)?);
        }
        if let Some(name) = &scheme.timestamp_header {
            headers
                .insert(name, to_header_value("timestamp", message.timestamp, message.timestamp)?);
        }
        for (name, default) in scheme.companion_headers {
            headers.entry(*name).or_insert(HeaderValue::from_static(default));
        }
        let signature = to_header_value(
            "timestamp",
            &self.format_signature_header(message),
            message.timestamp,
        )?;
        headers.insert(&scheme.signature_header, signature);
        Ok(())
    }

    fn format_signature_header(&self, message: Message<'_>) -> String {
        if let (Mechanism::Credential { prefix }, Key::Credential(credential)) =
            (self.scheme.mechanism, &self.keys[0])
        {
            return format!("{prefix}{credential}");
        }
        let mut header = String::with_capacity(128);
        for entry in &self.scheme.entries {
            let repeats_per_key = entry.has_signature() && self.scheme.has_multiple_signatures();
            for key in if repeats_per_key { &self.keys[..] } else { &self.keys[..1] } {
                if let Some(separator) = self.scheme.separator
                    && !header.is_empty()
                {
                    header.push(separator);
                }
                if let Key::Private(key) = key
                    && self.scheme.key_format == KeyFormat::StandardWebhooks
                {
                    header.push_str(ED25519_TAG);
                    STANDARD.encode_string(
                        key.sign(&self.build_content(message)).to_bytes(),
                        &mut header,
                    );
                    continue;
                }
                for token in &entry.0 {
                    match token {
                        Token::Literal(text) => header.push_str(text),
                        Token::Timestamp => header.push_str(message.timestamp),
                        Token::Hex | Token::Base64 => {
                            header.extend(self.compute_signature(key, token, message))
                        }
                        Token::Id | Token::Body => {
                            unreachable!("a signature format has no {{id}} or {{body}}")
                        }
                    }
                }
            }
        }
        header
    }

    fn iter_content_parts<'a>(&'a self, message: Message<'a>) -> impl Iterator<Item = &'a [u8]> {
        self.scheme.content.0.iter().map(move |token| match token {
            Token::Literal(text) => text.as_bytes(),
            Token::Id => message.id.as_bytes(),
            Token::Timestamp => message.timestamp.as_bytes(),
            Token::Body => message.body,
            Token::Hex | Token::Base64 => {
                unreachable!("signed content has no {{hex}} or {{base64}}")
            }
        })
    }

    pub(super) fn build_content(&self, message: Message<'_>) -> Vec<u8> {
        self.iter_content_parts(message).collect::<Vec<_>>().concat()
    }

    /// Returns the encoded signature or MAC, or `None` for a key that does not sign.
    pub(super) fn compute_signature(
        &self,
        key: &Key,
        encoding: &Token,
        message: Message<'_>,
    ) -> Option<String> {
        let encode = |bytes: &[u8]| {
            if *encoding == Token::Hex { hex::encode(bytes) } else { STANDARD.encode(bytes) }
        };
        match key {
            Key::Hmac(key) => Some(key.compute_mac(self.iter_content_parts(message), encode)),
            Key::Private(key) => Some(encode(&key.sign(&self.build_content(message)).to_bytes())),
            Key::P256(key) => key.sign_content(&self.build_content(message)),
            Key::Public(_) | Key::Credential(_) => None,
        }
    }
}

impl fmt::Debug for Signer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signer").field("scheme", &self.scheme.name).finish_non_exhaustive()
    }
}
