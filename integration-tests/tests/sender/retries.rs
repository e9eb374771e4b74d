//! Retry policies, with the verifier as the receiver and evaluator.

use std::{collections::HashSet, time::Duration};

use futures_util::future::join_all;
use hookproof::{Hookproof, Retry, Step};
use hookproof_integration_tests::{
    Process, Receiver, ReservedPort, SECRET, build_response, build_signing, build_verifier_command,
    from_millis, has_valid_signature, sender::*,
};
use hookproof_proto::{
    time::from_proto_or_zero,
    v1::{self, DeadLetterReason::*, Failure, State},
};

use crate::assertions::{DELIVERED, to_dead_letter};

/// No retry may be early. `LATE_TOLERANCE` is large because other tests share the machine.
const EARLY_TOLERANCE: Duration = Duration::from_millis(15);
const LATE_TOLERANCE: Duration = Duration::from_secs(20);

struct DaemonPair {
    sender: SenderFixture,
    kit: Hookproof,
    _verifier: Process,
}

async fn start_daemons() -> DaemonPair {
    let sender = SenderFixture::start().await;
    let verifier = Process::start(
        build_verifier_command().args(["--sender", sender.process.get_address("grpc")]),
    )
    .await;
    DaemonPair {
        kit: Hookproof::join(sender.process.connect(), verifier.connect()),
        sender,
        _verifier: verifier,
    }
}

fn build_doubling_policy(attempts: u32) -> Retry {
    Retry::attempts(attempts).backoff(Duration::from_millis(100), 2.0)
}

fn list_planned_delays_ms(delivery: &v1::Delivery) -> Vec<u128> {
    delivery
        .attempts
        .iter()
        .filter_map(|attempt| attempt.planned_delay)
        .map(|delay| from_proto_or_zero(Some(delay)).as_millis())
        .collect()
}

fn assert_gaps_at_least(verdict: &v1::VerifyResponse, delays_ms: &[u64]) {
    let gaps: Vec<_> =
        verdict.attempts[1..].iter().map(|attempt| from_proto_or_zero(attempt.gap)).collect();
    assert_eq!(gaps.len(), delays_ms.len(), "{}", verdict.report);
    assert!(
        gaps.iter()
            .zip(delays_ms)
            .all(|(gap, delay)| *gap + EARLY_TOLERANCE >= Duration::from_millis(*delay)),
        "{}",
        verdict.report
    );
}

#[tokio::test]
async fn retries_use_exponential_backoff_and_the_same_signed_payload() {
    let DaemonPair { kit, .. } = &start_daemons().await;
    let payload = r#"{"b":1.0, "a":1152921506151679042}"#;
    for scheme in ["standard-webhooks", "timestamped-hmac"] {
        let inbox =
            kit.inbox([500, 500, 200]).signing(build_signing(scheme, SECRET)).await.unwrap();
        let delivery = kit
            .send(&inbox, payload)
            .retry(build_doubling_policy(4))
            .signing(build_signing(scheme, SECRET))
            .await
            .unwrap();
        assert_gaps_at_least(
            &delivery.verify().tolerance(EARLY_TOLERANCE, LATE_TOLERANCE).assert_delivered().await,
            &[100, 200],
        );
        let ended = delivery.ended().await.unwrap();
        assert_eq!(
            (list_statuses(&ended), list_planned_delays_ms(&ended)),
            (vec![500, 500, 200], vec![100, 200])
        );
        for attempt in inbox.attempts().await.unwrap() {
            assert_eq!((&attempt.method[..], &attempt.body[..]), ("POST", payload.as_bytes()));
            assert_eq!(attempt.signature(), v1::SignatureCheck::Valid);
        }
    }
}

#[tokio::test]
async fn each_status_is_retried_or_final_according_to_retry_on() {
    let DaemonPair { kit, .. } = &start_daemons().await;
    let retried = [408, 429, 500, 502, 503, 504].map(|code| (code, 2, DELIVERED));
    let succeeded = [200, 201, 202, 204].map(|code| (code, 1, DELIVERED));
    let permanent = [301, 400, 401, 403, 404, 410, 422, 501]
        .map(|code| (code, 1, to_dead_letter(NotRetryable)));
    join_all([&retried[..], &succeeded, &permanent].concat().into_iter().map(
        |(code, attempts, expected_outcome)| async move {
            let inbox = kit.inbox([code, 200]).await.unwrap();
            let delivery = kit
                .send(&inbox, "{}")
                .retry(build_doubling_policy(4).retry_on([408, 429, 500, 502, 503, 504]))
                .await
                .unwrap();
            let verdict =
                delivery.verify().tolerance(EARLY_TOLERANCE, LATE_TOLERANCE).assert_passed().await;
            assert_eq!(
                (verdict.attempts.len(), get_outcome(&delivery.ended().await.unwrap())),
                (attempts, expected_outcome),
                "{code}"
            );
        },
    ))
    .await;
}

#[tokio::test]
async fn backoff_is_capped_and_exhaustion_creates_one_dead_letter() {
    let DaemonPair { kit, sender, .. } = &start_daemons().await;
    let inbox = kit.inbox([503, 503, 503, 503, 200]).await.unwrap();
    let delivery = kit
        .send(&inbox, "{}")
        .retry(build_doubling_policy(4).max_delay(Duration::from_millis(150)))
        .await
        .unwrap();
    let verify = delivery
        .verify()
        .tolerance(EARLY_TOLERANCE, LATE_TOLERANCE)
        .quiet_period(Duration::from_millis(400));
    assert_gaps_at_least(&verify.assert_dead_lettered().await, &[100, 150, 150]);
    let [dead_letter] = &sender.list_deliveries(filter_by_state(State::DeadLettered)).await[..]
    else {
        panic!("expected exactly one dead letter")
    };
    assert_eq!(
        (get_outcome(dead_letter), dead_letter.next_attempt_time),
        (to_dead_letter(Exhausted), None)
    );
    assert_eq!(
        dead_letter.outcome.as_ref().map(|outcome| (outcome.attempts, outcome.last_status)),
        Some((4, 503))
    );
    assert_eq!(
        list_planned_delays_ms(&sender.get_delivery(&dead_letter.id).await),
        [100, 150, 150]
    );
}

#[tokio::test]
async fn concurrent_events_have_separate_attempts_and_bounded_random_jitter() {
    let DaemonPair { kit, .. } = &start_daemons().await;
    let inbox = &kit.inbox([500, 200]).await.unwrap();
    let delays_ms = join_all((0..20).map(|index| async move {
        let delivery = kit
            .send(inbox, format!("{index}"))
            .retry(build_doubling_policy(3).jitter_ratio(0.2))
            .await
            .unwrap();
        assert_gaps_at_least(
            &delivery.verify().tolerance(EARLY_TOLERANCE, LATE_TOLERANCE).assert_delivered().await,
            &[80],
        );
        list_planned_delays_ms(&delivery.ended().await.unwrap())[0]
    }))
    .await;
    assert!(delays_ms.iter().all(|delay| (80..=120).contains(delay)), "{delays_ms:?}");
    assert!(delays_ms.iter().collect::<HashSet<_>>().len() > 3, "{delays_ms:?}");
}

#[tokio::test]
async fn retry_after_is_honoured_as_seconds_and_as_a_date() {
    let DaemonPair { kit, .. } = &start_daemons().await;
    let second = Duration::from_secs(1);
    join_all(
        [Step::status(429).retry_after(second), Step::status(503).retry_after_date(second)].map(
            |step| async {
                let inbox = kit.inbox([step, Step::status(204)]).await.unwrap();
                let delivery =
                    kit.send(&inbox, "{}").retry(build_doubling_policy(3)).await.unwrap();
                assert_gaps_at_least(
                    &delivery
                        .verify()
                        .tolerance(EARLY_TOLERANCE, LATE_TOLERANCE)
                        .assert_delivered()
                        .await,
                    &[900],
                );
            },
        ),
    )
    .await;
}

#[tokio::test]
async fn time_scale_runs_a_three_day_schedule_in_about_a_second() {
    let DaemonPair { kit, .. } = &start_daemons().await;
    let hours = [1, 5, 10, 14, 18, 24];
    let inbox = kit.inbox([500]).await.unwrap();
    let policy = Retry::schedule(hours.map(Duration::from_hours)).time_scale(72.0 * 3600.0);
    let delivery = kit.send(&inbox, "{}").retry(policy).await.unwrap();
    assert_gaps_at_least(
        &delivery.verify().tolerance(EARLY_TOLERANCE, LATE_TOLERANCE).assert_dead_lettered().await,
        &hours.map(|hours| hours * 1000 / 72),
    );
    assert_eq!(
        list_planned_delays_ms(&delivery.ended().await.unwrap()),
        hours.map(|hours| u128::from(hours * HOUR_MS))
    );
}

#[tokio::test]
async fn verify_fails_a_run_that_violates_the_declared_policy() {
    let DaemonPair { kit, .. } = &start_daemons().await;
    let inbox = kit.inbox([500, 200]).await.unwrap();
    kit.send(&inbox, "{}").retry(build_doubling_policy(3)).await.unwrap();
    let verdict = inbox.verify(Retry::schedule([Duration::from_hours(1)])).await.unwrap();
    assert_eq!(
        (verdict.passed, &verdict.findings[0].rule[..]),
        (false, "retry-early"),
        "{}",
        verdict.report
    );
}

#[tokio::test]
async fn max_age_counts_planned_delays_before_time_scale() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(500);
    let policy = v1::RetryPolicy {
        max_age: from_millis(HOUR_MS * 5 / 2),
        time_scale: Some(1e6),
        ..build_policy(HOUR_MS, 10)
    };
    let delivery = sender.enqueue_and_wait(build_request(&receiver.url, policy)).await;
    assert_eq!((get_outcome(&delivery), delivery.attempts.len()), (to_dead_letter(Expired), 3));
}

#[tokio::test]
async fn seed_makes_jitter_deterministic_per_event_and_windows_bound_the_delays() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(500);
    let windows = vec![v1::Window { min: from_millis(HOUR_MS), max: from_millis(2 * HOUR_MS) }];
    let policy = v1::RetryPolicy {
        windows,
        max_attempts: Some(4),
        seed: Some(7),
        time_scale: Some(1e7),
        ..Default::default()
    };
    let plan_delays = async |path: &str, event_id: &str| {
        let request = v1::EnqueueRequest {
            event_id: event_id.into(),
            ..build_request(&format!("{}{path}", receiver.url), policy.clone())
        };
        list_planned_delays_ms(&sender.enqueue_and_wait(request).await)
    };
    let first = plan_delays("/a", "one").await;
    assert!(
        first.iter().all(|delay| (HOUR_MS..=2 * HOUR_MS).contains(&(*delay as u64)))
            && first[0] != first[1]
    );
    assert_eq!(first, plan_delays("/b", "one").await);
    assert_ne!(first, plan_delays("/a", "two").await);
}

#[tokio::test]
async fn timeouts_and_connection_errors_are_retried_only_if_retry_on_lists_them() {
    let sender = SenderFixture::start().await;
    let unresponsive = Receiver::new(|_| std::future::pending());
    let closed_port = ReservedPort::bind();
    let refusing_url = format!("http://{}/", closed_port.address);
    for (url, timeout_ms, failure, keyword) in [
        (&unresponsive.url, 50, Failure::Timeout, "timeout"),
        (&refusing_url, 60_000, Failure::Connect, "connection"),
    ] {
        let policy =
            v1::RetryPolicy { attempt_timeout: from_millis(timeout_ms), ..build_policy(1, 2) };
        let retried = sender.enqueue_and_wait(build_request(url, policy.clone())).await;
        assert_eq!(
            (get_outcome(&retried), get_last_reply(&retried).failure(), retried.attempts.len()),
            (to_dead_letter(Exhausted), failure, 2)
        );
        let excluded = v1::RetryPolicy { retry_on: vec![format!("!{keyword}")], ..policy };
        assert_eq!(
            get_outcome(&sender.enqueue_and_wait(build_request(url, excluded)).await),
            to_dead_letter(NotRetryable)
        );
    }
}

#[tokio::test]
async fn retry_keeps_its_id_and_has_a_new_signature() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::new(|request| async move {
        build_response(if request.get_attempt_number() == 1 { 500 } else { 200 })
    });
    let signing = build_signing("standard-webhooks", SECRET);
    sender
        .enqueue_and_wait(v1::EnqueueRequest {
            signing: Some(signing.clone()),
            ..build_request(&receiver.url, build_policy(1100, 2))
        })
        .await;
    let [first, second] = &receiver.list_requests()[..] else {
        panic!("expected exactly two attempts")
    };
    assert_eq!(
        [first.get_header("webhook-id"), second.get_header("webhook-id")],
        [first.get_event_id(); 2]
    );
    assert!(first.get_header("webhook-timestamp") < second.get_header("webhook-timestamp"));
    assert!(has_valid_signature(&signing, first) && has_valid_signature(&signing, second));
}
