//! The `crash-recovery` check, on Hookproof's sender and on `durable_sender.py`.

use std::{process::Stdio, sync::LazyLock};

use futures_util::future::join_all;
use hookproof_integration_tests::{find_free_port, get_binary_path, shell::Shell};
use serde_json::Value;
use tokio::process::Command;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/senders/durable_sender.py");
const FIXTURE_KEYS: &str = r#"
    readiness_check = 'read -r pid < pid; kill -0 "$pid"'
    trigger = 'f="queue/$HOOKPROOF_EVENT_ID"; echo "$HOOKPROOF_URL" > "$f"; mv "$f" "$f.new"'"#;
const PASS_MESSAGE: &str = "kept its wait and attempt count";

/// `python3` may be a version manager's script, which would slow every restart.
static PYTHON: LazyLock<String> = LazyLock::new(|| {
    let mut command = std::process::Command::new("python3");
    let output = command.args(["-c", "import sys; print(sys.executable)"]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().into()
});

/// The exit status, and the report's last check.
type AuditResult = (i32, Value);

fn build_contract(policy: &str, sender: &str) -> String {
    format!("[policy]\n{policy}\n[timing]\nrecovery = '3s'\n[sender]\ndurable = true\n{sender}")
}

fn build_schedule(wait_seconds: u32) -> String {
    format!("schedule = ['100ms', '{wait_seconds}s']")
}

fn build_fixture_keys(wait_seconds: u32, variant: &str) -> String {
    let python = &*PYTHON;
    format!("{FIXTURE_KEYS}\nstart = 'exec \"{python}\" -S \"{FIXTURE}\" {wait_seconds} {variant}'")
}

async fn run_audit(shell: &Shell, contract: String, checks: &str) -> AuditResult {
    shell.write_file("contract.toml", contract);
    let line = format!("audit contract.toml --format json --only {checks}");
    let output = shell.run_line(&line).await;
    let report = output.parse_json();
    let check = report["checks"].as_array().unwrap().last();
    (output.exit_code.unwrap(), check.unwrap_or_else(|| panic!("{output:?}")).clone())
}

/// Passes a wait in seconds to `audit`, and a longer one if a busy machine's restart outlasted it.
async fn run_with_observable_wait(audit: impl AsyncFn(u32) -> AuditResult) -> AuditResult {
    let result = audit(2).await;
    let is_too_short = result.1["message"].as_str().unwrap().contains("longer than its restart");
    if is_too_short { audit(10).await } else { result }
}

/// Runs the fixture outside the audit, and starts it again whenever a signal ends it.
async fn audit_with_hook(
    policy: &str,
    hook: &str,
    wait_seconds: u32,
    variant: &str,
) -> AuditResult {
    let shell = Shell::new();
    let mut sender = Command::new(&*PYTHON);
    sender.args(["-S", FIXTURE, &wait_seconds.to_string(), variant]);
    sender.current_dir(shell.get_directory()).stdout(Stdio::null()).kill_on_drop(true);
    let restart_loop = async { while sender.status().await.unwrap().code().is_none() {} };
    let contract = build_contract(policy, &format!("{FIXTURE_KEYS}\n{hook}"));
    tokio::select! {
        result = run_audit(&shell, contract, "crash-recovery") => result,
        () = restart_loop => panic!("the sender exited by itself"),
    }
}

#[track_caller]
fn assert_check(result: &AuditResult, exit_code: i32, status: &str, message: &str) {
    let check = &result.1;
    assert_eq!((result.0, &check["status"]), (exit_code, &status.into()), "{check:#}");
    assert!(check["message"].as_str().unwrap().contains(message), "{check:#}");
}

#[tokio::test]
async fn each_recovery_bug_has_its_own_message_and_correct_senders_pass() {
    let cases = [
        ("", 0, "passed", PASS_MESSAGE),
        ("counts-interrupted", 0, "passed", PASS_MESSAGE),
        ("in-memory", 1, "failed", "the waiting event was lost"),
        ("wait-forgotten", 1, "failed", "the wait was forgotten"),
        ("count-reset", 1, "failed", "the attempt count restarted"),
        ("in-flight-lost", 1, "failed", "the attempt in flight was lost"),
    ];
    join_all(cases.map(async |(variant, exit_code, status, message)| {
        let result = run_with_observable_wait(async |seconds| {
            let contract =
                build_contract(&build_schedule(seconds), &build_fixture_keys(seconds, variant));
            run_audit(&Shell::new(), contract, "crash-recovery").await
        })
        .await;
        assert_check(&result, exit_code, status, message);
        let details = result.1["details"].as_str().unwrap();
        assert_eq!(details.contains("printed:\n  started\n  started"), exit_code == 1, "{details}");
    }))
    .await;
}

#[tokio::test]
async fn hookproof_sender_passes_with_a_fixed_url() {
    let result = run_with_observable_wait(async |seconds| {
        let address = format!("127.0.0.1:{}", find_free_port());
        let sender = format!(
            r#"listen = "127.0.0.1:0"
            start = '"{}" --listen {address} --allow-net loopback > ready'
            readiness_check = 'test -s ready && rm ready'
            trigger = '"$HOOKPROOF" send "$HOOKPROOF_URL" -d {{}} --schedule 100ms,{seconds}s --sender {address}'"#,
            get_binary_path("hookproof-sender").display()
        );
        let contract = build_contract(&build_schedule(seconds), &sender);
        run_audit(&Shell::new(), contract, "payload-stable,crash-recovery").await
    })
    .await;
    assert_check(&result, 0, "passed", PASS_MESSAGE);
}

#[tokio::test]
async fn restart_hook_passes_only_if_it_kills_the_sender() {
    let kill_hook = r#"restart = 'read -r pid < pid; : > pid; kill -9 "$pid"'"#;
    let short_schedule = "schedule = ['100ms']";
    let (killed, ignored, timed_out) = tokio::join!(
        run_with_observable_wait(async |seconds| {
            audit_with_hook(&build_schedule(seconds), kill_hook, seconds, "").await
        }),
        audit_with_hook(short_schedule, "[hooks]\nrestart = 'true'", 60, ""),
        audit_with_hook(short_schedule, "restart = 'true'", 60, "short-timeout"),
    );
    assert_check(&killed, 0, "passed", PASS_MESSAGE);
    assert_check(&ignored, 2, "skipped", "hooks.restart did not kill the sender");
    assert_check(&timed_out, 2, "skipped", "the sender's own timeout");
}

#[tokio::test]
async fn wrong_attempt_count_without_a_crash_does_not_fail_the_check() {
    let cases = [
        ("exhaustion,crash-recovery", 1, "see exhaustion"),
        ("payload-stable,crash-recovery", 2, "deviates from the policy even without a kill"),
    ];
    join_all(cases.map(async |(checks, exit_code, message)| {
        let policy = "schedule = ['100ms', '1s', '100ms']";
        let contract = build_contract(policy, &build_fixture_keys(1, ""));
        let result = run_audit(&Shell::new(), contract, checks).await;
        assert_check(&result, exit_code, "skipped", message);
    }))
    .await;
}
