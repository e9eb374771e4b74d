//! Trigger failures, and cleanup of the processes that a trigger starts.

use std::{fs, process::Stdio};

use hookproof_integration_tests::{send_signal, shell::Shell, wait_until, with_timeout};
use rustix::process::Signal;
use tokio::{io::AsyncReadExt, net::unix::pipe};

fn create_shell_with_trigger(trigger: &str, first_attempt: &str) -> Shell {
    let shell = Shell::new();
    fs::create_dir(shell.get_directory().join("sub")).unwrap();
    let timing = format!("[timing]\nfirst_attempt = '{first_attempt}'");
    shell.write_file(
        "sub/contract.toml",
        format!("[policy]\nschedule = ['1s']\n{timing}\n[sender]\ntrigger = '{trigger}'"),
    );
    shell
}

#[tokio::test]
async fn failing_trigger_runs_once_in_the_contract_directory_and_its_output_is_shown() {
    let shell = create_shell_with_trigger(
        r#"echo ran >> runs; printf "no \033[2Jdatabase" >&2; exit 3"#,
        "1m",
    );
    let output = shell
        .run_line("audit sub/contract.toml")
        .await
        .assert_usage_error("sender.trigger failed (exit status: 3)");
    output.assert_usage_error("no \\u{1b}[2Jdatabase");
    assert_eq!(shell.read_file("sub/runs"), "ran\n");
}

#[tokio::test]
async fn trigger_that_sends_no_event_is_explained() {
    let output =
        create_shell_with_trigger("true", "200ms").run_line("audit sub/contract.toml").await;
    output.assert_usage_error("no event arrived within 200ms").assert_usage_error("$HOOKPROOF_URL");
}

#[tokio::test]
async fn trigger_processes_are_killed_however_the_audit_exits() {
    for signal in [None, Some(Signal::INT), Some(Signal::TERM), Some(Signal::KILL)] {
        // The trigger and its child keep a pipe open until they exit.
        let trigger = r#"exec 3> pipe; trap "" TERM INT; sleep 300 & touch started; sleep 300"#;
        let shell = create_shell_with_trigger(trigger, if signal.is_some() { "1m" } else { "3s" });
        let pipe = shell.get_directory().join("sub/pipe");
        let started_marker = shell.get_directory().join("sub/started");
        assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        let mut pipe = pipe::OpenOptions::new().open_receiver(pipe).unwrap();

        let mut audit = shell.build_command(&["audit", "sub/contract.toml"]);
        let mut audit = audit.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        wait_until("the trigger to start", async || started_marker.exists()).await;
        if let Some(signal) = signal {
            send_signal(&audit, signal);
        }
        assert!(!with_timeout("the audit to exit", audit.wait()).await.unwrap().success());
        with_timeout("the trigger to exit", pipe.read_to_end(&mut Vec::new())).await.unwrap();
        assert_eq!(shell.count_temp_files(), 0);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn worker_outside_the_process_group_is_killed() {
    let trigger = r#"setsid sh -c "echo \$\$ > pid; exec sleep 300" & until [ -s pid ]; do sleep 0.01; done; exit 1"#;
    let shell = create_shell_with_trigger(trigger, "1m");
    shell.run_line("audit sub/contract.toml").await.assert_usage_error("sender.trigger failed");
    assert!(!fs::exists(format!("/proc/{}", shell.read_file("sub/pid").trim())).unwrap());
}
