//! Crashes at the syncs of a key rotation on the embedded store, which ends by rewriting its tables.

use std::collections::BTreeSet;

use hookproof_integration_tests::{
    Process, build_example, load_generator::read_env_count, sender::*, wait_until,
};

/// Set `SYNC_STEP=1` to crash at every sync.
#[tokio::test]
async fn rotation_resumes_after_a_crash_at_a_sync_and_leaves_no_plaintext() {
    let library_path = build_example("sync_faults");
    let (original, keys, markers) = (Storage::new_sled(), KeyFiles::default(), Markers::generate());
    let mut sender = keys.start_sender(&original, "").await;
    let deliveries = markers.write_to(&sender).await;
    sender.process.kill().await;

    let mut crash_count = 0;
    for sync_number in (1..).step_by(read_env_count("SYNC_STEP", 7)) {
        let storage = original.copy_files();
        let build_command = || {
            let mut command = storage.build_command();
            command.env("LD_PRELOAD", &library_path).args(keys.build_flags("a")).arg(METRICS_FLAG);
            command
        };
        let mut crashing =
            Process::spawn(build_command().env("EXIT_AT_SYNC", sync_number.to_string()));
        let is_complete = |process: &Process| process.read_log().contains("no other key is needed");
        wait_until("the crash", async || crashing.has_exited() || is_complete(&crashing)).await;
        if is_complete(&crashing) {
            break;
        }
        crash_count += 1;

        let process = Process::start(&mut build_command()).await;
        let sender = SenderFixture::from_process(process, storage.clone());
        sender.wait_for_key_rotation().await;
        for delivery in &deliveries {
            assert_eq!(&sender.get_delivery(&delivery.id).await, delivery, "sync {sync_number}");
        }
        let found_parts = markers.find_parts_in(&storage.read_stored_bytes().await);
        assert_eq!(found_parts, BTreeSet::new(), "sync {sync_number}");
        assert!(!sender.process.read_log().contains("damaged"), "sync {sync_number}");
    }
    assert!(crash_count > 5, "only {crash_count} crashes were injected");
}
