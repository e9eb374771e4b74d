//! BackfillEndpoint: which events an endpoint missed, and that it gets each only once.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use hookproof_integration_tests::{
    Receiver, SECRET, build_response, build_signing, has_valid_signature, sender::*,
};
use hookproof_proto::v1::{self, BackfillEndpointResponse as Counts};
use tonic::Code;

use crate::{
    assertions::assert_rejected,
    endpoints::{build_endpoint, publish_events},
    published_events::{build_event, build_subscribed_endpoint, publish_and_wait},
};

/// Waits until every delivery has ended, and returns the event id of each request to `receiver`.
async fn list_received_ids(sender: &SenderFixture, receiver: &Receiver) -> Vec<String> {
    for delivery in sender.list_deliveries(None).await {
        sender.wait_for_outcome(&delivery.id).await;
    }
    receiver.list_requests().iter().map(|request| request.get_event_id().into()).collect()
}

#[tokio::test]
async fn new_or_widened_endpoint_gets_what_it_missed_in_order() {
    let sender = SenderFixture::start().await;
    let (early, late) = (Receiver::with_status(200), Receiver::with_status(200));
    sender.put_endpoint(build_subscribed_endpoint("early", &early.url, "a.x")).await.unwrap();
    for (event_id, event_type) in
        [("old", "a.x"), ("1", "a.x"), ("2", "a.y"), ("3", "b"), ("4", "a.x")]
    {
        let request =
            v1::PublishRequest { ordering_key: "key".into(), ..build_event(event_id, event_type) };
        publish_and_wait(&sender, request).await;
    }
    sender
        .publish_event(v1::PublishRequest {
            tenant: "other".into(),
            ..build_event("foreign", "a.x")
        })
        .await;
    let signing = build_signing("stripe", SECRET);
    let endpoint = v1::Endpoint {
        signing: Some(signing.clone()),
        ..build_subscribed_endpoint("late", &late.url, "a.*")
    };
    sender.put_endpoint(endpoint).await.unwrap();

    let published_after = sender.get_event("acme", "old").await.unwrap().publish_time;
    let request =
        v1::BackfillEndpointRequest { published_after, ..build_backfill_request("acme", "late") };
    for created in [3, 0] {
        let response = sender.endpoints.clone().backfill_endpoint(request.clone()).await;
        assert_eq!(response.unwrap().into_inner(), Counts { created, ..Counts::default() });
    }
    assert_eq!(list_received_ids(&sender, &late).await, ["1", "2", "4"]);
    for request in late.list_requests() {
        assert!(request.body == build_event(request.get_event_id(), "").payload);
        assert!(has_valid_signature(&signing, &request));
    }
    let recipients = sender.get_event("acme", "1").await.unwrap().recipients;
    let summary =
        recipients.iter().map(|recipient| (&*recipient.endpoint_id, recipient.backfilled));
    assert_eq!(Vec::from_iter(summary), [("early", false), ("late", true)]);

    sender.put_endpoint(build_endpoint("early", &early.url)).await.unwrap();
    assert_eq!(sender.backfill_endpoint("acme", "early").await.unwrap().created, 2);
    assert_eq!(list_received_ids(&sender, &early).await, ["old", "1", "4", "2", "3"]);
}

#[tokio::test]
async fn disabled_or_recreated_endpoint_gets_only_what_was_never_attempted() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::new(async |request| {
        build_response(if request.get_event_id() == "rejected" { 400 } else { 200 })
    });
    let endpoint = build_endpoint("billing", &receiver.url);
    sender.put_endpoint(endpoint.clone()).await.unwrap();
    for event_id in ["delivered", "rejected"] {
        publish_and_wait(&sender, build_event(event_id, "a")).await;
    }
    sender.put_endpoint(v1::Endpoint { disabled: true, ..endpoint.clone() }).await.unwrap();
    publish_and_wait(&sender, build_event("disabled", "a")).await;
    let result = sender.backfill_endpoint("acme", "billing").await;
    assert_rejected(result, Code::FailedPrecondition, &["billing", "enable it"]);

    // The first attempt uses up the rate limit, so the next two deliveries stay pending.
    sender
        .put_endpoint(v1::Endpoint { rate_limit: Some(0.0001), ..endpoint.clone() })
        .await
        .unwrap();
    publish_and_wait(&sender, build_event("limited", "a")).await;
    for event_id in ["cancelled", "deleted"] {
        sender.publish_event(build_event(event_id, "a")).await;
    }
    assert_eq!(sender.cancel_deliveries(filter_by_event_id("cancelled")).await, 1);
    let request = v1::DeleteEndpointRequest { tenant: "acme".into(), id: "billing".into() };
    sender.endpoints.clone().delete_endpoint(request).await.unwrap();
    assert_rejected(
        sender.backfill_endpoint("acme", "billing").await,
        Code::NotFound,
        &["billing"],
    );
    sender.publish_event(build_event("absent", "a")).await;
    sender.put_endpoint(endpoint).await.unwrap();

    let skipped = Counts { skipped_dead_letters: 1, ..Counts::default() };
    for expected in [Counts { created: 1, replayed: 2, ..skipped }, skipped] {
        assert_eq!(sender.backfill_endpoint("acme", "billing").await.unwrap(), expected);
    }
    let mut received = list_received_ids(&sender, &receiver).await;
    received[3..].sort();
    assert_eq!(received, ["delivered", "rejected", "limited", "absent", "deleted", "disabled"]);
    // No dead letter remains through which Replay could send a backfilled event again.
    assert_eq!(sender.replay_deliveries(filter_by_label("tenant", "acme"), "").await, 1);
}

#[tokio::test]
async fn purged_delivery_is_not_sent_again_and_the_payload_outlives_the_first_delivery() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    sender.put_endpoint(build_endpoint("early", &receiver.url)).await.unwrap();
    let request = build_event("shared", "a");
    publish_and_wait(&sender, request.clone()).await;
    for (added, purged) in [("second", "early"), ("third", "second")] {
        sender.put_endpoint(build_endpoint(added, &receiver.url)).await.unwrap();
        assert_eq!(sender.backfill_endpoint("acme", added).await.unwrap().created, 1);
        list_received_ids(&sender, &receiver).await;
        assert_eq!(sender.purge_deliveries(filter_by_label("endpoint", purged)).await, 1);
        assert_eq!(sender.backfill_endpoint("acme", purged).await.unwrap(), Counts::default());
    }
    assert!(sender.get_event("acme", "shared").await.unwrap().payload == request.payload);
    assert_eq!(sender.purge_deliveries(filter_by_label("endpoint", "third")).await, 1);
    assert_eq!(sender.backfill_endpoint("acme", "third").await.unwrap(), Counts::default());
    assert_eq!((receiver.list_requests().len(), sender.list_events("acme").await.len()), (3, 0));
}

#[tokio::test]
async fn concurrent_and_killed_backfills_create_one_delivery_for_each_event() {
    const EVENT_COUNT: usize = 600;
    let mut sender = SenderFixture::start().await;
    publish_events(&sender, EVENT_COUNT).await;
    let receiver = Receiver::with_status(200);
    let endpoint =
        v1::Endpoint { rate_limit: Some(0.0001), ..build_endpoint("late", &receiver.url) };
    sender.put_endpoint(endpoint).await.unwrap();

    let mut stream = sender.watch_deliveries(None, "").await;
    let calls = [(); 2].map(|()| {
        let mut client = sender.endpoints.clone();
        tokio::spawn(async move {
            client.backfill_endpoint(build_backfill_request("acme", "late")).await
        })
    });
    stream.read_event().await;
    sender.kill_and_restart().await;
    join_all(calls).await;
    let created_before_kill = sender.list_deliveries(None).await.len();
    let responses = join_all([(); 3].map(|()| sender.backfill_endpoint("acme", "late"))).await;
    let created: u64 = responses.into_iter().map(|response| response.unwrap().created).sum();
    assert_eq!(created_before_kill + created as usize, EVENT_COUNT);
    let deliveries = sender.list_deliveries(None).await;
    let event_ids: BTreeSet<_> = deliveries.iter().map(|delivery| &delivery.event_id).collect();
    assert_eq!((deliveries.len(), event_ids.len()), (EVENT_COUNT, EVENT_COUNT));
}

#[tokio::test]
async fn events_that_the_scheme_cannot_sign_are_counted_and_skipped() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    sender
        .publish_event(v1::PublishRequest { payload: "{}".into(), ..build_event("dotted.id", "a") })
        .await;
    sender
        .publish_event(v1::PublishRequest { payload: "[]".into(), ..build_event("array", "a") })
        .await;
    for (scheme, expected_id) in [("standard-webhooks", "array"), ("mailgun", "dotted.id")] {
        let signing = Some(build_signing(scheme, SECRET));
        sender
            .put_endpoint(v1::Endpoint { signing, ..build_endpoint(scheme, &receiver.url) })
            .await
            .unwrap();
        let expected = Counts { created: 1, skipped_unsignable: 1, ..Counts::default() };
        assert_eq!(sender.backfill_endpoint("acme", scheme).await.unwrap(), expected);
        let deliveries = sender.list_deliveries(filter_by_label("endpoint", scheme)).await;
        assert_eq!(deliveries[0].event_id, expected_id);
    }
    let request = v1::BackfillEndpointRequest {
        published_after: None,
        ..build_backfill_request("acme", "mailgun")
    };
    let result = sender.endpoints.clone().backfill_endpoint(request).await;
    assert_rejected(result, Code::InvalidArgument, &["published_after", "required"]);
}
