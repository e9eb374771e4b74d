//! Delivery order under an `ordering_key`.

use hookproof_integration_tests::{Receiver, build_response, sender::*};
use hookproof_proto::v1::{self, State};

/// Responds to the first attempt with the status in the body, and to later attempts with 200.
fn start_receiver() -> Receiver {
    Receiver::new(|request| async move {
        let is_retry = request.get_attempt_number() > 1;
        build_response(if is_retry { 200 } else { request.parse_body_as_status() })
    })
}

fn build_ordered_request(
    receiver: &Receiver,
    key: &str,
    event_id: &str,
    status: &'static str,
) -> v1::EnqueueRequest {
    v1::EnqueueRequest {
        ordering_key: key.into(),
        event_id: event_id.into(),
        payload: status.into(),
        ..build_request(&receiver.url, build_policy(HOUR_MS, 3))
    }
}

fn list_received_event_ids(receiver: &Receiver) -> Vec<String> {
    receiver.list_requests().iter().map(|request| request.get_event_id().to_owned()).collect()
}

#[tokio::test]
async fn ordering_key_survives_retries_restart_and_dead_letters_without_blocking_other_keys() {
    let mut sender = SenderFixture::start().await;
    let receiver = start_receiver();
    let events = [("retried", "500"), ("dead", "400"), ("cancelled", "200"), ("last", "200")];
    let ids = sender
        .enqueue_batch(
            events
                .map(|(event_id, status)| build_ordered_request(&receiver, "a", event_id, status)),
        )
        .await;
    sender.wait_for_attempt(&ids[0], 1).await;
    sender.enqueue_and_wait(build_ordered_request(&receiver, "b", "other", "200")).await;
    assert_eq!(sender.cancel_deliveries(filter_by_id(&ids[2])).await, 1);
    assert_eq!(sender.purge_deliveries(filter_by_id(&ids[2])).await, 1);
    sender.kill_and_restart().await;
    sender.retry_now(&ids[0], 1).await.unwrap();
    assert_eq!(sender.wait_for_outcome(&ids[3]).await.state(), State::Delivered);
    assert_eq!(list_received_event_ids(&receiver), ["retried", "other", "retried", "dead", "last"]);
}

#[tokio::test]
async fn replay_is_appended_to_its_ordering_group() {
    let sender = SenderFixture::start().await;
    let receiver = start_receiver();
    let ids = sender
        .enqueue_batch([
            build_ordered_request(&receiver, "a", "dead", "400"),
            build_ordered_request(&receiver, "a", "waiting", "500"),
        ])
        .await;
    sender.wait_for_attempt(&ids[1], 1).await;
    sender.replay_deliveries(filter_by_id(&ids[0]), "").await;
    sender.retry_now(&ids[1], 1).await.unwrap();
    sender.wait_for_outcome(&ids[0]).await;
    assert_eq!(list_received_event_ids(&receiver), ["dead", "waiting", "waiting", "dead"]);
}
