//! Interleaves Publish, backfills, Purge and tenant deletion at random, several in each transaction,
//! and checks the invariants of published events after each commit.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use fastrand::Rng;
use hookproof_proto::v1;

use super::create_schema;
use crate::{
    domain::{
        delivery_state::ALL_STATES,
        ids::{DeduplicationKey, DeliveryId, PayloadId, Scope},
        retry::Termination,
        scheduler::Scheduler,
        time::WallTime,
    },
    repository::{
        backfill::Backfill,
        batch::{BatchOperation, BatchStatus},
        bulk::{BulkAction, BulkOperation},
        enqueue::NewEvent,
        error::{Result, TransactionError},
        filter::{ENDPOINT_LABEL, Filter, TENANT_LABEL},
        handle::Repository,
        publish::NewPublish,
        published_events::{EventCursor, EventRange, get_unmatched_event_key},
        tenant_deletion::TenantDeletion,
        transaction::Transaction,
        unmatched_events::{UnmatchedEventRemoval, UnmatchedEventSelector},
    },
    store::{
        Store,
        embedded::EmbeddedStore,
        encryption::Cipher,
        format::{DeliverySpec, PublishedEventRecord, keys},
        postgres::PostgresStore,
    },
};

const TENANTS: [&str; 2] = ["a", "ab"];
const TRANSACTION_COUNT: usize = 80;
const PAYLOAD: &[u8] = b"{}";

/// Returns `None` for a rejected request.
fn ignore_rejection<T>(result: Result<T>) -> Option<T> {
    match result {
        Err(TransactionError::Store(error)) => panic!("{error}"),
        result => result.ok(),
    }
}

fn run_random_operation(
    transaction: &mut Transaction<'_>,
    deletions: &mut Vec<TenantDeletion>,
    rng: &mut Rng,
) {
    let tenant = TENANTS[rng.usize(..2)].to_owned();
    let (endpoint_id, event_id) = (rng.u32(..3).to_string(), rng.u32(..12).to_string());
    let event_type = rng.choice(["x", "y"]).unwrap().to_owned();
    match rng.u32(..24) {
        0..8 => {
            let event = NewEvent {
                deduplication_key: DeduplicationKey::new(&event_id, Scope::from_tenant(&tenant)),
                spec: DeliverySpec::new(
                    event_id,
                    WallTime::from_micros(rng.i64(-4..5)),
                    PAYLOAD.len(),
                ),
                payload: Bytes::from_static(PAYLOAD),
                ordering_key: rng.choice(["", "key"]).unwrap().into(),
            };
            let request = NewPublish { tenant, event_type, event, max_deliveries: 10 };
            ignore_rejection(transaction.publish_event(request));
        }
        8..11 => {
            let settings = v1::Endpoint {
                tenant,
                id: endpoint_id,
                url: "http://receiver.test/".into(),
                event_types: vec![event_type],
                disabled: rng.u32(..4) == 0,
                ..Default::default()
            };
            transaction.put_endpoint(settings).unwrap();
        }
        11..16 => {
            let after = EventCursor::from_time(WallTime::MIN);
            let range = EventRange { tenant, after, before: WallTime::MAX };
            ignore_rejection(Backfill::new(endpoint_id, range).run_batch(transaction));
        }
        16..20 => {
            let labels = [(ENDPOINT_LABEL.into(), endpoint_id)].into();
            let cancel = BulkAction::Cancel(Termination::CANCEL_REQUESTED);
            let action = if rng.bool() { BulkAction::Purge } else { cancel };
            let filter = Filter { labels, ..Filter::default() };
            transaction.run_bulk_batch(BulkOperation::new(action, filter)).unwrap();
        }
        20 => {
            let selector =
                UnmatchedEventSelector::Matching(Filter { event_id, ..Filter::default() });
            UnmatchedEventRemoval::new(selector).run_batch(transaction).unwrap();
        }
        21 => drop(ignore_rejection(transaction.delete_endpoint(&tenant, &endpoint_id))),
        22 if rng.u32(..3) == 0 => deletions.push(TenantDeletion::new(tenant)),
        _ => {}
    }
}

/// Runs the next batch of some of `deletions`, and drops those that are complete.
fn advance_deletions(
    transaction: &mut Transaction<'_>,
    deletions: &mut Vec<TenantDeletion>,
    rng: &mut Rng,
) {
    deletions.retain_mut(|deletion| {
        rng.bool() || deletion.run_batch(transaction).unwrap() != BatchStatus::Complete
    });
}

/// `created` has every delivery that ever existed, by its payload and endpoint. Returns the number
/// of stored payloads.
fn assert_invariants(
    repository: &mut Repository,
    created: &mut BTreeMap<(PayloadId, String), DeliveryId>,
) -> usize {
    let ids = repository.store.find_by_states(&ALL_STATES, DeliveryId::MIN, usize::MAX).unwrap();
    let mut delivered_payloads = BTreeSet::new();
    for (id, spec) in repository.get_specs(&ids).unwrap() {
        let key = (spec.get_payload_id(), spec.get_label(ENDPOINT_LABEL).into());
        assert_eq!(*created.entry(key).or_insert(id), id, "an endpoint has a second delivery");
        delivered_payloads.insert(spec.get_payload_id());
    }

    let mut referenced_payloads = delivered_payloads.clone();
    let mut unmatched_keys = BTreeSet::new();
    let records = repository.store.list_records(keys::PUBLISHED_EVENT_PREFIX, &[], usize::MAX);
    for (_, value) in records.unwrap() {
        let PublishedEventRecord { spec, recipients, .. } =
            repository.cipher.decrypt_record(&value).unwrap();
        assert_eq!(delivered_payloads.contains(&spec.get_payload_id()), !recipients.is_empty());
        if recipients.is_empty() {
            assert!(unmatched_keys.insert(get_unmatched_event_key(&spec)));
        }
        referenced_payloads.insert(spec.get_payload_id());
        let event = repository.get_event(spec.get_label(TENANT_LABEL), &spec.event_id, true);
        assert_eq!(event.unwrap().recipients.len(), recipients.len());
    }
    let records = repository.store.list_records(keys::UNMATCHED_EVENT_PREFIX, &[], usize::MAX);
    assert_eq!(
        BTreeSet::from_iter(records.unwrap().into_iter().map(|(key, _)| key)),
        unmatched_keys
    );

    let last_id = repository.store.get_metadata().unwrap().last_delivery;
    let sizes: Vec<_> = (1..=last_id.0).map(|id| (PayloadId(id), PAYLOAD.len())).collect();
    let payloads = repository.store.get_payloads(&sizes).unwrap();
    assert_eq!(BTreeSet::from_iter(payloads.iter().map(|(id, _)| *id)), referenced_payloads);
    payloads.len()
}

fn run_simulation(seed: u64, store: Box<dyn Store>) {
    let rng = &mut Rng::with_seed(seed);
    let mut repository = Repository::open(store, Cipher::default()).unwrap();
    let mut scheduler = Scheduler::new(1 << 20, 1 << 10);
    let (mut deletions, mut created) = (Vec::new(), BTreeMap::new());
    for _ in 0..TRANSACTION_COUNT {
        let mut transaction = repository.begin_group(&[], &[]).unwrap();
        // Like the engine, this runs at most one batch of each deletion in a transaction.
        let operation_count = rng.usize(1..8);
        let deletion_index = rng.usize(..operation_count);
        for index in 0..operation_count {
            run_random_operation(&mut transaction, &mut deletions, rng);
            if index == deletion_index {
                advance_deletions(&mut transaction, &mut deletions, rng);
            }
        }
        if rng.u32(..4) == 0 {
            transaction.claim_attempts(&mut scheduler, &mut Vec::new()).unwrap();
        }
        transaction.commit().unwrap();
        assert_invariants(&mut repository, &mut created);
    }

    let mut deletions = TENANTS.map(|tenant| TenantDeletion::new(tenant.into())).into();
    while !Vec::is_empty(&deletions) {
        let mut transaction = repository.begin_transaction().unwrap();
        advance_deletions(&mut transaction, &mut deletions, rng);
        transaction.commit().unwrap();
    }
    assert_eq!(assert_invariants(&mut repository, &mut created), 0);
    let mut records = repository.store.list_records(&[], &[], usize::MAX).unwrap();
    for prefix in [keys::REMOVAL_PREFIX, keys::STALE_SEGMENT_PREFIX] {
        records.retain(|(key, _)| !key.starts_with(prefix));
    }
    assert_eq!(records, []);
}

#[test]
fn events_share_payloads_and_reach_each_endpoint_once_through_random_operations() {
    let seed_count = std::env::var("SIMULATION_SEEDS").map_or(8, |count| count.parse().unwrap());
    for seed in 0..seed_count {
        println!("seed {seed}");
        let directory = tempfile::tempdir().unwrap();
        run_simulation(seed, Box::new(EmbeddedStore::open(directory.path(), None).unwrap()));
        // Each check makes many queries, so PostgreSQL gets a quarter of the seeds.
        if let Ok(url) = std::env::var("TEST_DATABASE_URL")
            && seed % 4 == 0
        {
            run_simulation(seed, Box::new(PostgresStore::open(create_schema(&url)).unwrap()));
        }
    }
}
