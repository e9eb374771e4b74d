//! An inbox with no `event_id`.

use hookproof_integration_tests::{from_millis, sender::HOUR_MS};
use hookproof_proto::v1::{self, EventIdSource};
use tonic::Code;

use crate::fixture::*;

#[tokio::test]
async fn identical_requests_are_one_event_and_others_are_not() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_status_step(503), build_status_step(200)]).await;
    let (http, url) = (&inbox.http, &inbox.url);
    let build_multipart = |boundary: &str| {
        let part = "content-disposition: form-data; name=\"a\"\r\n\r\n1";
        http.post(url)
            .header("content-type", format!("multipart/form-data; boundary={boundary}"))
            .body(format!("--{boundary}\r\n{part}\r\n--{boundary}--\r\n"))
    };
    for (request, expected_status) in [
        (http.post(url).body("a").header("x-request-id", "1"), 503),
        (http.post(url).body("b"), 503),
        (http.put(url).body("a"), 503),
        (http.post(format!("{url}?page=2")).body("a"), 503),
        (http.post(url).body("a").header("x-request-id", "2"), 200),
        (build_multipart("one"), 503),
        (build_multipart("two"), 200),
    ] {
        assert_eq!(fetch_status(request).await, expected_status);
    }
    for attempt in inbox.list_attempts("").await {
        assert_eq!(attempt.event_id_source(), EventIdSource::RequestHash);
        assert!(attempt.event_id.starts_with("req_"), "{attempt:?}");
    }
}

#[tokio::test]
async fn usual_id_header_is_recognised_and_named_in_the_record() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    let names = ["webhook-id", "svix-id", "x-github-delivery", "ce-id", "idempotency-key"];
    for name in names {
        let request = inbox.http.post(&inbox.url).header(name, format!("id of {name}"));
        assert_eq!(fetch_status(request.header("x-gitlab-event-uuid", "last")).await, 200);
    }
    for (attempt, name) in inbox.list_attempts("").await.iter().zip(names) {
        assert_eq!(attempt.event_id, format!("id of {name}"));
        assert_eq!(attempt.event_id_source(), EventIdSource::Header);
        assert_eq!(attempt.event_id_location, name);
    }
}

#[tokio::test]
async fn retry_that_loses_its_id_is_missing() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_status_step(503), build_status_step(200)]).await;
    inbox.post_event("a").await;
    assert_eq!(fetch_status(inbox.http.post(&inbox.url).body("{}")).await, 503);
    let request = v1::VerifyRequest {
        late_tolerance: from_millis(10),
        ..inbox.build_verify_request("", Some(build_declared_policy(2, 1)))
    };
    assert_eq!(list_rules(&inbox.verify(request).await), ["retry-missing"]);
}

#[tokio::test]
async fn first_try_success_passes_without_a_policy_and_with_a_long_schedule() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    fetch_status(inbox.http.post(&inbox.url)).await;
    for policy in [None, Some(build_declared_policy(5, HOUR_MS))] {
        let mut request = inbox.build_verify_request("", policy);
        request.set_expect_state(v1::State::Delivered);
        let verdict = inbox.verify(request).await;
        assert!(verdict.passed, "{}", verdict.report);
    }

    // The audit sets `await_run_end`, and must still observe the whole window.
    let request = v1::VerifyRequest {
        await_run_end: true,
        timeout: from_millis(20),
        ..inbox.build_verify_request("", Some(build_declared_policy(5, HOUR_MS)))
    };
    assert!(inbox.verify(request).await.inconclusive);

    fetch_status(inbox.http.post(&inbox.url)).await;
    let verdict = inbox.verify(inbox.build_verify_request("", None)).await;
    assert_eq!(list_rules(&verdict), ["retry-unexpected"]);
    assert!(verdict.report.contains("identical requests count as its retries"));
}

#[tokio::test]
async fn failed_first_attempt_requires_a_policy() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_status_step(503), build_status_step(200)]).await;
    for _ in 0..2 {
        inbox.post_event("a").await;
        let error = inbox.try_verify(inbox.build_verify_request("a", None)).await.unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument);
        assert!(error.message().starts_with("policy: is unset, the first attempt did not"));
    }
}
