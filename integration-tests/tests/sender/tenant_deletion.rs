//! DeleteTenant: what it removes, what it leaves, and what subscribers see.

use futures_util::future::join_all;
use hookproof_integration_tests::{Receiver, sender::*, wait_until};
use hookproof_proto::v1::{
    self, DeleteTenantResponse, Failure, State, watch_deliveries_response::Event,
};
use tonic::Code;

use crate::{
    assertions::{DELIVERED, assert_rejected},
    endpoints::{build_endpoint, build_publish_request, publish_events},
    published_events::{build_event, build_subscribed_endpoint, publish_and_wait},
    removals::read_history,
    store::create_backup,
};

async fn assert_tenant_is_empty(sender: &SenderFixture) {
    let request = v1::ListEndpointsRequest { tenant: "acme".into(), ..Default::default() };
    let response = sender.endpoints.clone().list_endpoints(request).await;
    assert_eq!(response.unwrap().into_inner().endpoints, []);
    assert_eq!(sender.list_events("acme").await, []);
    let deliveries = sender.list_deliveries(filter_by_label("tenant", "acme")).await;
    assert!(deliveries.iter().all(|delivery| !delivery.labels.contains_key("endpoint")));
    assert_eq!(sender.delete_tenant("acme").await, DeleteTenantResponse::default());
}

#[tokio::test]
async fn deletion_removes_deliveries_in_every_state_and_leaves_other_tenants_unchanged() {
    let mut sender = SenderFixture::start().await;
    let (healthy, failing) = (Receiver::with_status(200), Receiver::with_status(400));
    let (hanging, barrier) = Receiver::with_barrier(|_| 200);
    let mut outcome_ids = Vec::new();
    for tenant in ["acme", "acme2"] {
        for (id, url) in
            [("healthy", &healthy.url), ("failing", &failing.url), ("hanging", &hanging.url)]
        {
            let endpoint =
                v1::Endpoint { tenant: tenant.into(), ..build_subscribed_endpoint(id, url, id) };
            sender.put_endpoint(endpoint).await.unwrap();
        }
        let build_tenant_event = |event_id, event_type| v1::PublishRequest {
            tenant: tenant.into(),
            ordering_key: "key".into(),
            ..build_event(event_id, event_type)
        };
        for event_type in ["healthy", "failing", "unmatched"] {
            publish_and_wait(&sender, build_tenant_event(event_type, event_type)).await;
        }
        for event_id in ["in-flight", "scheduled"] {
            outcome_ids.extend(
                sender.publish_event(build_tenant_event(event_id, "hanging")).await.delivery_ids,
            );
        }
    }
    let labels = [("tenant".into(), "acme".into())].into();
    let enqueued = v1::EnqueueRequest { labels, ..build_request(&healthy.url, build_policy(1, 1)) };
    let enqueued = sender.enqueue_and_wait(enqueued).await;
    hanging.wait_for_requests(2).await;
    let read_other_tenant = async |sender: &SenderFixture| {
        let filter = filter_by_label("tenant", "acme2");
        let deliveries = sender.list_deliveries(filter.clone()).await;
        let history = read_history(sender, filter, "").await.unwrap();
        let event = sender.get_event("acme2", "unmatched").await.unwrap();
        (deliveries, history, event, sender.list_events("acme2").await)
    };
    let other_tenant = read_other_tenant(&sender).await;
    let mut stream = sender.watch_deliveries(None, "").await;
    stream.read_until_outcomes(5).await;

    let expected =
        DeleteTenantResponse { deleted_endpoints: 3, deleted_events: 5, deleted_deliveries: 4 };
    assert_eq!(sender.delete_tenant("acme").await, expected);
    let events = stream.read_until_outcomes(2).await;
    let summarize = |message: &v1::WatchDeliveriesResponse| match &message.event {
        Some(Event::Attempt(attempt)) => {
            attempt.reply.as_ref().unwrap().failure() == Failure::Interrupted
        }
        Some(Event::Outcome(outcome)) => {
            outcome.state() == State::Cancelled && outcome.detail.contains("deleted")
        }
        _ => false,
    };
    assert!(events.len() == 3 && events.iter().all(summarize), "{events:?}");
    assert_tenant_is_empty(&sender).await;
    assert_eq!(read_other_tenant(&sender).await, other_tenant);
    assert_eq!(sender.wait_for_outcome(&enqueued.id).await, enqueued);

    // The late response to the deleted attempt has no effect.
    barrier.cancel();
    for id in &outcome_ids[2..] {
        assert_eq!(get_outcome(&sender.wait_for_outcome(id).await), DELIVERED);
    }
    let later_events = stream.read_until_outcomes(2).await;
    assert!(later_events.iter().all(|event| outcome_ids[2..].contains(&event.delivery_id)));
    sender.kill_and_restart().await;
    assert_tenant_is_empty(&sender).await;
    assert_eq!(hanging.list_requests().len(), 3);

    sender.put_endpoint(build_endpoint("hanging", &healthy.url)).await.unwrap();
    let reused =
        v1::PublishRequest { ordering_key: "key".into(), ..build_event("in-flight", "new") };
    let ids = sender.publish_event(reused).await.delivery_ids;
    assert_eq!(get_outcome(&sender.wait_for_outcome(&ids[0]).await), DELIVERED);
    let result = sender.endpoints.delete_tenant(v1::DeleteTenantRequest::default()).await;
    assert_rejected(result, Code::InvalidArgument, &["tenant"]);
}

#[tokio::test]
async fn killed_deletion_is_completed_by_repeating_it_and_fails_no_cursor_of_another_tenant() {
    // The log then has more events than a removal record copies.
    const ENDPOINT_COUNT: usize = 100;
    const EVENT_COUNT: usize = 45;
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    let other_endpoint =
        v1::Endpoint { tenant: "other".into(), ..build_endpoint("e", &receiver.url) };
    sender.put_endpoint(other_endpoint).await.unwrap();
    let other_event = v1::PublishRequest { tenant: "other".into(), ..build_publish_request("a") };
    let other_filter = filter_by_label("tenant", "other");
    sender.publish_event(other_event.clone()).await;
    let mut stream = sender.watch_deliveries(other_filter.clone(), "").await;
    let cursor = stream.read_until_outcomes(1).await.pop().unwrap().cursor;

    publish_events(&sender, 100).await;
    join_all((0..ENDPOINT_COUNT).map(async |index| {
        let endpoint = build_endpoint(&index.to_string(), &receiver.url);
        sender.put_endpoint(v1::Endpoint { disabled: true, ..endpoint }).await.unwrap();
    }))
    .await;
    let ids = publish_events(&sender, EVENT_COUNT).await;
    let other_ids = publish_and_wait(&sender, other_event).await;
    let mut client = sender.endpoints.clone();
    let request = v1::DeleteTenantRequest { tenant: "acme".into() };
    let call = tokio::spawn(async move { client.delete_tenant(request).await });
    let first_id = ids.iter().min().unwrap();
    wait_until("the first removal", async || {
        sender.list_deliveries(filter_by_id(first_id)).await.is_empty()
    })
    .await;
    sender.kill_and_restart().await;
    let _ = call.await;

    let remaining_count = sender.list_deliveries(filter_by_label("tenant", "acme")).await.len();
    let responses = join_all([(); 2].map(|()| sender.delete_tenant("acme"))).await;
    let deleted_count: u64 = responses.iter().map(|response| response.deleted_deliveries).sum();
    assert_eq!(deleted_count, remaining_count as u64);
    assert_tenant_is_empty(&sender).await;
    let history = read_history(&sender, other_filter, &cursor).await.unwrap();
    assert_eq!(Vec::from_iter(history.iter().map(|event| &event.delivery_id)), [&other_ids[0]; 3]);
}

#[tokio::test]
async fn cursor_from_before_the_deletion_receives_more_outcomes_than_a_purge_retains() {
    const ENDPOINT_COUNT: usize = 85;
    const EVENT_COUNT: usize = 100;
    let sender = SenderFixture::start().await;
    let (receiver, _barrier) = Receiver::with_barrier(|_| 200);
    join_all((0..ENDPOINT_COUNT).map(async |index| {
        let endpoint = build_endpoint(&index.to_string(), &receiver.url);
        sender.put_endpoint(v1::Endpoint { rate_limit: Some(0.0001), ..endpoint }).await.unwrap();
    }))
    .await;
    let mut ids = publish_events(&sender, EVENT_COUNT).await;
    ids.sort();
    let mut stream = sender.watch_deliveries(filter_by_id(ids.last().unwrap()), "").await;
    let cursor = stream.read_event().await.cursor;

    sender.delete_tenant("acme").await;
    let mut events = read_history(&sender, None, &cursor).await.unwrap();
    events.retain(|message| matches!(message.event, Some(Event::Outcome(_))));
    events.sort_by(|left, right| left.delivery_id.cmp(&right.delivery_id));
    assert!(events.iter().map(|event| &event.delivery_id).eq(&ids));
    assert_eq!(read_history(&sender, None, "").await.unwrap(), []);
}

/// `marker` must be incompressible, since the store compresses its rows.
fn contains_marker(storage: &Storage, marker: &[u8]) -> bool {
    let mut files = storage.read_files("");
    files.retain(|path, _| !path.starts_with(storage.get_path().join("backups")));
    files.values().any(|content| memchr::memmem::find(content, marker).is_some())
}

#[tokio::test]
async fn store_restored_from_a_later_backup_has_no_bytes_of_the_deleted_tenant() {
    let sender = SenderFixture::with_storage(Storage::new_sled(), &[]).await;
    let [url_marker, label_marker, tenant] =
        [(); 3].map(|()| String::from_iter((0..40).map(|_| fastrand::alphanumeric())));
    let receiver = Receiver::with_status(200);
    let endpoint =
        build_subscribed_endpoint("billing", &format!("{}/{url_marker}", receiver.url), "a");
    sender.put_endpoint(v1::Endpoint { tenant: tenant.clone(), ..endpoint }).await.unwrap();
    let mut markers = Vec::from(
        [&url_marker, &label_marker, &tenant].map(|text| text.as_bytes()[10..30].to_vec()),
    );
    for event_type in ["a", "unmatched"] {
        let labels = [("note".into(), label_marker.clone())].into();
        let request = v1::PublishRequest {
            tenant: tenant.clone(),
            labels,
            ..build_event(event_type, event_type)
        };
        markers.push(request.payload[100..132].to_vec());
        publish_and_wait(&sender, request).await;
    }
    for is_deleted in [false, true] {
        if is_deleted {
            sender.delete_tenant(&tenant).await;
        }
        let storage = Storage::new_sled();
        storage.restore_backup(&create_backup(&sender).await).await.unwrap();
        for (index, marker) in markers.iter().enumerate() {
            assert_eq!(contains_marker(&storage, marker), !is_deleted, "marker {index}");
        }
    }
}
