//! Per-endpoint rate and concurrency limits, backpressure, and disabling.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use futures_util::future::join_all;
use hookproof_integration_tests::{Receiver, from_millis, sender::*};
use hookproof_proto::v1::{self, DeadLetterReason::*, State};

use crate::{
    assertions::{DELIVERED, to_dead_letter},
    endpoints::{build_endpoint, build_publish_request, publish_events},
};

#[tokio::test]
async fn rate_limit_and_max_in_flight_are_enforced() {
    let sender = SenderFixture::start().await;
    let (receiver, peak_in_flight) = Receiver::with_latency(Duration::from_millis(20));
    sender
        .put_endpoint(v1::Endpoint { max_in_flight: Some(3), ..build_endpoint("a", &receiver.url) })
        .await
        .unwrap();
    join_all(publish_events(&sender, 30).await.iter().map(|id| sender.wait_for_outcome(id))).await;
    assert!((1..=3).contains(&peak_in_flight.load(SeqCst)));

    sender
        .put_endpoint(v1::Endpoint { rate_limit: Some(20.0), ..build_endpoint("a", &receiver.url) })
        .await
        .unwrap();
    let started_at = std::time::Instant::now();
    publish_events(&sender, 11).await;
    assert!(
        receiver.wait_for_requests(41).await[40].received_at
            >= started_at + Duration::from_millis(500)
    );
}

#[tokio::test]
async fn retry_after_delays_the_endpoints_other_deliveries() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::new(|request| async move {
        let status = if request.get_event_id() == "first" { 429 } else { 200 };
        http::Response::builder()
            .status(status)
            .header("retry-after", "1")
            .body(String::new())
            .unwrap()
    });
    sender.put_endpoint(build_endpoint("a", &receiver.url)).await.unwrap();
    let first = sender
        .publish_event(v1::PublishRequest {
            event_id: "first".into(),
            ..build_publish_request("a")
        })
        .await;
    sender.wait_for_attempt(&first.delivery_ids[0], 1).await;
    let delayed = sender.wait_for_outcome(&publish_events(&sender, 1).await[0]).await;
    let requests = receiver.list_requests();
    assert!(
        requests[1].received_at >= requests[0].received_at + Duration::from_secs(1)
            && delayed.attempts.len() == 1
    );
}

#[tokio::test]
async fn consecutive_failures_limit_the_endpoint_to_spaced_probe_attempts() {
    let sender = SenderFixture::start().await;
    let (receiver, status) = Receiver::with_mutable_status(500);
    sender
        .put_endpoint(v1::Endpoint {
            policy: Some(build_policy(500, 100)),
            ..build_endpoint("a", &receiver.url)
        })
        .await
        .unwrap();
    for id in publish_events(&sender, 5).await {
        sender.wait_for_attempt(&id, 1).await;
    }
    let waiting_ids = publish_events(&sender, 40).await;
    let requests = receiver.wait_for_requests(receiver.list_requests().len() + 3).await;
    let [.., previous, latest] = &requests[..] else { unreachable!() };
    assert!(
        latest.received_at >= previous.received_at + Duration::from_millis(500),
        "probe attempts must be at least one retry delay apart"
    );
    status.store(200, SeqCst);
    let deliveries = join_all(waiting_ids.iter().map(|id| sender.wait_for_outcome(id))).await;
    assert!(deliveries.iter().all(|delivery| get_outcome(delivery) == DELIVERED));
    assert!(deliveries.iter().filter(|delivery| delivery.attempts.len() == 1).count() >= 30);
}

#[tokio::test]
async fn status_410_disables_the_endpoint_and_replay_recovers_its_dead_letters() {
    let sender = SenderFixture::start().await;
    let (receiver, status) = Receiver::with_mutable_status(500);
    sender.put_endpoint(build_endpoint("a", &receiver.url)).await.unwrap();
    let mut ids = publish_events(&sender, 1).await;
    sender.wait_for_attempt(&ids[0], 1).await;
    status.store(410, SeqCst);
    for _ in 0..2 {
        ids.extend(publish_events(&sender, 1).await);
        for id in &ids {
            assert_eq!(
                get_outcome(&sender.wait_for_outcome(id).await),
                to_dead_letter(EndpointDisabled)
            );
        }
    }
    let disabled = sender.get_endpoint("acme", "a").await.unwrap();
    assert!(
        disabled.disabled
            && disabled.disabled_reason.contains("410")
            && receiver.list_requests().len() == 2
    );

    status.store(200, SeqCst);
    sender.put_endpoint(v1::Endpoint { disabled: false, ..disabled }).await.unwrap();
    assert_eq!(sender.replay_deliveries(filter_by_label("endpoint", "a"), "").await, 3);
    for id in &ids {
        assert_eq!(get_outcome(&sender.wait_for_outcome(id).await), DELIVERED);
    }
}

#[tokio::test]
async fn disable_after_disables_a_failing_endpoint_and_delete_cancels_deliveries() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(500);
    sender
        .put_endpoint(v1::Endpoint {
            disable_after: from_millis(50),
            policy: Some(build_policy(20, 1000)),
            ..build_endpoint("a", &receiver.url)
        })
        .await
        .unwrap();
    sender.put_endpoint(build_endpoint("b", &receiver.url)).await.unwrap();
    let ids = publish_events(&sender, 1).await;
    assert_eq!(
        get_outcome(&sender.wait_for_outcome(&ids[0]).await),
        to_dead_letter(EndpointDisabled)
    );
    sender.wait_for_attempt(&ids[1], 1).await;
    sender
        .endpoints
        .delete_endpoint(v1::DeleteEndpointRequest { tenant: "acme".into(), id: "b".into() })
        .await
        .unwrap();
    assert_eq!(sender.get_delivery(&ids[1]).await.state(), State::Cancelled);
}

#[tokio::test]
async fn endpoint_update_discards_the_old_rate_limit_and_responses_from_the_old_url() {
    let sender = SenderFixture::start().await;
    let new_receiver = Receiver::with_status(200);
    let (old_receiver, barrier) = Receiver::with_barrier(|_| 410);
    sender
        .put_endpoint(v1::Endpoint {
            rate_limit: Some(1e-5),
            ..build_endpoint("a", &old_receiver.url)
        })
        .await
        .unwrap();
    let ids = publish_events(&sender, 2).await;
    sender.put_endpoint(build_endpoint("a", &old_receiver.url)).await.unwrap();
    old_receiver.wait_for_requests(2).await;
    sender.put_endpoint(build_endpoint("a", &new_receiver.url)).await.unwrap();
    barrier.cancel();
    assert_eq!(get_outcome(&sender.wait_for_outcome(&ids[0]).await), to_dead_letter(NotRetryable));
    assert_eq!(
        get_outcome(&sender.wait_for_outcome(&publish_events(&sender, 1).await[0]).await),
        DELIVERED
    );
}
