//! The `hookproof inbox` commands.

use hookproof_integration_tests::shell::Shell;

const SIGNING: &str = "--scheme stripe --secret whsec_example";

#[tokio::test]
async fn watch_streams_live_events_and_release_opens_the_barrier() {
    let shell = Shell::with_daemons().await;
    let url = shell.capture_stdout("inbox create --name orders 202:barrier=gate").await;
    let (_watch, mut events) = shell.stream_stdout("watch --inbox orders");
    shell.capture_stdout(&format!("send {url}/deep?token=hunter2 -d {{}} --event-id evt_1")).await;
    let arrival = events.wait_for_line("evt_1  attempt 1: POST").await;
    assert!(arrival.contains("/deep, 2 bytes"), "{arrival}");
    assert_eq!(shell.capture_stdout("inbox release orders gate").await, "released 1 request");
    events.wait_for_line("answered 202").await;
    events.wait_for_line("delivered after 1 attempt").await;

    assert_eq!(
        shell.capture_json(&format!("inbox attempts {url}")).await["attempts"][0]["event_id"],
        "evt_1"
    );
    shell.capture_stdout("inbox delete orders").await;
    shell.run_line("inbox attempts orders").await.assert_usage_error("orders");
}

#[tokio::test]
async fn verify_exit_code_reflects_the_verdict() {
    let shell = Shell::with_daemons().await;
    shell.write_file("kept.toml", "[policy]\nschedule = ['50ms']\n[timing]\nlate = '1m'");
    let url = shell.capture_stdout("inbox create 500,200").await;
    shell.capture_stdout(&format!("send {url} -d {{}} --contract kept.toml --wait")).await;
    shell.capture_stdout(&format!("inbox verify {url} --contract kept.toml")).await;
    shell
        .run_line(&format!("inbox verify {url} --schedule 1h"))
        .await
        .assert_exit_code(1)
        .assert_stdout_contains("early");
}

#[tokio::test]
async fn export_writes_har_with_masked_credentials() {
    let shell = Shell::with_daemons().await;
    let url = shell.capture_stdout("inbox create 201").await;
    shell.write_file("binary", [0xff, 0]);
    shell
        .capture_stdout(&format!(
            "send {url}?key=hunter2 --data-file binary -H Authorization:hunter2 --wait"
        ))
        .await;

    let masked = shell.run_line(&format!("inbox export {url}")).await.assert_exit_code(0);
    let entry = &masked.parse_json()["log"]["entries"][0];
    assert_eq!(entry["request"]["url"], url);
    assert_eq!(entry["request"]["postData"]["text"], "/wA=");
    assert_eq!(entry["response"]["status"], 201);
    assert!(!masked.stdout.contains("hunter2"));
    assert_eq!(
        shell
            .capture_stdout(&format!("inbox export {url} --unmasked"))
            .await
            .matches("hunter2")
            .count(),
        3
    );
}

#[tokio::test]
async fn resend_sends_the_recorded_request_unchanged_or_with_a_new_signature() {
    let shell = Shell::with_daemons().await;
    let recorder = shell.capture_stdout("inbox create").await;
    shell.capture_stdout(&format!(r#"send {recorder} -d {{"id":"evt_1"}} {SIGNING} --wait"#)).await;

    let same_secret = shell.capture_stdout(&format!("inbox create {SIGNING}")).await;
    shell
        .run_line(&format!("inbox resend {recorder} --to {same_secret}"))
        .await
        .assert_exit_code(0)
        .assert_stdout_contains("200 OK");
    let other_secret = shell.capture_stdout(&format!("inbox create {SIGNING}2")).await;
    let resend = format!("inbox resend {recorder} --to {other_secret}");
    shell.run_line(&resend).await.assert_exit_code(1).assert_stdout_contains("401");
    shell.capture_stdout(&format!("{resend} {SIGNING}2")).await;
    shell.run_line(&format!("{resend} --attempt 2")).await.assert_usage_error("no such request");
}

#[tokio::test]
async fn list_counts_events_and_requests() {
    let shell = Shell::with_daemons().await;
    assert_eq!(shell.capture_stdout("inbox list").await, "no inboxes");
    let url = shell.capture_stdout("inbox create --name orders 500 200").await;
    shell.capture_stdout("inbox create --name empty").await;
    shell.capture_stdout(&format!("send {url} -d {{}} --schedule 1ms --wait")).await;
    let inboxes = &shell.capture_json("inbox list").await["inboxes"];
    assert_eq!((&inboxes[0]["name"], &inboxes[1]["url"]), (&"empty".into(), &url.into()));
    assert_eq!([&inboxes[1]["event_count"], &inboxes[1]["request_count"]], ["1", "2"]);
}

#[tokio::test]
async fn watch_and_attempts_show_masked_headers_and_the_escaped_body() {
    let shell = Shell::with_daemons().await;
    let url = shell.capture_stdout("inbox create --name orders").await;
    shell.write_file("body", "first\nsecond\x1b[2J");
    let send = format!("send {url}?key=hunter2 --data-file body -H Authorization:hunter2 --wait");
    shell.capture_stdout(&send).await;
    for command in ["inbox attempts orders", "watch --inbox orders --until-outcome"] {
        let text = shell.capture_stdout(&format!("{command} --headers --body")).await;
        for expected in
            ["/orders?key=*** HTTP/1.1\n", "uthorization: ***\n", "first\n    second\\u{1b}"]
        {
            assert!(text.contains(expected), "{expected} is not in {text}");
        }
        let text = shell.capture_stdout(&format!("{command} --headers --unmasked")).await;
        assert_eq!((text.matches("hunter2").count(), text.contains("second")), (2, false));
    }
    assert!(shell.capture_stdout("inbox attempts orders").await.contains("header x-event-id"));
    shell.run_line("watch --body").await.assert_usage_error("--inbox");
}

#[tokio::test]
async fn match_and_expect_policy_exit_with_the_verdict() {
    let shell = Shell::with_daemons().await;
    let url = shell.capture_stdout("inbox create").await;
    shell.capture_stdout(&format!(r#"send {url} -d {{"a":1,"b":2}} --schedule 1h --wait"#)).await;
    shell.write_file("schema.json", r#"{"required":["a"]}"#);
    let conditions =
        r#"-H x-attempt:1 -H x-event-id --json-subset {"a":1} --json-schema schema.json"#;
    shell
        .capture_stdout(&format!("inbox match {url} {conditions} --count 1 --quiet-period 0s"))
        .await;
    shell
        .run_line(&format!(r#"inbox match {url} --json {{"a":1}} --timeout 1ms"#))
        .await
        .assert_exit_code(1)
        .assert_stdout_contains("body /b: expected nothing, got 2");

    let verify = format!("inbox verify {url} --expect-policy --max-attempts");
    shell.capture_stdout(&format!("{verify} 2")).await;
    shell
        .run_line(&format!("{verify} 3"))
        .await
        .assert_exit_code(1)
        .assert_stdout_contains("policy-mismatch");
}
