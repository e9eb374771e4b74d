//! Readiness and the gauges while the disk is stalled or slow.

use std::{fs, path::PathBuf, sync::LazyLock};

use futures_util::future::join_all;
use hookproof_integration_tests::{Process, Receiver, build_example, sender::*};
use hookproof_proto::v1::{self, State};
use tempfile::NamedTempFile;

/// Longer than any test, so a scrape that waited for the disk would time out.
const STALL_MILLISECONDS: &str = "3600000";

static LIBRARY_PATH: LazyLock<PathBuf> = LazyLock::new(|| build_example("sync_faults"));

/// Returns the sender, and the file that holds the delay of each of its syncs.
async fn start_sender(flags: &[&str]) -> (SenderFixture, NamedTempFile) {
    let (storage, delay_file) = (Storage::new_sled(), NamedTempFile::new().unwrap());
    let mut command = storage.build_command();
    command.env("LD_PRELOAD", &*LIBRARY_PATH).env("SYNC_DELAY_FILE", delay_file.path());
    let process = Process::start(command.arg(METRICS_FLAG).args(flags)).await;
    (SenderFixture::from_process(process, storage), delay_file)
}

#[tokio::test]
async fn idle_sender_reports_a_stalled_disk_and_its_recovery() {
    let (sender, delay_file) = start_sender(&[]).await;
    sender.wait_until_recovered().await;
    fs::write(&delay_file, STALL_MILLISECONDS).unwrap();
    sender.wait_until_stalled().await;
    fs::write(&delay_file, "0").unwrap();
    sender.wait_until_recovered().await;
}

#[tokio::test]
async fn gauges_keep_their_values_while_a_commit_is_stalled() {
    let (sender, delay_file) = start_sender(&[]).await;
    let receiver = Receiver::with_status(400);
    let request = build_request(&receiver.url, build_policy(1, 1));
    sender.enqueue_and_wait(request.clone()).await;
    fs::write(&delay_file, STALL_MILLISECONDS).unwrap();
    let observe_stall = async {
        sender.wait_until_stalled().await;
        assert_eq!(sender.scrape_gauge("dead_letter_depth").await, 1.0);
        fs::write(&delay_file, "0").unwrap();
    };
    let (delivery, ()) = tokio::join!(sender.enqueue_and_wait(request), observe_stall);
    assert_eq!(delivery.state(), State::DeadLettered);
    assert_eq!(sender.scrape_gauge("dead_letter_depth").await, 2.0);
    sender.wait_until_recovered().await;
}

#[tokio::test]
async fn sender_stays_ready_while_calls_queue_for_longer_than_the_stall_timeout() {
    // A batch of 256 fills a commit, so the last call waits for 12 syncs, or 4.8 s.
    let (sender, delay_file) = start_sender(&["--stall-timeout=4s"]).await;
    let (receiver, _barrier) = Receiver::with_barrier(|_| 200);
    let request = v1::EnqueueRequest { url: receiver.url.clone(), ..Default::default() };
    fs::write(&delay_file, "400").unwrap();
    join_all((0..12).map(|_| sender.enqueue_batch(vec![request.clone(); 256]))).await;
    assert_eq!(sender.fetch_metrics_path("/readyz").await.0, 200);
    assert_eq!(sender.scrape_gauge("queue_depth").await, 12.0 * 256.0);
    let log = sender.process.read_log();
    assert!(!log.contains("not ready"), "{log}");
}

#[tokio::test]
async fn calls_that_time_out_during_a_stall_stay_within_the_memory_limit() {
    let (mut sender, delay_file) = start_sender(&[]).await;
    let receiver = Receiver::with_status(200);
    let payload = vec![b'a'; 4 << 20].into();
    let request =
        v1::EnqueueRequest { payload, ..build_request(&receiver.url, build_policy(1, 1)) };
    fs::write(&delay_file, STALL_MILLISECONDS).unwrap();
    for _ in 0..10 {
        let enqueue = async |_| {
            let mut request = tonic::Request::new(request.clone());
            request.set_timeout(std::time::Duration::from_millis(300));
            sender.client.clone().enqueue(request).await.unwrap_err()
        };
        join_all((0..10).map(enqueue)).await;
    }
    let peak_mib = sender.process.read_memory_mib("VmHWM");
    assert!(peak_mib < 256.0, "{peak_mib} MiB");
    fs::write(&delay_file, "0").unwrap();
    sender.client.enqueue(request).await.unwrap();
}
