//! Calls that reach the database through a slow network share its round trips. The sender's
//! simulation counts them exactly, for each kind of transaction.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hookproof_integration_tests::{LatencyProxy, Receiver, postgres::PostgresServer, sender::*};
use hookproof_proto::v1;

use crate::start_senders;

/// The lease, the scans and the search index take fewer than this while no call is made.
const MAX_BACKGROUND_ROUND_TRIPS_PER_SECOND: f64 = 20.0;

async fn start_distant_sender(server: &PostgresServer) -> (SenderFixture, LatencyProxy) {
    let proxy = LatencyProxy::start(server.port, Duration::from_millis(20));
    let storage = Storage::Postgres(server.build_url(proxy.port));
    (SenderFixture::with_storage(storage, &[]).await, proxy)
}

async fn assert_round_trips_below<T>(
    proxy: &LatencyProxy,
    limit: usize,
    calls: impl Future<Output = T>,
) -> T {
    let (initial_count, started_at) = (proxy.count_round_trips(), Instant::now());
    let result = calls.await;
    let background_count =
        started_at.elapsed().as_secs_f64() * MAX_BACKGROUND_ROUND_TRIPS_PER_SECOND;
    let count = proxy.count_round_trips() - initial_count;
    assert!(count < limit + background_count as usize, "{count} round trips");
    result
}

#[tokio::test]
async fn concurrent_calls_for_many_tenants_share_their_round_trips() {
    const TENANT_COUNT: usize = 400;
    let server = PostgresServer::start(None);
    let (sender, proxy) = start_distant_sender(&server).await;
    let (receiver, _barrier) = Receiver::with_barrier(|_| 200);
    let tenants = || (0..TENANT_COUNT).map(|tenant| tenant.to_string());
    let put_endpoint = async |tenant| {
        let endpoint = v1::Endpoint { tenant, url: receiver.url.clone(), ..Default::default() };
        sender.put_endpoint(endpoint).await.unwrap()
    };
    assert_round_trips_below(&proxy, TENANT_COUNT / 2, join_all(tenants().map(put_endpoint))).await;
    let publish_event = |tenant| {
        let (event_type, ordering_key) = ("invoice.paid".into(), "key".into());
        sender.publish_event(v1::PublishRequest {
            tenant,
            event_type,
            ordering_key,
            ..Default::default()
        })
    };
    let responses =
        assert_round_trips_below(&proxy, TENANT_COUNT / 2, join_all(tenants().map(publish_event)))
            .await;
    assert!(responses.iter().all(|response| response.delivery_ids.len() == 1));
}

#[tokio::test]
async fn largest_batch_and_its_repetition_cost_no_lease() {
    let server = PostgresServer::start(None);
    let (sender, proxy) = start_distant_sender(&server).await;
    let (receiver, barrier) = Receiver::with_barrier(|_| 200);
    let request = build_request(&receiver.url, build_policy(1, 1));
    let in_flight_id = sender.enqueue(request.clone()).await;
    receiver.wait_for_requests(1).await;
    let [other] = start_senders(&server).await;

    let not_before = Some((std::time::SystemTime::now() + Duration::from_hours(1)).into());
    let batch = Vec::from_iter((0..10_000).map(|number| v1::EnqueueRequest {
        event_id: number.to_string(),
        ordering_key: number.to_string(),
        not_before,
        ..request.clone()
    }));
    let ids = assert_round_trips_below(&proxy, 100, sender.enqueue_batch(batch.clone())).await;
    assert!(assert_round_trips_below(&proxy, 100, sender.enqueue_batch(batch)).await == ids);
    barrier.cancel();
    assert_eq!(list_statuses(&other.wait_for_outcome(&in_flight_id).await), [200]);
    assert_eq!(receiver.list_requests().len(), 1);
}
