//! Several senders on one PostgreSQL server. Each test starts its own server.

mod concurrent_writes;
mod connection_settings;
mod health;
mod key_rotation;
mod lease;
mod migration;
mod permanent_errors;
mod pooler;
mod published_events;
mod readers;
mod round_trips;

use std::{
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use hookproof_integration_tests::{
    Certificate, Process, Receiver, build_response,
    load_generator::{LoadGenerator, read_env_count},
    postgres::{PostgresServer, connect_client, execute_sql},
    sender::*,
    with_timeout,
};
use hookproof_proto::v1::{self, Failure, State};
use rustix::process::Signal;
use tokio_util::sync::CancellationToken;
use tonic::Code;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

/// Starts the senders concurrently, so that they race to create the schema.
async fn start_senders<const N: usize>(server: &PostgresServer) -> [SenderFixture; N] {
    let started = join_all(
        [(); N].map(|()| SenderFixture::with_storage(Storage::Postgres(server.url.clone()), &[])),
    )
    .await;
    started.try_into().ok().expect("N senders")
}

async fn wait_for_health(sender: &SenderFixture, expected_status: ServingStatus) {
    let mut health = HealthClient::new(sender.process.connect().transport());
    let mut changes = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    with_timeout("a health status change", async {
        while changes.message().await.unwrap().unwrap().status() != expected_status {}
    })
    .await;
}

#[tokio::test]
async fn running_sender_commits_nothing_after_a_newer_sender_upgrades_the_format() {
    let server = PostgresServer::start(None);
    let [mut sender] = start_senders(&server).await;
    let receiver = Receiver::with_status(200);
    execute_sql(&server.url, "UPDATE hookproof_head SET format = format + 1").await;
    sender.client.enqueue(build_request(&receiver.url, build_policy(1, 1))).await.unwrap_err();
    assert!(!sender.process.wait_for_exit().await.success());
    let client = connect_client(&server.url).await;
    assert!(client.query("SELECT FROM hookproof_deliveries", &[]).await.unwrap().is_empty());
}

#[tokio::test]
async fn deduplication_ordering_endpoint_limits_and_cursors_hold_across_senders() {
    let server = PostgresServer::start(None);
    let senders = start_senders::<3>(&server).await;
    let (receiver, peak_in_flight) = Receiver::with_latency(Duration::from_millis(10));
    let mut live = senders[2].watch_deliveries(None, "").await;
    for number in 0..30 {
        let event = v1::EnqueueRequest {
            event_id: number.to_string(),
            ordering_key: "k".into(),
            ..build_request(&receiver.url, build_policy(1, 1))
        };
        let ids = join_all(senders[..2].iter().map(|sender| sender.enqueue(event.clone()))).await;
        assert_eq!(ids[0], ids[1]);
    }
    let log = live.read_until_outcomes(30).await;
    assert!(
        receiver
            .list_requests()
            .iter()
            .map(|request| request.get_event_id().parse::<u32>().unwrap())
            .eq(0..30)
    );
    assert_eq!((log.len(), peak_in_flight.load(SeqCst)), (90, 1));
    assert_eq!(
        senders[0].watch_deliveries(None, &log[0].cursor).await.read_until_outcomes(30).await,
        log[1..]
    );

    let endpoint = v1::Endpoint {
        tenant: "acme".into(),
        url: receiver.url.clone(),
        max_in_flight: Some(2),
        ..Default::default()
    };
    senders[0].put_endpoint(endpoint).await.unwrap();
    let event =
        v1::PublishRequest { tenant: "acme".into(), event_type: "a".into(), ..Default::default() };
    join_all(senders.iter().cycle().take(60).map(|sender| sender.publish_event(event.clone())))
        .await;
    live.read_until_outcomes(60).await;
    assert!(peak_in_flight.load(SeqCst) <= 2);
}

#[tokio::test]
async fn suspended_sender_is_taken_over_and_its_stale_result_is_discarded() {
    let server = PostgresServer::start(None);
    let [suspended, other] = start_senders(&server).await;
    let taken_over = CancellationToken::new();
    let barrier = taken_over.clone();
    let receiver = Receiver::new(move |request| {
        let released = barrier.clone().cancelled_owned();
        async move {
            if request.get_attempt_number() > 1 {
                return build_response(200);
            }
            released.await;
            build_response(400)
        }
    });
    let id = suspended.enqueue(build_request(&receiver.url, build_policy(1, 1))).await;
    receiver.wait_for_requests(1).await;
    suspended.process.send_signal(Signal::STOP);
    let suspended_at = Instant::now();
    let delivered = other.wait_for_outcome(&id).await;
    println!("taken over after {:?}", suspended_at.elapsed());
    assert_eq!(
        (delivered.state(), delivered.attempts[0].reply.as_ref().unwrap().failure()),
        (State::Delivered, Failure::Interrupted)
    );

    taken_over.cancel();
    let mut resumed = suspended;
    resumed.process.send_signal(Signal::CONT);
    // A clean shutdown tries to commit every result that the sender holds, including the stale one.
    assert!(resumed.process.terminate().await.success());
    assert_eq!(other.wait_for_outcome(&id).await, delivered);
}

#[tokio::test]
async fn enqueue_is_unavailable_during_a_database_outage_and_deliveries_resume_after_it() {
    let server = PostgresServer::start(None);
    let receiver = Receiver::with_statuses(&[500, 200]);
    let [mut sender] = start_senders(&server).await;
    let id = sender.enqueue(build_request(&receiver.url, build_policy(500, 2))).await;
    server.crash();
    wait_for_health(&sender, ServingStatus::NotServing).await;
    assert_eq!(
        sender
            .client
            .enqueue(build_request(&receiver.url, build_policy(1, 1)))
            .await
            .unwrap_err()
            .code(),
        Code::Unavailable
    );
    server.restart();
    wait_for_health(&sender, ServingStatus::Serving).await;
    assert_eq!(sender.wait_for_outcome(&id).await.state(), State::Delivered);
}

/// Set `SOAK_ROUNDS` for a soak run.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_delivery_is_lost_to_sender_kills_suspensions_or_database_crashes() {
    let server = PostgresServer::start(None);
    let load = LoadGenerator::new();
    let mut random = fastrand::Rng::with_seed(1);
    let mut senders = start_senders::<3>(&server).await;
    for round in 0..read_env_count("SOAK_ROUNDS", 6) {
        let target_index = random.usize(..3);
        let mut tasks = tokio::task::JoinSet::new();
        for sender in senders.iter().cycle().take(9) {
            tasks.spawn(load.clone().send_random_batches(
                sender.client.clone(),
                random.u64(..),
                60,
            ));
        }
        let subscriber =
            tokio::spawn(load.clone().record_events(senders[round % 3].client.clone()));
        load.wait_for_acknowledged(load.count_acknowledged() + 300).await;
        match round % 3 {
            0 => senders[target_index].kill_and_restart().await,
            1 => {
                senders[target_index].process.send_signal(Signal::STOP);
                assert!(
                    load.send_batch(&mut senders[(target_index + 1) % 3].client, &[10]).await,
                    "a suspended sender blocked the other senders"
                );
                senders[target_index].process.send_signal(Signal::CONT);
            }
            _ => {
                server.crash();
                join_all(
                    senders.iter().map(|sender| wait_for_health(sender, ServingStatus::NotServing)),
                )
                .await;
                server.restart();
            }
        }
        tasks.join_all().await;
        join_all(senders.iter().map(|sender| wait_for_health(sender, ServingStatus::Serving)))
            .await;
        subscriber.abort();
        assert!(!subscriber.await.is_err_and(|error| error.is_panic()));
    }
    load.assert_nothing_lost(&senders[0]).await;
}

#[tokio::test]
async fn migrate_copies_history_deliveries_endpoints_and_cursors_and_disables_the_old_store() {
    let server = PostgresServer::start(None);
    let receiver = Receiver::with_statuses(&[500, 200]);
    let mut old_sender = SenderFixture::with_storage(Storage::new_sled(), &[]).await;
    old_sender.enqueue_batch(vec![build_request(&receiver.url, build_policy(1, 2)); 2500]).await;
    let log = old_sender.watch_deliveries(None, "").await.read_until_outcomes(2500).await;
    let endpoint = v1::Endpoint {
        tenant: "acme".into(),
        url: receiver.url.clone(),
        policy: Some(build_policy(HOUR_MS, 2)),
        ..Default::default()
    };
    old_sender.put_endpoint(endpoint).await.unwrap();
    let event = v1::PublishRequest {
        tenant: "acme".into(),
        event_type: "a".into(),
        payload: "kept".into(),
        ..Default::default()
    };
    let pending = old_sender.publish_event(event).await.delivery_ids.remove(0);
    old_sender.wait_for_attempt(&pending, 1).await;
    let before = old_sender.list_deliveries(None).await;
    let storage = old_sender.storage.clone();
    let migrate = async || {
        storage
            .build_command()
            .args(["migrate", "--database-url", &server.url])
            .output()
            .await
            .unwrap()
    };
    assert!(String::from_utf8_lossy(&migrate().await.stderr).contains("another sender"));
    old_sender.process.terminate().await;
    assert!(migrate().await.status.success());
    assert!(String::from_utf8_lossy(&migrate().await.stderr).contains("migrated already"));
    assert!(
        Process::capture_startup_error(&mut old_sender.storage.build_command())
            .await
            .contains("--database-url")
    );

    let [new_sender] = start_senders(&server).await;
    assert!(new_sender.list_deliveries(None).await == before);
    assert!(
        new_sender.watch_deliveries(None, &log[0].cursor).await.read_until_outcomes(2500).await
            == log[1..]
    );
    new_sender.retry_now(&pending, 1).await.unwrap();
    assert_eq!(
        (
            list_statuses(&new_sender.wait_for_outcome(&pending).await),
            &receiver.list_requests()[5001].body[..]
        ),
        (vec![500, 200], &b"kept"[..])
    );
}

#[tokio::test]
async fn tls_is_verified_and_a_newer_schema_is_rejected() {
    let certificate = Certificate::generate_for_loopback();
    let tls_server = PostgresServer::start(Some(&certificate));
    let try_start_sender = async |url: String| {
        Process::try_start(&mut Storage::Postgres(url).build_command()).await.map(drop)
    };
    assert!(
        try_start_sender(format!("{}?sslmode=verify-full", tls_server.url))
            .await
            .unwrap_err()
            .contains("sslrootcert")
    );
    try_start_sender(format!(
        "{}?sslmode=verify-full&sslrootcert={}",
        tls_server.url,
        certificate.ca.display()
    ))
    .await
    .unwrap();

    let plain_server = PostgresServer::start(None);
    try_start_sender(plain_server.url.clone()).await.unwrap();
    execute_sql(&plain_server.url, "UPDATE hookproof_head SET format = 99").await;
    assert!(try_start_sender(plain_server.url.clone()).await.unwrap_err().contains("format 99"));
}
