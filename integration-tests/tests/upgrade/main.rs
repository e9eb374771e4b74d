//! Stores that a released version wrote must open completely and keep working.
//! `fixtures/stores/README.md` describes the fixtures.

mod assertions;
mod fixture;
mod migration;

use std::fs;

use hookproof_integration_tests::{
    Process,
    sender::{filter_by_event_id, list_statuses},
    store_fixture::{FixtureKind, IN_FLIGHT_EVENT_ID},
};
use hookproof_proto::v1::Failure;

use crate::fixture::{Fixture, UpgradedSender, load_storage};

/// Defines a module that runs each assertion as a test on the fixture `$kind`.
macro_rules! test_fixture {
    ($module:ident, $kind:ident $(, #[$attribute:meta])?) => {
        mod $module {
            test_fixture! {
                @tests 1 $kind [$(#[$attribute])?]
                reads_return_the_recorded_responses => assert_reads_match_recording,
                pending_deliveries_are_delivered => assert_pending_deliveries_are_delivered,
                dead_letters_can_be_replayed => assert_dead_letters_can_be_replayed,
                repeated_requests_are_duplicates => assert_repeated_requests_are_duplicates,
                changed_requests_are_conflicts => assert_changed_requests_are_conflicts,
                ids_and_cursors_continue => assert_ids_and_cursors_continue,
                format_is_upgraded_despite_kills => assert_format_is_upgraded_despite_kills,
                tenant_can_be_backfilled_and_deleted => assert_tenant_can_be_backfilled_and_deleted,
                data_survives_a_new_key => assert_data_survives_a_new_key,
                newer_format_is_rejected => assert_newer_format_is_rejected,
            }
        }
    };
    // The current format needs no migration, so these assertions only pin its stored bytes.
    (@current $module:ident, $kind:ident) => {
        mod $module {
            test_fixture! {
                @tests 2 $kind []
                reads_return_the_recorded_responses => assert_reads_match_recording,
                pending_deliveries_are_delivered => assert_pending_deliveries_are_delivered,
                repeated_requests_are_duplicates => assert_repeated_requests_are_duplicates,
            }
        }
    };
    (@tests $format:literal $kind:ident $attributes:tt $($name:ident => $assertion:ident,)*) => {
        $(test_fixture!(@test $format $kind $attributes $name $assertion);)*
    };
    (@test $format:literal $kind:ident [$($attribute:tt)*] $name:ident $assertion:ident) => {
        #[tokio::test]
        $($attribute)*
        async fn $name() {
            let fixture = crate::Fixture { format: $format, kind: crate::FixtureKind::$kind };
            crate::assertions::$assertion(fixture).await;
        }
    };
}

test_fixture!(sled_stopped, SledStopped);
test_fixture!(sled_killed, SledKilled);
test_fixture!(sled_encrypted, SledEncrypted);
test_fixture!(backup, Backup);
test_fixture!(postgres, Postgres, #[ignore = "needs TEST_DATABASE_URL; suites/postgres runs it"]);
test_fixture!(@current format_2_stopped, SledStopped);
test_fixture!(@current format_2_killed, SledKilled);
test_fixture!(@current format_2_encrypted, SledEncrypted);
test_fixture!(@current format_2_backup, Backup);

#[tokio::test]
async fn attempt_in_flight_at_the_kill_is_repeated() {
    let upgraded =
        UpgradedSender::start(Fixture { format: 1, kind: FixtureKind::SledKilled }).await;
    let listed = upgraded.sender.list_deliveries(filter_by_event_id(IN_FLIGHT_EVENT_ID)).await;
    let delivery = upgraded.sender.get_delivery(&listed[0].id).await;
    assert_eq!(list_statuses(&delivery), [0, 200]);
    assert_eq!(delivery.attempts[0].reply.as_ref().unwrap().failure(), Failure::Interrupted);
}

#[tokio::test]
async fn killed_fixture_has_commits_that_are_only_in_its_write_ahead_log() {
    let storage = load_storage(Fixture { format: 1, kind: FixtureKind::SledKilled }).await;
    fs::write(storage.get_path().join("wal"), "").unwrap();
    let error = Process::capture_startup_error(&mut storage.build_command()).await;
    assert!(error.contains("damaged"), "{error}");
}

#[tokio::test]
async fn encrypted_fixture_is_not_migrated_without_its_key() {
    let storage = load_storage(Fixture { format: 1, kind: FixtureKind::SledEncrypted }).await;
    let read_files =
        || ["FORMAT", "db", "wal"].map(|name| fs::read(storage.get_path().join(name)).unwrap());
    let original_files = read_files();
    let wrong_key = tempfile::NamedTempFile::new().unwrap();
    fs::write(&wrong_key, "5a".repeat(32)).unwrap();
    let wrong_key_flags = ["--secret-key-file", wrong_key.path().to_str().unwrap()];
    for (flags, expected) in [(&[][..], "is encrypted"), (&wrong_key_flags, "a different key")] {
        let error = Process::capture_startup_error(storage.build_command().args(flags)).await;
        assert!(error.contains(expected), "{error}");
        assert!(read_files() == original_files, "the store was modified with {flags:?}");
    }
}

#[tokio::test]
async fn unfinished_replacement_of_a_newer_format_is_not_resumed() {
    let storage = load_storage(Fixture { format: 2, kind: FixtureKind::SledStopped }).await;
    fs::write(storage.get_path().join("FORMAT"), "99\n").unwrap();
    let copy_path = storage.get_path().join("repair-3-installing");
    fs::create_dir(&copy_path).unwrap();
    fs::write(copy_path.join("db"), "rows").unwrap();
    let error = Process::capture_startup_error(&mut storage.build_command()).await;
    assert!(error.contains("format 99"), "{error}");
    assert_eq!(fs::read_to_string(copy_path.join("db")).unwrap(), "rows");
}
