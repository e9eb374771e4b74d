//! The rules of common retry libraries, with the real sender or a real HTTP client.

use hookproof_integration_tests::{Process, build_sender_command, from_millis};
use hookproof_proto::v1::{self, Fault, Jitter, MaxAgeMode, RetryPolicy, locator::Place};
use tempfile::tempdir;

use crate::fixture::*;

fn build_enqueue_request(url: &str, policy: RetryPolicy) -> v1::EnqueueRequest {
    v1::EnqueueRequest {
        url: url.into(),
        event_id: "a".into(),
        policy: Some(policy),
        ..Default::default()
    }
}

/// Delivers an event with `policy`. Asserts that Verify passes that policy, and fails `other_policy`.
/// Returns the delay that the sender planned after each failed attempt, in milliseconds.
async fn deliver_and_verify(
    script: &[v1::Step],
    policy: RetryPolicy,
    other_policy: RetryPolicy,
) -> Vec<u128> {
    let store = tempdir().unwrap();
    let sender = Process::start(&mut build_sender_command(store.path())).await;
    let verifier = VerifierFixture::start(&["--sender", sender.get_address("grpc")]).await;
    let inbox = verifier.create_inbox(script).await;
    let mut client = sender.connect().sender();
    let request = build_enqueue_request(&inbox.url, policy.clone());
    let delivery_id = client.enqueue(request).await.unwrap().into_inner().delivery_id;
    let verdict = inbox.verify(inbox.build_verify_request("a", Some(policy))).await;
    assert!(verdict.passed, "{}", verdict.report);
    let verdict = inbox.verify(inbox.build_verify_request("a", Some(other_policy))).await;
    assert!(!verdict.findings.is_empty(), "{}", verdict.report);
    let request = v1::GetDeliveryRequest { delivery_id, ..Default::default() };
    let attempts =
        client.get_delivery(request).await.unwrap().into_inner().delivery.unwrap().attempts;
    let delays = attempts.iter().filter_map(|attempt| attempt.planned_delay);
    delays.map(|delay| (to_duration(Some(delay)).as_micros() + 500) / 1000).collect()
}

#[tokio::test]
async fn sender_repeats_each_attempt_once_after_a_reset() {
    let plain = build_declared_policy(2, 50);
    let policy = RetryPolicy { instant_retry_on_reset: true, ..plain.clone() };
    assert_eq!(
        deliver_and_verify(&[build_fault_step(Fault::Reset)], policy, plain).await,
        [0, 50, 0]
    );
}

#[tokio::test]
async fn sender_waits_polynomially() {
    let policy = RetryPolicy {
        max_attempts: Some(4),
        base_delay: from_millis(10),
        exponent: Some(2.0),
        delay_offset: from_millis(5),
        count_from_zero: true,
        ..Default::default()
    };
    let slower = RetryPolicy { delay_offset: from_millis(60_000), ..policy.clone() };
    assert_eq!(deliver_and_verify(&[build_status_step(503)], policy, slower).await, [5, 15, 45]);
}

#[tokio::test]
async fn sender_derives_a_decorrelated_wait_from_the_previous_one() {
    let policy = RetryPolicy {
        max_attempts: Some(9),
        base_delay: from_millis(1000),
        jitter: Jitter::Decorrelated.into(),
        time_scale: Some(10_000.0),
        seed: Some(1),
        ..Default::default()
    };
    let delays =
        deliver_and_verify(&[build_status_step(503)], policy, build_declared_policy(9, 60_000))
            .await;
    assert!(
        delays.windows(2).all(|pair| (1000..=3 * pair[0] + 2).contains(&pair[1])),
        "{delays:?}"
    );
    assert!(delays[0] <= 3000 && delays.iter().any(|delay| *delay > 3000), "{delays:?}");
}

#[tokio::test]
async fn sender_applies_jittered_retry_after_on_listed_statuses_only() {
    let script = [500, 429, 200].map(|status| v1::Step {
        retry_after: from_millis(1_000_000),
        ..build_status_step(status)
    });
    let policy = RetryPolicy {
        retry_after_on: vec![429],
        retry_after_jitter: true,
        jitter: Jitter::Up.into(),
        time_scale: Some(10_000.0),
        seed: Some(1),
        ..build_declared_policy(3, 1000)
    };
    let slower = RetryPolicy { retry_after_on: Vec::new(), time_scale: None, ..policy.clone() };
    let delays = deliver_and_verify(&script, policy, slower).await;
    assert!(
        (1000..=1200).contains(&delays[0]) && (1_000_001..=1_200_000).contains(&delays[1]),
        "{delays:?}"
    );
}

#[tokio::test]
async fn sender_ends_unlimited_attempts_as_max_age_mode_defines() {
    const HOUR_MS: u64 = 3_600_000;
    let build_policy = |mode: MaxAgeMode| RetryPolicy {
        max_attempts: None,
        unlimited_attempts: true,
        max_age: from_millis(3 * HOUR_MS),
        max_age_mode: mode.into(),
        time_scale: Some(100_000.0),
        ..build_declared_policy(1, 2 * HOUR_MS)
    };
    for (mode, expected_hours) in [(MaxAgeMode::Elapsed, [2, 2]), (MaxAgeMode::Truncate, [2, 1])] {
        let delays = deliver_and_verify(
            &[build_status_step(503)],
            build_policy(mode),
            build_policy(MaxAgeMode::Planned),
        )
        .await;
        let hours: Vec<_> = delays.iter().map(|delay| delay.div_ceil(HOUR_MS.into())).collect();
        assert_eq!(hours, expected_hours, "{mode:?}");
    }
}

#[tokio::test]
async fn sender_refuses_redirects_and_runs_without_an_end() {
    let store = tempdir().unwrap();
    let sender = Process::start(&mut build_sender_command(store.path())).await;
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    let unlimited =
        RetryPolicy { max_attempts: None, unlimited_attempts: true, ..build_declared_policy(1, 1) };
    for (policy, expected) in [
        (
            RetryPolicy { follow_redirects: true, ..Default::default() },
            "policy.follow_redirects: this sender never",
        ),
        (
            RetryPolicy { max_age: from_millis(60_000), ..unlimited.clone() },
            "policy.max_age: allows more than",
        ),
        (unlimited, "policy.max_age: is required"),
    ] {
        let request = build_enqueue_request(&inbox.url, policy);
        let error = sender.connect().sender().enqueue(request).await.unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
}

#[tokio::test]
async fn followed_redirect_is_part_of_the_attempt_even_without_a_body_or_id() {
    let verifier = VerifierFixture::start(&[]).await;
    let event_id = Some(v1::Locator { place: Some(Place::JsonPointer("/id".into())) });
    let request = v1::CreateInboxRequest { event_id, ..Default::default() };
    let inbox = verifier.try_create_inbox(request).await.unwrap();
    let client =
        configure_http_client().redirect(reqwest::redirect::Policy::limited(10)).build().unwrap();
    for status in [301, 302, 303, 307, 308] {
        let event_id = format!("event-{status}");
        let headers = [("location".into(), format!("{}/moved?x=1", inbox.url))].into();
        let redirect = v1::Step { headers, ..build_status_step(status) };
        inbox.set_script(&event_id, [redirect.clone(), redirect, build_status_step(204)]).await;
        let post = client.post(&inbox.url).body(format!(r#"{{"id":"{event_id}"}}"#));
        assert_eq!(fetch_status(post).await, 204);

        let build_request = |follow_redirects| v1::VerifyRequest {
            quiet_period: from_millis(0),
            expect_attempts: Some(1),
            ..inbox.build_verify_request(
                &event_id,
                Some(RetryPolicy { follow_redirects, ..build_declared_policy(1, 50) }),
            )
        };
        let verdict = inbox.verify(build_request(true)).await;
        assert!(verdict.passed, "{}", verdict.report);
        let verdict = inbox.verify(build_request(false)).await;
        assert!(list_rules(&verdict).contains(&"redirect-followed"), "{}", verdict.report);
    }
}
