//! Runs the shell commands of a contract or drill file, each in its own process group.

use std::{
    fs::File,
    io,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use hookproof_proto::{limits::MIB, time};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};

use super::{
    captured_output::{format_tails, read_tail},
    clock_variables::iter_clock_variables,
    masker::SecretMasker,
};

const MAX_STDOUT_BYTES: u64 = 16 * MIB as u64;
/// The leader of a command's process group. It exits when it reads a line, and kills the group
/// when it reads end of file, which happens even if SIGKILL terminates this process.
pub(super) const WATCHDOG_COMMAND: &str = "trap '' HUP INT TERM; read -r _ || kill -s KILL 0";

/// A command line for `sh`. Values are passed in its environment, and never interpolated.
#[derive(Debug, Clone)]
pub struct UserCommand {
    /// The file key that defines the command, such as `hooks.drain`. Errors show this instead of
    /// `line`, which may contain a secret.
    pub key: String,
    pub line: String,
    /// The directory of the file that defines the command.
    pub working_directory: PathBuf,
    /// Masked in the output that errors show.
    pub secrets: SecretMasker,
}

/// Each `output` is formatted to continue the sentence, starting with " and printed".
#[derive(Debug, Clone, thiserror::Error)]
pub enum CommandError {
    #[error("cannot run {key}: {cause}")]
    Io { key: String, cause: String },
    #[error("{key} failed ({status}){output}")]
    Failed { key: String, status: ExitStatus, output: String },
    #[error("{key} did not finish within {}{output}", time::format(*timeout))]
    TimedOut { key: String, timeout: Duration, output: String },
    #[error("{key} printed more than 16 MiB; make it print only its result")]
    TooMuchOutput { key: String },
}

impl CommandError {
    pub(super) fn from_io(key: &str, cause: &io::Error) -> Self {
        Self::Io { key: key.into(), cause: cause.to_string() }
    }
}

/// A started command. Dropping it kills the command's process group.
pub struct ChildProcess {
    key: String,
    child: Child,
    watchdog: Child,
    /// The output goes to files, because a background process would keep a pipe open.
    stdout: File,
    stderr: File,
    secrets: SecretMasker,
}

impl UserCommand {
    /// Returns the standard output when the command exits, and kills the rest of its group.
    pub async fn run_to_completion(
        &self,
        env: &[(&str, &str)],
        timeout: Duration,
    ) -> Result<String, CommandError> {
        self.start_process(env)?.wait_for_output(timeout).await
    }

    pub fn start_process(&self, env: &[(&str, &str)]) -> Result<ChildProcess, CommandError> {
        self.spawn_group(env).map_err(|cause| CommandError::from_io(&self.key, &cause))
    }

    fn spawn_group(&self, env: &[(&str, &str)]) -> io::Result<ChildProcess> {
        let watchdog = build_shell_command(WATCHDOG_COMMAND)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let group_id = watchdog.id().expect("the watchdog has not been reaped");
        let stdout = tempfile::tempfile()?;
        let stderr = tempfile::tempfile()?;
        let child = build_shell_command(&self.line)
            .process_group(group_id as i32)
            .current_dir(&self.working_directory)
            .envs(env.iter().copied())
            .envs(iter_clock_variables())
            .stdin(Stdio::null())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()?;
        let secrets = self.secrets.clone();
        Ok(ChildProcess { key: self.key.clone(), child, watchdog, stdout, stderr, secrets })
    }
}

fn build_shell_command(line: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.arg("-c").arg(line);
    command
}

impl ChildProcess {
    /// Waits for the command, but not for its background processes. It is cancel safe.
    pub async fn wait_for_exit(&mut self) -> Result<(), CommandError> {
        let status =
            self.child.wait().await.map_err(|cause| CommandError::from_io(&self.key, &cause))?;
        if status.success() {
            return Ok(());
        }
        Err(CommandError::Failed { key: self.key.clone(), status, output: self.format_output() })
    }

    /// Waits up to `timeout` for the command to exit, and returns its standard output.
    pub async fn wait_for_output(&mut self, timeout: Duration) -> Result<String, CommandError> {
        let key = self.key.clone();
        let Ok(result) = tokio::time::timeout(timeout, self.wait_for_exit()).await else {
            return Err(CommandError::TimedOut { key, timeout, output: self.format_output() });
        };
        result?;
        let stdout = read_tail(&self.stdout, MAX_STDOUT_BYTES)
            .map_err(|cause| CommandError::from_io(&key, &cause))?;
        if stdout.is_truncated {
            return Err(CommandError::TooMuchOutput { key });
        }
        Ok(stdout.text)
    }

    /// Lets the process group outlive this value, for a hook that restarts a receiver.
    pub async fn detach_group(mut self) {
        if let Some(mut pipe) = self.watchdog.stdin.take() {
            // The write fails only if the watchdog has already exited.
            let _ = pipe.write_all(b"\n").await;
        }
        let _ = self.watchdog.wait().await;
    }

    /// Formats the end of both output streams as a clause that starts with " and printed".
    pub fn format_output(&self) -> String {
        format_tails(&[&self.stdout, &self.stderr], &self.secrets)
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        // The kernel cannot reuse the watchdog's pid before it is reaped. After that, `id` is None.
        if let Some(group_id) = self.watchdog.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(group_id, Signal::KILL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn run_line(line: &str) -> Result<String, CommandError> {
        let command = UserCommand {
            key: "hooks.test".into(),
            line: line.into(),
            working_directory: "/".into(),
            secrets: SecretMasker::default(),
        };
        command.run_to_completion(&[("VALUE", "$(exit 1)")], Duration::from_secs(60)).await
    }

    #[tokio::test]
    async fn command_receives_the_environment_and_the_working_directory() {
        assert_eq!(run_line("echo \"$VALUE\"; pwd").await.unwrap(), "$(exit 1)\n/\n");
    }

    #[tokio::test]
    async fn failure_shows_the_key_and_the_end_of_each_stream() {
        let line = "printf '%2000s\\nlast\\n' first; echo error >&2; exit 3";
        let message = run_line(line).await.unwrap_err().to_string();
        assert!(message.starts_with("hooks.test failed (exit status: 3) and printed:\n  …\n"));
        assert!(message.ends_with("first\n  last\n  error"), "{message}");
    }
}
