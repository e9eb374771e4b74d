//! What must hold for every fixture.

use std::{fmt::Debug, fs, process::Stdio, time::Duration};

use hookproof_integration_tests::{
    Process, RecordedRequest, SECRET, build_signing, has_valid_signature,
    postgres::{connect_client, execute_sql},
    sender::*,
    store_fixture::{
        FixtureKind, IN_FLIGHT_EVENT_ID, ORIGIN, Recording, build_sender_flags, expand_payload,
    },
};
use hookproof_proto::v1::{self, DeadLetterReason, State};
use tonic::Code;

use crate::fixture::{Fixture, UpgradedSender, get_fixture_directory, load_storage};

/// Compares one message at a time, so that a failure prints only the first difference.
fn assert_messages_equal<M: PartialEq + Debug>(actual: &[M], expected: &[M], section: &str) {
    for (actual, expected) in actual.iter().zip(expected) {
        assert_eq!(actual, expected, "in the section {section}");
    }
    assert_eq!(actual.len(), expected.len(), "the length of the section {section}");
}

pub async fn assert_contents_unchanged(upgraded: &UpgradedSender, fixture: Fixture) {
    let mut current = Recording::default();
    current.add_store_contents(&upgraded.sender).await;
    let recordings = [&current, &upgraded.recording];
    for section in ["get", "list", "list_scheduled", "list_dead_lettered", "list_by_label"] {
        let [actual, mut expected] =
            recordings.map(|recording| recording.list_messages::<v1::Delivery>(section));
        // Version 0.1.0 stored the run number, but did not return it.
        for delivery in expected.iter_mut().filter(|delivery| delivery.run == 0) {
            delivery.run = delivery.replays.len() as u32 + 1;
        }
        // Nor did it return the size of a payload.
        for (expected, actual) in expected.iter_mut().zip(&actual) {
            expected.payload_size = match section {
                "get" => expand_payload(&expected.payload).len() as u64,
                _ => actual.payload_size,
            };
        }
        assert_messages_equal(&actual, &expected, section);
    }
    for section in ["get_endpoint", "list_endpoints"] {
        let [actual, expected] =
            recordings.map(|recording| recording.list_messages::<v1::Endpoint>(section));
        assert_messages_equal(&actual, &expected, section);
    }
    let [mut actual, mut expected] =
        recordings.map(|recording| recording.list_messages::<v1::WatchDeliveriesResponse>("watch"));
    if fixture.kind == FixtureKind::Backup {
        // A restore starts a new log, which has new cursors.
        for event in actual.iter_mut().chain(&mut expected) {
            event.cursor.clear();
        }
    }
    assert_messages_equal(&actual, &expected, "watch");
}

pub async fn assert_reads_match_recording(fixture: Fixture) {
    let mut upgraded = UpgradedSender::start(fixture).await;
    assert_contents_unchanged(&upgraded, fixture).await;
    // The second start reads whatever the current version wrote during the first.
    upgraded.sender.kill_and_restart().await;
    assert_contents_unchanged(&upgraded, fixture).await;
}

/// Asserts that `request` has the URL, headers, signatures and payload that `delivery` was
/// enqueued with, or those of its endpoint.
fn assert_request_matches(
    request: &RecordedRequest,
    delivery: &v1::Delivery,
    recording: &Recording,
) {
    let (url, headers, signing) = if let Some(endpoint_id) = delivery.labels.get("endpoint") {
        let endpoints = recording.list_messages::<v1::Endpoint>("unmasked_endpoint");
        let endpoint = endpoints.into_iter().find(|endpoint| endpoint.id == *endpoint_id).unwrap();
        (endpoint.url, endpoint.headers, endpoint.signing)
    } else {
        let mut originals = recording.list_messages::<v1::EnqueueRequest>("enqueue_request");
        originals.retain(|original| original.event_id == delivery.event_id);
        let original = originals.remove(0);
        (original.url, original.headers, original.signing)
    };
    let event_id = &delivery.event_id;
    assert!(request.body == expand_payload(&delivery.payload), "the payload of {event_id}");
    assert_eq!(request.get_attempt_number() as usize, delivery.attempts.len() + 1, "{event_id}");
    assert_eq!(request.target, url.replace("user:pass@", ""));
    if url.contains("user:pass@") {
        assert_eq!(request.get_header("authorization"), "Basic dXNlcjpwYXNz");
    }
    for (name, value) in &headers {
        assert_eq!(request.get_header(name), value, "{event_id}");
    }
    let signing = signing.unwrap_or_default();
    for secret in &signing.secrets {
        let single_secret = v1::Signing { secrets: vec![secret.clone()], ..signing.clone() };
        assert!(has_valid_signature(&single_secret, request), "{event_id} with {secret}");
    }
}

/// The encrypted fixture has its key rotated, and the others get their first key.
pub async fn assert_data_survives_a_new_key(fixture: Fixture) {
    let (storage, keys) = (load_storage(fixture).await, KeyFiles::default());
    // These are the payload's first bytes, which compression leaves as they are.
    let has_large_payload = async |storage: &Storage| {
        let text = String::from_utf8_lossy(&storage.read_stored_bytes().await).into_owned();
        text.contains("0 payload") || text.contains(&hex::encode("0 payload"))
    };
    assert!(has_large_payload(&storage).await);
    for is_rotating in [true, false] {
        let edit_flags = |flags: &mut Vec<String>| {
            let old_flag = flags.pop_if(|flag| flag.starts_with("--secret-key-file"));
            let old_flag = old_flag.filter(|_| is_rotating);
            flags.extend(old_flag.map(|flag| flag.replacen("--", "--previous-", 1)));
            flags.extend(keys.build_flags("a").into_iter().chain([METRICS_FLAG.into()]));
        };
        let mut upgraded =
            UpgradedSender::with_edited_flags(fixture, storage.clone(), edit_flags).await;
        upgraded.sender.wait_for_key_rotation().await;
        assert_contents_unchanged(&upgraded, fixture).await;
        upgraded.sender.process.terminate().await;
    }
    assert!(!has_large_payload(&storage).await);
}

pub async fn assert_pending_deliveries_are_delivered(fixture: Fixture) {
    let upgraded = UpgradedSender::start(fixture).await;
    let UpgradedSender { sender, receiver, recording } = &upgraded;
    let mut pending = recording.list_messages::<v1::Delivery>("get");
    pending.retain(|delivery| delivery.state() == State::Scheduled);
    assert_eq!(pending.len(), 16);
    // In reverse, so that only the stored ordering key can put the ordered deliveries in order.
    for delivery in pending.iter().rev() {
        sender.retry_now(&delivery.id, 0).await.unwrap();
    }
    for delivery in &pending {
        assert_eq!(sender.wait_for_outcome(&delivery.id).await.state(), State::Delivered);
        assert_request_matches(&upgraded.get_request(&delivery.event_id), delivery, recording);
    }
    let requests = receiver.list_requests();
    let event_ids = requests.iter().map(RecordedRequest::get_event_id);
    let ordered: Vec<_> = event_ids.filter(|id| id.starts_with("ordered-")).collect();
    assert_eq!(ordered, ["ordered-1", "ordered-2", "ordered-3"]);
}

pub async fn assert_dead_letters_can_be_replayed(fixture: Fixture) {
    use DeadLetterReason::{Exhausted, Expired, NotRetryable};
    let upgraded = UpgradedSender::start(fixture).await;
    let UpgradedSender { sender, recording, .. } = &upgraded;
    let mut dead_letters = recording.list_messages::<v1::Delivery>("get");
    // The other reasons would apply again, since the destination is still blocked or disabled.
    dead_letters.retain(|delivery| {
        let reason = delivery.outcome.as_ref().map(v1::Outcome::reason);
        matches!(reason, Some(Exhausted | Expired | NotRetryable))
    });
    assert_eq!(dead_letters.len(), 4);
    for delivery in &dead_letters {
        assert_eq!(sender.replay_deliveries(filter_by_id(&delivery.id), "").await, 1);
        let outcome = sender.wait_for_outcome(&delivery.id).await.outcome.unwrap();
        let expected_run = delivery.outcome.as_ref().unwrap().run + 1;
        assert_eq!((outcome.state(), outcome.run), (State::Delivered, expected_run));
        assert_request_matches(&upgraded.get_request(&delivery.event_id), delivery, recording);
    }
}

fn list_enqueue_requests(recording: &Recording) -> Vec<v1::EnqueueRequest> {
    let mut requests = recording.list_messages::<v1::EnqueueRequest>("enqueue_request");
    for request in &mut requests {
        request.payload = expand_payload(&request.payload);
        // The sender rejects a `not_before` in the year 2100. Deduplication ignores this field.
        request.not_before = None;
    }
    requests
}

pub async fn assert_repeated_requests_are_duplicates(fixture: Fixture) {
    let mut upgraded = UpgradedSender::start(fixture).await;
    let UpgradedSender { sender, recording, .. } = &mut upgraded;
    let responses = recording.list_messages::<v1::EnqueueResponse>("enqueue_response");
    for (request, original) in list_enqueue_requests(recording).into_iter().zip(responses) {
        let response = sender.client.enqueue(request).await.expect(&original.event_id);
        assert_eq!(response.into_inner(), v1::EnqueueResponse { duplicate: true, ..original });
    }
    let responses = recording.list_messages::<v1::PublishResponse>("publish_response");
    for (request, original) in recording.list_messages("publish_request").into_iter().zip(responses)
    {
        let response = sender.publish_event(request).await;
        assert_eq!(response, v1::PublishResponse { duplicate: true, ..original });
    }
    let requests = recording.list_messages::<v1::ReplayRequest>("replay_request");
    let responses = recording.list_messages::<v1::ReplayResponse>("replay_response");
    for (request, original) in requests.into_iter().zip(responses) {
        assert_eq!(sender.client.replay(request).await.unwrap().into_inner(), original);
    }
    assert_contents_unchanged(&upgraded, fixture).await;
}

pub async fn assert_changed_requests_are_conflicts(fixture: Fixture) {
    let mut upgraded = UpgradedSender::start(fixture).await;
    let UpgradedSender { sender, recording, .. } = &mut upgraded;
    for original in list_enqueue_requests(recording) {
        let headers = [("x-changed".into(), "yes".into())].into();
        let policy = v1::RetryPolicy {
            max_attempts: Some(77),
            ..original.policy.clone().unwrap_or_default()
        };
        for changed in [
            v1::EnqueueRequest { payload: "changed".into(), ..original.clone() },
            v1::EnqueueRequest { headers, ..original.clone() },
            v1::EnqueueRequest { policy: Some(policy), ..original.clone() },
            v1::EnqueueRequest {
                signing: Some(build_signing("paddle", SECRET)),
                ..original.clone()
            },
        ] {
            let error = sender.client.enqueue(changed).await.expect_err(&original.event_id);
            assert_eq!(error.code(), Code::AlreadyExists, "{error}");
        }
    }
    for original in recording.list_messages::<v1::PublishRequest>("publish_request") {
        let changed = v1::PublishRequest { payload: "changed".into(), ..original };
        assert_eq!(
            sender.endpoints.publish(changed).await.unwrap_err().code(),
            Code::AlreadyExists
        );
    }
    for original in recording.list_messages::<v1::ReplayRequest>("replay_request") {
        let changed = v1::ReplayRequest { filter: filter_by_event_id("exhausted"), ..original };
        let error = sender.client.replay(changed).await.unwrap_err();
        assert!(error.message().contains("request_id"), "{error}");
    }
    assert_contents_unchanged(&upgraded, fixture).await;
}

pub async fn assert_ids_and_cursors_continue(fixture: Fixture) {
    let UpgradedSender { mut sender, recording, receiver: _receiver } =
        UpgradedSender::start(fixture).await;
    let purged = recording.list_messages::<v1::Delivery>("purged").remove(0);
    let request = v1::GetDeliveryRequest { delivery_id: purged.id.clone(), include_payload: false };
    assert_eq!(sender.client.get_delivery(request).await.unwrap_err().code(), Code::NotFound);

    let new =
        sender.enqueue_and_wait(build_request(&format!("{ORIGIN}/new"), build_policy(1, 1))).await;
    // Ids have a fixed width, so their text order is their numeric order.
    assert!(new.id > purged.id, "{} does not follow {}", new.id, purged.id);
    assert_eq!(sender.list_deliveries(None).await.last().unwrap().id, new.id);

    let old_events = recording.list_messages::<v1::WatchDeliveriesResponse>("watch");
    let (earlier_events, later_events) = old_events.split_at(old_events.len() / 2);
    let after_cursor = earlier_events.last().unwrap().cursor.clone();
    if fixture.kind == FixtureKind::Backup {
        let request = v1::WatchDeliveriesRequest { after_cursor, ..Default::default() };
        let error = sender.client.watch_deliveries(request).await.unwrap_err();
        assert_eq!(error.code(), Code::OutOfRange);
        return;
    }
    let mut stream = sender.watch_deliveries(None, &after_cursor).await;
    for expected in later_events {
        assert_eq!(&stream.read_event().await, expected);
    }
    let outcome_count = if fixture.kind == FixtureKind::SledKilled { 2 } else { 1 };
    let mut new_events = stream.read_until_outcomes(outcome_count).await;
    new_events.retain(|event| event.event_id != IN_FLIGHT_EVENT_ID);
    let delivery_ids: Vec<_> = new_events.iter().map(|event| &event.delivery_id).collect();
    assert_eq!(delivery_ids, [&new.id; 3]);
}

/// Format 1 stored no published events, so a backfill sends only those from after the upgrade.
pub async fn assert_tenant_can_be_backfilled_and_deleted(fixture: Fixture) {
    let UpgradedSender { sender, recording, receiver: _receiver } =
        UpgradedSender::start(fixture).await;
    let request = recording.list_messages::<v1::PublishRequest>("publish_request").remove(0);
    let tenant = request.tenant.clone();
    sender.publish_event(v1::PublishRequest { event_id: "new".into(), ..request }).await;
    let endpoint = v1::Endpoint {
        tenant: tenant.clone(),
        id: "new".into(),
        url: format!("{ORIGIN}/new"),
        ..Default::default()
    };
    sender.put_endpoint(endpoint).await.unwrap();
    assert_eq!(sender.backfill_endpoint(&tenant, "new").await.unwrap().created, 1);

    let (deleted, retained): (Vec<_>, Vec<_>) =
        sender.list_deliveries(None).await.into_iter().partition(|delivery| {
            delivery.labels.get("tenant") == Some(&tenant)
                && delivery.labels.contains_key("endpoint")
        });
    assert!(deleted.iter().any(|delivery| delivery.event_id != "new"));
    assert_eq!(sender.delete_tenant(&tenant).await.deleted_deliveries, deleted.len() as u64);
    assert_messages_equal(&sender.list_deliveries(None).await, &retained, "list");
}

async fn read_format_version(storage: &Storage) -> i32 {
    match storage {
        Storage::Sled(path, _) => {
            fs::read_to_string(path.join("FORMAT")).unwrap().trim().parse().unwrap()
        }
        Storage::Postgres(url) => {
            let client = connect_client(url).await;
            client.query_one("SELECT format FROM hookproof_head", &[]).await.unwrap().get(0)
        }
    }
}

/// Kills the sender ever later in its startup, until one of the starts has upgraded the store.
pub async fn assert_format_is_upgraded_despite_kills(fixture: Fixture) {
    let storage = load_storage(fixture).await;
    let initial_version = if fixture.kind == FixtureKind::Backup { 2 } else { 1 };
    assert_eq!(read_format_version(&storage).await, initial_version);
    // A restarted sender would repeat the attempt that `SledKilled` has in flight.
    if fixture.kind != FixtureKind::SledKilled {
        let flags =
            build_sender_flags(fixture.kind, &get_fixture_directory(fixture), "http://127.0.0.1:0");
        let mut kill_delay = Duration::from_millis(5);
        while read_format_version(&storage).await == 1 && kill_delay < Duration::from_secs(1) {
            let mut command = storage.build_command();
            command.args(&flags).stdout(Stdio::null()).stderr(Stdio::null());
            let mut child = command.spawn().unwrap();
            tokio::time::sleep(kill_delay).await;
            child.kill().await.unwrap();
            kill_delay = kill_delay * 3 / 2;
        }
    }
    let upgraded = UpgradedSender::with_storage(fixture, storage).await;
    assert_eq!(read_format_version(&upgraded.sender.storage).await, 2);
    assert_contents_unchanged(&upgraded, fixture).await;
}

pub async fn assert_newer_format_is_rejected(fixture: Fixture) {
    let error = match fixture.kind {
        FixtureKind::SledStopped | FixtureKind::SledKilled | FixtureKind::SledEncrypted => {
            let storage = load_storage(fixture).await;
            fs::write(storage.get_path().join("FORMAT"), "99\n").unwrap();
            let error = Process::capture_startup_error(&mut storage.build_command()).await;
            for name in ["db", "wal"] {
                let original = fs::read(get_fixture_directory(fixture).join("store").join(name));
                let current = fs::read(storage.get_path().join(name));
                assert!(current.unwrap() == original.unwrap(), "the file {name} was modified");
            }
            error
        }
        FixtureKind::Backup => {
            let backup = fs::read(get_fixture_directory(fixture).join("store.backup")).unwrap();
            let body = backup.strip_prefix(b"hookproof backup 1\n").unwrap();
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, [b"hookproof backup 99\n", body].concat()).unwrap();
            Storage::new_sled().restore_backup(file.path().to_str().unwrap()).await.unwrap_err()
        }
        FixtureKind::Postgres => {
            let storage = load_storage(fixture).await;
            let Storage::Postgres(url) = &storage else { unreachable!() };
            execute_sql(url, "UPDATE hookproof_head SET format = 99").await;
            Process::capture_startup_error(&mut storage.build_command()).await
        }
    };
    assert!(error.contains("format 99"), "{error}");
}
