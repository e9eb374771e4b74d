//! A scanned range of the log, from which each reader selects its own page.

use std::sync::Arc;

use hookproof_proto::limits::MIB;
use prost::Message;

use super::filter::Filter;
use crate::{
    domain::{
        event_log::{LogEvent, LogEventKind},
        ids::{DeliveryId, LogPosition},
        metadata::StoreMetadata,
    },
    store::format::DeliverySpec,
};

/// Bounds the memory that a subscriber holds.
const MAX_PAGE_BYTES: usize = MIB / 2;
/// The approximate size of an event, excluding its attempt, outcome or replay record.
const EVENT_OVERHEAD_BYTES: usize = 24;
const MAX_SHARED_SCAN_BYTES: usize = 2 * MIB;

#[derive(Clone)]
pub struct LogEntry {
    pub position: LogPosition,
    pub event: LogEvent,
    pub spec: Arc<DeliverySpec>,
}

impl LogEntry {
    pub fn estimate_response_size(&self) -> usize {
        let body_bytes = match &self.event.kind {
            LogEventKind::Accepted => 0,
            LogEventKind::Attempt { attempt, .. } => attempt.encoded_len(),
            LogEventKind::Outcome(outcome) => outcome.encoded_len(),
            LogEventKind::Replayed(record) => record.encoded_len(),
        };
        EVENT_OVERHEAD_BYTES + body_bytes + self.spec.redacted_url.len()
    }
}

/// The matching events among the positions up to `scanned_through`.
pub struct LogPage {
    /// The metadata before the events were read.
    pub metadata: StoreMetadata,
    /// The metadata after that. It shows whether a transaction removed rows during the read.
    pub final_metadata: StoreMetadata,
    pub entries: Vec<LogEntry>,
    pub scanned_through: LogPosition,
    /// The stored deliveries whose event chains were read. Empty if the log was scanned instead.
    pub candidate_ids: Vec<DeliveryId>,
}

impl LogPage {
    pub fn is_last(&self) -> bool {
        self.scanned_through == self.metadata.last_event
    }
}

/// The events that follow `after`, before any filter is applied.
pub(super) struct LogScan {
    pub after: LogPosition,
    pub page: LogPage,
}

impl LogScan {
    /// Whether a reader at `position` can advance with this scan, or learn that it is caught up.
    pub fn covers_position(&self, position: LogPosition) -> bool {
        let Self { after, page } = self;
        (*after..page.scanned_through).contains(&position)
            || position == page.scanned_through && page.is_last()
    }

    pub fn select_page(&self, filter: &Filter, after: LogPosition) -> LogPage {
        let candidate_ids = self.page.candidate_ids.clone();
        let mut page = LogPage { entries: Vec::new(), candidate_ids, ..self.page };
        let mut page_bytes = 0;
        let is_match =
            |entry: &&LogEntry| entry.position > after && filter.matches_spec(&entry.spec);
        for entry in self.page.entries.iter().filter(is_match) {
            page_bytes += entry.estimate_response_size();
            page.entries.push(entry.clone());
            if page_bytes > MAX_PAGE_BYTES {
                page.scanned_through = entry.position;
                break;
            }
        }
        page
    }

    pub fn is_shareable(&self) -> bool {
        let get_size = |entry: &LogEntry| entry.estimate_response_size() + entry.spec.encoded_len();
        self.page.entries.iter().map(get_size).sum::<usize>() <= MAX_SHARED_SCAN_BYTES
    }
}
