//! Parsing of contract files, through `hookproof plan` and `hookproof init`.

use hookproof_integration_tests::shell::{CommandOutput, Shell};
use serde_json::Value;

const VALID_CONTRACT: &str = "[policy]\nmax_attempts = 4\nbase_delay = \"1.5s\"\nmultiplier = 2\nmax_delay = \"4s\"\n\
                     jitter = \"equal\"\nretry_on = [429, \"5xx\"]\n";

async fn run_plan(text: impl AsRef<[u8]>) -> CommandOutput {
    let shell = Shell::new();
    shell.write_file("contract.toml", text);
    shell.run_line("plan contract.toml --format json").await
}

fn list_max_delays(plan: &Value) -> Vec<f64> {
    let retries = plan["retries"].as_array().unwrap().iter();
    retries.map(|retry| retry["wait"]["max_seconds"].as_f64().unwrap()).collect()
}

#[tokio::test]
async fn plan_prints_the_window_of_each_retry() {
    let shell = Shell::new();
    shell.write_file("contract.toml", VALID_CONTRACT);
    shell
        .run_line("plan contract.toml")
        .await
        .assert_exit_code(0)
        .assert_stdout_contains("4        2s to 4s        4.25s to 8.5s");
    assert_eq!(list_max_delays(&run_plan(VALID_CONTRACT).await.parse_json()), [1.5, 3.0, 4.0]);
    assert_eq!(
        list_max_delays(&run_plan(format!("{VALID_CONTRACT}max_age = '3s'")).await.parse_json()),
        [1.5, 3.0]
    );
}

#[tokio::test]
async fn parsing_ignores_bom_line_endings_case_and_number_format() {
    let expected = run_plan(VALID_CONTRACT).await.assert_exit_code(0).parse_json();
    for variant in [
        format!("\u{feff}{}", VALID_CONTRACT.replace('\n', "\r\n")),
        VALID_CONTRACT.to_uppercase(),
        VALID_CONTRACT.replace("1.5s", "1500 ms").replace('_', "-"),
        VALID_CONTRACT.replace("= 4", "= \"4\"").replace("= 2", "= 2.0").replace("429", "\"429\""),
    ] {
        assert_eq!(
            run_plan(&variant).await.assert_exit_code(0).parse_json(),
            expected,
            "{variant}"
        );
    }
}

#[tokio::test]
async fn every_error_is_reported_with_its_line() {
    let text =
        "[policy]\nmax_atempts = 4\nbase_delay = 100\n\n[sender]\nlisten = 'nowhere'\n[extra]";
    run_plan(text)
        .await
        .assert_usage_error(
            "line 2: unknown key \"max_atempts\" in [policy]; did you mean max_attempts?",
        )
        .assert_usage_error("line 3: policy.base_delay: must be a duration with its unit")
        .assert_usage_error("line 5: sender.trigger: is required")
        .assert_usage_error("line 6: sender.listen: \"nowhere\"")
        .assert_usage_error("line 7: unknown key \"extra\"");
    run_plan("[policy]\n\nmultiplier = 0.5")
        .await
        .assert_usage_error("line 3: policy.multiplier: 0.5");
    run_plan("[policy]\nseed = 1\nSEED = 2")
        .await
        .assert_usage_error("line 3: policy.seed: is given twice");
    run_plan("[policy]\nretry_on = []").await.assert_usage_error("max_attempts = 1");
    run_plan("[policy]\nseed =\u{a0}1")
        .await
        .assert_usage_error("line 2: this is not TOML: the line has a non-breaking");
    run_plan("").await.assert_usage_error("policy: is required");
    run_plan(b"\xff\xfe[\0").await.assert_usage_error("UTF-8");
}

#[tokio::test]
async fn errors_do_not_include_secrets() {
    for line in [
        "secrets = [hunter2]",
        "secrets = ['hunter2!']",
        "secret = 'hunter2'",
        "secrets_env = ['hunter2']",
    ] {
        let output =
            run_plan(format!("[policy]\n[signing]\n{line}")).await.assert_usage_error("line 3");
        assert!(!output.stderr.contains("hunter2"), "{}", output.stderr);
    }
}

#[tokio::test]
async fn preset_matches_its_providers_documented_schedule() {
    let svix = run_plan("[policy]\npreset = 'Svix'").await.parse_json();
    assert_eq!(list_max_delays(&svix), [5.0, 300.0, 1800.0, 7200.0, 18_000.0, 36_000.0, 36_000.0]);
    assert_eq!(
        list_max_delays(
            &run_plan("[policy]\npreset = 'svix'\nmax_attempts = 2").await.parse_json()
        ),
        [5.0]
    );
    for (name, retries) in [("standard-webhooks", 9), ("github", 0), ("slack", 3), ("paddle", 60)] {
        assert_eq!(
            list_max_delays(&run_plan(format!("[policy]\npreset = '{name}'")).await.parse_json())
                .len(),
            retries
        );
    }
    run_plan("[policy]\npreset = 'stripe'").await.assert_usage_error("does not document its waits");
}

#[tokio::test]
async fn init_writes_a_valid_file_and_never_overwrites() {
    let shell = Shell::new();
    shell.capture_stdout("init audit").await;
    shell.capture_stdout("plan contract.toml").await;
    shell.write_file("drill.toml", "mine");
    shell.run_line("init drill").await.assert_usage_error("is there already");
    assert_eq!(shell.read_file("drill.toml"), "mine");
    assert_eq!(shell.capture_stdout("init audit -").await, shell.read_file("contract.toml").trim());
}

#[tokio::test]
async fn plan_of_unlimited_attempts_ends_at_max_age_or_is_truncated() {
    let policy = "[policy]\nmax_attempts = 'unlimited'\nbase_delay = '1s'\nexponent = 2\n";
    let endless = run_plan(policy).await.parse_json();
    assert_eq!((list_max_delays(&endless).len(), &endless["truncated"]), (100, &true.into()));
    let limited =
        run_plan(format!("{policy}max_age = '10s'\nmax_age_mode = 'truncate'")).await.parse_json();
    assert_eq!(list_max_delays(&limited), [1.0, 4.0, 5.0]);
}
