//! The indexes of the pending deliveries. They are kept in memory and rebuilt at startup, because
//! they change with every attempt.

use std::collections::{BTreeSet, hash_map::Entry};

use foldhash::HashMap;
use hookproof_proto::v1::State;
use roaring::RoaringTreemap;

use super::tables::Tables;
use crate::{
    domain::{
        delivery_state::Delivery,
        ids::{DeliveryId, QueueId},
        time::MonotonicTime,
    },
    store::{
        changes::DeliveryChange,
        error::Result,
        interface::{QueueEntry, QueueRange},
    },
};

#[derive(Default)]
pub struct Index {
    queues: BTreeSet<QueueEntry>,
    in_flight: BTreeSet<(QueueId, DeliveryId)>,
    /// The number of pending deliveries of each endpoint that has any.
    endpoint_backlogs: HashMap<QueueId, usize>,
    scheduled_ids: RoaringTreemap,
    in_flight_ids: RoaringTreemap,
}

fn to_queue_entry(id: DeliveryId, delivery: &Delivery) -> Option<QueueEntry> {
    Some(QueueEntry { queue: delivery.queue, due_at: delivery.get_due_time()?, id })
}

fn is_endpoint_backlog(delivery: &Delivery) -> bool {
    delivery.queue.is_endpoint() && delivery.state.get_end_time().is_none()
}

impl Index {
    pub fn from_tables(tables: &Tables) -> Result<Self> {
        let mut index = Self::default();
        // Sorting once is several times faster than inserting each row into a set.
        let mut queue_entries = Vec::new();
        tables.visit_pending(|id, delivery| {
            queue_entries.extend(to_queue_entry(id, &delivery));
            index.insert_state(id, &delivery);
        })?;
        queue_entries.sort_unstable();
        index.queues = queue_entries.into_iter().collect();
        Ok(index)
    }

    pub fn apply_change(&mut self, id: DeliveryId, change: &DeliveryChange) {
        if let Some(before) = &change.before {
            if let Some(entry) = to_queue_entry(id, before) {
                self.queues.remove(&entry);
            }
            self.in_flight.remove(&(before.queue, id));
            if is_endpoint_backlog(before)
                && let Entry::Occupied(mut backlog) = self.endpoint_backlogs.entry(before.queue)
            {
                *backlog.get_mut() -= 1;
                if *backlog.get() == 0 {
                    backlog.remove();
                }
            }
            self.scheduled_ids.remove(id.0);
            self.in_flight_ids.remove(id.0);
        }
        if let Some(after) = &change.after {
            self.queues.extend(to_queue_entry(id, after));
            self.insert_state(id, after);
        }
    }

    fn insert_state(&mut self, id: DeliveryId, delivery: &Delivery) {
        if is_endpoint_backlog(delivery) {
            *self.endpoint_backlogs.entry(delivery.queue).or_default() += 1;
        }
        match delivery.state.to_proto() {
            State::Scheduled => _ = self.scheduled_ids.insert(id.0),
            State::InFlight => {
                self.in_flight_ids.insert(id.0);
                self.in_flight.insert((delivery.queue, id));
            }
            _ => {}
        }
    }

    pub fn is_pending(&self, id: DeliveryId) -> bool {
        self.in_flight_ids.contains(id.0) || self.scheduled_ids.contains(id.0)
    }

    /// Returns `None` unless `state` is that of a pending delivery.
    pub fn find_by_state(
        &self,
        state: State,
        after: DeliveryId,
    ) -> Option<impl Iterator<Item = DeliveryId>> {
        let mut ids = match state {
            State::Scheduled => self.scheduled_ids.iter(),
            State::InFlight => self.in_flight_ids.iter(),
            _ => return None,
        };
        ids.advance_to(after.to_next().0);
        Some(ids.map(DeliveryId))
    }

    pub fn count_all_pending(&self) -> u64 {
        self.scheduled_ids.len() + self.in_flight_ids.len()
    }

    pub fn count_in_flight(&self, queue: QueueId) -> usize {
        self.in_flight.range((queue, DeliveryId::MIN)..=(queue, DeliveryId::MAX)).count()
    }

    pub fn count_pending(&self, endpoint_queue: QueueId) -> usize {
        self.endpoint_backlogs.get(&endpoint_queue).copied().unwrap_or(0)
    }

    pub fn list_queue_entries(&self, range: QueueRange) -> impl Iterator<Item = QueueEntry> {
        let QueueRange { queue, start: (due_at, id), limit } = range;
        let entries = self.queues.range(QueueEntry { queue, due_at, id }..).copied();
        entries.take_while(move |entry| entry.queue == queue).take(limit)
    }

    /// Returns each non-empty queue with the due time of its first entry.
    pub fn list_queues(&self) -> impl Iterator<Item = (QueueId, MonotonicTime)> {
        let find_next_queue = |entry: &QueueEntry| {
            self.list_entries_from(QueueId(entry.queue.0.checked_add(1)?)).next()
        };
        std::iter::successors(self.queues.first().copied(), find_next_queue)
            .map(|entry| (entry.queue, entry.due_at))
    }

    fn list_entries_from(&self, queue: QueueId) -> impl Iterator<Item = QueueEntry> {
        self.queues
            .range(QueueEntry { queue, due_at: MonotonicTime::MIN, id: DeliveryId::MIN }..)
            .copied()
    }
}
