//! Replaces the timed waits on condition variables, semaphores, mutexes and futexes.

use core::{
    ffi::c_void,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use crate::{
    clock::{clock_gettime, read_real_time},
    shared_state::NANOS_PER_SECOND,
    slices::{compute_deadline, compute_slice_end, convert_deadline, wait_in_slices},
    system::{
        CLOCK_MONOTONIC, CLOCK_REALTIME, ETIMEDOUT, Timespec, call_kernel, fail_with, get_errno,
        number,
    },
};

type Object = *mut c_void;

/// Counts the notifications of each condition variable. Two variables that share a counter cause
/// spurious wake-ups, which POSIX allows.
static NOTIFICATION_COUNTS: [AtomicU32; 4093] = [const { AtomicU32::new(0) }; 4093];

fn get_notification_count(condition: Object) -> &'static AtomicU32 {
    &NOTIFICATION_COUNTS[condition.addr() % NOTIFICATION_COUNTS.len()]
}

/// `wait` takes an absolute real time of `clock`, and returns an `errno`.
unsafe fn wait_until(
    clock: i32,
    time: *const Timespec,
    mut wait: impl FnMut(*const Timespec) -> i32,
) -> i32 {
    let Some(deadline) = convert_deadline(clock, time) else { return wait(time) };
    let wait_once =
        |slice| Some(wait(&compute_slice_end(clock, slice))).filter(|errno| *errno != ETIMEDOUT);
    wait_in_slices(deadline, wait_once).unwrap_or(ETIMEDOUT)
}

/// A notification between two slices finds no waiter, so the counter ends the wait instead.
unsafe fn wait_for_notification(
    condition: Object,
    clock: i32,
    time: *const Timespec,
    mut wait: impl FnMut(*const Timespec) -> i32,
) -> i32 {
    let count = get_notification_count(condition);
    let initial_count = count.load(SeqCst);
    wait_until(clock, time, |slice_end| match wait(slice_end) {
        ETIMEDOUT if count.load(SeqCst) != initial_count => 0,
        errno => errno,
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_cond_signal(condition: Object) -> i32 {
    get_notification_count(condition).fetch_add(1, SeqCst);
    original!(c"pthread_cond_signal" -> i32, condition => Object)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_cond_broadcast(condition: Object) -> i32 {
    get_notification_count(condition).fetch_add(1, SeqCst);
    original!(c"pthread_cond_broadcast" -> i32, condition => Object)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_cond_timedwait(
    condition: Object,
    mutex: Object,
    time: *const Timespec,
) -> i32 {
    // The variable's clock is private, but no deadline on the wall clock is years in the past.
    let is_wall_time = (*time).seconds > read_real_time(CLOCK_REALTIME) / NANOS_PER_SECOND / 10 * 9;
    let clock = if is_wall_time { CLOCK_REALTIME } else { CLOCK_MONOTONIC };
    wait_for_notification(condition, clock, time, |slice_end| {
        original!(c"pthread_cond_timedwait" -> i32,
            condition => Object, mutex => Object, slice_end => *const Timespec)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_cond_clockwait(
    condition: Object,
    mutex: Object,
    clock: i32,
    time: *const Timespec,
) -> i32 {
    wait_for_notification(condition, clock, time, |slice_end| {
        original!(c"pthread_cond_clockwait" -> i32,
            condition => Object, mutex => Object, clock => i32, slice_end => *const Timespec)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_mutex_timedlock(mutex: Object, time: *const Timespec) -> i32 {
    wait_until(
        CLOCK_REALTIME,
        time,
        |slice_end| original!(c"pthread_mutex_timedlock" -> i32, mutex => Object, slice_end => *const Timespec),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_mutex_clocklock(
    mutex: Object,
    clock: i32,
    time: *const Timespec,
) -> i32 {
    wait_until(clock, time, |slice_end| {
        original!(c"pthread_mutex_clocklock" -> i32,
            mutex => Object, clock => i32, slice_end => *const Timespec)
    })
}

/// `wait` returns -1 and sets `errno`, as the semaphore functions do.
unsafe fn wait_for_semaphore(
    clock: i32,
    time: *const Timespec,
    wait: impl Fn(*const Timespec) -> i32,
) -> i32 {
    match wait_until(clock, time, |slice_end| if wait(slice_end) == 0 { 0 } else { get_errno() }) {
        0 => 0,
        errno => fail_with(errno),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sem_timedwait(semaphore: Object, time: *const Timespec) -> i32 {
    wait_for_semaphore(
        CLOCK_REALTIME,
        time,
        |slice_end| original!(c"sem_timedwait" -> i32, semaphore => Object, slice_end => *const Timespec),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sem_clockwait(semaphore: Object, clock: i32, time: *const Timespec) -> i32 {
    wait_for_semaphore(clock, time, |slice_end| {
        original!(c"sem_clockwait" -> i32,
            semaphore => Object, clock => i32, slice_end => *const Timespec)
    })
}

/// Rust and C++ wait on futexes through this function. On both supported architectures, variadic
/// integer arguments are passed like named ones.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: i64,
    first: i64,
    second: i64,
    third: i64,
    fourth: i64,
    fifth: i64,
    sixth: i64,
) -> i64 {
    let arguments = [first, second, third, fourth, fifth, sixth];
    let result = match number {
        number::CLOCK_GETTIME => return clock_gettime(first as i32, second as _).into(),
        number::FUTEX => wait_on_futex(arguments),
        _ => None,
    };
    match result.unwrap_or_else(|| call_kernel(number, arguments)) {
        result @ -4095..0 => fail_with(-result as i32).into(),
        result => result,
    }
}

/// Returns `None` if the operation is not a timed wait.
unsafe fn wait_on_futex(mut arguments: [i64; 6]) -> Option<i64> {
    const COMMAND_MASK: i64 = 0x7f;
    const FUTEX_WAIT: i64 = 0;
    const FUTEX_WAIT_BITSET: i64 = 9;
    const FUTEX_CLOCK_REALTIME: i64 = 256;
    let (operation, time) = (arguments[1], arguments[3] as *const Timespec);
    let clock =
        if operation & FUTEX_CLOCK_REALTIME == 0 { CLOCK_MONOTONIC } else { CLOCK_REALTIME };
    let is_relative = operation & COMMAND_MASK == FUTEX_WAIT;
    let deadline = match operation & COMMAND_MASK {
        FUTEX_WAIT => compute_deadline(time.as_ref()?.to_nanos()?),
        FUTEX_WAIT_BITSET => convert_deadline(clock, time)?,
        _ => return None,
    };
    let timed_out = -i64::from(ETIMEDOUT);
    let result = wait_in_slices(deadline, |slice| {
        let time =
            if is_relative { Timespec::from_nanos(slice) } else { compute_slice_end(clock, slice) };
        arguments[3] = &raw const time as i64;
        Some(call_kernel(number::FUTEX, arguments)).filter(|result| *result != timed_out)
    });
    Some(result.unwrap_or(timed_out))
}
