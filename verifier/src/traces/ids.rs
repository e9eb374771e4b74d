//! The ids by which a trace can be found.

use std::fmt;

/// The span attributes whose values are indexed.
pub const ID_ATTRIBUTES: [&str; 2] = ["hookproof.delivery.id", "hookproof.event.id"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TraceId(pub [u8; 16]);

impl TraceId {
    pub fn from_hex(text: &str) -> Option<Self> {
        hex::FromHex::from_hex(text).ok().map(Self)
    }
}

impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
