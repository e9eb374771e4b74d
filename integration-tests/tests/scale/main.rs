//! The sender's bounds on memory, sockets and disk space. Linux only.
//!
//! By default the workloads are sized for a debug build. `SCALE=full` selects the full sizes,
//! which need a release build. Both assert the same bounds.

mod budgets;
mod history;

use std::{
    net::TcpListener,
    time::{Duration, Instant, SystemTime},
};

use futures_util::future::join_all;
use hookproof_integration_tests::{
    Process, Receiver, from_millis,
    load_generator::{generate_payload, read_env_count},
    sender::*,
    sink::Sink,
    wait_until, with_timeout, wrap_in_shell,
};
use hookproof_proto::v1::{self, State};

const MEMORY_LIMIT_MIB: f64 = 256.0;
const KIB: usize = 1024;

fn select_size(reduced: usize, full: usize) -> usize {
    if std::env::var("SCALE").is_ok_and(|scale| scale == "full") { full } else { reduced }
}

fn assert_memory_bounded(sender: &SenderFixture, phase: &str) {
    let peak_mib = sender.process.read_memory_mib("VmHWM");
    println!("{phase}: peak of {peak_mib:.0} MiB");
    assert!(peak_mib < MEMORY_LIMIT_MIB, "{phase}: {peak_mib} MiB");
}

fn read_store_size_mib(sender: &SenderFixture) -> u64 {
    sender.storage.measure_size() >> 20
}

/// Enqueues `count` incompressible payloads of `payload_size` bytes, in batches of about 1 MiB.
async fn enqueue_random_payloads(
    sender: &SenderFixture,
    url: &str,
    count: usize,
    payload_size: usize,
    not_before: Option<SystemTime>,
) {
    let batch_size = (1000 * KIB / payload_size).max(1);
    for first_index in (0..count).step_by(batch_size) {
        let requests =
            (first_index..count.min(first_index + batch_size)).map(|_| v1::EnqueueRequest {
                payload: generate_payload(&fastrand::u64(..).to_string(), payload_size),
                not_before: not_before.map(Into::into),
                ..build_request(url, build_policy(1, 3))
            });
        sender.enqueue_batch(requests).await;
    }
}

#[tokio::test]
async fn backlog_fits_in_memory_across_a_restart_and_when_all_of_it_is_due() {
    // At either size the payloads total more than `MEMORY_LIMIT_MIB`.
    let count = read_env_count("PENDING", select_size(4000, 1_000_000));
    let payload_size = select_size(64 * KIB, KIB);
    let mut sender = SenderFixture::with_storage(Storage::new_sled(), &[]).await;
    let sink = Sink::start(None);
    let _stalled_subscriber = sender.watch_deliveries(None, "").await;

    // An extra tenth measures the enqueue rate, so that the rest can be due after all are stored.
    let started_at = Instant::now();
    let tomorrow = SystemTime::now() + Duration::from_hours(24);
    enqueue_random_payloads(&sender, &sink.url, count / 10, payload_size, Some(tomorrow)).await;
    let margin = Duration::from_secs(select_size(1, 5) as u64);
    let due_time = SystemTime::now() + started_at.elapsed() * select_size(14, 18) as u32 + margin;
    enqueue_random_payloads(&sender, &sink.url, count, payload_size, Some(due_time)).await;
    assert_memory_bounded(&sender, "pending");

    sender.process.kill().await;
    let killed_at = Instant::now();
    sender.restart().await;
    let store_size_mib = read_store_size_mib(&sender);
    println!("ready {:?} after a kill, with {store_size_mib} MiB on disk", killed_at.elapsed());
    assert_memory_bounded(&sender, "restarted");
    let _stalled_subscriber = sender.watch_deliveries(None, "").await;
    for percent in 1..=100 {
        let arrivals = sink.wait_for_successes(count / 100 * percent);
        let result = tokio::time::timeout(Duration::from_mins(10), arrivals).await;
        result.unwrap_or_else(|_| panic!("deliveries stopped before {percent}% had arrived"));
    }
    assert_memory_bounded(&sender, "all due at once");
}

#[tokio::test]
async fn concurrent_32_mib_payloads_stay_within_the_memory_limit() {
    // At either size the payloads total more than `MEMORY_LIMIT_MIB`.
    let client_count = select_size(9, 24);
    let sender = SenderFixture::start().await;
    let sink = Sink::start(None);
    let payload = generate_payload("large", 32 << 20);
    let unread_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    for index in 0..select_size(1, 3) {
        let url = format!("http://{}/{index}", unread_listener.local_addr().unwrap());
        let request = build_request(
            &url,
            v1::RetryPolicy { attempt_timeout: from_millis(5000), ..build_policy(1, 3) },
        );
        sender.enqueue(v1::EnqueueRequest { payload: payload.clone(), ..request }).await;
    }
    let enqueue_on_new_connection = |index| {
        let request = v1::EnqueueRequest {
            payload: payload.clone(),
            ..build_request(&format!("{}/{index}", sink.url), build_policy(1, 3))
        };
        let mut client = sender.process.connect().sender();
        async move { client.enqueue(request).await.unwrap() }
    };
    join_all((0..client_count).map(enqueue_on_new_connection)).await;
    with_timeout("all deliveries", sink.wait_for_successes(client_count)).await;
    assert_memory_bounded(&sender, "32 MiB payloads");
}

#[tokio::test]
async fn oversized_requests_are_rejected_with_the_flag_name_under_a_memory_cap() {
    let storage = Storage::new_sled();
    let mut command = wrap_in_shell("ulimit -d 393216; exec", &storage.build_command());
    let mut sender = SenderFixture::from_process(Process::start(&mut command).await, storage);
    let receiver = Receiver::with_status(200);
    let valid = build_request(&receiver.url, build_policy(1, 1));
    let with_payload_size =
        |size| v1::EnqueueRequest { payload: vec![0; size].into(), ..valid.clone() };
    let headers = [("a".into(), "a".repeat(30 << 20))].into();
    for (deliveries, flag) in [
        (vec![with_payload_size((32 << 20) + 1)], "--max-payload"),
        (vec![with_payload_size(500 << 20)], "--max-request"),
        (vec![v1::EnqueueRequest::default(); 1_000_000], "--max-batch"),
        (vec![v1::EnqueueRequest { headers, ..valid.clone() }], "--max-headers"),
        (vec![build_request(&receiver.url, build_policy(1, u32::MAX))], "--max-attempts"),
    ] {
        let error =
            sender.client.enqueue_batch(v1::EnqueueBatchRequest { deliveries }).await.unwrap_err();
        assert!(error.message().contains(flag), "{flag}: {error:?}");
    }
    let fire_request =
        v1::FireRequest { shots: vec![v1::Shot::default(); 2_000_000], ..Default::default() };
    assert!(sender.client.fire(fire_request).await.unwrap_err().message().contains("--max-shots"));
    assert_memory_bounded(&sender, "rejected requests");
}

/// Enqueues `delivery_count` deliveries across 2,000 destinations that never respond, and asserts
/// that a healthy destination is still served. `shell_prefix` sets the sender's resource limits.
async fn assert_healthy_destination_is_served(
    shell_prefix: &str,
    delivery_count: usize,
    hanging_policy: v1::RetryPolicy,
    expect_timeouts: bool,
) {
    hookproof_runtime::daemon::raise_file_limit();
    let listeners: Vec<_> = (0..2000).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let healthy = Receiver::with_status(200);
    let storage = Storage::new_sled();
    let mut command = wrap_in_shell(shell_prefix, storage.build_command().args(["--log", "error"]));
    let sender = SenderFixture::from_process(Process::start(&mut command).await, storage);

    let hanging_requests = listeners.iter().cycle().take(delivery_count).map(|listener| {
        let url = format!("http://{}/", listener.local_addr().unwrap());
        build_request(&url, hanging_policy.clone())
    });
    let hanging_ids = sender.enqueue_batch(hanging_requests).await;
    let healthy_requests = vec![build_request(&healthy.url, build_policy(1, 1)); 50];
    for id in sender.enqueue_batch(healthy_requests).await {
        assert_eq!(sender.wait_for_outcome(&id).await.state(), State::Delivered);
    }
    if expect_timeouts {
        for id in hanging_ids {
            let delivery = sender.wait_for_outcome(&id).await;
            assert_eq!(get_last_reply(&delivery).failure(), v1::Failure::Timeout);
        }
    }
    assert_memory_bounded(&sender, "2,000 destinations");
}

#[tokio::test]
async fn hanging_destinations_neither_exhaust_sockets_nor_block_a_healthy_one() {
    // With a low file limit, the healthy destination has to wait for attempts to time out.
    let policy = v1::RetryPolicy { attempt_timeout: from_millis(300), ..build_policy(1, 1) };
    assert_healthy_destination_is_served("ulimit -n 1024; exec", 2000, policy, true).await;
    // With the default limit, it is served although no attempt times out during the test.
    assert_healthy_destination_is_served("exec", 10_000, build_policy(1, 1), false).await;
}

#[tokio::test]
async fn retention_bounds_the_store_size_under_steady_load() {
    let sender = SenderFixture::with_storage(Storage::new_sled(), &["--retention", "200ms"]).await;
    let sink = Sink::start(None);
    // Each round has about 10 MiB of payloads at either size.
    let round_size = select_size(625, 10_000);
    let payload_size = select_size(16 * KIB, KIB);
    let mut sizes_mib = Vec::new();
    for round in 1..=read_env_count("SOAK_ROUNDS", select_size(12, 30)) {
        enqueue_random_payloads(&sender, &sink.url, round_size, payload_size, None).await;
        with_timeout("all deliveries", sink.wait_for_successes(round * round_size)).await;
        let is_store_empty = async || {
            let request = v1::ListDeliveriesRequest { page_size: 1, ..Default::default() };
            let page = sender.client.clone().list_deliveries(request).await.unwrap();
            page.get_ref().deliveries.is_empty()
        };
        wait_until("retention to delete all deliveries", is_store_empty).await;
        sizes_mib.push(read_store_size_mib(&sender));
    }
    println!("MiB on disk after each 10 MiB of payloads: {sizes_mib:?}");
    // The bound is the write-ahead log, two checkpoints and a compaction's output. Without
    // compaction and reuse of the log, each round would add at least 10 MiB.
    assert!(sizes_mib.iter().all(|size_mib| *size_mib < 100), "{sizes_mib:?}");
    assert_memory_bounded(&sender, "steady load");
}
