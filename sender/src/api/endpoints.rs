//! Implements EndpointService.

use std::time::Duration;

use hookproof_proto::{
    ValidationError,
    limits::{MAX_RESPONSE_BYTES, clamp_page_size},
    text::quote_text,
    time,
    v1::{self, endpoint_service_server::EndpointService},
};
use prost::Message;
use tonic::{Request, Response};

use super::{
    published_events::build_event_range,
    service::Service,
    status::RpcResult,
    validation::{ValidationResult, prepare_config, require_identifier},
};
use crate::{
    domain::{
        delivery_config::DeliveryConfig,
        ids::{QueueId, Scope},
        retry::Termination,
        time::WallTime,
    },
    engine::WriteHint,
    identifiers,
    parsed_config::ParsedConfig,
    repository::{
        Backfill, BulkAction, BulkOperation, ENDPOINT_LABEL, EVENT_TYPE_LABEL, Filter, Lookup,
        NewPublish, TENANT_LABEL, TenantDeletion,
    },
    store::format::{BulkCursor, TraceContext},
};

const DEFAULT_DISABLE_AFTER: Duration = Duration::from_hours(5 * 24);
const DEFAULT_OVERLAP: Duration = Duration::from_hours(24);
const MAX_EVENT_TYPES: usize = 1000;
/// The tenant, an event type and the id together form one key in the store.
const MAX_KEY_PART_BYTES: usize = 255;
const RESERVED_LABELS: [&str; 3] = [TENANT_LABEL, ENDPOINT_LABEL, EVENT_TYPE_LABEL];

fn validate_key_part(field: &str, text: &str) -> ValidationResult<()> {
    require_identifier(field, text)?;
    if text.len() > MAX_KEY_PART_BYTES {
        return Err(ValidationError::new(
            field,
            format!("{} is over the limit of {MAX_KEY_PART_BYTES} bytes", quote_text(text)),
        ));
    }
    Ok(())
}

fn validate_endpoint_name(tenant: &str, id: &str) -> ValidationResult<()> {
    validate_key_part("tenant", tenant).and(validate_key_part("id", id))
}

fn validate_event_types(event_types: &[String]) -> ValidationResult<()> {
    if event_types.len() > MAX_EVENT_TYPES {
        let problem = format!(
            "{} is over the limit of {MAX_EVENT_TYPES}; use a prefix such as \"invoice.*\"",
            event_types.len()
        );
        return Err(ValidationError::new("event_types", problem));
    }
    for (index, pattern) in event_types.iter().enumerate() {
        let field = format!("event_types[{index}]");
        validate_key_part(&field, pattern)?;
        if pattern != "*" && pattern.strip_suffix(".*").unwrap_or(pattern).contains('*') {
            let problem = format!(
                "{} is not an exact type or a prefix such as \"invoice.*\"",
                quote_text(pattern)
            );
            return Err(ValidationError::new(field, problem));
        }
    }
    Ok(())
}

impl Service {
    pub(super) fn validate_publish(
        &self,
        request: v1::PublishRequest,
        trace: Option<TraceContext>,
    ) -> ValidationResult<NewPublish> {
        let v1::PublishRequest { tenant, event_type, event_id, payload, ordering_key, labels } =
            request;
        validate_key_part("tenant", &tenant)?;
        validate_key_part("event_type", &event_type)?;
        if event_type.contains('*') {
            return Err(ValidationError::new(
                "event_type",
                format!("{} is a pattern; publish one exact type", quote_text(&event_type)),
            ));
        }
        if let Some(label) = RESERVED_LABELS.into_iter().find(|label| labels.contains_key(*label)) {
            return Err(ValidationError::new(
                "labels",
                format!("{label:?} is set by Publish; remove it"),
            ));
        }
        let event =
            v1::EnqueueRequest { event_id, payload, ordering_key, labels, ..Default::default() };
        let event = self.validate_event(event, Scope::from_tenant(&tenant), trace)?;
        Ok(NewPublish { tenant, event_type, event, max_deliveries: self.limits.max_batch })
    }

    /// Validates every field except the secrets, and fills in the defaults.
    async fn validate_endpoint(
        &self,
        mut endpoint: v1::Endpoint,
    ) -> ValidationResult<v1::Endpoint> {
        if endpoint.id.is_empty() {
            endpoint.id = identifiers::generate_id("ep");
        }
        validate_endpoint_name(&endpoint.tenant, &endpoint.id)?;
        validate_event_types(&endpoint.event_types)?;
        identifiers::validate_identifier("disabled_reason", &endpoint.disabled_reason)?;
        if let Some(rate) = endpoint.rate_limit.filter(|rate| !(rate.is_finite() && *rate > 0.0)) {
            return Err(ValidationError::new(
                "rate_limit",
                format!("{rate} is not a number above 0; leave it unset for no limit"),
            ));
        }
        if endpoint.max_in_flight == Some(0) {
            return Err(ValidationError::new(
                "max_in_flight",
                "0 would send nothing; leave it unset, or set disabled",
            ));
        }
        let disable_after = time::from_positive_proto_or(
            "disable_after",
            endpoint.disable_after,
            DEFAULT_DISABLE_AFTER,
        )?;
        let mut config = DeliveryConfig {
            url: endpoint.url.clone(),
            headers: endpoint.headers.clone(),
            policy: endpoint.policy.take(),
            signing: endpoint.signing.clone(),
        };
        prepare_config(&mut config, &self.limits)?;
        let parsed_config = ParsedConfig::new(DeliveryConfig { signing: None, ..config })?;
        self.transport
            .check_destination(&parsed_config.url)
            .await
            .map_err(|blocked| ValidationError::new("url", blocked))?;
        let disabled_reason = match (endpoint.disabled, endpoint.disabled_reason.as_str()) {
            (false, _) => "",
            (true, "") => "it was disabled on request",
            (true, reason) => reason,
        };
        Ok(v1::Endpoint {
            policy: Some(parsed_config.policy.to_proto()),
            disable_after: Some(time::to_proto(disable_after)),
            disabled_reason: disabled_reason.into(),
            ..endpoint
        })
    }
}

#[tonic::async_trait]
impl EndpointService for Service {
    async fn put_endpoint(
        &self,
        request: Request<v1::PutEndpointRequest>,
    ) -> RpcResult<v1::PutEndpointResponse> {
        let endpoint = request
            .into_inner()
            .endpoint
            .ok_or_else(|| ValidationError::new("endpoint", "is required"))?;
        let endpoint =
            self.validate_endpoint(endpoint).await.map_err(|error| error.nest_in("endpoint"))?;
        let queue = QueueId::from_endpoint(&endpoint.tenant, &endpoint.id);
        let hint = WriteHint { lookups: vec![Lookup::Endpoint(queue)], ..WriteHint::default() };
        let put = self.engine.run_write(hint, |transaction| transaction.put_endpoint(endpoint));
        Ok(Response::new(put.await?))
    }

    async fn get_endpoint(
        &self,
        request: Request<v1::GetEndpointRequest>,
    ) -> RpcResult<v1::GetEndpointResponse> {
        let v1::GetEndpointRequest { tenant, id } = request.into_inner();
        validate_endpoint_name(&tenant, &id)?;
        let read = self.engine.run_read(move |repository| repository.get_endpoint(&tenant, &id));
        Ok(Response::new(read.await?))
    }

    async fn list_endpoints(
        &self,
        request: Request<v1::ListEndpointsRequest>,
    ) -> RpcResult<v1::ListEndpointsResponse> {
        let request = request.into_inner();
        validate_key_part("tenant", &request.tenant)?;
        let decoded_token = hex::decode(&request.page_token).map(String::from_utf8);
        let Ok(Ok(after_id)) = decoded_token else {
            let problem = format!("{} is not from this list", quote_text(&request.page_token));
            return Err(ValidationError::new("page_token", problem).into());
        };
        let page_size = clamp_page_size(request.page_size);
        let list = self.engine.run_read(move |repository| {
            repository.list_endpoints(&request.tenant, &after_id, page_size)
        });
        let reservation = self.response_budget.reserve_bytes(MAX_RESPONSE_BYTES).await?;
        let (mut response, has_more) = list.await?;
        if let Some(last) = response.endpoints.last().filter(|_| has_more) {
            response.next_page_token = hex::encode(&last.id);
        }
        Ok(reservation.build_response(response))
    }

    async fn delete_endpoint(
        &self,
        request: Request<v1::DeleteEndpointRequest>,
    ) -> RpcResult<v1::DeleteEndpointResponse> {
        let v1::DeleteEndpointRequest { tenant, id } = request.into_inner();
        validate_endpoint_name(&tenant, &id)?;
        let filter = Filter {
            labels: [(TENANT_LABEL.into(), tenant.clone()), (ENDPOINT_LABEL.into(), id.clone())]
                .into(),
            queue: Some(QueueId::from_endpoint(&tenant, &id)),
            ..Filter::default()
        };
        let delete = self.engine.run_write(WriteHint::default(), move |transaction| {
            transaction.delete_endpoint(&tenant, &id)
        });
        // The scheduler would cancel the deliveries later, but a new endpoint with the same name
        // must not inherit any of them.
        let mut cancel =
            BulkOperation::new(BulkAction::Cancel(Termination::ENDPOINT_DELETED), filter);
        cancel.cursor = Some(BulkCursor { last_delivery: delete.await?, ..BulkCursor::default() });
        self.engine.run_bulk(cancel).await?;
        Ok(Response::new(v1::DeleteEndpointResponse {}))
    }

    async fn rotate_secret(
        &self,
        request: Request<v1::RotateSecretRequest>,
    ) -> RpcResult<v1::RotateSecretResponse> {
        let v1::RotateSecretRequest { tenant, id, secret, overlap } = request.into_inner();
        validate_endpoint_name(&tenant, &id)?;
        ValidationError::check_limit(
            "secret",
            secret.len(),
            self.limits.max_headers,
            "bytes",
            "--max-headers",
        )?;
        let overlap = time::from_optional_proto("overlap", overlap)?.unwrap_or(DEFAULT_OVERLAP);
        let rotate = self.engine.run_write(WriteHint::default(), move |transaction| {
            transaction.rotate_secret(&tenant, &id, &secret, overlap)
        });
        Ok(Response::new(v1::RotateSecretResponse {
            generated_secret: rotate.await?.unwrap_or_default(),
        }))
    }

    async fn publish(
        &self,
        request: Request<v1::PublishRequest>,
    ) -> RpcResult<v1::PublishResponse> {
        let trace = self.tracer.for_request(request.metadata().as_ref()).start_trace();
        let request = self.validate_publish(request.into_inner(), trace)?;
        let event = &request.event;
        let hint = WriteHint {
            lookups: vec![Lookup::from_publish(&request)],
            row_count: 1,
            byte_count: event.estimate_stored_size(),
        };
        let publish = self.engine.run_write(hint, |transaction| transaction.publish_event(request));
        Ok(Response::new(publish.await?))
    }

    async fn get_event(
        &self,
        request: Request<v1::GetEventRequest>,
    ) -> RpcResult<v1::GetEventResponse> {
        let v1::GetEventRequest { tenant, event_id, include_payload } = request.into_inner();
        validate_key_part("tenant", &tenant)?;
        require_identifier("event_id", &event_id)?;
        let read_event = async |include_payload| {
            let (tenant, event_id) = (tenant.clone(), event_id.clone());
            let read = self.engine.run_read(move |repository| {
                repository.get_event(&tenant, &event_id, include_payload)
            });
            read.await
        };
        let event = read_event(false).await?;
        if !include_payload {
            return Ok(Response::new(v1::GetEventResponse { event: Some(event) }));
        }
        let response_bytes = event.encoded_len() + event.payload_size as usize;
        let reservation = self.response_budget.reserve_bytes(response_bytes).await?;
        Ok(reservation
            .build_response(v1::GetEventResponse { event: Some(read_event(true).await?) }))
    }

    async fn find_unmatched_events(
        &self,
        request: Request<v1::FindUnmatchedEventsRequest>,
    ) -> RpcResult<v1::FindUnmatchedEventsResponse> {
        Ok(Response::new(self.search_unmatched_events(request.into_inner()).await?))
    }

    async fn list_events(
        &self,
        request: Request<v1::ListEventsRequest>,
    ) -> RpcResult<v1::ListEventsResponse> {
        let request = request.into_inner();
        validate_key_part("tenant", &request.tenant)?;
        validate_event_types(&request.event_types)?;
        let reservation = self.response_budget.reserve_bytes(MAX_RESPONSE_BYTES).await?;
        Ok(reservation.build_response(self.read_event_page(request).await?))
    }

    async fn backfill_endpoint(
        &self,
        request: Request<v1::BackfillEndpointRequest>,
    ) -> RpcResult<v1::BackfillEndpointResponse> {
        let v1::BackfillEndpointRequest { tenant, id, published_after, published_before } =
            request.into_inner();
        validate_endpoint_name(&tenant, &id)?;
        if published_after.is_none() {
            let problem = "is required; to send every stored event, give a time before the oldest";
            return Err(ValidationError::new("published_after", problem).into());
        }
        let mut range = build_event_range(tenant, published_after, published_before)?;
        // Publish itself sends the endpoint all later events, which could keep the scan from ending.
        range.before = range.before.min(WallTime::now());
        Ok(Response::new(self.engine.run_batches(Backfill::new(id, range)).await?.response))
    }

    async fn delete_tenant(
        &self,
        request: Request<v1::DeleteTenantRequest>,
    ) -> RpcResult<v1::DeleteTenantResponse> {
        let v1::DeleteTenantRequest { tenant } = request.into_inner();
        validate_key_part("tenant", &tenant)?;
        Ok(Response::new(self.engine.run_batches(TenantDeletion::new(tenant)).await?.response))
    }
}
