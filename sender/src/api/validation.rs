//! Validates requests against the API's rules and the daemon's limits, before anything changes.

use std::{mem, sync::Arc, time::Duration};

use hookproof_proto::{Policy, ValidationError, time::MAX_DURATION, v1};
use prost::Message;
use prost_types::Timestamp;

use super::service::Service;
use crate::{
    config::Limits,
    domain::{
        delivery_config::DeliveryConfig,
        ids::{DeduplicationKey, Scope},
        time::WallTime,
    },
    identifiers::{resolve_event_id, validate_identifier},
    parsed_config::ParsedConfig,
    repository::{Filter, NewDelivery, NewEvent},
    store::format::{DeliverySpec, TraceContext, encode_config},
};

pub type ValidationResult<T> = Result<T, ValidationError>;

pub fn require_identifier(field: &str, text: &str) -> ValidationResult<()> {
    if text.trim().is_empty() {
        return Err(ValidationError::new(field, "is required"));
    }
    validate_identifier(field, text)
}

/// For Cancel, Replay and Purge, where an omitted filter must not select every delivery.
pub fn require_filter(filter: v1::DeliveryFilter) -> ValidationResult<Filter> {
    if filter == v1::DeliveryFilter::default() {
        let problem =
            "is empty; name delivery ids, an event id, states, a URL prefix, labels or times";
        return Err(ValidationError::new("filter", problem));
    }
    Filter::new(filter)
}

/// Replaces the policy's preset with its fields, and checks `config` against `limits`.
pub fn prepare_config(config: &mut DeliveryConfig, limits: &Limits) -> ValidationResult<()> {
    limits.check_map_size("headers", &config.headers)?;
    let signing_bytes = config.signing.as_ref().map_or(0, Message::encoded_len);
    ValidationError::check_limit(
        "signing",
        signing_bytes,
        limits.max_headers,
        "bytes",
        "--max-headers",
    )?;
    let Some(policy) = &mut config.policy else { return Ok(()) };
    if policy.preset.is_some() {
        *policy = policy.expand_preset().map_err(|error| error.nest_in("policy"))?.into_owned();
    }
    if policy.follow_redirects {
        let problem = "this sender never follows a redirect, which could lead to an address that \
                       it blocks; remove the field, and send to the final URL";
        return Err(ValidationError::new("policy.follow_redirects", problem));
    }
    for (field, count) in [
        ("policy.max_attempts", policy.max_attempts() as usize),
        ("policy.schedule", policy.schedule.len() + 1),
        ("policy.windows", policy.windows.len() + 1),
    ] {
        ValidationError::check_limit(
            field,
            count,
            limits.max_attempts,
            "attempts",
            "--max-attempts",
        )?;
    }
    if policy.unlimited_attempts {
        let policy = Policy::new(policy).map_err(|error| error.nest_in("policy"))?;
        validate_unlimited_attempts(&policy, limits.max_attempts)?;
    }
    Ok(())
}

/// Every attempt is stored, so `max_age` must end a run of average waits within `attempt_limit`.
fn validate_unlimited_attempts(policy: &Policy, attempt_limit: usize) -> ValidationResult<()> {
    if policy.max_age.is_none() {
        let problem = "is required with unlimited attempts, because this sender ends every run";
        return Err(ValidationError::new("policy.max_age", problem));
    }
    let (mut age, mut delay) = (Duration::ZERO, Duration::ZERO);
    for failed_attempt in (1..u32::MAX).take(attempt_limit) {
        delay = policy.compute_next_delay(failed_attempt, Some(delay), None, 0.5);
        let Some(limited_delay) = policy.apply_max_age(age, delay) else { return Ok(()) };
        age += limited_delay;
    }
    let problem = format!(
        "allows more than the limit of {attempt_limit} attempts; shorten it, lengthen the waits, \
         or raise the limit with --max-attempts"
    );
    Err(ValidationError::over_limit("policy.max_age", problem))
}

fn validate_not_before(timestamp: Timestamp, now: WallTime) -> ValidationResult<WallTime> {
    let time = WallTime::from_timestamp(timestamp);
    let Timestamp { seconds, nanos } = timestamp;
    if time > now + MAX_DURATION || !(0..1_000_000_000).contains(&nanos) {
        let problem =
            format!("{seconds}s and {nanos}ns since 1970 is not a time within 10 years from now");
        return Err(ValidationError::new("not_before", problem));
    }
    Ok(time)
}

impl Service {
    pub(super) fn validate_enqueue(
        &self,
        mut request: v1::EnqueueRequest,
        trace: Option<TraceContext>,
    ) -> ValidationResult<NewDelivery> {
        let config = DeliveryConfig {
            url: mem::take(&mut request.url),
            headers: mem::take(&mut request.headers),
            policy: request.policy.take(),
            signing: request.signing.take(),
        };
        self.validate_delivery(&*self.validate_config(config)?, request, trace)
    }

    pub(super) fn validate_config(
        &self,
        mut config: DeliveryConfig,
    ) -> ValidationResult<Arc<ParsedConfig>> {
        prepare_config(&mut config, &self.limits)?;
        self.transport.config_cache.get_or_parse(&encode_config(config))
    }

    /// Validates the fields of `request` that are not in `config`.
    pub(super) fn validate_delivery(
        &self,
        config: &ParsedConfig,
        request: v1::EnqueueRequest,
        trace: Option<TraceContext>,
    ) -> ValidationResult<NewDelivery> {
        config.validate_payload(&request.payload)?;
        let not_before = request.not_before;
        let mut event = self.validate_event(request, config.scope, trace)?;
        let now = event.spec.get_accept_time();
        let not_before = not_before.map(|time| validate_not_before(time, now)).transpose()?;
        event.spec.redacted_url = config.redacted_url.clone();
        event.spec.config = config.canonical_bytes.clone();
        Ok(NewDelivery { event, queue: config.queue, scope: config.scope, not_before })
    }

    /// Validates the fields that Enqueue and Publish share. The event id is unique within `scope`.
    pub(super) fn validate_event(
        &self,
        request: v1::EnqueueRequest,
        scope: Scope,
        trace: Option<TraceContext>,
    ) -> ValidationResult<NewEvent> {
        let v1::EnqueueRequest { event_id, payload, labels, ordering_key, .. } = request;
        self.limits.check_payload_size("payload", &payload)?;
        self.limits.check_map_size("labels", &labels)?;
        validate_identifier("ordering_key", &ordering_key)?;
        let event_id = resolve_event_id(event_id)?;
        let deduplication_key = DeduplicationKey::new(&event_id, scope);
        let mut spec = DeliverySpec::new(event_id, WallTime::now(), payload.len());
        spec.labels = labels;
        spec.trace = trace;
        Ok(NewEvent { spec, payload, deduplication_key, ordering_key })
    }
}
