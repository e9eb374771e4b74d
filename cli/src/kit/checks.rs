//! Runs `hookproof audit` or `hookproof drill` from a test.
//!
//! Both install signal handlers, adopt orphaned processes and start their own executable again.
//! None of that is safe in a test binary, so they run as a child process.

use std::{
    env,
    ffi::OsString,
    fmt,
    path::{Path, PathBuf},
    process::Stdio,
};

use serde::Deserialize;
use tokio::process::Command;

use super::error::{CallFuture, Error, Result};
use crate::output::indent_lines;

/// Audits the sender that the contract `file` describes. It needs the `hookproof` command.
pub fn audit(file: impl AsRef<Path>) -> Checks {
    Checks::new("audit", file.as_ref())
}

/// Drills the receiver that the drill `file` describes. It needs the `hookproof` command.
pub fn drill(file: impl AsRef<Path>) -> Checks {
    Checks::new("drill", file.as_ref())
}

/// An audit or a drill. Await it for the report, or call [`Self::assert_passed`].
#[must_use = "await it, or call assert_passed"]
pub struct Checks {
    binary: PathBuf,
    subcommand: &'static str,
    file: PathBuf,
    flags: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
}

/// The result of an audit or a drill.
#[derive(Debug, Clone, Deserialize)]
#[non_exhaustive]
pub struct CheckReport {
    /// Whether no check failed.
    pub passed: bool,
    /// In the order of the command's report.
    pub checks: Vec<CheckResult>,
    error: Option<String>,
}

/// The result of one check.
#[derive(Debug, Clone, Deserialize)]
#[non_exhaustive]
pub struct CheckResult {
    /// The name that `only`, `skip` and `require` take.
    pub name: String,
    /// `"passed"`, `"failed"`, `"warned"` or `"skipped"`.
    pub status: String,
    /// What the check observed.
    pub message: String,
    /// The evidence and the advice. It can be empty.
    pub details: String,
}

impl Checks {
    fn new(subcommand: &'static str, file: &Path) -> Self {
        let binary = env::var_os("HOOKPROOF_BINARY").filter(|path| !path.is_empty());
        Self {
            binary: binary.map_or("hookproof".into(), Into::into),
            subcommand,
            file: file.into(),
            flags: Vec::new(),
            variables: Vec::new(),
        }
    }

    /// Runs only these checks.
    pub fn only(self, names: &[&str]) -> Self {
        self.add_check_names("only", names)
    }

    /// Does not run these checks.
    pub fn skip(self, names: &[&str]) -> Self {
        self.add_check_names("skip", names)
    }

    /// Fails if one of these checks is skipped.
    pub fn require(self, names: &[&str]) -> Self {
        self.add_check_names("require", names)
    }

    /// Sets the URL of a drill's receiver, instead of the file's.
    pub fn url(self, url: &str) -> Self {
        self.flag(format!("--url={url}"))
    }

    /// Adds any other flag of the command, such as `"--html=report.html"`.
    pub fn flag(mut self, flag: impl Into<OsString>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Sets an environment variable for the command, and so for its triggers and hooks.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Sets the command's path. The default is `HOOKPROOF_BINARY`, or else `hookproof` in `PATH`.
    pub fn binary(mut self, path: impl Into<PathBuf>) -> Self {
        self.binary = path.into();
        self
    }

    /// Panics with the failed checks unless the command passes.
    pub async fn assert_passed(self) -> CheckReport {
        let subject = format!("hookproof {} {}", self.subcommand, self.file.display());
        let report = self.await.unwrap_or_else(|error| panic!("{error}"));
        assert!(report.passed, "{subject} failed\n{report}");
        report
    }

    fn add_check_names(mut self, flag: &str, names: &[&str]) -> Self {
        self.flags.extend(names.iter().map(|name| format!("--{flag}={name}").into()));
        self
    }

    async fn run_command(self) -> Result<CheckReport> {
        let build_error = |cause| Error::Command { subcommand: self.subcommand, cause };
        let output = Command::new(&self.binary)
            .args([self.subcommand, "--format=json"])
            .args(self.flags)
            .arg("--")
            .arg(self.file)
            .envs(self.variables)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await
            .map_err(|error| {
                build_error(format!(
                    "cannot start {}: {error}; install the hookproof command with `cargo install`, \
                     or give its path in HOOKPROOF_BINARY",
                    self.binary.display()
                ))
            })?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        match serde_json::from_slice::<CheckReport>(&output.stdout) {
            Ok(report) => match &report.error {
                Some(error) => Err(build_error(format!("{error}\n{report}").trim_end().into())),
                None => Ok(report),
            },
            Err(_) => Err(build_error(format!("{}\n{}", output.status, stderr.trim_end()))),
        }
    }
}

impl IntoFuture for Checks {
    type Output = Result<CheckReport>;
    type IntoFuture = CallFuture<CheckReport>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run_command())
    }
}

/// Lists the failed checks, each with its details.
impl fmt::Display for CheckReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in self.checks.iter().filter(|check| check.status == "failed") {
            writeln!(f, "\nFAILED {}: {}", check.name, check.message)?;
            if !check.details.is_empty() {
                writeln!(f, "{}", indent_lines(&check.details, 2))?;
            }
        }
        Ok(())
    }
}
