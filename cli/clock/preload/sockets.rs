//! Applies `SO_RCVTIMEO` on the virtual clock. Blocking HTTP clients use it as their timeout.

use core::{
    ffi::c_void,
    ptr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{
    descriptors::{PollEntry, poll_until},
    slices::compute_deadline,
    system::{EAGAIN, Timeval, call_kernel, fail_with, number},
};

const SOL_SOCKET: i32 = 1;
const SO_RCVTIMEO: i32 = 20;

/// Saves two system calls for each read in a process that never sets the option.
static HAS_SET_TIMEOUT: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
unsafe extern "C" fn setsockopt(
    socket: i32,
    level: i32,
    option: i32,
    value: *const c_void,
    size: u32,
) -> i32 {
    if (level, option) == (SOL_SOCKET, SO_RCVTIMEO) {
        HAS_SET_TIMEOUT.store(true, Relaxed);
    }
    original!(c"setsockopt" -> i32,
        socket => i32, level => i32, option => i32, value => *const c_void, size => u32)
}

/// Returns `None` unless `descriptor` is a blocking socket with a timeout.
unsafe fn read_receive_timeout(descriptor: i32) -> Option<i64> {
    const F_GETFL: i64 = 3;
    const O_NONBLOCK: i64 = 0o4000;
    if !HAS_SET_TIMEOUT.load(Relaxed) {
        return None;
    }
    let (mut timeout, mut size) = (Timeval::default(), size_of::<Timeval>() as u32);
    let [socket, level, option] = [descriptor, SOL_SOCKET, SO_RCVTIMEO].map(i64::from);
    let (timeout_address, size_address) = (&raw mut timeout as i64, &raw mut size as i64);
    call_kernel(number::GETSOCKOPT, [socket, level, option, timeout_address, size_address, 0]);
    timeout.to_nanos().filter(|nanos| {
        *nanos > 0 && call_kernel(number::FCNTL, [socket, F_GETFL, 0, 0, 0, 0]) & O_NONBLOCK == 0
    })
}

/// Calls `receive` once it will not block, unless the socket's timeout expires first.
unsafe fn receive_in_time(descriptor: i32, flags: i32, receive: impl FnOnce() -> isize) -> isize {
    const MSG_DONTWAIT: i32 = 0x40;
    const MSG_ERRQUEUE: i32 = 0x2000;
    const POLLIN: i16 = 1;
    let can_block = flags & (MSG_DONTWAIT | MSG_ERRQUEUE) == 0;
    let Some(timeout) = read_receive_timeout(descriptor).filter(|_| can_block) else {
        return receive();
    };
    let mut entry = PollEntry { descriptor, events: POLLIN, returned_events: 0 };
    match poll_until(&mut entry, 1, compute_deadline(timeout), ptr::null()) {
        0 => fail_with(EAGAIN) as isize,
        -1 => -1,
        _ => receive(),
    }
}

/// Defines a function that calls libc's through [`receive_in_time`].
macro_rules! define_receive {
    ($symbol:literal, $name:ident($socket:ident $(, $argument:ident: $input:ty)*), $flags:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($socket: i32 $(, $argument: $input)*) -> isize {
            let receive = || original!($symbol -> isize, $socket => i32 $(, $argument => $input)*);
            receive_in_time($socket, $flags, receive)
        }
    };
}

type Pointer = *mut c_void;

define_receive!(c"read", read(socket, buffer: Pointer, size: usize), 0);
define_receive!(c"readv", readv(socket, buffers: Pointer, count: i32), 0);
define_receive!(c"recv", recv(socket, buffer: Pointer, size: usize, flags: i32), flags);
define_receive!(c"recvmsg", recvmsg(socket, message: Pointer, flags: i32), flags);
define_receive!(
    c"recvfrom",
    recvfrom(socket, buffer: Pointer, size: usize, flags: i32, peer: Pointer, peer_size: Pointer),
    flags
);
// A program that was built with `_FORTIFY_SOURCE` calls these.
define_receive!(c"__read_chk", __read_chk(socket, buffer: Pointer, size: usize, limit: usize), 0);
define_receive!(
    c"__recv_chk",
    __recv_chk(socket, buffer: Pointer, size: usize, limit: usize, flags: i32),
    flags
);
