//! Compares searches on a real store with a scan of the specs, as the index is built and rebuilt.

use std::collections::BTreeMap;

use bytes::Bytes;
use fastrand::Rng;
use hookproof_proto::v1::State;

use super::{
    IndexCursor, SegmentIndexer,
    postings::{PostingsBuilder, SEGMENT_SIZE},
};
use crate::{
    domain::{
        delivery_state::ALL_STATES,
        ids::{DeduplicationKey, DeliveryId, QueueId, Scope},
        retry::Termination,
        time::WallTime,
    },
    repository::{BulkAction, BulkOperation, Filter, NewDelivery, NewEvent, Repository},
    store::{
        embedded::EmbeddedStore,
        encryption::Cipher,
        format::{DeliverySpec, keys::SEARCH_INDEX_PREFIX},
    },
};

const DELIVERY_COUNT: u64 = 3 * SEGMENT_SIZE + 300;

/// It has a unique label, a sparse one and a dense one, and one of many URLs.
fn build_spec(number: u64) -> DeliverySpec {
    let mut spec = DeliverySpec::new(number.to_string(), WallTime::from_micros(number as i64), 0);
    spec.redacted_url = format!("https://receiver.test/customers/{}/hook", number % 700);
    let labels = [("order", number), ("tenant", number % 40), ("region", number / 100 % 3)];
    spec.labels = labels.map(|(name, value)| (name.into(), value.to_string())).into();
    spec
}

fn build_label_filter(name: &str, value: u64) -> Filter {
    Filter { labels: [(name.into(), value.to_string())].into(), ..Filter::default() }
}

fn generate_filter(rng: &mut Rng) -> Filter {
    let spec = build_spec(rng.u64(1..DELIVERY_COUNT + 50));
    let mut filter = Filter { labels: spec.labels, ..Filter::default() };
    filter.labels.retain(|_, _| rng.u32(..3) == 0);
    if rng.bool() {
        filter.url_prefix = spec.redacted_url[..rng.usize(30..=spec.redacted_url.len())].into();
    }
    let mut generate_time = || WallTime::from_micros(rng.i64(0..DELIVERY_COUNT as i64));
    let times = (generate_time(), generate_time());
    if rng.u32(..4) == 0 {
        (filter.accepted_after, filter.accepted_before) = times;
    }
    if rng.u32(..3) == 0 {
        filter.states = vec![[State::Scheduled, State::Cancelled][rng.usize(..2)]];
    }
    filter
}

struct Fixture {
    repository: Repository,
    deliveries: BTreeMap<DeliveryId, (DeliverySpec, State)>,
    _directory: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let store = Box::new(EmbeddedStore::open(directory.path(), None).unwrap());
        let mut repository = Repository::open(store, Cipher::default()).unwrap();
        let build_request = |number| {
            let spec = build_spec(number);
            let deduplication_key = DeduplicationKey::new(&spec.event_id, Scope::default());
            let (payload, ordering_key) = (Bytes::new(), String::new());
            let event = NewEvent { spec, payload, deduplication_key, ordering_key };
            NewDelivery { event, queue: QueueId(2), scope: Scope::default(), not_before: None }
        };
        let mut transaction = repository.begin_transaction().unwrap();
        transaction.enqueue_deliveries((1..=DELIVERY_COUNT).map(build_request).collect()).unwrap();
        transaction.commit().unwrap();
        let to_entry = |number| (DeliveryId(number), (build_spec(number), State::Scheduled));
        let deliveries = (1..=DELIVERY_COUNT).map(to_entry).collect();
        Self { repository, deliveries, _directory: directory }
    }

    fn run_bulk(&mut self, action: BulkAction, filter: &Filter) {
        let mut operation = BulkOperation::new(action, filter.clone());
        while operation.cursor.is_none_or(|cursor| cursor.processed_through < cursor.last_delivery)
        {
            let mut transaction = self.repository.begin_transaction().unwrap();
            operation = transaction.run_bulk_batch(operation).unwrap();
            transaction.commit().unwrap();
        }
    }

    fn cancel_deliveries(&mut self, filter: &Filter) {
        self.run_bulk(BulkAction::Cancel(Termination::CANCEL_REQUESTED), filter);
        for (spec, state) in self.deliveries.values_mut() {
            if filter.matches_spec(spec) {
                *state = State::Cancelled;
            }
        }
    }

    fn remove_deliveries(&mut self, filter: &Filter) {
        self.cancel_deliveries(filter);
        self.run_bulk(BulkAction::Purge, filter);
        self.deliveries.retain(|_, (spec, _)| !filter.matches_spec(spec));
    }

    fn read_next_segment(&mut self) -> Option<SegmentIndexer> {
        let mut indexer = SegmentIndexer::find_next(&mut self.repository).unwrap()?;
        while let Some(after) = indexer.get_read_position() {
            indexer.add_batch(self.repository.read_index_batch(after).unwrap());
        }
        Some(indexer)
    }

    fn write_segment(&mut self, indexer: SegmentIndexer) -> bool {
        let mut transaction = self.repository.begin_transaction().unwrap();
        let is_written = transaction.update_index(indexer.build_update()).unwrap();
        transaction.commit().unwrap();
        is_written
    }

    fn complete_index(&mut self) {
        while let Some(indexer) = self.read_next_segment() {
            assert!(self.write_segment(indexer));
        }
    }

    fn assert_searches_match_scans(&mut self, rng: &mut Rng) {
        for _ in 0..12 {
            let filter = generate_filter(rng);
            let (mut after, last) = (DeliveryId(rng.u64(..1000)), DeliveryId(DELIVERY_COUNT));
            let expected = (self.deliveries.range(after.to_next()..))
                .filter(|(_, (spec, state))| {
                    filter.matches_spec(spec) && filter.states.contains(state)
                })
                .map(|(id, _)| *id);
            let (expected, mut found) = (Vec::from_iter(expected), Vec::new());
            while after < last {
                let page =
                    self.repository.search_deliveries(&filter, after, last, rng.usize(1..900));
                let page = page.unwrap();
                found.extend(page.ids);
                after = page.scanned_through;
            }
            assert_eq!(found, expected, "{filter:?}");
        }
    }

    /// Returns `None` if the index cannot exclude the first deliveries.
    fn find_candidates(&mut self, filter: &Filter) -> Option<Vec<DeliveryId>> {
        let mut cursor = IndexCursor::new(filter);
        cursor.find_candidates(&mut self.repository, DeliveryId::MIN, 1000).unwrap().0
    }

    fn count_index_bytes(&mut self) -> usize {
        let records = self.repository.store.list_records(SEARCH_INDEX_PREFIX, &[], usize::MAX);
        records.unwrap().iter().map(|(key, value)| key.len() + value.len()).sum()
    }
}

#[test]
fn search_equals_a_scan_at_every_stage_of_the_index() {
    let (mut fixture, rng) = (Fixture::new(), &mut Rng::with_seed(1));
    let indexer = fixture.read_next_segment().unwrap();
    fixture.write_segment(indexer);
    fixture.assert_searches_match_scans(rng);
    fixture.complete_index();
    fixture.cancel_deliveries(&build_label_filter("tenant", 7));
    fixture.assert_searches_match_scans(rng);

    let [accepted_after, accepted_before] = [2000, 4200].map(WallTime::from_micros);
    fixture.remove_deliveries(&Filter { accepted_after, accepted_before, ..Filter::default() });
    fixture.assert_searches_match_scans(rng);
    fixture.complete_index();
    fixture.assert_searches_match_scans(rng);
}

#[test]
fn index_yields_only_the_matches_of_a_rare_term_and_forgets_removed_deliveries() {
    let mut fixture = Fixture::new();
    let order_filter = build_label_filter("order", 1500);
    assert_eq!(fixture.find_candidates(&order_filter), None);
    fixture.complete_index();
    assert_eq!(fixture.find_candidates(&order_filter), Some(vec![DeliveryId(1500)]));
    let url_prefix = "https://receiver.test/customers/699".into();
    let expected = Vec::from_iter((699..3 * SEGMENT_SIZE).step_by(700).map(DeliveryId));
    assert_eq!(
        fixture.find_candidates(&Filter { url_prefix, ..Filter::default() }),
        Some(expected)
    );

    // A removal that commits while its segment is being read must leave the segment stale.
    fixture.remove_deliveries(&build_label_filter("order", 1499));
    let [first, second] = [(); 2].map(|()| fixture.read_next_segment().unwrap());
    fixture.remove_deliveries(&order_filter);
    assert!(fixture.write_segment(first));
    fixture.complete_index();
    assert!(!fixture.write_segment(second), "an older read replaced a newer one");
    assert_eq!(fixture.find_candidates(&order_filter), Some(vec![]));

    let accepted_after = WallTime::from_micros(1);
    fixture.remove_deliveries(&Filter { accepted_after, ..Filter::default() });
    fixture.complete_index();
    let ids = fixture.repository.store.find_by_states(&ALL_STATES, DeliveryId::MIN, 2).unwrap();
    assert_eq!(ids, [DeliveryId(1)]);
    assert!(fixture.count_index_bytes() < 300, "{} bytes remain", fixture.count_index_bytes());
}

#[test]
fn segment_with_very_many_labels_gets_no_shard() {
    let mut spec = build_spec(1);
    spec.labels = (0..150_000).map(|number| (number.to_string(), String::new())).collect();
    let mut builder = PostingsBuilder::default();
    builder.add_spec(DeliveryId(1), &spec);
    assert_eq!(builder.build_shards().unwrap().1.len(), 0);
}
