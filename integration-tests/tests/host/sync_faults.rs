//! A library for `LD_PRELOAD` that replaces `fsync` and `fdatasync` with faults:
//!
//! - The file that `SYNC_DELAY_FILE` names holds a delay in milliseconds. A change also applies to
//!   a sync in progress.
//! - The process exits, with no clean-up, at the sync whose number is `EXIT_AT_SYNC`.
#![allow(unsafe_code, reason = "overriding a C library function needs an unmangled symbol")]

use std::{
    env,
    ffi::c_int,
    fs,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

static SYNC_COUNT: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    safe fn _exit(status: c_int) -> !;
}

fn read_delay() -> Option<Duration> {
    let text = fs::read_to_string(env::var_os("SYNC_DELAY_FILE")?).ok()?;
    text.parse().ok().map(Duration::from_millis)
}

fn inject_faults() -> c_int {
    let number = SYNC_COUNT.fetch_add(1, SeqCst) + 1;
    if env::var("EXIT_AT_SYNC") == Ok(number.to_string()) {
        _exit(1);
    }
    let started_at = Instant::now();
    while read_delay().is_some_and(|delay| started_at.elapsed() < delay) {
        thread::sleep(Duration::from_millis(10));
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn fsync(_descriptor: c_int) -> c_int {
    inject_faults()
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(_descriptor: c_int) -> c_int {
    inject_faults()
}
