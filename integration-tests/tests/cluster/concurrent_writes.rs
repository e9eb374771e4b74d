//! Senders whose transactions overlap, because each is a few milliseconds from the database.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::Ordering::SeqCst,
    time::Duration,
};

use futures_util::future::join_all;
use hookproof_integration_tests::{
    LatencyProxy, Receiver,
    load_generator::read_env_count,
    postgres::{PostgresServer, connect_client, wait_for_condition},
    sender::*,
};
use hookproof_proto::v1::{self, State, watch_deliveries_response::Event};

const SENDER_COUNT: usize = 3;

struct Cluster {
    senders: Vec<SenderFixture>,
    _proxy: LatencyProxy,
    server: PostgresServer,
}

impl Cluster {
    async fn start(flags: &[&str]) -> Self {
        let server = PostgresServer::start(None);
        let proxy = LatencyProxy::start(server.port, Duration::from_millis(2));
        let storage = Storage::Postgres(server.build_url(proxy.port));
        let start_sender = |_| SenderFixture::with_storage(storage.clone(), flags);
        let senders = join_all((0..SENDER_COUNT).map(start_sender)).await;
        Self { senders, _proxy: proxy, server }
    }

    fn get_sender(&self, number: usize) -> &SenderFixture {
        &self.senders[number % SENDER_COUNT]
    }

    async fn put_endpoint(&self, tenant: &str, url: &str, max_in_flight: Option<u32>) {
        let endpoint = v1::Endpoint {
            tenant: tenant.into(),
            url: url.into(),
            policy: Some(build_policy(1, 1)),
            max_in_flight,
            ..Default::default()
        };
        self.get_sender(0).put_endpoint(endpoint).await.unwrap();
    }
}

fn build_event(tenant: &str, event_id: String) -> v1::PublishRequest {
    let (tenant, event_type, payload) = (tenant.into(), "a".into(), "{}".into());
    v1::PublishRequest { tenant, event_type, event_id, payload, ..Default::default() }
}

fn list_event_ids(receiver: &Receiver) -> Vec<String> {
    receiver.list_requests().iter().map(|request| request.get_event_id().into()).collect()
}

/// Set `SOAK_ROUNDS` for a soak run.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn duplicates_ordering_limits_and_the_log_are_exact_under_concurrent_writes() {
    const KEY_COUNT: usize = 3;
    let round_count = 4 * read_env_count("SOAK_ROUNDS", 6);
    let cluster = &Cluster::start(&[]).await;
    let [unordered, ordered] = [(); 2].map(|()| Receiver::with_status(200));
    let (limited, peak_in_flight) = Receiver::with_latency(Duration::from_millis(20));
    cluster.put_endpoint("limited", &limited.url, Some(2)).await;
    let mut live = cluster.get_sender(0).watch_deliveries(None, "").await;

    let send_duplicates = async {
        for round in 0..round_count {
            let mut request = build_request(&unordered.url, build_policy(1, 1));
            request.event_id = format!("enqueued {round}");
            let ids =
                join_all(cluster.senders.iter().map(|sender| sender.enqueue(request.clone())));
            assert_eq!(BTreeSet::from_iter(ids.await).len(), 1);
        }
    };
    let publish_to_limited = async {
        for round in 0..round_count {
            // Two senders get the same event, and the third gets another.
            let publish = |index| {
                let event = build_event("limited", format!("{round} {}", index / 2));
                cluster.get_sender(round + index).publish_event(event)
            };
            let responses = join_all((0..SENDER_COUNT).map(publish)).await;
            assert_eq!(responses[0].delivery_ids, responses[1].delivery_ids);
            assert!(responses[0].duplicate != responses[1].duplicate && !responses[2].duplicate);
        }
    };
    // Each key has a producer on each of two senders at once.
    let send_ordered = join_all((0..2 * KEY_COUNT).map(async |producer| {
        for round in 0..round_count {
            let mut request = build_request(&ordered.url, build_policy(1, 1));
            request.ordering_key = (producer / 2).to_string();
            request.event_id = format!("{} {producer} {round}", request.ordering_key);
            cluster.get_sender(producer + round).enqueue(request).await;
        }
    }));
    let delivery_count = round_count * (3 + 2 * KEY_COUNT);
    let (log, ..) = tokio::join!(
        live.read_until_outcomes(delivery_count),
        send_duplicates,
        publish_to_limited,
        send_ordered
    );

    let positions =
        log.iter().map(|event| u64::from_str_radix(event.cursor.split('-').nth(1).unwrap(), 16));
    assert!(positions.map(Result::unwrap).eq(1..=3 * delivery_count as u64));
    let mut stored = cluster.get_sender(1).watch_deliveries(None, "").await;
    assert!(stored.read_until_outcomes(delivery_count).await == log);
    let deliveries = cluster.get_sender(2).list_deliveries(None).await;
    assert_eq!(deliveries.len(), delivery_count);
    for delivery in deliveries {
        assert_eq!((delivery.state(), list_statuses(&delivery)), (State::Delivered, vec![200]));
    }
    assert_eq!(list_event_ids(&unordered).len(), round_count);
    assert_eq!(list_event_ids(&limited).len(), 2 * round_count);
    assert!(peak_in_flight.load(SeqCst) <= 2);
    // The log has the order in which the deliveries of a group were accepted.
    let accepted = log.iter().filter(|event| matches!(event.event, Some(Event::Accepted(_))));
    let accepted_ids = Vec::from_iter(accepted.map(|event| event.event_id.clone()));
    for key in 0..KEY_COUNT {
        let select_group = |mut event_ids: Vec<String>| {
            event_ids.retain(|id| id.split(' ').count() == 3 && id.starts_with(&format!("{key} ")));
            event_ids
        };
        let received_ids = select_group(list_event_ids(&ordered));
        assert_eq!(received_ids.len(), 2 * round_count);
        assert_eq!(received_ids, select_group(accepted_ids.clone()));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn retention_and_tenant_deletion_beside_writes_lose_nothing_and_leave_nothing() {
    let round_count = read_env_count("SOAK_ROUNDS", 6);
    let cluster = &Cluster::start(&["--retention", "300ms"]).await;
    let [receiver, deleted] = [200, 400].map(Receiver::with_status);
    cluster.put_endpoint("kept", &receiver.url, None).await;
    let mut expected_counts = BTreeMap::new();
    for round in 0..round_count {
        cluster.put_endpoint("deleted", &deleted.url, None).await;
        let publish_events = async |tenant, producer| {
            let event_ids =
                Vec::from_iter((0..5).map(|number| format!("{round} {producer} {number}")));
            for event_id in event_ids.clone() {
                let event = v1::PublishRequest {
                    ordering_key: "key".into(),
                    ..build_event(tenant, event_id)
                };
                cluster.get_sender(producer).publish_event(event).await;
            }
            event_ids
        };
        let delete_tenant = async {
            publish_events("deleted", SENDER_COUNT).await;
            cluster.get_sender(round).delete_tenant("deleted").await
        };
        let (kept_ids, _, deletion) = tokio::join!(
            join_all((0..SENDER_COUNT).map(|producer| publish_events("kept", producer))),
            join_all((0..SENDER_COUNT).map(|producer| publish_events("deleted", producer))),
            delete_tenant,
        );
        expected_counts.extend(kept_ids.into_iter().flatten().map(|event_id| (event_id, 1)));
        assert_eq!(deletion.deleted_endpoints, 1);
        let filter = filter_by_label("tenant", "deleted");
        assert_eq!(cluster.get_sender(round + 1).list_deliveries(filter).await, []);
    }
    receiver.wait_for_requests(expected_counts.len()).await;

    // The records are those of ordering groups, published events and unmatched events.
    let is_empty = "NOT EXISTS (SELECT FROM hookproof_deliveries) AND NOT EXISTS (SELECT FROM hookproof_specs)
        AND NOT EXISTS (SELECT FROM hookproof_events) AND NOT EXISTS (SELECT FROM hookproof_payloads)
        AND NOT EXISTS (SELECT FROM hookproof_records WHERE substr(key, 1, 1) IN ('o', 'p', 'u'))";
    wait_for_condition(&cluster.server.url, is_empty).await;
    let mut received_counts = BTreeMap::new();
    for event_id in list_event_ids(&receiver) {
        *received_counts.entry(event_id).or_insert(0) += 1;
    }
    assert_eq!(received_counts, expected_counts);
}

#[tokio::test]
async fn sender_that_is_stuck_in_a_transaction_delays_no_other() {
    let cluster = Cluster::start(&[]).await;
    let (stuck, other) = (cluster.get_sender(0), cluster.get_sender(1));
    let receiver = Receiver::with_status(200);
    cluster.put_endpoint("acme", &receiver.url, None).await;
    let request = build_request(&receiver.url, build_policy(1, 1));
    other.enqueue_and_wait(request.clone()).await;
    // This prepares the statements, which would otherwise block before the transaction starts.
    let response = stuck.publish_event(build_event("acme", "0".into())).await;
    stuck.wait_for_outcome(&response.delivery_ids[0]).await;

    // Publish reads this table after its transaction has started, and Enqueue does not.
    let blocker = connect_client(&cluster.server.url).await;
    blocker.batch_execute("BEGIN; LOCK TABLE hookproof_records").await.unwrap();
    let write_meanwhile = async {
        let is_blocked = "EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'relation'
            AND backend_xmin IS NOT NULL AND pid IN (SELECT backend FROM hookproof_senders))";
        wait_for_condition(&cluster.server.url, is_blocked).await;
        assert_eq!(other.enqueue_and_wait(request).await.state(), State::Delivered);
        blocker.batch_execute("ROLLBACK").await.unwrap();
    };
    let (response, ()) =
        tokio::join!(stuck.publish_event(build_event("acme", "1".into())), write_meanwhile);
    assert_eq!(other.wait_for_outcome(&response.delivery_ids[0]).await.state(), State::Delivered);
}
