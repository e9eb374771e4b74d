//! Reconciles each delivery's state with its history, spec, payload and ordering group.

use std::collections::BTreeMap;

use foldhash::HashMap;
use hookproof_proto::{text::quote_text, v1};
use roaring::RoaringTreemap;

use super::{BATCH_SIZE, Reconciliation, history::LoggedHistory};
use crate::{
    domain::{
        delivery_state::{ALL_STATES, Delivery, OrderingLinks},
        event_log::{LogEvent, LogEventKind},
        ids::{DeduplicationKey, DeliveryId, LogPosition, OrderingGroupId, QueueId, Scope},
    },
    parsed_config::ParsedConfig,
    repository::filter::{ENDPOINT_LABEL, TENANT_LABEL},
    store::{
        DeliveryChange, PayloadChange, Result,
        format::{DeliverySpec, decode_config, keys},
    },
};

/// What damage did to one delivery, in descending order of severity.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Damage {
    SpecLost,
    PayloadLost,
    EndpointLost,
    StateLost,
    BitCorrected,
    EventsLost,
}

impl Damage {
    /// Returns what is wrong with the delivery, and how to get its event delivered.
    fn get_cause_and_remedy(self) -> (&'static str, &'static str) {
        match self {
            Self::SpecLost => {
                ("its URL, headers and policy are unreadable", "send the event again")
            }
            Self::PayloadLost => ("its payload is unreadable", "send the event again"),
            Self::EndpointLost => ("its endpoint is unreadable", "create it again, then replay"),
            Self::StateLost => (
                "its retry state is unreadable, so it may have been delivered",
                "replay it if it was not",
            ),
            Self::BitCorrected => (
                "a flipped bit in its request was corrected by checksum",
                "check it, then replay it",
            ),
            Self::EventsLost => ("part of its history is unreadable", ""),
        }
    }
}

/// The pending deliveries of each ordering group, with the log positions that started their runs.
type OrderingGroups = HashMap<[u8; 16], Vec<(LogPosition, DeliveryId)>>;

/// Returns the queue and the deduplication key that the delivery of `spec` was given.
fn derive_identity(spec: &DeliverySpec) -> Option<(QueueId, DeduplicationKey)> {
    let config = decode_config(&spec.config).ok()?;
    let (queue, scope) = if config.url.is_empty() {
        let (tenant, id) = (spec.labels.get(TENANT_LABEL)?, spec.labels.get(ENDPOINT_LABEL)?);
        (QueueId::from_endpoint(tenant, id), Scope::from_tenant(tenant))
    } else {
        ParsedConfig::new(config).map(|config| (config.queue, config.scope)).ok()?
    };
    Some((queue, DeduplicationKey::new(&spec.event_id, scope)))
}

impl Reconciliation<'_> {
    pub(super) fn reconcile_deliveries(
        &mut self,
        mut histories: BTreeMap<DeliveryId, LoggedHistory>,
    ) -> Result<()> {
        let stored_ids =
            self.repository.store.find_by_states(&ALL_STATES, DeliveryId::MIN, usize::MAX)?;
        let mut ids = self.report.spec_ids.clone();
        ids.extend(stored_ids.iter().chain(histories.keys()).map(|id| id.0));
        let mut referenced_payloads = RoaringTreemap::new();
        let mut groups = OrderingGroups::default();
        for (index, id) in ids.into_iter().map(DeliveryId).enumerate() {
            if let Some((delivery, spec)) = self.reconcile_delivery(id, histories.remove(&id))? {
                referenced_payloads.extend((!spec.is_damaged).then_some(spec.get_payload_id().0));
                if let Some(links) = delivery.ordering
                    && delivery.state.get_end_time().is_none()
                {
                    let run_start = self.find_run_start(&delivery)?;
                    groups.entry(links.group.0).or_default().push((run_start, id));
                }
            }
            if index.is_multiple_of(BATCH_SIZE) {
                self.commit_changes()?;
            }
        }
        self.reconcile_published_events(&mut referenced_payloads)?;
        for (id, size) in &self.report.payload_extents {
            if !referenced_payloads.contains(id.0) {
                self.changes.payloads.insert(*id, PayloadChange::Remove { size: *size });
            }
        }
        self.commit_changes()?;
        if !(self.report.integrity.deliveries && self.report.integrity.records) {
            self.relink_ordering_groups(groups)?;
        }
        Ok(())
    }

    /// Returns `None` if the delivery's rows are the remains of one that was purged.
    fn reconcile_delivery(
        &mut self,
        id: DeliveryId,
        logged: Option<LoggedHistory>,
    ) -> Result<Option<(Delivery, DeliverySpec)>> {
        let integrity = self.report.integrity;
        let before = self.repository.store.get_deliveries(&[id])?.pop().map(|(_, row)| row);
        if (integrity.deliveries && before.is_none()) || (integrity.events && logged.is_none()) {
            let last_event = logged.map(|logged| logged.delivery.history.last_event);
            let positions = self.repository.list_all_events(last_event.as_slice())?;
            self.changes.events.extend(positions.into_iter().map(|position| (position, None)));
            self.changes.deliveries.insert(id, DeliveryChange { before, after: None });
            return Ok(None);
        }
        let mut damages = Vec::new();
        let stored_spec = self.read_spec(id, &mut damages)?;
        let Some(mut delivery) =
            self.reconcile_state(id, before.clone(), logged, stored_spec.as_ref(), &mut damages)
        else {
            self.changes.deliveries.insert(id, DeliveryChange::default());
            return Ok(None);
        };
        let accepted_at = delivery.accepted_at.to_wall_time(self.changes.metadata.clock_offset);
        let mut spec =
            stored_spec.unwrap_or_else(|| DeliverySpec::new(String::new(), accepted_at, 0));
        let is_pending = delivery.state.get_end_time().is_none();
        if is_pending && !integrity.records && self.is_endpoint_missing(delivery.queue)? {
            damages.push(Damage::EndpointLost);
        }
        let Some(damage) = damages.into_iter().min() else {
            if before.as_ref() != Some(&delivery) {
                let after = Some(delivery.clone());
                self.changes.deliveries.insert(id, DeliveryChange { before, after });
            }
            return Ok(Some((delivery, spec)));
        };
        if damage <= Damage::PayloadLost {
            spec.mark_damaged();
            self.changes.specs.insert(id, self.repository.cipher.encrypt_record(&spec));
        }
        if !is_pending && let Some(links) = &mut delivery.ordering {
            (links.previous, links.next) = (None, None);
        }
        self.record_damage(id, &spec, &delivery, damage);
        let after = Some(delivery.clone());
        self.changes.deliveries.insert(id, DeliveryChange { before, after });
        Ok(Some((delivery, spec)))
    }

    fn read_spec(
        &mut self,
        id: DeliveryId,
        damages: &mut Vec<Damage>,
    ) -> Result<Option<DeliverySpec>> {
        let row = self.repository.store.get_specs(&[id])?.pop();
        let spec = match row {
            Some((_, row)) => self.repository.decode_spec(&row)?,
            None => None,
        };
        let Some(spec) = spec else {
            damages.push(Damage::SpecLost);
            return Ok(None);
        };
        if self.repository.get_payload(&spec)?.is_none() {
            damages.push(Damage::PayloadLost);
        } else if self.report.corrected_specs.contains(id.0)
            || self.report.corrected_payloads.contains(spec.get_payload_id().0)
        {
            damages.push(Damage::BitCorrected);
        }
        Ok(Some(spec))
    }

    /// Returns the newer of the stored state and the state that the log implies.
    fn reconcile_state(
        &mut self,
        id: DeliveryId,
        stored: Option<Delivery>,
        logged: Option<LoggedHistory>,
        spec: Option<&DeliverySpec>,
        damages: &mut Vec<Damage>,
    ) -> Option<Delivery> {
        if logged.as_ref().is_some_and(|logged| logged.has_gap) {
            damages.push(Damage::EventsLost);
        }
        let logged = logged.map(|logged| logged.delivery);
        let last_logged =
            logged.as_ref().map(|logged| logged.history.last_event).unwrap_or_default();
        let offset = self.changes.metadata.clock_offset;
        let stale = match stored {
            Some(mut stored) if stored.history.last_event >= last_logged => {
                if stored.history.last_event > last_logged {
                    damages.push(Damage::EventsLost);
                    self.replace_last_event(id, &mut stored, last_logged);
                }
                return Some(stored);
            }
            stale => stale,
        };
        let mut delivery = logged.or_else(|| {
            let accepted_at = spec?.get_accept_time().to_monotonic_time(offset);
            Some(Delivery::new(0.into(), 0.into(), None, accepted_at, None))
        })?;
        if let Some(stale) = stale {
            (delivery.queue, delivery.deduplication_key) = (stale.queue, stale.deduplication_key);
            let unlink = |links| OrderingLinks { previous: None, next: None, ..links };
            delivery.ordering = stale.ordering.map(unlink);
        } else if let Some(identity) = spec.and_then(derive_identity) {
            (delivery.queue, delivery.deduplication_key) = identity;
        }
        if delivery.state.get_end_time().is_none() {
            damages.push(Damage::StateLost);
        }
        Some(delivery)
    }

    /// Handles the loss of the delivery's newest event. An outcome is rewritten from its state.
    fn replace_last_event(
        &mut self,
        id: DeliveryId,
        delivery: &mut Delivery,
        previous: LogPosition,
    ) {
        let position = delivery.history.last_event;
        let metadata = &mut self.changes.metadata;
        metadata.last_event = metadata.last_event.max(position);
        self.last_lost_event = self.last_lost_event.max(position);
        let Some(ended_at) = delivery.state.get_end_time() else {
            delivery.history.last_event = previous;
            return;
        };
        let mut outcome = v1::Outcome {
            state: delivery.state.to_proto().into(),
            attempts: delivery.attempt_count,
            detail: "the store was damaged, and the details of this outcome are lost".into(),
            run: delivery.run,
            ..Default::default()
        };
        if outcome.state() == v1::State::DeadLettered {
            outcome.set_reason(v1::DeadLetterReason::Damaged);
        }
        let (time, kind) =
            (ended_at.to_wall_time(metadata.clock_offset), LogEventKind::Outcome(outcome));
        let event = LogEvent { delivery: id, previous, time, run: delivery.run, kind };
        self.changes.events.insert(position, Some(event.into()));
    }

    fn is_endpoint_missing(&mut self, queue: QueueId) -> Result<bool> {
        let keys = [keys::build_endpoint_key(queue)];
        Ok(queue.is_endpoint() && self.repository.store.get_records(&keys)?.is_empty())
    }

    fn record_damage(
        &mut self,
        id: DeliveryId,
        spec: &DeliverySpec,
        delivery: &Delivery,
        damage: Damage,
    ) {
        let (cause, remedy) = damage.get_cause_and_remedy();
        let status = match delivery.state.get_end_time() {
            Some(_) => format!("had ended already: {cause}"),
            None if damage == Damage::EventsLost => format!("continues: {cause}"),
            None => {
                let detail = format!("the store was damaged: {cause}; {remedy}");
                let record = self.repository.cipher.encrypt_record(&detail);
                self.changes.records.insert(keys::build_damage_key(id), Some(record));
                format!("becomes a dead letter: {cause}; {remedy}")
            }
        };
        let name = self.changes.metadata.format_delivery_name(id);
        let event = match spec.event_id.as_str() {
            "" => String::new(),
            event_id => format!(" of event {}", quote_text(event_id)),
        };
        self.losses.push(format!("delivery {name}{event} {status}"));
    }

    fn find_run_start(&mut self, delivery: &Delivery) -> Result<LogPosition> {
        if let Some(replay) = delivery.history.replays.last() {
            return Ok(*replay);
        }
        let positions = self.repository.list_all_events(&[delivery.history.last_event])?;
        Ok(positions.first().copied().unwrap_or_default())
    }

    fn relink_ordering_groups(&mut self, groups: OrderingGroups) -> Result<()> {
        self.remove_records(keys::ORDERING_GROUP_PREFIX)?;
        for (group, mut members) in groups {
            // Only a replay starts a run out of the order of ids.
            members.sort_unstable();
            let group = OrderingGroupId(group);
            let ids: Vec<_> = members.into_iter().map(|(_, id)| id).collect();
            for (index, id) in ids.iter().enumerate() {
                let before = self.repository.store.get_deliveries(&[*id])?.pop().map(|row| row.1);
                let previous = index.checked_sub(1).map(|index| ids[index]);
                let ordering =
                    Some(OrderingLinks { group, previous, next: ids.get(index + 1).copied() });
                let after = before.clone().map(|delivery| Delivery { ordering, ..delivery });
                self.changes.deliveries.insert(*id, DeliveryChange { before, after });
            }
            let last_id = ids.last().map(|id| self.repository.cipher.encrypt_record(&id.0));
            self.changes.records.insert(keys::build_ordering_group_key(group), last_id);
        }
        self.commit_changes()
    }
}
