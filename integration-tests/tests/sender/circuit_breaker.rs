//! An open circuit breaker holds only the events that the receiver rejects.

use futures_util::future::join_all;
use hookproof_integration_tests::{Receiver, build_response, sender::*};
use hookproof_proto::v1;

use crate::{
    assertions::DELIVERED,
    endpoints::{build_endpoint, build_publish_request},
};

/// Publishes events whose payload is the status that the receiver returns.
async fn publish_statuses(
    sender: &SenderFixture,
    event_type: &str,
    status: &'static str,
    count: usize,
) -> Vec<String> {
    let request =
        v1::PublishRequest { payload: status.into(), ..build_publish_request(event_type) };
    let responses = join_all((0..count).map(|_| sender.publish_event(request.clone()))).await;
    responses.into_iter().flat_map(|response| response.delivery_ids).collect()
}

/// Creates an endpoint whose probes are `delay_ms` apart, up to a minute, and opens its breaker.
async fn open_breaker(sender: &SenderFixture, delay_ms: u64) -> Receiver {
    let receiver =
        Receiver::new(|request| async move { build_response(request.parse_body_as_status()) });
    let policy = Some(build_policy(delay_ms, 100));
    sender
        .put_endpoint(v1::Endpoint { policy, ..build_endpoint("a", &receiver.url) })
        .await
        .unwrap();
    for id in publish_statuses(sender, "report.ready", "500", 5).await {
        sender.wait_for_attempt(&id, 1).await;
    }
    receiver
}

#[tokio::test]
async fn other_event_types_pass_a_held_backlog_across_a_restart() {
    let mut sender = SenderFixture::start().await;
    let receiver = open_breaker(&sender, HOUR_MS).await;
    publish_statuses(&sender, "report.ready", "500", 200).await;
    for _ in 0..2 {
        publish_statuses(&sender, "export.ready", "500", 10).await;
        for id in publish_statuses(&sender, "payment.succeeded", "200", 30).await {
            assert_eq!(list_statuses(&sender.wait_for_outcome(&id).await), [200]);
        }
        sender.kill_and_restart().await;
    }
    let requests = receiver.list_requests();
    let failure_count = requests.iter().filter(|request| request.body == "500").count();
    // One export tests its type. A slow machine can add a repeat of that, and a probe each minute.
    assert!((6..=9).contains(&failure_count), "{failure_count}");
}

#[tokio::test]
async fn an_ordered_event_passes_although_it_joins_the_queue_behind_the_scan() {
    let sender = SenderFixture::start().await;
    let _receiver = open_breaker(&sender, HOUR_MS).await;
    let build_ordered_request = |event_type, payload: &'static str| v1::PublishRequest {
        payload: payload.into(),
        ordering_key: "order-1".into(),
        ..build_publish_request(event_type)
    };
    let held = sender.publish_event(build_ordered_request("report.ready", "500")).await;
    let next = sender.publish_event(build_ordered_request("payment.succeeded", "200")).await;
    publish_statuses(&sender, "report.ready", "500", 3).await;
    sender.cancel_deliveries(filter_by_id(&held.delivery_ids[0])).await;
    let delivery = sender.wait_for_outcome(&next.delivery_ids[0]).await;
    assert_eq!(get_outcome(&delivery), DELIVERED);
    let health = sender.get_endpoint_health("acme", "a").await;
    assert_eq!(health.breaker(), v1::endpoint_health::BreakerState::PartlyOpen);
}

#[tokio::test]
async fn a_new_event_of_the_held_type_becomes_a_probe_before_the_backlog() {
    let sender = SenderFixture::start().await;
    let _receiver = open_breaker(&sender, 1000).await;
    // Probing these in order would take longer than the test's timeout.
    publish_statuses(&sender, "report.ready", "500", 200).await;
    let id = publish_statuses(&sender, "report.ready", "200", 1).await.remove(0);
    assert_eq!(list_statuses(&sender.wait_for_outcome(&id).await), [200]);
}
