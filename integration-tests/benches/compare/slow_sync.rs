//! A library for `LD_PRELOAD` that adds 3 ms to each `fsync` and `fdatasync`, like a network disk.
#![allow(unsafe_code, reason = "overriding a C library function needs an unmangled symbol")]

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr, thread,
    time::Duration,
};

const SYNC_DELAY: Duration = Duration::from_millis(3);
const RTLD_NEXT: *mut c_void = ptr::without_provenance_mut(usize::MAX);

type SyncFunction = extern "C" fn(c_int) -> c_int;

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> Option<SyncFunction>;
}

fn call_after_delay(name: &CStr, descriptor: c_int) -> c_int {
    thread::sleep(SYNC_DELAY);
    // SAFETY: `name` ends with a null byte, and names a function of the type `SyncFunction`.
    let function = unsafe { dlsym(RTLD_NEXT, name.as_ptr()) };
    function.expect("the C library defines the function")(descriptor)
}

#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: c_int) -> c_int {
    call_after_delay(c"fsync", descriptor)
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(descriptor: c_int) -> c_int {
    call_after_delay(c"fdatasync", descriptor)
}
