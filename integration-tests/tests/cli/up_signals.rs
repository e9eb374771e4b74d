//! Signals to `hookproof up`, and to the command that it wraps.
#![cfg(target_os = "linux")]

use std::{fs, process::Stdio};

use hookproof_integration_tests::{
    Process, send_signal,
    shell::{Shell, StdoutLines},
    wait_until, with_timeout, wrap_in_shell,
};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

/// Prints its pid, and then the name of each signal. It exits when standard input closes.
const PRINT_SIGNALS: &str = r#"
    for name in INT TERM USR1 WINCH; do trap "echo $name; interrupted=1" $name; done
    echo "pid $$"
    while interrupted=; read -r _ || [ "$interrupted" ]; do :; done"#;
const SLEEP: &str = r#"echo "pid $$"; exec sleep 120"#;

/// `hookproof up -- sh -c SCRIPT` as the leader of a new process group.
struct WrappedScript {
    up: Child,
    output: StdoutLines,
    script_pid: u32,
}

impl WrappedScript {
    async fn start(shell: &Shell, script: &str) -> Self {
        // A test runner that is a script's background job passes on an ignored SIGINT.
        let arguments = ["up", "--", "env", "--default-signal=INT", "sh", "-c", script];
        Self::from_command(&mut shell.build_command(&arguments)).await
    }

    async fn from_command(command: &mut Command) -> Self {
        command.process_group(0).stdin(Stdio::piped()).kill_on_drop(true);
        let (up, mut output) = StdoutLines::spawn_command(command);
        let script_pid = output.wait_for_line("pid ").await["pid ".len()..].parse().unwrap();
        Self { up, output, script_pid }
    }

    fn send_group_signal(&self, signal: Signal) {
        kill_process_group(Pid::from_raw(self.up.id().unwrap() as i32).unwrap(), signal).unwrap();
    }

    async fn wait_for_exit_code(&mut self) -> Option<i32> {
        with_timeout("`up` to exit", self.up.wait()).await.unwrap().code()
    }
}

/// Returns the state letter in `/proc`, or `None` if the process has exited.
fn read_process_state(pid: u32) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|state| *state != 'Z')
}

async fn wait_for_state(pid: u32, expected: Option<char>) {
    let description = format!("process {pid} to have the state {expected:?}");
    wait_until(&description, async || read_process_state(pid) == expected).await;
}

#[tokio::test]
async fn signal_to_the_process_or_to_its_group_reaches_the_command_once() {
    let shell = Shell::new();
    let mut wrapped = WrappedScript::start(&shell, PRINT_SIGNALS).await;
    let signals = [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::USR1, "USR1")];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..40 {
        let (signal, name) = rng.choice(signals).unwrap();
        // A shell defers the trap of a signal that arrives just before it blocks in `read`.
        wait_for_state(wrapped.script_pid, Some('S')).await;
        if rng.bool() {
            // While `up` is stopped, the script consumes the signal, so a second one cannot merge.
            send_signal(&wrapped.up, Signal::STOP);
            wrapped.send_group_signal(signal);
            assert_eq!(wrapped.output.wait_for_line("").await, name);
            send_signal(&wrapped.up, Signal::CONT);
        } else {
            send_signal(&wrapped.up, signal);
            assert_eq!(wrapped.output.wait_for_line("").await, name);
        }
        // `up` handles the lowest signal number first, so a duplicate would precede SIGWINCH.
        wait_for_state(wrapped.script_pid, Some('S')).await;
        send_signal(&wrapped.up, Signal::WINCH);
        assert_eq!(wrapped.output.wait_for_line("").await, "WINCH");
    }
}

#[tokio::test]
async fn command_never_outlives_up() {
    for signal in [Signal::INT, Signal::USR2, Signal::ALARM, Signal::VTALARM, Signal::KILL] {
        let shell = Shell::new();
        let mut wrapped = WrappedScript::start(&shell, SLEEP).await;
        send_signal(&wrapped.up, signal);
        let exit_code = wrapped.wait_for_exit_code().await;
        wait_for_state(wrapped.script_pid, None).await;
        if signal != Signal::KILL {
            assert_eq!((exit_code, shell.count_temp_files()), (Some(128 + signal.as_raw()), 0));
        }
    }
}

#[tokio::test]
async fn group_signal_reaches_a_command_that_left_the_group() {
    let shell = Shell::new();
    let mut wrapped = WrappedScript::start(&shell, &format!("exec setsid sh -c '{SLEEP}'")).await;
    wrapped.send_group_signal(Signal::TERM);
    assert_eq!(wrapped.wait_for_exit_code().await, Some(143));
}

#[tokio::test]
async fn suspension_stops_and_resumes_both_processes() {
    let shell = Shell::new();
    let wrapped = WrappedScript::start(&shell, SLEEP).await;
    for is_group_signal in [true, false] {
        for (signal, state) in [(Signal::TSTP, 'T'), (Signal::CONT, 'S')] {
            if is_group_signal {
                wrapped.send_group_signal(signal);
            } else {
                send_signal(&wrapped.up, signal);
            }
            wait_for_state(wrapped.script_pid, Some(state)).await;
            wait_for_state(wrapped.up.id().unwrap(), Some(state)).await;
        }
    }
}

#[tokio::test]
async fn command_inherits_an_ignored_signal() {
    let shell = Shell::new();
    let up = shell.build_command(&["up", "--", "sh", "-c", SLEEP]);
    let mut wrapped =
        WrappedScript::from_command(&mut wrap_in_shell("trap '' HUP; exec", &up)).await;
    send_signal(&wrapped.up, Signal::HUP);
    send_signal(&wrapped.up, Signal::TERM);
    assert_eq!(wrapped.wait_for_exit_code().await, Some(143));
}

#[tokio::test]
async fn up_without_a_command_removes_its_store_after_any_terminating_signal() {
    for signal in [Signal::USR1, Signal::ALARM, Signal::ABORT] {
        let shell = Shell::new();
        let mut up = Process::start(&mut shell.build_command(&["up"])).await;
        up.send_signal(Signal::WINCH);
        shell.capture_stdout(&format!("list --sender {}", up.get_address("sender"))).await;
        up.send_signal(signal);
        assert!(up.wait_for_exit().await.success());
        assert_eq!(shell.count_temp_files(), 0);
    }
}
