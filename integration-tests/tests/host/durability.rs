//! The sender syncs before it acknowledges. These tests do not need root.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime},
};

use hookproof_integration_tests::{
    Process, Receiver, build_example,
    load_generator::{LoadGenerator, read_env_count},
    sender::*,
    wrap_in_shell,
};
use hookproof_proto::v1;
use tempfile::{NamedTempFile, TempDir};

use crate::durable_state::{SNAPSHOT_DIRECTORY_VARIABLE, SnapshotRecorder};

/// Records everything under `path` as durable, as it is after a boot.
fn record_tree(recorder: &mut SnapshotRecorder, path: &Path) -> io::Result<()> {
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            record_tree(recorder, &entry?.path())?;
        }
    }
    recorder.record_sync(path)
}

/// An inode that was never synced has no snapshot, and is empty after a power cut.
fn read_snapshot(snapshot_directory: &Path, inode: &str) -> io::Result<Vec<u8>> {
    match fs::read(snapshot_directory.join(inode)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        result => result,
    }
}

/// Fills the empty directory `destination` with the durable entries of the directory `inode`.
fn restore_tree(snapshot_directory: &Path, inode: &str, destination: &Path) -> io::Result<()> {
    let listing = read_snapshot(snapshot_directory, inode)?;
    for line in String::from_utf8_lossy(&listing).lines() {
        let (inode, name) = line.split_once(' ').expect("each line is `INODE NAME`");
        let path = destination.join(name);
        if name.ends_with('/') {
            fs::create_dir(&path)?;
            restore_tree(snapshot_directory, inode, &path)?;
        } else {
            fs::write(path, read_snapshot(snapshot_directory, inode)?)?;
        }
    }
    Ok(())
}

/// Returns the directory that contains the data directory, and stands for the whole disk.
fn get_disk_root(storage: &Storage) -> std::path::PathBuf {
    storage.get_path().parent().unwrap().into()
}

/// Set `SOAK_ROUNDS` for a soak run.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_acknowledged_delivery_is_lost_when_unsynced_writes_are_discarded() {
    let library_path = build_example("fsync_recorder");
    let load = LoadGenerator::new();
    let mut random = fastrand::Rng::with_seed(1);
    let mut storage = Storage::new_sled();
    for round in 0..read_env_count("SOAK_ROUNDS", 4) {
        let snapshots = TempDir::new().unwrap();
        let mut recorder = SnapshotRecorder::new(snapshots.path().into());
        record_tree(&mut recorder, &get_disk_root(&storage)).unwrap();

        let mut command = storage.build_command();
        command.env("LD_PRELOAD", &library_path).env(SNAPSHOT_DIRECTORY_VARIABLE, snapshots.path());
        let mut sender = SenderFixture::from_process(Process::start(&mut command).await, storage);
        // A commit over 8 MiB is followed by a checkpoint, which empties the write-ahead log.
        if round % 20 == 1 {
            assert!(load.send_batch(&mut sender.client, &[0, 8000, 9 << 20]).await);
        }
        let tasks = load.start_load(&sender.client, &mut random).await;
        sender.process.kill().await;
        tasks.join_all().await;

        let root_inode = fs::metadata(get_disk_root(&sender.storage)).unwrap().ino().to_string();
        storage = Storage::new_sled();
        restore_tree(snapshots.path(), &root_inode, &get_disk_root(&storage)).unwrap();
    }
    load.assert_nothing_lost(&SenderFixture::with_storage(storage, &[]).await).await;
}

#[tokio::test]
async fn each_acknowledgement_follows_an_fdatasync_and_sync_file_range_is_never_called() {
    let storage = Storage::new_sled();
    let trace_file = NamedTempFile::new().unwrap();
    // With -D the sender remains the direct child, and strace exits with it.
    let strace = format!(
        "exec strace -D -f -e trace=fdatasync,sync_file_range -o {}",
        trace_file.path().display()
    );
    let process = Process::start(&mut wrap_in_shell(&strace, &storage.build_command())).await;
    let sender = SenderFixture::from_process(process, storage);
    let count_calls = |syscall: &str| {
        fs::read_to_string(trace_file.path()).unwrap().matches(&format!("{syscall}(")).count()
    };
    let receiver = Receiver::with_status(200);
    let deferred_request = v1::EnqueueRequest {
        not_before: Some((SystemTime::now() + Duration::from_hours(1)).into()),
        ..build_request(&receiver.url, build_policy(1, 1))
    };
    for _ in 0..10 {
        let previous_count = count_calls("fdatasync");
        sender.enqueue(deferred_request.clone()).await;
        assert!(count_calls("fdatasync") > previous_count);
    }
    assert_eq!(count_calls("sync_file_range"), 0);
}
