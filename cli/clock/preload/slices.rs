//! Runs one timed wait as a series of short real ones.

use core::{ptr, sync::atomic::Ordering::SeqCst};

use crate::{
    clock::{get_offset, get_state, read_monotonic_time, read_real_time},
    system::{
        CLOCK_MONOTONIC, NANOS_PER_MILLISECOND, SignalSet, Timespec, call_kernel, number,
        pthread_sigmask,
    },
};

/// A wait notices a step within this time.
const MAX_SLICE: i64 = 4 * NANOS_PER_MILLISECOND;

pub fn compute_deadline(timeout: i64) -> i64 {
    read_monotonic_time().saturating_add(timeout)
}

/// Converts an absolute time of `clock` to a deadline. Returns `None` if it is null or invalid.
pub unsafe fn convert_deadline(clock: i32, time: *const Timespec) -> Option<i64> {
    let time = time.as_ref()?.to_nanos()?;
    // One reading of the offset serves both clocks, so that a step in between has no effect.
    let offset = get_offset();
    let timeout = time - read_real_time(clock) - offset;
    Some((read_real_time(CLOCK_MONOTONIC) + offset).saturating_add(timeout))
}

/// Returns the real time of `clock` at which a slice that starts now ends.
pub fn compute_slice_end(clock: i32, slice: i64) -> Timespec {
    Timespec::from_nanos(read_real_time(clock) + slice)
}

/// Calls `wait` with the length of each slice until it returns a result, or `deadline` has passed.
pub fn wait_in_slices<T>(deadline: i64, mut wait: impl FnMut(i64) -> Option<T>) -> Option<T> {
    // SAFETY: gettid has no arguments.
    let thread_id = unsafe { call_kernel(number::GETTID, [0; 6]) } as i32;
    let slot = get_state().map(|state| state.get_wait_slot(thread_id));
    let started_at = read_monotonic_time();
    let mut now = started_at;
    let result = loop {
        // A wait in a signal handler clears the slot, so each slice writes it again.
        if let Some(slot) = slot {
            slot.started_at.store(started_at, SeqCst);
            slot.deadline.store(deadline.max(1), SeqCst);
        }
        let result = wait(deadline.saturating_sub(now).clamp(0, MAX_SLICE));
        now = read_monotonic_time();
        if result.is_some() || now >= deadline {
            break result;
        }
    };
    if let Some(slot) = slot {
        // The slot then differs from any reading that was taken as this wait began. Otherwise the
        // coverage check could miss a whole wait, and attribute its system call to the program.
        slot.started_at.store(now.max(started_at + 1), SeqCst);
        slot.deadline.store(0, SeqCst);
    }
    result
}

/// Like [`wait_in_slices`], for a call that takes a signal mask and returns 0 on a timeout. Signals
/// are blocked between slices, where a handler would run without interrupting the wait.
pub unsafe fn wait_interruptibly(
    deadline: i64,
    mask: *const SignalSet,
    mut wait: impl FnMut(i64, *const SignalSet) -> i32,
) -> i32 {
    const SIG_SETMASK: i32 = 2;
    let mut thread_mask = SignalSet::default();
    pthread_sigmask(SIG_SETMASK, &[u64::MAX; 16], &mut thread_mask);
    let mask = if mask.is_null() { &raw const thread_mask } else { mask };
    let result =
        wait_in_slices(deadline, |slice| Some(wait(slice, mask)).filter(|result| *result != 0));
    pthread_sigmask(SIG_SETMASK, &thread_mask, ptr::null_mut());
    result.unwrap_or(0)
}
