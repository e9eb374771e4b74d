//! The embedded store's data directory: startup errors that must not modify it, and backups.

use std::{fs, os::unix::fs::PermissionsExt};

use hookproof_integration_tests::{
    Process, Receiver, build_command,
    load_generator::{LoadGenerator, generate_payload},
    sender::*,
    wait_until,
};
use hookproof_proto::v1::{self, State};
use tonic::Code;

use crate::assertions::{DELIVERED, assert_rejected};

async fn assert_startup_fails(storage: &Storage, expected_error: &str) {
    let before = storage.read_files("");
    let error = Process::capture_startup_error(&mut storage.build_command()).await;
    assert!(error.contains(expected_error), "{error}");
    assert!(storage.read_files("") == before, "the failed start modified the data directory");
}

/// Creates a stopped store with 300 dead letters of 4 KiB each, written in 30 batches.
async fn create_populated_store() -> Storage {
    let mut sender = SenderFixture::with_storage(Storage::new_sled(), &["--log", "off"]).await;
    let receiver = Receiver::with_status(400);
    for batch in 0..30 {
        let build_dead_letter_request = |index| v1::EnqueueRequest {
            payload: generate_payload(&format!("{batch}-{index}"), 4096),
            ..build_request(&receiver.url, build_policy(1, 1))
        };
        sender.enqueue_batch((0..10).map(build_dead_letter_request)).await;
    }
    sender.watch_deliveries(None, "").await.read_until_outcomes(300).await;
    sender.process.terminate().await;
    sender.storage
}

#[tokio::test]
async fn locked_or_newer_store_is_rejected_and_the_data_directory_is_private() {
    let mut sender = SenderFixture::with_storage(Storage::new_sled(), &[]).await;
    assert_startup_fails(&sender.storage, "another sender").await;
    sender.process.terminate().await;
    assert_eq!(
        fs::metadata(sender.storage.get_path()).unwrap().permissions().mode() & 0o777,
        0o700
    );
    fs::write(sender.storage.get_path().join("FORMAT"), "99\n").unwrap();
    assert_startup_fails(&sender.storage, "format 99").await;
}

#[tokio::test]
async fn damaged_store_is_rejected_and_left_unmodified() {
    let storage = create_populated_store().await;
    let db = storage.get_path().join("db");
    let intact = fs::read(&db).unwrap();
    let mut corrupted = intact.clone();
    corrupted.chunks_mut(10).for_each(|chunk| chunk[chunk.len() / 2] ^= 0xff);
    for damaged in [
        Vec::new(),
        intact[..intact.len() / 2].into(),
        generate_payload("noise", intact.len()).into(),
        corrupted,
    ] {
        fs::write(&db, damaged).unwrap();
        assert_startup_fails(&storage, "hookproof-sender repair").await;
    }
    fs::remove_file(&db).unwrap();
    assert_startup_fails(&storage, "damaged").await;
    fs::write(&db, intact).unwrap();
    assert_eq!(
        SenderFixture::with_storage(storage, &[])
            .await
            .list_deliveries(filter_by_state(State::DeadLettered))
            .await
            .len(),
        300
    );
}

#[tokio::test]
async fn partial_snapshot_is_ignored_and_large_values_create_no_blob_files() {
    let storage = create_populated_store().await;
    fs::write(storage.get_path().join("snap.7FFFFFFFFFFFFFFF.generating"), "torn").unwrap();
    let sender = SenderFixture::with_storage(storage.clone(), &[]).await;
    let receiver = Receiver::with_status(200);
    let build_large_request = |index: usize| v1::EnqueueRequest {
        payload: generate_payload(&index.to_string(), 8000 << (index % 8)),
        labels: [("noise".into(), encode_hex(&generate_payload(&index.to_string(), 30_000)))]
            .into(),
        ..build_request(&receiver.url, build_policy(1, 1))
    };
    sender.enqueue_batch((0..40).map(build_large_request)).await;
    assert_eq!(sender.list_deliveries(None).await.len(), 340);
    assert_eq!(fs::read_dir(storage.get_path().join("blobs")).unwrap().count(), 0);
}

fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[tokio::test]
async fn purge_returns_disk_space_and_a_dead_letter_costs_about_its_size() {
    let sender = SenderFixture::with_storage(create_populated_store().await, &[]).await;
    assert!(sender.storage.measure_size() > 300 * 4096);
    let ids = sender.list_deliveries(None).await.into_iter().map(|delivery| delivery.id);
    let delivery_ids = ids.enumerate().filter(|(index, _)| index % 10 != 0).map(|(_, id)| id);
    let filter = v1::DeliveryFilter { delivery_ids: delivery_ids.collect(), ..Default::default() };
    assert_eq!(sender.purge_deliveries(Some(filter)).await, 270);
    // sled's file has a minimum size, and the record of the removal copies the recent events.
    let sled_size = fs::metadata(sender.storage.get_path().join("db")).unwrap().len();
    let is_returned = async || sender.storage.measure_size() < sled_size + 30 * 4096 * 3 / 2;
    wait_until("the space to be returned", is_returned).await;
    assert_eq!(sender.list_deliveries(None).await.len(), 30);
}

#[tokio::test]
async fn enqueue_is_rejected_below_the_disk_reserve() {
    let storage = create_populated_store().await;
    let free_bytes =
        rustix::fs::statvfs(storage.get_path()).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
    let mut sender =
        SenderFixture::with_storage(storage, &["--disk-reserve", &(free_bytes * 2).to_string()])
            .await;
    let result =
        sender.client.enqueue(build_request("http://127.0.0.1:1/", build_policy(1, 1))).await;
    assert_rejected(result, Code::ResourceExhausted, &["--disk-reserve"]);
    assert_eq!(sender.purge_deliveries(filter_by_state(State::DeadLettered)).await, 300);
}

pub async fn create_backup(sender: &SenderFixture) -> String {
    let output = build_command("hookproof")
        .args(["backup", "--sender", sender.process.get_address("grpc")])
        .output()
        .await
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[tokio::test]
async fn backup_under_load_is_a_consistent_snapshot() {
    let sender = SenderFixture::with_storage(Storage::new_sled(), &[]).await;
    let load = LoadGenerator::new();
    let producers: Vec<_> = (0..4)
        .map(|seed| {
            tokio::spawn(load.clone().send_random_batches(sender.client.clone(), seed, 300))
        })
        .collect();
    load.wait_for_acknowledged(2500).await;
    let backup = create_backup(&sender).await;
    futures_util::future::join_all(producers).await;
    let count = load.assert_nothing_lost(&sender).await;
    let original = sender.watch_deliveries(None, "").await.read_until_outcomes(count).await;

    let storage = Storage::new_sled();
    storage.restore_backup(&backup).await.unwrap();
    // The address filter blocks the receiver, so the restored sender ends its pending deliveries
    // without sending them.
    let restored =
        SenderFixture::with_storage(storage, &["--allow-net", "127.0.0.2/32", "--log", "off"])
            .await;
    let deliveries = restored.list_deliveries(None).await;
    let log = restored.watch_deliveries(None, "").await.read_until_outcomes(deliveries.len()).await;
    let common_prefix_length = log
        .iter()
        .zip(&original)
        .take_while(|(restored_event, original_event)| {
            (&restored_event.event, restored_event.time, &restored_event.delivery_id)
                == (&original_event.event, original_event.time, &original_event.delivery_id)
        })
        .count();
    let last_original =
        original.last().and_then(|event| event.time).map(|time| (time.seconds, time.nanos));
    assert!(
        log[common_prefix_length..]
            .iter()
            .all(|event| event.time.map(|time| (time.seconds, time.nanos)) > last_original),
        "the restored log omits an event from before the backup"
    );
    assert!(deliveries.len() >= 2500);
    for delivery in deliveries.iter().step_by(37) {
        assert!(
            restored.get_delivery(&delivery.id).await.payload
                == sender.get_delivery(&delivery.id).await.payload
        );
    }
}

#[tokio::test]
async fn restore_resumes_deliveries_reclaims_space_and_rejects_a_truncated_file_or_existing_store()
{
    let sender = SenderFixture::with_storage(create_populated_store().await, &[]).await;
    let receiver = Receiver::with_statuses(&[500, 200]);
    let original_size = sender.storage.measure_size();
    sender.purge_deliveries(filter_by_state(State::DeadLettered)).await;
    let id = sender.enqueue(build_request(&receiver.url, build_policy(HOUR_MS, 2))).await;
    sender.wait_for_attempt(&id, 1).await;
    let backup = create_backup(&sender).await;
    let storage = Storage::new_sled();

    let intact = fs::read(&backup).unwrap();
    let truncated_path = format!("{backup}.cut");
    fs::write(&truncated_path, &intact[..intact.len() - 1]).unwrap();
    assert!(storage.restore_backup(&truncated_path).await.unwrap_err().contains("cut short"));
    assert_startup_fails(&storage, "did not finish").await;
    storage.restore_backup(&backup).await.unwrap();
    assert!(storage.restore_backup(&backup).await.unwrap_err().contains("holds a store already"));

    assert!(storage.measure_size() * 10 < original_size);
    let restored = SenderFixture::with_storage(storage, &[]).await;
    assert_eq!(restored.get_delivery(&id).await, sender.get_delivery(&id).await);
    restored.retry_now(&id, 1).await.unwrap();
    assert_eq!(get_outcome(&restored.wait_for_outcome(&id).await), DELIVERED);
}
