//! A verifier under sustained load at its memory limit. To run it for an hour:
//!
//! `HOOKPROOF_SOAK_SECONDS=3600 cargo test --release --workspace --test verifier soak -- --nocapture`

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hookproof_integration_tests::{from_millis, load_generator::read_env_count};
use hookproof_proto::v1::{self, Fault};
use tokio::time::{MissedTickBehavior, interval};
use tonic::Code;

use crate::fixture::*;

const MEMORY_LIMIT_MIB: f64 = 48.0;
const PADDING_BYTES: usize = 8 << 10;
/// A round sends 50 requests, so this interval gives 500 requests per second.
const ROUND_INTERVAL: Duration = Duration::from_millis(100);

/// Sends retries that never complete and an abandoned upload to `busy_inbox`, then verifies one
/// correct delivery on a new inbox. Each of the 45 failing requests has `padding` as a header.
async fn run_round(verifier: &VerifierFixture, busy_inbox: &Inbox, round: u64, padding: &str) {
    let posts = (0..45).map(|index| {
        let body = vec![b'x'; if index == 0 { 100_000 } else { 1024 }];
        let post = busy_inbox.build_post(&format!("{round}-{index}"));
        fetch_status(post.header("x-padding", padding).body(body))
    });
    assert_eq!(join_all(posts).await, [500; 45]);
    busy_inbox.post_event("never-idle").await;
    drop(
        busy_inbox
            .send_raw("POST PATH HTTP/1.1\r\nx-event-id: half\r\ncontent-length: 9999\r\n\r\nhalf")
            .await,
    );

    let inbox = verifier
        .create_inbox([
            build_fault_step(Fault::Hang),
            build_fault_step(Fault::Reset),
            build_status_step(200),
        ])
        .await;
    let mut watch = inbox.watch_events("a").await;
    let held = inbox.send_raw_post("a").await;
    watch.wait_for_attempt().await;
    drop(held);
    watch.wait_for_answer().await;
    assert!(inbox.build_post("a").send().await.is_err());
    assert_eq!(inbox.post_event("a").await, 200);
    let verify_request = v1::VerifyRequest {
        quiet_period: from_millis(0),
        ..inbox.build_verify_request("a", Some(build_declared_policy(3, 0)))
    };
    let verdict = inbox.verify(verify_request).await;
    assert!(verdict.passed, "{}", verdict.report);
    verifier
        .connect_client()
        .delete_inbox(v1::DeleteInboxRequest { inbox: inbox.name })
        .await
        .unwrap();
}

/// Returns whether the second event of `round` has been evicted.
async fn is_round_evicted(inbox: &Inbox, round: u64) -> bool {
    let result = inbox.try_list_attempts(inbox.build_list_request(&format!("{round}-1"))).await;
    result.is_err_and(|status| status.code() == Code::OutOfRange)
}

fn count_open_files(verifier: &VerifierFixture) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", verifier.process.get_pid())).unwrap().count()
}

#[tokio::test]
async fn memory_is_bounded_and_verdicts_are_correct_under_continuous_eviction() {
    let duration = Duration::from_secs(read_env_count("HOOKPROOF_SOAK_SECONDS", 2) as u64);
    let verifier =
        VerifierFixture::start(&["--max-memory", &format!("{MEMORY_LIMIT_MIB}MiB")]).await;
    let busy_inbox = verifier.create_inbox([build_status_step(500), build_status_step(200)]).await;
    let _stalled_subscriber = busy_inbox.watch_events("").await;
    let idle_mib = verifier.process.read_memory_mib("VmRSS");

    // Bodies are evicted before events, but headers are not. So large headers that total the
    // memory limit force the eviction of events within seconds.
    let padding = "x".repeat(PADDING_BYTES);
    let fill_rounds = (((MEMORY_LIMIT_MIB as usize) << 20) / (45 * PADDING_BYTES)) as u64;
    for round in 0..fill_rounds {
        run_round(&verifier, &busy_inbox, round, &padding).await;
    }
    assert!(is_round_evicted(&busy_inbox, 0).await, "the oldest event was not evicted");
    assert!(!is_round_evicted(&busy_inbox, fill_rounds - 1).await, "a recent event was evicted");

    let started_at = Instant::now();
    let mut ticker = interval(ROUND_INTERVAL);
    ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for round in (0..).take_while(|_| started_at.elapsed() < duration) {
        ticker.tick().await;
        run_round(&verifier, &busy_inbox, fill_rounds + round, "").await;
        if round % 600 == 0 {
            println!(
                "{} s: {} requests, {:.1} MiB, {} files",
                started_at.elapsed().as_secs(),
                round * 50,
                verifier.process.read_memory_mib("VmRSS"),
                count_open_files(&verifier),
            );
        }
    }
    let growth_mib = verifier.process.read_memory_mib("VmHWM") - idle_mib;
    println!("peak growth: {growth_mib:.1} MiB, from {idle_mib:.1} MiB");
    assert!(growth_mib < MEMORY_LIMIT_MIB, "memory grew by {growth_mib} MiB");
    let open_file_count = count_open_files(&verifier);
    assert!(open_file_count < 200, "{open_file_count} files are open");
}
