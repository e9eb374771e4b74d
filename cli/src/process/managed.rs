//! A long-running program that Hookproof starts, kills and restarts, or restarts through a hook.

use std::{
    cell::RefCell,
    env,
    fs::File,
    io,
    net::SocketAddr,
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use hookproof_proto::time;
use rustix::fs::{OFlags, fcntl_setfl};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout_at},
};

use super::{
    captured_output::{format_tails, read_tail},
    clock_variables::iter_clock_variables,
    shell::{CommandError, UserCommand},
    supervisor,
};

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(20);
const KILL_POLL_INTERVAL: Duration = Duration::from_millis(1);
const READINESS_POLL_INTERVAL: Duration = Duration::from_millis(50);
const RESTART_HOOK_TIMEOUT: Duration = Duration::from_mins(1);

/// The file keys that describe the program. At most one of `start` and `restart` is set.
#[derive(Debug, Clone)]
pub struct ProcessConfig {
    pub start: Option<UserCommand>,
    /// Kills and restarts a program that runs elsewhere.
    pub restart: Option<UserCommand>,
    pub readiness_check: Option<UserCommand>,
    pub readiness_timeout: Duration,
    pub has_virtual_clock: bool,
}

/// Each `output` is formatted to continue the sentence, starting with " and printed".
#[derive(Debug, Clone, thiserror::Error)]
pub enum ProcessError {
    #[error("{key} must keep running in the foreground, but it exited ({status}){output}")]
    Exited { key: String, status: ExitStatus, output: String },
    #[error("the program was not ready within {} (readiness_timeout): {cause}", time::format(*timeout))]
    NotReady { timeout: Duration, cause: String },
    #[error(transparent)]
    Command(#[from] CommandError),
}

/// Dropping it kills the program and its descendants, and waits until they are gone. If `config`
/// has no `start`, there is no process, and only the hooks run.
pub struct ManagedProcess {
    config: ProcessConfig,
    env: Vec<(String, String)>,
    readiness_address: Option<SocketAddr>,
    /// Both output streams of every run of the program.
    output: File,
    /// `None` while the program is deliberately stopped.
    supervisor: RefCell<Option<Child>>,
}

impl ManagedProcess {
    /// Starts the program. Every command of `config` receives `env`. The program is not ready
    /// until `readiness_address`, if given, accepts a connection.
    pub fn start_program(
        config: ProcessConfig,
        env: Vec<(String, String)>,
        readiness_address: Option<SocketAddr>,
    ) -> anyhow::Result<Self> {
        let output = tempfile::tempfile()?;
        fcntl_setfl(&output, OFlags::APPEND)?;
        let process = Self { config, env, readiness_address, output, supervisor: None.into() };
        process.spawn_supervisor()?;
        Ok(process)
    }

    /// Runs `task`, and cancels it as soon as the program exits by itself.
    pub async fn run_while_alive<T, E: From<ProcessError>>(
        &self,
        task: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let mut task = std::pin::pin!(task);
        loop {
            let result = tokio::time::timeout(EXIT_POLL_INTERVAL, &mut task).await;
            // An exit takes precedence over the task's error, which it has probably caused.
            self.check_alive()?;
            if let Ok(result) = result {
                return result;
            }
        }
    }

    pub async fn wait_until_ready(&self) -> Result<(), ProcessError> {
        let timeout = self.config.readiness_timeout;
        let deadline = Instant::now() + timeout.min(Duration::from_hours(24));
        self.run_while_alive(async {
            let mut cause = "the first readiness check did not finish".to_owned();
            while let Ok(result) = timeout_at(deadline, self.check_readiness()).await {
                match result {
                    Ok(()) => return Ok(()),
                    Err(failure) => cause = failure,
                }
                sleep(READINESS_POLL_INTERVAL).await;
                if Instant::now() >= deadline {
                    break;
                }
            }
            Err(ProcessError::NotReady { timeout, cause })
        })
        .await
    }

    /// Sends SIGKILL to the program and its descendants, and waits until they are gone, so that
    /// their ports and locks are free. It has no effect on a program that runs elsewhere.
    pub async fn kill_program(&self) -> Result<(), ProcessError> {
        self.check_alive()?;
        let Some(mut supervisor) = self.supervisor.take() else { return Ok(()) };
        drop(supervisor.stdin.take());
        while let Ok(None) = supervisor.try_wait() {
            sleep(KILL_POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Kills the program unless it is stopped, and starts it again, or else runs the `restart`
    /// hook. It does not wait for readiness.
    pub async fn restart_program(&self) -> Result<(), ProcessError> {
        if let Some(hook) = &self.config.restart {
            let mut process = hook.start_process(&self.borrow_env())?;
            process.wait_for_output(RESTART_HOOK_TIMEOUT).await?;
            process.detach_group().await;
        }
        self.kill_program().await?;
        Ok(self.spawn_supervisor()?)
    }

    /// Starts the program again after `check_alive` has reported its exit.
    pub async fn restart_after_exit(&self) -> Result<(), ProcessError> {
        self.spawn_supervisor()?;
        self.wait_until_ready().await
    }

    /// Returns all output of every run, with no secret masked.
    pub fn read_output(&self) -> io::Result<String> {
        Ok(read_tail(&self.output, u64::MAX)?.text)
    }

    pub fn has_output(&self) -> bool {
        self.output.metadata().is_ok_and(|metadata| metadata.len() > 0)
    }

    /// Formats the end of the output as a sentence. Returns `None` if there is no `start`.
    pub fn format_output_tail(&self) -> Option<String> {
        let start = self.config.start.as_ref()?;
        Some(format!("{} ran{}", start.key, format_tails(&[&self.output], &start.secrets)))
    }

    fn spawn_supervisor(&self) -> Result<(), CommandError> {
        let Some(start) = &self.config.start else { return Ok(()) };
        let spawn_child = || {
            // This path remains valid if the executable is replaced during the run.
            let is_linux = cfg!(target_os = "linux");
            let executable = if is_linux { "/proc/self/exe".into() } else { env::current_exe()? };
            Command::new(executable)
                .arg0("hookproof")
                .args([supervisor::SUBCOMMAND_NAME, "--", &start.line])
                .process_group(0)
                .current_dir(&start.working_directory)
                // Python buffers its output to a file, and SIGKILL would discard that buffer.
                .env("PYTHONUNBUFFERED", "1")
                .envs(self.borrow_env())
                .envs(iter_clock_variables())
                .stdin(Stdio::piped())
                .stdout(self.output.try_clone()?)
                .stderr(self.output.try_clone()?)
                .spawn()
        };
        let child = spawn_child().map_err(|cause| CommandError::from_io(&start.key, &cause))?;
        self.supervisor.replace(Some(child));
        Ok(())
    }

    pub fn check_alive(&self) -> Result<(), ProcessError> {
        if let Some(start) = &self.config.start
            && let Some(supervisor) = &mut *self.supervisor.borrow_mut()
            && let Ok(Some(status)) = supervisor.try_wait()
        {
            let output = format_tails(&[&self.output], &start.secrets);
            return Err(ProcessError::Exited { key: start.key.clone(), status, output });
        }
        Ok(())
    }

    /// The error says why the program is not ready.
    async fn check_readiness(&self) -> Result<(), String> {
        if let Some(address) = self.readiness_address {
            let connection = TcpStream::connect(address).await;
            connection.map_err(|error| format!("cannot connect to {address}: {error}"))?;
        }
        if let Some(check) = &self.config.readiness_check {
            let mut process =
                check.start_process(&self.borrow_env()).map_err(|error| error.to_string())?;
            process.wait_for_exit().await.map_err(|error| error.to_string())?;
        }
        Ok(())
    }

    fn borrow_env(&self) -> Vec<(&str, &str)> {
        self.env.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect()
    }
}

impl Drop for ManagedProcess {
    fn drop(&mut self) {
        if let Some(supervisor) = self.supervisor.get_mut() {
            // `wait` first closes the supervisor's standard input.
            let _ = supervisor.wait();
        }
    }
}
