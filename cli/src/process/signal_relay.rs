//! Delivers each signal to a wrapped command once, as if it ran without the wrapper.
//!
//! The command stays in this process's group, so that the terminal, pipelines and job control work
//! as usual. It therefore already has a signal that was sent to the group, and lacks one that was
//! sent to this process. A signal does not say which it was, so a third member of the group, the
//! monitor, records the first kind.

use std::{
    ffi::c_int,
    fs,
    io::{self, IsTerminal},
    mem,
    process::{self, ExitStatus, Stdio},
};

use rustix::process::{Pid, getpgid, getpgrp};
use tokio::process::{Child, Command};

use super::blocked_signals::{BlockedSignals, send_signal};

/// A running command. Dropping this kills it.
pub struct SignalRelay<'a> {
    child: Child,
    signals: &'a BlockedSignals,
    /// `None` on a system that has no `/proc` or no `cat`.
    monitor: Option<GroupMonitor>,
    /// The signals that replaced monitors had received, and that this process has yet to handle.
    unhandled_group_signals: SignalBits,
}

impl<'a> SignalRelay<'a> {
    pub fn spawn_command(command: &mut Command, signals: &'a BlockedSignals) -> io::Result<Self> {
        let monitor = GroupMonitor::spawn_process();
        signals.configure_child(command);
        let child = command.kill_on_drop(true).spawn()?;
        Ok(Self { child, signals, monitor, unhandled_group_signals: 0 })
    }

    /// Relays signals until the command exits.
    pub async fn wait_for_exit(mut self) -> io::Result<ExitStatus> {
        loop {
            let signal = tokio::select! {
                status = self.child.wait() => return status,
                signal = self.signals.wait_for_signal() => signal?,
            };
            self.relay_signal(signal);
        }
    }

    fn relay_signal(&mut self, signal: c_int) {
        let is_group_signal = self.is_group_signal(signal);
        // Each of these discards the other if it is pending, but only in the processes that
        // receive it, so the monitor may retain one that this process will never consume.
        match signal {
            libc::SIGCONT => _ = self.take_group_signal(libc::SIGTSTP),
            libc::SIGTSTP => _ = self.take_group_signal(libc::SIGCONT),
            _ => {}
        }
        if signal == libc::SIGTSTP && self.signals.is_pending(libc::SIGCONT) {
            return;
        }
        if let Some(pid) = self.child.id()
            && !(is_group_signal && shares_process_group(pid))
        {
            send_signal(pid, signal);
        }
        if signal == libc::SIGTSTP {
            self.signals.suspend_process();
        }
    }

    /// Call it once for each signal that this process consumes.
    fn is_group_signal(&mut self, signal: c_int) -> bool {
        if self.monitor.is_none() {
            let terminal_signals = [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGWINCH];
            return terminal_signals.contains(&signal) && io::stdin().is_terminal();
        }
        let is_group_signal = self.take_group_signal(signal);
        // The monitor has one bit for each signal, so a repetition that arrived before that bit
        // was cleared would look like a signal to this process alone.
        while is_group_signal && self.signals.take_pending(signal) && self.take_group_signal(signal)
        {
        }
        is_group_signal
    }

    /// Returns whether the group has received `signal` since the last call for that signal.
    fn take_group_signal(&mut self, signal: c_int) -> bool {
        let bit: SignalBits = 1 << (signal - 1);
        let read_signals = |monitor: &Option<GroupMonitor>| {
            monitor.as_ref().and_then(GroupMonitor::read_pending_signals).unwrap_or(0)
        };
        if read_signals(&self.monitor) & bit != 0 {
            // Only a new process has no pending signals. The two overlap, so that none is missed.
            let replaced = mem::replace(&mut self.monitor, GroupMonitor::spawn_process());
            self.unhandled_group_signals |= read_signals(&replaced);
        }
        let was_received = self.unhandled_group_signals & bit != 0;
        self.unhandled_group_signals &= !bit;
        was_received
    }
}

/// A command such as an interactive shell or `timeout` moves to a group of its own.
fn shares_process_group(pid: u32) -> bool {
    getpgid(Pid::from_raw(pid as i32)).is_ok_and(|group| group == getpgrp())
}

/// Bit `n - 1` is set for signal `n`.
type SignalBits = u128;

/// An idle `cat` that inherits the blocked signals, so each one that it receives stays pending.
/// Linux signals the newest member of a group first, so it has a signal before this process does.
/// Its name and arguments differ from this program's, so `pkill hookproof` does not match it.
struct GroupMonitor(process::Child);

impl GroupMonitor {
    fn spawn_process() -> Option<Self> {
        // It reads end of file and exits even if SIGKILL terminates this process.
        let mut command = process::Command::new("cat");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let monitor = Self(command.spawn().ok()?);
        monitor.read_pending_signals().map(|_| monitor)
    }

    fn read_pending_signals(&self) -> Option<SignalBits> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).ok()?;
        let bits = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"))?;
        SignalBits::from_str_radix(bits.trim(), 16).ok()
    }
}

impl Drop for GroupMonitor {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
