//! Replaces the timers that send SIGALRM, by slots that Hookproof watches.

use core::{
    ffi::c_void,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use crate::{
    clock::{get_state, is_virtual_clock, read_monotonic_time},
    shared_state::{AlarmSlot, NANOS_PER_SECOND},
    system::{Timespec, Timeval, getpid},
};

const ITIMER_REAL: i32 = 0;

/// The id of the POSIX timer that sends SIGALRM, as that of coreutils' `timeout` does.
static ALARM_TIMER_ID: AtomicUsize = AtomicUsize::new(usize::MAX);

/// The layout of `itimerval` and `itimerspec`.
#[repr(C)]
struct Setting<T> {
    interval: T,
    remaining: T,
}

/// Returns `None` if no slot is free, in which case the timer stays on real time.
fn claim_slot() -> Option<&'static AlarmSlot> {
    let (slots, process_id) = (&get_state()?.alarms, getpid());
    let claim =
        |slot: &&AlarmSlot| slot.process_id.compare_exchange(0, process_id, SeqCst, SeqCst).is_ok();
    let own_slot = slots.iter().find(|slot| slot.process_id.load(SeqCst) == process_id);
    own_slot.or_else(|| slots.iter().find(claim))
}

fn read_setting(slot: &AlarmSlot) -> Setting<i64> {
    let remaining = match slot.deadline.load(SeqCst) {
        0 => 0,
        deadline => (deadline - read_monotonic_time()).max(1000),
    };
    Setting { interval: slot.interval.load(SeqCst), remaining }
}

/// Returns the previous setting.
fn replace_setting(interval: Option<i64>, remaining: Option<i64>) -> Option<Setting<i64>> {
    let (interval, remaining, slot) = (interval?, remaining?, claim_slot()?);
    let (previous, now) = (read_setting(slot), read_monotonic_time());
    slot.interval.store(interval, SeqCst);
    slot.started_at.store(now, SeqCst);
    slot.deadline.store(if remaining == 0 { 0 } else { now.saturating_add(remaining) }, SeqCst);
    Some(previous)
}

unsafe fn write_setting<T>(output: *mut Setting<T>, setting: Setting<i64>, convert: fn(i64) -> T) {
    if let Some(output) = output.as_mut() {
        output.interval = convert(setting.interval);
        output.remaining = convert(setting.remaining);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn setitimer(
    timer: i32,
    setting: *const Setting<Timeval>,
    output: *mut Setting<Timeval>,
) -> i32 {
    if timer == ITIMER_REAL
        && let Some(Setting { interval, remaining }) = setting.as_ref()
        && let Some(previous) = replace_setting(interval.to_nanos(), remaining.to_nanos())
    {
        write_setting(output, previous, Timeval::from_nanos);
        return 0;
    }
    original!(c"setitimer" -> i32,
        timer => i32, setting => *const Setting<Timeval>, output => *mut Setting<Timeval>)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getitimer(timer: i32, output: *mut Setting<Timeval>) -> i32 {
    if timer == ITIMER_REAL
        && let Some(slot) = claim_slot()
    {
        write_setting(output, read_setting(slot), Timeval::from_nanos);
        return 0;
    }
    original!(c"getitimer" -> i32, timer => i32, output => *mut Setting<Timeval>)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn alarm(seconds: u32) -> u32 {
    match replace_setting(Some(0), Some(i64::from(seconds) * NANOS_PER_SECOND)) {
        Some(previous) => (previous.remaining as u64).div_ceil(NANOS_PER_SECOND as u64) as u32,
        None => original!(c"alarm" -> u32, seconds => u32),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn timer_create(clock: i32, event: *mut c_void, id: *mut usize) -> i32 {
    let result =
        original!(c"timer_create" -> i32, clock => i32, event => *mut c_void, id => *mut usize);
    // Without `event`, the timer sends SIGALRM.
    if result == 0 && event.is_null() && is_virtual_clock(clock) {
        ALARM_TIMER_ID.store(*id, SeqCst);
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn timer_delete(id: usize) -> i32 {
    if ALARM_TIMER_ID.compare_exchange(id, usize::MAX, SeqCst, SeqCst).is_ok() {
        replace_setting(Some(0), Some(0));
    }
    original!(c"timer_delete" -> i32, id => usize)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn timer_settime(
    id: usize,
    flags: i32,
    setting: *const Setting<Timespec>,
    output: *mut Setting<Timespec>,
) -> i32 {
    if (id, flags) == (ALARM_TIMER_ID.load(SeqCst), 0)
        && let Some(Setting { interval, remaining }) = setting.as_ref()
        && let Some(previous) = replace_setting(interval.to_nanos(), remaining.to_nanos())
    {
        write_setting(output, previous, Timespec::from_nanos);
        return 0;
    }
    original!(c"timer_settime" -> i32,
        id => usize, flags => i32, setting => *const Setting<Timespec>,
        output => *mut Setting<Timespec>)
}
