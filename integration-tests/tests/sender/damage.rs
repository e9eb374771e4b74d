//! Damage to one known record of a store, before a start or while the sender runs.

use std::{fs, path::Path, time::SystemTime};

use bytes::Bytes;
use hookproof_integration_tests::{
    Process, Receiver, load_generator::generate_payload, postgres::execute_sql, sender::*,
    wait_until,
};
use hookproof_proto::v1::{self, DeadLetterReason, State};
use hookproof_runtime::tls;
use tonic::Code;

use crate::{
    assertions::{DELIVERED, assert_rejected},
    store::create_backup,
};

const DAMAGED: (State, DeadLetterReason) = (State::DeadLettered, DeadLetterReason::Damaged);
const DELIVERY_COUNT: usize = 40;
const TARGET_INDEX: usize = 17;
const PAYLOAD_TABLES: &str = "history/payloads/tables";
const REPAIRED: &str = "the store is repaired";

struct Backlog {
    sender: SenderFixture,
    receiver: Receiver,
    requests: Vec<v1::EnqueueRequest>,
    ids: Vec<String>,
}

impl Backlog {
    /// Enqueues deliveries that wait for RetryNow.
    async fn new(payload_size: usize) -> Self {
        Self::with_storage(Storage::new_sled(), payload_size).await
    }

    async fn with_storage(storage: Storage, payload_size: usize) -> Self {
        let flags = ["--metrics-listen", "127.0.0.1:0"];
        let sender = SenderFixture::with_storage(storage, &flags).await;
        let receiver = Receiver::with_status(200);
        let tomorrow = SystemTime::now() + std::time::Duration::from_hours(24);
        let build_pending_request = |index| v1::EnqueueRequest {
            event_id: format!("event-{index}"),
            payload: generate_payload(&format!("{index}"), payload_size),
            not_before: Some(tomorrow.into()),
            ..build_request(&receiver.url, build_policy(1, 1))
        };
        let requests: Vec<_> = (0..DELIVERY_COUNT).map(build_pending_request).collect();
        let ids = sender.enqueue_batch(requests.clone()).await;
        Self { sender, receiver, requests, ids }
    }

    /// Applies `mask` to `byte_count` bytes of each stored copy of the target's payload.
    fn damage_target(&self, path_prefix: &str, byte_count: usize, mask: u8) {
        let needle = &self.requests[TARGET_INDEX].payload[100..132];
        self.sender.storage.damage_bytes(path_prefix, needle, byte_count, mask);
    }

    /// Afterwards the payloads are in tables, and none is cached.
    async fn stop_and_restart(&mut self) {
        self.sender.process.terminate().await;
        self.sender.restart().await;
    }

    async fn assert_repaired_without_loss(&self) {
        assert_eq!(self.deliver_all().await, [0; 0]);
        assert!(self.sender.process.read_log().contains(REPAIRED));
    }

    /// Makes every delivery due, and returns the indexes of those that end as damaged.
    async fn deliver_all(&self) -> Vec<usize> {
        let mut damaged_indexes = Vec::new();
        for (index, id) in self.ids.iter().enumerate() {
            if let Err(status) = self.sender.retry_now(id, 0).await {
                assert!(status.message().contains("it has ended"), "{status}");
            }
            match get_outcome(&self.sender.wait_for_outcome(id).await) {
                DAMAGED => damaged_indexes.push(index),
                outcome => assert_eq!(outcome, DELIVERED),
            }
        }
        let expected = self.requests.iter().enumerate();
        let expected: Vec<&Bytes> = expected
            .filter(|(index, _)| !damaged_indexes.contains(index))
            .map(|(_, request)| &request.payload)
            .collect();
        let received = self.receiver.list_requests();
        assert!(received.iter().map(|request| &request.body).eq(expected));
        damaged_indexes
    }

    async fn assert_only_target_is_damaged(&self) {
        assert_eq!(self.deliver_all().await, [TARGET_INDEX]);
        let id = &self.ids[TARGET_INDEX];
        assert!(self.sender.process.read_log().contains(id));
        let metrics_url = format!("http://{}/metrics", self.sender.process.get_address("metrics"));
        let client = tls::configure_http_client(tls::build_rootless_config()).build().unwrap();
        let metrics = client.get(metrics_url).send().await.unwrap().text().await.unwrap();
        let is_count = |line: &&str| line.contains(r#"reason="damaged""#) && line.ends_with(" 1");
        assert_eq!(metrics.lines().filter(is_count).count(), 1, "{metrics}");

        self.sender.replay_deliveries(filter_by_id(id), "").await;
        assert_eq!(get_outcome(&self.sender.wait_for_outcome(id).await), DELIVERED);
        let replayed = self.receiver.list_requests().pop().unwrap();
        assert!(replayed.body == self.requests[TARGET_INDEX].payload);
    }
}

fn list_names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

fn find_kept_directory(storage: &Storage) -> String {
    list_names(&storage.get_path()).into_iter().find(|name| name.starts_with("damaged-")).unwrap()
}

#[tokio::test]
async fn flipped_bit_in_a_table_is_corrected_and_the_damaged_file_is_kept() {
    for payload_size in [200, 40_000] {
        let mut backlog = Backlog::new(payload_size).await;
        backlog.sender.process.terminate().await;
        backlog.damage_target(PAYLOAD_TABLES, 1, 1);
        let damaged_tables = backlog.sender.storage.read_files(PAYLOAD_TABLES);
        backlog.sender.restart().await;
        backlog.assert_repaired_without_loss().await;

        let kept_name = find_kept_directory(&backlog.sender.storage);
        let kept = backlog.sender.storage.read_files(&format!("{kept_name}/{PAYLOAD_TABLES}"));
        assert!(kept.values().eq(damaged_tables.values()));
    }
}

#[tokio::test]
async fn flipped_bit_in_the_write_ahead_log_costs_one_delivery() {
    let mut backlog = Backlog::new(200).await;
    backlog.sender.process.kill().await;
    backlog.damage_target("wal", 1, 4);
    backlog.sender.restart().await;
    backlog.assert_only_target_is_damaged().await;
}

#[tokio::test]
async fn damage_is_repaired_by_whichever_operation_meets_it() {
    for operation in ["attempt", "read", "backup"] {
        let mut backlog = Backlog::new(40_000).await;
        backlog.stop_and_restart().await;
        backlog.damage_target(PAYLOAD_TABLES, 1, 128);
        let (sender, id) = (&backlog.sender, &backlog.ids[TARGET_INDEX]);
        if operation == "read" {
            assert!(
                sender.get_delivery(id).await.payload == backlog.requests[TARGET_INDEX].payload
            );
        } else if operation == "backup" {
            let restored = Storage::new_sled();
            restored.restore_backup(&create_backup(sender).await).await.unwrap();
            let restored = SenderFixture::with_storage(restored, &[]).await;
            let payload = restored.get_delivery(id).await.payload;
            assert!(payload == backlog.requests[TARGET_INDEX].payload);
        }
        backlog.assert_repaired_without_loss().await;
    }
}

#[tokio::test]
async fn purge_whose_compaction_meets_damage_completes() {
    let mut backlog = Backlog::new(40_000).await;
    let filter = v1::DeliveryFilter { delivery_ids: backlog.ids[1..].into(), ..Default::default() };
    backlog.sender.cancel_deliveries(Some(filter.clone())).await;
    backlog.stop_and_restart().await;
    backlog.damage_target(PAYLOAD_TABLES, 8, 255);
    assert_eq!(backlog.sender.purge_deliveries(Some(filter)).await, DELIVERY_COUNT as u64 - 1);
    wait_until("the repair", async || backlog.sender.process.read_log().contains(REPAIRED)).await;
    assert_eq!(backlog.sender.list_deliveries(None).await.len(), 1);
    assert!(
        backlog.sender.get_delivery(&backlog.ids[0]).await.payload == backlog.requests[0].payload
    );
}

#[tokio::test]
async fn destroyed_payload_is_never_sent_and_its_event_can_be_enqueued_again() {
    let mut backlog = Backlog::new(40_000).await;
    backlog.sender.process.terminate().await;
    backlog.damage_target(PAYLOAD_TABLES, 8, 255);
    backlog.sender.restart().await;
    let damaged_indexes = backlog.deliver_all().await;
    assert!(damaged_indexes.contains(&TARGET_INDEX) && damaged_indexes.len() <= 3);

    let (sender, id) = (&backlog.sender, &backlog.ids[TARGET_INDEX]);
    let request = v1::GetDeliveryRequest { delivery_id: id.clone(), include_payload: true };
    assert_rejected(sender.client.clone().get_delivery(request).await, Code::DataLoss, &[id]);
    sender.replay_deliveries(filter_by_id(id), "").await;
    assert_eq!(get_outcome(&sender.wait_for_outcome(id).await), DAMAGED);
    let request = v1::EnqueueRequest { not_before: None, ..backlog.requests[TARGET_INDEX].clone() };
    assert_eq!(get_outcome(&sender.enqueue_and_wait(request).await), DELIVERED);
}

#[tokio::test]
async fn start_that_is_killed_at_any_step_of_a_repair_loses_nothing() {
    let mut backlog = Backlog::new(40_000).await;
    backlog.sender.process.terminate().await;
    backlog.damage_target(PAYLOAD_TABLES, 1, 1);
    let storage = backlog.sender.storage.clone();
    let entry_count = list_names(&storage.get_path()).len();

    let mut process = Process::spawn(&mut storage.build_command());
    wait_until("the repair", async || list_names(&storage.get_path()).len() > entry_count).await;
    process.kill().await;
    backlog.sender.restart().await;
    backlog.sender.process.terminate().await;

    // Reverting the renames one by one gives each state that a crash can leave.
    let kept_name = find_kept_directory(&storage);
    for (step, moved_names) in
        [("repair-2-complete", ["db", "conf"]), ("repair-3-installing", ["db", "history"])]
    {
        let copy = storage.copy_files();
        let step_path = copy.get_path().join(step);
        fs::create_dir_all(step_path.join("original")).unwrap();
        for name in list_names(&copy.get_path()) {
            let is_new_file = !["FORMAT", "LOCK", step, &kept_name].contains(&name.as_str());
            if is_new_file && (step.ends_with("complete") || moved_names.contains(&name.as_str())) {
                fs::rename(copy.get_path().join(&name), step_path.join(&name)).unwrap();
            }
        }
        let old_db_directory =
            if step.ends_with("complete") { copy.get_path() } else { step_path.join("original") };
        for name in ["db", "history"] {
            fs::rename(copy.get_path().join(&kept_name).join(name), old_db_directory.join(name))
                .unwrap();
        }
        let sender = SenderFixture::with_storage(copy, &[]).await;
        assert_eq!(sender.list_deliveries(None).await.len(), DELIVERY_COUNT);
        assert!(!sender.process.read_log().contains("repairing"));
    }
    backlog.sender.restart().await;
    assert_eq!(backlog.deliver_all().await, [0; 0]);
}

/// PostgreSQL checks its own files, so its damage shows as rows that are missing or malformed.
#[tokio::test]
async fn damaged_database_rows_cost_only_their_deliveries() {
    let storage = Storage::create_empty().await;
    let Storage::Postgres(url) = storage.clone() else { return };
    let backlog = Backlog::with_storage(storage, 200).await;
    let sql =
        "DELETE FROM hookproof_payloads WHERE id = 3; DELETE FROM hookproof_specs WHERE id = 5;
        UPDATE hookproof_specs SET spec = '\\x00ff' WHERE id = 7";
    execute_sql(&url, sql).await;
    assert_eq!(backlog.deliver_all().await, [2, 4, 6]);
}

#[tokio::test]
async fn repeated_publish_replaces_only_the_destroyed_deliveries() {
    let storage = Storage::create_empty().await;
    let Storage::Postgres(url) = storage.clone() else { return };
    let sender = SenderFixture::with_storage(storage, &[]).await;
    let receiver = Receiver::with_status(200);
    for id in ["a", "b"] {
        let (tenant, url) = ("shop".into(), receiver.url.clone());
        let endpoint = v1::Endpoint { tenant, id: id.into(), url, ..Default::default() };
        sender.put_endpoint(endpoint).await.unwrap();
    }
    let request = v1::PublishRequest {
        tenant: "shop".into(),
        event_type: "paid".into(),
        event_id: "event".into(),
        payload: "{}".into(),
        ..Default::default()
    };
    let first_ids = sender.publish_event(request.clone()).await.delivery_ids;
    // An attempt in flight holds an intact copy of its spec.
    sender.wait_for_outcome(&first_ids[1]).await;
    execute_sql(&url, r"UPDATE hookproof_specs SET spec = '\x00ff' WHERE id = 2").await;

    let second = sender.publish_event(request.clone()).await;
    assert!(!second.duplicate && second.delivery_ids[0] == first_ids[0]);
    let replacement = sender.wait_for_outcome(&second.delivery_ids[1]).await;
    assert!(replacement.id != first_ids[1] && replacement.labels["endpoint"] == "b");
    assert!(sender.publish_event(request).await.duplicate);
}
