//! The memory that Hookproof shares with the preload library in each process. All zeros is its
//! initial state. Times are nanoseconds of the virtual `CLOCK_MONOTONIC`.

use core::{
    ffi::CStr,
    sync::atomic::{AtomicI32, AtomicI64, AtomicU8},
};

/// The environment variable that has the path of the file to map.
pub const PATH_VARIABLE: &CStr = c"HOOKPROOF_CLOCK";
pub const NANOS_PER_SECOND: i64 = 1_000_000_000;
/// The kernel's `PID_MAX_LIMIT`. The file is sparse, so only the slots in use take memory.
const MAX_THREAD_ID: usize = 1 << 22;
const MAX_ALARMS: usize = 512;
/// The bits of an element of `connected_ports`.
pub const LOOPBACK_HOST: u8 = 1;
pub const OTHER_HOST: u8 = 2;
/// A database has one of these in the path of its Unix socket, or in the name of its program. Other
/// Unix sockets belong to the system's services, such as name resolution and logging.
pub const DATABASE_NAMES: [&str; 8] =
    ["redis", "valkey", "PGSQL", "postgres", "mysql", "mariadb", "mongo", "memcache"];

#[repr(C)]
pub struct SharedState {
    /// Virtual time minus real time.
    pub offset: AtomicI64,
    pub alarms: [AlarmSlot; MAX_ALARMS],
    /// Indexed by TCP port: the kinds of host on which some program has connected to it.
    pub connected_ports: [AtomicU8; 1 << 16],
    /// The process ids of the databases whose Unix sockets some program has connected to, or 0.
    pub unix_server_ids: [AtomicI32; DATABASE_NAMES.len()],
    /// The same for Unix sockets with any other name, at the process id modulo the length.
    pub other_unix_server_ids: [AtomicI32; 1024],
    /// Indexed by thread id, so that a wait needs no lock or allocation.
    waits: [WaitSlot; MAX_THREAD_ID],
}

/// The timed wait that a thread is in.
#[repr(C)]
pub struct WaitSlot {
    /// 0 outside a timed wait.
    pub deadline: AtomicI64,
    pub started_at: AtomicI64,
}

/// A process's SIGALRM timer. Hookproof sends the signal, since a step cannot shorten a kernel timer.
#[repr(C)]
pub struct AlarmSlot {
    /// 0 if the slot is free.
    pub process_id: AtomicI32,
    /// 0 if the timer is disarmed.
    pub deadline: AtomicI64,
    pub started_at: AtomicI64,
    /// 0 for a timer that expires once.
    pub interval: AtomicI64,
}

impl SharedState {
    pub fn get_wait_slot(&self, thread_id: i32) -> &WaitSlot {
        &self.waits[thread_id as usize % MAX_THREAD_ID]
    }
}
