//! The target of a delivery or of raw requests.

use hookproof_proto::v1;

use super::inbox::Inbox;

/// An `&Inbox`, or the URL of any receiver.
pub struct Destination {
    pub(super) url: String,
    pub(super) inbox: Option<Inbox>,
}

impl Destination {
    /// Returns the signing that the inbox verifies, so that requests to it pass by default.
    pub(super) fn get_signing(&self) -> Option<v1::Signing> {
        self.inbox.as_ref()?.signing.clone()
    }
}

impl From<&Inbox> for Destination {
    fn from(inbox: &Inbox) -> Self {
        Self { url: inbox.url.clone(), inbox: Some(inbox.clone()) }
    }
}

impl<T: AsRef<str>> From<T> for Destination {
    fn from(url: T) -> Self {
        Self { url: url.as_ref().into(), inbox: None }
    }
}
