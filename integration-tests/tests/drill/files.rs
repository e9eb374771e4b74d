//! Parsing and validation of drill files.

use std::fs;

use hookproof_integration_tests::build_command;

use crate::fixture::*;

#[tokio::test]
async fn each_error_is_reported_with_its_line() {
    let fixture = DrillFixture::new(&[]).await;
    let with_event_line = |line: &str| format!("{CREATED}{line}");
    let with_case = |lines: &str| format!("{CREATED}[[cases]]\n{lines}");
    let invalid_files = [
        (String::new(), "events: is required"),
        (with_event_line("expcet_reordered = {}"), "line 11: unknown key \"expcet_reordered\""),
        (
            with_event_line("body_file = 'drill.toml'"),
            "line 11: events[0].body_file: cannot be set with",
        ),
        (
            with_event_line("headers = { 'a b' = 'c' }"),
            "line 11: events[0].headers: \"a b\" is not a header",
        ),
        ("[[events]]\nbody_file = 'gone.json'".into(), "line 8: events[0].body_file: cannot read"),
        (CREATED.replace("\"/status", "\"status"), "line 10: events[0].expect: \"status\" is not"),
        (CREATED.replace("object_id", "objet_id"), "line 9: events[0].body: \"objet_id\" is not"),
        (CREATED.replace("{{object_id}}", "sub_1") + PROBE, "line 9: events[0].body: has no {{"),
        (
            CREATED.replace("{{event_id}}", "evt_1") + PROBE,
            "line 9: events[0].body: has a fixed id",
        ),
        (with_event_line("[probe]\nsettle = '1s'"), "line 11: probe.url: is required, or command"),
        (
            with_event_line("[probe]\ncommand = 'x'\ntimeout = 5"),
            "line 13: probe.timeout: must be a duration",
        ),
        (
            with_case("name = 'ordering'\nsend = { body = '' }"),
            "line 12: cases[0].name: \"ordering\" is",
        ),
        (
            with_case("name = 'a'\nsend = { body = '', status = 'ok' }"),
            "line 13: cases[0].send[0].status",
        ),
        (
            with_case("name = 'a'\nsend = { body = '' }\nexpect = 'same'"),
            "line 14: cases[0].expect",
        ),
    ];
    for (text, expected) in invalid_files {
        fixture.run_drill_with_flags(&[&text], &[]).await.assert_usage_error(expected);
    }
    let typo = fixture.run_drill_with_flags(&[CREATED], &["--only", "duplicates"]).await;
    typo.assert_usage_error("\"duplicates\" is not a check");
}

#[tokio::test]
async fn files_with_a_bom_and_crlf_line_endings_pass() {
    let mut fixture = DrillFixture::new(&[]).await;
    fixture.preamble = format!("\u{feff}{}", fixture.preamble.replace('\n', "\r\n"));
    let body = CREATED.split('\'').nth(1).unwrap();
    let windows_body = format!("\u{feff}{}\r\n", body.replace(',', ",\r\n"));
    fs::write(fixture.resolve_path("created.json"), windows_body).unwrap();
    let event = CREATED.replace(&format!("body = '{body}'"), "Body-File = 'created.json'");
    let output = fixture.run_drill(&[&event, PROBE]).await;
    output.assert_no_failure_or_warning();
    output.assert_check("raw-bytes", "passed", &["Unicode"]);
}

#[tokio::test]
async fn init_template_runs_unchanged_and_with_its_sections_uncommented() {
    let signing = hookproof_proto::v1::Signing {
        scheme: "timestamped-hmac".into(),
        secrets: vec!["example".into()],
        ..Default::default()
    };
    let fixture =
        DrillFixture { preamble: String::new(), ..DrillFixture::with_signing(signing, &[]).await };
    let mut init = build_command("hookproof");
    let init = init.args(["init", "drill"]).current_dir(fixture.directory.path()).output();
    assert!(init.await.unwrap().status.success());
    let template = fs::read_to_string(fixture.resolve_path("drill.toml")).unwrap();
    let template = template.replace("127.0.0.1:3000", "ADDRESS");
    fixture.run_drill(&[&template]).await.assert_no_failure_or_warning();

    let uncomment = |line: &str| {
        let setting = line.strip_prefix("# ").filter(|rest| !rest.starts_with("body_file"));
        let is_key = |rest: &&str| rest.starts_with('[') || rest.split(' ').nth(1) == Some("=");
        format!("{}\n", setting.filter(is_key).unwrap_or(line))
    };
    let uncommented: String = template.lines().map(uncomment).collect();
    // The file is valid, so the run reaches the setup hook, which the user has yet to write.
    fixture.run_drill(&[&uncommented]).await.assert_usage_error("hooks.setup failed");
}
