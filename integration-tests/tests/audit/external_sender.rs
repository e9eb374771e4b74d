//! Audits of a sender that a `[sender]` trigger starts.

use hookproof_integration_tests::{ReservedPort, shell::Shell};
use serde_json::Value;

use crate::report::{get_non_failing_checks, list_checks_with_status};

const POLICY: &str = "[policy]\nschedule = ['200ms', '200ms']\nretry_on = [503]\n[timing]\nlate = '1s'\nquiet = '1s'";
const SEND: &str = r#""$HOOKPROOF" send --schedule 200ms,200ms --retry-on 503"#;
const BASIC_CHECKS: &str = "--only stops-on-success,backoff,exhaustion,payload-stable";

/// Runs an audit with `sender` as the `[sender]` table, asserts `exit_code`, and returns the
/// report.
async fn run_audit(sender: &str, flags: &str, exit_code: i32) -> Value {
    let shell = Shell::with_daemons().await;
    shell.write_file(
        "contract.toml",
        format!("{POLICY}\n[sender]\n{}", sender.replace("SEND", SEND)),
    );
    shell
        .run_line(&format!("audit contract.toml --format json {flags}"))
        .await
        .assert_exit_code(exit_code)
        .parse_json()
}

#[tokio::test]
async fn asynchronous_trigger_is_audited_with_its_outcome_command() {
    let sender = r#"
        trigger = 'SEND "$HOOKPROOF_URL" -d "$HOOKPROOF_PAYLOAD" --event-id "$HOOKPROOF_EVENT_ID"'
        outcome = '"$HOOKPROOF" list --event-id "$HOOKPROOF_EVENT_ID" | grep -o "dead-lettered\|delivered"'"#;
    let report = run_audit(sender, "--skip isolation", 0).await;
    assert_eq!(get_non_failing_checks(&report).len(), 8, "{report:#}");
    assert!(get_non_failing_checks(&report).contains(&"dead-letter"));
}

#[tokio::test]
async fn fixed_url_accepts_any_path_and_sender_generated_ids() {
    let sender = r#"
        trigger = 'SEND "${HOOKPROOF_URL%/inbox/*}/my/hooks" -d {}'
        listen = "localhost:0""#;
    assert_eq!(get_non_failing_checks(&run_audit(sender, BASIC_CHECKS, 0).await).len(), 4);
    assert_eq!(
        get_non_failing_checks(
            &run_audit(sender, "--only retryable-statuses,backoff --jobs 1", 0).await
        )
        .len(),
        2
    );
}

#[tokio::test]
async fn only_events_that_match_are_evaluated() {
    let sender = r#"
        trigger = '''
            "$HOOKPROOF" send "$HOOKPROOF_URL" -d '{"type":"other","ref":{"id":1}}' --max-attempts 1 --wait
            SEND "$HOOKPROOF_URL" -d "$HOOKPROOF_PAYLOAD"'''
        event_id = { json_pointer = "/ref/id" }"#;
    let matched = format!("{sender}\nmatch = {{ '/type' = 'invoice.paid' }}");
    assert_eq!(get_non_failing_checks(&run_audit(&matched, BASIC_CHECKS, 0).await).len(), 4);
    run_audit(sender, BASIC_CHECKS, 1).await;
}

#[tokio::test]
async fn remote_sender_receives_the_public_url() {
    let port = ReservedPort::bind();
    let url = format!("http://localhost:{}", port.address.port());
    // Only Linux lets the audit listen on a port that is still reserved.
    let _port = cfg!(target_os = "linux").then_some(port);
    let sender = format!(r#"trigger = 'SEND "{url}${{HOOKPROOF_URL#{url}}}" -d {{}}'"#);
    run_audit(&sender, &format!("--only backoff --public-url {url}"), 0).await;
}

#[tokio::test]
async fn policy_violation_fails_its_check_and_reports_the_difference() {
    let sender = r#"trigger = '"$HOOKPROOF" send "$HOOKPROOF_URL" -d {} --schedule 2s,200ms'"#;
    let report = run_audit(sender, "--only backoff,exhaustion", 1).await;
    assert_eq!(list_checks_with_status(&report, &["failed"]), ["backoff"], "{report:#}");
    assert!(
        report["checks"][0]["message"]
            .as_str()
            .unwrap()
            .contains("the policy allows 200ms, so it was")
    );
}

#[tokio::test]
async fn attempt_from_a_second_layer_of_retries_fails_exhaustion() {
    let shell = Shell::with_daemons().await;
    let trigger = r#"'"$HOOKPROOF" send "$HOOKPROOF_URL" -d {} --schedule 200ms,200ms,4s'"#;
    shell.write_file("contract.toml", format!("[policy]\nschedule = ['200ms', '200ms']\n[timing]\nlate = '1s'\n[sender]\ntrigger = {trigger}"));
    let output = shell.run_line("audit contract.toml --only exhaustion").await;
    output.assert_exit_code(1).assert_stdout_contains("attempt 4 came");
}

#[tokio::test]
async fn audit_ends_soon_after_a_certain_failure() {
    let shell = Shell::with_daemons().await;
    let trigger = r#"'"$HOOKPROOF" send "$HOOKPROOF_URL" -d {} --schedule 100ms,4m'"#;
    shell.write_file(
        "contract.toml",
        format!("[policy]\nschedule = ['1s', '4m']\n[sender]\ntrigger = {trigger}"),
    );
    // The last wait alone exceeds the test's timeout.
    let report = shell
        .run_line("audit contract.toml --only backoff,exhaustion --format json")
        .await
        .assert_exit_code(1)
        .parse_json();
    assert_eq!(list_checks_with_status(&report, &["failed"]), ["backoff"], "{report:#}");
    assert_eq!(list_checks_with_status(&report, &["skipped"]), ["exhaustion"], "{report:#}");
}

#[tokio::test]
async fn constant_delays_fail_backoff_under_full_jitter() {
    let shell = Shell::with_daemons().await;
    for (multiplier, exit_code) in [(2, 0), (1, 1)] {
        let contract = format!(
            r#"[policy]
            max_attempts = 4
            base_delay = "400ms"
            multiplier = 2
            jitter = "full"
            [timing]
            late = "5s"
            [sender]
            trigger = '''"$HOOKPROOF" send "$HOOKPROOF_URL" -d {{}} --max-attempts 4 --base-delay {}ms \
                --multiplier {multiplier} --jitter full'''"#,
            if multiplier == 2 { 400 } else { 120 }
        );
        shell.write_file("contract.toml", contract);
        shell.run_line("audit contract.toml --only backoff").await.assert_exit_code(exit_code);
    }
}

#[tokio::test]
async fn lateness_that_does_not_recur_only_warns() {
    let sender = r#"trigger = '''
        mkdir once && wait=2s || wait=200ms
        "$HOOKPROOF" send "$HOOKPROOF_URL" -d {} --schedule $wait,200ms'''"#;
    assert_eq!(
        list_checks_with_status(&run_audit(sender, "--only backoff", 0).await, &["warned"]),
        ["backoff"]
    );
}

#[tokio::test]
async fn missing_cap_fails_under_jitter_when_few_delays_exceed_it() {
    // With full jitter this check runs 24 events, and one delay in 13 exceeds the cap.
    let contract = r#"[policy]
        max_attempts = 3
        base_delay = "200ms"
        multiplier = 10
        max_delay = "200ms"
        jitter = "full"
        [timing]
        late = "1s"
        [sender]
        trigger = '''
            n=1; until mkdir $n; do n=$((n + 1)); done
            [ $((n % 13)) = 1 ] && wait=2s || wait=100ms
            "$HOOKPROOF" send "$HOOKPROOF_URL" -d {} --schedule 100ms,$wait'''"#;
    let shell = Shell::with_daemons().await;
    shell.write_file("contract.toml", contract);
    let report = shell
        .run_line("audit contract.toml --only cap --format json")
        .await
        .assert_exit_code(1)
        .parse_json();
    assert_eq!(list_checks_with_status(&report, &["failed"]), ["cap"], "{report:#}");
}

#[tokio::test]
async fn missing_event_id_or_unknown_outcome_is_explained() {
    let trigger = r#"trigger = 'SEND "$HOOKPROOF_URL" -d {}'"#;
    for (line, advice) in [
        (
            "event_id = { header = 'X-Delivery' }",
            "x-delivery header; say where the id is with event_id",
        ),
        ("outcome = 'echo lost'", "sender.outcome printed \"lost\""),
    ] {
        let report =
            run_audit(&format!("{trigger}\n{line}"), "--only backoff,dead-letter", 2).await;
        assert!(report["error"].as_str().unwrap().contains(advice), "{report:#}");
    }
}

#[tokio::test]
async fn audit_stall_does_not_hide_an_excessive_delay() {
    // The first trigger suspends its parent, the audit, until after the retry is due.
    let sender = r#"trigger = '''
        id=$("$HOOKPROOF" send "$HOOKPROOF_URL" -d {} --schedule 3s,200ms)
        mkdir once || exit 0
        until "$HOOKPROOF" get "$id" | grep -q '503$'; do sleep 0.01; done
        kill -STOP $PPID; sleep 4; kill -CONT $PPID'''"#;
    assert_eq!(
        list_checks_with_status(&run_audit(sender, "--only backoff", 1).await, &["failed"]),
        ["backoff"]
    );
}
