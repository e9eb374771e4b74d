//! Applies a filter to the index: one page of events, and the counts for each value of each facet.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use super::{
    filter::{EventFilter, OUTCOMES, VERDICTS},
    index::IndexedInbox,
    summary::{EventSummary, SortKey},
};
use crate::record::EventId;

pub const EVENTS_PER_PAGE: usize = 50;
pub const RECENT_PERIODS: [(&str, Duration); 3] = [
    ("5m", Duration::from_mins(5)),
    ("1h", Duration::from_hours(1)),
    ("24h", Duration::from_hours(24)),
];

pub struct MatchedEvent<'a> {
    /// A copy of `summary.sort_key`, so that sorting reads contiguous memory.
    sort_key: Reverse<SortKey>,
    pub inbox: &'a IndexedInbox<'a>,
    pub event_id: &'a EventId,
    pub summary: &'a EventSummary,
}

/// Each count is what the filter would match if that value replaced its condition on the facet.
#[derive(Default)]
pub struct FacetCounts {
    /// In the order of the searched inboxes.
    pub inboxes: Vec<usize>,
    pub outcomes: [usize; OUTCOMES.len()],
    pub verdicts: [usize; VERDICTS.len()],
    pub statuses: BTreeMap<u16, usize>,
    pub recent_periods: [usize; RECENT_PERIODS.len()],
}

pub struct SearchResult<'a> {
    /// Newest first.
    pub page: Vec<MatchedEvent<'a>>,
    pub match_count: usize,
    /// The number of matches that precede `page`.
    pub newer_count: usize,
    /// The first key of the previous page, unless that is the first page.
    pub newer_page_key: Option<SortKey>,
    pub older_page_key: Option<SortKey>,
    pub counts: FacetCounts,
}

pub fn search_events<'a>(
    inboxes: &'a [IndexedInbox<'a>],
    filter: &EventFilter,
) -> SearchResult<'a> {
    let mut counts = FacetCounts { inboxes: vec![0; inboxes.len()], ..FacetCounts::default() };
    let finder = memchr::memmem::Finder::new(&filter.search_text);
    let mut matches = Vec::new();
    for (inbox_index, inbox) in inboxes.iter().enumerate() {
        let is_selected = filter.inbox_name.is_empty() || inbox.inbox.name == filter.inbox_name;
        for (event_id, summary) in &inbox.index.events {
            if finder.find(summary.search_text.as_bytes()).is_some()
                && counts.count_event(filter, summary, inbox_index, is_selected)
            {
                let sort_key = Reverse(summary.sort_key);
                matches.push(MatchedEvent { sort_key, inbox, event_id, summary });
            }
        }
    }

    let match_count = matches.len();
    let newer_count = filter
        .from
        .map_or(0, |from| matches.iter().filter(|matched| matched.sort_key.0 > from).count());
    // Only this page and its neighbours' first keys are sorted, which takes linear time.
    let end = newer_count + EVENTS_PER_PAGE;
    let older_page_key = (end < match_count).then(|| partition_matches(&mut matches, end));
    matches.truncate(end);
    if newer_count < matches.len() {
        partition_matches(&mut matches, newer_count);
    }
    let mut page = matches.split_off(newer_count);
    page.sort_unstable_by_key(|matched| matched.sort_key);
    let newer_page_key = (newer_count > EVENTS_PER_PAGE)
        .then(|| partition_matches(&mut matches, newer_count - EVENTS_PER_PAGE));
    SearchResult { page, match_count, newer_count, newer_page_key, older_page_key, counts }
}

/// Moves the `index` newest matches to the front, and returns the key of the next one.
fn partition_matches(matches: &mut [MatchedEvent], index: usize) -> SortKey {
    matches.select_nth_unstable_by_key(index, |matched| matched.sort_key).1.sort_key.0
}

impl FacetCounts {
    /// Counts the event in each facet for which all other conditions hold. Returns whether all hold.
    fn count_event(
        &mut self,
        filter: &EventFilter,
        summary: &EventSummary,
        inbox_index: usize,
        has_inbox: bool,
    ) -> bool {
        let time = summary.sort_key.time;
        let has_outcome = filter.outcome.is_none_or(|state| state == summary.state);
        let has_verdict = filter.verdict.is_none_or(|verdict| verdict == summary.verdict);
        let has_status = (filter.statuses.as_ref())
            .is_none_or(|range| summary.statuses.iter().any(|status| range.contains(status)));
        let has_time = filter.since.is_none_or(|since| time >= since)
            && filter.before.is_none_or(|before| time < before);
        let conditions = [has_inbox, has_outcome, has_verdict, has_status, has_time];
        let failure_count = conditions.iter().filter(|holds| !**holds).count();
        let is_counted = |holds: bool| failure_count == usize::from(!holds);

        self.inboxes[inbox_index] += usize::from(is_counted(has_inbox));
        if is_counted(has_outcome)
            && let Some(index) = OUTCOMES.iter().position(|(_, state)| *state == summary.state)
        {
            self.outcomes[index] += 1;
        }
        if is_counted(has_verdict)
            && let Some(index) = VERDICTS.iter().position(|(_, kind)| *kind == summary.verdict)
        {
            self.verdicts[index] += 1;
        }
        if is_counted(has_status) {
            for status in &summary.statuses {
                *self.statuses.entry(*status).or_default() += 1;
            }
        }
        if is_counted(has_time) {
            let age = filter.now.saturating_sub(time);
            for (count, (_, period)) in self.recent_periods.iter_mut().zip(RECENT_PERIODS) {
                *count += usize::from(age <= period);
            }
        }
        failure_count == 0
    }
}
