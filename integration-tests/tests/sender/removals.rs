//! What subscribers receive when Purge, retention or Replay overtakes them.

use futures_util::future::join_all;
use hookproof_integration_tests::{Receiver, sender::*, wait_until, with_timeout};
use hookproof_proto::{
    error::get_reason,
    v1::{self, State, watch_deliveries_response::Event},
};
use tonic::{Code, Status};

/// Reads up to the checkpoint that ends the history, or up to an error. The cursors are cleared.
pub async fn read_history(
    sender: &SenderFixture,
    filter: Option<v1::DeliveryFilter>,
    after_cursor: &str,
) -> Result<Vec<v1::WatchDeliveriesResponse>, Status> {
    let request = v1::WatchDeliveriesRequest {
        filter,
        after_cursor: after_cursor.into(),
        live_only: false,
        report_caught_up: true,
    };
    let mut stream = sender.client.clone().watch_deliveries(request).await?.into_inner();
    let mut events = Vec::new();
    loop {
        let message = with_timeout("the next event", stream.message()).await?.unwrap();
        match message.event {
            Some(Event::Checkpoint(checkpoint)) if checkpoint.caught_up => return Ok(events),
            Some(Event::Checkpoint(_)) => {}
            _ => events.push(v1::WatchDeliveriesResponse { cursor: String::new(), ..message }),
        }
    }
}

/// Reads until the stream fails. Returns the number of outcomes and the error.
async fn read_until_error(mut stream: DeliveryStream) -> (usize, Status) {
    let mut outcome_count = 0;
    loop {
        match with_timeout("the stream to fail", stream.0.message()).await {
            Ok(message) => {
                let event = message.expect("the stream is open").event;
                outcome_count += usize::from(matches!(event, Some(Event::Outcome(_))));
            }
            Err(error) => return (outcome_count, error),
        }
    }
}

/// Adds a dead letter, which retention keeps. Returns its id and the cursor of its outcome.
async fn create_dead_letter(sender: &SenderFixture) -> (String, String) {
    let receiver = Receiver::with_status(400);
    let id = sender.enqueue(build_request(&receiver.url, build_policy(1, 1))).await;
    let mut stream = sender.watch_deliveries(filter_by_id(&id), "").await;
    (id, stream.read_until_outcomes(1).await.pop().unwrap().cursor)
}

#[tokio::test]
async fn cursor_from_before_a_purge_receives_the_purged_events_after_a_restart() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_statuses(&[500, 200]);
    let (_, cursor) = create_dead_letter(&sender).await;
    let build_labelled_request = |index: usize| v1::EnqueueRequest {
        event_id: format!("event-{index}"),
        labels: [("parity".into(), (index % 2).to_string())].into(),
        ..build_request(&receiver.url, build_policy(1, 2))
    };
    let ids = sender.enqueue_batch((0..200).map(build_labelled_request)).await;
    sender.watch_deliveries(None, &cursor).await.read_until_outcomes(200).await;
    let filters = [
        None,
        filter_by_id(&ids[3]),
        filter_by_event_id("event-5"),
        filter_by_label("parity", "1"),
    ];
    let read_all = async |sender: &SenderFixture| {
        let reads = filters.iter().map(|filter| read_history(sender, filter.clone(), &cursor));
        join_all(reads).await.into_iter().map(Result::unwrap).collect::<Vec<_>>()
    };
    let expected = read_all(&sender).await;
    assert_eq!(expected.iter().map(Vec::len).collect::<Vec<_>>(), [800, 4, 4, 400]);

    sender.purge_deliveries(filter_by_id(&ids[198])).await;
    sender.purge_deliveries(filter_by_label("parity", "1")).await;
    sender.purge_deliveries(filter_by_id(&ids[0])).await;
    sender.kill_and_restart().await;
    assert!(read_all(&sender).await == expected);
    assert!(read_history(&sender, filter_by_label("parity", "1"), "").await.unwrap().is_empty());

    // A cursor among the purged events resumes with the next of them.
    let mut stream = sender.watch_deliveries(None, &cursor).await;
    let events = stream.read_until_outcomes(100).await;
    let remainder = read_history(&sender, None, &events.last().unwrap().cursor).await.unwrap();
    assert!(remainder == expected[0][events.len()..]);
}

#[tokio::test]
async fn purge_of_more_than_a_removal_record_holds_expires_the_cursor() {
    let sender = SenderFixture::start().await;
    let (_, cursor) = create_dead_letter(&sender).await;
    let receiver = Receiver::with_status(200);
    let request =
        build_request(&format!("{}/{}", receiver.url, "p".repeat(4000)), build_policy(1, 1));
    sender.enqueue_batch(vec![request; 300]).await;
    sender.watch_deliveries(None, &cursor).await.read_until_outcomes(300).await;
    sender.purge_deliveries(filter_by_state(State::Delivered)).await;

    let error = read_history(&sender, None, &cursor).await.unwrap_err();
    assert_eq!(get_reason(&error).unwrap(), "CURSOR_EXPIRED");
    assert!(error.message().contains("delivery dlv_"), "{error}");
}

#[tokio::test]
async fn retention_expires_only_the_filtered_cursors_that_lose_an_event() {
    let sender = SenderFixture::with_flags(&["--retention", "1ms"]).await;
    let receiver = Receiver::with_status(200);
    let (dead_letter_id, cursor) = create_dead_letter(&sender).await;
    let request = build_request(&receiver.url, build_policy(1, 1));
    let id = sender.enqueue(v1::EnqueueRequest { event_id: "expired".into(), ..request }).await;
    wait_until("retention", async || sender.list_deliveries(None).await.len() == 1).await;

    for filter in [None, filter_by_id(&id), filter_by_event_id("expired")] {
        let error = read_history(&sender, filter, &cursor).await.unwrap_err();
        assert_eq!(error.code(), Code::OutOfRange);
        assert!(error.message().contains(&id), "{error}");
    }
    for filter in [filter_by_id(&dead_letter_id), filter_by_event_id("other")] {
        assert_eq!(read_history(&sender, filter, &cursor).await.unwrap(), []);
    }
}

#[tokio::test]
async fn slow_stream_filtered_by_id_fails_when_retention_overtakes_it() {
    const DELIVERY_COUNT: usize = 600;
    let sender = SenderFixture::with_flags(&["--retention", "1ms"]).await;
    let (receiver, release) = Receiver::with_barrier(|_| 200);
    // Large events fill the stream's flow-control window.
    let request =
        build_request(&format!("{}/{}", receiver.url, "p".repeat(4000)), build_policy(1, 1));
    let delivery_ids = sender.enqueue_batch(vec![request; DELIVERY_COUNT]).await;
    let filter = Some(v1::DeliveryFilter { delivery_ids, ..Default::default() });
    let request = v1::WatchDeliveriesRequest { filter, ..Default::default() };
    let stream = sender.process.connect().sender().watch_deliveries(request).await.unwrap();
    release.cancel();
    wait_until("retention", async || sender.list_deliveries(None).await.is_empty()).await;

    let (outcome_count, error) = read_until_error(DeliveryStream(stream.into_inner())).await;
    assert!(outcome_count < DELIVERY_COUNT);
    assert_eq!(get_reason(&error).unwrap(), "CURSOR_EXPIRED");
}

#[tokio::test]
async fn stream_of_a_purged_delivery_ends_after_its_outcome() {
    let sender = SenderFixture::start().await;
    let (id, _) = create_dead_letter(&sender).await;
    let stream = sender.watch_deliveries(filter_by_id(&id), "").await;
    sender.purge_deliveries(filter_by_id(&id)).await;
    let (outcome_count, error) = read_until_error(stream).await;
    assert_eq!((outcome_count, error.code()), (1, Code::NotFound));

    let delivery_ids = vec![create_dead_letter(&sender).await.0, id.clone()];
    let filter = Some(v1::DeliveryFilter { delivery_ids, ..Default::default() });
    let error = read_history(&sender, filter, "").await.unwrap_err();
    assert!(error.code() == Code::NotFound && error.message().contains(&id), "{error}");
}

#[tokio::test]
async fn await_delivery_returns_its_run_although_replay_or_purge_follows_at_once() {
    for is_purge in [false, true] {
        let sender = SenderFixture::start().await;
        let (receiver, release) = Receiver::with_barrier(|_| 400);
        let request = build_request(&receiver.url, build_policy(1, 1));
        let ids = sender.enqueue_batch(vec![request; 100]).await;
        let calls = join_all(ids.iter().map(|id| sender.wait_for_outcome(id)));
        let repeat_action = async || {
            let filter = filter_by_state(State::DeadLettered);
            loop {
                if is_purge {
                    sender.purge_deliveries(filter.clone()).await;
                } else {
                    sender.replay_deliveries(filter.clone(), "").await;
                }
            }
        };
        let end_runs = async {
            // These calls share the connection, so the earlier ones have been read once they return.
            for id in &ids {
                sender.get_delivery(id).await;
            }
            release.cancel();
            join_all((0..4).map(|_| repeat_action())).await
        };
        let deliveries = tokio::select! {
            biased;
            deliveries = calls => deliveries,
            _ = end_runs => unreachable!("the actions repeat forever"),
        };
        for delivery in deliveries {
            assert_eq!(
                (delivery.state(), list_statuses(&delivery)),
                (State::DeadLettered, vec![400])
            );
            assert_eq!((delivery.outcome.unwrap().run, delivery.replays.len()), (1, 0));
        }
    }
}
