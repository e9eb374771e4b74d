//! Recovery after SIGKILL and SIGTERM.

use std::time::Duration;

use hookproof_integration_tests::{
    Process, Receiver, build_response,
    load_generator::{LoadGenerator, read_env_count},
    sender::*,
};
use hookproof_proto::v1::{self, DeadLetterReason::Exhausted, Failure};

use crate::assertions::{DELIVERED, to_dead_letter};

fn list_failures(delivery: &v1::Delivery) -> Vec<Failure> {
    delivery.attempts.iter().map(|attempt| attempt.reply.as_ref().unwrap().failure()).collect()
}

#[tokio::test]
async fn interrupted_attempt_is_repeated_and_not_counted_against_max_attempts() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::new(|request| async move {
        if request.body == "hold" && request.get_attempt_number() < 3 {
            std::future::pending().await
        } else {
            build_response(200)
        }
    });
    sender.enqueue_and_wait(build_request(&receiver.url, build_policy(1, 1))).await;
    let id = sender
        .enqueue(v1::EnqueueRequest {
            payload: "hold".into(),
            ..build_request(&receiver.url, build_policy(HOUR_MS, 1))
        })
        .await;
    receiver.wait_for_requests(2).await;
    sender.kill_and_restart().await;
    receiver.wait_for_requests(3).await;
    assert!(sender.process.terminate().await.success());
    sender.restart().await;
    let delivery = sender.wait_for_outcome(&id).await;
    assert_eq!(
        list_failures(&delivery),
        [Failure::Interrupted, Failure::Interrupted, Failure::Unspecified]
    );
    assert_eq!((get_outcome(&delivery), receiver.list_requests().len()), (DELIVERED, 4));
}

#[tokio::test]
async fn sixth_consecutive_interruption_counts_as_a_failure() {
    let mut sender = SenderFixture::with_storage(Storage::new_sled(), &[]).await;
    let receiver = Receiver::new(|_| std::future::pending());
    let id = sender.enqueue(build_request(&receiver.url, build_policy(1, 1))).await;
    for count in 1..=6 {
        receiver.wait_for_requests(count).await;
        sender.kill_and_restart().await;
    }
    let delivery = sender.wait_for_outcome(&id).await;
    assert_eq!(
        (get_outcome(&delivery), list_failures(&delivery)),
        (to_dead_letter(Exhausted), vec![Failure::Interrupted; 6])
    );
}

#[tokio::test]
async fn pending_retry_keeps_its_due_time_across_a_crash() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_statuses(&[503, 200]);
    let id = sender.enqueue(build_request(&receiver.url, build_policy(1500, 2))).await;
    sender.wait_for_attempt(&id, 1).await;
    sender.kill_and_restart().await;
    assert_eq!(list_statuses(&sender.wait_for_outcome(&id).await), [503, 200]);
    let requests = receiver.list_requests();
    assert!(requests[1].received_at >= requests[0].received_at + Duration::from_millis(1500));
}

/// Set `SOAK_ROUNDS=200` for a soak run, and `SOAK_SEED` to vary the load.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_acknowledged_delivery_is_lost_to_kills_at_random_moments() {
    let seed = read_env_count("SOAK_SEED", 1) as u64;
    let mut random = fastrand::Rng::with_seed(seed);
    let load = LoadGenerator::new();
    let storage = Storage::create_empty().await;
    let mut startup_duration = Duration::from_millis(20);
    for round in 0..read_env_count("SOAK_ROUNDS", 5) {
        // The sleep picks a random moment during startup. In round 0 the store is still being
        // created.
        let mut starting_process = Process::spawn(&mut storage.build_command());
        tokio::time::sleep(startup_duration.mul_f64(random.f64())).await;
        starting_process.kill().await;

        let started_at = std::time::Instant::now();
        let mut sender = SenderFixture::with_storage(storage.clone(), &[]).await;
        startup_duration = started_at.elapsed();
        let large_batch = (round % 25 == 3).then(|| {
            let load = load.clone();
            let mut client = sender.client.clone();
            tokio::spawn(async move { load.send_batch(&mut client, &[32 << 20, 0]).await })
        });
        let tasks = load.start_load(&sender.client, &mut random).await;
        sender.process.kill().await;
        tasks.join_all().await;
        if let Some(large_batch) = large_batch {
            large_batch.await.unwrap();
        }
    }
    load.assert_nothing_lost(&SenderFixture::with_storage(storage, &[]).await).await;
}
