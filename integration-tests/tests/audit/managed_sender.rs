//! The lifecycle of the program that `[sender] start` runs.

use std::{fs, process::Stdio};

use hookproof_integration_tests::{send_signal, shell::Shell, wait_until, with_timeout};
use rustix::process::Signal;

const SECRET_KEY: &str = "c2VjcmV0LWtleS1vZi10aGUtbWFuYWdlZC1zZW5kZXI=";

fn create_shell(sender: &str) -> Shell {
    let shell = Shell::new();
    fs::create_dir(shell.get_directory().join("sub")).unwrap();
    let contract = format!(
        "[policy]\nschedule = ['100ms']\n[timing]\nfirst_attempt = '10m'\n[sender]\n{sender}\n\
         [signing]\nsecrets = ['whsec_{SECRET_KEY}']"
    );
    shell.write_file("sub/contract.toml", contract);
    shell
}

#[tokio::test]
async fn ready_sender_has_the_fixed_url_and_its_output_follows_a_failed_check() {
    let shell = create_shell(&format!(
        r#"listen = "127.0.0.1:0"
        start = 'echo "key {SECRET_KEY}"; echo log >&2; sleep 0.2; echo "$HOOKPROOF_URL" > url; sleep 300'
        readiness_check = "test -s url"
        trigger = 'curl -s --noproxy "*" -H "webhook-id: $HOOKPROOF_EVENT_ID" -d {{}} "$(cat url)"'"#
    ));
    let output = shell.run_line("audit sub/contract.toml --only exhaustion --format json").await;
    let report = output.assert_exit_code(1).parse_json();
    let details = report["checks"][0]["details"].as_str().unwrap();
    assert!(details.ends_with("sender.start ran and printed:\n  key ***\n  log"), "{details}");
}

#[tokio::test]
async fn exit_of_the_sender_ends_the_audit_with_its_masked_output() {
    let start = format!("echo whsec_{SECRET_KEY}; until [ -e stop ]; do sleep 0.01; done; exit 3");
    for keys in
        ["trigger = 'touch stop'", "trigger = 'true'\nreadiness_check = 'touch stop; false'"]
    {
        let shell = create_shell(&format!("start = '{start}'\n{keys}"));
        shell.run_line("audit sub/contract.toml").await.assert_usage_error(
            "sender.start must keep running in the foreground, but it exited (exit status: 3) \
             and printed:\n  ***\n",
        );
    }
}

#[tokio::test]
async fn sender_that_is_never_ready_ends_the_audit_before_any_trigger() {
    let shell = create_shell(
        "start = 'echo loading; sleep 300'\nreadiness_check = 'false'\n\
         readiness_timeout = '2s'\ntrigger = 'touch triggered'",
    );
    let output = shell.run_line("audit sub/contract.toml").await;
    output
        .assert_usage_error("not ready within 2s (readiness_timeout): sender.readiness_check fail")
        .assert_usage_error("sender.start ran and printed:\n  loading");
    assert!(!shell.get_directory().join("sub/triggered").exists());
}

#[tokio::test]
async fn invalid_process_keys_are_rejected() {
    for (keys, expected) in [
        ("durable = true", "sender.durable: requires start or restart"),
        ("start = 'a'\nclock = 'fast'", "sender.clock: "),
        ("start = 'a'\n[hooks]\nrestart = 'b'", "start: cannot be set together with hooks.restart"),
        ("restart = 'a'\n[hooks]\nrestart = 'b'", "restart: cannot be set together with hooks"),
    ] {
        let shell = create_shell(&format!("trigger = 'true'\n{keys}"));
        shell.run_line("audit sub/contract.toml").await.assert_usage_error(expected);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn no_descendant_survives_the_audit() {
    for signal in [None, Some(Signal::INT), Some(Signal::KILL)] {
        // The first worker is an orphan in another session, and has an empty environment.
        let shell = create_shell(
            r#"start = '''
                trap "" INT TERM HUP
                (env -i setsid sleep 300 & echo $! > pids)
                sleep 300 & echo $! $$ >> pids
                touch ready; wait'''
            readiness_check = "test -e ready"
            trigger = 'touch triggered; until [ -e stop ]; do sleep 0.01; done; exit 1'"#,
        );
        let mut audit = shell.build_command(&["audit", "sub/contract.toml"]);
        let mut audit = audit.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let marker = shell.get_directory().join("sub/triggered");
        wait_until("the trigger to start", async || marker.exists()).await;
        let pids = shell.read_file("sub/pids");
        let count_processes = || {
            let pids = pids.split_whitespace();
            pids.filter(|pid| fs::exists(format!("/proc/{pid}")).unwrap()).count()
        };
        assert_eq!(count_processes(), 3);
        match signal {
            Some(signal) => send_signal(&audit, signal),
            None => shell.write_file("sub/stop", ""),
        }
        with_timeout("the audit to exit", audit.wait()).await.unwrap();
        if signal == Some(Signal::KILL) {
            wait_until("the descendants to exit", async || count_processes() == 0).await;
        }
        assert_eq!(count_processes(), 0);
    }
}
