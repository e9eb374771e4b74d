//! Reads and writes endpoints, and maintains their indexes by name and by event type.

use std::{collections::btree_map::Entry, time::Duration};

use hookproof_proto::{
    Signer, ValidationError, limits::MAX_RESPONSE_BYTES, signing::Scheme, text::quote_text, v1,
};
use prost::Message;

use super::{
    error::{RequestError, Result},
    handle::Repository,
    transaction::{CachedEndpoint, Transaction},
};
use crate::{
    domain::{
        delivery_config::DeliveryConfig,
        endpoint::Endpoint,
        ids::{DeliveryId, QueueId},
        time::{MonotonicTime, WallTime},
    },
    parsed_config::ParsedConfig,
    store::{
        self,
        format::{EndpointRecord, keys},
    },
};

/// An endpoint with no `event_types` subscribes to `*`, which matches every type.
fn list_subscribed_patterns(settings: &v1::Endpoint) -> impl Iterator<Item = &str> {
    let wildcard = settings.event_types.is_empty().then_some("*");
    settings.event_types.iter().map(String::as_str).chain(wildcard)
}

/// Whether one of `patterns`, such as `invoice.*`, matches `event_type`. An empty list matches all.
pub(super) fn matches_event_type(patterns: &[String], event_type: &str) -> bool {
    let is_match = |pattern: &String| match pattern.strip_suffix('*') {
        Some(prefix) => event_type.starts_with(prefix),
        None => pattern == event_type,
    };
    patterns.is_empty() || patterns.iter().any(is_match)
}

pub(super) fn list_index_keys(settings: &v1::Endpoint) -> impl Iterator<Item = Vec<u8>> {
    let (tenant, id) = (&settings.tenant, &settings.id);
    list_subscribed_patterns(settings)
        .map(|pattern| keys::build_subscription_key(tenant, pattern, id))
        .chain([keys::build_endpoint_name_key(tenant, id)])
}

fn build_not_found_error(tenant: &str, id: &str) -> RequestError {
    RequestError::EndpointNotFound { tenant: tenant.into(), id: id.into() }
}

/// Returns `None` if the endpoint's scheme has no secret.
fn generate_secret(endpoint: &Endpoint) -> std::result::Result<Option<String>, ValidationError> {
    let scheme = Scheme::new(&endpoint.settings.signing.clone().unwrap_or_default())
        .map_err(|error| error.nest_in("endpoint.signing"))?;
    Ok(scheme.needs_secret().then(|| scheme.generate_secret()))
}

/// Returns the endpoint's config with all of its previous secrets, expired or not.
fn build_config_to_validate(endpoint: &Endpoint) -> DeliveryConfig {
    endpoint.build_config(MonotonicTime::MIN)
}

/// Validates the endpoint's secrets, and returns the canonical name of its signature scheme.
fn validate_signing(endpoint: &Endpoint) -> std::result::Result<&'static str, ValidationError> {
    let signing = build_config_to_validate(endpoint).signing.unwrap_or_default();
    Ok(Signer::for_sending(&signing)?.scheme.name)
}

impl Repository {
    pub fn get_endpoint(&mut self, tenant: &str, id: &str) -> Result<v1::GetEndpointResponse> {
        let endpoints = self.load_endpoints(&[QueueId::from_endpoint(tenant, id)])?;
        let Some(endpoint) = endpoints.first().filter(|endpoint| endpoint.has_name(tenant, id))
        else {
            return Err(build_not_found_error(tenant, id).into());
        };
        let health = self.describe_health(&endpoints)?.pop();
        Ok(v1::GetEndpointResponse { endpoint: Some(endpoint.to_redacted_settings()), health })
    }

    fn describe_health(
        &mut self,
        endpoints: &[Endpoint],
    ) -> store::Result<Vec<v1::EndpointHealth>> {
        let queues: Vec<_> = endpoints.iter().map(Endpoint::compute_queue_id).collect();
        let backlogs = self.store.count_pending(&queues)?;
        let offset = self.store.get_metadata()?.clock_offset;
        let now = WallTime::now().to_monotonic_time(offset);
        let describe = |(endpoint, backlog): (&Endpoint, usize)| {
            endpoint.health.to_proto(backlog as u64, now, offset)
        };
        Ok(endpoints.iter().zip(backlogs).map(describe).collect())
    }

    /// Returns the endpoints whose id follows `after_id`, in order of id, and whether more follow.
    /// The response has no page token.
    pub fn list_endpoints(
        &mut self,
        tenant: &str,
        after_id: &str,
        limit: usize,
    ) -> Result<(v1::ListEndpointsResponse, bool)> {
        let prefix = keys::build_endpoint_name_prefix(tenant);
        let after = keys::build_endpoint_name_key(tenant, after_id);
        let queues = self.list_indexed_queues(&prefix, &after, limit + 1)?;
        let mut endpoints = self.load_endpoints(&queues)?;
        endpoints.sort_unstable_by(|left, right| left.settings.id.cmp(&right.settings.id));
        let health_list = self.describe_health(&endpoints)?;

        let mut response = v1::ListEndpointsResponse::default();
        let mut response_bytes = 0;
        for (endpoint, health) in endpoints.iter().zip(health_list).take(limit) {
            let settings = endpoint.to_redacted_settings();
            response_bytes += settings.encoded_len() + settings.id.len() + health.encoded_len();
            if response_bytes >= MAX_RESPONSE_BYTES && !response.endpoints.is_empty() {
                break;
            }
            response.health.insert(settings.id.clone(), health);
            response.endpoints.push(settings);
        }
        let has_more = endpoints.len() > response.endpoints.len();
        Ok((response, has_more))
    }

    /// Reads a range of the name index or the subscription index.
    pub(super) fn list_indexed_queues(
        &mut self,
        prefix: &[u8],
        after: &[u8],
        limit: usize,
    ) -> store::Result<Vec<QueueId>> {
        let records = self.store.list_records(prefix, after, limit)?;
        records.iter().map(|(_, value)| self.cipher.decrypt_record(value).map(QueueId)).collect()
    }

    fn load_endpoints(&mut self, queues: &[QueueId]) -> store::Result<Vec<Endpoint>> {
        let keys: Vec<_> = queues.iter().copied().map(keys::build_endpoint_key).collect();
        let records = self.store.get_records(&keys)?;
        records
            .iter()
            .map(|(_, value)| Ok(self.cipher.decrypt_record::<EndpointRecord>(value)?.into()))
            .collect()
    }
}

impl Transaction<'_> {
    /// The caller has validated `settings` except for its secrets, which may be inherited from the
    /// stored endpoint.
    pub fn put_endpoint(&mut self, settings: v1::Endpoint) -> Result<v1::PutEndpointResponse> {
        self.reserve_space(settings.encoded_len())?;
        let mut endpoint = Endpoint { settings, ..Endpoint::default() };
        let queue = endpoint.compute_queue_id();
        let now = self.now.monotonic;
        if let Some(stored) = self.find_endpoint(queue)? {
            let (tenant, id) = (&endpoint.settings.tenant, &endpoint.settings.id);
            if !stored.has_name(tenant, id) {
                let problem = format!(
                    "the hash of {} in tenant {} collides with an existing endpoint; choose another id",
                    quote_text(id),
                    quote_text(tenant)
                );
                return Err(ValidationError::new("endpoint.id", problem).into());
            }
            endpoint.inherit_hidden_values(stored);
            endpoint.record_limit_change(stored, now);
        }
        endpoint.reject_masks()?;
        let mut generated_secret = String::new();
        if endpoint.settings.signing.get_or_insert_default().secrets.is_empty()
            && let Some(secret) = generate_secret(&endpoint)?
        {
            endpoint.settings.signing.get_or_insert_default().secrets.push(secret.clone());
            generated_secret = secret;
        }
        let scheme =
            validate_signing(&endpoint).map_err(|error| error.nest_in("endpoint.signing"))?;
        endpoint.settings.signing.get_or_insert_default().scheme = scheme.into();
        ParsedConfig::new(build_config_to_validate(&endpoint))
            .map_err(|error| error.nest_in("endpoint"))?;
        let redacted = endpoint.to_redacted_settings();
        self.replace_endpoint(queue, Some(endpoint));
        Ok(v1::PutEndpointResponse { endpoint: Some(redacted), generated_secret })
    }

    /// Returns the last delivery that can belong to the deleted endpoint.
    pub fn delete_endpoint(&mut self, tenant: &str, id: &str) -> Result<DeliveryId> {
        let queue = self.get_endpoint_by_name(tenant, id)?.compute_queue_id();
        self.replace_endpoint(queue, None);
        Ok(self.changes.metadata.last_delivery)
    }

    /// If `secret` is empty, generates one and returns it.
    pub fn rotate_secret(
        &mut self,
        tenant: &str,
        id: &str,
        secret: &str,
        overlap: Duration,
    ) -> Result<Option<String>> {
        let mut endpoint = self.get_endpoint_by_name(tenant, id)?.clone();
        let Some(random_secret) = generate_secret(&endpoint)? else {
            let problem = "cannot be rotated, because the endpoint's scheme is \"none\"";
            return Err(ValidationError::new("secret", problem).into());
        };
        let generated_secret = secret.is_empty().then_some(random_secret);
        let secret = generated_secret.as_deref().unwrap_or(secret);
        endpoint.rotate_secret(secret, self.now.monotonic, overlap);
        validate_signing(&endpoint)
            .map_err(|error| ValidationError::new("secret", error.problem))?;
        self.replace_endpoint(endpoint.compute_queue_id(), Some(endpoint));
        Ok(generated_secret)
    }

    /// Reads the endpoints of many queues with one query. Other queues are ignored.
    pub(super) fn prefetch_endpoints(
        &mut self,
        queues: impl IntoIterator<Item = QueueId>,
    ) -> store::Result<()> {
        let mut uncached_queues = Vec::new();
        for queue in queues.into_iter().filter(|queue| queue.is_endpoint()) {
            if let Entry::Vacant(entry) = self.endpoints.entry(queue) {
                entry.insert(CachedEndpoint::default());
                uncached_queues.push(queue);
            }
        }
        if !uncached_queues.is_empty() {
            for endpoint in self.repository.load_endpoints(&uncached_queues)? {
                let cached = self.endpoints.entry(endpoint.compute_queue_id()).or_default();
                cached.endpoint = Some(endpoint);
            }
        }
        Ok(())
    }

    pub(super) fn find_endpoint(&mut self, queue: QueueId) -> store::Result<Option<&Endpoint>> {
        self.prefetch_endpoints([queue])?;
        Ok(self.endpoints.get(&queue).and_then(|cached| cached.endpoint.as_ref()))
    }

    /// Applies `update`, which may change the endpoint's health or disable it. Most updates change
    /// nothing, and then the endpoint is not written.
    pub(super) fn update_endpoint_health(
        &mut self,
        queue: QueueId,
        update: impl FnOnce(&mut Endpoint),
    ) -> store::Result<()> {
        self.prefetch_endpoints([queue])?;
        if let Some(CachedEndpoint {
            endpoint: Some(endpoint),
            is_modified,
            has_new_statistics,
            ..
        }) = self.endpoints.get_mut(&queue)
        {
            let (mut health, was_disabled) = (endpoint.health.clone(), endpoint.settings.disabled);
            update(endpoint);
            *has_new_statistics |= health.recent_results != endpoint.health.recent_results;
            health.recent_results = endpoint.health.recent_results;
            *is_modified |= health != endpoint.health || was_disabled != endpoint.settings.disabled;
        }
        Ok(())
    }

    pub(super) fn get_endpoint_by_name(&mut self, tenant: &str, id: &str) -> Result<&Endpoint> {
        match self.find_endpoint(QueueId::from_endpoint(tenant, id))? {
            Some(endpoint) if endpoint.has_name(tenant, id) => Ok(endpoint),
            _ => Err(build_not_found_error(tenant, id).into()),
        }
    }

    /// The stored endpoint must be cached already, so that its index entries can be removed.
    pub(super) fn replace_endpoint(&mut self, queue: QueueId, endpoint: Option<Endpoint>) {
        if let Some(CachedEndpoint { endpoint: Some(old), .. }) = self.endpoints.get(&queue) {
            self.changes.records.extend(list_index_keys(&old.settings).map(|key| (key, None)));
        }
        if let Some(endpoint) = &endpoint {
            for key in list_index_keys(&endpoint.settings) {
                self.put_record(key, Some(&queue.0));
            }
        }
        self.endpoints
            .insert(queue, CachedEndpoint { endpoint, is_modified: true, ..Default::default() });
        self.wakeups.push((queue, self.now.monotonic));
    }
}
