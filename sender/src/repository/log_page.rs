//! Reads the log a page at a time, for subscribers and the span export.

use foldhash::HashMap;

use super::{
    filter::Filter,
    handle::Repository,
    log_scan::{LogEntry, LogPage, LogScan},
};
use crate::{
    domain::{
        event_log::LogEvent,
        ids::{DeliveryId, LogPosition},
        metadata::StoreMetadata,
    },
    store::Result,
};

const MAX_PAGE_EVENTS: usize = 512;
/// A reader this many events behind checks whether its filter matches only a few deliveries.
const MIN_LAG_FOR_SEARCH: u64 = 16 * MAX_PAGE_EVENTS as u64;
/// `share_log_reads` keeps this many scans.
const MAX_SHARED_SCANS: usize = 4;

impl Repository {
    /// Lets the calls of `read_log_page` in `run_reads` share their scans of the log, so that a
    /// commit costs the same queries for any number of subscribers. Each of those reads must have
    /// been requested before this call, or it could miss the commit that prompted it.
    pub fn share_log_reads<T>(&mut self, run_reads: impl FnOnce(&mut Self) -> T) -> T {
        self.shared_log_scans = Some(Vec::new());
        let result = run_reads(self);
        self.shared_log_scans = None;
        result
    }

    pub fn read_log_page(&mut self, filter: &Filter, after: LogPosition) -> Result<LogPage> {
        let shared_scan = (self.shared_log_scans.iter().flatten())
            .find(|scan| !filter.is_indexed() && scan.covers_position(after));
        if let Some(scan) = shared_scan {
            return Ok(scan.select_page(filter, after));
        }
        let metadata = self.store.get_metadata()?;
        if let Some(ids) = self.find_all_candidates(filter, &metadata, after)? {
            return Ok(self.scan_event_chains(metadata, &ids, after)?.select_page(filter, after));
        }
        let events = self.store.read_log(after, MAX_PAGE_EVENTS)?;
        let truncated_at = events.get(MAX_PAGE_EVENTS - 1).map(|(position, _)| *position);
        let scan = self.complete_scan(metadata, after, events, truncated_at)?;
        let page = scan.select_page(filter, after);
        if let Some(scans) = &mut self.shared_log_scans
            && scan.is_shareable()
        {
            scans.truncate(MAX_SHARED_SCANS - 1);
            scans.insert(0, scan);
        }
        Ok(page)
    }

    fn scan_event_chains(
        &mut self,
        metadata: StoreMetadata,
        ids: &[DeliveryId],
        after: LogPosition,
    ) -> Result<LogScan> {
        let deliveries = self.store.get_deliveries(ids)?.into_iter();
        let (candidate_ids, last_events): (_, Vec<_>) =
            deliveries.map(|(id, delivery)| (id, delivery.history.last_event)).unzip();
        let mut positions = self.store.list_event_chains(&last_events, after, usize::MAX)?;
        positions.truncate(MAX_PAGE_EVENTS);
        let events = self.store.get_events(&positions)?;
        let truncated_at = positions.get(MAX_PAGE_EVENTS - 1).copied();
        let mut scan = self.complete_scan(metadata, after, events, truncated_at)?;
        scan.page.candidate_ids = candidate_ids;
        Ok(scan)
    }

    /// Joins `events` with their specs.
    fn complete_scan(
        &mut self,
        metadata: StoreMetadata,
        after: LogPosition,
        mut events: Vec<(LogPosition, LogEvent)>,
        truncated_at: Option<LogPosition>,
    ) -> Result<LogScan> {
        // More events may have been committed since the metadata was read.
        let scanned_through = truncated_at.unwrap_or(metadata.last_event).min(metadata.last_event);
        events.retain(|(position, _)| *position <= scanned_through);
        let ids: Vec<_> = events.iter().map(|(_, event)| event.delivery).collect();
        let specs = HashMap::from_iter(self.get_specs(&ids)?);
        let to_entry = |(position, event): (_, LogEvent)| {
            Some(LogEntry { position, spec: specs.get(&event.delivery)?.clone(), event })
        };
        let page = LogPage {
            metadata,
            final_metadata: self.store.get_metadata()?,
            entries: events.into_iter().filter_map(to_entry).collect(),
            scanned_through,
            candidate_ids: Vec::new(),
        };
        Ok(LogScan { after, page })
    }

    /// Returns every delivery that `filter` can match, if they are so few that following their
    /// event chains is cheaper than scanning the log.
    fn find_all_candidates(
        &mut self,
        filter: &Filter,
        metadata: &StoreMetadata,
        after: LogPosition,
    ) -> Result<Option<Vec<DeliveryId>>> {
        if filter.is_indexed() {
            return self.find_indexed_candidates(filter).map(Some);
        }
        let lag = metadata.last_event.0.saturating_sub(after.0);
        if !filter.has_search_conditions() || lag < MIN_LAG_FOR_SEARCH {
            return Ok(None);
        }
        let last = metadata.last_delivery;
        let page = self.search_deliveries(filter, DeliveryId::MIN, last, MAX_PAGE_EVENTS)?;
        Ok((page.scanned_through == last).then_some(page.ids))
    }
}
