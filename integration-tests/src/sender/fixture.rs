//! A sender process with its clients. A method that returns no `Result` panics if its RPC fails.

use hookproof_proto::{
    time::to_proto,
    v1::{self, watch_deliveries_response::Event},
};
use hookproof_runtime::dial::{EndpointClient, SenderClient};
use tonic::Status;

use super::{
    messages::{build_backfill_request, filter_by_id},
    storage::Storage,
    stream::DeliveryStream,
};
use crate::{process::Process, timing::TEST_TIMEOUT};

pub struct SenderFixture {
    pub process: Process,
    pub client: SenderClient,
    pub endpoints: EndpointClient,
    pub storage: Storage,
    flags: Vec<String>,
}

impl SenderFixture {
    pub async fn start() -> Self {
        Self::with_flags(&[]).await
    }

    pub async fn with_flags(flags: &[&str]) -> Self {
        Self::with_storage(Storage::create_empty().await, flags).await
    }

    pub async fn with_storage(storage: Storage, flags: &[&str]) -> Self {
        let process = Process::start(storage.build_command().args(flags)).await;
        let flags = flags.iter().map(ToString::to_string).collect();
        Self { flags, ..Self::from_process(process, storage) }
    }

    pub fn from_process(process: Process, storage: Storage) -> Self {
        let connection = process.connect();
        Self {
            process,
            client: connection.sender(),
            endpoints: connection.endpoints(),
            storage,
            flags: Vec::new(),
        }
    }

    /// Starts a new process on the same store and flags. The previous one must have exited.
    pub async fn restart(&mut self) {
        let flags: Vec<_> = self.flags.iter().map(String::as_str).collect();
        *self = Self::with_storage(self.storage.clone(), &flags).await;
    }

    pub async fn kill_and_restart(&mut self) {
        self.process.kill().await;
        self.restart().await;
    }

    /// Returns the delivery id.
    pub async fn enqueue(&self, request: v1::EnqueueRequest) -> String {
        let response = self.client.clone().enqueue(request).await;
        response.expect("Enqueue succeeds").into_inner().delivery_id
    }

    /// Returns the delivery ids.
    pub async fn enqueue_batch(
        &self,
        requests: impl IntoIterator<Item = v1::EnqueueRequest>,
    ) -> Vec<String> {
        let batch = v1::EnqueueBatchRequest { deliveries: requests.into_iter().collect() };
        let response = self.client.clone().enqueue_batch(batch).await;
        let deliveries = response.expect("EnqueueBatch succeeds").into_inner().deliveries;
        deliveries.into_iter().map(|delivery| delivery.delivery_id).collect()
    }

    pub async fn enqueue_and_wait(&self, request: v1::EnqueueRequest) -> v1::Delivery {
        self.wait_for_outcome(&self.enqueue(request).await).await
    }

    /// The result includes the payload.
    pub async fn get_delivery(&self, delivery_id: &str) -> v1::Delivery {
        let request =
            v1::GetDeliveryRequest { delivery_id: delivery_id.into(), include_payload: true };
        let response = self.client.clone().get_delivery(request).await;
        response.expect("GetDelivery succeeds").into_inner().delivery.expect("delivery is set")
    }

    pub async fn wait_for_outcome(&self, delivery_id: &str) -> v1::Delivery {
        let request = v1::AwaitDeliveryRequest {
            delivery_id: delivery_id.into(),
            timeout: Some(to_proto(TEST_TIMEOUT)),
        };
        let response = self.client.clone().await_delivery(request).await;
        response.expect("AwaitDelivery succeeds").into_inner().delivery.expect("delivery is set")
    }

    /// Waits until the result of attempt `number` is in the log.
    pub async fn wait_for_attempt(&self, delivery_id: &str, number: u32) -> v1::Attempt {
        let mut stream = self.watch_deliveries(filter_by_id(delivery_id), "").await;
        loop {
            if let Some(Event::Attempt(attempt)) = stream.read_event().await.event
                && attempt.number == number
            {
                return attempt;
            }
        }
    }

    /// Reads every page.
    pub async fn list_deliveries(&self, filter: Option<v1::DeliveryFilter>) -> Vec<v1::Delivery> {
        let mut request =
            v1::ListDeliveriesRequest { filter, page_size: 1000, ..Default::default() };
        let mut deliveries = Vec::new();
        loop {
            let response = self.client.clone().list_deliveries(request.clone()).await;
            let page = response.expect("ListDeliveries succeeds").into_inner();
            deliveries.extend(page.deliveries);
            if page.next_page_token.is_empty() {
                return deliveries;
            }
            request.page_token = page.next_page_token;
        }
    }

    pub async fn watch_deliveries(
        &self,
        filter: Option<v1::DeliveryFilter>,
        after_cursor: &str,
    ) -> DeliveryStream {
        let after_cursor = after_cursor.into();
        let request = v1::WatchDeliveriesRequest { filter, after_cursor, ..Default::default() };
        let response = self.client.clone().watch_deliveries(request).await;
        DeliveryStream(response.expect("WatchDeliveries succeeds").into_inner())
    }

    pub async fn retry_now(&self, delivery_id: &str, after_attempt: u32) -> Result<(), Status> {
        let request = v1::RetryNowRequest { delivery_id: delivery_id.into(), after_attempt };
        self.client.clone().retry_now(request).await?;
        Ok(())
    }

    pub async fn cancel_deliveries(&self, filter: Option<v1::DeliveryFilter>) -> u64 {
        let response = self.client.clone().cancel(v1::CancelRequest { filter }).await;
        response.expect("Cancel succeeds").into_inner().cancelled
    }

    pub async fn replay_deliveries(
        &self,
        filter: Option<v1::DeliveryFilter>,
        request_id: &str,
    ) -> u64 {
        let request = v1::ReplayRequest {
            filter,
            operator: "on-call".into(),
            reason: "fixed".into(),
            request_id: request_id.into(),
        };
        self.client.clone().replay(request).await.expect("Replay succeeds").into_inner().replayed
    }

    pub async fn purge_deliveries(&self, filter: Option<v1::DeliveryFilter>) -> u64 {
        let response = self.client.clone().purge(v1::PurgeRequest { filter }).await;
        response.expect("Purge succeeds").into_inner().purged
    }

    pub async fn put_endpoint(
        &self,
        endpoint: v1::Endpoint,
    ) -> Result<v1::PutEndpointResponse, Status> {
        let request = v1::PutEndpointRequest { endpoint: Some(endpoint) };
        Ok(self.endpoints.clone().put_endpoint(request).await?.into_inner())
    }

    pub async fn get_endpoint(&self, tenant: &str, id: &str) -> Result<v1::Endpoint, Status> {
        let request = v1::GetEndpointRequest { tenant: tenant.into(), id: id.into() };
        let response = self.endpoints.clone().get_endpoint(request).await?;
        Ok(response.into_inner().endpoint.expect("endpoint is set"))
    }

    pub async fn get_endpoint_health(&self, tenant: &str, id: &str) -> v1::EndpointHealth {
        let request = v1::GetEndpointRequest { tenant: tenant.into(), id: id.into() };
        let response = self.endpoints.clone().get_endpoint(request).await;
        response.expect("GetEndpoint succeeds").into_inner().health.expect("health is set")
    }

    pub async fn publish_event(&self, request: v1::PublishRequest) -> v1::PublishResponse {
        self.endpoints.clone().publish(request).await.expect("Publish succeeds").into_inner()
    }

    /// The result includes the payload.
    pub async fn get_event(
        &self,
        tenant: &str,
        event_id: &str,
    ) -> Result<v1::PublishedEvent, Status> {
        let request = v1::GetEventRequest {
            tenant: tenant.into(),
            event_id: event_id.into(),
            include_payload: true,
        };
        let response = self.endpoints.clone().get_event(request).await?;
        Ok(response.into_inner().event.expect("event is set"))
    }

    /// Reads every page.
    pub async fn list_events(&self, tenant: &str) -> Vec<v1::PublishedEvent> {
        let mut request =
            v1::ListEventsRequest { tenant: tenant.into(), page_size: 1000, ..Default::default() };
        let mut events = Vec::new();
        loop {
            let response = self.endpoints.clone().list_events(request.clone()).await;
            let page = response.expect("ListEvents succeeds").into_inner();
            events.extend(page.events);
            if page.next_page_token.is_empty() {
                return events;
            }
            request.page_token = page.next_page_token;
        }
    }

    /// Backfills from all stored events.
    pub async fn backfill_endpoint(
        &self,
        tenant: &str,
        id: &str,
    ) -> Result<v1::BackfillEndpointResponse, Status> {
        let request = build_backfill_request(tenant, id);
        Ok(self.endpoints.clone().backfill_endpoint(request).await?.into_inner())
    }

    pub async fn delete_tenant(&self, tenant: &str) -> v1::DeleteTenantResponse {
        let request = v1::DeleteTenantRequest { tenant: tenant.into() };
        let response = self.endpoints.clone().delete_tenant(request).await;
        response.expect("DeleteTenant succeeds").into_inner()
    }
}
