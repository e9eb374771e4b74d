//! HMAC with each hash function that a scheme can name.

use hmac::{Hmac, KeyInit, Mac};
use sha1::Sha1;
use sha2::{Sha256, Sha512};

use crate::text::quote_text;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum HashFunction {
    Sha1,
    Sha256,
    Sha512,
}

impl HashFunction {
    /// Accepts any letter case and a hyphen, as in `SHA-1`. An empty `name` selects SHA-256.
    pub fn from_name(name: &str) -> Result<Self, String> {
        match name.trim().to_ascii_lowercase().replace('-', "").as_str() {
            "sha1" => Ok(Self::Sha1),
            "" | "sha256" => Ok(Self::Sha256),
            "sha512" => Ok(Self::Sha512),
            _ => Err(format!("{} is not one of sha1, sha256, sha512", quote_text(name))),
        }
    }
}

/// The variants that no provider uses are boxed, so that they do not enlarge every key.
#[derive(Clone)]
pub(super) enum HmacKey {
    Sha1(Box<Hmac<Sha1>>),
    Sha256(Hmac<Sha256>),
    Sha512(Box<Hmac<Sha512>>),
}

impl HmacKey {
    pub fn new(hash: HashFunction, secret: &[u8]) -> Self {
        let key = match hash {
            HashFunction::Sha1 => Hmac::new_from_slice(secret).map(Box::new).map(Self::Sha1),
            HashFunction::Sha256 => Hmac::new_from_slice(secret).map(Self::Sha256),
            HashFunction::Sha512 => Hmac::new_from_slice(secret).map(Box::new).map(Self::Sha512),
        };
        key.expect("HMAC takes a key of any length")
    }

    /// Returns the MAC of the concatenated `parts`, as `encode` formats it.
    pub fn compute_mac<'a>(
        &self,
        parts: impl Iterator<Item = &'a [u8]>,
        encode: impl FnOnce(&[u8]) -> String,
    ) -> String {
        match self {
            Self::Sha1(mac) => encode(&digest_parts(&**mac, parts)),
            Self::Sha256(mac) => encode(&digest_parts(mac, parts)),
            Self::Sha512(mac) => encode(&digest_parts(&**mac, parts)),
        }
    }
}

fn digest_parts<'a, M: Mac + Clone>(
    mac: &M,
    parts: impl Iterator<Item = &'a [u8]>,
) -> hmac::digest::Output<M> {
    parts.fold(mac.clone(), Mac::chain_update).finalize().into_bytes()
}
