//! Implements ProducerService, which executes many independent Enqueue and Publish calls at once.

use std::{iter, sync::Arc};

use hookproof_proto::{
    ValidationError,
    error::{RESPONSE_FULL_REASON, build_error_status},
    limits::{MAX_RESPONSE_BYTES, MAX_SUBMIT_ITEMS, MIB},
    v1::{self, producer_service_server::ProducerService, submit_target::Kind},
};
use http::{HeaderMap, HeaderValue};
use prost::Message;
use tonic::{Code, Request, Status};

use super::{service::Service, status::RpcResult, validation::ValidationResult};
use crate::{
    domain::delivery_config::DeliveryConfig,
    engine::WriteHint,
    parsed_config::ParsedConfig,
    repository::{self, Lookup, NewDelivery, NewPublish, Transaction, TransactionError},
    store::{self, format::TraceContext},
};

/// One write takes no further item once it reaches either limit, so that attempts and other callers
/// continue during a large request.
const MAX_WRITE_ITEMS: usize = 256;
const MAX_WRITE_BYTES: usize = 4 * MIB;

enum Target {
    Enqueue(Arc<ParsedConfig>),
    Publish(v1::PublishTarget),
}

/// A validated item.
enum Operation {
    Enqueue(NewDelivery),
    Publish(NewPublish),
    Reject(v1::SubmitError),
}

impl Operation {
    fn get_delivery(&self) -> Option<&NewDelivery> {
        if let Self::Enqueue(delivery) = self { Some(delivery) } else { None }
    }
}

#[tonic::async_trait]
impl ProducerService for Service {
    async fn submit(&self, request: Request<v1::SubmitRequest>) -> RpcResult<v1::SubmitResponse> {
        let (metadata, _, v1::SubmitRequest { targets, items }) = request.into_parts();
        check_list_length("targets", targets.len())?;
        check_list_length("items", items.len())?;
        let has_event_ids: Vec<_> = items.iter().map(|item| !item.event_id.is_empty()).collect();
        let targets: Vec<_> =
            targets.into_iter().map(|target| self.validate_target(target)).collect();
        let call_tracer = self.tracer.for_request(metadata.as_ref());
        let operations = items.into_iter().map(|item| {
            let trace = match build_trace_headers(&item) {
                Some(headers) => self.tracer.for_request(&headers).start_trace(),
                None => call_tracer.start_trace(),
            };
            self.validate_item(item, &targets, trace)
                .unwrap_or_else(|error| Operation::Reject(Status::from(error).into()))
        });
        let mut results = self.commit_operations(operations.collect(), &has_event_ids).await;
        results.resize_with(has_event_ids.len(), || {
            let message = "earlier results filled the response; submit this item again";
            build_error_result(build_error_status(
                Code::ResourceExhausted,
                RESPONSE_FULL_REASON,
                message,
            ))
        });
        let response = v1::SubmitResponse { results };
        // The items are durable, so the call must not fail or wait for lack of a reservation.
        Ok(match self.response_budget.try_reserve_bytes(response.encoded_len()) {
            Some(reservation) => reservation.build_response(response),
            None => response.into(),
        })
    }
}

impl Service {
    fn validate_target(&self, target: v1::SubmitTarget) -> ValidationResult<Target> {
        match target.kind {
            Some(Kind::Enqueue(v1::EnqueueTarget { url, headers, policy, signing })) => self
                .validate_config(DeliveryConfig { url, headers, policy, signing })
                .map(Target::Enqueue),
            Some(Kind::Publish(target)) => Ok(Target::Publish(target)),
            None => Err(ValidationError::new("target", "needs either enqueue or publish")),
        }
    }

    fn validate_item(
        &self,
        item: v1::SubmitItem,
        targets: &[ValidationResult<Target>],
        trace: Option<TraceContext>,
    ) -> ValidationResult<Operation> {
        let v1::SubmitItem { event_id, payload, labels, ordering_key, not_before, .. } = item;
        let Some(target) = targets.get(item.target_index as usize) else {
            let problem =
                format!("{} is not below the {} targets", item.target_index, targets.len());
            return Err(ValidationError::new("target_index", problem));
        };
        match target.as_ref().map_err(Clone::clone)? {
            Target::Enqueue(config) => {
                let request = v1::EnqueueRequest {
                    event_id,
                    payload,
                    labels,
                    ordering_key,
                    not_before,
                    ..Default::default()
                };
                self.validate_delivery(config, request, trace).map(Operation::Enqueue)
            }
            Target::Publish(_) if not_before.is_some() => {
                Err(ValidationError::new("not_before", "cannot be set for a published event"))
            }
            Target::Publish(target) => {
                let v1::PublishTarget { tenant, event_type } = target.clone();
                let request = v1::PublishRequest {
                    tenant,
                    event_type,
                    event_id,
                    payload,
                    ordering_key,
                    labels,
                };
                self.validate_publish(request, trace).map(Operation::Publish)
            }
        }
    }

    /// Returns the results of the first `operations`, as many as fit in a response.
    async fn commit_operations(
        &self,
        operations: Arc<[Operation]>,
        has_event_ids: &[bool],
    ) -> Vec<v1::SubmitResult> {
        let mut results = Vec::with_capacity(operations.len());
        let mut response_bytes = 0;
        while results.len() < operations.len() && response_bytes < MAX_RESPONSE_BYTES {
            let (start, shared_operations) = (results.len(), operations.clone());
            let hint = plan_write(&operations[start..]);
            let (end, available_bytes) =
                (start + hint.row_count, MAX_RESPONSE_BYTES - response_bytes);
            let write = self.engine.run_write(hint, move |transaction| {
                Ok(apply_operations(transaction, &shared_operations[start..end], available_bytes)?)
            });
            // No later item runs after a failed write, since it could overtake one with its key.
            let new_results = write.await.unwrap_or_else(|error| {
                let failure = build_error_result(error.into());
                iter::repeat_n(failure, operations.len() - start).collect()
            });
            for mut result in new_results {
                if has_event_ids[results.len()] {
                    result.generated_event_id.clear();
                }
                response_bytes += result.encoded_len();
                results.push(result);
            }
        }
        results
    }
}

fn check_list_length(field: &str, length: usize) -> ValidationResult<()> {
    if length <= MAX_SUBMIT_ITEMS {
        return Ok(());
    }
    let problem = format!("{length} is over the limit of {MAX_SUBMIT_ITEMS}; split the request");
    Err(ValidationError::over_limit(field, problem))
}

/// Returns `None` if `item` has no trace context. An invalid one is ignored, as in a call's headers.
fn build_trace_headers(item: &v1::SubmitItem) -> Option<HeaderMap> {
    if item.traceparent.is_empty() {
        return None;
    }
    let mut headers = HeaderMap::new();
    headers.insert("traceparent", HeaderValue::from_str(&item.traceparent).ok()?);
    if let Ok(tracestate) = HeaderValue::from_str(&item.tracestate) {
        headers.insert("tracestate", tracestate);
    }
    Some(headers)
}

/// Describes the first `operations` that fit in one write. `row_count` is their number.
fn plan_write(operations: &[Operation]) -> WriteHint {
    let mut hint = WriteHint::default();
    for operation in operations.iter().take(MAX_WRITE_ITEMS) {
        if hint.byte_count >= MAX_WRITE_BYTES {
            break;
        }
        hint.row_count += 1;
        let (lookup, event) = match operation {
            Operation::Enqueue(new) => (Lookup::from_delivery(new), &new.event),
            Operation::Publish(new) => (Lookup::from_publish(new), &new.event),
            Operation::Reject(_) => continue,
        };
        hint.lookups.push(lookup);
        hint.byte_count += event.estimate_stored_size();
    }
    hint
}

/// Applies at least one of `operations`, and stops early if their fan-out exceeds `MAX_WRITE_BYTES`
/// or their results exceed `available_bytes`.
fn apply_operations(
    transaction: &mut Transaction<'_>,
    operations: &[Operation],
    mut available_bytes: usize,
) -> store::Result<Vec<v1::SubmitResult>> {
    // Deliveries that are enqueued together share their queries. A rejection changes nothing, and
    // the loop below then finds the item that caused it.
    if let Some(deliveries) = operations.iter().map(|item| item.get_delivery().cloned()).collect() {
        match transaction.enqueue_deliveries(deliveries) {
            Ok(responses) => return Ok(responses.into_iter().map(build_enqueue_result).collect()),
            Err(TransactionError::Store(error)) => return Err(error),
            Err(TransactionError::Request(_)) => {}
        }
    }
    let max_inserted_bytes = transaction.inserted_bytes + MAX_WRITE_BYTES;
    let mut results = Vec::with_capacity(operations.len());
    for operation in operations {
        let result = match apply_operation(transaction, operation) {
            Ok(result) => result,
            Err(TransactionError::Request(error)) => build_error_result(error.into()),
            Err(TransactionError::Store(error)) => return Err(error),
        };
        available_bytes = available_bytes.saturating_sub(result.encoded_len());
        results.push(result);
        if available_bytes == 0 || transaction.inserted_bytes >= max_inserted_bytes {
            break;
        }
    }
    Ok(results)
}

fn apply_operation(
    transaction: &mut Transaction<'_>,
    operation: &Operation,
) -> repository::Result<v1::SubmitResult> {
    Ok(match operation {
        Operation::Enqueue(delivery) => build_enqueue_result(
            transaction.enqueue_deliveries(vec![delivery.clone()])?.swap_remove(0),
        ),
        Operation::Publish(request) => {
            let v1::PublishResponse { event_id, delivery_ids, duplicate } =
                transaction.publish_event(request.clone())?;
            v1::SubmitResult { error: None, delivery_ids, generated_event_id: event_id, duplicate }
        }
        Operation::Reject(error) => {
            v1::SubmitResult { error: Some(error.clone()), ..Default::default() }
        }
    })
}

fn build_enqueue_result(response: v1::EnqueueResponse) -> v1::SubmitResult {
    v1::SubmitResult {
        error: None,
        delivery_ids: vec![response.delivery_id],
        generated_event_id: response.event_id,
        duplicate: response.duplicate,
    }
}

fn build_error_result(status: Status) -> v1::SubmitResult {
    v1::SubmitResult { error: Some(status.into()), ..Default::default() }
}
