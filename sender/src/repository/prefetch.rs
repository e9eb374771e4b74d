//! Reads ahead what a group of writes will read, so that a remote store serves it in at most three
//! round trips. Nothing here affects a result: a row that was not prefetched is read when needed.

use super::{
    attempt::AttemptCompletion,
    enqueue::{NewDelivery, NewEvent},
    handle::Repository,
    publish::{NewPublish, list_subscription_prefixes},
    transaction::Transaction,
};
use crate::{
    domain::ids::{DeduplicationKey, DeliveryId, OrderingGroupId, OwnerId, QueueId, Scope},
    store::{
        ReadBatch, Result,
        format::{DeliverySpec, PublishedEventRecord, UnmatchedEventRecord, keys},
    },
};

/// The fan-out of a Publish is unknown until it runs. A group takes no further write once it has
/// reached both of these numbers.
const MIN_WRITES_IN_FULL_GROUP: usize = 16;
const MIN_DELIVERIES_IN_FULL_GROUP: usize = 512;
/// Nothing is prefetched for the events that follow this many deliveries of Publish.
const MAX_PREFETCHED_FAN_OUT: usize = 4096;

pub fn is_group_full(write_count: usize, delivery_count: usize) -> bool {
    write_count >= MIN_WRITES_IN_FULL_GROUP && delivery_count >= MIN_DELIVERIES_IN_FULL_GROUP
}

/// The fields of a request that determine what it reads.
pub enum Lookup {
    Enqueue { event: EventLookup, queue: QueueId, group: Option<OrderingGroupId> },
    Publish(Box<PublishLookup>),
    Endpoint(QueueId),
}

#[derive(Clone, Copy)]
pub struct EventLookup {
    key: DeduplicationKey,
    payload_size: usize,
}

pub struct PublishLookup {
    event: EventLookup,
    tenant: String,
    event_type: String,
    event_id: String,
    ordering_key: String,
    max_deliveries: usize,
}

impl EventLookup {
    fn new(event: &NewEvent) -> Self {
        Self { key: event.deduplication_key, payload_size: event.payload.len() }
    }
}

impl Lookup {
    pub fn from_delivery(NewDelivery { event, queue, scope, .. }: &NewDelivery) -> Self {
        let group = OrderingGroupId::new(*scope, &event.ordering_key);
        Self::Enqueue { event: EventLookup::new(event), queue: *queue, group }
    }

    pub fn from_publish(request: &NewPublish) -> Self {
        let NewPublish { tenant, event_type, event, max_deliveries } = request;
        Self::Publish(Box::new(PublishLookup {
            event: EventLookup::new(event),
            tenant: tenant.clone(),
            event_type: event_type.clone(),
            event_id: event.spec.event_id.clone(),
            ordering_key: event.ordering_key.clone(),
            max_deliveries: *max_deliveries,
        }))
    }

    fn get_deduplication_key(&self) -> Option<DeduplicationKey> {
        match self {
            Self::Enqueue { event, .. } => Some(event.key),
            Self::Publish(publish) => Some(publish.event.key),
            Self::Endpoint(_) => None,
        }
    }

    /// Adds the reads that depend on no other.
    fn add_first_reads(&self, reads: &mut ReadBatch) {
        reads.deduplication_keys.extend(self.get_deduplication_key());
        match self {
            Self::Enqueue { queue, group, .. } => {
                reads.record_keys.extend(group.map(keys::build_ordering_group_key));
                reads.queues.push(*queue);
                reads.new_delivery_count += 1;
            }
            Self::Publish(publish) => {
                let PublishLookup { tenant, event_type, event_id, .. } = &**publish;
                reads.record_keys.push(keys::build_unmatched_event_key(tenant, event_id));
                reads.record_keys.push(keys::build_publish_key(tenant, event_id));
                reads.record_prefixes.extend(list_subscription_prefixes(tenant, event_type));
            }
            Self::Endpoint(queue) => add_endpoint_reads(*queue, reads),
        }
    }
}

fn add_endpoint_reads(queue: QueueId, reads: &mut ReadBatch) {
    reads.record_keys.push(keys::build_endpoint_key(queue));
    reads.queues.push(queue);
}

/// The second round of reads, and the rows of it that lead to the third.
#[derive(Default)]
struct DependentReads {
    reads: ReadBatch,
    /// A stored delivery, or else the key of a stored event, that a request may repeat, each with
    /// the size of that request's payload.
    original_deliveries: Vec<(DeliveryId, usize)>,
    original_events: Vec<(Vec<u8>, usize)>,
    endpoint_groups: Vec<OrderingGroupId>,
    fan_out: usize,
}

impl Repository {
    /// Whether other senders can write to the store, which is then across a network.
    pub fn is_shared(&self) -> bool {
        self.store.get_owner() != OwnerId::EXCLUSIVE
    }

    /// Starts a transaction for `completions` and a group of writes, each with its lookups. On a
    /// shared store, its commit can fail with `Conflict`.
    pub fn begin_group(
        &mut self,
        completions: &[AttemptCompletion],
        writes: &[&[Lookup]],
    ) -> Result<Transaction<'_>> {
        let (lookups, is_shared) = (writes.iter().copied().flatten(), self.is_shared());
        let mut reads = ReadBatch::default();
        if is_shared {
            for AttemptCompletion { id, slot, .. } in completions {
                reads.deliveries.push(*id);
                let is_endpoint = slot.queue.is_endpoint();
                reads.record_keys.extend(is_endpoint.then(|| keys::build_endpoint_key(slot.queue)));
            }
            lookups.clone().for_each(|lookup| lookup.add_first_reads(&mut reads));
        }
        let (metadata, now) = self.store.begin_concurrent_transaction(&reads)?;
        let mut transaction = Transaction::new(self, metadata, now);
        transaction.prefetch_keys(lookups.filter_map(Lookup::get_deduplication_key))?;
        if is_shared {
            transaction.prefetch_dependent_rows(reads, writes)?;
        }
        Ok(transaction)
    }
}

impl Transaction<'_> {
    fn prefetch_dependent_rows(&mut self, first: ReadBatch, writes: &[&[Lookup]]) -> Result<()> {
        let mut second = DependentReads::default();
        second.reads.new_delivery_count = first.new_delivery_count;
        self.prefetch_deliveries(first.deliveries.iter().copied())?;
        for id in first.deliveries {
            if let Some(delivery) = self.find_delivery(id)?
                && let Some(links) = delivery.ordering
            {
                // The next delivery of the group can be claimed in this transaction.
                second.reads.deliveries.extend(links.previous.into_iter().chain(links.next));
                second.reads.specs.extend(links.next);
                second.reads.queues.extend(links.next.map(|_| delivery.queue));
            }
        }
        for (index, lookups) in writes.iter().enumerate() {
            if is_group_full(index, second.fan_out) {
                break;
            }
            for lookup in *lookups {
                self.add_dependent_reads(lookup, &mut second)?;
            }
        }
        self.repository.store.prefetch_rows(&second.reads)?;

        let mut third = ReadBatch::default();
        // A payload of another size differs, which fails its request.
        let mut add_payload = |spec: &DeliverySpec, size: usize| {
            if size > 0 && size == spec.get_payload_size() {
                third.payloads.push((spec.get_payload_id(), size));
            }
        };
        for (id, size) in second.original_deliveries {
            add_payload(&*self.get_spec(id)?, size);
        }
        for (key, size) in second.original_events {
            if let Some(event) = self.get_record::<PublishedEventRecord>(&key)? {
                add_payload(&event.spec, size);
            }
        }
        for group in second.endpoint_groups {
            third.deliveries.extend(self.find_group_tail(&keys::build_ordering_group_key(group))?);
        }
        self.repository.store.prefetch_rows(&third)
    }

    fn add_dependent_reads(&mut self, lookup: &Lookup, next: &mut DependentReads) -> Result<()> {
        match lookup {
            Lookup::Enqueue { event, group, .. } => {
                self.add_duplicate_reads(*event, next);
                if let Some(key) = group.map(keys::build_ordering_group_key) {
                    next.reads.deliveries.extend(self.find_group_tail(&key)?);
                }
            }
            Lookup::Publish(publish) if next.fan_out < MAX_PREFETCHED_FAN_OUT => {
                self.add_publish_reads(publish, next)?;
            }
            Lookup::Publish(_) | Lookup::Endpoint(_) => {}
        }
        Ok(())
    }

    /// Returns the number of stored deliveries that have the key of `event`.
    fn add_duplicate_reads(&self, event: EventLookup, next: &mut DependentReads) -> usize {
        let ids = &self.ids_by_key[&event.key];
        next.reads.deliveries.extend(ids);
        next.reads.specs.extend(ids);
        next.original_deliveries.extend(ids.first().map(|id| (*id, event.payload_size)));
        ids.len()
    }

    fn add_publish_reads(
        &mut self,
        publish: &PublishLookup,
        next: &mut DependentReads,
    ) -> Result<()> {
        let PublishLookup { event, tenant, event_type, event_id, ordering_key, max_deliveries } =
            publish;
        if let duplicate_count @ 1.. = self.add_duplicate_reads(*event, next) {
            next.fan_out += duplicate_count;
            return Ok(());
        }
        let unmatched_key = keys::build_unmatched_event_key(tenant, event_id);
        if let Some(record) = self.get_record::<UnmatchedEventRecord>(&unmatched_key)? {
            next.reads.record_keys.push(record.event_key.clone());
            next.original_events.push((record.event_key, event.payload_size));
            return Ok(());
        }
        let queues = self.list_subscribed_queues(tenant, event_type, max_deliveries + 1)?;
        next.fan_out += queues.len();
        next.reads.new_delivery_count += queues.len().max(1);
        for queue in queues {
            add_endpoint_reads(queue, &mut next.reads);
            let group = OrderingGroupId::new(Scope::from_endpoint_queue(queue), ordering_key);
            next.reads.record_keys.extend(group.map(keys::build_ordering_group_key));
            next.endpoint_groups.extend(group);
        }
        Ok(())
    }

    /// Reads deliveries together with their specs.
    pub(super) fn prefetch_deliveries_and_specs(&mut self, ids: &[DeliveryId]) -> Result<()> {
        if self.repository.is_shared() {
            let (mut deliveries, mut specs) = (ids.to_vec(), ids.to_vec());
            deliveries.retain(|id| !self.changes.deliveries.contains_key(id));
            specs.retain(|id| !self.specs.contains_key(id));
            let reads = ReadBatch { deliveries, specs, ..ReadBatch::default() };
            self.repository.store.prefetch_rows(&reads)?;
        }
        self.prefetch_deliveries(ids.iter().copied())?;
        self.prefetch_specs(ids.iter().copied())
    }

    /// Reads what `close_run` or `open_run` needs for each of `ids`, whose deliveries are cached:
    /// the neighbours of a pending delivery in its ordering group, or else the group's last.
    pub(super) fn prefetch_ordering_links(&mut self, ids: &[DeliveryId]) -> Result<()> {
        let (mut neighbour_ids, mut groups) = (Vec::new(), Vec::new());
        for id in ids {
            let Some(delivery) = self.find_delivery(*id)? else { continue };
            let Some(links) = delivery.ordering else { continue };
            neighbour_ids.extend(links.previous.into_iter().chain(links.next));
            groups.extend(delivery.state.get_end_time().map(|_| links.group));
        }
        neighbour_ids.sort_unstable();
        neighbour_ids.dedup();
        self.prefetch_deliveries(neighbour_ids)?;
        self.prefetch_ordering_groups(groups.into_iter())
    }
}
