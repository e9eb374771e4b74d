//! Implements SenderService.

use std::time::Duration;

use hookproof_proto::{
    ValidationError,
    error::build_error_status,
    limits::{MAX_RESPONSE_BYTES, clamp_page_size},
    text::quote_text,
    time,
    v1::{self, State, sender_service_server::SenderService},
};
use hookproof_runtime::grpc::build_shutdown_status;
use prost::Message;
use tonic::{Code, Request, Response, Status};

use super::{
    service::Service,
    status::{RpcResult, to_backup_status},
    validation::{require_filter, require_identifier},
    watch::EventStream,
};
use crate::{
    domain::{ids::DeliveryId, retry::Termination},
    engine::{WriteHint, backup::write_backup},
    identifiers::validate_identifier,
    repository::{
        BulkAction, BulkOperation, Filter, IdempotencyKey, Lookup, NewDelivery,
        UnmatchedEventRemoval, UnmatchedEventSelector,
    },
    store::format::compute_replay_fingerprint,
};

const DEFAULT_AWAIT_TIMEOUT: Duration = Duration::from_secs(30);

impl Service {
    async fn commit_deliveries(
        &self,
        requests: Vec<NewDelivery>,
    ) -> Result<Vec<v1::EnqueueResponse>, Status> {
        let hint = WriteHint {
            lookups: requests.iter().map(Lookup::from_delivery).collect(),
            row_count: requests.len(),
            byte_count: requests.iter().map(|new| new.event.estimate_stored_size()).sum(),
        };
        Ok(self
            .engine
            .run_write(hint, |transaction| transaction.enqueue_deliveries(requests))
            .await?)
    }

    pub(super) async fn read_delivery(
        &self,
        name: &str,
        include_payload: bool,
    ) -> Result<v1::Delivery, Status> {
        require_identifier("delivery_id", name)?;
        let name = name.to_owned();
        Ok(self
            .engine
            .run_read(move |repository| repository.get_delivery(&name, include_payload))
            .await?)
    }
}

#[tonic::async_trait]
impl SenderService for Service {
    type WatchDeliveriesStream = EventStream;

    async fn enqueue(
        &self,
        request: Request<v1::EnqueueRequest>,
    ) -> RpcResult<v1::EnqueueResponse> {
        let trace = self.tracer.for_request(request.metadata().as_ref()).start_trace();
        let delivery = self.validate_enqueue(request.into_inner(), trace)?;
        Ok(Response::new(self.commit_deliveries(vec![delivery]).await?.swap_remove(0)))
    }

    async fn enqueue_batch(
        &self,
        request: Request<v1::EnqueueBatchRequest>,
    ) -> RpcResult<v1::EnqueueBatchResponse> {
        let tracer = self.tracer.for_request(request.metadata().as_ref());
        let requests = request.into_inner().deliveries;
        ValidationError::check_limit(
            "deliveries",
            requests.len(),
            self.limits.max_batch,
            "deliveries",
            "--max-batch",
        )?;
        let event_id_bytes: usize = requests.iter().map(|request| request.event_id.len()).sum();
        if event_id_bytes > MAX_RESPONSE_BYTES {
            let problem = "their event ids would not fit in one response; send smaller batches";
            return Err(ValidationError::new("deliveries", problem).into());
        }
        let mut deliveries = Vec::with_capacity(requests.len());
        for (index, request) in requests.into_iter().enumerate() {
            let delivery = self.validate_enqueue(request, tracer.start_trace());
            deliveries
                .push(delivery.map_err(|error| error.nest_in(format!("deliveries[{index}]")))?);
        }
        let deliveries = self.commit_deliveries(deliveries).await?;
        Ok(Response::new(v1::EnqueueBatchResponse { deliveries }))
    }

    async fn get_delivery(
        &self,
        request: Request<v1::GetDeliveryRequest>,
    ) -> RpcResult<v1::GetDeliveryResponse> {
        let request = request.into_inner();
        let delivery = self.read_delivery(&request.delivery_id, false).await?;
        if !request.include_payload {
            return Ok(Response::new(v1::GetDeliveryResponse { delivery: Some(delivery) }));
        }
        let response_bytes = delivery.encoded_len() + delivery.payload_size as usize;
        drop(delivery);
        let reservation = self.response_budget.reserve_bytes(response_bytes).await?;
        let delivery = self.read_delivery(&request.delivery_id, true).await?;
        Ok(reservation.build_response(v1::GetDeliveryResponse { delivery: Some(delivery) }))
    }

    async fn list_deliveries(
        &self,
        request: Request<v1::ListDeliveriesRequest>,
    ) -> RpcResult<v1::ListDeliveriesResponse> {
        let request = request.into_inner();
        let filter = Filter::new(request.filter.unwrap_or_default())?;
        let page_size = clamp_page_size(request.page_size);
        let metadata = self.engine.get_metadata().await?;
        let mut after = match request.page_token.as_str() {
            "" => DeliveryId::MIN,
            token => metadata.parse_delivery_name(token).ok_or_else(|| {
                let problem = format!("{} is not from this sender's list", quote_text(token));
                ValidationError::new("page_token", problem)
            })?,
        };
        let reservation = self.response_budget.reserve_bytes(MAX_RESPONSE_BYTES).await?;
        let mut response = v1::ListDeliveriesResponse::default();
        let mut remaining_bytes = MAX_RESPONSE_BYTES;
        while after < metadata.last_delivery && response.next_page_token.is_empty() {
            let (filter, limit) = (filter.clone(), page_size - response.deliveries.len());
            let read = self.engine.run_read(move |repository| {
                // One match beyond `limit` shows whether another page follows.
                let page = repository.search_deliveries(
                    &filter,
                    after,
                    metadata.last_delivery,
                    limit + 1,
                )?;
                let ids = &page.ids[..limit.min(page.ids.len())];
                let (mut deliveries, first_omitted) =
                    repository.list_deliveries(ids, &mut remaining_bytes)?;
                // On PostgreSQL, a state can have changed since the search.
                deliveries.retain(|delivery| filter.states.contains(&delivery.state()));
                let next_id = first_omitted.or(page.ids.get(limit).copied());
                Ok((deliveries, next_id, page.scanned_through, remaining_bytes))
            });
            let (deliveries, next_id, scanned_through, unused_bytes) = read.await?;
            after = scanned_through;
            remaining_bytes = unused_bytes;
            response.deliveries.extend(deliveries);
            if let Some(next_id) = next_id {
                response.next_page_token = metadata.format_delivery_name(next_id.to_previous());
            }
        }
        Ok(reservation.build_response(response))
    }

    async fn await_delivery(
        &self,
        request: Request<v1::AwaitDeliveryRequest>,
    ) -> RpcResult<v1::AwaitDeliveryResponse> {
        let v1::AwaitDeliveryRequest { delivery_id: name, timeout } = request.into_inner();
        require_identifier("delivery_id", &name)?;
        let timeout =
            time::from_optional_proto("timeout", timeout)?.unwrap_or(DEFAULT_AWAIT_TIMEOUT);
        let delivery = self.wait_for_outcome(&name, timeout).await?;
        Ok(Response::new(v1::AwaitDeliveryResponse { delivery: Some(delivery) }))
    }

    async fn watch_deliveries(
        &self,
        request: Request<v1::WatchDeliveriesRequest>,
    ) -> RpcResult<EventStream> {
        Ok(Response::new(self.open_event_stream(request.into_inner()).await?))
    }

    async fn retry_now(
        &self,
        request: Request<v1::RetryNowRequest>,
    ) -> RpcResult<v1::RetryNowResponse> {
        let v1::RetryNowRequest { delivery_id, after_attempt } = request.into_inner();
        require_identifier("delivery_id", &delivery_id)?;
        let after_attempt = (after_attempt != 0).then_some(after_attempt);
        self.engine
            .run_write(WriteHint::default(), move |transaction| {
                transaction.skip_delay(&delivery_id, after_attempt)
            })
            .await?;
        Ok(Response::new(v1::RetryNowResponse {}))
    }

    async fn cancel(&self, request: Request<v1::CancelRequest>) -> RpcResult<v1::CancelResponse> {
        let filter = require_filter(request.into_inner().filter.unwrap_or_default())?;
        let action = BulkAction::Cancel(Termination::CANCEL_REQUESTED);
        let cancelled = self.engine.run_bulk(BulkOperation::new(action, filter)).await?;
        Ok(Response::new(v1::CancelResponse { cancelled }))
    }

    async fn replay(&self, request: Request<v1::ReplayRequest>) -> RpcResult<v1::ReplayResponse> {
        let v1::ReplayRequest { filter, operator, reason, request_id } = request.into_inner();
        let requested_filter = filter.unwrap_or_default();
        let mut filter = require_filter(requested_filter.clone())?;
        require_identifier("operator", &operator)?;
        // Unlike an identifier, a reason may contain line breaks and tabs.
        require_identifier("reason", &reason.replace(['\n', '\r', '\t'], " "))?;
        validate_identifier("request_id", &request_id)?;
        if requested_filter.states.is_empty() && requested_filter.delivery_ids.is_empty() {
            filter.states = vec![State::DeadLettered];
        }
        let mut operation = BulkOperation::new(BulkAction::Replay { operator, reason }, filter);
        if !request_id.is_empty() {
            let fingerprint = compute_replay_fingerprint(requested_filter);
            operation.idempotency_key = Some(IdempotencyKey { request_id, fingerprint });
        }
        let replayed = self.engine.run_bulk(operation).await?;
        Ok(Response::new(v1::ReplayResponse { replayed }))
    }

    async fn purge(&self, request: Request<v1::PurgeRequest>) -> RpcResult<v1::PurgeResponse> {
        let requested_filter = request.into_inner().filter.unwrap_or_default();
        let selector = UnmatchedEventSelector::from_filter(&requested_filter)?;
        let filter = require_filter(requested_filter)?;
        let mut response = v1::PurgeResponse::default();
        if let Some(selector) = selector {
            let removal = self.engine.run_batches(UnmatchedEventRemoval::new(selector)).await?;
            response.purged_unmatched_events = removal.removed_count;
        }
        response.purged =
            self.engine.run_bulk(BulkOperation::new(BulkAction::Purge, filter)).await?;
        Ok(Response::new(response))
    }

    async fn fire(&self, request: Request<v1::FireRequest>) -> RpcResult<v1::FireResponse> {
        let fire = self.transport.raw_client.fire(request.into_inner());
        let response =
            self.shutdown.run_until_cancelled(fire).await.ok_or_else(build_shutdown_status)?;
        Ok(Response::new(response?))
    }

    async fn backup(&self, _: Request<v1::BackupRequest>) -> RpcResult<v1::BackupResponse> {
        let Some(directory) = &self.backup_dir else {
            let message =
                "this sender keeps its deliveries in PostgreSQL; back that up with pg_dump";
            return Err(build_error_status(Code::FailedPrecondition, "NOT_SLED", message));
        };
        let result = write_backup(&self.engine, directory).await;
        result.map(Response::new).map_err(|error| to_backup_status(error, directory))
    }
}
