//! Parses secrets, in the form that providers display them, into keys.

use std::sync::Arc;

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig, general_purpose::STANDARD},
};
use ed25519_dalek::{SigningKey, VerifyingKey};

use super::{
    key_pair::{P256Key, parse_ed25519_key},
    mac::{HashFunction, HmacKey},
    provider::KeyFormat,
};

/// The SDKs accept a secret without its base64 padding, so this decoder does too.
const LENIENT_BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

#[derive(Clone)]
pub(super) enum Key {
    Hmac(HmacKey),
    Private(Box<SigningKey>),
    Public(Box<VerifyingKey>),
    P256(Arc<P256Key>),
    /// The text that a request carries.
    Credential(String),
}

/// Encodes `key` as a Standard Webhooks secret. Every other scheme uses that string as its key.
pub fn encode_secret(key: &[u8]) -> String {
    format!("whsec_{}", STANDARD.encode(key))
}

pub(super) fn generate_random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

pub(super) fn generate_secret(format: KeyFormat) -> String {
    let mut key = generate_random_bytes::<32>();
    match format {
        KeyFormat::Raw | KeyFormat::RawSha1 | KeyFormat::StandardWebhooks => encode_secret(&key),
        KeyFormat::Ed25519 | KeyFormat::P256 => {
            // A P-256 scalar must be less than the order of the curve, which starts with 0xff.
            key[0] = key[0].min(0xfe);
            format!("whsk_{}", STANDARD.encode(key))
        }
        KeyFormat::Token => hex::encode(key),
        KeyFormat::UserPassword => format!("webhook:{}", hex::encode(key)),
    }
}

impl Key {
    pub fn parse(
        format: KeyFormat,
        hash: HashFunction,
        secret: &str,
    ) -> Result<Self, &'static str> {
        let trimmed = secret.trim();
        match format {
            _ if secret.is_empty() => Err("is empty"),
            KeyFormat::Raw | KeyFormat::RawSha1 => Ok(Self::from_bytes(hash, secret.as_bytes())),
            KeyFormat::StandardWebhooks => Self::from_standard_secret(secret),
            KeyFormat::Ed25519 if trimmed.starts_with("whsk_") || trimmed.starts_with("whpk_") => {
                Self::from_standard_secret(secret)
            }
            KeyFormat::Ed25519 => parse_ed25519_key(trimmed).map(|key| match key {
                (Some(private), _) => Self::Private(private.into()),
                (None, public) => Self::Public(public.into()),
            }),
            KeyFormat::P256 => P256Key::parse(trimmed).map(|key| Self::P256(key.into())),
            _ if trimmed.is_empty() || trimmed.contains(char::is_control) => {
                Err("must be one line of text, because it is sent in a header")
            }
            KeyFormat::Token => Ok(Self::Credential(trimmed.into())),
            KeyFormat::UserPassword if !trimmed.contains(':') => {
                Err("is not user:password, as this scheme needs")
            }
            KeyFormat::UserPassword => Ok(Self::Credential(STANDARD.encode(trimmed))),
        }
    }

    pub fn can_sign(&self) -> bool {
        match self {
            Self::Public(_) => false,
            Self::P256(key) => key.can_sign(),
            Self::Hmac(_) | Self::Private(_) | Self::Credential(_) => true,
        }
    }

    /// Returns the public key as the provider displays it, or `None` for a shared secret.
    pub fn format_public_key(&self, format: KeyFormat) -> Option<String> {
        let point = match self {
            Self::Hmac(_) | Self::Credential(_) => return None,
            Self::P256(key) => return Some(key.format_public_key()),
            Self::Private(private) => private.verifying_key().to_bytes(),
            Self::Public(public) => public.to_bytes(),
        };
        Some(match format {
            KeyFormat::StandardWebhooks => format!("whpk_{}", STANDARD.encode(point)),
            _ => hex::encode(point),
        })
    }

    pub fn from_bytes(hash: HashFunction, secret: &[u8]) -> Self {
        Self::Hmac(HmacKey::new(hash, secret))
    }

    /// Parses a Standard Webhooks secret: `whsec_` (optional), `whsk_` or `whpk_`, then base64.
    pub fn from_standard_secret(secret: &str) -> Result<Self, &'static str> {
        let secret = secret.trim();
        let (prefix, encoded) = secret.split_once('_').unwrap_or(("whsec", secret));
        let bytes = LENIENT_BASE64.decode(encoded).unwrap_or_default();
        match (prefix, bytes.len(), bytes.first_chunk()) {
            ("whsec", 1.., _) => Ok(Self::from_bytes(HashFunction::Sha256, &bytes)),
            ("whsk", 32 | 64, Some(seed)) => Ok(Self::Private(SigningKey::from_bytes(seed).into())),
            ("whsk", ..) => Err("is not whsk_ followed by 32 or 64 bytes in base64"),
            ("whpk", 32, Some(point)) => VerifyingKey::from_bytes(point)
                .map(|key| Self::Public(key.into()))
                .map_err(|_| "is not an ed25519 public key"),
            ("whpk", ..) => Err("is not whpk_ followed by 32 bytes in base64"),
            _ => Err("is not whsec_ followed by base64, as this scheme needs"),
        }
    }
}
