//! Correct receivers of many styles pass, and the same styles hide no bug.

use crate::{fixture::*, receiver::Style};

const ORDER_CHECKS: &str = "ordering,same-second";
const UNKNOWN_TYPE: &str = r#"
[[cases]]
name = "unknown-type"
send = [{ body = '{"id":"{{event_id}}","type":"other"}', status = "2xx" }]
expect = "unchanged"
"#;

async fn assert_drill_passes(styles: &[Style]) -> DrillOutput {
    let fixture = DrillFixture::new(styles).await;
    let output = fixture.run_drill(&[CREATED, UPDATED, CANCELLED, PROBE, UNKNOWN_TYPE]).await;
    output.assert_no_failure_or_warning();
    output.assert_check("ordering", "passed", &["all 6 orders"]);
    output.assert_check("unknown-type", "passed", &[]);
    output
}

#[tokio::test]
async fn slow_background_worker_passes_despite_the_drills_backlog() {
    assert_drill_passes(&[Style::Background]).await;
}

#[tokio::test]
async fn queued_earlier_event_is_not_attributed_to_a_forgery() {
    let event_without_expect = CREATED.split("expect").next().unwrap();
    let flags = ["--format", "json", "--only", "wrong-secret,malformed-json"];
    let fixture = DrillFixture::new(&[Style::Background]).await;
    let output =
        fixture.run_drill_with_flags(&[event_without_expect, UPDATED, PROBE], &flags).await;
    assert_eq!(output.list_checks_with_status("passed"), ["wrong-secret", "malformed-json"]);
}

#[tokio::test]
async fn unapplied_event_fails_the_drill_under_any_check_selection() {
    let stale_update = UPDATED.replace("\"version\":10", "\"version\":1");
    let flags = ["--format", "json", "--only", "duplicate"];
    let output = DrillFixture::new(&[])
        .await
        .run_drill_with_flags(&[CREATED, &stale_update, PROBE], &flags)
        .await;
    output.assert_check("accepts-valid", "failed", &["past_due"]);
    output.assert_check("duplicate", "passed", &[]);
}

#[tokio::test]
async fn early_update_may_be_deferred_with_409() {
    assert_drill_passes(&[Style::DefersEarlyUpdates]).await;
}

#[tokio::test]
async fn request_shed_with_429_or_503_is_resent() {
    assert_drill_passes(&[Style::ShedsLoad]).await;
}

#[tokio::test]
async fn strict_schema_and_acknowledging_invalid_json_both_pass() {
    let output = assert_drill_passes(&[Style::StrictSchema, Style::KeepsBadJson]).await;
    output.assert_check("raw-bytes", "passed", &["takes no extra field"]);
}

#[tokio::test]
async fn probe_may_include_a_timestamp_and_global_counts() {
    assert_drill_passes(&[Style::NoisyProbe]).await;
}

#[tokio::test]
async fn bugs_are_detected_with_a_slow_background_worker() {
    for (bug, check) in [(Style::NoDeduplication, "duplicate"), (Style::NoVersionGuard, "ordering")]
    {
        let fixture = DrillFixture::new(&[Style::Background, bug]).await;
        fixture.run_drill(&[CREATED, UPDATED, PROBE]).await.assert_check(check, "failed", &[]);
    }
}

#[tokio::test]
async fn before_commands_run_in_event_order_regardless_of_delivery_order() {
    let build_before_line =
        |status| format!("before = 'echo {status} > $HOOKPROOF_OBJECT_ID.status'");
    let fixture = DrillFixture::new(&[Style::FetchesCurrent]).await;
    let parts =
        [CREATED, &build_before_line("active"), UPDATED, &build_before_line("past_due"), PROBE];
    let output = fixture.run_drill(&parts).await;
    output.assert_no_failure_or_warning();
    output.assert_check("ordering", "passed", &[]);
}

#[tokio::test]
async fn expect_reordered_sets_the_expected_state_after_a_late_event() {
    let reordered = r#"expect_reordered = { "/status" = "past_due", "/emails" = 0 }"#;
    let skipping_fixture = DrillFixture::new(&[Style::SkipsStaleWelcome]).await;
    skipping_fixture
        .run_drill(&[CREATED, UPDATED, reordered, PROBE])
        .await
        .assert_no_failure_or_warning();
    assert_eq!(
        skipping_fixture
            .run_checks(&[CREATED, UPDATED, PROBE], ORDER_CHECKS)
            .await
            .list_checks_with_status("failed"),
        ["ordering"]
    );
    let output = DrillFixture::new(&[])
        .await
        .run_checks(&[CREATED, UPDATED, reordered, PROBE], ORDER_CHECKS)
        .await;
    assert_eq!(output.list_checks_with_status("failed"), ["ordering"]);
}

#[tokio::test]
async fn command_probe_may_print_nothing_or_fail_for_a_missing_object() {
    for suffix in ["", " || true"] {
        let probe = format!("[probe]\ncommand = 'cat $HOOKPROOF_OBJECT_ID.json{suffix}'\n");
        let correct = DrillFixture::new(&[]).await.run_drill(&[CREATED, UPDATED, &probe]).await;
        correct.assert_no_failure_or_warning();
        correct.assert_check("duplicate", "passed", &[]);
        let buggy = DrillFixture::new(&[Style::NoDeduplication]).await;
        let flags = ["--format", "json", "--only", "duplicate"];
        assert_eq!(
            buggy
                .run_drill_with_flags(&[CREATED, &probe], &flags)
                .await
                .list_checks_with_status("failed"),
            ["duplicate"]
        );
    }
}

#[tokio::test]
async fn unacknowledged_duplicate_fails() {
    let output = DrillFixture::new(&[Style::ConflictOnRepeat]).await.run_drill(&[CREATED]).await;
    output.assert_check("duplicate", "failed", &["again -> 409 ("]);
}

#[tokio::test]
async fn cases_accept_shot_overrides() {
    let body = CREATED.lines().find(|line| line.starts_with("body")).unwrap();
    let build_case = |name: &str, sends: &[&str], expect: &str| {
        let sends: Vec<_> = sends.iter().map(|send| format!("{{ {body}, {send} }}")).collect();
        format!("[[cases]]\nname = '{name}'\nsend = [{}]\nexpect = {expect}\n", sends.join(", "))
    };
    let one_email = "{ '/emails' = 1 }";
    let expect_2xx = "status = '2xx'";
    let forged = [
        "secret = 'other', status = 401",
        "timestamp_offset = '-1h', status = '4xx'",
        "timestamp = 5, status = [400, 401]",
        "signed_payload = '{}', status = 401",
        "remove_headers = ['x-webhook-signature'], status = 401",
        "set_headers = { X-Webhook-Timestamp = '1' }, status = 401",
    ];
    let cases = [
        build_case("forged", &forged, "'unchanged'"),
        build_case("same-id", &["abandon = true", "event_id = '{{event_id}}'"], one_email),
        build_case("together", &[expect_2xx, "event_id = '{{event_id}}'"], one_email)
            + "together = true\n",
        build_case("two-ids", &[expect_2xx, expect_2xx], one_email),
        build_case("wrong-status", &["status = 403"], one_email),
        build_case("changes", &[expect_2xx], "'unchanged'") + "given = 1\n",
    ];
    let output = DrillFixture::new(&[])
        .await
        .run_checks(
            &[CREATED, PROBE, &cases.concat()],
            "forged,same-id,together,two-ids,wrong-status,changes",
        )
        .await;
    assert_eq!(output.list_checks_with_status("failed"), ["two-ids", "wrong-status", "changes"]);
    output.assert_check("two-ids", "failed", &["observed: /emails = 2"]);
    output.assert_check("wrong-status", "failed", &["expected: 403", "observed: 204"]);
}
