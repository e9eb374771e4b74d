//! The sender's keys, and the form of an encrypted value.
//!
//! A value is a tag, followed by the plaintext or by a nonce and the ciphertext. A plaintext payload
//! has no tag and can start with any bytes, so an encrypted one is the key's id and then a value.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use chacha20poly1305::{
    KeyInit, XChaCha20Poly1305, XNonce,
    aead::{Aead, AeadInOut},
};
use hookproof_runtime::{Error, auth::read_secret};
use prost::Message;

use crate::{
    domain::{
        hash::{compute_digest, compute_hash64},
        metadata::KeyId,
    },
    store::{
        embedded::MAX_PAYLOAD_BYTES,
        error::{Result, StoreError},
    },
};

const PLAINTEXT_TAG: u8 = 0;
const ENCRYPTED_TAG: u8 = 1;
const NONCE_BYTES: usize = 24;
const MAC_BYTES: usize = 16;
const KEY_ID_BYTES: usize = size_of::<KeyId>();
pub const PAYLOAD_OVERHEAD_BYTES: usize = KEY_ID_BYTES + 1 + NONCE_BYTES + MAC_BYTES;
pub const MAX_ENCRYPTED_PAYLOAD_BYTES: usize = MAX_PAYLOAD_BYTES - PAYLOAD_OVERHEAD_BYTES;
/// The key is hashed without stretching, so it must have enough entropy by itself.
const MIN_KEY_LENGTH: usize = 16;
const KEY_FILE_ROLE: &str = "a secret key file";

fn generate_random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

struct Key {
    id: KeyId,
    aead: XChaCha20Poly1305,
}

impl Key {
    fn from_secret(secret: &str) -> Self {
        Self {
            id: KeyId(compute_hash64(&[b"key id", secret.as_bytes()]).max(1)),
            aead: XChaCha20Poly1305::new(&compute_digest(&[secret.as_bytes()]).into()),
        }
    }

    /// Returns `prefix` followed by the encrypted value.
    fn encrypt_value(&self, prefix: &[u8], plaintext: &[u8]) -> Bytes {
        let nonce = generate_random_bytes::<NONCE_BYTES>();
        let mut value = [prefix, &[ENCRYPTED_TAG], &nonce, plaintext, &[0; MAC_BYTES]].concat();
        let (body, mac) = value[prefix.len() + 1 + NONCE_BYTES..].split_at_mut(plaintext.len());
        let computed_mac = (self.aead)
            .encrypt_inout_detached(&XNonce::from(nonce), &[], body.into())
            .expect("stored values are far below the cipher's size limit");
        mac.copy_from_slice(&computed_mac);
        value.into()
    }

    fn decrypt_value(&self, stored: &[u8]) -> Option<Bytes> {
        let (nonce, ciphertext) = stored.strip_prefix(&[ENCRYPTED_TAG])?.split_first_chunk()?;
        let nonce: [u8; NONCE_BYTES] = *nonce;
        self.aead.decrypt(&XNonce::from(nonce), ciphertext).ok().map(Bytes::from)
    }
}

/// Encrypts with the active key, and decrypts with any. Its clones share which key is active.
#[derive(Clone, Default)]
pub struct Cipher {
    /// The key of `--secret-key-file`, followed by the previous keys.
    keys: Arc<[Key]>,
    active_key_id: Arc<AtomicU64>,
}

impl Cipher {
    pub fn from_key_files(
        path: Option<&Path>,
        previous_paths: &[PathBuf],
    ) -> std::result::Result<Self, Error> {
        let mut secrets = Vec::new();
        for path in path.into_iter().chain(previous_paths.iter().map(PathBuf::as_path)) {
            let secret = read_secret(KEY_FILE_ROLE, path)?;
            let advice = "make one with: openssl rand -base64 32";
            if secret.len() < MIN_KEY_LENGTH {
                let problem = format!("the key is under {MIN_KEY_LENGTH} characters; {advice}");
                return Err(Error::file(KEY_FILE_ROLE, path, problem));
            } else if secrets.first() == Some(&secret) {
                let problem = format!("--secret-key-file needs a key other than this; {advice}");
                return Err(Error::file(KEY_FILE_ROLE, path, problem));
            }
            secrets.push(secret);
        }
        Ok(Self::from_secrets(&secrets))
    }

    /// The first of `secrets` is the target key. No key is active until a store is opened.
    pub fn from_secrets(secrets: &[impl AsRef<str>]) -> Self {
        let keys = secrets.iter().map(|secret| Key::from_secret(secret.as_ref())).collect();
        Self { keys, ..Self::default() }
    }

    /// Returns a cipher with the same keys, for another store.
    pub(super) fn clone_keys(&self) -> Self {
        Self { keys: self.keys.clone(), ..Self::default() }
    }

    pub fn has_key(&self) -> bool {
        !self.keys.is_empty()
    }

    /// Returns the key that the store should have, according to this sender's flags.
    pub(super) fn get_target_key_id(&self) -> KeyId {
        self.keys.first().map_or(KeyId::PLAINTEXT, |key| key.id)
    }

    pub(super) fn get_active_key_id(&self) -> KeyId {
        KeyId(self.active_key_id.load(Relaxed))
    }

    pub(super) fn can_decrypt(&self, id: KeyId) -> bool {
        id == KeyId::PLAINTEXT || self.find_key(id).is_some()
    }

    pub(super) fn activate_key(&self, id: KeyId) -> Result<()> {
        if !self.can_decrypt(id) {
            return Err(self.build_key_error());
        }
        self.active_key_id.store(id.0, Relaxed);
        Ok(())
    }

    fn find_key(&self, id: KeyId) -> Option<&Key> {
        self.keys.iter().find(|key| key.id == id)
    }

    fn build_key_error(&self) -> StoreError {
        if self.has_key() { StoreError::KeyMismatch } else { StoreError::KeyMissing }
    }

    pub fn is_encrypting(&self) -> bool {
        self.get_active_key_id() != KeyId::PLAINTEXT
    }

    pub fn encrypt_record(&self, record: &impl Message) -> Bytes {
        self.encrypt_bytes(&record.encode_to_vec())
    }

    pub fn decrypt_record<M: Message + Default>(&self, stored: &Bytes) -> Result<M> {
        Ok(M::decode(&self.decrypt_bytes(stored)?[..])?)
    }

    /// Returns a stored value encrypted with the active key. It is unchanged if it already was.
    pub fn reencrypt_value(&self, stored: &Bytes) -> Result<Bytes> {
        let (key_id, plaintext) = self.identify_and_decrypt(stored)?;
        let is_current = key_id == self.get_active_key_id();
        Ok(if is_current { stored.clone() } else { self.encrypt_bytes(&plaintext) })
    }

    pub fn encrypt_bytes(&self, plaintext: &[u8]) -> Bytes {
        match self.find_key(self.get_active_key_id()) {
            Some(key) => key.encrypt_value(&[], plaintext),
            None => [&[PLAINTEXT_TAG], plaintext].concat().into(),
        }
    }

    pub fn decrypt_bytes(&self, stored: &Bytes) -> Result<Bytes> {
        Ok(self.identify_and_decrypt(stored)?.1)
    }

    /// Returns the key that encrypted `stored`, and the plaintext.
    pub(super) fn identify_and_decrypt(&self, stored: &Bytes) -> Result<(KeyId, Bytes)> {
        match stored.first() {
            Some(&PLAINTEXT_TAG) => Ok((KeyId::PLAINTEXT, stored.slice(1..))),
            Some(&ENCRYPTED_TAG) => (self.keys.iter())
                .find_map(|key| Some((key.id, key.decrypt_value(stored)?)))
                .ok_or_else(|| self.build_key_error()),
            _ => Err(StoreError::Damaged("a value has an invalid encryption header".into())),
        }
    }

    pub(super) fn encrypt_payload(&self, payload: &Bytes) -> Bytes {
        match self.find_key(self.get_active_key_id()) {
            Some(key) => key.encrypt_value(&key.id.0.to_be_bytes(), payload),
            None => payload.clone(),
        }
    }

    /// Returns the key that encrypted `stored` and the plaintext, or `None` if it is damaged.
    pub(super) fn decrypt_payload(&self, stored: Bytes) -> Option<(KeyId, Bytes)> {
        match stored.first_chunk().and_then(|id| self.find_key(KeyId(u64::from_be_bytes(*id)))) {
            Some(key) => Some((key.id, key.decrypt_value(&stored[KEY_ID_BYTES..])?)),
            None => Some((KeyId::PLAINTEXT, stored)),
        }
    }
}
