//! Makes sled's flush durable on Linux.
//!
//! sled 0.34 flushes with `sync_file_range`, which neither persists the file's size nor flushes
//! the disk's cache. Defining that symbol here overrides the C library's, and turns each of
//! sled's calls into `fdatasync`, including those that it makes before reusing a segment.

#[cfg(target_os = "linux")]
mod linux {
    use std::{
        ffi::{c_int, c_uint},
        sync::atomic::{AtomicBool, Ordering},
    };

    pub static WAS_CALLED: AtomicBool = AtomicBool::new(false);

    #[allow(unsafe_code)]
    unsafe extern "C" {
        /// Safe for any value of `file`, because an invalid descriptor only returns an error.
        safe fn fdatasync(file: c_int) -> c_int;
    }

    #[allow(unsafe_code)]
    #[unsafe(no_mangle)]
    extern "C" fn sync_file_range(
        file: c_int,
        _offset: i64,
        _length: i64,
        _flags: c_uint,
    ) -> c_int {
        WAS_CALLED.store(true, Ordering::Relaxed);
        fdatasync(file)
    }
}

/// Returns whether sled's last flush was durable, which depends on how the program was linked.
pub fn was_flush_durable() -> bool {
    #[cfg(target_os = "linux")]
    return linux::WAS_CALLED.load(std::sync::atomic::Ordering::Relaxed);
    #[cfg(not(target_os = "linux"))]
    true
}
