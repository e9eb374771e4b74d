//! Credentials in exports and HTML reports.

use hookproof_integration_tests::shell::Shell;

/// Each header has a credential that contains `MARKER`.
const HEADERS: [(&str, &str); 7] = [
    ("X-Functions-Key", "MARKER"),
    ("Ocp-Apim-Subscription-Key", "MARKER"),
    ("verif-hash", "MARKER"),
    ("x-webhook-signature", "MARKER"),
    ("x-callback", "https://example.com/?token=MARKER"),
    ("user-agent", "agent (+https://user:MARKER@example.com)"),
    ("content-type", "application/json; token=MARKER"),
];

#[tokio::test]
async fn export_shows_only_harmless_headers() {
    let shell = Shell::with_daemons().await;
    let url = shell.capture_stdout("inbox create").await;
    let target = format!("{url}?MARKER&name=MARKER");
    let headers = HEADERS.map(|(name, value)| format!("--header={name}:{value}"));
    let mut arguments = vec!["send", &target, "-d", "{}", "--event-id", "evt_1", "--wait"];
    arguments.extend(headers.iter().map(String::as_str));
    shell.run_arguments(&arguments).await.assert_exit_code(0);

    let export = shell.capture_stdout(&format!("inbox export {url}")).await;
    assert!(!export.contains("MARKER"), "{export}");
    assert!(export.contains(r#"{"name":"x-event-id","value":"evt_1"}"#), "{export}");
    let unmasked = shell.capture_stdout(&format!("inbox export {url} --unmasked")).await;
    assert!(HEADERS.iter().all(|(_, value)| unmasked.contains(value)), "{unmasked}");
}

#[tokio::test]
async fn html_report_shows_only_harmless_headers() {
    let shell = Shell::with_daemons().await;
    let url = shell.capture_stdout("inbox create").await;
    let headers = HEADERS.map(|(name, value)| format!("{name} = '{value}'")).join(", ");
    let drill = format!(
        "url = '{url}'\n[signing]\nscheme = 'stripe'\nsecrets = ['MARKER']\n[[events]]\n\
         body = '{{\"id\":\"{{{{event_id}}}}\"}}'\nheaders = {{ {headers} }}\n"
    );
    shell.write_file("drill.toml", drill);
    let output = shell.run_line("drill drill.toml --only accepts-valid --html report.html").await;
    let report = shell.read_file("report.html");
    assert!(report.contains("verif-hash") && !report.contains("MARKER"), "{output:?}\n{report}");
}
