//! Finds the deliveries that a filter matches, with bounded work in each call.

use super::{filter::Filter, handle::Repository, search_index::IndexCursor};
use crate::{
    domain::{
        delivery_state::ALL_STATES,
        ids::{DeduplicationKey, DeliveryId, Scope},
    },
    store::Result,
};

/// A search returns after reading about this many rows, so other work can use the store.
const MAX_EXAMINED_ROWS: usize = 8192;
/// The number of candidates that are read at a time, if some of them may not match.
const CANDIDATE_BATCH_SIZE: usize = 256;

/// The matches among the ids up to `scanned_through`.
pub struct SearchPage {
    pub ids: Vec<DeliveryId>,
    pub scanned_through: DeliveryId,
}

/// A superset of the matches among the ids up to `scanned_through`.
struct CandidateBatch {
    ids: Vec<DeliveryId>,
    scanned_through: DeliveryId,
    has_matching_states: bool,
}

impl CandidateBatch {
    /// If there are fewer `ids` than `limit`, no candidate follows them.
    fn new(ids: Vec<DeliveryId>, limit: usize, has_matching_states: bool) -> Self {
        let scanned_through = ids.get(limit - 1).copied().unwrap_or(DeliveryId::MAX);
        Self { ids, scanned_through, has_matching_states }
    }
}

impl Repository {
    /// Returns up to `limit` matches with ids above `after` and up to `last`, in ascending order.
    pub fn search_deliveries(
        &mut self,
        filter: &Filter,
        after: DeliveryId,
        last: DeliveryId,
        limit: usize,
    ) -> Result<SearchPage> {
        let indexed_ids =
            if filter.is_indexed() { Some(self.find_indexed_candidates(filter)?) } else { None };
        let mut index = IndexCursor::new(filter);
        let mut ids = Vec::new();
        let mut scanned_through = after;
        let mut examined_count = 0;
        while scanned_through < last
            && ids.len() < limit
            && examined_count + index.record_count < MAX_EXAMINED_ROWS
        {
            let mut batch = match &indexed_ids {
                Some(indexed_ids) => {
                    let start = indexed_ids.partition_point(|id| *id <= scanned_through);
                    let ids = indexed_ids[start..].iter().copied().take(CANDIDATE_BATCH_SIZE);
                    CandidateBatch::new(ids.collect(), CANDIDATE_BATCH_SIZE, false)
                }
                None if filter.has_search_conditions() => {
                    self.find_in_search_index(filter, &mut index, scanned_through)?
                }
                None => self.scan_states(filter, scanned_through, limit - ids.len())?,
            };
            batch.ids.retain(|id| *id <= last);
            // A read has a cost even if it finds nothing.
            examined_count += batch.ids.len().max(CANDIDATE_BATCH_SIZE / 16);
            scanned_through = batch.scanned_through;
            ids.extend(self.select_matches(filter, batch)?);
        }
        if ids.len() > limit {
            ids.truncate(limit);
            scanned_through = ids[limit - 1];
        }
        Ok(SearchPage { ids, scanned_through: scanned_through.min(last) })
    }

    /// Returns, in ascending order, a superset of the matches of an indexed `filter`.
    pub(super) fn find_indexed_candidates(&mut self, filter: &Filter) -> Result<Vec<DeliveryId>> {
        let mut ids: Vec<_> = if filter.delivery_names.is_empty() {
            let keys = DeduplicationKey::new(&filter.event_id, Scope::default()).to_event_range();
            self.store.find_by_keys(&[keys])?.into_iter().map(|(_, id)| id).collect()
        } else {
            let metadata = self.store.get_metadata()?;
            filter
                .delivery_names
                .iter()
                .filter_map(|name| metadata.parse_delivery_name(name))
                .collect()
        };
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    fn scan_states(
        &mut self,
        filter: &Filter,
        after: DeliveryId,
        limit: usize,
    ) -> Result<CandidateBatch> {
        let ids = self.store.find_by_states(&filter.states, after, limit)?;
        Ok(CandidateBatch::new(ids, limit, true))
    }

    fn find_in_search_index(
        &mut self,
        filter: &Filter,
        index: &mut IndexCursor<'_>,
        after: DeliveryId,
    ) -> Result<CandidateBatch> {
        let (ids, scanned_through) = index.find_candidates(self, after, CANDIDATE_BATCH_SIZE)?;
        let Some(ids) = ids else {
            let mut batch = self.scan_states(filter, after, CANDIDATE_BATCH_SIZE)?;
            // The search index resumes at the first delivery beyond this range.
            if let Some(next_id) = batch.ids.iter().copied().find(|id| *id > scanned_through) {
                batch.ids.retain(|id| *id < next_id);
                batch.scanned_through = next_id.to_previous();
            }
            return Ok(batch);
        };
        if ids.len() == CANDIDATE_BATCH_SIZE && filter.states != ALL_STATES {
            // The states can be the more selective condition.
            let batch = self.scan_states(filter, after, CANDIDATE_BATCH_SIZE)?;
            if batch.scanned_through > scanned_through {
                return Ok(batch);
            }
        }
        Ok(CandidateBatch {
            ids,
            scanned_through,
            has_matching_states: filter.states == ALL_STATES,
        })
    }

    fn select_matches(
        &mut self,
        filter: &Filter,
        CandidateBatch { mut ids, has_matching_states, .. }: CandidateBatch,
    ) -> Result<Vec<DeliveryId>> {
        if filter.has_search_conditions() || !filter.event_id.is_empty() {
            let specs = self.get_specs(&ids)?.into_iter();
            ids = specs.filter(|(_, spec)| filter.matches_spec(spec)).map(|(id, _)| id).collect();
        }
        if !has_matching_states || filter.queue.is_some() {
            let mut deliveries = self.store.get_deliveries(&ids)?;
            deliveries.retain(|(_, delivery)| {
                filter.states.contains(&delivery.state.to_proto())
                    && filter.queue.is_none_or(|queue| queue == delivery.queue)
            });
            ids = deliveries.into_iter().map(|(id, _)| id).collect();
        }
        Ok(ids)
    }
}
