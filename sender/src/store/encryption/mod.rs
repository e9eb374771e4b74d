//! Encryption at rest, and the rotation of its key.
//!
//! Every sender of a store encrypts with the active key, which the store's metadata names.
//! Plaintext counts as one more key, so a store's first key arrives by a rotation too.
//! `repository` encrypts specs and records, whose stored bytes it handles itself, and
//! `encrypted_store` encrypts payloads and events.

mod cipher;
mod encrypted_store;
mod rotation;
#[cfg(test)]
mod tests;

pub use self::{
    cipher::{Cipher, MAX_ENCRYPTED_PAYLOAD_BYTES},
    encrypted_store::open_encrypted_store,
    rotation::{RotationStatus, advance_rotation, start_rotation},
};
