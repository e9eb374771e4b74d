//! Where a recorded redirect points.

use url::{Position, Url};

use super::request::{RecordedRequest, hash_bytes};

/// The path of an inbox's URL is this prefix and the inbox's name, below the base path.
pub const INBOX_PATH_PREFIX: &str = "/inbox/";

/// The `Location` of a response that an HTTP client can follow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RedirectTarget {
    /// A URL of the same inbox, identified by the hash of its path and query.
    Internal(u64),
    /// The inbox cannot observe a request to it.
    External,
}

impl RedirectTarget {
    pub fn is_redirect_status(status: u16) -> bool {
        matches!(status, 301..=303 | 307 | 308)
    }

    /// Resolves `location` against the URL of `request`. Returns `None` if it is malformed.
    pub fn new(location: &str, request: &RecordedRequest, inbox_name: &str) -> Option<Self> {
        let scheme = if request.is_https { "https" } else { "http" };
        let (authority, path) = (request.get_authority(), request.get_path());
        let base = Url::parse(&format!("{scheme}://{authority}{path}")).ok()?;
        let target = base.join(location).ok()?;
        let inbox_path = format!("{INBOX_PATH_PREFIX}{inbox_name}/");
        let names_inbox = |url: &Url| format!("{}/", url.path()).contains(&inbox_path);
        // A request that names no inbox reached the default one, which receives every other path.
        let is_internal =
            names_inbox(&target) || (!names_inbox(&base) && target.origin() == base.origin());
        let path = &target[Position::BeforePath..Position::AfterQuery];
        Some(if is_internal { Self::Internal(hash_bytes(path.as_bytes())) } else { Self::External })
    }

    /// Returns the target that leads to `request`.
    pub fn from_request(request: &RecordedRequest) -> Self {
        Self::Internal(hash_bytes(request.get_path().as_bytes()))
    }
}
