//! The displayed part of a byte string.

use hookproof_proto::text::format_count;

/// The start of a body or a value, and the size of all of it.
#[derive(Clone, Copy)]
pub struct Prefix<'a> {
    pub bytes: &'a [u8],
    pub total_size: u64,
}

impl<'a> Prefix<'a> {
    pub fn new(bytes: &'a [u8], total_size: u64, max_bytes: usize) -> Self {
        let mut length = bytes.len().min(max_bytes);
        // Half of a character would be displayed as invalid bytes.
        if (length as u64) < total_size
            && let Err(error) = str::from_utf8(&bytes[..length])
            && error.error_len().is_none()
        {
            length = error.valid_up_to();
        }
        Self { bytes: &bytes[..length], total_size: total_size.max(bytes.len() as u64) }
    }

    pub fn is_truncated(self) -> bool {
        (self.bytes.len() as u64) < self.total_size
    }

    pub fn is_binary(self) -> bool {
        self.bytes.contains(&0) && str::from_utf8(self.bytes).is_err()
    }

    pub fn describe_truncation(self) -> String {
        format!("The first {} of {}.", self.bytes.len(), format_count(self.total_size, "byte"))
    }
}
