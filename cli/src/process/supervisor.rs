//! The hidden subcommand that is the parent of a managed process.
//!
//! As a subreaper, it has exactly that process's descendants as its own, including those that left
//! the process group. It kills them at the end of its standard input, which also occurs if SIGKILL
//! terminates the command that started it, and exits only when they are gone.

use std::{
    io,
    os::{fd::AsFd, unix::process::CommandExt},
    process::{Command, ExitCode, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{
    Pid, Signal, WaitOptions, kill_process_group, test_kill_process_group, wait,
};
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    signal::unix::{SignalKind, signal},
};

use super::{shell::WATCHDOG_COMMAND, signals::to_exit_code, subreaper::Subreaper};

pub const SUBCOMMAND_NAME: &str = "internal-supervisor";
/// Limits the wait for a group member that cannot be killed, such as one of another user.
const GROUP_EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs `line` under `sh`, and returns its exit status as a shell reports it.
pub async fn supervise_command(line: &str) -> anyhow::Result<ExitCode> {
    let mut stdin = pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let mut child_exits = signal(SignalKind::child())?;
    let _subreaper = Subreaper::new();
    let build_command = |line: &str| {
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(line);
        command
    };
    // The watchdog kills the group if SIGKILL terminates this process.
    let watchdog =
        build_command(WATCHDOG_COMMAND).process_group(0).stdin(Stdio::piped()).spawn()?;
    let group = ProcessGroup(Pid::from_child(&watchdog));
    let child =
        build_command(line).process_group(group.0.as_raw_pid()).stdin(Stdio::null()).spawn()?;
    loop {
        // Orphans are reaped too, because a zombie still appears to be running to `kill -0`.
        while let Some((pid, status)) = wait(WaitOptions::NOHANG)? {
            if pid == Pid::from_child(&child) {
                return Ok(match status.terminating_signal() {
                    Some(signal) => to_exit_code(signal),
                    None => (status.exit_status().unwrap_or(1) as u8).into(),
                });
            }
        }
        tokio::select! {
            _ = stdin.read_u8() => return Ok(ExitCode::SUCCESS),
            _ = child_exits.recv() => {}
        }
    }
}

/// Dropping it kills every member, and waits until none remains.
struct ProcessGroup(Pid);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let _ = kill_process_group(self.0, Signal::KILL);
        // On Linux the subreaper waits instead, and kills the other descendants without this delay.
        if cfg!(target_os = "linux") {
            return;
        }
        let deadline = Instant::now() + GROUP_EXIT_TIMEOUT;
        while test_kill_process_group(self.0).is_ok() && Instant::now() < deadline {
            let _ = wait(WaitOptions::NOHANG);
            thread::sleep(Duration::from_millis(1));
        }
    }
}
