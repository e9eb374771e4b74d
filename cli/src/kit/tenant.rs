//! Tenants, their endpoints, and fan-out.

use std::time::Duration;

use bytes::Bytes;
use hookproof_proto::{time::to_proto, v1};
use hookproof_runtime::Connection;

use super::{
    delivery::Delivery,
    destination::Destination,
    error::{CallFuture, Result},
    producer::{Producer, TraceContext},
};

/// One customer's endpoints.
#[derive(Clone)]
pub struct Tenant {
    /// The tenant's name in the sender's API.
    pub name: String,
    pub(super) producer: Producer,
}

impl Tenant {
    /// Registers an inbox or a URL. Without signing, the sender generates a secret.
    pub fn endpoint(&self, to: impl Into<Destination>) -> NewEndpoint {
        let destination = to.into();
        let settings = v1::Endpoint {
            tenant: self.name.clone(),
            signing: destination.get_signing(),
            url: destination.url,
            ..Default::default()
        };
        NewEndpoint { sender: self.producer.get_connection().clone(), settings }
    }

    /// Sends an event to each endpoint that subscribes to `event_type`.
    pub fn publish(&self, event_type: &str, payload: impl Into<Bytes>) -> NewEvent {
        NewEvent::new(self.producer.clone(), &self.name, event_type, payload.into())
    }
}

/// An endpoint that is stored when this is awaited.
#[must_use = "await it to store the endpoint"]
pub struct NewEndpoint {
    sender: Connection,
    /// The underlying message, for the fields that have no builder method.
    pub settings: v1::Endpoint,
}

impl NewEndpoint {
    /// Subscribes to these types, each exact or a prefix such as `"invoice.*"`. The default is all.
    pub fn event_types(mut self, types: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.event_types = types.into_iter().map(Into::into).collect();
        self
    }

    /// Sets the retry policy.
    pub fn retry(mut self, policy: impl Into<v1::RetryPolicy>) -> Self {
        self.settings.policy = Some(policy.into());
        self
    }

    /// Sets the signing, which is otherwise the inbox's.
    pub fn signing(mut self, signing: v1::Signing) -> Self {
        self.settings.signing = Some(signing);
        self
    }

    /// Adds a header to every attempt.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.settings.headers.insert(name.into(), value.into());
        self
    }

    /// Disables or enables the endpoint.
    pub fn disabled(mut self, is_disabled: bool) -> Self {
        self.settings.disabled = is_disabled;
        self
    }
}

impl IntoFuture for NewEndpoint {
    type Output = Result<Endpoint>;
    type IntoFuture = CallFuture<Endpoint>;

    fn into_future(self) -> CallFuture<Endpoint> {
        Box::pin(async move {
            let Self { sender, mut settings } = self;
            let request = v1::PutEndpointRequest { endpoint: Some(settings.clone()) };
            let response = sender.endpoints().put_endpoint(request).await?.into_inner();
            settings.id = response.endpoint.unwrap_or_default().id;
            // The secrets are not retained, so that an update does not undo a rotation.
            if let Some(signing) = &mut settings.signing {
                signing.secrets.clear();
            }
            let secret = Some(response.generated_secret).filter(|secret| !secret.is_empty());
            Ok(Endpoint { id: settings.id.clone(), secret, settings, sender })
        })
    }
}

/// A registered destination.
#[derive(Clone)]
pub struct Endpoint {
    /// Unique within its tenant.
    pub id: String,
    /// The secret that the sender generated when it stored these settings, if it did.
    pub secret: Option<String>,
    settings: v1::Endpoint,
    sender: Connection,
}

impl Endpoint {
    /// Returns the sender's record, which includes `disabled` and `disabled_reason`.
    pub async fn get(&self) -> Result<v1::Endpoint> {
        let request =
            v1::GetEndpointRequest { tenant: self.settings.tenant.clone(), id: self.id.clone() };
        let response = self.sender.endpoints().get_endpoint(request).await?.into_inner();
        Ok(response.endpoint.unwrap_or_default())
    }

    /// Returns the settings to change and store again. That enables the endpoint by default.
    pub fn update(&self) -> NewEndpoint {
        let settings = v1::Endpoint { disabled: false, ..self.settings.clone() };
        NewEndpoint { sender: self.sender.clone(), settings }
    }

    /// Generates and returns a new secret. The previous secret also signs during `overlap`.
    pub async fn rotate_secret(&self, overlap: Duration) -> Result<String> {
        let request = v1::RotateSecretRequest {
            tenant: self.settings.tenant.clone(),
            id: self.id.clone(),
            secret: String::new(),
            overlap: Some(to_proto(overlap)),
        };
        Ok(self.sender.endpoints().rotate_secret(request).await?.into_inner().generated_secret)
    }

    /// Replays the endpoint's dead letters, and returns their number.
    pub async fn replay(&self, operator: &str, reason: &str) -> Result<u64> {
        let labels = [("tenant", &self.settings.tenant), ("endpoint", &self.id)];
        let labels = labels.map(|(name, value)| (name.to_owned(), value.clone())).into();
        let request = v1::ReplayRequest {
            filter: Some(v1::DeliveryFilter { labels, ..Default::default() }),
            operator: operator.into(),
            reason: reason.into(),
            ..Default::default()
        };
        Ok(self.sender.sender().replay(request).await?.get_ref().replayed)
    }

    /// Deletes the endpoint, and cancels its pending deliveries.
    pub async fn delete(self) -> Result {
        let request = v1::DeleteEndpointRequest { tenant: self.settings.tenant, id: self.id };
        self.sender.endpoints().delete_endpoint(request).await?;
        Ok(())
    }
}

/// An event that is published when this is awaited.
#[must_use = "await it to publish"]
pub struct NewEvent {
    producer: Producer,
    pub(super) trace: TraceContext,
    /// The underlying request, for the fields that have no builder method.
    pub request: v1::PublishRequest,
}

impl NewEvent {
    pub(super) fn new(producer: Producer, tenant: &str, event_type: &str, payload: Bytes) -> Self {
        let (tenant, event_type) = (tenant.into(), event_type.into());
        let request = v1::PublishRequest { tenant, event_type, payload, ..Default::default() };
        Self { producer, trace: TraceContext::default(), request }
    }

    /// Sets the event id, which is otherwise generated.
    pub fn event_id(mut self, id: impl Into<String>) -> Self {
        self.request.event_id = id.into();
        self
    }

    /// Sends the event after the earlier ones that have this key.
    pub fn ordering_key(mut self, key: impl Into<String>) -> Self {
        self.request.ordering_key = key.into();
        self
    }

    /// Adds a label, by which deliveries can be searched.
    pub fn label(mut self, name: &str, value: &str) -> Self {
        self.request.labels.insert(name.into(), value.into());
        self
    }

    /// Sets the caller's W3C trace context. A `Client` otherwise uses the active span.
    pub fn trace_context(mut self, traceparent: &str, tracestate: &str) -> Self {
        self.trace =
            TraceContext { traceparent: traceparent.into(), tracestate: tracestate.into() };
        self
    }
}

impl IntoFuture for NewEvent {
    type Output = Result<Published>;
    type IntoFuture = CallFuture<Published>;

    fn into_future(self) -> CallFuture<Published> {
        Box::pin(async move {
            let Self { producer, trace, request } = self;
            let v1::PublishResponse { event_id, delivery_ids, duplicate } =
                producer.publish_event(request, trace).await?;
            let sender = producer.get_connection();
            let to_delivery = |id| Delivery::new(sender.clone(), None, id, event_id.clone());
            let deliveries = delivery_ids.into_iter().map(to_delivery).collect();
            Ok(Published { event_id, deliveries, duplicate })
        })
    }
}

/// One event, with a delivery for each endpoint that subscribes to its type.
#[non_exhaustive]
pub struct Published {
    /// The id that every attempt carries.
    pub event_id: String,
    /// Their assertions check the sender's record. `Inbox::delivery` gives one that is verified.
    pub deliveries: Vec<Delivery>,
    /// Whether the tenant already had this event.
    pub duplicate: bool,
}
