//! Compares bodies, also after their bytes have been evicted.

use bytes::Bytes;
use hookproof_proto::text::format_count;

use crate::record::{RecordedRequest, hash_bytes};

/// The size and hash of a body, and its bytes while they are retained.
#[derive(Debug, Clone)]
pub struct BodyDigest {
    bytes: Option<Bytes>,
    size: usize,
    hash: u64,
}

impl BodyDigest {
    pub fn new(bytes: Bytes) -> Self {
        Self { size: bytes.len(), hash: hash_bytes(&bytes), bytes: Some(bytes) }
    }

    pub fn from_request(request: &RecordedRequest) -> Self {
        let bytes = request.get_complete_body().cloned();
        Self { bytes, size: request.body_size, hash: request.body_hash }
    }

    pub fn clone_without_bytes(&self) -> Self {
        Self { bytes: None, ..*self }
    }

    /// Returns `None` for equal bodies. The text has sizes and an offset but no content, which
    /// can be secret.
    pub fn describe_difference(&self, expected: &Self) -> Option<String> {
        if self.size == expected.size && self.hash == expected.hash {
            return None;
        }
        let sizes = format!("{} against {}", format_count(self.size, "byte"), expected.size);
        let (Some(actual), Some(expected)) = (&self.bytes, &expected.bytes) else {
            return Some(sizes);
        };
        let offset = actual.iter().zip(expected).take_while(|(left, right)| left == right).count();
        Some(format!("{sizes}, first differing at offset {offset}"))
    }
}
