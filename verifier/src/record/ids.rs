//! Event and delivery ids.

use std::{borrow::Borrow, ops::Deref, sync::Arc};

use hookproof_proto::v1::EventIdSource;

pub const MAX_EVENT_ID_BYTES: usize = 4096;

/// The id of an event. It is empty for the requests that carry none, and cheap to clone.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct EventId(Arc<str>);

impl From<&str> for EventId {
    fn from(id: &str) -> Self {
        Self(id.into())
    }
}

impl Deref for EventId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for EventId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// How the event id of a request was found. The attempts of an inbox share a few of these.
#[derive(Debug)]
pub struct IdOrigin {
    pub source: EventIdSource,
    /// The name of the header, form field or query parameter, or the pointer.
    pub location: String,
}

impl IdOrigin {
    pub fn new(source: EventIdSource, location: &str) -> Arc<Self> {
        Arc::new(Self { source, location: location.into() })
    }
}

/// The followed sender's id for one delivery of an event.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct DeliveryId(pub String);
