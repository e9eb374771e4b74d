//! Fans an event out to the endpoints that subscribe to its type, and deduplicates it.

use std::collections::BTreeMap;

use bytes::Bytes;
use hookproof_proto::{
    ValidationError,
    headers::mask_password,
    limits::MIB,
    signing::{Mechanism, Scheme},
    text::quote_text,
    v1,
};

use super::{
    endpoints::matches_event_type,
    enqueue::NewEvent,
    error::{RequestError, Result},
    filter::{ENDPOINT_LABEL, EVENT_TYPE_LABEL, TENANT_LABEL},
    transaction::{CachedEndpoint, Transaction},
};
use crate::{
    domain::{
        delivery_config::DeliveryConfig,
        delivery_state::Delivery,
        endpoint::Endpoint,
        ids::{DeduplicationKey, DeliveryId, OrderingGroupId, QueueId, Scope},
        time::MonotonicTime,
    },
    identifiers::validate_signed_event_id,
    parsed_config::ParsedConfig,
    store::{
        self,
        format::{
            DeliverySpec, IdempotencyRecord, PublishedEventRecord, RecipientRecord,
            UnmatchedEventRecord, compute_publish_fingerprint, encode_config, keys,
        },
    },
};

/// Each delivery has its own copy of the labels, URL and policy. This bounds their total size.
const MAX_FAN_OUT_BYTES: usize = 32 * MIB;

/// A validated Publish request. Its spec has no URL or config, since each endpoint supplies those.
#[derive(Clone)]
pub struct NewPublish {
    pub tenant: String,
    pub event_type: String,
    pub event: NewEvent,
    pub max_deliveries: usize,
}

/// What a new delivery takes from its endpoint.
#[derive(Clone)]
pub(super) struct Subscriber {
    pub queue: QueueId,
    pub endpoint_id: String,
    redacted_url: String,
    config: Bytes,
}

impl Subscriber {
    pub fn get_ordering_group(&self, ordering_key: &str) -> Option<OrderingGroupId> {
        OrderingGroupId::new(Scope::from_endpoint_queue(self.queue), ordering_key)
    }

    pub fn estimate_stored_size(&self) -> usize {
        self.config.len() + self.redacted_url.len()
    }
}

/// Returns the subscription prefix of every pattern that matches `event_type`, such as `invoice.*`,
/// `*` and `invoice.paid`.
pub(super) fn list_subscription_prefixes(tenant: &str, event_type: &str) -> Vec<Vec<u8>> {
    let wildcards =
        event_type.match_indices('.').map(|(dot, _)| format!("{}*", &event_type[..=dot]));
    let patterns = wildcards.chain(["*".into(), event_type.into()]);
    patterns.map(|pattern| keys::build_subscription_prefix(tenant, &pattern)).collect()
}

/// Whether the scheme of `endpoint` can sign only some payloads.
pub(super) fn restricts_payloads(endpoint: &Endpoint) -> bool {
    let signing = endpoint.settings.signing.as_ref();
    let scheme = signing.and_then(|signing| Scheme::new(signing).ok());
    scheme.is_some_and(|scheme| scheme.mechanism == Mechanism::BodySignature)
}

/// Fails if the scheme of `endpoint` cannot sign `payload`.
pub(super) fn validate_payload(
    endpoint: &Endpoint,
    payload: &[u8],
    now: MonotonicTime,
) -> Result<()> {
    if !restricts_payloads(endpoint) {
        return Ok(());
    }
    ParsedConfig::new(endpoint.build_config(now))?.validate_payload(payload).map_err(|error| {
        let endpoint_id = quote_text(&endpoint.settings.id);
        let problem = format!("for the endpoint {endpoint_id}, it {}", error.problem);
        ValidationError::new(error.field, problem).into()
    })
}

impl Transaction<'_> {
    pub fn publish_event(&mut self, request: NewPublish) -> Result<v1::PublishResponse> {
        let event_id = request.event.spec.event_id.clone();
        let earlier_ids = self.find_duplicate_publish(&request)?;
        let NewPublish { tenant, event_type, event, max_deliveries } = request;
        let mut subscribers = Vec::new();
        let damaged_queues = self.list_damaged_queues(&event)?;
        if earlier_ids.is_none() || !damaged_queues.is_empty() {
            subscribers = self.list_subscribers(&tenant, &event_type, max_deliveries + 1)?;
        }
        if let Some(delivery_ids) = earlier_ids.clone() {
            subscribers.retain(|subscriber| damaged_queues.contains(&subscriber.queue));
            if subscribers.is_empty() {
                return Ok(v1::PublishResponse { event_id, delivery_ids, duplicate: true });
            }
        }
        ValidationError::check_limit(
            "event_type",
            subscribers.len(),
            max_deliveries,
            "endpoints",
            "--max-batch",
        )?;
        for subscriber in &subscribers {
            let find_endpoint = || self.endpoints.get(&subscriber.queue)?.endpoint.as_ref();
            validate_signed_event_id(&event_id, || find_endpoint()?.settings.signing.clone())?;
            // Every scheme can sign a JSON object, so the usual payload needs no lookup.
            if !event.payload.starts_with(b"{")
                && let Some(endpoint) = find_endpoint()
            {
                validate_payload(endpoint, &event.payload, self.now.monotonic)?;
            }
        }
        self.reserve_fan_out_space(&event, &subscribers)?;

        let NewEvent { mut spec, payload, deduplication_key, ordering_key } = event;
        self.prefetch_ordering_groups(
            subscribers
                .iter()
                .filter_map(|subscriber| subscriber.get_ordering_group(&ordering_key)),
        )?;
        let ids = self.allocate_delivery_ids(subscribers.len().max(1))?;
        spec.set_payload_id(self.put_payload(ids[0], payload));
        spec.labels.insert(TENANT_LABEL.into(), tenant);
        spec.labels.insert(EVENT_TYPE_LABEL.into(), event_type);
        let is_new_event = earlier_ids.is_none();
        let mut delivery_ids = earlier_ids.unwrap_or_default();
        let mut recipients = Vec::with_capacity(subscribers.len());
        for (id, subscriber) in ids.into_iter().zip(subscribers) {
            let endpoint_id = subscriber.endpoint_id.clone();
            self.insert_endpoint_delivery(
                id,
                spec.clone(),
                subscriber,
                deduplication_key,
                &ordering_key,
            )?;
            delivery_ids.push(self.changes.metadata.format_delivery_name(id));
            recipients.push(RecipientRecord::new(endpoint_id, id, false));
        }
        if is_new_event {
            self.insert_event(&PublishedEventRecord { spec, ordering_key, recipients });
        }
        Ok(v1::PublishResponse { event_id, delivery_ids, duplicate: false })
    }

    /// `spec` has the fields that all deliveries of its event share.
    pub(super) fn insert_endpoint_delivery(
        &mut self,
        id: DeliveryId,
        mut spec: DeliverySpec,
        subscriber: Subscriber,
        deduplication_key: DeduplicationKey,
        ordering_key: &str,
    ) -> store::Result<()> {
        let group = subscriber.get_ordering_group(ordering_key);
        let Subscriber { queue, endpoint_id, redacted_url, config } = subscriber;
        spec.redacted_url = redacted_url;
        spec.config = config;
        spec.labels.insert(ENDPOINT_LABEL.into(), endpoint_id);
        let delivery = Delivery::new(queue, deduplication_key, group, self.now.monotonic, None);
        self.insert_delivery(id, spec, delivery)
    }

    /// If `request` repeats an earlier Publish, returns the names of that event's deliveries.
    fn find_duplicate_publish(&mut self, request: &NewPublish) -> Result<Option<Vec<String>>> {
        let NewPublish { tenant, event, .. } = request;
        let mut deliveries = self.find_by_event_id(event, QueueId::is_endpoint)?;
        deliveries.retain(|(_, spec)| spec.get_label(TENANT_LABEL) == tenant);
        let is_identical = match deliveries.first() {
            Some((_, spec)) => self.is_same_event(request, spec)?,
            None if let Some(is_identical) = self.compare_to_unmatched(request)? => is_identical,
            None => return Ok(None),
        };
        if !is_identical {
            let (event_id, difference) = (event.spec.event_id.clone(), "payload or type");
            return Err(
                RequestError::EventConflict { event_id, scope: "tenant", difference }.into()
            );
        }
        let metadata = &self.changes.metadata;
        Ok(Some(deliveries.iter().map(|(id, _)| metadata.format_delivery_name(*id)).collect()))
    }

    /// If an event with the id of `request` matched no endpoint, returns whether it is identical.
    fn compare_to_unmatched(&mut self, request: &NewPublish) -> store::Result<Option<bool>> {
        let NewPublish { tenant, event_type, event, .. } = request;
        let keys = [keys::build_unmatched_event_key, keys::build_publish_key]
            .map(|build_key| build_key(tenant, &event.spec.event_id));
        match &self.get_stored_values(&keys)?[..] {
            [Some(value), _] => {
                let record: UnmatchedEventRecord = self.repository.cipher.decrypt_record(value)?;
                let stored = self.get_record::<PublishedEventRecord>(&record.event_key)?;
                stored.map(|stored| self.is_same_event(request, &stored.spec)).transpose()
            }
            [_, Some(value)] => {
                let record: IdempotencyRecord = self.repository.cipher.decrypt_record(value)?;
                let fingerprint = compute_publish_fingerprint(event_type, &event.payload);
                Ok(Some(record.fingerprint == fingerprint))
            }
            _ => Ok(None),
        }
    }

    fn is_same_event(&mut self, request: &NewPublish, spec: &DeliverySpec) -> store::Result<bool> {
        Ok(spec.get_label(EVENT_TYPE_LABEL) == request.event_type
            && self.get_payload(spec)? == request.event.payload)
    }

    /// Returns the queues in which damage destroyed every delivery of `event`.
    fn list_damaged_queues(&mut self, event: &NewEvent) -> store::Result<Vec<QueueId>> {
        let mut is_damaged_by_queue = BTreeMap::new();
        for id in self.ids_by_key[&event.deduplication_key].clone() {
            if let Some(queue) = self.find_delivery(id)?.map(|delivery| delivery.queue) {
                *is_damaged_by_queue.entry(queue).or_insert(true) &= self.get_spec(id)?.is_damaged;
            }
        }
        is_damaged_by_queue.retain(|_, is_damaged| *is_damaged);
        Ok(is_damaged_by_queue.into_keys().collect())
    }

    fn reserve_fan_out_space(
        &mut self,
        event: &NewEvent,
        subscribers: &[Subscriber],
    ) -> Result<()> {
        let event_bytes = event.estimate_stored_size();
        let spec_bytes = event_bytes - event.payload.len();
        let fan_out_bytes: usize = subscribers
            .iter()
            .map(|subscriber| spec_bytes + subscriber.estimate_stored_size())
            .sum();
        if fan_out_bytes > MAX_FAN_OUT_BYTES {
            let problem = format!(
                "with their endpoints' URLs and policies they make {fan_out_bytes} bytes, \
                 over the limit of {MAX_FAN_OUT_BYTES}"
            );
            return Err(ValidationError::over_limit("labels", problem).into());
        }
        self.reserve_space(event_bytes + fan_out_bytes)
    }

    /// Returns the queues that the subscription index has for `event_type`, in ascending order. At
    /// most `limit` are read for each matching pattern.
    pub(super) fn list_subscribed_queues(
        &mut self,
        tenant: &str,
        event_type: &str,
        limit: usize,
    ) -> store::Result<Vec<QueueId>> {
        let mut queues = Vec::new();
        for prefix in list_subscription_prefixes(tenant, event_type) {
            if !self.subscriptions.contains_key(&prefix) {
                let subscribed = self.repository.list_indexed_queues(&prefix, &[], limit)?;
                self.subscriptions.insert(prefix.clone(), subscribed);
            }
            queues.extend(&self.subscriptions[&prefix]);
        }
        queues.sort_unstable();
        queues.dedup();
        Ok(queues)
    }

    /// Returns the endpoints among `list_subscribed_queues` that subscribe, in order of id.
    fn list_subscribers(
        &mut self,
        tenant: &str,
        event_type: &str,
        limit: usize,
    ) -> store::Result<Vec<Subscriber>> {
        let queues = self.list_subscribed_queues(tenant, event_type, limit)?;
        self.prefetch_endpoints(queues.iter().copied())?;

        let mut subscribers = Vec::with_capacity(queues.len());
        for queue in queues {
            // The index shows the last commit, but this transaction may have changed the endpoint.
            let is_subscribed = |endpoint: &Endpoint| {
                matches_event_type(&endpoint.settings.event_types, event_type)
            };
            if self.find_endpoint(queue)?.is_some_and(is_subscribed) {
                subscribers.extend(self.build_subscriber(queue));
            }
        }
        subscribers.sort_unstable_by(|left, right| left.endpoint_id.cmp(&right.endpoint_id));
        Ok(subscribers)
    }

    /// Returns `None` unless the endpoint of `queue` exists and is cached.
    pub(super) fn build_subscriber(&mut self, queue: QueueId) -> Option<Subscriber> {
        let CachedEndpoint { endpoint, delivery_config, .. } = self.endpoints.get_mut(&queue)?;
        let settings = &endpoint.as_ref()?.settings;
        let config = delivery_config.get_or_insert_with(|| {
            encode_config(DeliveryConfig::from_policy(settings.policy.clone())).into()
        });
        Some(Subscriber {
            queue,
            endpoint_id: settings.id.clone(),
            redacted_url: mask_password(&settings.url),
            config: config.clone(),
        })
    }
}
