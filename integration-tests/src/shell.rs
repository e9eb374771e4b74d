//! Runs the `hookproof` command in a temporary working directory.

use std::{fs, path::Path, process::Stdio};

use serde_json::Value;
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use crate::{binaries::build_command, process::Process, timing::with_timeout};

/// A working directory, and optionally the `hookproof up` process that its commands connect to.
pub struct Shell {
    pub daemons: Option<Process>,
    directory: TempDir,
}

#[derive(Debug)]
pub struct CommandOutput {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Default for Shell {
    fn default() -> Self {
        Self::new()
    }
}

impl Shell {
    pub fn new() -> Self {
        let directory = TempDir::new().unwrap();
        fs::create_dir(directory.path().join("tmp")).unwrap();
        Self { daemons: None, directory }
    }

    pub async fn with_daemons() -> Self {
        let mut shell = Self::new();
        shell.daemons = Some(Process::start(&mut shell.build_command(&["up"])).await);
        shell
    }

    pub fn get_directory(&self) -> &Path {
        self.directory.path()
    }

    /// Returns the address of the daemon `name`: `sender` or `verifier`.
    pub fn get_daemon_address(&self, name: &str) -> &str {
        self.daemons.as_ref().expect("the shell has daemons").get_address(name)
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.get_directory().join(name), content).unwrap();
    }

    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.get_directory().join(name)).unwrap()
    }

    /// Counts the entries in the `TMPDIR` of this shell's commands.
    pub fn count_temp_files(&self) -> usize {
        fs::read_dir(self.get_directory().join("tmp")).unwrap().count()
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = build_command("hookproof");
        let program = command.as_std().get_program().to_owned();
        command.args(arguments).current_dir(self.get_directory());
        command.env("TMPDIR", self.get_directory().join("tmp")).env("HOOKPROOF", program);
        if let Some(daemons) = &self.daemons {
            command.env("HOOKPROOF_SENDER", daemons.get_address("sender"));
            command.env("HOOKPROOF_VERIFIER", daemons.get_address("verifier"));
        }
        command
    }

    /// Splits `line` at whitespace, without quoting, and runs it.
    pub async fn run_line(&self, line: &str) -> CommandOutput {
        self.run_arguments(&line.split_whitespace().collect::<Vec<_>>()).await
    }

    pub async fn run_arguments(&self, arguments: &[&str]) -> CommandOutput {
        CommandOutput::from_command(&mut self.build_command(arguments)).await
    }

    /// Asserts that `line` succeeds, and returns its trimmed standard output.
    pub async fn capture_stdout(&self, line: &str) -> String {
        self.run_line(line).await.assert_exit_code(0).stdout.trim().into()
    }

    pub async fn capture_json(&self, line: &str) -> Value {
        self.run_line(&format!("{line} --format json")).await.assert_exit_code(0).parse_json()
    }

    pub fn stream_stdout(&self, line: &str) -> (Child, StdoutLines) {
        let arguments: Vec<_> = line.split_whitespace().collect();
        StdoutLines::spawn_command(&mut self.build_command(&arguments))
    }
}

impl CommandOutput {
    pub async fn from_command(command: &mut Command) -> Self {
        let output = with_timeout("the command to exit", command.output()).await.unwrap();
        Self {
            exit_code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    #[track_caller]
    pub fn assert_exit_code(self, expected: i32) -> Self {
        assert_eq!(self.exit_code, Some(expected), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_stdout_contains(self, expected: &str) -> Self {
        let Self { stdout, stderr, .. } = &self;
        assert!(stdout.contains(expected), "stdout lacks {expected:?}:\n{stdout}\n{stderr}");
        self
    }

    /// Asserts exit status 2, with `expected` in standard error.
    #[track_caller]
    pub fn assert_usage_error(self, expected: &str) -> Self {
        let Self { stdout, stderr, .. } = &self;
        assert!(stderr.contains(expected), "stderr lacks {expected:?}:\n{stderr}\n{stdout}");
        self.assert_exit_code(2)
    }

    #[track_caller]
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|_| panic!("stdout is not JSON: {self:?}"))
    }
}

/// The standard output of a running command.
pub struct StdoutLines(Lines<BufReader<ChildStdout>>);

impl StdoutLines {
    pub fn spawn_command(command: &mut Command) -> (Child, Self) {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        (child, Self(lines))
    }

    /// Returns the next line that contains `expected`.
    pub async fn wait_for_line(&mut self, expected: &str) -> String {
        loop {
            let line = with_timeout(expected, self.0.next_line()).await.unwrap();
            let line = line.unwrap_or_else(|| panic!("stdout ended without {expected:?}"));
            if line.contains(expected) {
                return line;
            }
        }
    }
}
