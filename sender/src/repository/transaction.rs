//! A transaction: many operations that see each other's changes and share one commit. No operation
//! can be rolled back alone, so each must validate its request before it changes anything.

use std::{collections::BTreeMap, mem, sync::Arc};

use bytes::Bytes;
use foldhash::HashMap;
use hookproof_proto::v1;
use prost::Message;

use super::{error::build_missing_row_error, handle::Repository};
use crate::{
    domain::{
        delivery_state::{Delivery, OrderingLinks},
        endpoint::Endpoint,
        event_log::{LogEvent, LogEventKind},
        ids::{DeduplicationKey, DeliveryId, LogPosition, OrderingGroupId, QueueId},
        metadata::StoreMetadata,
        retry::Termination,
        time::{ClockReading, MonotonicTime},
    },
    store::{
        Changes, DeliveryChange, Result,
        format::{DeliverySpec, EndpointRecord, keys},
    },
};

pub struct Transaction<'a> {
    pub(super) repository: &'a mut Repository,
    pub now: ClockReading,
    /// The approximate memory of the deliveries that it has inserted, without their payloads.
    pub inserted_bytes: usize,
    /// Until `commit`, `changes.deliveries` also caches the deliveries that were only read.
    pub(super) changes: Changes,
    pub(super) specs: HashMap<DeliveryId, Arc<DeliverySpec>>,
    /// The deliveries with each deduplication key that has been looked up.
    pub(super) ids_by_key: HashMap<DeduplicationKey, Vec<DeliveryId>>,
    /// The last delivery of each prefetched ordering group, as of the previous commit.
    stored_group_tails: HashMap<Vec<u8>, Option<DeliveryId>>,
    pub(super) endpoints: BTreeMap<QueueId, CachedEndpoint>,
    /// The endpoint queues under each subscription prefix that has been read.
    pub(super) subscriptions: HashMap<Vec<u8>, Vec<QueueId>>,
    /// The queues that the scheduler must poll, and when.
    pub(super) wakeups: Vec<(QueueId, MonotonicTime)>,
}

#[derive(Default)]
pub(super) struct CachedEndpoint {
    /// `None` if the endpoint does not exist.
    pub endpoint: Option<Endpoint>,
    pub is_modified: bool,
    /// Whether its recent results have changed, which `is_modified` ignores.
    pub has_new_statistics: bool,
    /// The encoded config of its new deliveries, computed on first use.
    pub delivery_config: Option<Bytes>,
}

pub struct CommittedTransaction {
    pub changes: Changes,
    /// The specs that the transaction read or wrote, which may not cover all of its events.
    pub specs: HashMap<DeliveryId, Arc<DeliverySpec>>,
}

impl Repository {
    /// Starts a transaction that excludes every other writer.
    pub fn begin_transaction(&mut self) -> Result<Transaction<'_>> {
        let (metadata, now) = self.store.begin_transaction()?;
        Ok(Transaction::new(self, metadata, now))
    }
}

impl<'a> Transaction<'a> {
    pub(super) fn new(
        repository: &'a mut Repository,
        metadata: StoreMetadata,
        now: ClockReading,
    ) -> Self {
        Self {
            repository,
            now,
            inserted_bytes: 0,
            changes: Changes::new(metadata),
            specs: HashMap::default(),
            ids_by_key: HashMap::default(),
            stored_group_tails: HashMap::default(),
            endpoints: BTreeMap::new(),
            subscriptions: HashMap::default(),
            wakeups: Vec::new(),
        }
    }

    /// Returns how many deliveries it has read or inserted.
    pub fn count_deliveries(&self) -> usize {
        self.changes.deliveries.len()
    }

    pub fn commit(mut self) -> Result<CommittedTransaction> {
        for (queue, cached) in mem::take(&mut self.endpoints) {
            if cached.is_modified || cached.has_new_statistics {
                let key = keys::build_endpoint_key(queue);
                self.changes.statistics_keys.extend((!cached.is_modified).then(|| key.clone()));
                self.put_record(key, cached.endpoint.map(EndpointRecord::from).as_ref());
            }
        }
        self.changes.deliveries.retain(|_, change| change.before != change.after);
        let Repository { store, snapshot, .. } = self.repository;
        if let Some(snapshot) = snapshot {
            snapshot.save_original_rows(&self.changes, store.as_mut())?;
        }
        store.commit_transaction(&self.changes)?;
        Ok(CommittedTransaction { changes: self.changes, specs: self.specs })
    }

    /// Reads many deliveries with one query, so that `get_delivery` finds them cached.
    pub(super) fn prefetch_deliveries(
        &mut self,
        ids: impl IntoIterator<Item = DeliveryId>,
    ) -> Result<()> {
        let cache = &mut self.changes.deliveries;
        let uncached_ids: Vec<_> = ids.into_iter().filter(|id| !cache.contains_key(id)).collect();
        if uncached_ids.is_empty() {
            return Ok(());
        }
        let deliveries = self.repository.store.get_deliveries(&uncached_ids)?;
        cache.extend(uncached_ids.into_iter().map(|id| (id, DeliveryChange::default())));
        for (id, delivery) in deliveries {
            cache.insert(
                id,
                DeliveryChange { before: Some(delivery.clone()), after: Some(delivery) },
            );
        }
        Ok(())
    }

    pub(super) fn find_delivery(&mut self, id: DeliveryId) -> Result<Option<&mut Delivery>> {
        self.prefetch_deliveries([id])?;
        Ok(self.changes.deliveries.get_mut(&id).and_then(|change| change.after.as_mut()))
    }

    pub(super) fn get_delivery(&mut self, id: DeliveryId) -> Result<&mut Delivery> {
        self.find_delivery(id)?.ok_or_else(|| build_missing_row_error("state", id))
    }

    pub(super) fn prefetch_specs(
        &mut self,
        ids: impl IntoIterator<Item = DeliveryId>,
    ) -> Result<()> {
        let uncached_ids: Vec<_> =
            ids.into_iter().filter(|id| !self.specs.contains_key(id)).collect();
        if !uncached_ids.is_empty() {
            self.specs.extend(self.repository.get_specs(&uncached_ids)?);
        }
        Ok(())
    }

    pub(super) fn get_spec(&mut self, id: DeliveryId) -> Result<Arc<DeliverySpec>> {
        self.prefetch_specs([id])?;
        let spec = self.specs.entry(id).or_insert_with(|| {
            // The substitute is stored too, since reads omit a delivery that has no spec.
            let spec = DeliverySpec::new_damaged();
            self.changes.specs.insert(id, self.repository.cipher.encrypt_record(&spec));
            spec.into()
        });
        Ok(spec.clone())
    }

    pub(super) fn get_record<M: Message + Default>(&mut self, key: &[u8]) -> Result<Option<M>> {
        match self.changes.records.get(key) {
            Some(Some(value)) => self.repository.cipher.decrypt_record(value).map(Some),
            Some(None) => Ok(None),
            None => self.repository.get_record(key),
        }
    }

    /// Reads many records with one query. The result has one element for each of `keys`.
    pub(super) fn get_stored_values(&mut self, keys: &[Vec<u8>]) -> Result<Vec<Option<Bytes>>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let stored: HashMap<_, _> = self.repository.store.get_records(keys)?.into_iter().collect();
        let get_value = |key| match self.changes.records.get(key) {
            Some(changed) => changed.clone(),
            None => stored.get(key).cloned(),
        };
        Ok(keys.iter().map(get_value).collect())
    }

    /// A `record` of `None` removes the key.
    pub(super) fn put_record(&mut self, key: Vec<u8>, record: Option<&impl Message>) {
        let value = record.map(|record| self.repository.cipher.encrypt_record(record));
        self.changes.records.insert(key, value);
    }

    /// Appends an event to the log and to the delivery's chain of events.
    pub(super) fn append_event(
        &mut self,
        id: DeliveryId,
        kind: LogEventKind,
    ) -> Result<LogPosition> {
        let position = self.changes.metadata.last_event.to_next();
        self.changes.metadata.last_event = position;
        let time = self.now.to_wall_time();
        let delivery = self.get_delivery(id)?;
        let previous = mem::replace(&mut delivery.history.last_event, position);
        let event = LogEvent { delivery: id, previous, time, run: delivery.run, kind };
        self.changes.events.insert(position, Some(event.into()));
        Ok(position)
    }

    /// Asks the scheduler to poll the delivery's queue when the delivery can be claimed.
    pub(super) fn schedule_wakeup(&mut self, id: DeliveryId) -> Result<()> {
        let delivery = self.get_delivery(id)?;
        let Some(due_at) = delivery.get_due_time() else { return Ok(()) };
        let queue = delivery.queue;
        // The deliveries of a deleted or disabled endpoint end immediately, not when they are due.
        let is_terminated = self.endpoints.get(&queue).is_some_and(|cached| {
            cached.endpoint.as_ref().is_none_or(|endpoint| endpoint.settings.disabled)
        });
        self.wakeups.push((queue, if is_terminated { self.now.monotonic } else { due_at }));
        Ok(())
    }

    /// Reads the last delivery of many ordering groups with two queries, for `open_run`.
    pub(super) fn prefetch_ordering_groups(
        &mut self,
        groups: impl Iterator<Item = OrderingGroupId>,
    ) -> Result<()> {
        let mut keys: Vec<_> = groups.map(keys::build_ordering_group_key).collect();
        if keys.len() < 2 {
            return Ok(());
        }
        keys.sort_unstable();
        keys.dedup();
        let records = self.repository.store.get_records(&keys)?;
        self.stored_group_tails.extend(keys.into_iter().map(|key| (key, None)));
        let mut last_ids = Vec::with_capacity(records.len());
        for (key, value) in records {
            let last_id = DeliveryId(self.repository.cipher.decrypt_record(&value)?);
            self.stored_group_tails.insert(key, Some(last_id));
            last_ids.push(last_id);
        }
        last_ids.sort_unstable();
        self.prefetch_deliveries(last_ids)
    }

    pub(super) fn find_group_tail(&mut self, key: &[u8]) -> Result<Option<DeliveryId>> {
        match self.stored_group_tails.get(key) {
            Some(last_id) if !self.changes.records.contains_key(key) => Ok(*last_id),
            _ => Ok(self.get_record::<u64>(key)?.map(DeliveryId)),
        }
    }

    /// Makes a new run claimable, after the pending deliveries of its ordering group.
    pub(super) fn open_run(&mut self, id: DeliveryId) -> Result<()> {
        if let Some(OrderingLinks { group, .. }) = self.get_delivery(id)?.ordering {
            let key = keys::build_ordering_group_key(group);
            if let Some(last_id) = self.find_group_tail(&key)? {
                self.get_ordering_links(last_id)?.next = Some(id);
                self.get_ordering_links(id)?.previous = Some(last_id);
            }
            self.put_record(key, Some(&id.0));
        }
        self.schedule_wakeup(id)
    }

    /// Logs the outcome of a run that has just ended, and unlinks it from its ordering group.
    pub(super) fn close_run(&mut self, id: DeliveryId, outcome: v1::Outcome) -> Result<()> {
        self.append_event(id, LogEventKind::Outcome(outcome))?;
        let Some(links) = &mut self.get_delivery(id)?.ordering else { return Ok(()) };
        let (group, previous, next) = (links.group, links.previous.take(), links.next.take());
        if let Some(previous) = previous {
            self.get_ordering_links(previous)?.next = next;
        }
        let Some(next) = next else {
            let last_id = previous.map(u64::from);
            self.put_record(keys::build_ordering_group_key(group), last_id.as_ref());
            return Ok(());
        };
        self.get_ordering_links(next)?.previous = previous;
        self.schedule_wakeup(next)
    }

    /// Ends the run of a scheduled delivery. Returns `false` if it is in any other state.
    pub(super) fn terminate_run(
        &mut self,
        id: DeliveryId,
        termination: Termination,
    ) -> Result<bool> {
        let now = self.now.monotonic;
        let Some(outcome) = self.get_delivery(id)?.terminate_run(termination, now) else {
            return Ok(false);
        };
        self.close_run(id, outcome)?;
        Ok(true)
    }

    fn get_ordering_links(&mut self, id: DeliveryId) -> Result<&mut OrderingLinks> {
        let links = self.get_delivery(id)?.ordering.as_mut();
        links.ok_or_else(|| build_missing_row_error("ordering group", id))
    }
}
