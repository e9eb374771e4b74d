//! Replaces the functions that only sleep.

use core::{ffi::c_void, ptr};

use crate::{
    clock::{is_virtual_clock, read_monotonic_time},
    descriptors::poll_until,
    shared_state::NANOS_PER_SECOND,
    slices::{compute_deadline, convert_deadline, wait_in_slices},
    system::{
        CLOCK_MONOTONIC, EAGAIN, EINTR, SignalSet, TIMER_ABSTIME, Timespec, fail_with, get_errno,
    },
};

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_nanosleep(
    clock: i32,
    flags: i32,
    time: *const Timespec,
    remaining: *mut Timespec,
) -> i32 {
    let is_absolute = flags & TIMER_ABSTIME != 0;
    let deadline = match is_absolute {
        true => convert_deadline(clock, time),
        false => time.as_ref().and_then(|time| time.to_nanos()).map(compute_deadline),
    };
    let Some(deadline) = deadline.filter(|_| is_virtual_clock(clock)) else {
        return original!(c"clock_nanosleep" -> i32,
            clock => i32, flags => i32, time => *const Timespec, remaining => *mut Timespec);
    };
    if poll_until(ptr::null_mut(), 0, deadline, ptr::null()) == 0 {
        return 0;
    }
    if !is_absolute && let Some(remaining) = remaining.as_mut() {
        *remaining = Timespec::from_nanos((deadline - read_monotonic_time()).max(0));
    }
    EINTR
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nanosleep(duration: *const Timespec, remaining: *mut Timespec) -> i32 {
    match clock_nanosleep(CLOCK_MONOTONIC, 0, duration, remaining) {
        0 => 0,
        errno => fail_with(errno),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn usleep(micros: u32) -> i32 {
    nanosleep(&Timespec::from_nanos(i64::from(micros) * 1000), ptr::null_mut())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sleep(seconds: u32) -> u32 {
    let mut remaining = Timespec::default();
    nanosleep(&Timespec::from_nanos(i64::from(seconds) * NANOS_PER_SECOND), &mut remaining);
    remaining.seconds as u32
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigtimedwait(
    signals: *const SignalSet,
    info: *mut c_void,
    timeout: *const Timespec,
) -> i32 {
    let wait = |timeout: *const Timespec| {
        original!(c"sigtimedwait" -> i32,
            signals => *const SignalSet, info => *mut c_void, timeout => *const Timespec)
    };
    let Some(nanos) = timeout.as_ref().and_then(|timeout| timeout.to_nanos()) else {
        return wait(timeout);
    };
    let wait_once = |slice| {
        let result = wait(&Timespec::from_nanos(slice));
        (result >= 0 || get_errno() != EAGAIN).then_some(result)
    };
    wait_in_slices(compute_deadline(nanos), wait_once).unwrap_or(-1)
}
