//! Checks a received request against a scheme and its keys.

use std::time::{Duration, SystemTime};

use base64::{Engine, engine::general_purpose::STANDARD};
use ed25519_dalek::Signature;
use http::{HeaderMap, HeaderName};
use subtle::ConstantTimeEq;

use super::{
    body_signature::BodySignature,
    key::Key,
    provider::{KeyFormat, Mechanism},
    signer::{ED25519_TAG, MAX_SECRETS, Message, Signer, to_unix_seconds},
    template::Token,
    url_signature::list_valid_contents,
};
use crate::{text::quote_text, time, v1::SignatureCheck};

/// Each ed25519 verification hashes the full body, so this limits the cost of one request.
const MAX_ED25519_ENTRIES: usize = MAX_SECRETS;

/// Why a signature was rejected. `detail` contains no secret and no expected signature.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{detail}")]
pub struct Rejection {
    pub check: SignatureCheck,
    pub detail: String,
}

/// The unverified values in a request's signature headers.
#[derive(Clone, Default)]
pub(super) struct ParsedSignature<'a> {
    pub id: &'a str,
    pub timestamp: &'a str,
    pub macs: Vec<&'a str>,
    ed25519: Vec<&'a str>,
}

fn reject<T>(check: SignatureCheck, detail: String) -> Result<T, Rejection> {
    Err(Rejection { check, detail })
}

impl Signer {
    /// Like [`Self::verify_request`], for the schemes that do not sign the URL.
    pub fn verify(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        now: SystemTime,
    ) -> Result<(), Rejection> {
        self.verify_request(None, headers, body, now)
    }

    /// Passes if any signature in the request matches any secret, and its timestamp is within
    /// the tolerance of `now`. Only `Mechanism::UrlSignature` needs `url`.
    pub fn verify_request(
        &self,
        url: Option<&str>,
        headers: &HeaderMap,
        body: &[u8],
        now: SystemTime,
    ) -> Result<(), Rejection> {
        let fields;
        let parsed = match self.scheme.mechanism {
            Mechanism::Unauthenticated => return Ok(()),
            Mechanism::Credential { prefix } => return self.verify_credential(prefix, headers),
            Mechanism::HeaderSignature | Mechanism::UrlSignature => {
                self.parse_signature(headers)?
            }
            Mechanism::BodySignature => {
                fields = BodySignature::from_body(body).ok_or_else(|| Rejection {
                    check: SignatureCheck::Missing,
                    detail: "the body has no signature with a timestamp and a token".into(),
                })?;
                let BodySignature { timestamp, token, signature } = &fields;
                ParsedSignature { id: token, timestamp, macs: vec![signature], ed25519: Vec::new() }
            }
        };
        let signed_at =
            self.scheme.signs_timestamp().then(|| parse_timestamp(parsed.timestamp)).transpose()?;
        let (is_valid, signed_values) = match self.scheme.mechanism {
            Mechanism::UrlSignature => {
                let contents = list_valid_contents(url.unwrap_or_default(), body);
                let is_valid = contents.iter().any(|text| self.is_valid_signature(&parsed, text));
                (is_valid, "URL, body")
            }
            Mechanism::BodySignature => {
                (self.is_valid_signature(&parsed, body), "timestamp, token")
            }
            _ => (self.is_valid_signature(&parsed, body), "body"),
        };
        if !is_valid {
            let header = &self.scheme.signature_header;
            return reject(
                SignatureCheck::Mismatch,
                format!("{header} does not match the {signed_values} and secret"),
            );
        }
        let Some(signed_at) = signed_at else { return Ok(()) };
        let now = to_unix_seconds(now);
        let distance_seconds = signed_at.abs_diff(now);
        if Duration::from_secs(distance_seconds) <= self.tolerance {
            return Ok(());
        }
        let direction = if signed_at < now { "old" } else { "ahead" };
        let tolerance = time::format(self.tolerance);
        reject(
            SignatureCheck::OutsideTolerance,
            format!(
                "the signed timestamp is {distance_seconds}s {direction}, and the tolerance is {tolerance}"
            ),
        )
    }

    fn verify_credential(&self, prefix: &str, headers: &HeaderMap) -> Result<(), Rejection> {
        let header = &self.scheme.signature_header;
        let received = match self.get_header(headers, header)?.split_at_checked(prefix.len()) {
            Some((start, rest)) if start.eq_ignore_ascii_case(prefix) => rest.trim().as_bytes(),
            _ => {
                let detail = format!("{header} does not start with {prefix:?}");
                return reject(SignatureCheck::Malformed, detail);
            }
        };
        let is_match = |key: &Key| matches!(key, Key::Credential(expected) if expected.as_bytes().ct_eq(received).into());
        if self.keys.iter().any(is_match) {
            return Ok(());
        }
        reject(SignatureCheck::Mismatch, format!("{header} does not match the secret"))
    }

    /// Returns the unverified signature of a request, from its header or its body.
    pub fn find_signature(&self, headers: &HeaderMap, body: &[u8]) -> Option<String> {
        match self.scheme.mechanism {
            Mechanism::BodySignature => Some(BodySignature::from_body(body)?.signature),
            _ => self.get_header(headers, &self.scheme.signature_header).ok().map(String::from),
        }
    }

    /// Returns the value of the scheme's id header.
    pub fn get_event_id<'h>(&self, headers: &'h HeaderMap) -> Option<&'h str> {
        self.get_header(headers, self.scheme.id_header.as_ref()?).ok()
    }

    fn get_header<'h>(
        &self,
        headers: &'h HeaderMap,
        name: &HeaderName,
    ) -> Result<&'h str, Rejection> {
        // A white-labelled Svix sends webhook-* in place of svix-*.
        let get_white_label_header =
            || headers.get(format!("webhook-{}", name.as_str().strip_prefix("svix-")?));
        match headers
            .get(name)
            .or_else(get_white_label_header)
            .map(|value| str::from_utf8(value.as_bytes()))
        {
            Some(Ok(text)) => Ok(text),
            Some(Err(_)) => reject(SignatureCheck::Malformed, format!("{name} is not text")),
            None => reject(SignatureCheck::Missing, format!("the request has no {name} header")),
        }
    }

    pub(super) fn parse_signature<'h>(
        &self,
        headers: &'h HeaderMap,
    ) -> Result<ParsedSignature<'h>, Rejection> {
        let scheme = &self.scheme;
        let value = self.get_header(headers, &scheme.signature_header)?;
        let mut parsed = ParsedSignature::default();
        if let Some(name) = scheme.id_header.as_ref().filter(|_| scheme.signs_id()) {
            parsed.id = self.get_header(headers, name)?;
            // The SDKs treat an empty id as a missing header.
            if parsed.id.is_empty() && scheme.key_format == KeyFormat::StandardWebhooks {
                return reject(SignatureCheck::Missing, format!("the {name} header is empty"));
            }
        }
        if let Some(name) = scheme.timestamp_header.as_ref().filter(|_| scheme.signs_timestamp()) {
            parsed.timestamp = self.get_header(headers, name)?;
        }
        // Entries with an unknown tag are skipped, as the providers' SDKs skip them.
        for entry in value.split(|character| Some(character) == scheme.separator).map(str::trim) {
            if scheme.key_format == KeyFormat::StandardWebhooks {
                parsed.ed25519.extend(entry.strip_prefix(ED25519_TAG));
            }
            for (token, text) in scheme
                .entries
                .iter()
                .filter_map(|template| template.capture_values(entry))
                .flatten()
            {
                match token {
                    Token::Timestamp if parsed.timestamp.is_empty() => parsed.timestamp = text,
                    Token::Hex | Token::Base64 if !text.is_empty() => parsed.macs.push(text),
                    _ => {}
                }
            }
        }
        if parsed.macs.is_empty() && parsed.ed25519.is_empty() {
            let (header, name) = (&scheme.signature_header, scheme.name);
            return reject(
                SignatureCheck::Malformed,
                format!("{header} holds no {name} signature"),
            );
        }
        Ok(parsed)
    }

    pub(super) fn get_encoding(&self) -> Token {
        let is_hex = self.scheme.entries.iter().any(|entry| entry.has_token(&Token::Hex));
        if is_hex { Token::Hex } else { Token::Base64 }
    }

    pub(super) fn is_valid_signature(&self, parsed: &ParsedSignature<'_>, body: &[u8]) -> bool {
        let message = Message { id: parsed.id, timestamp: parsed.timestamp, body };
        let is_signed_by = |public: &ed25519_dalek::VerifyingKey| {
            let content = self.build_content(message);
            let is_hex = self.scheme.key_format == KeyFormat::Ed25519;
            let decode = |text: &&str| {
                let bytes =
                    if is_hex { hex::decode(text).ok() } else { STANDARD.decode(text).ok() };
                Signature::from_slice(&bytes?).ok()
            };
            let entries = if is_hex { &parsed.macs } else { &parsed.ed25519 };
            let mut signatures = entries.iter().filter_map(decode).take(MAX_ED25519_ENTRIES);
            signatures.any(|signature| public.verify_strict(&content, &signature).is_ok())
        };
        self.keys.iter().any(|key| match key {
            Key::Private(private) => is_signed_by(&private.verifying_key()),
            Key::Public(public) => is_signed_by(public),
            Key::P256(key) => {
                let content = self.build_content(message);
                parsed.macs.iter().any(|signature| key.is_valid_signature(&content, signature))
            }
            Key::Credential(_) => false,
            // The SDKs compare the encoded text, so upper-case hex fails here too.
            Key::Hmac(_) => {
                self.compute_signature(key, &self.get_encoding(), message).is_some_and(|expected| {
                    parsed
                        .macs
                        .iter()
                        .any(|received| received.as_bytes().ct_eq(expected.as_bytes()).into())
                })
            }
        })
    }
}

fn parse_timestamp(timestamp: &str) -> Result<u64, Rejection> {
    match timestamp.parse() {
        Ok(seconds) if timestamp.bytes().all(|byte| byte.is_ascii_digit()) => Ok(seconds),
        _ => reject(
            SignatureCheck::Malformed,
            format!("the timestamp {} is not whole seconds since 1970", quote_text(timestamp)),
        ),
    }
}
