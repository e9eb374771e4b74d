//! WatchDeliveries, and retention's effect on it.

use hookproof_integration_tests::{Receiver, sender::*, wait_until, with_timeout};
use hookproof_proto::v1::{self, State, watch_deliveries_response::Event};
use tonic::Code;

use crate::assertions::assert_rejected;

#[tokio::test]
async fn live_late_and_resumed_subscribers_receive_the_same_events() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_statuses(&[500, 200]);
    let mut live = sender.watch_deliveries(None, "").await;
    let build_numbered_request = |index: usize| v1::EnqueueRequest {
        labels: [("n".into(), (index % 1000).to_string())].into(),
        ..build_request(&receiver.url, build_policy(1, 2))
    };
    let ids = sender.enqueue_batch((0..2200).map(build_numbered_request)).await;
    let all_events = live.read_until_outcomes(2200).await;
    assert_eq!(all_events.len(), 4 * 2200);
    sender.kill_and_restart().await;

    assert!(sender.watch_deliveries(None, "").await.read_until_outcomes(2200).await == all_events);
    let earlier_outcome_count = all_events[..=5000]
        .iter()
        .filter(|event| matches!(event.event, Some(Event::Outcome(_))))
        .count();
    assert!(
        sender
            .watch_deliveries(None, &all_events[5000].cursor)
            .await
            .read_until_outcomes(2200 - earlier_outcome_count)
            .await
            == all_events[5001..]
    );
    let select_events = |delivery_ids: &[&String]| {
        all_events
            .iter()
            .filter(|event| delivery_ids.contains(&&event.delivery_id))
            .cloned()
            .collect::<Vec<_>>()
    };
    let delivery_events = select_events(&[&ids[7]]);
    assert_eq!(
        sender
            .watch_deliveries(filter_by_id(&ids[7]), &delivery_events[0].cursor)
            .await
            .read_until_outcomes(1)
            .await,
        delivery_events[1..]
    );
    let by_event =
        v1::DeliveryFilter { event_id: delivery_events[0].event_id.clone(), ..Default::default() };
    assert_eq!(
        sender.watch_deliveries(Some(by_event), "").await.read_until_outcomes(1).await,
        delivery_events
    );
    assert_eq!(
        sender.watch_deliveries(filter_by_label("n", "7"), "").await.read_until_outcomes(3).await,
        select_events(&[&ids[7], &ids[1007], &ids[2007]])
    );
}

#[tokio::test]
async fn live_only_skips_history_and_an_idle_filter_gets_checkpoints() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    sender.enqueue_and_wait(build_request(&receiver.url, build_policy(1, 1))).await;
    let live = v1::WatchDeliveriesRequest { live_only: true, ..Default::default() };
    let mut live = DeliveryStream(sender.client.watch_deliveries(live).await.unwrap().into_inner());
    let mut idle_stream = sender.watch_deliveries(filter_by_label("never", "used"), "").await;
    let id = sender.enqueue(build_request(&receiver.url, build_policy(1, 1))).await;
    assert_eq!(live.read_event().await.delivery_id, id);
    let checkpoint = with_timeout("a checkpoint", idle_stream.0.message()).await.unwrap().unwrap();
    assert!(matches!(checkpoint.event, Some(Event::Checkpoint(_))));
    sender.watch_deliveries(None, &checkpoint.cursor).await;
}

#[tokio::test]
async fn malformed_or_foreign_cursor_is_rejected() {
    let mut sender = SenderFixture::start().await;
    let other_sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    other_sender.enqueue(build_request(&receiver.url, build_policy(1, 1))).await;
    sender.enqueue_and_wait(build_request(&receiver.url, build_policy(1, 1))).await;
    let build_watch_request =
        |cursor: String| v1::WatchDeliveriesRequest { after_cursor: cursor, ..Default::default() };
    let foreign_cursor = other_sender.watch_deliveries(None, "").await.read_event().await.cursor;
    assert_rejected(
        sender.client.watch_deliveries(build_watch_request(foreign_cursor)).await,
        Code::OutOfRange,
        &["another store"],
    );
    assert_rejected(
        sender.client.watch_deliveries(build_watch_request("soon".into())).await,
        Code::InvalidArgument,
        &["after_cursor", "soon"],
    );
    let by_state = v1::WatchDeliveriesRequest {
        filter: filter_by_state(State::Delivered),
        ..Default::default()
    };
    assert_rejected(
        sender.client.watch_deliveries(by_state).await,
        Code::InvalidArgument,
        &["filter.states"],
    );
}

#[tokio::test]
async fn retention_deletes_delivered_deliveries_keeps_dead_letters_and_expires_cursors() {
    let mut sender = SenderFixture::with_flags(&["--retention", "300ms"]).await;
    let accepting = Receiver::with_status(200);
    let rejecting = Receiver::with_status(400);
    let dead_letter_id =
        sender.enqueue_and_wait(build_request(&rejecting.url, build_policy(1, 1))).await.id;
    let old_cursor = sender.watch_deliveries(None, "").await.read_event().await.cursor;
    sender.enqueue(build_request(&accepting.url, build_policy(1, 1))).await;
    wait_until("retention", async || sender.list_deliveries(None).await.len() <= 1).await;

    let resume = v1::WatchDeliveriesRequest { after_cursor: old_cursor, ..Default::default() };
    assert_rejected(sender.client.watch_deliveries(resume).await, Code::OutOfRange, &["retention"]);
    let first = sender.watch_deliveries(None, "").await.read_event().await;
    assert_eq!(
        sender.watch_deliveries(None, &first.cursor).await.read_until_outcomes(1).await[1]
            .delivery_id,
        dead_letter_id
    );
}
