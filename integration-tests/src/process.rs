//! A daemon that runs as a child process.

use std::{
    fs,
    process::{ExitStatus, Stdio},
};

use hookproof_runtime::{Connection, Dial};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::timing::with_timeout;

/// The number of log lines that a failing test prints for each process.
const LOG_TAIL_LINES: usize = 30;

/// A child that prints one line of JSON when it is ready. Dropping it kills the child.
pub struct Process {
    pub ready_line: serde_json::Value,
    child: Child,
    log_file: NamedTempFile,
}

pub fn send_signal(child: &Child, signal: Signal) {
    let pid = child.id().and_then(|pid| Pid::from_raw(pid as i32)).expect("the child is running");
    kill_process(pid, signal).expect("the child accepts signals");
}

impl Process {
    pub async fn start(command: &mut Command) -> Self {
        let result = Self::try_start(command).await;
        result.unwrap_or_else(|log| panic!("the process exited before it was ready:\n{log}"))
    }

    /// Returns the child's log as the error if it exits without printing a ready line.
    pub async fn try_start(command: &mut Command) -> Result<Self, String> {
        let mut process = Self::spawn(command);
        let stdout = process.child.stdout.take().expect("stdout is piped");
        let mut lines = BufReader::new(stdout).lines();
        let Ok(Some(line)) = with_timeout("the ready line", lines.next_line()).await else {
            let status = process.wait_for_exit().await;
            assert!(!status.success(), "the process exited with status 0 before it was ready");
            return Err(process.read_log());
        };
        process.ready_line = serde_json::from_str(&line).expect("the ready line is JSON");
        Ok(process)
    }

    /// Asserts that `command` exits before it is ready, and returns its log.
    pub async fn capture_startup_error(command: &mut Command) -> String {
        Self::try_start(command).await.err().expect("the process must fail to start")
    }

    /// Starts the child without waiting for its ready line.
    pub fn spawn(command: &mut Command) -> Self {
        let log_file = NamedTempFile::new().expect("the temporary directory is writable");
        command.stdout(Stdio::piped()).stderr(log_file.reopen().expect("the log file exists"));
        let child = command.kill_on_drop(true).spawn().expect("the program is executable");
        Self { ready_line: serde_json::Value::Null, child, log_file }
    }

    /// Returns the address that the ready line has under `key`, such as `grpc` or `http`.
    pub fn get_address(&self, key: &str) -> &str {
        let address = self.ready_line[key].as_str();
        address.unwrap_or_else(|| panic!("the ready line {} has no {key:?}", self.ready_line))
    }

    pub fn connect(&self) -> Connection {
        Dial::plain(self.get_address("grpc")).connect().expect("the address is valid")
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(self.log_file.path()).expect("the log is UTF-8")
    }

    pub fn get_pid(&self) -> u32 {
        self.child.id().expect("the child is running")
    }

    pub fn send_signal(&self, signal: Signal) {
        send_signal(&self.child, signal);
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().expect("wait succeeds").is_some()
    }

    pub async fn wait_for_exit(&mut self) -> ExitStatus {
        with_timeout("the process to exit", self.child.wait()).await.expect("wait succeeds")
    }

    pub async fn kill(&mut self) {
        self.send_signal(Signal::KILL);
        self.wait_for_exit().await;
    }

    pub async fn terminate(&mut self) -> ExitStatus {
        self.send_signal(Signal::TERM);
        self.wait_for_exit().await
    }

    /// Reads `field` from Linux's `/proc/PID/status`: `VmRSS` is the current resident size, and
    /// `VmHWM` its peak.
    pub fn read_memory_mib(&self, field: &str) -> f64 {
        let path = format!("/proc/{}/status", self.get_pid());
        let status = fs::read_to_string(path).expect("/proc is mounted");
        let line = status.lines().find(|line| line.starts_with(field)).expect("the field exists");
        let kib = line.split_whitespace().nth(1).and_then(|kib| kib.parse::<f64>().ok());
        kib.expect("the value is a number of KiB") / 1024.0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.log_file.path()).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("last log lines of {}:", self.ready_line);
            for line in &lines[lines.len().saturating_sub(LOG_TAIL_LINES)..] {
                eprintln!("  {line}");
            }
        }
    }
}
