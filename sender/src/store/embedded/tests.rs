use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use hookproof_proto::{
    limits::{KIB, MIB},
    v1::State,
};

use super::{DataDirectory, EmbeddedStore, Inspection, layout::TreeKind};
use crate::{
    domain::{
        delivery_state::{ALL_STATES, Delivery, DeliveryState},
        event_log::{LogEvent, LogEventKind},
        ids::{DeduplicationKey, DeliveryId, LogPosition, PayloadId},
        time::{MonotonicTime, WallTime},
    },
    store::{
        changes::{Changes, DeliveryChange, PayloadChange},
        error::{Result, StoreError},
        format::keys::{ENDPOINT_PREFIX, SEARCH_INDEX_PREFIX},
        interface::Store,
        salvage_report::TableIntegrity,
    },
};

fn build_event(micros: u64) -> LogEvent {
    LogEvent {
        delivery: DeliveryId(1),
        previous: LogPosition::START,
        time: WallTime::from_micros(micros as i64),
        run: 1,
        kind: LogEventKind::Accepted,
    }
}

fn begin_changes(store: &mut EmbeddedStore) -> Changes {
    Changes::new(store.begin_transaction().unwrap().0)
}

/// Adds delivery `number`, and writes the same number to the first delivery and to a record.
fn commit_delivery(store: &mut EmbeddedStore, number: u64) {
    let id = DeliveryId(number);
    let mut changes = begin_changes(store);
    changes.metadata.last_delivery = id;
    changes.metadata.last_event = LogPosition(number);
    let delivery =
        Delivery::new(0.into(), number.into(), None, MonotonicTime::from_micros(0), None);
    let after = Some(Delivery { attempt_count: number as u32, ..delivery });
    let before = store.get_deliveries(&[DeliveryId(1)]).unwrap().pop().map(|(_, row)| row);
    changes.deliveries.insert(DeliveryId(1), DeliveryChange { before, after: after.clone() });
    changes.deliveries.insert(id, DeliveryChange { before: None, after });
    changes.specs.insert(id, "spec".into());
    changes.payloads.insert(PayloadId(number), PayloadChange::Put("payload".into()));
    changes.events.insert(LogPosition(number), Some(build_event(0).into()));
    changes.records.insert(b"record".into(), Some(vec![number as u8].into()));
    store.commit_transaction(&changes).unwrap();
}

fn write_checkpoint(store: &mut EmbeddedStore) {
    store.start_checkpoint().unwrap();
    store.tables.finish_checkpoint().unwrap();
}

/// The content of each file of a data directory, by its relative path.
type Files = BTreeMap<PathBuf, Vec<u8>>;

fn read_files(directory: &Path) -> Files {
    let mut files = Files::new();
    for entry in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap()) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            let nested = read_files(&entry.path()).into_iter();
            files.extend(nested.map(|(path, content)| (name.join(path), content)));
        } else {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

fn write_files(files: &Files) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (path, content) in files {
        let path = directory.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    directory
}

/// Returns `files` with these contents, and with no count of commits, as after a power cut.
fn replace_files(files: &Files, replacements: &[(&str, &[u8])]) -> Files {
    let mut files = files.clone();
    files.remove(Path::new("LOCK"));
    files.extend(replacements.iter().map(|(name, content)| (name.into(), content.to_vec())));
    files
}

/// Opens a store with these files, asserts that each of its commits is complete, and returns their
/// number.
fn count_recovered_commits(files: &Files) -> Result<u64> {
    let directory = write_files(files);
    let mut store = EmbeddedStore::open(directory.path(), None)?;
    let commit_count = store.get_metadata()?.last_delivery.0;
    let ids = [1, 2, 3].map(DeliveryId);
    let counts = [
        store.get_deliveries(&ids)?.len(),
        store.get_specs(&ids)?.len(),
        store.find_by_keys(&[DeduplicationKey(0)..=DeduplicationKey(9)])?.len(),
        store.get_payloads(&[1, 2, 3].map(|id| (PayloadId(id), 7)))?.len(),
        store.read_log(LogPosition::START, 9)?.len(),
        store.get_deliveries(&ids)?[0].1.attempt_count as usize,
        store.get_records(&[b"record".into()])?[0].1[0].into(),
    ];
    assert_eq!(counts, [commit_count as usize; 7]);
    Ok(commit_count)
}

/// Returns the prefixes of `file` that a crash could leave, from `min_length` bytes on.
fn list_truncations(file: &[u8], min_length: usize) -> impl Iterator<Item = &[u8]> {
    (min_length..file.len()).step_by(40).chain([file.len()]).map(|length| &file[..length])
}

fn collect_distinct(counts: impl Iterator<Item = Result<u64>>) -> Vec<u64> {
    let mut counts: Vec<_> = counts.map(Result::unwrap).collect();
    counts.dedup();
    counts
}

#[test]
fn crash_during_commit_or_checkpoint_recovers_every_complete_commit() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = EmbeddedStore::open(directory.path(), None).unwrap();
    commit_delivery(&mut store, 1);
    write_checkpoint(&mut store);
    commit_delivery(&mut store, 2);
    commit_delivery(&mut store, 3);
    let before = read_files(directory.path());
    write_checkpoint(&mut store);
    let after = read_files(directory.path());

    let wal = &before[Path::new("wal")];
    let wal = &wal[..wal.iter().rposition(|byte| *byte != 0).unwrap() + 9];
    let torn_wals = list_truncations(wal, 0).map(|wal| replace_files(&before, &[("wal", wal)]));
    assert_eq!(collect_distinct(torn_wals.map(|files| count_recovered_commits(&files))), [1, 2, 3]);
    // The trees are ahead of sled in each of these.
    let torn_dbs = list_truncations(&after[Path::new("db")], before[Path::new("db")].len());
    let torn_dbs = torn_dbs.map(|db| replace_files(&after, &[("db", db)]));
    assert_eq!(collect_distinct(torn_dbs.map(|files| count_recovered_commits(&files))), [3]);

    commit_delivery(&mut store, 4);
    let later_wal = fs::read(directory.path().join("wal")).unwrap();
    let result_with_gap = count_recovered_commits(&replace_files(&before, &[("wal", &later_wal)]));
    assert!(matches!(result_with_gap, Err(StoreError::Damaged(_))), "{result_with_gap:?}");
}

#[test]
fn corrupt_acknowledged_commit_is_reported_as_damage() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = EmbeddedStore::open(directory.path(), None).unwrap();
    for number in 1..=3 {
        commit_delivery(&mut store, number);
    }
    let files = read_files(directory.path());
    let corrupt_commit = |index| {
        let mut wal = files[Path::new("wal")].clone();
        let mut payloads = wal.windows(7).enumerate().filter(|(_, bytes)| bytes == b"payload");
        let offset = payloads.nth(index).unwrap().0;
        wal[offset] ^= 1;
        wal
    };
    // The following commit reveals the damage, even if a power cut lost the count in the lock file.
    let result = count_recovered_commits(&replace_files(&files, &[("wal", &corrupt_commit(1))]));
    assert!(matches!(result, Err(StoreError::Damaged(_))));
    let (wal, lock) = (corrupt_commit(2), &files[Path::new("LOCK")]);
    let result = count_recovered_commits(&replace_files(&files, &[("wal", &wal), ("LOCK", lock)]));
    assert!(matches!(result, Err(StoreError::Damaged(_))));
}

#[test]
fn flipped_bit_in_any_file_of_a_tree_is_detected_and_corrected() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = EmbeddedStore::open(directory.path(), None).unwrap();
    for number in 1..=3 {
        commit_delivery(&mut store, number);
        write_checkpoint(&mut store);
    }
    store.close().unwrap();
    let files = read_files(directory.path());
    let mut rng = fastrand::Rng::with_seed(1);
    let tree_paths = files.keys().filter(|path| path.starts_with("history/records"));
    assert_eq!(
        tree_paths.clone().count(),
        5,
        "three tables, a manifest, and the file that names it"
    );
    for path in tree_paths {
        // In a table, these are in the header and in the data of its first block.
        for offset in [2, rng.usize(..24), rng.usize(33..45), rng.usize(..files[path].len() - 1)] {
            let mut damaged = files.clone();
            let content = damaged.get_mut(path).unwrap();
            let offset = offset % (content.len() - 1);
            content[offset] ^= 1 << rng.u8(..8);
            let result = count_recovered_commits(&damaged);
            assert!(matches!(result, Err(StoreError::Damaged(_))), "{path:?} at {offset}");

            let (source, copy) = (write_files(&damaged), tempfile::tempdir().unwrap());
            let source = DataDirectory::open_damaged(source.path()).unwrap();
            let inspection = Inspection::from_damaged(&source).unwrap();
            assert_eq!(inspection.integrity, TableIntegrity::ALL_INTACT, "{path:?} at {offset}");
            EmbeddedStore::create_from_salvage(copy.path(), &inspection, |_, _| Ok(())).unwrap();
            assert_eq!(count_recovered_commits(&read_files(copy.path())).unwrap(), 3);
        }
        let mut incomplete = files.clone();
        incomplete.remove(path);
        assert!(matches!(count_recovered_commits(&incomplete), Err(StoreError::Damaged(_))));
    }
}

#[test]
fn lost_records_are_tolerated_only_within_the_search_index() {
    for (prefix, is_tolerated) in [(SEARCH_INDEX_PREFIX, true), (ENDPOINT_PREFIX, false)] {
        let directory = tempfile::tempdir().unwrap();
        let mut store = EmbeddedStore::open(directory.path(), None).unwrap();
        let (mut changes, mut rng) = (begin_changes(&mut store), fastrand::Rng::with_seed(1));
        for index in 0..20 {
            let value = (0..KIB).map(|_| rng.u8(..)).collect();
            changes.records.insert([prefix, &[index]].concat(), Some(value));
        }
        store.commit_transaction(&changes).unwrap();
        store.close().unwrap();
        let mut files = read_files(directory.path());
        files.get_mut(Path::new("history/records/tables/0")).unwrap()[10_000..10_100].fill(0);
        let damaged = write_files(&files);
        let inspection =
            Inspection::from_damaged(&DataDirectory::open_damaged(damaged.path()).unwrap());
        assert_eq!(inspection.unwrap().integrity.records, is_tolerated);
    }
}

#[test]
fn large_commit_is_recovered_from_the_write_ahead_log() {
    let directory = tempfile::tempdir().unwrap();
    let store = EmbeddedStore::open(directory.path(), None).unwrap();
    let payload: Bytes = (0..=250).collect::<Vec<u8>>().repeat(9 * MIB / 251).into();
    let mut changes = Changes::new(store.tables.get_state().metadata.into());
    changes.payloads.insert(PayloadId(1), PayloadChange::Put(payload.clone()));
    let commit = super::commit::Commit::new(store.tables.get_state(), &changes);
    drop(store);
    super::wal::Wal::open(directory.path(), 0).unwrap().append_commit(commit, 0).unwrap();
    let mut store = EmbeddedStore::open(directory.path(), None).unwrap();
    assert!(store.get_payloads(&[(PayloadId(1), payload.len())]).unwrap()[0].1 == payload);
}

/// The rows that a store must have. `None` is a removed row.
#[derive(Default)]
struct Model {
    deliveries: BTreeMap<DeliveryId, Delivery>,
    events: BTreeMap<LogPosition, Option<LogEvent>>,
    records: BTreeMap<Vec<u8>, Option<Bytes>>,
}

impl Model {
    fn add_random_changes(&mut self, changes: &mut Changes, step: u64, rng: &mut fastrand::Rng) {
        changes.metadata.last_event = LogPosition(step + 1);
        let added = (LogPosition(step + 1), Some(build_event(step)));
        for (position, event) in [added, (LogPosition(rng.u64(1..=step + 1)), None)] {
            changes.events.insert(position, event.clone().map(Into::into));
            self.events.insert(position, event);
        }
        let value = Bytes::from(vec![step as u8; rng.usize(..6 * KIB)]);
        changes.records.insert(vec![rng.u8(..3), rng.u8(..9)], Some(value));
        changes.records.insert(vec![rng.u8(..3), rng.u8(..9)], None);
        self.records.extend(changes.records.clone());

        for id in [rng.u64(1..=40), rng.u64(41..=80)].map(DeliveryId) {
            let ended_at = MonotonicTime::from_micros(step as i64);
            let key = (id.0 % 5) << 32 | (id.0 % 3);
            let mut delivery = Delivery::new(0.into(), key.into(), None, ended_at, None);
            // Long rows split their bucket into chunks.
            delivery.history.replays = (0..rng.u8(..90)).map(|_| rng.u64(..).into()).collect();
            delivery.state = match rng.u8(..5) {
                0 => DeliveryState::Delivered { ended_at },
                1 => DeliveryState::DeadLettered { ended_at },
                2 => DeliveryState::Cancelled { ended_at },
                _ => delivery.state,
            };
            let after = (rng.u8(..4) != 0).then_some(delivery);
            let before = self.deliveries.remove(&id);
            self.deliveries.extend(after.clone().map(|delivery| (id, delivery)));
            changes.deliveries.insert(id, DeliveryChange { before, after });
        }
    }

    fn assert_random_reads(&self, store: &mut EmbeddedStore, step: u64, rng: &mut fastrand::Rng) {
        let (after, limit) = (LogPosition(rng.u64(..=step)), rng.usize(1..6));
        let events = self.events.range(after.to_next()..);
        let expected = events.filter_map(|(position, event)| Some((*position, event.clone()?)));
        assert_eq!(store.read_log(after, limit).unwrap(), Vec::from_iter(expected.take(limit)));

        let prefix = &[1][..rng.usize(..=1)];
        let after = &[rng.u8(..3), rng.u8(..9)][..rng.usize(..=2)];
        let records =
            self.records.iter().filter(|(key, _)| key[..] > *after && key.starts_with(prefix));
        let expected = records.filter_map(|(key, value)| Some((key.clone(), value.clone()?)));
        assert!(
            store.list_records(prefix, after, limit).unwrap()
                == Vec::from_iter(expected.take(limit))
        );

        let first_id = rng.u64(..70);
        let ids: Vec<_> = (first_id..first_id + rng.u64(1..30)).map(DeliveryId).collect();
        let expected = ids.iter().filter_map(|id| Some((*id, self.deliveries.get(id)?.clone())));
        assert_eq!(store.get_deliveries(&ids).unwrap(), Vec::from_iter(expected));

        let list_ids = |state: State| {
            let matches =
                self.deliveries.iter().filter(move |(_, row)| row.state.to_proto() == state);
            matches.map(|(id, _)| *id)
        };
        let (state, after) =
            (rng.choice(ALL_STATES).unwrap(), DeliveryId(first_id / rng.u64(1..99)));
        let expected = Vec::from_iter(list_ids(state).filter(|id| *id > after).take(limit));
        assert_eq!(store.find_by_states(&[state], after, limit).unwrap(), expected);
        let stats = store.get_queue_stats().unwrap();
        let expected = [State::Scheduled, State::DeadLettered].map(|state| list_ids(state).count());
        assert_eq!([stats.pending_count, stats.dead_letter_count], expected.map(|n| n as u64));

        let key = DeduplicationKey(rng.u64(..5) << 32 | rng.u64(..3));
        let keys = if rng.bool() { key..=key } else { key.to_event_range() };
        let entries = self.deliveries.iter().map(|(id, row)| (row.deduplication_key, *id));
        let mut expected = Vec::from_iter(entries.filter(|(key, _)| keys.contains(key)));
        expected.sort_unstable();
        assert_eq!(store.find_by_keys(&[keys]).unwrap(), expected);
    }
}

#[test]
fn reads_match_a_model_across_checkpoints_compactions_and_crashes() {
    let directory = tempfile::tempdir().unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut store = EmbeddedStore::open(directory.path(), None).unwrap();
    let mut model = Model::default();
    for step in 0..600 {
        let mut changes = begin_changes(&mut store);
        model.add_random_changes(&mut changes, step, &mut rng);
        store.commit_transaction(&changes).unwrap();
        match rng.u8(..100) {
            0 => {
                drop(store);
                store = EmbeddedStore::open(directory.path(), None).unwrap();
            }
            1..6 => store.start_checkpoint().unwrap(),
            _ => {}
        }
        model.assert_random_reads(&mut store, step, &mut rng);
    }

    store.close().unwrap();
    drop(store);
    let source = DataDirectory::open_damaged(directory.path()).unwrap();
    let (inspection, copy) =
        (Inspection::from_damaged(&source).unwrap(), tempfile::tempdir().unwrap());
    EmbeddedStore::create_from_salvage(copy.path(), &inspection, |mut copy, _| {
        (0..200).for_each(|_| model.assert_random_reads(&mut copy, 599, &mut rng));
        Ok(())
    })
    .unwrap();
}

#[test]
fn checkpoints_never_exceed_the_number_of_runs_that_a_manifest_can_list() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = EmbeddedStore::open(directory.path(), None).unwrap();
    for number in 0..70 {
        // Outside a transaction, no background compaction starts.
        let mut changes = Changes::new(store.get_metadata().unwrap());
        changes.records.insert(b"record".into(), Some(vec![number].into()));
        store.commit_transaction(&changes).unwrap();
        write_checkpoint(&mut store);
    }
    let tables = read_files(&TreeKind::Records.get_path(directory.path()).join("tables"));
    assert_eq!(tables.len(), 1 + 70 - 64);
    assert_eq!(store.get_records(&[b"record".into()]).unwrap()[0].1[..], [69]);
}

#[test]
fn erased_values_leave_every_file() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = EmbeddedStore::open(directory.path(), None).unwrap();
    let secret = b"7f3a9c1e-replaced";
    let mut put_record = |value: &'static [u8]| {
        let mut changes = begin_changes(&mut store);
        changes.records.insert(b"record".into(), Some(value.into()));
        store.commit_transaction(&changes).unwrap();
        write_checkpoint(&mut store);
    };
    put_record(secret);
    put_record(b"new");
    let find_secret = || {
        let mut files = read_files(directory.path()).into_iter();
        files.find(|(_, content)| content.windows(secret.len()).any(|bytes| bytes == secret))
    };
    assert!(find_secret().unwrap().0.starts_with(TreeKind::Records.get_path(Path::new(""))));
    store.erase_replaced_values().unwrap();
    assert_eq!(find_secret(), None);
    assert_eq!(store.get_records(&[b"record".into()]).unwrap()[0].1, "new");
}
