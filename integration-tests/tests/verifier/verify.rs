//! Verify on the real clock. The evaluator's unit tests pin its arithmetic. The sleeps here are the
//! retry delays and the stall under test.

use std::time::Duration;

use hookproof_integration_tests::from_millis;
use hookproof_proto::v1::{self, State};
use rustix::process::Signal;
use tokio::time::sleep;

use crate::fixture::*;

#[tokio::test]
async fn conforming_sender_passes_and_its_delays_are_reported() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier
        .create_inbox([
            build_status_step(500),
            build_fault_step(v1::Fault::Close),
            build_status_step(200),
        ])
        .await;
    let verify_request = v1::VerifyRequest {
        quiet_period: from_millis(50),
        expect_state: State::Delivered.into(),
        expect_attempts: Some(3),
        expect_body: Some("{}".into()),
        ..inbox.build_verify_request("", Some(build_declared_policy(5, 60)))
    };
    let sender = async {
        while !inbox.build_post("a").send().await.is_ok_and(|response| response.status() == 200) {
            sleep(Duration::from_millis(60)).await;
        }
    };
    let (verdict, ()) = tokio::join!(inbox.verify(verify_request), sender);
    assert!(verdict.passed && verdict.report.starts_with("PASSED"), "{}", verdict.report);
    assert_eq!((verdict.event_id.as_str(), verdict.waits.len()), ("a", 2));
    for wait in verdict.waits {
        assert_eq!(wait.allowed, Some(v1::Window { min: from_millis(60), max: from_millis(60) }));
        assert!(to_duration(wait.observed) >= Duration::from_millis(60));
    }
    assert!(
        verdict.attempts.iter().all(|attempt| attempt.body.is_empty() && attempt.body_size == 2)
    );
}

#[tokio::test]
async fn policy_violation_fails_as_soon_as_it_is_certain() {
    let verifier = VerifierFixture::start(&[]).await;
    let headers = [("Retry-After".into(), "7200.5".into())].into();
    let inbox = verifier
        .create_inbox([build_status_step(500), v1::Step { headers, ..build_status_step(429) }])
        .await;
    for body in ["{}", "{}", "{ }"] {
        fetch_status(inbox.build_post("a").body(body)).await;
    }
    let verdict = inbox
        .verify(inbox.build_verify_request("a", Some(build_declared_policy(9, 3_600_000))))
        .await;
    assert_eq!(list_rules(&verdict), ["retry-early", "retry-after-ignored", "payload-changed"]);
    assert!(!verdict.passed && !verdict.inconclusive);

    inbox.post_event("b").await;
    let verify_request = v1::VerifyRequest {
        late_tolerance: from_millis(20),
        ..inbox.build_verify_request("b", Some(build_declared_policy(2, 10)))
    };
    assert_eq!(list_rules(&inbox.verify(verify_request).await), ["retry-missing"]);
}

#[tokio::test]
async fn verdict_is_inconclusive_until_the_dead_letter_is_reported() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_status_step(400)]).await;
    inbox.post_event("a").await;
    let verify_request = v1::VerifyRequest {
        expect_state: State::DeadLettered.into(),
        quiet_period: from_millis(0),
        timeout: from_millis(50),
        ..inbox.build_verify_request("a", Some(build_declared_policy(3, 10)))
    };
    let verdict = inbox.verify(verify_request.clone()).await;
    assert!(verdict.inconclusive && !verdict.passed && verdict.findings.is_empty());
    assert!(verdict.report.contains("ReportOutcome"), "{}", verdict.report);

    inbox.report_outcome("a", State::DeadLettered).await;
    assert!(inbox.verify(verify_request.clone()).await.passed);
    inbox.report_outcome("a", State::DeadLettered).await;
    assert_eq!(list_rules(&inbox.verify(verify_request).await), ["outcome-repeated"]);
}

#[tokio::test]
async fn verdict_cursor_selects_the_next_event_or_the_replayed_run() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_status_step(400), build_status_step(200)]).await;
    let verify_after = async |event_id, after_cursor: &str| {
        let verify_request =
            inbox.build_verify_request(event_id, Some(build_declared_policy(3, 10)));
        inbox
            .verify(v1::VerifyRequest {
                after_cursor: after_cursor.into(),
                quiet_period: from_millis(0),
                ..verify_request
            })
            .await
    };
    inbox.post_event("a").await;
    inbox.report_outcome("a", State::DeadLettered).await;
    let first = verify_after("", "").await;
    inbox.post_event("a").await;
    inbox.post_event("b").await;
    assert_eq!(verify_after("", &first.cursor).await.event_id, "b");
    let replay = verify_after("a", &first.cursor).await;
    assert!(first.passed && replay.passed && replay.attempts.len() == 1, "{}", replay.report);
    assert_eq!(list_rules(&verify_after("a", "").await), ["retry-unexpected", "outcome-mismatch"]);
}

#[tokio::test]
async fn report_lists_uncorrelated_requests_when_no_attempt_arrives() {
    let verifier = VerifierFixture::start(&[]).await;
    let event_id =
        Some(v1::Locator { place: Some(v1::locator::Place::Header("x-event-id".into())) });
    let request = v1::CreateInboxRequest { event_id, ..Default::default() };
    let inbox = verifier.try_create_inbox(request).await.unwrap();
    fetch_status(inbox.http.post(&inbox.url)).await;
    let verify_request = v1::VerifyRequest {
        timeout: from_millis(30),
        ..inbox.build_verify_request("", Some(build_declared_policy(1, 0)))
    };
    let verdict = inbox.verify(verify_request.clone()).await;
    assert_eq!(list_rules(&verdict), ["no-attempt"]);
    assert!(verdict.report.contains("x-event-id"), "{}", verdict.report);

    assert!(
        inbox.verify(v1::VerifyRequest { expect_attempts: Some(0), ..verify_request }).await.passed
    );
}

#[tokio::test]
async fn verifier_stall_widens_the_allowed_delay() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_status_step(500), build_status_step(200)]).await;
    inbox.post_event("a").await;
    // A stall before the response is recorded would count as part of the first attempt.
    inbox.watch_events("a").await.wait_for_answer().await;
    verifier.process.send_signal(Signal::STOP);
    sleep(Duration::from_millis(100)).await;
    let mut retry = inbox.send_raw_post("a").await;
    sleep(Duration::from_millis(2500)).await;
    verifier.process.send_signal(Signal::CONT);
    read_until(&mut retry, "200 OK").await;

    let verify_request = inbox.build_verify_request("a", Some(build_declared_policy(2, 100)));
    let verdict = inbox
        .verify(v1::VerifyRequest {
            late_tolerance: from_millis(2000),
            quiet_period: from_millis(0),
            ..verify_request
        })
        .await;
    assert!(
        verdict.passed && verdict.report.contains("the verifier stalled"),
        "{}",
        verdict.report
    );
    assert!(to_duration(verdict.waits[0].widened) > Duration::from_secs(2));
}
