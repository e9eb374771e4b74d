//! Reads queues as this transaction sees them: the stored entries merged with its own changes.

use foldhash::HashMap;

use super::transaction::Transaction;
use crate::{
    domain::{
        delivery_state::Delivery,
        ids::{DeliveryId, QueueId},
        time::MonotonicTime,
    },
    store::{QueueRange, Result},
};

/// The due time and id of each delivery, in ascending order.
pub(super) type QueueEntries = Vec<(MonotonicTime, DeliveryId)>;

impl Transaction<'_> {
    /// Returns the entries of each of `ranges`, whose queues must differ.
    pub(super) fn scan_queues(&mut self, ranges: &[QueueRange]) -> Result<Vec<QueueEntries>> {
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        let indexes: HashMap<_, _> =
            ranges.iter().enumerate().map(|(index, range)| (range.queue, index)).collect();
        let mut entries = vec![QueueEntries::new(); ranges.len()];
        let mut stored_ranges = ranges.to_vec();
        for (id, change) in &self.changes.deliveries {
            // The stored entry of this delivery is ignored below, so one more must be read.
            if let Some(before) = &change.before
                && before.get_due_time().is_some()
                && let Some(&index) = indexes.get(&before.queue)
            {
                stored_ranges[index].limit += 1;
            }
            if let Some(after) = &change.after
                && let Some(due_at) = after.get_due_time()
                && let Some(&index) = indexes.get(&after.queue)
                && (due_at, *id) >= ranges[index].start
            {
                entries[index].push((due_at, *id));
            }
        }
        for entry in self.repository.store.peek_queues(&stored_ranges)? {
            if !self.changes.deliveries.contains_key(&entry.id) {
                entries[indexes[&entry.queue]].push((entry.due_at, entry.id));
            }
        }
        for (entries, range) in entries.iter_mut().zip(ranges) {
            entries.sort_unstable();
            entries.truncate(range.limit);
        }
        Ok(entries)
    }

    /// Returns the attempts that all senders have in flight for each of `queues`, as of the last
    /// commit and as of now.
    pub(super) fn count_in_flight(
        &mut self,
        queues: &[QueueId],
    ) -> Result<HashMap<QueueId, InFlightCount>> {
        if queues.is_empty() {
            return Ok(HashMap::default());
        }
        let stored_counts = self.repository.store.count_in_flight(queues)?.into_iter();
        let counts = stored_counts.map(|stored| InFlightCount { stored, current: stored });
        let mut counts: HashMap<_, _> = queues.iter().copied().zip(counts).collect();
        let is_in_flight = |delivery: &&Delivery| delivery.state.get_claim().is_some();
        for change in self.changes.deliveries.values() {
            let [before, after] =
                [&change.before, &change.after].map(|state| state.as_ref().filter(is_in_flight));
            if let Some(count) =
                before.or(after).and_then(|delivery| counts.get_mut(&delivery.queue))
            {
                count.current += usize::from(after.is_some());
                count.current -= usize::from(before.is_some());
            }
        }
        Ok(counts)
    }
}

#[derive(Clone, Copy)]
pub(super) struct InFlightCount {
    pub stored: usize,
    pub current: usize,
}
