//! The events of the log, and the cursors that clients resume from.

use std::{fmt, str::FromStr};

use hookproof_proto::{ValidationError, text::quote_text, v1};

use super::{
    ids::{DeliveryId, LogPosition},
    metadata::StoreMetadata,
    time::WallTime,
};

#[derive(Debug, Clone, PartialEq)]
pub struct LogEvent {
    pub delivery: DeliveryId,
    /// The same delivery's previous event, so that reading its history needs no scan.
    pub previous: LogPosition,
    pub time: WallTime,
    pub run: u32,
    pub kind: LogEventKind,
}

#[derive(Debug, Clone, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a box would add an allocation to each attempt")]
pub enum LogEventKind {
    Accepted,
    Attempt {
        attempt: v1::Attempt,
        /// When the preceding delay began, if the attempt followed one.
        delay_started_at: Option<WallTime>,
    },
    Outcome(v1::Outcome),
    Replayed(v1::ReplayRecord),
}

/// A position in one store's log, in the form that is given to clients.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cursor {
    log_id: u32,
    pub after: LogPosition,
    /// The store's `last_expired_event` when the cursor was issued. Dead letters outlive that
    /// position, so a cursor below it is valid unless the position has advanced.
    last_expired_event: LogPosition,
    /// The first `removal_count` removals took no event that the subscriber has yet to receive.
    pub removal_count: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum CursorError {
    #[error(
        "cursor {0} is from another store, or from before a restore; \
         watch again with no cursor, which starts at the oldest event"
    )]
    Foreign(Cursor),
    #[error(
        "cursor {0} has expired: retention, Purge or damage removed events after it; \
         watch again with no cursor, which starts at the oldest event"
    )]
    Expired(Cursor),
    #[error(
        "cursor {cursor} has expired: retention or Purge removed events after it, including \
         those of delivery {delivery_name}; watch again with no cursor, which starts at the \
         oldest event"
    )]
    EventsRemoved { cursor: Cursor, delivery_name: String },
}

impl Cursor {
    pub fn new(metadata: &StoreMetadata, after: LogPosition) -> Self {
        let StoreMetadata { log_id, last_expired_event, removal_count, .. } = *metadata;
        Self { log_id, after, last_expired_event, removal_count }
    }

    /// Fails if this cursor is not from the store's log, or if events after it were removed with
    /// no removal record.
    pub fn check_resumable(self, metadata: &StoreMetadata) -> Result<(), CursorError> {
        if self.log_id != metadata.log_id
            || self.after > metadata.last_event
            || self.removal_count > metadata.removal_count
        {
            Err(CursorError::Foreign(self))
        } else if metadata.last_expired_event > self.after.max(self.last_expired_event) {
            Err(CursorError::Expired(self))
        } else {
            Ok(())
        }
    }
}

impl FromStr for Cursor {
    type Err = ValidationError;

    fn from_str(text: &str) -> Result<Self, ValidationError> {
        let numbers: Option<Vec<u64>> =
            text.split('-').map(|part| u64::from_str_radix(part, 16).ok()).collect();
        if let Some(&[log_id, after, expired, ref suffix @ ..]) = numbers.as_deref()
            && suffix.len() <= 1
            && let Ok(log_id) = log_id.try_into()
        {
            let removal_count = suffix.first().copied().unwrap_or(0);
            let last_expired_event = expired.into();
            return Ok(Self { log_id, after: after.into(), last_expired_event, removal_count });
        }
        let problem = format!("{} is not a cursor from this stream", quote_text(text));
        Err(ValidationError::new("after_cursor", problem))
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{:08x}-{:x}-{:x}",
            self.log_id, self.after.0, self.last_expired_event.0
        )?;
        if self.removal_count > 0 {
            write!(formatter, "-{:x}", self.removal_count)?;
        }
        Ok(())
    }
}
