//! Inboxes: how they classify requests, which script step responds, and what they retain.

mod classify;
mod content_encoding;
mod document;
mod event;
mod event_log;
mod eviction;
mod fingerprints;
mod id_locator;
mod log_index;
mod read;
mod redirects;
mod registry;
mod script;
mod state;
mod tombstones;
mod verifications;

pub use self::{
    classify::{Classification, Rejection},
    content_encoding::{DecodeError, decode_body},
    document::read_document,
    event::Event,
    event_log::{AttemptHandle, EventLog, RecordedArrival},
    id_locator::{Location as IdLocation, get_header_text},
    read::BODY_PREVIEW_BYTES,
    registry::{InboxRegistry, validate_inbox_name},
    script::{Script, Step},
    state::{Inbox, MAX_CONCURRENT_FORWARDS, Subscription},
    verifications::Verification,
};
