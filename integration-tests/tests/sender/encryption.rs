//! Encryption at rest and key rotation, checked against the stored bytes.

use std::{collections::BTreeSet, fs, time::Duration};

use hookproof_integration_tests::{Process, Receiver, sender::*, wait_until};
use hookproof_proto::v1::{self, State};

use crate::store::create_backup;

async fn assert_deliveries_are_unchanged(sender: &SenderFixture, expected: &[v1::Delivery]) {
    for delivery in expected {
        assert_eq!(&sender.get_delivery(&delivery.id).await, delivery);
    }
}

async fn assert_start_fails(storage: &Storage, flags: Vec<String>, expected: &str) {
    let error = Process::capture_startup_error(storage.build_command().args(flags)).await;
    assert!(error.contains(expected), "{error}");
}

#[tokio::test]
async fn first_key_encrypts_old_and_new_data_and_a_rotation_retires_it() {
    let (storage, keys) = (Storage::create_empty().await, KeyFiles::default());
    let (old_markers, new_markers) = (Markers::generate(), Markers::generate());
    let mut sender = keys.start_sender(&storage, "").await;
    let mut deliveries = old_markers.write_to(&sender).await;
    sender.process.terminate().await;
    let found_parts = old_markers.find_parts_in(&storage.read_stored_bytes().await);
    assert_eq!(found_parts, BTreeSet::from(MARKED_PARTS), "the search must find plaintext");

    let mut sender = keys.start_sender(&storage, "a").await;
    sender.wait_for_key_rotation().await;
    deliveries.extend(new_markers.write_to(&sender).await);
    // The sender is running, so its write-ahead log has the new commits.
    let stored_bytes = storage.read_stored_bytes().await;
    for markers in [&old_markers, &new_markers] {
        assert_eq!(markers.find_parts_in(&stored_bytes), BTreeSet::new());
    }
    let cursor = sender.watch_deliveries(None, "").await.read_event().await.cursor;
    let log = sender.watch_deliveries(None, &cursor).await.read_until_outcomes(6).await;
    sender.process.terminate().await;

    assert_start_fails(&storage, keys.build_flags(""), "give its key").await;
    assert_start_fails(&storage, keys.build_flags("b"), "--previous-secret-key-file").await;
    assert_start_fails(&storage, keys.build_flags("bc"), "different key").await;
    let mut sender = keys.start_sender(&storage, "ba").await;
    sender.wait_for_key_rotation().await;
    assert!(sender.process.read_log().contains("no other key is needed"));
    sender.process.kill().await;

    assert_start_fails(&storage, keys.build_flags("a"), "different key").await;
    let sender = keys.start_sender(&storage, "b").await;
    assert_deliveries_are_unchanged(&sender, &deliveries).await;
    assert_eq!(sender.watch_deliveries(None, &cursor).await.read_until_outcomes(6).await, log);
}

#[tokio::test]
async fn pending_deliveries_survive_kills_during_a_rotation() {
    let (storage, keys) = (Storage::create_empty().await, KeyFiles::default());
    let receiver = Receiver::with_statuses(&[500, 200]);
    let mut sender = keys.start_sender(&storage, "a").await;
    let build_payload = |index: usize| vec![index as u8; 40_000];
    let requests = (0..20).map(|index| v1::EnqueueRequest {
        payload: build_payload(index).into(),
        event_id: index.to_string(),
        ..build_request(&receiver.url, build_policy(3_600_000, 2))
    });
    let ids = sender.enqueue_batch(requests).await;
    for id in &ids {
        sender.wait_for_attempt(id, 1).await;
    }
    sender.process.terminate().await;

    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..4 {
        let mut sender = keys.start_sender(&storage, "ba").await;
        tokio::time::sleep(Duration::from_millis(random.u64(..150))).await;
        sender.process.kill().await;
    }
    let mut sender = keys.start_sender(&storage, "ba").await;
    sender.wait_for_key_rotation().await;
    sender.process.kill().await;

    let sender = keys.start_sender(&storage, "b").await;
    for id in &ids {
        sender.retry_now(id, 1).await.unwrap();
        assert_eq!(sender.wait_for_outcome(id).await.state(), State::Delivered);
    }
    let requests = receiver.list_requests();
    assert_eq!(requests.len(), 2 * ids.len());
    for request in requests {
        assert!(request.body == build_payload(request.get_event_id().parse().unwrap()));
    }
}

#[tokio::test]
async fn backup_is_encrypted_and_restores_under_a_new_key() {
    let (storage, keys, markers) = (Storage::new_sled(), KeyFiles::default(), Markers::generate());
    let mut sender = keys.start_sender(&storage, "").await;
    let deliveries = markers.write_to(&sender).await;
    let plain_backup = create_backup(&sender).await;
    let find_parts = |path: &str| markers.find_parts_in(&fs::read(path).unwrap());
    assert_eq!(find_parts(&plain_backup), BTreeSet::from(MARKED_PARTS));
    sender.process.terminate().await;
    let sender = keys.start_sender(&storage, "a").await;
    let encrypted_backup = create_backup(&sender).await;
    assert_eq!(find_parts(&encrypted_backup), BTreeSet::new());

    for (backup, wrong_keys) in [(plain_backup, &[][..]), (encrypted_backup, &["", "b"])] {
        let restored = Storage::new_sled();
        let restore_backup = async |names| {
            let mut command = restored.build_command();
            command.args(["restore", &backup]).args(keys.build_flags(names)).output().await.unwrap()
        };
        for names in wrong_keys {
            let error = String::from_utf8(restore_backup(names).await.stderr).unwrap();
            assert!(error.contains("--secret-key-file"), "{error}");
        }
        let output = restore_backup("ba").await;
        assert!(output.status.success(), "{output:?}");
        assert_eq!(markers.find_parts_in(&restored.read_stored_bytes().await), BTreeSet::new());
        assert_deliveries_are_unchanged(&keys.start_sender(&restored, "b").await, &deliveries)
            .await;
    }
}

#[tokio::test]
async fn rotation_pauses_below_the_disk_reserve_and_still_needs_the_previous_key() {
    let (storage, keys) = (Storage::new_sled(), KeyFiles::default());
    let mut sender = keys.start_sender(&storage, "a").await;
    let deliveries = Markers::generate().write_to(&sender).await;
    sender.process.terminate().await;
    let disk = rustix::fs::statvfs(storage.get_path()).unwrap();
    // The first reserve only rejects new work, and the second prevents every write.
    for factor in [2, 100] {
        let reserve = format!("--disk-reserve={}", disk.f_bavail * disk.f_frsize * factor);
        let mut command = storage.build_command();
        command.args(keys.build_flags("ba")).args([METRICS_FLAG, &reserve]);
        let mut sender =
            SenderFixture::from_process(Process::start(&mut command).await, storage.clone());
        let is_paused = async || sender.process.read_log().contains("key rotation is paused");
        wait_until("the warning", is_paused).await;
        assert_eq!(sender.scrape_gauge("key_rotation_pending").await, 1.0);
        assert_eq!(sender.scrape_gauge("disk_available_bytes").await, 0.0);
        assert_deliveries_are_unchanged(&sender, &deliveries).await;
        sender.process.kill().await;
    }
    keys.start_sender(&storage, "ba").await.wait_for_key_rotation().await;
}

#[tokio::test]
async fn damaged_encrypted_store_is_repaired_and_only_with_its_key() {
    let (storage, keys) = (Storage::new_sled(), KeyFiles::default());
    let mut sender = keys.start_sender(&storage, "a").await;
    let deliveries = Markers::generate().write_to(&sender).await;
    let receiver = Receiver::with_status(500);
    let request = v1::EnqueueRequest {
        payload: vec![0; 200_000].into(),
        ..build_request(&receiver.url, build_policy(3_600_000, 2))
    };
    let id = sender.enqueue(request).await;
    sender.wait_for_attempt(&id, 1).await;
    sender.process.kill().await;
    // The large payload is most of the write-ahead log, so this bit is in its ciphertext.
    let wal_path = storage.get_path().join("wal");
    let mut wal = fs::read(&wal_path).unwrap();
    wal[100_000] ^= 1;
    fs::write(&wal_path, wal).unwrap();

    assert_start_fails(&storage, keys.build_flags("b"), "different key").await;
    let sender = keys.start_sender(&storage, "ba").await;
    let outcome = get_outcome(&sender.wait_for_outcome(&id).await);
    assert_eq!(outcome, (State::DeadLettered, v1::DeadLetterReason::Damaged));
    sender.wait_for_key_rotation().await;
    assert!(sender.get_delivery(&id).await.payload == vec![0; 200_000]);
    assert_deliveries_are_unchanged(&sender, &deliveries).await;
}

#[tokio::test]
async fn key_flags_that_cannot_work_are_rejected() {
    let (storage, keys) = (Storage::new_sled(), KeyFiles::default());
    assert_start_fails(&storage, keys.build_flags("aa"), "needs a key other than this").await;
    let only_previous = keys.build_flags("ab").split_off(1);
    assert_start_fails(&storage, only_previous, "needs --secret-key-file").await;
    let flags = [keys.build_flags("a"), vec!["--max-payload=1GiB".into()]].concat();
    assert_start_fails(&storage, flags, "--max-payload can be at most").await;
}
