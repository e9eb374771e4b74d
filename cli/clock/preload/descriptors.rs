//! Replaces the functions that wait for file descriptors: the poll, select and epoll families.

use core::{ffi::c_void, mem::MaybeUninit, ptr};

use crate::{
    clock::read_monotonic_time,
    slices::{compute_deadline, wait_interruptibly},
    system::{NANOS_PER_MILLISECOND, SignalSet, Timespec, Timeval},
};

/// `select` with larger sets than this stays on real time.
const MAX_SET_WORDS: usize = 128;

#[repr(C)]
pub struct PollEntry {
    pub descriptor: i32,
    pub events: i16,
    pub returned_events: i16,
}

/// Returns `None` for a call that does not wait, or waits without a timeout.
unsafe fn read_deadline(timeout: *const Timespec) -> Option<i64> {
    timeout.as_ref()?.to_nanos().filter(|nanos| *nanos > 0).map(compute_deadline)
}

unsafe fn call_ppoll(
    entries: *mut PollEntry,
    count: u64,
    timeout: *const Timespec,
    mask: *const SignalSet,
) -> i32 {
    original!(c"ppoll" -> i32,
        entries => *mut PollEntry, count => u64, timeout => *const Timespec, mask => *const SignalSet)
}

pub unsafe fn poll_until(
    entries: *mut PollEntry,
    count: u64,
    deadline: i64,
    mask: *const SignalSet,
) -> i32 {
    wait_interruptibly(deadline, mask, |slice, mask| {
        call_ppoll(entries, count, &Timespec::from_nanos(slice), mask)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ppoll(
    entries: *mut PollEntry,
    count: u64,
    timeout: *const Timespec,
    mask: *const SignalSet,
) -> i32 {
    match read_deadline(timeout) {
        Some(deadline) => poll_until(entries, count, deadline, mask),
        None => call_ppoll(entries, count, timeout, mask),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn poll(entries: *mut PollEntry, count: u64, millis: i32) -> i32 {
    let timeout = Timespec::from_nanos(i64::from(millis) * NANOS_PER_MILLISECOND);
    ppoll(entries, count, if millis < 0 { ptr::null() } else { &timeout }, ptr::null())
}

/// A program that was built with `_FORTIFY_SOURCE` calls this and `__ppoll_chk`.
#[unsafe(no_mangle)]
unsafe extern "C" fn __poll_chk(entries: *mut PollEntry, count: u64, millis: i32, _: usize) -> i32 {
    poll(entries, count, millis)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __ppoll_chk(
    entries: *mut PollEntry,
    count: u64,
    timeout: *const Timespec,
    mask: *const SignalSet,
    _: usize,
) -> i32 {
    ppoll(entries, count, timeout, mask)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pselect(
    count: i32,
    read_set: *mut u64,
    write_set: *mut u64,
    exception_set: *mut u64,
    timeout: *const Timespec,
    mask: *const SignalSet,
) -> i32 {
    let wait = |timeout: *const Timespec, mask| {
        original!(c"pselect" -> i32,
            count => i32, read_set => *mut u64, write_set => *mut u64, exception_set => *mut u64,
            timeout => *const Timespec, mask => *const SignalSet)
    };
    let word_count = (count as usize).div_ceil(64);
    let Some(deadline) = read_deadline(timeout).filter(|_| word_count <= MAX_SET_WORDS) else {
        return wait(timeout, mask);
    };
    // A slice that times out clears the sets, so each slice starts from a copy.
    let sets = [read_set, write_set, exception_set];
    let mut copies = [[MaybeUninit::<u64>::uninit(); MAX_SET_WORDS]; 3];
    for (set, copy) in sets.iter().zip(&mut copies).filter(|(set, _)| !set.is_null()) {
        ptr::copy_nonoverlapping(*set, copy.as_mut_ptr().cast(), word_count);
    }
    wait_interruptibly(deadline, mask, |slice, mask| {
        for (set, copy) in sets.iter().zip(&copies).filter(|(set, _)| !set.is_null()) {
            ptr::copy_nonoverlapping(copy.as_ptr().cast(), *set, word_count);
        }
        wait(&Timespec::from_nanos(slice), mask)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn select(
    count: i32,
    read_set: *mut u64,
    write_set: *mut u64,
    exception_set: *mut u64,
    timeout: *mut Timeval,
) -> i32 {
    let Some(nanos) = timeout.as_ref().and_then(|timeout| timeout.to_nanos()) else {
        return original!(c"select" -> i32,
            count => i32, read_set => *mut u64, write_set => *mut u64, exception_set => *mut u64,
            timeout => *mut Timeval);
    };
    let deadline = compute_deadline(nanos);
    let duration = Timespec::from_nanos(nanos);
    let result = pselect(count, read_set, write_set, exception_set, &duration, ptr::null());
    // On Linux, select returns the remaining time.
    *timeout = Timeval::from_nanos((deadline - read_monotonic_time()).max(0));
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_pwait2(
    epoll: i32,
    events: *mut c_void,
    capacity: i32,
    timeout: *const Timespec,
    mask: *const SignalSet,
) -> i32 {
    let wait = |nanos: i64, mask| {
        let millis = if nanos < 0 { -1 } else { (nanos as u64).div_ceil(1_000_000) as i32 };
        original!(c"epoll_pwait" -> i32,
            epoll => i32, events => *mut c_void, capacity => i32, millis => i32,
            mask => *const SignalSet)
    };
    match read_deadline(timeout) {
        Some(deadline) => wait_interruptibly(deadline, mask, wait),
        None => wait(if timeout.is_null() { -1 } else { 0 }, mask),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_pwait(
    epoll: i32,
    events: *mut c_void,
    capacity: i32,
    millis: i32,
    mask: *const SignalSet,
) -> i32 {
    let timeout = Timespec::from_nanos(i64::from(millis) * NANOS_PER_MILLISECOND);
    epoll_pwait2(epoll, events, capacity, if millis < 0 { ptr::null() } else { &timeout }, mask)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_wait(
    epoll: i32,
    events: *mut c_void,
    capacity: i32,
    millis: i32,
) -> i32 {
    epoll_pwait(epoll, events, capacity, millis, ptr::null())
}
