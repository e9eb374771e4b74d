//! The migration of a data directory of format 1, which replaces all of its files.

use std::{collections::BTreeSet, fs};

use hookproof_integration_tests::{
    Process, build_example,
    load_generator::read_env_count,
    store_fixture::{FixtureKind, build_sender_flags},
};

use crate::{
    assertions::assert_contents_unchanged,
    fixture::{Fixture, UpgradedSender, get_fixture_directory, load_storage},
};

const FIXTURE: Fixture = Fixture { format: 1, kind: FixtureKind::SledStopped };

/// Set `SYNC_STEP=1` to crash at every sync.
#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs LD_PRELOAD")]
async fn migration_resumes_after_a_crash_at_a_sync() {
    let library_path = build_example("sync_faults");
    let flags =
        build_sender_flags(FIXTURE.kind, &get_fixture_directory(FIXTURE), "http://127.0.0.1:0");
    let mut leftover_directories = BTreeSet::new();
    let mut sync_number = 1;
    loop {
        let storage = load_storage(FIXTURE).await;
        let mut command = storage.build_command();
        command.env("LD_PRELOAD", &library_path).env("EXIT_AT_SYNC", sync_number.to_string());
        if Process::try_start(command.args(&flags)).await.is_ok() {
            break;
        }
        let path = storage.get_path();
        let names = fs::read_dir(&path).unwrap().flatten();
        let names = names.map(|entry| entry.file_name().into_string().unwrap());
        let leftovers: Vec<_> = names.filter(|name| name.starts_with("repair-")).collect();
        // A sender of format 1 opens the directory until this version changes.
        if fs::read_to_string(path.join("FORMAT")).unwrap() == "1\n" {
            let original = fs::read(get_fixture_directory(FIXTURE).join("store/db")).unwrap();
            assert!(fs::read(path.join("db")).unwrap() == original, "sync {sync_number}");
        }
        // Most syncs are those of the copy, and a crash at any of them discards it.
        let is_copying = leftovers == ["repair-1-writing"];
        sync_number += read_env_count("SYNC_STEP", if is_copying { 11 } else { 3 });
        leftover_directories.extend(leftovers);

        let upgraded = UpgradedSender::with_storage(FIXTURE, storage).await;
        assert_contents_unchanged(&upgraded, FIXTURE).await;
        assert!(!upgraded.sender.process.read_log().contains("damaged"), "sync {sync_number}");
    }
    assert_eq!(
        leftover_directories.len(),
        3,
        "the crashes must cover each step of the replacement"
    );
}

#[tokio::test]
async fn damaged_store_of_format_1_is_repaired_as_it_is_migrated() {
    let storage = load_storage(FIXTURE).await;
    // This is the checksum in the header of sled's first segment, so no row is affected.
    let path = storage.get_path().join("db");
    let mut db = fs::read(&path).unwrap();
    db[0] ^= 1;
    fs::write(path, db).unwrap();
    let upgraded = UpgradedSender::with_storage(FIXTURE, storage).await;
    assert!(upgraded.sender.process.read_log().contains("the store is repaired"));
    assert_contents_unchanged(&upgraded, FIXTURE).await;
}
