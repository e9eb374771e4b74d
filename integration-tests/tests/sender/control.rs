//! RetryNow, Cancel, Replay and Purge.

use hookproof_integration_tests::{Receiver, RecordedRequest, sender::*};
use hookproof_proto::v1::{self, DeadLetterReason::*, State};

use tonic::Code;

use crate::assertions::{DELIVERED, assert_rejected, to_dead_letter};

#[tokio::test]
async fn retry_now_skips_only_the_delay_after_the_named_attempt_even_in_flight() {
    let sender = SenderFixture::start().await;
    let (receiver, barrier) = Receiver::with_barrier(RecordedRequest::parse_body_as_status);
    let id = sender
        .enqueue(v1::EnqueueRequest {
            payload: "500".into(),
            ..build_request(&receiver.url, build_policy(HOUR_MS, 3))
        })
        .await;
    receiver.wait_for_requests(1).await;
    assert_rejected(sender.retry_now(&id, 0).await, Code::FailedPrecondition, &["after_attempt"]);
    sender.retry_now(&id, 1).await.unwrap();
    barrier.cancel();
    assert!(sender.wait_for_attempt(&id, 2).await.hastened);
    sender.retry_now(&id, 1).await.unwrap();
    let scheduled = sender.get_delivery(&id).await;
    assert_eq!((scheduled.state(), scheduled.attempts.len()), (State::Scheduled, 2));
    sender.retry_now(&id, 0).await.unwrap();
    assert_eq!(get_outcome(&sender.wait_for_outcome(&id).await), to_dead_letter(Exhausted));
}

#[tokio::test]
async fn cancel_lets_an_in_flight_attempt_finish_and_keeps_its_success() {
    let sender = SenderFixture::start().await;
    let (receiver, barrier) = Receiver::with_barrier(RecordedRequest::parse_body_as_status);
    let build_request_for_status = |code: &'static str| v1::EnqueueRequest {
        payload: code.into(),
        ..build_request(&receiver.url, build_policy(1, 5))
    };
    let ids = sender.enqueue_batch(["200", "500"].map(build_request_for_status)).await;
    receiver.wait_for_requests(2).await;
    assert_eq!(sender.cancel_deliveries(filter_by_state(State::InFlight)).await, 2);
    barrier.cancel();
    assert_eq!(get_outcome(&sender.wait_for_outcome(&ids[0]).await), DELIVERED);
    let cancelled = sender.wait_for_outcome(&ids[1]).await;
    assert_eq!((cancelled.state(), list_statuses(&cancelled)), (State::Cancelled, vec![500]));
    assert_eq!(sender.cancel_deliveries(filter_by_id(&ids[0])).await, 0);
}

#[tokio::test]
async fn replay_restarts_the_policy_and_keeps_event_id_and_history() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_statuses(&[500, 500, 500, 200]);
    let id = sender.enqueue_and_wait(build_request(&receiver.url, build_policy(1, 2))).await.id;
    assert_eq!(sender.replay_deliveries(filter_by_state(State::DeadLettered), "").await, 1);
    let delivery = sender.wait_for_outcome(&id).await;
    assert_eq!(
        delivery.attempts.iter().map(|attempt| (attempt.number, attempt.run)).collect::<Vec<_>>(),
        [(1, 1), (2, 1), (3, 2), (4, 2)]
    );
    assert_eq!(
        delivery.outcome.map(|outcome| (outcome.state(), outcome.attempts, outcome.run)),
        Some((State::Delivered, 2, 2))
    );
    assert_eq!(
        (&delivery.replays[0].operator[..], &delivery.replays[0].reason[..]),
        ("on-call", "fixed")
    );
    assert!(
        receiver
            .list_requests()
            .iter()
            .all(|request| request.get_event_id() == delivery.event_id && request.body == "{}")
    );

    let by_event = filter_by_event_id(&delivery.event_id);
    assert_eq!(
        sender.replay_deliveries(by_event, "").await,
        0,
        "without delivery ids or states, Replay matches only dead letters"
    );
    assert_eq!(sender.replay_deliveries(filter_by_id(&id), "").await, 1);
}

#[tokio::test]
async fn bulk_replay_with_a_request_id_is_idempotent_across_a_restart() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(400);
    sender.enqueue_batch(vec![build_request(&receiver.url, build_policy(1, 1)); 700]).await;
    let mut watch = sender.watch_deliveries(None, "").await;
    watch.read_until_outcomes(700).await;
    assert_eq!(
        sender.replay_deliveries(filter_by_state(State::DeadLettered), "incident-1").await,
        700
    );
    watch.read_until_outcomes(700).await;
    sender.kill_and_restart().await;
    assert_eq!(
        sender.replay_deliveries(filter_by_state(State::DeadLettered), "incident-1").await,
        700
    );
    assert!(sender.list_deliveries(None).await.iter().all(|delivery| delivery.replays.len() == 1));
}

#[tokio::test]
async fn purge_deletes_only_ended_deliveries_and_releases_their_event_ids() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_statuses(&[500]);
    let request = v1::EnqueueRequest {
        event_id: "one".into(),
        ..build_request(&receiver.url, build_policy(1, 1))
    };
    let ended_id = sender.enqueue_and_wait(request.clone()).await.id;
    let pending_id = sender.enqueue(build_request(&receiver.url, build_policy(HOUR_MS, 2))).await;
    assert_eq!(
        sender
            .purge_deliveries(Some(v1::DeliveryFilter {
                url_prefix: "http".into(),
                ..Default::default()
            }))
            .await,
        1
    );
    let get_request =
        v1::GetDeliveryRequest { delivery_id: ended_id.clone(), include_payload: true };
    assert_rejected(sender.client.get_delivery(get_request).await, Code::NotFound, &[&ended_id]);
    assert_eq!(sender.watch_deliveries(None, "").await.read_event().await.delivery_id, pending_id);
    assert_ne!(sender.enqueue(request).await, ended_id);
}

#[tokio::test]
async fn empty_filter_and_replay_without_a_reason_are_rejected() {
    let mut sender = SenderFixture::start().await;
    let client = &mut sender.client;
    assert_rejected(
        client.cancel(v1::CancelRequest { filter: None }).await,
        Code::InvalidArgument,
        &["filter"],
    );
    assert_rejected(
        client.purge(v1::PurgeRequest { filter: Some(v1::DeliveryFilter::default()) }).await,
        Code::InvalidArgument,
        &["filter"],
    );
    let replay = v1::ReplayRequest {
        filter: filter_by_id("x"),
        operator: "on-call".into(),
        ..Default::default()
    };
    assert_rejected(client.replay(replay).await, Code::InvalidArgument, &["reason"]);
}
