//! Default limits that more than one program must know.

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

pub const MAX_PAYLOAD_BYTES: usize = 32 * MIB;
pub const MAX_HEADER_BYTES: usize = 64 * KIB;
/// Responses stay under this, which is safely below the 4 MiB that gRPC clients accept by default.
pub const MAX_RESPONSE_BYTES: usize = 3 * MIB;
/// The limit on one list in a request. No flag raises it.
pub const MAX_LIST_ITEMS: usize = 100_000;
pub const MAX_POLICY_ATTEMPTS: usize = 10_000;
/// The limit on the items of one Submit, and on its targets.
pub const MAX_SUBMIT_ITEMS: usize = 1000;

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;

/// Returns the number of items to return for a request's `page_size`.
pub fn clamp_page_size(requested: u32) -> usize {
    match requested {
        0 => DEFAULT_PAGE_SIZE,
        size => MAX_PAGE_SIZE.min(size as usize),
    }
}
