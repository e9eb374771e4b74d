//! Puts the descendants of this process on a clock that runs at the normal rate, and that this
//! process can advance in steps.
//!
//! A program that is linked to glibc loads the library in `preload/`. A Go program does not use
//! libc, so `linux/go` patches its vDSO instead. All of the clock's `unsafe` code is in this crate.

#[cfg(has_preload_library)]
mod linux;
#[cfg(has_preload_library)]
mod shared_state;
mod types;
#[cfg(not(has_preload_library))]
mod unsupported;

#[cfg(has_preload_library)]
pub use linux::ProcessClock;
pub use types::{Activity, ClockError, Timer, Unreached};
#[cfg(not(has_preload_library))]
pub use unsupported::ProcessClock;
