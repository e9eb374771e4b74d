//! Deliveries that a test did not enqueue itself: FindDelivery, the diagnosis of an absent event,
//! and `expect_policy`.

use std::time::{Duration, SystemTime};

use hookproof_integration_tests::{Process, build_sender_command, from_millis, with_timeout};
use hookproof_proto::v1::{self, locator::Place};
use tempfile::{TempDir, tempdir};

use crate::fixture::*;

struct Daemons {
    sender: Process,
    verifier: VerifierFixture,
    _store: TempDir,
}

impl Daemons {
    async fn start() -> Self {
        let store = tempdir().unwrap();
        let sender = Process::start(&mut build_sender_command(store.path())).await;
        let verifier = VerifierFixture::start(&["--sender", sender.get_address("grpc")]).await;
        Self { sender, verifier, _store: store }
    }

    /// Returns the delivery's id.
    async fn enqueue_event(&self, request: v1::EnqueueRequest) -> String {
        self.sender.connect().sender().enqueue(request).await.unwrap().into_inner().delivery_id
    }
}

fn build_enqueue(url: &str, event_id: &str) -> v1::EnqueueRequest {
    v1::EnqueueRequest {
        url: url.into(),
        event_id: event_id.into(),
        payload: r#"{"id":"body_id"}"#.into(),
        policy: Some(build_declared_policy(3, 10)),
        ..Default::default()
    }
}

fn build_postponed_enqueue(url: &str, event_id: &str) -> v1::EnqueueRequest {
    let not_before = Some((SystemTime::now() + Duration::from_hours(1)).into());
    v1::EnqueueRequest { not_before, ..build_enqueue(url, event_id) }
}

async fn find_delivery(inbox: &Inbox, event_id: &str, timeout_ms: u64) -> v1::FindDeliveryResponse {
    let request = v1::FindDeliveryRequest {
        inbox: inbox.name.clone(),
        event_id: event_id.into(),
        timeout: from_millis(timeout_ms),
    };
    let mut client = inbox.client.clone();
    with_timeout("the delivery", client.find_delivery(request)).await.unwrap().into_inner()
}

/// Asserts that FindDelivery, Verify and MatchEvents all fail with `expected` in their reports.
async fn assert_diagnosis(inbox: &Inbox, event_id: &str, expected: &str) {
    let found = find_delivery(inbox, event_id, 1).await;
    assert_eq!(found.delivery_id, "");
    let timeout = from_millis(1);
    let verdict = inbox
        .verify(v1::VerifyRequest { timeout, ..inbox.build_verify_request(event_id, None) })
        .await;
    assert_eq!(list_rules(&verdict), ["no-attempt"]);
    let request = v1::MatchEventsRequest {
        inbox: inbox.name.clone(),
        event_id: event_id.into(),
        timeout,
        ..Default::default()
    };
    let matched = inbox.client.clone().match_events(request).await.unwrap().into_inner();
    for report in [found.report, verdict.report, matched.report] {
        assert!(report.starts_with("FAILED") && report.contains(expected), "{report}");
    }
}

#[tokio::test]
async fn delivery_is_found_before_its_first_attempt_and_under_either_id() {
    let daemons = Daemons::start().await;
    let inbox = daemons.verifier.create_inbox([]).await;
    let enqueue = daemons.enqueue_event(build_postponed_enqueue(&inbox.url, "a"));
    let (unnamed, named, delivery_id) = tokio::join!(
        find_delivery(&inbox, "", 100_000),
        find_delivery(&inbox, "a", 100_000),
        enqueue
    );
    assert_eq!((&named.delivery_id, named.event_id.as_str()), (&delivery_id, "a"));
    assert_eq!(unnamed, named);
    let request =
        v1::VerifyRequest { timeout: from_millis(1), ..inbox.build_verify_request("a", None) };
    let report = inbox.verify(request).await.report;
    assert!(report.contains("is addressed to this inbox, and is waiting for"), "{report}");

    let event_id = Some(v1::Locator { place: Some(Place::JsonPointer("/id".into())) });
    let request = v1::CreateInboxRequest { event_id, ..Default::default() };
    let inbox = daemons.verifier.try_create_inbox(request).await.unwrap();
    let delivery_id = daemons.enqueue_event(build_enqueue(&inbox.url, "sender_id")).await;
    for event_id in ["sender_id", "body_id", ""] {
        let found = find_delivery(&inbox, event_id, 100_000).await;
        assert_eq!((&found.delivery_id, found.event_id.as_str()), (&delivery_id, "body_id"));
    }
}

#[tokio::test]
async fn absent_event_is_diagnosed_as_never_sent_or_sent_elsewhere() {
    let daemons = Daemons::start().await;
    let inbox = daemons.verifier.create_inbox([]).await;
    assert_diagnosis(&inbox, "a", "event \"a\" was never enqueued or published").await;
    assert_diagnosis(&inbox, "", "nothing was enqueued or published").await;

    let other_url = format!("{}-typo", inbox.url);
    daemons.enqueue_event(build_postponed_enqueue(&format!("{other_url}?key=s3cret"), "a")).await;
    let expected = format!("event \"a\" was sent to another URL: {other_url}?key=***");
    assert_diagnosis(&inbox, "a", &expected).await;
    assert_diagnosis(&inbox, "", &expected).await;
}

#[tokio::test]
async fn absent_event_is_diagnosed_as_published_with_a_wrong_tenant_or_type() {
    let daemons = Daemons::start().await;
    let mut client = daemons.sender.connect().endpoints();
    let build_publish = |tenant: &str, event_type: &str, event_id: &str| v1::PublishRequest {
        tenant: tenant.into(),
        event_type: event_type.into(),
        event_id: event_id.into(),
        ..Default::default()
    };
    // These precede the inbox, and fill more than one batch of the sender's search.
    let publish_earlier = (0..70).map(|index| {
        let mut client = client.clone();
        async move { client.publish(build_publish("other", "a", &index.to_string())).await.unwrap() }
    });
    futures_util::future::join_all(publish_earlier).await;
    let found = client.find_unmatched_events(v1::FindUnmatchedEventsRequest::default()).await;
    assert_eq!(found.unwrap().into_inner().events.len(), 70);

    let inbox = daemons.verifier.create_inbox([]).await;
    let endpoint = Some(v1::Endpoint {
        tenant: "acme".into(),
        url: inbox.url.clone(),
        event_types: vec!["invoice.*".into()],
        ..Default::default()
    });
    client.put_endpoint(v1::PutEndpointRequest { endpoint }).await.unwrap();
    assert_diagnosis(&inbox, "", "nothing was enqueued or published").await;
    for (tenant, event_type, event_id, cause) in [
        ("acmee", "invoice.paid", "a", "that tenant has no endpoint"),
        ("acme", "invoices.paid", "b", "that tenant's endpoints now subscribe to \"invoice.*\""),
    ] {
        client.publish(build_publish(tenant, event_type, event_id)).await.unwrap();
        let expected = format!(
            "event {event_id:?} was published with tenant {tenant:?} and type {event_type:?}, and \
             matched no endpoint; {cause}"
        );
        assert_diagnosis(&inbox, event_id, &expected).await;
        assert_diagnosis(&inbox, "", &expected).await;
    }
}

#[tokio::test]
async fn after_cursor_without_a_replay_says_that_the_requests_precede_it() {
    let daemons = Daemons::start().await;
    let inbox = daemons.verifier.create_inbox([]).await;
    daemons.enqueue_event(build_enqueue(&inbox.url, "a")).await;
    let after_cursor = inbox.verify(inbox.build_verify_request("a", None)).await.cursor;
    for (event_id, expected) in [("a", "no replay has reached"), ("", "no new event since")] {
        let request = v1::VerifyRequest {
            after_cursor: after_cursor.clone(),
            timeout: from_millis(1),
            ..inbox.build_verify_request(event_id, None)
        };
        let report = inbox.verify(request).await.report;
        assert!(report.contains(expected) && !report.contains("no request has"), "{report}");
    }
}

#[tokio::test]
async fn single_policy_fields_are_compared_and_a_whole_policy_keeps_its_defaults() {
    let daemons = Daemons::start().await;
    let inbox =
        daemons.verifier.create_inbox([build_status_step(400), build_status_step(200)]).await;
    let policy = v1::RetryPolicy { retry_on: vec!["any".into()], ..build_declared_policy(3, 10) };
    daemons
        .enqueue_event(v1::EnqueueRequest {
            policy: Some(policy),
            ..build_enqueue(&inbox.url, "a")
        })
        .await;
    let list_violations = async |policy, expect_policy| {
        let request =
            v1::VerifyRequest { expect_policy, ..inbox.build_verify_request("a", policy) };
        let verdict = inbox.verify(request).await;
        assert!(!verdict.inconclusive, "{}", verdict.report);
        list_rules(&verdict).join(" ")
    };
    let build_attempts =
        |count| v1::RetryPolicy { max_attempts: Some(count), ..Default::default() };
    let build_retry_after =
        |mode: v1::RetryAfter| v1::RetryPolicy { retry_after: mode.into(), ..Default::default() };

    assert_eq!(list_violations(None, Some(build_attempts(3))).await, "");
    assert_eq!(list_violations(None, Some(build_attempts(4))).await, "policy-mismatch");
    assert_eq!(list_violations(Some(build_retry_after(v1::RetryAfter::AtLeast)), None).await, "");
    let ignore = Some(build_retry_after(v1::RetryAfter::Ignore));
    assert_eq!(list_violations(ignore, None).await, "policy-mismatch");
    // The default `retry_on` does not allow the retry after a 400.
    let whole_policy = Some(build_declared_policy(3, 10));
    assert!(list_violations(whole_policy, None).await.contains("retry-unexpected"));

    inbox.post_event("external").await;
    let request = v1::VerifyRequest {
        expect_policy: Some(build_attempts(3)),
        ..inbox.build_verify_request("external", None)
    };
    let error = inbox.try_verify(request).await.unwrap_err();
    assert!(error.message().starts_with("expect_policy: "), "{error}");
}

#[tokio::test]
async fn absence_does_not_pass_for_an_event_that_is_postponed_or_recorded_under_its_body_id() {
    let daemons = Daemons::start().await;
    let event_id = Some(v1::Locator { place: Some(Place::JsonPointer("/id".into())) });
    let request = v1::CreateInboxRequest { event_id, ..Default::default() };
    let inbox = daemons.verifier.try_create_inbox(request).await.unwrap();
    daemons.enqueue_event(build_postponed_enqueue(&inbox.url, "postponed")).await;
    daemons.enqueue_event(build_enqueue(&inbox.url, "sent")).await;
    assert!(inbox.verify(inbox.build_verify_request("body_id", None)).await.passed);
    for (event_id, expected) in [("postponed", "INCONCLUSIVE"), ("sent", "FAILED")] {
        let request = v1::MatchEventsRequest {
            inbox: inbox.name.clone(),
            event_id: event_id.into(),
            count: Some(0),
            timeout: from_millis(1),
            quiet_period: from_millis(1),
            ..Default::default()
        };
        let report = inbox.client.clone().match_events(request).await.unwrap().into_inner().report;
        assert!(report.starts_with(expected), "{report}");
    }
}

#[tokio::test]
async fn contract_is_compared_with_the_delivery_although_no_retry_tests_it() {
    let daemons = Daemons::start().await;
    let inbox = daemons.verifier.create_inbox([]).await;
    daemons.enqueue_event(build_enqueue(&inbox.url, "a")).await;
    for (policy, expected) in [
        (build_declared_policy(3, 10), &[][..]),
        (build_declared_policy(4, 10), &["policy-mismatch"]),
        (build_declared_policy(3, 50), &["policy-mismatch"]),
    ] {
        let request = inbox.build_verify_request("a", Some(policy));
        let verdict = inbox.verify(v1::VerifyRequest { compare_policy: true, ..request }).await;
        assert_eq!(list_rules(&verdict), expected, "{}", verdict.report);
    }
}
