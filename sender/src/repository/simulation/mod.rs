//! The conformance test for stores. It runs seeded random sequences of every operation, including
//! crashes and key rotations, on a real store with a simulated clock, and compares each commit with
//! a simple model. If `TEST_DATABASE_URL` is set, it also runs on PostgreSQL.

mod conflicts;
mod model;
mod operations;
mod published_events;
mod round_trips;
mod shared_database;
mod subscriber;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fastrand::Rng;
use hookproof_proto::{time, v1};

use self::{
    model::{INTERRUPTED, MAX_ATTEMPTS, Model, RETRY_DELAY},
    operations::{OperationRunner, build_payload},
    subscriber::{REMOVAL_LIFETIME, Subscriber},
};
use crate::{
    domain::{
        delivery_config::DeliveryConfig,
        delivery_state::ALL_STATES,
        event_log::LogEventKind,
        ids::{DeliveryId, LogPosition, PayloadId},
        scheduler::Scheduler,
        time::{ClockOffset, MonotonicTime},
    },
    parsed_config::ParsedConfig,
    repository::{filter::Filter, handle::Repository, log_scan::LogEntry},
    store::{
        Store,
        embedded::EmbeddedStore,
        encryption::{Cipher, RotationStatus, advance_rotation},
        postgres::{PostgresConfig, PostgresStore},
    },
};

const RESTART_COUNT: usize = 6;

fn assert_matches_model(repository: &mut Repository, model: &Model, rng: &mut Rng) {
    let metadata = repository.store.get_metadata().unwrap();
    for state in ALL_STATES {
        let expected = model.deliveries.iter().filter(|(_, delivery)| delivery.state == state);
        let filter = Filter { states: vec![state], ..Filter::default() };
        let page =
            repository.search_deliveries(&filter, DeliveryId::MIN, metadata.last_delivery, 1000);
        assert_eq!(page.unwrap().ids, Vec::from_iter(expected.map(|(id, _)| *id)), "{state:?}");
    }

    let mut histories = BTreeMap::<_, String>::new();
    let mut after = LogPosition::START;
    while after < metadata.last_event {
        let page = repository.read_log_page(&Filter::default(), after).unwrap();
        for LogEntry { event, .. } in page.entries {
            *histories.entry(event.delivery).or_default() += &match event.kind {
                LogEventKind::Accepted => "a".into(),
                LogEventKind::Attempt { attempt, .. } => (attempt.number % 10).to_string(),
                LogEventKind::Outcome(_) => "o".into(),
                LogEventKind::Replayed(_) => "r".into(),
            };
        }
        after = page.scanned_through;
    }
    let expected = model.deliveries.iter().map(|(id, delivery)| (*id, delivery.history.clone()));
    assert_eq!(histories, expected.collect());

    let id = DeliveryId(rng.u64(1..=metadata.last_delivery.0.max(1)));
    let expected = model.deliveries.get(&id).map(|delivery| build_payload(delivery.event));
    let delivery = repository.get_delivery(&metadata.format_delivery_name(id), true);
    assert_eq!(delivery.ok().map(|delivery| delivery.payload), expected);
    if expected.is_none() {
        let payloads = repository.store.get_payloads(&[(PayloadId::from_first_delivery(id), 10)]);
        assert!(payloads.unwrap().is_empty(), "the payload of purged {id:?} is still stored");
    }
}

fn build_config() -> Arc<ParsedConfig> {
    let policy = v1::RetryPolicy {
        max_attempts: Some(MAX_ATTEMPTS),
        schedule: vec![time::to_proto(RETRY_DELAY)],
        ..Default::default()
    };
    let url = "http://receiver.test/".into();
    Arc::new(
        ParsedConfig::new(DeliveryConfig { url, policy: Some(policy), ..Default::default() })
            .unwrap(),
    )
}

fn run_simulation(seed: u64, open_store: impl Fn() -> Box<dyn Store>) {
    let config = &build_config();
    let rng = &mut Rng::with_seed(seed);
    let mut committed_model = Model::default();
    let mut claims = Vec::new();
    let mut now = MonotonicTime::from_micros(1_000_000);
    let mut subscriber = None;
    let mut secrets = Vec::new();
    for _ in 0..RESTART_COUNT {
        if seed % 2 == 1 && rng.bool() {
            secrets.insert(0, rng.u64(..).to_string());
        }
        let mut repository =
            Repository::open(open_store(), Cipher::from_secrets(&secrets)).unwrap();
        let metadata = repository.store.get_metadata().unwrap();
        let subscriber = subscriber.get_or_insert_with(|| Subscriber::new(&metadata, now));
        let mut scheduler = Scheduler::new(1 << 20, 1 << 10);
        let mut scan = repository.store.run_recovery_scan().unwrap();
        for (queue, due_at) in scan.queues {
            scheduler.schedule_wakeup(queue, due_at);
        }
        for remaining_transactions in (0..rng.usize(1..50)).rev() {
            now = now + Duration::from_micros(rng.u64(..RETRY_DELAY.as_micros() as u64 / 2));
            let mut model = committed_model.clone();
            let mut transaction = repository.begin_group(&[], &[]).unwrap();
            transaction.now.monotonic = now;
            transaction.now.offset = ClockOffset(0);
            transaction.interrupt_attempts(&scan.abandoned_attempts).unwrap();
            for attempt in scan.abandoned_attempts.drain(..) {
                let delivery = model.deliveries.get_mut(&attempt.delivery).unwrap();
                delivery.complete_attempt(attempt.number, INTERRUPTED, now);
            }
            transaction.expire_removal_records(REMOVAL_LIFETIME).unwrap();
            let operation_count = rng.usize(..8);
            let mut runner = OperationRunner {
                transaction: &mut transaction,
                model: &mut model,
                committed_model: &committed_model,
                claims: &claims,
                config,
                rng,
            };
            for _ in 0..operation_count {
                runner.run_random_operation();
            }
            let mut attempts = Vec::new();
            transaction.claim_attempts(&mut scheduler, &mut attempts).unwrap();
            attempts.sort_by_key(|attempt| attempt.id);
            let claimed: Vec<_> =
                attempts.iter().map(|attempt| (attempt.id, attempt.number)).collect();
            assert_eq!(claimed, model.claim_attempts(now), "seed {seed}");
            // Half of the crashes happen before the commit, which discards the transaction.
            if remaining_transactions == 0 && rng.bool() {
                break;
            }
            transaction.commit().unwrap();
            for attempt in attempts {
                assert_eq!(attempt.payload, build_payload(model.deliveries[&attempt.id].event));
                scheduler.release_slot(attempt.slot, None);
                claims.push(attempt);
            }
            committed_model = model;
            if !secrets.is_empty() && rng.u32(..4) == 0 {
                let status = advance_rotation(repository.store.as_mut(), &repository.cipher);
                if status.unwrap() == RotationStatus::Complete {
                    secrets.truncate(1);
                }
            }
            assert_matches_model(&mut repository, &committed_model, rng);
            if rng.u32(..6) == 0 {
                subscriber.read_new_events(&mut repository, now);
            }
        }
    }
}

fn execute_sql(config: &PostgresConfig, sql: &str) {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let (client, connection) = config.open_connection().await.unwrap();
        tokio::spawn(connection);
        client.batch_execute(sql).await.unwrap();
    });
}

/// Creates an empty schema in the database at `url`, and returns a config that uses it.
fn create_schema(url: &str) -> PostgresConfig {
    let schema = format!("simulation_{:x}", fastrand::u64(..));
    execute_sql(&PostgresConfig::new(url, None).unwrap(), &format!("CREATE SCHEMA {schema}"));
    PostgresConfig::new(&format!("{url}?options=-csearch_path%3D{schema}"), None).unwrap()
}

#[test]
fn each_store_matches_the_model_through_random_operations_and_crashes() {
    let seed_count = std::env::var("SIMULATION_SEEDS").map_or(8, |count| count.parse().unwrap());
    for seed in 0..seed_count {
        let directory = tempfile::tempdir().unwrap();
        run_simulation(seed, || Box::new(EmbeddedStore::open(directory.path(), None).unwrap()));

        if let Ok(url) = std::env::var("TEST_DATABASE_URL") {
            let config = create_schema(&url);
            run_simulation(seed, || Box::new(PostgresStore::open(config.clone()).unwrap()));
        }
    }
}
