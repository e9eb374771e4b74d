//! Webhook signatures. One implementation signs and verifies every scheme.

mod body_signature;
mod diagnose;
mod key;
mod key_pair;
mod mac;
pub(crate) mod provider;
mod scheme;
mod signer;
mod template;
mod url_signature;
mod verify;

pub use self::{
    diagnose::diagnose,
    key::encode_secret,
    provider::{DEFAULT_TOLERANCE, Mechanism, SCHEMES, SdkQuirk},
    scheme::Scheme,
    signer::{MAX_SECRETS, Message, RequestChanges, Signer, to_unix_seconds},
    url_signature::rebuild_url,
    verify::Rejection,
};
