//! Ended deliveries cost disk space only. `ENDED` sets their number.

use std::{fs, time::Instant};

use hookproof_integration_tests::{
    load_generator::{generate_payload, read_env_count},
    sender::*,
    sink::Sink,
    wait_until, with_timeout,
};
use hookproof_proto::v1::{self, State};

use crate::{KIB, assert_memory_bounded};

const BATCH_SIZE: usize = 500;
const IDLE_MEMORY_LIMIT_MIB: f64 = 128.0;
/// The write-ahead log, sled's file, and the tables that a start verifies.
const STARTUP_READ_LIMIT_MIB: u64 = 160;

fn read_input_mib(sender: &SenderFixture) -> u64 {
    let counters = fs::read_to_string(format!("/proc/{}/io", sender.process.get_pid())).unwrap();
    let byte_count = counters.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap();
    byte_count.parse::<u64>().unwrap() >> 20
}

/// The first delivery of each batch has a label and a URL of its own.
async fn deliver_batch(sender: &SenderFixture, sink: &Sink, batch_number: usize) {
    let build_batch_request = |index| {
        let event_id = format!("{batch_number}-{index}");
        let name = if index == 0 { &event_id } else { "common" };
        v1::EnqueueRequest {
            payload: generate_payload(&event_id, KIB),
            labels: [("name".into(), name.into())].into(),
            event_id: event_id.clone(),
            ..build_request(&format!("{}/{name}/", sink.url), build_policy(1, 3))
        }
    };
    sender.enqueue_batch((0..BATCH_SIZE).map(build_batch_request)).await;
    with_timeout("the earlier batches", sink.wait_for_successes(batch_number * BATCH_SIZE)).await;
}

async fn measure_history(sender: &mut SenderFixture, sink: &Sink, count: usize) {
    assert_memory_bounded(sender, "delivering");
    sender.process.kill().await;
    let killed_at = Instant::now();
    sender.restart().await;
    let (ready_after, input_mib) = (killed_at.elapsed(), read_input_mib(sender));
    println!("{count} ended: ready {ready_after:?} after a kill, having read {input_mib} MiB");
    assert!(input_mib < STARTUP_READ_LIMIT_MIB);

    let url_prefix = format!("{}/7-0/", sink.url);
    for (description, filter) in [
        ("label", filter_by_label("name", "7-0")),
        ("event id", filter_by_event_id("7-0")),
        ("URL prefix", Some(v1::DeliveryFilter { url_prefix, ..Default::default() })),
    ] {
        let started_at = Instant::now();
        assert_eq!(sender.list_deliveries(filter).await.len(), 1, "{description}");
        println!("{count} ended: search by {description} in {:?}", started_at.elapsed());
    }
    let (resident_mib, size) =
        (sender.process.read_memory_mib("VmRSS"), sender.storage.measure_size());
    println!(
        "{count} ended: {resident_mib:.0} MiB resident, {} B of disk each",
        size / count as u64
    );
    assert!(resident_mib < IDLE_MEMORY_LIMIT_MIB);
}

#[tokio::test]
#[ignore = "needs a release build; `soak scale` runs it"]
async fn memory_and_startup_do_not_grow_with_ended_deliveries_and_purge_returns_their_space() {
    let batch_count = read_env_count("ENDED", 5_000_000) / BATCH_SIZE;
    let mut sender = SenderFixture::with_storage(Storage::new_sled(), &["--log", "error"]).await;
    let sink = Sink::start(None);
    for batch_number in 0..batch_count {
        deliver_batch(&sender, &sink, batch_number).await;
        let count = (batch_number + 1) * BATCH_SIZE;
        if count == 300_000 || batch_number + 1 == batch_count {
            let is_drained =
                async || sender.list_deliveries(filter_by_state(State::InFlight)).await.is_empty();
            with_timeout("the last batch", sink.wait_for_successes(count)).await;
            wait_until("the last outcome", is_drained).await;
            let is_small = async || sender.process.read_memory_mib("VmRSS") < IDLE_MEMORY_LIMIT_MIB;
            wait_until("idle memory to be within its limit", is_small).await;
            measure_history(&mut sender, &sink, count).await;
        }
    }

    let full_size = sender.storage.measure_size();
    let purged_count = sender.purge_deliveries(filter_by_state(State::Delivered)).await;
    assert_eq!(purged_count as usize, batch_count * BATCH_SIZE);
    // The removal records remain for an hour.
    let is_returned = async || sender.storage.measure_size() < full_size / 10;
    wait_until("the space to be returned", is_returned).await;
    println!("purged: {} of {} MiB on disk", sender.storage.measure_size() >> 20, full_size >> 20);
    assert_memory_bounded(&sender, "purged");
}
