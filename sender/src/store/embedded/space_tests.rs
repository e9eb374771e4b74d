//! Tests of when the store frees disk space, and of what it does without any.

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use bytes::Bytes;
use hookproof_proto::limits::KIB;

use super::{EmbeddedStore, data_directory::list_files, layout::TreeKind};
use crate::{
    domain::ids::PayloadId,
    store::{
        changes::{Changes, PayloadChange},
        interface::Store,
    },
};

/// No disk has a quarter of this free, so every compaction with enough output is aborted.
const UNSATISFIABLE_RESERVE_BYTES: u64 = 1 << 62;

/// Commits outside a transaction, so that no background compaction starts.
fn commit_changes(store: &mut EmbeddedStore, edit_changes: impl FnOnce(&mut Changes)) {
    let mut changes = Changes::new(store.get_metadata().unwrap());
    edit_changes(&mut changes);
    store.commit_transaction(&changes).unwrap();
}

fn write_checkpoint(store: &mut EmbeddedStore) {
    store.start_checkpoint().unwrap();
    store.tables.finish_checkpoint().unwrap();
}

fn build_payload(id: u64, size: usize) -> Bytes {
    let mut payload = vec![0; size];
    fastrand::Rng::with_seed(id).fill(&mut payload);
    payload.into()
}

fn put_payloads(store: &mut EmbeddedStore, ids: Range<u64>, size: usize) {
    let payloads = ids.map(|id| (PayloadId(id), PayloadChange::Put(build_payload(id, size))));
    commit_changes(store, |changes| changes.payloads.extend(payloads));
    write_checkpoint(store);
}

fn remove_payloads(store: &mut EmbeddedStore, ids: Range<u64>, size: usize) {
    let removals = ids.map(|id| (PayloadId(id), PayloadChange::Remove { size }));
    commit_changes(store, |changes| changes.payloads.extend(removals));
}

fn assert_payload_is_intact(store: &mut EmbeddedStore, id: u64, size: usize) {
    assert!(store.get_payloads(&[(PayloadId(id), size)]).unwrap()[0].1 == build_payload(id, size));
}

fn run_compactions(store: &mut EmbeddedStore) {
    store.tables.compactor.start_compactions(true, u64::MAX).unwrap();
    store.tables.compactor.finish_compactions().unwrap();
}

fn list_payload_tables(directory: &Path) -> Vec<PathBuf> {
    list_files(&TreeKind::Payloads.get_path(directory).join("tables"), |_| true).unwrap()
}

#[test]
fn few_large_payloads_are_reclaimed_once_even_across_restarts() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = EmbeddedStore::open(directory.path(), None).unwrap();
    put_payloads(&mut store, 1..1001, 20);
    put_payloads(&mut store, 1001..1011, 15 * KIB);
    remove_payloads(&mut store, 1001..1011, 15 * KIB);
    // The first start reads the count from the write-ahead log, and the second from the root.
    for _ in 0..2 {
        drop(store);
        store = EmbeddedStore::open(directory.path(), None).unwrap();
        store.tables.finish_checkpoint().unwrap();
    }
    run_compactions(&mut store);
    let tables = list_payload_tables(directory.path());
    let byte_count: u64 = tables.iter().map(|path| fs::metadata(path).unwrap().len()).sum();
    assert!(byte_count < 50 * KIB as u64, "{byte_count}");
    assert_payload_is_intact(&mut store, 1000, 20);

    drop(store);
    run_compactions(&mut EmbeddedStore::open(directory.path(), None).unwrap());
    assert_eq!(list_payload_tables(directory.path()), tables);
}

#[test]
fn compaction_without_space_deletes_its_output_and_backs_off() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = EmbeddedStore::open(directory.path(), None).unwrap();
    put_payloads(&mut store, 1..9, 64 * KIB);
    remove_payloads(&mut store, 1..5, 64 * KIB);
    write_checkpoint(&mut store);
    let tables = list_payload_tables(directory.path());
    for reserve_bytes in [UNSATISFIABLE_RESERVE_BYTES, 0] {
        store.tables.compactor.set_reserve(reserve_bytes);
        run_compactions(&mut store);
        assert_eq!(list_payload_tables(directory.path()), tables);
        assert_payload_is_intact(&mut store, 5, 64 * KIB);
    }

    remove_payloads(&mut store, 5..6, 64 * KIB);
    write_checkpoint(&mut store);
    let deadline = Instant::now() + Duration::from_mins(2);
    while list_payload_tables(directory.path()).len() > 1 {
        assert!(Instant::now() < deadline, "the compaction was not repeated after a removal");
        std::thread::sleep(Duration::from_millis(5));
        run_compactions(&mut store);
    }
    assert_payload_is_intact(&mut store, 8, 64 * KIB);
}

#[test]
fn orphan_table_is_deleted_before_sled_opens() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = EmbeddedStore::open(directory.path(), None).unwrap();
    put_payloads(&mut store, 1..2, 20);
    drop(store);
    let tables = list_payload_tables(directory.path());
    fs::write(tables[0].with_file_name("7"), "partial").unwrap();
    // This makes sled fail to open, as a full disk does.
    let conf_path = directory.path().join("conf");
    fs::remove_file(&conf_path).unwrap();
    fs::create_dir(&conf_path).unwrap();
    assert!(EmbeddedStore::open(directory.path(), None).is_err());
    assert_eq!(list_payload_tables(directory.path()), tables);
}

#[test]
fn removed_record_leaves_the_write_ahead_log_of_an_idle_store() {
    let directory = tempfile::tempdir().unwrap();
    let mut store = EmbeddedStore::open(directory.path(), None).unwrap();
    let url = Bytes::from("https://removed.example");
    for value in [Some(url.clone()), None] {
        commit_changes(&mut store, |changes| drop(changes.records.insert(b"key".into(), value)));
    }
    let has_url = || {
        let wal = fs::read(directory.path().join("wal")).unwrap();
        wal.windows(url.len()).any(|bytes| bytes == url)
    };
    assert!(has_url());
    store.last_commit_at -= Duration::from_secs(2);
    for _ in 0..2 {
        store.run_recovery_scan().unwrap();
        store.tables.finish_checkpoint().unwrap();
    }
    assert!(!has_url());
}
