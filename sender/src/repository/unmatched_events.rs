//! Purge and retention for the published events that have no delivery.

use std::time::Duration;

use hookproof_proto::{ValidationError, v1};

use super::{
    batch::{BatchOperation, BatchStatus, MAX_BATCH_PAYLOAD_BYTES, MAX_BATCH_ROWS},
    error::Result,
    filter::{ENDPOINT_LABEL, Filter, TENANT_LABEL},
    published_events::EVENT_BATCH_SIZE,
    transaction::Transaction,
};
use crate::{
    domain::time::MonotonicTime,
    store::format::{PublishedEventRecord, UnmatchedEventRecord, keys},
};

#[derive(Clone)]
pub enum UnmatchedEventSelector {
    Matching(Filter),
    OlderThan(Duration),
}

impl UnmatchedEventSelector {
    /// Returns `None` if `filter` has a condition that only a delivery can meet.
    pub fn from_filter(
        filter: &v1::DeliveryFilter,
    ) -> std::result::Result<Option<Self>, ValidationError> {
        let applies_to_events = filter.delivery_ids.is_empty()
            && filter.url_prefix.is_empty()
            && filter.states.is_empty()
            && !filter.labels.contains_key(ENDPOINT_LABEL);
        applies_to_events.then(|| Filter::new(filter.clone()).map(Self::Matching)).transpose()
    }

    fn build_key_prefix(&self) -> Vec<u8> {
        match self {
            Self::Matching(Filter { event_id, .. }) if !event_id.is_empty() => {
                keys::build_unmatched_event_prefix(event_id)
            }
            _ => keys::UNMATCHED_EVENT_PREFIX.into(),
        }
    }

    /// Applies the conditions that do not need the event itself.
    fn may_match(&self, record: &UnmatchedEventRecord, now: MonotonicTime) -> bool {
        match self {
            Self::Matching(filter) => filter.labels.get(TENANT_LABEL).is_none_or(|tenant| {
                record.event_key.starts_with(&keys::build_event_prefix(tenant))
            }),
            Self::OlderThan(retention) => record.get_creation_time() <= now - *retention,
        }
    }

    fn matches_event(&self, event: &PublishedEventRecord) -> bool {
        match self {
            Self::Matching(filter) => filter.matches_spec(&event.spec),
            Self::OlderThan(_) => true,
        }
    }
}

#[derive(Clone)]
pub struct UnmatchedEventRemoval {
    selector: UnmatchedEventSelector,
    last_scanned_key: Vec<u8>,
    pub removed_count: u64,
}

impl UnmatchedEventRemoval {
    pub fn new(selector: UnmatchedEventSelector) -> Self {
        Self { selector, last_scanned_key: Vec::new(), removed_count: 0 }
    }
}

impl BatchOperation for UnmatchedEventRemoval {
    fn run_batch(&mut self, transaction: &mut Transaction<'_>) -> Result<BatchStatus> {
        if transaction.repository.snapshot.is_some() {
            return Ok(BatchStatus::Blocked);
        }
        let (prefix, store) = (self.selector.build_key_prefix(), &mut transaction.repository.store);
        let records = store.list_records(&prefix, &self.last_scanned_key, MAX_BATCH_ROWS)?;
        let mut is_complete = records.len() < MAX_BATCH_ROWS;
        let (mut index_keys, mut event_keys) = (Vec::new(), Vec::new());
        for (key, value) in records {
            if event_keys.len() == EVENT_BATCH_SIZE {
                is_complete = false;
                break;
            }
            let record = transaction.repository.cipher.decrypt_record(&value)?;
            // An earlier operation in this transaction may have backfilled or removed the event.
            if self.selector.may_match(&record, transaction.now.monotonic)
                && !transaction.changes.records.contains_key(&key)
            {
                index_keys.push(key.clone());
                event_keys.push(record.event_key);
            }
            self.last_scanned_key = key;
        }

        let mut removed_bytes = 0;
        for (key, value) in index_keys.into_iter().zip(transaction.get_stored_values(&event_keys)?)
        {
            let Some(value) = value else { continue };
            let event = transaction.repository.cipher.decrypt_record(&value)?;
            if self.selector.matches_event(&event) {
                transaction.remove_event(&event);
                transaction.remove_payload(&event.spec);
                self.removed_count += 1;
                removed_bytes += event.spec.get_payload_size();
            }
            if removed_bytes > MAX_BATCH_PAYLOAD_BYTES {
                self.last_scanned_key = key;
                return Ok(BatchStatus::Incomplete);
            }
        }
        Ok(if is_complete { BatchStatus::Complete } else { BatchStatus::Incomplete })
    }
}
