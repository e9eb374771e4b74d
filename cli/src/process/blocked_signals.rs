//! Receives signals by blocking them. Unlike a handler, this works for every signal that can be
//! caught, and leaves the inherited dispositions, such as `nohup`'s, for a child to inherit.
#![allow(unsafe_code, reason = "neither std nor rustix has a safe interface to the signal mask")]

use std::{ffi::c_int, io, mem, ptr};

use tokio::{process::Command, task::spawn_blocking};

/// This process's own children, sockets and terminal I/O cause these signals.
const UNBLOCKED_SIGNALS: [c_int; 4] = [libc::SIGCHLD, libc::SIGPIPE, libc::SIGTTIN, libc::SIGTTOU];

/// The signals stay blocked after this is dropped, so that none interrupts the cleanup at exit.
pub struct BlockedSignals {
    blocked: SignalSet,
    original_mask: SignalSet,
}

impl BlockedSignals {
    /// Call it while the process has one thread, because only later threads inherit the mask.
    pub fn block_all() -> Self {
        let blocked = SignalSet::from_excluded(&UNBLOCKED_SIGNALS);
        Self { blocked, original_mask: blocked.change_thread_mask(libc::SIG_BLOCK) }
    }

    /// Not cancel safe: a dropped call still consumes the next signal.
    pub async fn wait_for_signal(&self) -> io::Result<c_int> {
        let blocked = self.blocked;
        spawn_blocking(move || blocked.wait_for_member()).await?
    }

    pub fn is_pending(&self, signal: c_int) -> bool {
        SignalSet::from_pending().has_member(signal)
    }

    /// Consumes `signal` if it is pending, and returns whether it was.
    pub fn take_pending(&self, signal: c_int) -> bool {
        self.is_pending(signal) && SignalSet::from_signal(signal).wait_for_member().is_ok()
    }

    /// Applies the disposition of SIGTSTP, which by default stops this process until SIGCONT.
    pub fn suspend_process(&self) {
        // SAFETY: `raise` takes no pointer.
        unsafe { libc::raise(libc::SIGTSTP) };
        let mask = SignalSet::from_signal(libc::SIGTSTP).change_thread_mask(libc::SIG_UNBLOCK);
        mask.change_thread_mask(libc::SIG_SETMASK);
    }

    /// Gives `command` the signal mask that this process started with. On Linux, it also receives
    /// SIGKILL when the thread that spawns it ends, so spawn it on the main thread.
    pub fn configure_child(&self, command: &mut Command) {
        let original_mask = self.original_mask;
        #[cfg(target_os = "linux")]
        let parent = rustix::process::getpid();
        let prepare_child = move || {
            #[cfg(target_os = "linux")]
            {
                use rustix::process::{Signal, getppid, set_parent_process_death_signal};
                set_parent_process_death_signal(Some(Signal::KILL))?;
                // The kernel sends nothing if the parent ended before that call.
                if getppid() != Some(parent) {
                    return Err(io::ErrorKind::Interrupted.into());
                }
            }
            original_mask.change_thread_mask(libc::SIG_SETMASK);
            Ok(())
        };
        // SAFETY: `prepare_child` makes only async-signal-safe system calls, and does not allocate.
        unsafe { command.pre_exec(prepare_child) };
    }
}

/// Whether `signal` would have terminated this process if it had not been blocked.
pub fn is_terminating(signal: c_int) -> bool {
    // SAFETY: zero is a valid `sigaction`, and a null second argument only reads the disposition.
    let is_ignored = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    };
    !is_ignored && !matches!(signal, libc::SIGCONT | libc::SIGTSTP | libc::SIGURG | libc::SIGWINCH)
}

/// Unlike rustix's function, this accepts real-time signals.
pub fn send_signal(pid: u32, signal: c_int) {
    // SAFETY: `kill` takes no pointer.
    unsafe { libc::kill(pid as libc::pid_t, signal) };
}

#[derive(Clone, Copy)]
struct SignalSet(libc::sigset_t);

impl SignalSet {
    fn new_empty() -> Self {
        // SAFETY: a `sigset_t` consists of integers, and the pointer is to a local value.
        unsafe {
            let mut set = mem::zeroed();
            libc::sigemptyset(&mut set);
            Self(set)
        }
    }

    fn from_signal(signal: c_int) -> Self {
        let mut set = Self::new_empty();
        // SAFETY: `set` is initialized.
        unsafe { libc::sigaddset(&mut set.0, signal) };
        set
    }

    fn from_excluded(excluded: &[c_int]) -> Self {
        let mut set = Self::new_empty();
        // SAFETY: `set` is initialized.
        unsafe {
            libc::sigfillset(&mut set.0);
            for signal in excluded {
                libc::sigdelset(&mut set.0, *signal);
            }
        }
        set
    }

    fn from_pending() -> Self {
        let mut set = Self::new_empty();
        // SAFETY: `set` is initialized.
        unsafe { libc::sigpending(&mut set.0) };
        set
    }

    fn has_member(&self, signal: c_int) -> bool {
        // SAFETY: `self` is initialized.
        unsafe { libc::sigismember(&self.0, signal) == 1 }
    }

    /// Returns the previous mask. `operation` is `SIG_BLOCK`, `SIG_UNBLOCK` or `SIG_SETMASK`.
    fn change_thread_mask(&self, operation: c_int) -> Self {
        let mut previous = Self::new_empty();
        // SAFETY: both sets are initialized.
        unsafe { libc::pthread_sigmask(operation, &self.0, &mut previous.0) };
        previous
    }

    fn wait_for_member(&self) -> io::Result<c_int> {
        let mut signal = 0;
        // SAFETY: `self` is initialized, and `signal` is a local value.
        match unsafe { libc::sigwait(&self.0, &mut signal) } {
            0 => Ok(signal),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }
}
