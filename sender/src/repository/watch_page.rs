//! Reads the log from a subscriber's cursor. Each matching event that was removed after the cursor
//! was issued is either restored from its removal record, or reported as an error.

use std::sync::Arc;

use hookproof_proto::limits::MIB;

use super::{
    error::Result,
    filter::{Filter, TENANT_LABEL},
    handle::Repository,
    log_scan::LogEntry,
};
use crate::{
    domain::{
        event_log::{Cursor, CursorError},
        ids::{DeduplicationKey, DeliveryId, LogPosition, Scope},
        metadata::StoreMetadata,
    },
    store::format::{RemovalRecord, RemovedDelivery, keys},
};

const REMOVAL_BATCH_SIZE: u64 = 16;
/// One page reads about this much of the removal log, so that other work can use the store.
const MAX_SCANNED_REMOVAL_BYTES: usize = 4 * MIB;

pub struct WatchPage {
    pub entries: Vec<LogEntry>,
    /// The cursor from which to read the next page.
    pub next_cursor: Cursor,
    pub is_caught_up: bool,
    /// The names in `filter.delivery_names` that belong to no stored delivery.
    pub missing_names: Vec<String>,
}

/// The result of checking a cursor against the removal log.
struct RemovalScan {
    /// The removed events that match the filter and follow the cursor.
    entries: Vec<LogEntry>,
    /// The number of leading removals that have no such event.
    cleared_count: u64,
    is_complete: bool,
}

impl Repository {
    pub fn read_watch_page(&mut self, filter: &Filter, mut cursor: Cursor) -> Result<WatchPage> {
        let page = self.read_log_page(filter, cursor.after)?;
        let metadata = page.final_metadata;
        cursor.check_resumable(&metadata)?;

        let is_missing = |name: &&String| {
            let id = metadata.parse_delivery_name(name);
            id.is_none_or(|id| page.candidate_ids.binary_search(&id).is_err())
        };
        let missing_names: Vec<_> =
            filter.delivery_names.iter().filter(is_missing).cloned().collect();
        if metadata.last_removed_event <= cursor.after {
            cursor.removal_count = metadata.removal_count;
        } else if !filter.delivery_names.is_empty() && missing_names.is_empty() {
            cursor.removal_count = page.metadata.removal_count;
        }

        let scan = self.scan_removals(filter, cursor, &metadata)?;
        let has_same_removals = page.metadata.removal_count == metadata.removal_count;
        let is_caught_up = scan.is_complete && page.is_last() && has_same_removals;
        let scanned_through = if scan.is_complete { page.scanned_through } else { cursor.after };
        let mut entries = page.entries;
        if !scan.entries.is_empty() {
            entries.extend(scan.entries);
            entries.sort_by_key(|entry| entry.position);
            entries.dedup_by_key(|entry| entry.position);
        }
        entries.retain(|entry| entry.position <= scanned_through);
        let mut next_cursor = Cursor::new(&metadata, scanned_through);
        next_cursor.removal_count = scan.cleared_count;
        Ok(WatchPage { entries, next_cursor, is_caught_up, missing_names })
    }

    /// Reads the removal records that follow `cursor.removal_count`.
    fn scan_removals(
        &mut self,
        filter: &Filter,
        cursor: Cursor,
        metadata: &StoreMetadata,
    ) -> Result<RemovalScan> {
        let cleared_count = cursor.removal_count;
        let mut scan = RemovalScan { entries: Vec::new(), cleared_count, is_complete: true };
        if cleared_count == metadata.removal_count {
            return Ok(scan);
        }
        let matcher = RemovalMatcher::new(filter, metadata);
        let mut scanned_count = cleared_count;
        let mut scanned_bytes = 0;
        while scanned_count < metadata.removal_count {
            if scanned_bytes > MAX_SCANNED_REMOVAL_BYTES {
                if scan.cleared_count == cursor.removal_count {
                    return Err(CursorError::Expired(cursor).into());
                }
                scan.is_complete = false;
                break;
            }
            let last_key = keys::build_removal_key(scanned_count);
            let limit = REMOVAL_BATCH_SIZE.min(metadata.removal_count - scanned_count) as usize;
            let records = self.store.list_records(keys::REMOVAL_PREFIX, &last_key, limit)?;
            if records.len() < limit {
                return Err(CursorError::Expired(cursor).into());
            }
            for (key, value) in records {
                scanned_count += 1;
                scanned_bytes += value.len();
                if key != keys::build_removal_key(scanned_count) {
                    return Err(CursorError::Expired(cursor).into());
                }
                let record: RemovalRecord = self.cipher.decrypt_record(&value)?;
                for removed in record.deliveries {
                    if matcher.may_match(&removed) {
                        append_unread_events(removed, cursor, metadata, &mut scan.entries)?;
                    }
                }
                if scan.entries.is_empty() {
                    scan.cleared_count = scanned_count;
                }
            }
        }
        Ok(scan)
    }
}

/// Appends the events of `removed` that follow `cursor`. Fails if one of them was discarded.
fn append_unread_events(
    removed: RemovedDelivery,
    cursor: Cursor,
    metadata: &StoreMetadata,
    entries: &mut Vec<LogEntry>,
) -> Result<()> {
    if LogPosition(removed.last_discarded_event) > cursor.after {
        let delivery_name = metadata.format_delivery_name(DeliveryId(removed.id));
        return Err(CursorError::EventsRemoved { cursor, delivery_name }.into());
    }
    let Some(spec) = removed.spec.map(Arc::from) else { return Ok(()) };
    for (position, event) in removed.events {
        let position = LogPosition(position);
        if position > cursor.after {
            entries.push(LogEntry { position, event: event.try_into()?, spec: Arc::clone(&spec) });
        }
    }
    Ok(())
}

/// Applies a filter to the fields that a removal record has.
struct RemovalMatcher<'a> {
    filter: &'a Filter,
    /// The ids of `filter.delivery_names`, in ascending order.
    ids: Vec<DeliveryId>,
    event_key: DeduplicationKey,
    tenant_scope: Option<Scope>,
}

impl<'a> RemovalMatcher<'a> {
    fn new(filter: &'a Filter, metadata: &StoreMetadata) -> Self {
        let names = filter.delivery_names.iter();
        let mut ids: Vec<_> = names.filter_map(|name| metadata.parse_delivery_name(name)).collect();
        ids.sort_unstable();
        let event_key = DeduplicationKey::new(&filter.event_id, Scope::default());
        let tenant_scope = filter.labels.get(TENANT_LABEL).map(|tenant| Scope::from_tenant(tenant));
        Self { filter, ids, event_key, tenant_scope }
    }

    /// Without a spec, only the delivery id, the event id and the tenant can exclude `removed`.
    fn may_match(&self, removed: &RemovedDelivery) -> bool {
        let Self { filter, ids, event_key, tenant_scope } = self;
        let key = DeduplicationKey(removed.deduplication_key);
        (filter.delivery_names.is_empty() || ids.binary_search(&DeliveryId(removed.id)).is_ok())
            && (filter.event_id.is_empty() || event_key.to_event_range().contains(&key))
            && tenant_scope
                .zip(removed.tenant_scope)
                .is_none_or(|(expected, actual)| expected.0 == actual)
            && removed.spec.as_ref().is_none_or(|spec| filter.matches_spec(spec))
    }
}
