//! Seeded damage at random offsets of small and large embedded stores, checked against their contents.

use std::{collections::BTreeMap, fs, path::PathBuf, time::SystemTime};

use hookproof_integration_tests::{
    Process, Receiver,
    load_generator::{generate_payload, read_env_count},
    sender::*,
};
use hookproof_proto::v1::{self, DeadLetterReason, State};

use crate::store::create_backup;

const ENDPOINT_COUNT: usize = 40;
const SECTOR_BYTES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Damage {
    BitFlip,
    ZeroedSector,
    Truncation,
}

struct OriginalStore {
    storage: Storage,
    /// With their payloads.
    deliveries: BTreeMap<String, v1::Delivery>,
    receiver: Receiver,
}

async fn put_endpoints(sender: &SenderFixture, url: &str) {
    for index in 0..ENDPOINT_COUNT {
        let (tenant, id) = (format!("tenant-{index}"), "main".into());
        let endpoint = v1::Endpoint { tenant, id, url: url.into(), ..Default::default() };
        sender.put_endpoint(endpoint).await.unwrap();
    }
}

/// Creates a store with replaced endpoints, and with pending, ordered, ended and purged deliveries.
async fn create_store(payload_bytes: usize, is_killed: bool) -> OriginalStore {
    let mut sender = SenderFixture::with_storage(Storage::new_sled(), &["--log", "off"]).await;
    let receiver = Receiver::with_status(400);
    let mut rng = fastrand::Rng::with_seed(payload_bytes as u64);
    let tomorrow = SystemTime::now() + std::time::Duration::from_hours(24);
    put_endpoints(&sender, &format!("{}?old", receiver.url)).await;
    let batch_count = (payload_bytes >> 20).max(12);
    for batch in 0..batch_count {
        let is_pending = batch % 3 != 0;
        let build_random_request = |index| v1::EnqueueRequest {
            payload: generate_payload(
                &format!("{batch}-{index}"),
                rng.usize(..payload_bytes / batch_count / 5),
            ),
            not_before: is_pending.then(|| tomorrow.into()),
            ordering_key: if is_pending && index < 3 {
                format!("key-{index}")
            } else {
                String::new()
            },
            ..build_request(&receiver.url, build_policy(1, 1))
        };
        let ids = sender.enqueue_batch((0..10).map(build_random_request)).await;
        if !is_pending {
            for id in &ids {
                sender.wait_for_outcome(id).await;
            }
            sender.purge_deliveries(filter_by_id(&ids[4])).await;
        }
        if batch == batch_count / 2 {
            put_endpoints(&sender, &format!("{}?new", receiver.url)).await;
            sender.process.terminate().await;
            sender.restart().await;
        }
    }
    let mut deliveries = BTreeMap::new();
    for delivery in sender.list_deliveries(None).await {
        deliveries.insert(delivery.id.clone(), sender.get_delivery(&delivery.id).await);
    }
    if is_killed {
        sender.process.kill().await;
    } else {
        sender.process.terminate().await;
    }
    OriginalStore { storage: sender.storage, deliveries, receiver }
}

/// Damages one file, and returns its name with the offset of the damage.
fn apply_damage(storage: &Storage, damage: Damage, rng: &mut fastrand::Rng) -> (PathBuf, usize) {
    let mut files = storage.read_files("");
    // A wrong version in FORMAT is refused like a newer one.
    files.retain(|name, content| !content.is_empty() && !name.ends_with("FORMAT"));
    if rng.u8(..4) != 0 {
        files.retain(|name, _| name.ends_with("db") || name.parent().unwrap().ends_with("tables"));
    }
    let (name, content) = rng.choice(files.iter_mut()).unwrap();
    let offset = rng.usize(..content.len());
    match damage {
        Damage::BitFlip => content[offset] ^= 1 << rng.u8(..8),
        Damage::ZeroedSector => {
            content.chunks_mut(SECTOR_BYTES).nth(offset / SECTOR_BYTES).unwrap().fill(0)
        }
        Damage::Truncation => content.truncate(offset),
    }
    fs::write(name, content).unwrap();
    (name.clone(), offset)
}

/// Returns a sender on all that is readable, and the list of losses if it needed `repair`.
async fn start_or_repair(storage: Storage) -> (SenderFixture, Option<String>) {
    let files = storage.read_files("");
    let error = match Process::try_start(&mut storage.build_command()).await {
        Ok(process) => return (SenderFixture::from_process(process, storage), None),
        Err(error) => error,
    };
    assert!(error.contains("hookproof-sender repair"), "{error}");
    let repaired = Storage::new_sled();
    let mut command = repaired.build_command();
    let output = command.arg("repair").arg(storage.get_path()).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(storage.read_files("") == files, "the damaged store was modified");
    let losses = String::from_utf8(output.stdout).unwrap();
    (SenderFixture::with_storage(repaired, &[]).await, Some(losses))
}

/// Returns how many deliveries differ from the original. Each of them must have been reported.
async fn count_affected(
    original: &OriginalStore,
    sender: &SenderFixture,
    listed_losses: Option<&str>,
) -> usize {
    // A start verifies only part of a large store, and a backup reads every row.
    create_backup(sender).await;
    // The first transaction ends the damaged deliveries, and this call waits for a later one.
    sender.cancel_deliveries(filter_by_event_id("none")).await;
    let report = listed_losses.map_or_else(|| sender.process.read_log(), String::from);
    let mut affected_count = 0;
    for (id, expected) in &original.deliveries {
        let request = v1::GetDeliveryRequest { delivery_id: id.clone(), include_payload: true };
        let response = sender.client.clone().get_delivery(request).await;
        let actual = response.ok().and_then(|response| response.into_inner().delivery);
        if actual.as_ref().is_some_and(|actual| {
            assert!(actual.payload == expected.payload, "{id} has a wrong payload");
            (actual.state, &actual.outcome, &actual.attempts)
                == (expected.state, &expected.outcome, &expected.attempts)
        }) {
            continue;
        }
        affected_count += 1;
        if listed_losses.is_some() {
            assert!(
                report.contains(id)
                    || report.contains("some acknowledged commits")
                    || report.contains("both the states"),
                "{id}: {report}"
            );
            continue;
        }
        assert!(report.contains(id), "{id} changed silently: {report}");
        let listed = sender.list_deliveries(filter_by_id(id)).await.pop().unwrap();
        if expected.state() == State::Scheduled {
            assert_eq!(get_outcome(&listed), (State::DeadLettered, DeadLetterReason::Damaged));
        } else {
            assert_eq!(get_outcome(&listed).0, expected.state());
        }
    }
    for index in 0..ENDPOINT_COUNT {
        let endpoint = sender.get_endpoint(&format!("tenant-{index}"), "main").await.ok();
        match endpoint.filter(|endpoint| !endpoint.disabled) {
            Some(endpoint) => assert!(endpoint.url.ends_with("?new")),
            None => assert!(listed_losses.is_some()),
        }
    }
    if listed_losses.is_none() {
        assert_eq!(sender.list_deliveries(None).await.len(), original.deliveries.len());
    }
    affected_count
}

/// Exercises every remaining row: a backup, the ordering links, a replay and a purge.
async fn assert_store_is_usable(original: &OriginalStore, sender: &SenderFixture) {
    Storage::new_sled().restore_backup(&create_backup(sender).await).await.unwrap();
    sender.cancel_deliveries(filter_by_state(State::Scheduled)).await;
    let request = v1::EnqueueRequest {
        ordering_key: "key-1".into(),
        ..build_request(&original.receiver.url, build_policy(1, 1))
    };
    assert_eq!(list_statuses(&sender.enqueue_and_wait(request).await), [400]);
    for state in [State::Cancelled, State::DeadLettered] {
        sender.purge_deliveries(filter_by_state(state)).await;
    }
    assert!(sender.process.read_log().matches("repairing").count() <= 1);
}

async fn run_sweep(original: &OriginalStore, round_count: usize) {
    for seed in 0..round_count as u64 {
        for damage in [Damage::BitFlip, Damage::ZeroedSector, Damage::Truncation] {
            let storage = original.storage.copy_files();
            let mut rng = fastrand::Rng::with_seed(seed << 8 | damage as u64);
            let (name, offset) = apply_damage(&storage, damage, &mut rng);
            println!("seed {seed}: {damage:?} at offset {offset} of {name:?}");
            let (sender, losses) = start_or_repair(storage).await;
            let affected_count = count_affected(original, &sender, losses.as_deref()).await;
            println!("  {affected_count} affected; needed repair: {}", losses.is_some());
            if damage == Damage::BitFlip {
                assert!(losses.is_none() && affected_count <= 1);
            }
            assert_store_is_usable(original, &sender).await;
        }
    }
}

#[tokio::test]
async fn damage_to_a_small_stopped_store_is_confined_and_reported() {
    run_sweep(&create_store(100_000, false).await, read_env_count("SOAK_ROUNDS", 4)).await;
}

#[tokio::test]
async fn damage_to_a_small_killed_store_is_confined_and_reported() {
    run_sweep(&create_store(2_000_000, true).await, read_env_count("SOAK_ROUNDS", 3)).await;
}

#[tokio::test]
async fn damage_to_a_large_store_is_confined_and_reported() {
    let original = create_store(read_env_count("LARGE_STORE_MIB", 12) << 20, false).await;
    run_sweep(&original, read_env_count("SOAK_ROUNDS", 1).div_ceil(20)).await;
}
