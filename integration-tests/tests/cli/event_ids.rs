//! The flags of `hookproof inbox create` that say where an event id is.

use hookproof_integration_tests::shell::Shell;

#[tokio::test]
async fn each_location_flag_correlates_the_attempts_of_one_event() {
    let shell = Shell::with_daemons().await;
    let cases = [
        ("--event-id-form-field id", "", ["n=1&id=a%2Fb", "id=a/b"], Some("a/b")),
        ("--event-id-query id", "?n=1&id=a%2Fb", ["1", "2"], Some("a/b")),
        ("--event-id-url", "/a?b", ["1", "2"], Some("/inbox/case2/a#3e23e8160039594a33894f65")),
        ("--event-id-pointer /*/id", "", [r#"{"id":"a"}"#, r#"{"id":"b"}{"id":"a"}"#], Some("a")),
        ("--body-hash --volatile /*/n", "", [r#"[{"a":1}]"#, r#"[{"n":2,"a":1}]"#], None),
    ];
    for (index, (flags, suffix, bodies, expected_id)) in cases.into_iter().enumerate() {
        let url = shell.capture_stdout(&format!("inbox create --name case{index} {flags}")).await;
        for body in bodies {
            let target = format!("{url}{suffix}");
            shell.run_arguments(&["send", &target, "-d", body, "--wait"]).await.assert_exit_code(0);
        }
        let listing = shell.capture_json(&format!("inbox attempts case{index}")).await;
        let retry = &listing["attempts"][1];
        assert_eq!(retry["number"], 2, "{flags}: {listing:#}");
        assert!(expected_id.is_none_or(|id| retry["event_id"] == id), "{flags}: {listing:#}");
    }
    shell.run_line("inbox create --volatile n").await.assert_usage_error("not a JSON pointer");
    shell.run_line("inbox create --event-id-form-field /id").await.assert_usage_error("no name");
}
