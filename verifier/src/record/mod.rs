//! The recorded data that inboxes store and the evaluator reads. It has no locks and no I/O.

mod attempt;
mod history;
mod ids;
mod position;
mod redirect;
mod request;
mod sender_report;

pub use self::{
    attempt::{Attempt, Disposition, RecordedResponse, RetryAfter, is_body_fault},
    history::{EventHistory, LogEntry},
    ids::{DeliveryId, EventId, IdOrigin, MAX_EVENT_ID_BYTES},
    position::LogPosition,
    redirect::{INBOX_PATH_PREFIX, RedirectTarget},
    request::{RecordedRequest, hash_bytes},
    sender_report::{
        DeliveryIdentity, OutcomeSource, ReportedAttempt, ReportedOutcome, SenderEvent,
        to_system_time,
    },
};
