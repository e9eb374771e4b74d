//! Verdicts for a followed sender whose retries wait for an endpoint's limits.

use hookproof_integration_tests::{Process, build_sender_command, from_millis, with_timeout};
use hookproof_proto::v1::{self, watch_deliveries_response::Event};
use tempfile::{TempDir, tempdir};

use crate::fixture::*;

const RETRY_DELAY_MS: u64 = 50;
const LATE_TOLERANCE_MS: u64 = 700;
/// Exceeds the late tolerance, and the further second after which a retry is missing.
const ENDPOINT_WAIT_MS: u64 = 2000;

struct EndpointFixture {
    sender: Process,
    inbox: Inbox,
    _verifier: VerifierFixture,
    _store: TempDir,
}

impl EndpointFixture {
    /// Each event fails once, unless the test sets its script.
    async fn start(endpoint: v1::Endpoint) -> Self {
        let store = tempdir().unwrap();
        let sender = Process::start(&mut build_sender_command(store.path())).await;
        let verifier = VerifierFixture::start(&["--sender", sender.get_address("grpc")]).await;
        let inbox = verifier.create_inbox([build_status_step(500), build_status_step(200)]).await;
        let fixture = Self { sender, inbox, _verifier: verifier, _store: store };
        fixture.put_endpoint(endpoint).await;
        fixture
    }

    async fn put_endpoint(&self, endpoint: v1::Endpoint) {
        let endpoint = Some(v1::Endpoint {
            tenant: "acme".into(),
            id: "billing".into(),
            url: self.inbox.url.clone(),
            policy: endpoint.policy.clone().or(Some(build_declared_policy(3, RETRY_DELAY_MS))),
            ..endpoint
        });
        let request = v1::PutEndpointRequest { endpoint };
        self.sender.connect().endpoints().put_endpoint(request).await.unwrap();
    }

    async fn publish_event(&self, event_id: &str) {
        let request = v1::PublishRequest {
            tenant: "acme".into(),
            event_type: "paid".into(),
            event_id: event_id.into(),
            ..Default::default()
        };
        self.sender.connect().endpoints().publish(request).await.unwrap();
    }

    /// Publishes "a", and returns once its first attempt is held at the barrier "gate".
    async fn publish_held_event(&self) {
        let first_step = v1::Step { status: 500, ..build_barrier_step("gate") };
        self.inbox.set_script("a", [first_step, build_status_step(200)]).await;
        self.publish_event("a").await;
        self.inbox.watch_events("a").await.wait_for_attempt().await;
    }

    fn build_verify_request(&self) -> v1::VerifyRequest {
        let policy = Some(build_declared_policy(3, RETRY_DELAY_MS));
        let late_tolerance = from_millis(LATE_TOLERANCE_MS);
        v1::VerifyRequest { late_tolerance, ..self.inbox.build_verify_request("a", policy) }
    }

    async fn assert_passes_with_endpoint_wait(&self) {
        let verdict = self.inbox.verify(self.build_verify_request()).await;
        assert!(verdict.passed, "{}", verdict.report);
        // On a busy machine the retry can become due so late that it is within the tolerance.
        if to_duration(verdict.waits[0].observed).as_millis() >= u128::from(ENDPOINT_WAIT_MS) {
            assert!(verdict.report.contains("endpoint's limits"), "{}", verdict.report);
        }
    }
}

#[tokio::test]
async fn retry_that_waits_for_the_rate_limit_passes() {
    let rate_limit = Some(1000.0 / (ENDPOINT_WAIT_MS + 200) as f64);
    let fixture = EndpointFixture::start(v1::Endpoint { rate_limit, ..Default::default() }).await;
    fixture.publish_event("a").await;
    fixture.assert_passes_with_endpoint_wait().await;
}

#[tokio::test]
async fn retry_that_waits_until_the_rate_limit_is_removed_passes() {
    let endpoint = v1::Endpoint { rate_limit: Some(0.001), ..Default::default() };
    let fixture = EndpointFixture::start(endpoint).await;
    fixture.publish_event("a").await;
    fixture.inbox.watch_events("a").await.wait_for_answer().await;
    let timeout = from_millis(ENDPOINT_WAIT_MS);
    let verdict =
        fixture.inbox.verify(v1::VerifyRequest { timeout, ..fixture.build_verify_request() }).await;
    assert!(verdict.inconclusive, "{}", verdict.report);
    fixture.put_endpoint(v1::Endpoint::default()).await;
    fixture.assert_passes_with_endpoint_wait().await;
}

#[tokio::test]
async fn retry_that_waits_for_the_concurrency_limit_passes() {
    let endpoint = v1::Endpoint { max_in_flight: Some(1), ..Default::default() };
    let fixture = EndpointFixture::start(endpoint).await;
    let slow_step = v1::Step { delay: from_millis(ENDPOINT_WAIT_MS), ..build_status_step(200) };
    fixture.inbox.set_script("slow", [slow_step]).await;
    fixture.publish_held_event().await;
    fixture.publish_event("slow").await;
    fixture.inbox.release_barrier("gate").await;
    fixture.assert_passes_with_endpoint_wait().await;
}

#[tokio::test]
async fn retry_that_waits_for_the_retry_after_of_another_event_passes() {
    let endpoint = v1::Endpoint { max_in_flight: Some(1), ..Default::default() };
    let fixture = EndpointFixture::start(endpoint).await;
    let pause_step =
        v1::Step { retry_after: from_millis(ENDPOINT_WAIT_MS), ..build_status_step(429) };
    fixture.inbox.set_script("paused", [pause_step, build_status_step(200)]).await;
    fixture.publish_held_event().await;
    fixture.publish_event("paused").await;
    fixture.inbox.release_barrier("gate").await;
    fixture.assert_passes_with_endpoint_wait().await;
}

#[tokio::test]
async fn retry_that_waits_for_the_circuit_breaker_passes() {
    let fixture = EndpointFixture::start(v1::Endpoint::default()).await;
    fixture.publish_held_event().await;
    // Five failures of another event open the breaker, and its slow probe takes the only slot.
    let policy = Some(build_declared_policy(9, RETRY_DELAY_MS));
    fixture.put_endpoint(v1::Endpoint { policy, ..Default::default() }).await;
    let probe_step = v1::Step { delay: from_millis(ENDPOINT_WAIT_MS), ..build_status_step(200) };
    let failures = v1::Step { times: 5, ..build_status_step(500) };
    fixture.inbox.set_script("probe", [failures, probe_step]).await;
    fixture.publish_event("probe").await;
    let filter = Some(v1::DeliveryFilter { event_id: "probe".into(), ..Default::default() });
    let request = v1::WatchDeliveriesRequest { filter, ..Default::default() };
    let mut stream =
        fixture.sender.connect().sender().watch_deliveries(request).await.unwrap().into_inner();
    loop {
        let message = with_timeout("the fifth failure", stream.message()).await.unwrap().unwrap();
        if matches!(message.event, Some(Event::Attempt(attempt)) if attempt.number == 5) {
            break;
        }
    }
    fixture.inbox.release_barrier("gate").await;
    fixture.assert_passes_with_endpoint_wait().await;
}

#[tokio::test]
async fn retry_that_is_late_for_no_limit_fails() {
    let fixture = EndpointFixture::start(v1::Endpoint {
        policy: Some(build_declared_policy(3, ENDPOINT_WAIT_MS + 1000)),
        rate_limit: Some(10.0),
        max_in_flight: Some(1),
        ..Default::default()
    })
    .await;
    fixture.publish_event("a").await;
    let early_verdict = fixture.inbox.verify(fixture.build_verify_request()).await;
    assert_eq!(early_verdict.findings.len(), 1, "{}", early_verdict.report);
    fixture.inbox.watch_events("a").await.wait_for_outcome().await;
    let verdict = fixture.inbox.verify(fixture.build_verify_request()).await;
    assert_eq!(list_rules(&verdict), ["retry-late"], "{}", verdict.report);
}
