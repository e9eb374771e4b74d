//! Audits of Hookproof's own sender, which runs when the contract has no `[sender]`.

use hookproof_integration_tests::shell::Shell;

use crate::report::{get_non_failing_checks, list_checks_with_status};

const EXAMPLE_CONTRACT: &str = include_str!("../../examples/contract.toml");
const MINIMAL_CONTRACT: &str = "[policy]\nmax_attempts = 4\nbase_delay = '100ms'\nmultiplier = 2\nmax_delay = '400ms'\n\
                     retry_on = [429, 503]\n[timing]\nlate = '5s'";

fn create_shell_with_contract(contract: &str) -> Shell {
    let shell = Shell::new();
    shell.write_file("contract.toml", contract);
    shell
}

#[tokio::test]
async fn example_contract_passes_every_check_and_leaves_no_temp_files() {
    let shell = create_shell_with_contract(EXAMPLE_CONTRACT);
    let report = shell
        .capture_json("audit contract.toml --junit out/junit.xml --html out/report.html")
        .await;
    assert_eq!(
        (get_non_failing_checks(&report).len(), &report["passed"]),
        (17, &true.into()),
        "{report:#}"
    );
    assert_eq!(shell.read_file("out/junit.xml").matches("<testcase ").count(), 18);
    assert!(shell.read_file("out/report.html").contains("retry-after-date"));
    assert_eq!(shell.count_temp_files(), 0);
}

#[tokio::test]
async fn text_report_shows_the_estimated_duration_attempts_delays_and_outcomes() {
    let output = create_shell_with_contract(MINIMAL_CONTRACT)
        .run_line("audit contract.toml --only Exhaustion")
        .await
        .assert_exit_code(0);
    let normalized = output.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "2 events run concurrently, in about 1s",
        "503 x4 4 100ms",
        "dead-lettered (exhausted)",
        "1 passed",
    ] {
        assert!(normalized.contains(expected), "no {expected:?} in\n{}", output.stdout);
    }
}

#[tokio::test]
async fn checks_that_the_contract_does_not_cover_are_skipped() {
    let shell = create_shell_with_contract(MINIMAL_CONTRACT);
    let report = shell.capture_json("audit contract.toml --skip isolation").await;
    let skipped = [
        "cap",
        "jitter",
        "retry-after-seconds",
        "retry-after-date",
        "retry-after-limit",
        "timeout",
        "connection-loss",
        "signature",
        "crash-recovery",
    ];
    assert_eq!(list_checks_with_status(&report, &["skipped"]), skipped);

    shell
        .run_line("audit contract.toml --only cap")
        .await
        .assert_usage_error("there is no verdict");
    let required =
        shell.run_line("audit contract.toml --only backoff --require cap --junit junit.xml").await;
    required.assert_exit_code(1).assert_stdout_contains("required, but skipped");
    assert!(shell.read_file("junit.xml").contains("<failure message=\"required"));
    shell
        .run_line("audit contract.toml --only capp")
        .await
        .assert_usage_error("the checks are stops-on-success");
}

#[tokio::test]
async fn multi_day_schedule_is_audited_with_time_scale_and_has_no_verdict_without() {
    let svix = "[timing]\nlate = '5s'\n[policy]\npreset = 'svix'\n";
    let command_line = "audit contract.toml --only backoff,exhaustion,stops-on-success";
    let scaled = create_shell_with_contract(&format!("{svix}time_scale = 100000"))
        .capture_json(command_line)
        .await;
    assert_eq!(get_non_failing_checks(&scaled), ["stops-on-success", "backoff", "exhaustion"]);
    create_shell_with_contract(svix)
        .run_line(&format!("{command_line} --time-limit 1s"))
        .await
        .assert_usage_error("pass --skip backoff,exhaustion")
        .assert_stdout_contains("over the --time-limit of 1s");
    create_shell_with_contract(svix)
        .run_line(&format!("{command_line} --time-limit 1s --skip backoff,exhaustion"))
        .await
        .assert_exit_code(0);
}

#[tokio::test]
async fn edge_case_policies_pass() {
    for policy in [
        "max_attempts = 1",
        "schedule = ['50ms']\nretry_on = ['connection']",
        "windows = [['50ms', '90ms']]\nretry_on = ['any', '!timeout', '!404']\nattempt_timeout = '2s'",
        "base_delay = '100ms'\nmultiplier = 1\nmax_age = '250ms'",
        "base_delay = '50ms'\nmax_attempts = 3\nretry_after = 'ignore'\nretry_on = ['3xx', 500]",
        "base_delay = '1ms'\nmultiplier = 1\nmax_attempts = 120",
    ] {
        let report =
            create_shell_with_contract(&format!("[timing]\nlate = '5s'\n[policy]\n{policy}"))
                .capture_json("audit contract.toml")
                .await;
        assert!(get_non_failing_checks(&report).contains(&"exhaustion"), "{policy}\n{report:#}");
    }
}

#[tokio::test]
async fn startup_error_is_reported_in_every_format() {
    let shell = create_shell_with_contract("[policy]\nretries = 3");
    let report = shell
        .run_line("audit contract.toml --format json --junit junit.xml")
        .await
        .assert_usage_error("line 2")
        .parse_json();
    assert!(report["passed"] == false && report["error"].is_string());
    assert!(shell.read_file("junit.xml").contains("<error "));
    shell
        .run_line("audit contract.toml --junit contract.toml")
        .await
        .assert_usage_error("would overwrite");
}
