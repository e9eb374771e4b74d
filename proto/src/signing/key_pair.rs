//! The asymmetric keys of Discord (ed25519) and SendGrid (ECDSA P-256).

use aws_lc_rs::{
    encoding::AsDer,
    rand::SystemRandom,
    signature::{
        ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair,
        ParsedPublicKey,
    },
};
use base64::{Engine, engine::general_purpose::STANDARD};
use ed25519_dalek::{SigningKey, VerifyingKey};

/// The DER of an ed25519 key, up to its 32 bytes: PKCS#8 and SubjectPublicKeyInfo.
const ED25519_PRIVATE_PREFIX: &[u8] =
    b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const ED25519_PUBLIC_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
/// The DER of an RFC 5915 private key, before and after its scalar of 32 bytes.
const P256_SCALAR_PREFIX: &[u8] = b"\x30\x31\x02\x01\x01\x04\x20";
const P256_SCALAR_SUFFIX: &[u8] = b"\xa0\x0a\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07";

/// Decodes base64, or the last block of PEM: `openssl ecparam` writes the curve's block first.
fn decode_der(text: &str) -> Vec<u8> {
    let block = text.rsplit("-----").nth(2).unwrap_or(text);
    STANDARD.decode(block.split_whitespace().collect::<String>()).unwrap_or_default()
}

/// Parses hex or DER. In hex, 32 bytes are a public key, and 64 are NaCl's private key.
pub(super) fn parse_ed25519_key(
    text: &str,
) -> Result<(Option<SigningKey>, VerifyingKey), &'static str> {
    const INVALID: &str = "is not an ed25519 key: a private one (whsk_ or PEM), or a public one \
        (64 hex digits); `hookproof generate-secret --scheme discord` prints a private key";
    let (raw, der) = (hex::decode(text).unwrap_or_default(), decode_der(text));
    let seed =
        if raw.len() == 64 { raw.get(..32) } else { der.strip_prefix(ED25519_PRIVATE_PREFIX) };
    if let Some(seed) = seed {
        let private = SigningKey::try_from(seed).map_err(|_| INVALID)?;
        let public = private.verifying_key();
        return Ok((Some(private), public));
    }
    let point = der.strip_prefix(ED25519_PUBLIC_PREFIX).unwrap_or(&raw);
    Ok((None, VerifyingKey::try_from(point).map_err(|_| INVALID)?))
}

pub(super) struct P256Key {
    private: Option<EcdsaKeyPair>,
    public: ParsedPublicKey,
}

impl P256Key {
    /// Parses `whsk_` and a scalar in base64, or a private or public key in DER.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        const INVALID: &str = "is not a P-256 key: a private one (whsk_ or PEM), or a public one \
            (base64 or PEM); `hookproof generate-secret --scheme sendgrid` prints a private key";
        let der = match text.strip_prefix("whsk_") {
            Some(scalar) => [P256_SCALAR_PREFIX, &decode_der(scalar), P256_SCALAR_SUFFIX].concat(),
            None => decode_der(text),
        };
        let private =
            EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_ASN1_SIGNING, &der).ok();
        let public_bytes = private.as_ref().map_or(&der[..], |pair| pair.public_key().as_ref());
        let public =
            ParsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, public_bytes).map_err(|_| INVALID)?;
        Ok(Self { private, public })
    }

    pub fn can_sign(&self) -> bool {
        self.private.is_some()
    }

    /// Returns the DER signature in base64, or `None` for a public key.
    pub fn sign_content(&self, content: &[u8]) -> Option<String> {
        Some(STANDARD.encode(self.private.as_ref()?.sign(&SystemRandom::new(), content).ok()?))
    }

    pub fn is_valid_signature(&self, content: &[u8], signature: &str) -> bool {
        STANDARD.decode(signature).is_ok_and(|der| self.public.verify_sig(content, &der).is_ok())
    }

    /// Returns the SubjectPublicKeyInfo in base64.
    pub fn format_public_key(&self) -> String {
        STANDARD.encode(self.public.as_der().expect("a parsed key can be encoded").as_ref())
    }
}
