//! Maps the shared state, and replaces the functions that read the time.

use core::{
    ptr,
    sync::atomic::{AtomicPtr, Ordering::SeqCst},
};

use crate::{
    shared_state::{NANOS_PER_SECOND, PATH_VARIABLE, SharedState},
    system::{
        CLOCK_MONOTONIC, CLOCK_REALTIME, Timespec, Timeval, call_kernel, fail_with, getenv, number,
    },
};

static STATE: AtomicPtr<SharedState> = AtomicPtr::new(ptr::null_mut());

/// Maps the state before the program can clear its environment or change its root directory.
#[used]
#[unsafe(link_section = ".init_array")]
static INITIALIZE: extern "C" fn() = {
    extern "C" fn initialize() {
        get_state();
    }
    initialize
};

/// Returns `None` if the file cannot be mapped, in which case the process stays on real time.
pub fn get_state() -> Option<&'static SharedState> {
    // SAFETY: the mapping has the size of the type, has only atomic fields, and is never unmapped.
    unsafe {
        // The initializer of another library can run before `INITIALIZE`.
        if STATE.load(SeqCst).is_null() {
            STATE.store(map_state()?, SeqCst);
        }
        STATE.load(SeqCst).as_ref()
    }
}

unsafe fn map_state() -> Option<*mut SharedState> {
    const AT_FDCWD: i64 = -100;
    const O_RDWR_CLOEXEC: i64 = 0o2_000_002;
    const PROT_READ_WRITE: i64 = 3;
    const MAP_SHARED: i64 = 1;
    let path = getenv(PATH_VARIABLE.as_ptr());
    let file = call_kernel(number::OPENAT, [AT_FDCWD, path as i64, O_RDWR_CLOEXEC, 0, 0, 0]);
    if file < 0 {
        return None;
    }
    let size = size_of::<SharedState>() as i64;
    let address = call_kernel(number::MMAP, [0, size, PROT_READ_WRITE, MAP_SHARED, file, 0]);
    call_kernel(number::CLOSE, [file, 0, 0, 0, 0, 0]);
    (address > 0).then_some(address as *mut SharedState)
}

pub fn get_offset() -> i64 {
    get_state().map_or(0, |state| state.offset.load(SeqCst))
}

/// Excludes the clocks of processor time, whose ids are 2, 3 or negative.
pub fn is_virtual_clock(clock: i32) -> bool {
    matches!(clock, 0 | 1 | 4..=11)
}

/// This avoids the vDSO, which already adds the offset in a Go process.
pub fn read_real_time(clock: i32) -> i64 {
    let mut time = Timespec::default();
    // SAFETY: the kernel writes one `Timespec`.
    unsafe { call_kernel(number::CLOCK_GETTIME, [clock.into(), &raw mut time as i64, 0, 0, 0, 0]) };
    time.seconds * NANOS_PER_SECOND + time.nanos
}

pub fn read_monotonic_time() -> i64 {
    read_real_time(CLOCK_MONOTONIC) + get_offset()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clock_gettime(clock: i32, time: *mut Timespec) -> i32 {
    let result = call_kernel(number::CLOCK_GETTIME, [clock.into(), time as i64, 0, 0, 0, 0]);
    if result < 0 {
        return fail_with(-result as i32);
    }
    if is_virtual_clock(clock) {
        *time = Timespec::from_nanos((*time).to_nanos().unwrap_or(0) + get_offset());
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gettimeofday(time: *mut Timeval, zone: *mut [i32; 2]) -> i32 {
    if let Some(time) = time.as_mut() {
        *time = Timeval::from_nanos(read_real_time(CLOCK_REALTIME) + get_offset());
    }
    if let Some(zone) = zone.as_mut() {
        *zone = [0; 2];
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn time(output: *mut i64) -> i64 {
    let seconds = (read_real_time(CLOCK_REALTIME) + get_offset()) / NANOS_PER_SECOND;
    if let Some(output) = output.as_mut() {
        *output = seconds;
    }
    seconds
}

#[unsafe(no_mangle)]
unsafe extern "C" fn timespec_get(time: *mut Timespec, base: i32) -> i32 {
    const TIME_UTC: i32 = 1;
    i32::from(base == TIME_UTC && clock_gettime(CLOCK_REALTIME, time) == 0)
}
