//! Reads have connections of their own, so they delay no delivery.

use std::fs;

use hookproof_integration_tests::{
    Receiver,
    postgres::{PostgresServer, connect_client, execute_sql, wait_for_condition},
    sender::*,
};
use hookproof_proto::v1::{self, DeadLetterReason, State};

use crate::start_senders;

const LARGE_PAYLOAD_BYTES: usize = 200_000;
const IS_READ_BLOCKED: &str = "EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'relation')";

/// Returns the id of a delivery whose first attempt has failed, and whose second is an hour away.
async fn enqueue_large_payload(sender: &SenderFixture, receiver: &Receiver) -> String {
    let request = v1::EnqueueRequest {
        payload: vec![b'x'; LARGE_PAYLOAD_BYTES].into(),
        ..build_request(&receiver.url, build_policy(HOUR_MS, 2))
    };
    let id = sender.enqueue(request).await;
    sender.wait_for_attempt(&id, 1).await;
    id
}

#[tokio::test]
async fn blocked_read_of_a_large_payload_delays_no_other_delivery_or_stream() {
    let server = PostgresServer::start(None);
    let [sender] = start_senders(&server).await;
    let large_receiver = Receiver::with_statuses(&[500, 200]);
    let large_id = enqueue_large_payload(&sender, &large_receiver).await;

    let blocker = connect_client(&server.url).await;
    blocker.batch_execute("BEGIN; LOCK TABLE hookproof_payloads").await.unwrap();
    let mut stream = sender.watch_deliveries(filter_by_event_id("small"), "").await;
    sender.retry_now(&large_id, 1).await.unwrap();
    wait_for_condition(&server.url, IS_READ_BLOCKED).await;
    let receiver = Receiver::with_status(200);
    let request = v1::EnqueueRequest {
        event_id: "small".into(),
        payload: Default::default(),
        ..build_request(&receiver.url, build_policy(1, 1))
    };
    sender.enqueue(request).await;
    stream.read_until_outcomes(1).await;
    assert_eq!((receiver.list_requests().len(), large_receiver.list_requests().len()), (1, 1));

    blocker.batch_execute("ROLLBACK").await.unwrap();
    assert_eq!(list_statuses(&sender.wait_for_outcome(&large_id).await), [500, 200]);
    assert_eq!(large_receiver.list_requests()[1].body.len(), LARGE_PAYLOAD_BYTES);
}

#[tokio::test]
async fn attempt_whose_large_payload_is_missing_sends_nothing() {
    let server = PostgresServer::start(None);
    let [sender] = start_senders(&server).await;
    let receiver = Receiver::with_statuses(&[500, 200]);
    let id = enqueue_large_payload(&sender, &receiver).await;
    execute_sql(&server.url, "DELETE FROM hookproof_payloads").await;
    sender.retry_now(&id, 1).await.unwrap();
    let delivery = sender.wait_for_outcome(&id).await;
    assert_eq!(get_outcome(&delivery), (State::DeadLettered, DeadLetterReason::Damaged));
    assert_eq!((list_statuses(&delivery), receiver.list_requests().len()), (vec![500], 1));
}

#[tokio::test]
async fn large_payload_is_sent_while_only_the_writer_can_reach_the_database() {
    let server = PostgresServer::start(None);
    execute_sql(&server.url, "CREATE ROLE limited LOGIN; GRANT ALL ON SCHEMA public TO limited")
        .await;
    let url = server.url.replace("postgres@", "limited@");
    let sender = SenderFixture::with_storage(Storage::Postgres(url), &[]).await;
    let receiver = Receiver::with_statuses(&[500, 200]);
    let id = enqueue_large_payload(&sender, &receiver).await;

    execute_sql(&server.url, "ALTER ROLE limited CONNECTION LIMIT 0").await;
    let close_readers = "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity
        WHERE usename = 'limited' AND pid NOT IN (SELECT backend FROM hookproof_senders)";
    execute_sql(&server.url, close_readers).await;
    sender.retry_now(&id, 1).await.unwrap();
    assert_eq!(receiver.wait_for_requests(2).await[1].body.len(), LARGE_PAYLOAD_BYTES);
}

#[tokio::test]
async fn rate_limited_attempt_is_not_claimed_until_its_large_payload_is_read() {
    let server = PostgresServer::start(None);
    let [sender] = start_senders(&server).await;
    let receiver = Receiver::with_statuses(&[500, 200]);
    let endpoint = v1::Endpoint {
        tenant: "acme".into(),
        url: receiver.url.clone(),
        policy: Some(build_policy(HOUR_MS, 2)),
        rate_limit: Some(100.0),
        ..Default::default()
    };
    sender.put_endpoint(endpoint).await.unwrap();
    let event = v1::PublishRequest {
        tenant: "acme".into(),
        event_type: "a".into(),
        payload: vec![b'x'; LARGE_PAYLOAD_BYTES].into(),
        ..Default::default()
    };
    sender.publish_event(event).await;
    let id = sender.list_deliveries(None).await.remove(0).id;
    sender.wait_for_attempt(&id, 1).await;

    let blocker = connect_client(&server.url).await;
    blocker.batch_execute("BEGIN; LOCK TABLE hookproof_payloads").await.unwrap();
    let count_claims_during_read = async {
        wait_for_condition(&server.url, IS_READ_BLOCKED).await;
        let sql = "SELECT FROM hookproof_deliveries WHERE owner IS NOT NULL";
        let claim_count = blocker.query(sql, &[]).await.unwrap().len();
        blocker.batch_execute("ROLLBACK").await.unwrap();
        claim_count
    };
    // Claims that accumulated behind a slow read would be sent in one burst.
    assert_eq!(tokio::join!(sender.retry_now(&id, 1), count_claims_during_read).1, 0);
}

#[tokio::test]
async fn filtered_streams_share_their_reads_of_the_log() {
    const STREAM_COUNT: usize = 100;
    const DELIVERY_COUNT: usize = 5;
    let server = PostgresServer::start(None);
    execute_sql(&server.url, "ALTER DATABASE postgres SET log_statement = 'all'").await;
    let [sender] = start_senders(&server).await;
    let mut streams = Vec::new();
    for _ in 0..STREAM_COUNT {
        streams.push(sender.watch_deliveries(filter_by_label("team", "a"), "").await);
    }
    let count_log_reads = || {
        let log = fs::read_to_string(server.get_directory().join("log")).unwrap();
        log.matches("FROM hookproof_events WHERE id > $1").count()
    };
    let initial_count = count_log_reads();
    let receiver = Receiver::with_status(200);
    for _ in 0..DELIVERY_COUNT {
        let labels = [("team".into(), "a".into())].into();
        let request =
            v1::EnqueueRequest { labels, ..build_request(&receiver.url, build_policy(1, 1)) };
        sender.enqueue(request).await;
        for stream in &mut streams {
            assert_eq!(stream.read_until_outcomes(1).await.len(), 3);
        }
    }
    // Without sharing, each stream reads at least once for each delivery.
    let read_count = count_log_reads() - initial_count;
    assert!((1..STREAM_COUNT * DELIVERY_COUNT).contains(&read_count), "{read_count} reads");
}
