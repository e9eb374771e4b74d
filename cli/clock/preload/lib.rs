//! The library that `LD_PRELOAD` puts in front of libc in each process on the virtual clock.
//!
//! It adds a shared offset to every reading of the time. It splits every timed wait into short
//! slices, so that the wait ends soon after a step passes its deadline.
//!
//! # Safety
//!
//! Each exported function replaces the libc function of its name, and has that function's contract.
//! It dereferences only the pointers that libc would, and otherwise passes them on. No function
//! allocates or takes a lock, because allocators and signal handlers call them.
#![no_std]
#![allow(unsafe_op_in_unsafe_fn, reason = "every function is an FFI shim; see Safety above")]

#[macro_use]
mod system;

mod alarms;
mod clock;
mod connections;
mod descriptors;
mod locks;
#[path = "../src/shared_state.rs"]
mod shared_state;
mod sleeps;
mod slices;
mod sockets;

#[panic_handler]
fn abort_on_panic(_: &core::panic::PanicInfo<'_>) -> ! {
    system::abort()
}
