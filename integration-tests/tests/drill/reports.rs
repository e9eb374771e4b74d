//! The drill's report and exit code.

use std::fs;

use hookproof_integration_tests::ReservedPort;

use crate::{fixture::*, receiver::Style};

#[tokio::test]
async fn failure_reports_the_shortest_sequence_both_states_and_the_fix() {
    let fixture = DrillFixture::new(&[Style::NoVersionGuard]).await;
    let junit = fixture.resolve_path("junit.xml");
    let flags = ["--junit", junit.to_str().unwrap()];
    let output = fixture.run_drill_with_flags(&[CREATED, UPDATED, CANCELLED, PROBE], &flags).await;
    assert_eq!(output.exit_code, 1);
    let junit = fs::read_to_string(junit).unwrap();
    for expected in [
        "events in the order 2, 1 left the wrong state",
        "1. event 2 (updated) -> 204",
        "2. event 1 (created) -> 204",
        r#"expected: /emails = 1, /status = "past_due""#,
        r#"observed: /emails = 1, /status = "active""#,
        "usual fix: write only where the stored version is lower",
    ] {
        assert!(output.stdout.contains(expected), "no {expected:?} in {}", output.stdout);
    }
    assert!(junit.contains(r#"failures="1""#), "{junit}");
    let all_output = [output.stdout, output.stderr, junit].concat();
    assert!(
        ![SECRETS[0], SECRETS[1], RETIRED_SECRET, "marker-path"]
            .iter()
            .any(|secret| all_output.contains(secret))
    );
}

#[tokio::test]
async fn without_a_probe_status_checks_run_and_the_others_are_skipped() {
    let fixture = DrillFixture::new(&[Style::NoDeduplication]).await;
    let output = fixture.run_drill(&[CREATED]).await;
    output.assert_no_failure_or_warning();
    output.assert_check("tampered-body", "passed", &["going by its status"]);
    output.assert_check("duplicate", "skipped", &["needs a [probe]", "a second effect"]);
    assert!(output.stderr.contains("A [probe] would also show"));

    let required =
        fixture.run_drill_with_flags(&[CREATED], &["--format=json", "--require=duplicate"]).await;
    assert_eq!(
        (required.exit_code, required.list_checks_with_status("failed")),
        (1, vec!["duplicate".into()])
    );
    let all_skipped = fixture.run_drill_with_flags(&[CREATED], &["--only=ordering"]).await;
    all_skipped.assert_usage_error("there is no verdict");
}

#[tokio::test]
async fn failed_baseline_skips_all_other_checks_even_with_only() {
    let fixture = DrillFixture::new(&[Style::DoesNothing]).await;
    let output = fixture.run_drill(&[CREATED, PROBE]).await;
    output.assert_check("accepts-valid", "failed", &["acknowledged, but not applied"]);
    assert_eq!((output.exit_code, output.list_checks_with_status("skipped").len()), (1, 28));
    let only = fixture
        .run_drill_with_flags(&[CREATED, PROBE], &["--format=json", "--only=wrong-secret"])
        .await;
    assert_eq!(only.list_checks_with_status("failed"), ["accepts-valid"]);
    assert_eq!(only.list_checks_with_status("skipped"), ["wrong-secret"]);
}

#[tokio::test]
async fn rejected_baseline_is_not_attributed_to_an_empty_probe() {
    let mut fixture = DrillFixture::new(&[]).await;
    fixture.preamble = fixture.preamble.replace(SECRETS[0], "mistyped");
    let output =
        fixture.run_drill(&[CREATED, "[probe]\ncommand = 'cat $HOOKPROOF_OBJECT_ID.json'"]).await;
    output.assert_check("accepts-valid", "failed", &["was answered 401", "the first secret"]);
}

#[tokio::test]
async fn check_that_cannot_detect_its_bug_never_passes() {
    let fixture = DrillFixture::new(&[Style::NoDeduplication]).await;
    let status_only = CREATED.replace(r#", "/emails" = 1"#, "");
    let output = fixture.run_drill(&[&status_only, PROBE]).await;
    output.assert_check("duplicate", "warned", &["no change from /emails = 1", "/emails = 2"]);
    for check in ["concurrent-duplicate", "lost-response"] {
        output.assert_check(check, "skipped", &["no expect names a count"]);
    }

    let status_only_probe = r#"[probe]
        command = '''test -e $HOOKPROOF_OBJECT_ID.json && echo '{"status":"active"}' ''' "#;
    let output =
        fixture.run_checks(&[&status_only, status_only_probe], "accepts-valid,duplicate").await;
    output.assert_check("duplicate", "skipped", &["no expect names a count"]);

    let constant_probe = r#"[probe]
        command = '''echo '{"status":"active","emails":1}' ''' "#;
    let output = fixture
        .run_checks(&[CREATED, constant_probe], "accepts-valid,duplicate,bystander,wrong-secret")
        .await;
    for check in ["accepts-valid", "duplicate", "bystander"] {
        output.assert_check(check, "skipped", &["holds only once its event is applied"]);
    }
}

#[tokio::test]
async fn ineffective_hold_hook_skips_late_completion() {
    let fixture = DrillFixture::new(&[]).await;
    // `held` returns once the event is applied.
    let hooks = "[hooks]\nhold = 'true'\nrelease = 'true'\n\
        held = 'until test -e $HOOKPROOF_OBJECT_ID.json; do sleep 0.02; done'\n";
    let output = fixture
        .run_checks(&[CREATED, UPDATED, PROBE, hooks], "accepts-valid,late-completion")
        .await;
    output.assert_check("late-completion", "skipped", &["although hooks.hold was set"]);
}

#[tokio::test]
async fn failing_probe_or_hook_is_a_usage_error() {
    let fixture = DrillFixture::new(&[]).await;
    let build_probe = |line: &str| format!("[probe]\ntimeout = '1s'\ncommand = '{line}'\n");
    let invalid_sections = [
        (build_probe("./missing.sh"), "probe.command failed"),
        (build_probe("echo no such table >&2; exit 1"), "no such table"),
        (build_probe("echo hello"), "not JSON"),
        (PROBE.replace("state/", "hook/"), "probe.url answered 401"),
        (format!("{PROBE}[hooks]\nsetup = 'echo no database; false'"), "no database"),
        (format!("{PROBE}[hooks]\ndrain = 'false'"), "hooks.drain failed"),
        (format!("{PROBE}[hooks]\nfail_next = 'false'"), "hooks.fail_next failed"),
    ];
    for (section, expected) in invalid_sections {
        fixture.run_drill(&[CREATED, &section]).await.assert_usage_error(expected);
    }
}

#[tokio::test]
async fn unreachable_receiver_is_reported_without_its_path() {
    let closed_port = ReservedPort::bind();
    let address = closed_port.address.to_string();
    let fixture = DrillFixture { address: address.clone(), ..DrillFixture::new(&[]).await };
    let output = fixture.run_drill(&[CREATED]).await;
    output.assert_usage_error(&format!("cannot reach the receiver at http://{address}"));
    assert!(!output.stderr.contains("marker-path"));
}
