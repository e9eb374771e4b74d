//! Enqueues deliveries, controls them, and asserts their outcomes.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use hookproof_proto::{
    describe::{append_detail, format_outcome, format_state},
    time::to_proto,
    v1,
};
use hookproof_runtime::Connection;

use super::{
    destination::Destination,
    error::{CallFuture, Error, Result},
    inbox::Inbox,
    producer::{Producer, TraceContext},
    verify::Verify,
};

/// A delivery that the sender accepts when this is awaited.
#[must_use = "await it to send"]
pub struct NewDelivery {
    producer: Producer,
    pub(super) trace: TraceContext,
    inbox: Option<Inbox>,
    /// The underlying request, for the fields that have no builder method.
    pub request: v1::EnqueueRequest,
}

impl NewDelivery {
    pub(super) fn new(producer: Producer, destination: Destination, payload: Bytes) -> Self {
        let request = v1::EnqueueRequest {
            signing: destination.get_signing(),
            url: destination.url,
            payload,
            ..Default::default()
        };
        Self { producer, trace: TraceContext::default(), inbox: destination.inbox, request }
    }

    /// Sets the retry policy.
    pub fn retry(mut self, policy: impl Into<v1::RetryPolicy>) -> Self {
        self.request.policy = Some(policy.into());
        self
    }

    /// Sets the event id, which is otherwise generated.
    pub fn event_id(mut self, id: impl Into<String>) -> Self {
        self.request.event_id = id.into();
        self
    }

    /// Sets the signing, which is otherwise the inbox's.
    pub fn signing(mut self, signing: v1::Signing) -> Self {
        self.request.signing = Some(signing);
        self
    }

    /// Adds a header to every attempt.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.request.headers.insert(name.into(), value.into());
        self
    }

    /// Sends the delivery after the earlier ones to its URL that have this key.
    pub fn ordering_key(mut self, key: impl Into<String>) -> Self {
        self.request.ordering_key = key.into();
        self
    }

    /// Delays the first attempt until `time`.
    pub fn not_before(mut self, time: SystemTime) -> Self {
        self.request.not_before = Some(time.into());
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

impl IntoFuture for NewDelivery {
    type Output = Result<Delivery>;
    type IntoFuture = CallFuture<Delivery>;

    fn into_future(self) -> CallFuture<Delivery> {
        Box::pin(async move {
            let Self { producer, trace, inbox, request } = self;
            let payload = request.payload.clone();
            let accepted = producer.enqueue_delivery(request, trace).await?;
            let sender = producer.get_connection().clone();
            let delivery = Delivery::new(sender, inbox, accepted.delivery_id, accepted.event_id);
            Ok(Delivery { payload: Some(payload), duplicate: accepted.duplicate, ..delivery })
        })
    }
}

/// A search for a delivery to an inbox. It fails with [`Error::NoDelivery`] at its timeout.
#[must_use = "await it to find the delivery"]
pub struct FindDelivery {
    inbox: Inbox,
    request: v1::FindDeliveryRequest,
}

impl Inbox {
    /// Waits for a delivery to this inbox that your application enqueued or published.
    pub fn delivery(&self) -> FindDelivery {
        FindDelivery::new(self.clone())
    }
}

impl FindDelivery {
    fn new(inbox: Inbox) -> Self {
        let request = v1::FindDeliveryRequest { inbox: inbox.name.clone(), ..Default::default() };
        Self { inbox, request }
    }

    /// Selects the event. The default is the inbox's first.
    pub fn event_id(mut self, id: impl Into<String>) -> Self {
        self.request.event_id = id.into();
        self
    }

    /// Sets how long to wait for the delivery. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.request.timeout = Some(to_proto(timeout));
        self
    }
}

impl IntoFuture for FindDelivery {
    type Output = Result<Delivery>;
    type IntoFuture = CallFuture<Delivery>;

    fn into_future(self) -> CallFuture<Delivery> {
        Box::pin(async move {
            let Self { inbox, request } = self;
            let found = inbox.verifier.verifier().find_delivery(request).await?.into_inner();
            if found.delivery_id.is_empty() {
                return Err(Error::NoDelivery(found.report));
            }
            Ok(Delivery::new(inbox.sender.clone(), Some(inbox), found.delivery_id, found.event_id))
        })
    }
}

/// A delivery that the sender has stored.
#[derive(Clone)]
pub struct Delivery {
    /// The delivery's id in the sender's API.
    pub id: String,
    /// The id that every attempt carries.
    pub event_id: String,
    /// Whether `send` found that the sender had already accepted this event for this URL.
    pub duplicate: bool,
    /// `None` unless this kit enqueued it.
    payload: Option<Bytes>,
    inbox: Option<Inbox>,
    sender: Connection,
}

impl Delivery {
    pub(super) fn new(
        sender: Connection,
        inbox: Option<Inbox>,
        id: String,
        event_id: String,
    ) -> Self {
        Self { id, event_id, duplicate: false, payload: None, inbox, sender }
    }

    /// Panics with the verifier's report unless it was delivered according to its policy. For a
    /// delivery to a URL, it checks the sender's record, and the verdict has only the outcome.
    pub async fn assert_delivered(&self) -> v1::VerifyResponse {
        self.assert_state(v1::State::Delivered).await
    }

    /// Like [`Self::assert_delivered`], for a dead letter.
    pub async fn assert_dead_lettered(&self) -> v1::VerifyResponse {
        self.assert_state(v1::State::DeadLettered).await
    }

    async fn assert_state(&self, expected: v1::State) -> v1::VerifyResponse {
        if self.inbox.is_some() {
            return self.verify().expect_state(expected).assert_passed().await;
        }
        let record = self.ended().await.unwrap_or_else(|error| panic!("{error}"));
        let outcome = record.outcome.unwrap_or_default();
        assert!(
            outcome.state() == expected,
            "delivery {}: expected {}, but it was {}",
            self.id,
            format_state(expected),
            append_detail(format_outcome(&outcome), &outcome.detail)
        );
        let event_id = self.event_id.clone();
        v1::VerifyResponse { passed: true, outcome: Some(outcome), event_id, ..Default::default() }
    }

    /// Returns the `Verify` request that the assertions use, to adjust or to await.
    ///
    /// # Panics
    /// If the destination is a URL, because the verifier does not receive those attempts. Use
    /// [`Self::ended`] instead.
    pub fn verify(&self) -> Verify {
        let inbox =
            self.inbox.as_ref().expect("only a delivery to an inbox is verified; use ended()");
        let mut verify = inbox.verify_event().event_id(&self.event_id);
        verify.request.expect_body = self.payload.clone();
        verify
    }

    /// Returns the sender's current record, with the payload.
    pub async fn get(&self) -> Result<v1::Delivery> {
        let request =
            v1::GetDeliveryRequest { delivery_id: self.id.clone(), include_payload: true };
        let response = self.sender.sender().get_delivery(request).await?.into_inner();
        Ok(response.delivery.unwrap_or_default())
    }

    /// Waits up to 30 s for the outcome, and returns the sender's own record.
    pub async fn ended(&self) -> Result<v1::Delivery> {
        let request = v1::AwaitDeliveryRequest { delivery_id: self.id.clone(), timeout: None };
        let response = self.sender.sender().await_delivery(request).await?.into_inner();
        Ok(response.delivery.unwrap_or_default())
    }

    /// Skips the wait after attempt number `after_attempt`, even if that wait has not started.
    pub async fn retry_now(&self, after_attempt: u32) -> Result {
        let request = v1::RetryNowRequest { delivery_id: self.id.clone(), after_attempt };
        self.sender.sender().retry_now(request).await?;
        Ok(())
    }

    /// Cancels the delivery. Returns false if it had already ended.
    pub async fn cancel(&self) -> Result<bool> {
        let request = v1::CancelRequest { filter: Some(self.build_filter()) };
        Ok(self.sender.sender().cancel(request).await?.get_ref().cancelled > 0)
    }

    /// Starts a new run, which later assertions evaluate. Returns false if the delivery is pending.
    pub async fn replay(&self, operator: &str, reason: &str) -> Result<bool> {
        let request = v1::ReplayRequest {
            filter: Some(self.build_filter()),
            operator: operator.into(),
            reason: reason.into(),
            ..Default::default()
        };
        Ok(self.sender.sender().replay(request).await?.get_ref().replayed > 0)
    }

    fn build_filter(&self) -> v1::DeliveryFilter {
        v1::DeliveryFilter { delivery_ids: vec![self.id.clone()], ..Default::default() }
    }
}
