//! Executes Enqueue and Publish requests, for both the production client and the test fixture.

use std::sync::Arc;

use hookproof_proto::v1::{self, submit_target::Kind};
use hookproof_runtime::Connection;

use super::{
    error::{Error, Result},
    submit_queue::{QueueLimits, SubmitQueue},
};

/// The W3C trace context of one caller. Both fields are empty if it has none.
#[derive(Default)]
pub struct TraceContext {
    pub traceparent: String,
    pub tracestate: String,
}

#[derive(Clone)]
pub struct Producer(pub Arc<SubmitQueue>);

impl Producer {
    pub fn new(connection: Connection, limits: QueueLimits) -> Self {
        Self(Arc::new(SubmitQueue::new(connection, limits)))
    }

    pub fn get_connection(&self) -> &Connection {
        self.0.get_connection()
    }

    pub async fn enqueue_delivery(
        &self,
        request: v1::EnqueueRequest,
        trace: TraceContext,
    ) -> Result<v1::EnqueueResponse> {
        let v1::EnqueueRequest {
            url,
            headers,
            policy,
            signing,
            event_id,
            payload,
            labels,
            not_before,
            ordering_key,
        } = request;
        let target = Kind::Enqueue(v1::EnqueueTarget { url, headers, policy, signing });
        let item =
            v1::SubmitItem { event_id, payload, labels, not_before, ordering_key, ..trace.into() };
        let (event_id, mut result) = self.submit_item(target, item).await?;
        let delivery_id = result.delivery_ids.pop().unwrap_or_default();
        Ok(v1::EnqueueResponse { delivery_id, event_id, duplicate: result.duplicate })
    }

    pub async fn publish_event(
        &self,
        request: v1::PublishRequest,
        trace: TraceContext,
    ) -> Result<v1::PublishResponse> {
        let v1::PublishRequest { tenant, event_type, event_id, payload, ordering_key, labels } =
            request;
        let target = Kind::Publish(v1::PublishTarget { tenant, event_type });
        let item = v1::SubmitItem { event_id, payload, labels, ordering_key, ..trace.into() };
        let (event_id, v1::SubmitResult { delivery_ids, duplicate, .. }) =
            self.submit_item(target, item).await?;
        Ok(v1::PublishResponse { event_id, delivery_ids, duplicate })
    }

    /// Returns the item's event id and its result.
    async fn submit_item(
        &self,
        target: Kind,
        mut item: v1::SubmitItem,
    ) -> Result<(String, v1::SubmitResult)> {
        // The id is generated here, so that a call whose outcome is unknown can be repeated.
        if item.event_id.is_empty() {
            item.event_id = format!("evt_{}", uuid::Uuid::new_v4().simple());
        }
        let event_id = item.event_id.clone();
        match self.0.submit_item(v1::SubmitTarget { kind: Some(target) }, item).await {
            Ok(result) => Ok((event_id, result)),
            Err(status) => Err(Error::for_event(status, &event_id)),
        }
    }
}

impl From<TraceContext> for v1::SubmitItem {
    fn from(TraceContext { traceparent, tracestate }: TraceContext) -> Self {
        Self { traceparent, tracestate, ..Self::default() }
    }
}
