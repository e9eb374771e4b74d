//! Hashes whose values are stored, and so must never change between versions.

use sha2::{Digest, Sha256};

/// Returns the SHA-256 of `parts`, each prefixed with its length.
pub fn compute_digest(parts: &[&[u8]]) -> [u8; 32] {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u32).to_be_bytes());
        hasher.update(part);
    }
    hasher.finalize().into()
}

/// Returns the first `N` bytes of [`compute_digest`].
pub fn compute_digest_prefix<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    *compute_digest(parts).first_chunk().expect("N is at most 32")
}

pub fn compute_hash64(parts: &[&[u8]]) -> u64 {
    u64::from_be_bytes(compute_digest_prefix(parts))
}
