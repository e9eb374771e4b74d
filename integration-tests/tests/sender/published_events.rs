//! Published events: listing, retention, Purge, backups and repair.

use std::fs;

use futures_util::future::join_all;
use hookproof_integration_tests::{
    Receiver, load_generator::generate_payload, sender::*, wait_until,
};
use hookproof_proto::v1;
use tonic::Code;

use crate::{
    assertions::assert_rejected,
    endpoints::{build_endpoint, build_publish_request},
    store::create_backup,
};

/// The payload is different for each `event_id`, and cannot be compressed.
pub fn build_event(event_id: &str, event_type: &str) -> v1::PublishRequest {
    v1::PublishRequest {
        event_id: event_id.into(),
        payload: generate_payload(event_id, 300),
        ..build_publish_request(event_type)
    }
}

pub fn build_subscribed_endpoint(id: &str, url: &str, event_type: &str) -> v1::Endpoint {
    v1::Endpoint { event_types: vec![event_type.into()], ..build_endpoint(id, url) }
}

pub async fn publish_and_wait(sender: &SenderFixture, request: v1::PublishRequest) -> Vec<String> {
    let ids = sender.publish_event(request).await.delivery_ids;
    join_all(ids.iter().map(|id| sender.wait_for_outcome(id))).await;
    ids
}

async fn list_event_ids(sender: &SenderFixture) -> Vec<String> {
    sender.list_events("acme").await.into_iter().map(|event| event.event_id).collect()
}

#[tokio::test]
async fn events_are_stored_with_their_endpoints_whether_or_not_they_match() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    for id in ["billing", "audit"] {
        sender
            .put_endpoint(build_subscribed_endpoint(id, &receiver.url, "invoice.*"))
            .await
            .unwrap();
    }
    let matched = v1::PublishRequest {
        ordering_key: "key".into(),
        labels: [("team".into(), "a".into())].into(),
        ..build_event("matched", "invoice.paid")
    };
    let unmatched = build_event("unmatched", "user.created");
    let empty = v1::PublishRequest { payload: "".into(), ..build_event("empty", "user.created") };
    let ids = sender.publish_event(matched.clone()).await.delivery_ids;
    sender.publish_event(unmatched.clone()).await;
    sender.publish_event(empty.clone()).await;
    sender
        .publish_event(v1::PublishRequest { tenant: "acme2".into(), ..build_event("foreign", "a") })
        .await;
    sender.kill_and_restart().await;

    let listed = sender.list_events("acme").await;
    assert_eq!(listed.len(), 3);
    for (listed, request) in listed.into_iter().zip([matched, unmatched, empty]) {
        let recipients = ["audit", "billing"].into_iter().zip(&ids).map(|(endpoint_id, id)| {
            v1::EventRecipient {
                endpoint_id: endpoint_id.into(),
                delivery_id: id.clone(),
                backfilled: false,
            }
        });
        let v1::PublishRequest { tenant, event_type, event_id, payload, ordering_key, labels } =
            request.clone();
        let expected = v1::PublishedEvent {
            recipients: recipients.filter(|_| event_id == "matched").collect(),
            publish_time: listed.publish_time,
            payload_size: payload.len() as u64,
            payload: "".into(),
            tenant,
            event_id,
            event_type,
            labels,
            ordering_key,
        };
        assert_eq!(listed, expected);
        let fetched = sender.get_event("acme", &request.event_id).await.unwrap();
        assert_eq!(fetched, v1::PublishedEvent { payload, ..expected });

        assert!(sender.publish_event(request.clone()).await.duplicate);
        let changed = v1::PublishRequest { payload: "changed".into(), ..request };
        assert_rejected(sender.endpoints.publish(changed).await, Code::AlreadyExists, &["payload"]);
    }
    assert_eq!(list_event_ids(&sender).await, ["matched", "unmatched", "empty"]);
    assert_rejected(sender.get_event("acme", "foreign").await, Code::NotFound, &["foreign"]);
    assert_rejected(sender.get_event("acme2", "matched").await, Code::NotFound, &["acme2"]);
}

#[tokio::test]
async fn events_are_listed_by_type_and_time_in_pages() {
    let sender = SenderFixture::start().await;
    let types = ["invoice.paid", "invoice.line.added", "invoices.paid", "user.created"];
    join_all(
        (0..200)
            .map(|index| sender.publish_event(build_event(&index.to_string(), types[index % 4]))),
    )
    .await;
    let all = sender.list_events("acme").await;
    let get_time =
        |event: &v1::PublishedEvent| event.publish_time.map(|time| (time.seconds, time.nanos));
    assert_eq!(all.len(), 200);
    assert!(all.is_sorted_by_key(get_time));

    let request = v1::ListEventsRequest {
        tenant: "acme".into(),
        event_types: vec!["invoice.*".into(), "user.created".into()],
        published_after: all[20].publish_time,
        published_before: all[180].publish_time,
        page_size: 7,
        page_token: String::new(),
    };
    let list_page = async |request| sender.endpoints.clone().list_events(request).await;
    let (mut listed, mut page_token) = (Vec::new(), String::new());
    loop {
        let page = list_page(v1::ListEventsRequest { page_token, ..request.clone() }).await;
        let page = page.unwrap().into_inner();
        let page_size = page.events.len();
        listed.extend(page.events);
        page_token = page.next_page_token;
        if page_token.is_empty() {
            assert!((1..=7).contains(&page_size));
            break;
        }
        assert_eq!(page_size, 7);
    }
    let mut expected = all.clone();
    expected.retain(|event| {
        event.event_type != "invoices.paid"
            && get_time(&all[20]) < get_time(event)
            && get_time(event) < get_time(&all[180])
    });
    assert_eq!(listed, expected);

    for (field, invalid) in [
        ("tenant", v1::ListEventsRequest { tenant: String::new(), ..request.clone() }),
        ("page_token", v1::ListEventsRequest { page_token: "00ff".into(), ..request.clone() }),
        (
            "event_types[0]",
            v1::ListEventsRequest { event_types: vec!["in*".into()], ..request.clone() },
        ),
        (
            "published_after",
            v1::ListEventsRequest { published_before: all[0].publish_time, ..request.clone() },
        ),
    ] {
        assert_rejected(list_page(invalid).await, Code::InvalidArgument, &[field]);
    }
}

#[tokio::test]
async fn page_of_events_with_large_labels_fits_the_default_message_size() {
    let sender = SenderFixture::start().await;
    let labels = [("note".into(), "x".repeat(60_000))].into();
    let request = v1::PublishRequest { labels, ..build_publish_request("a") };
    for _ in 0..80 {
        sender.publish_event(request.clone()).await;
    }
    let request = v1::ListEventsRequest { tenant: "acme".into(), ..Default::default() };
    let page = sender.endpoints.clone().list_events(request).await.unwrap().into_inner();
    assert!(prost::Message::encoded_len(&page) < 4 << 20);
    assert_eq!(sender.list_events("acme").await.len(), 80);
}

#[tokio::test]
async fn purge_removes_an_event_with_its_last_delivery_or_by_the_filter() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    for id in ["first", "second"] {
        sender.put_endpoint(build_subscribed_endpoint(id, &receiver.url, "a")).await.unwrap();
    }
    let ids = publish_and_wait(&sender, build_event("matched", "a")).await;
    for (event_id, event_type) in [("by-id", "b"), ("by-type", "c"), ("by-tenant", "b")] {
        sender.publish_event(build_event(event_id, event_type)).await;
    }
    sender
        .publish_event(v1::PublishRequest { tenant: "other".into(), ..build_event("kept", "b") })
        .await;
    let before = sender.get_event("acme", "matched").await.unwrap();
    sender.purge_deliveries(filter_by_id(&ids[0])).await;
    assert_eq!(sender.get_event("acme", "matched").await.unwrap(), before);

    for (filter, expected_counts, expected_ids) in [
        (filter_by_state(v1::State::Delivered), (1, 0), &["by-id", "by-type", "by-tenant"][..]),
        (filter_by_label("endpoint", "first"), (0, 0), &["by-id", "by-type", "by-tenant"]),
        (filter_by_event_id("by-id"), (0, 1), &["by-type", "by-tenant"]),
        (filter_by_label("event_type", "c"), (0, 1), &["by-tenant"]),
        (filter_by_label("tenant", "acme"), (0, 1), &[]),
    ] {
        let response = sender.client.clone().purge(v1::PurgeRequest { filter }).await;
        let v1::PurgeResponse { purged, purged_unmatched_events } = response.unwrap().into_inner();
        assert_eq!((purged, purged_unmatched_events), expected_counts);
        assert_eq!(list_event_ids(&sender).await, expected_ids);
    }
    assert_eq!(sender.list_events("other").await.len(), 1);
    for (event_id, event_type) in [("matched", "a"), ("by-id", "b")] {
        assert_rejected(sender.get_event("acme", event_id).await, Code::NotFound, &["purged"]);
        assert!(!sender.publish_event(build_event(event_id, event_type)).await.duplicate);
    }
}

#[tokio::test]
async fn retention_removes_every_event_that_has_no_dead_letter() {
    let sender = SenderFixture::with_flags(&["--retention", "200ms"]).await;
    let (healthy, failing) = (Receiver::with_status(200), Receiver::with_status(400));
    sender.put_endpoint(build_subscribed_endpoint("healthy", &healthy.url, "a.*")).await.unwrap();
    sender.put_endpoint(build_subscribed_endpoint("failing", &failing.url, "a.bad")).await.unwrap();
    let dead_lettered = build_event("dead-lettered", "a.bad");
    for request in
        [dead_lettered.clone(), build_event("delivered", "a.good"), build_event("unmatched", "b")]
    {
        sender.publish_event(request).await;
    }
    wait_until("retention", async || {
        list_event_ids(&sender).await == ["dead-lettered"]
            && sender.list_deliveries(None).await.len() == 1
    })
    .await;
    let event = sender.get_event("acme", "dead-lettered").await.unwrap();
    assert_eq!((event.payload, event.recipients.len()), (dead_lettered.payload, 2));
    assert_eq!(sender.backfill_endpoint("acme", "healthy").await.unwrap(), Default::default());
}

#[tokio::test]
async fn restored_store_has_each_event_and_one_copy_of_its_payload() {
    const PAYLOAD_BYTES: usize = 100_000;
    let sender = SenderFixture::with_storage(Storage::new_sled(), &[]).await;
    let receiver = Receiver::with_status(200);
    sender
        .put_endpoint(build_subscribed_endpoint("early", &receiver.url, "a.matched"))
        .await
        .unwrap();
    let types = ["b.unmatched", "a.matched", "a.backfilled"];
    for index in 0..9 {
        let event_id = index.to_string();
        let payload = generate_payload(&event_id, PAYLOAD_BYTES);
        let request = v1::PublishRequest { payload, ..build_event(&event_id, types[index % 3]) };
        publish_and_wait(&sender, request).await;
    }
    sender.put_endpoint(build_subscribed_endpoint("late", &receiver.url, "a.*")).await.unwrap();
    assert_eq!(sender.backfill_endpoint("acme", "late").await.unwrap().created, 6);
    let backup = create_backup(&sender).await;
    assert!(fs::metadata(&backup).unwrap().len() < 10 * PAYLOAD_BYTES as u64);

    let storage = Storage::new_sled();
    storage.restore_backup(&backup).await.unwrap();
    let restored = SenderFixture::with_storage(storage, &[]).await;
    assert_eq!(restored.list_events("acme").await, sender.list_events("acme").await);
    for event_id in (0..9).map(|index| index.to_string()) {
        let event = restored.get_event("acme", &event_id).await.unwrap();
        assert!(event.payload == generate_payload(&event_id, PAYLOAD_BYTES), "{event_id}");
    }
    assert_eq!(restored.backfill_endpoint("acme", "late").await.unwrap(), Default::default());
}

#[tokio::test]
async fn repair_names_the_unmatched_event_that_it_loses_and_retains_the_others() {
    let mut sender = SenderFixture::with_storage(Storage::new_sled(), &[]).await;
    let receiver = Receiver::with_status(200);
    sender.put_endpoint(build_subscribed_endpoint("billing", &receiver.url, "a")).await.unwrap();
    let requests = [("matched", "a"), ("damaged", "b"), ("unmatched", "b")]
        .map(|(event_id, event_type)| build_event(event_id, event_type));
    for request in &requests {
        publish_and_wait(&sender, request.clone()).await;
    }
    // In the write-ahead log, a correction is not certain enough to keep the event.
    sender.process.kill().await;
    sender.storage.damage_bytes("wal", &requests[1].payload[100..132], 1, 1);

    sender.restart().await;
    assert_eq!(list_event_ids(&sender).await, ["matched", "unmatched"]);
    assert!(sender.process.read_log().contains(r#"event "damaged" of tenant "acme""#));
    for request in requests {
        let is_duplicate = sender.publish_event(request.clone()).await.duplicate;
        assert_eq!(is_duplicate, request.event_id != "damaged");
        assert!(
            sender.get_event("acme", &request.event_id).await.unwrap().payload == request.payload
        );
    }
}
