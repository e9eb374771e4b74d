//! The parts of the 64-bit Linux ABI that the library uses.

use core::{
    arch::asm,
    ffi::{CStr, c_char, c_void},
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use crate::shared_state::NANOS_PER_SECOND;

pub const EINTR: i32 = 4;
pub const EAGAIN: i32 = 11;
pub const ETIMEDOUT: i32 = 110;
pub const CLOCK_REALTIME: i32 = 0;
pub const CLOCK_MONOTONIC: i32 = 1;
pub const TIMER_ABSTIME: i32 = 1;
pub const NANOS_PER_MILLISECOND: i64 = 1_000_000;

#[cfg(target_arch = "x86_64")]
pub mod number {
    pub const CLOSE: i64 = 3;
    pub const MMAP: i64 = 9;
    pub const GETSOCKOPT: i64 = 55;
    pub const FCNTL: i64 = 72;
    pub const GETTID: i64 = 186;
    pub const FUTEX: i64 = 202;
    pub const CLOCK_GETTIME: i64 = 228;
    pub const OPENAT: i64 = 257;
}

#[cfg(target_arch = "aarch64")]
pub mod number {
    pub const FCNTL: i64 = 25;
    pub const OPENAT: i64 = 56;
    pub const CLOSE: i64 = 57;
    pub const FUTEX: i64 = 98;
    pub const CLOCK_GETTIME: i64 = 113;
    pub const GETTID: i64 = 178;
    pub const GETSOCKOPT: i64 = 209;
    pub const MMAP: i64 = 222;
}

// Before glibc 2.34, libdl and libpthread are separate libraries.
#[link(name = "c")]
#[link(name = "dl")]
#[link(name = "pthread")]
unsafe extern "C" {
    pub safe fn abort() -> !;
    pub safe fn getpid() -> i32;
    pub fn getenv(name: *const c_char) -> *const c_char;
    pub fn pthread_sigmask(how: i32, set: *const SignalSet, previous: *mut SignalSet) -> i32;
    safe fn __errno_location() -> *mut i32;
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dlvsym(handle: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void;
}

pub type SignalSet = [u64; 16];

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Timespec {
    pub seconds: i64,
    pub nanos: i64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Timeval {
    pub seconds: i64,
    pub micros: i64,
}

impl Timespec {
    pub fn from_nanos(nanos: i64) -> Self {
        Self { seconds: nanos / NANOS_PER_SECOND, nanos: nanos % NANOS_PER_SECOND }
    }

    /// Returns `None` for a value that libc must reject.
    pub fn to_nanos(self) -> Option<i64> {
        (self.seconds >= 0 && (0..NANOS_PER_SECOND).contains(&self.nanos))
            .then(|| self.seconds.saturating_mul(NANOS_PER_SECOND).saturating_add(self.nanos))
    }
}

impl Timeval {
    pub fn from_nanos(nanos: i64) -> Self {
        Self { seconds: nanos / NANOS_PER_SECOND, micros: nanos % NANOS_PER_SECOND / 1000 }
    }

    /// Returns `None` for a negative value.
    pub fn to_nanos(self) -> Option<i64> {
        let whole_nanos = self.seconds.saturating_mul(NANOS_PER_SECOND);
        (self.seconds >= 0 && self.micros >= 0)
            .then(|| whole_nanos.saturating_add(self.micros.saturating_mul(1000)))
    }
}

pub fn get_errno() -> i32 {
    // SAFETY: the pointer is valid for the life of the thread.
    unsafe { *__errno_location() }
}

/// Sets `errno`, and returns -1.
pub fn fail_with(errno: i32) -> i32 {
    // SAFETY: as in `get_errno`.
    unsafe { *__errno_location() = errno };
    -1
}

/// Makes a system call without libc. An error is returned as a negative `errno`.
pub unsafe fn call_kernel(number: i64, arguments: [i64; 6]) -> i64 {
    let [first, second, third, fourth, fifth, sixth] = arguments;
    let result;
    #[cfg(target_arch = "x86_64")]
    asm!(
        "syscall",
        inlateout("rax") number => result,
        in("rdi") first, in("rsi") second, in("rdx") third,
        in("r10") fourth, in("r8") fifth, in("r9") sixth,
        lateout("rcx") _, lateout("r11") _,
        options(nostack),
    );
    #[cfg(target_arch = "aarch64")]
    asm!(
        "svc 0",
        in("x8") number,
        inlateout("x0") first => result,
        in("x1") second, in("x2") third, in("x3") fourth, in("x4") fifth, in("x5") sixth,
        options(nostack),
    );
    result
}

/// Returns the address of the definition of `name` that this library hides.
pub unsafe fn find_original(cache: &AtomicPtr<c_void>, name: &CStr) -> *mut c_void {
    const RTLD_NEXT: *mut c_void = usize::MAX as *mut c_void;
    let mut address = cache.load(Relaxed);
    // Before glibc 2.36, dlsym returns the obsolete version of these functions on x86-64.
    if address.is_null() && name.to_bytes().starts_with(b"pthread_cond_") {
        address = dlvsym(RTLD_NEXT, name.as_ptr(), c"GLIBC_2.3.2".as_ptr());
    }
    if address.is_null() {
        address = dlsym(RTLD_NEXT, name.as_ptr());
    }
    cache.store(address, Relaxed);
    address
}

/// Calls libc's definition of a function: `original!(c"name" -> ReturnType, argument => Type, ...)`.
macro_rules! original {
    ($name:literal -> $output:ty $(, $argument:expr => $input:ty)* $(,)?) => {{
        use core::{ffi::c_void, sync::atomic::AtomicPtr};
        static CACHE: AtomicPtr<c_void> = AtomicPtr::new(core::ptr::null_mut());
        let address = $crate::system::find_original(&CACHE, $name);
        core::mem::transmute::<*mut c_void, unsafe extern "C" fn($($input),*) -> $output>(address)(
            $($argument),*
        )
    }};
}
