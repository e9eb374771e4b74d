//! A library for `LD_PRELOAD` that replaces `fsync` and `fdatasync` with a snapshot of the synced
//! file or directory. The power-cut test rebuilds the data directory from those snapshots, which
//! discards every write that was not synced, without root or a loop device.
#![allow(unsafe_code, reason = "overriding a C library function needs an unmangled symbol")]

mod durable_state;

use std::{
    env,
    ffi::c_int,
    path::Path,
    sync::{LazyLock, Mutex},
};

use durable_state::{SNAPSHOT_DIRECTORY_VARIABLE, SnapshotRecorder};

static RECORDER: LazyLock<Mutex<SnapshotRecorder>> = LazyLock::new(|| {
    let directory = env::var_os(SNAPSHOT_DIRECTORY_VARIABLE).expect("the test sets the variable");
    Mutex::new(SnapshotRecorder::new(directory.into()))
});

/// A panic aborts the process here, which fails the test.
fn record_sync(descriptor: c_int) -> c_int {
    let path = format!("/proc/self/fd/{descriptor}");
    let mut recorder = RECORDER.lock().expect("the mutex is not poisoned");
    recorder.record_sync(Path::new(&path)).expect("the snapshot is written");
    0
}

#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: c_int) -> c_int {
    record_sync(descriptor)
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(descriptor: c_int) -> c_int {
    record_sync(descriptor)
}
