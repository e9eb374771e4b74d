//! The results and errors of [`crate::ProcessClock`], on every platform.

use std::{io, net::SocketAddr, path::PathBuf, time::Duration};

#[derive(Debug, thiserror::Error)]
pub enum ClockError {
    #[error("the virtual clock requires Linux with glibc, on x86-64 or ARM64")]
    Unsupported,
    #[error("the virtual clock cannot write its files in {}: {cause}", directory.display())]
    File { directory: PathBuf, cause: io::Error },
    #[error("the virtual clock requires /proc/PID/task/TID/children, which this kernel lacks")]
    NoProcessTree,
}

/// A timed wait or an alarm that has not expired.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timer {
    pub elapsed: Duration,
    pub remaining: Duration,
}

pub enum Activity {
    /// No thread will run before a timer expires or a request arrives.
    Idle {
        timers: Vec<Timer>,
        /// A Go program is running, whose timers are missing from `timers`.
        has_unlisted_timers: bool,
    },
    /// Some thread has run since the previous scan. `program` is set if it is still running.
    Busy { program: Option<String> },
}

/// Why a step may have no effect on a program.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Unreached {
    #[error(
        "{program} has not loaded the clock's library: it is statically linked or setuid, its \
         LD_PRELOAD was cleared, or TMPDIR is mounted noexec"
    )]
    NoLibrary { program: String },
    #[error("{program} is a Go program, and its vDSO was not patched: {cause}")]
    UnpatchedGo { program: String, cause: String },
    #[error("{program} waits in {mechanism} without going through libc's timed waits")]
    KernelTimer { program: String, mechanism: &'static str },
    #[error("the process at the other end of the connection was not started by Hookproof")]
    ForeignPeer,
    #[error("{program} is connected to {address}, a server that Hookproof did not start")]
    ForeignServer { program: String, address: SocketAddr },
    #[error("it has connected to {server}, a server that Hookproof did not start")]
    ForeignConnection { server: String },
}
