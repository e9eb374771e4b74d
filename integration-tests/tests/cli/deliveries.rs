//! The commands that send, inspect and change deliveries.

use hookproof_integration_tests::{
    Process, ReservedPort, build_sender_command, shell::Shell, with_timeout,
};
use serde_json::{Value, json};

const SHORT_POLICY_FLAGS: &str = "--max-attempts 2 --base-delay 10ms";

#[tokio::test]
async fn dead_letter_is_listed_replayed_and_purged() {
    let shell = Shell::with_daemons().await;
    let url = shell.capture_stdout("inbox create 500 500 200").await;
    let output = shell
        .run_line(&format!(
            "send {url} -d {{}} {SHORT_POLICY_FLAGS} --label team=a --wait --format json"
        ))
        .await;
    let id = output.assert_exit_code(1).parse_json()["id"].as_str().unwrap().to_owned();

    assert!(shell.capture_stdout("list --state dead-lettered --label team=a").await.contains(&id));
    assert_eq!(shell.capture_json("list --state delivered").await, json!({ "deliveries": [] }));
    let (_watch, mut events) = shell.stream_stdout(&format!("watch {id}"));
    events.wait_for_line("dead-lettered (exhausted) after 2 attempts").await;
    assert_eq!(
        shell.capture_stdout("replay --label team=a --operator ops --reason mended").await,
        "replayed 1 delivery"
    );
    events.wait_for_line("replayed by ops: mended").await;
    events.wait_for_line("delivered after 1 attempt").await;

    shell
        .run_line(&format!("get {id}"))
        .await
        .assert_stdout_contains("team=a")
        .assert_stdout_contains("replayed by ops")
        .assert_stdout_contains("500");
    assert_eq!(shell.capture_json(&format!("purge {id}")).await, json!({ "purged": 1 }));
    shell.run_line(&format!("get {id}")).await.assert_usage_error(&id);
}

#[tokio::test]
async fn scheduled_retry_is_hastened_or_cancelled() {
    let shell = Shell::with_daemons().await;
    let url = shell.capture_stdout("inbox create 503 200").await;
    let send = format!("send {url} -d {{}} --schedule 1h");
    let hastened = shell.capture_stdout(&send).await;
    let cancelled = shell.capture_stdout(&send).await;
    shell.capture_stdout(&format!("retry-now {hastened} --after-attempt 1")).await;
    assert!(
        shell
            .capture_stdout(&format!("watch {hastened} --until-outcome"))
            .await
            .contains("delivered after 2")
    );
    assert_eq!(shell.capture_stdout(&format!("cancel {cancelled}")).await, "cancelled 1 delivery");
    let events =
        shell.capture_stdout(&format!("watch {cancelled} --until-outcome --format json")).await;
    let last: Value = serde_json::from_str(events.lines().last().unwrap()).unwrap();
    assert_eq!(last["outcome"]["state"], "STATE_CANCELLED");
}

#[tokio::test]
async fn binary_payload_round_trips_unchanged() {
    let shell = Shell::with_daemons().await;
    let payload = b"\xef\xbb\xbf\x1b[31m\0\xff\r\n".repeat(500_000);
    shell.write_file("payload", &payload);
    let url = shell.capture_stdout("inbox create").await;
    let id = shell.capture_stdout(&format!("send {url} --data-file payload")).await;
    let output = with_timeout("get", shell.build_command(&["get", &id, "--payload"]).output())
        .await
        .unwrap();
    assert!(output.stdout == payload);
    shell
        .run_line(&format!("send {url} --data-file payload --max-payload 1MiB"))
        .await
        .assert_usage_error("--max-payload");
}

#[tokio::test]
async fn list_is_truncated_at_its_limit_and_suggests_all() {
    let shell = Shell::with_daemons().await;
    let url = shell.capture_stdout("inbox create").await;
    let request = hookproof::v1::EnqueueRequest { url, ..Default::default() };
    let batch = hookproof::v1::EnqueueBatchRequest { deliveries: vec![request; 1200] };
    let sender = hookproof::Dial::plain(shell.get_daemon_address("sender")).connect().unwrap();
    sender.sender().enqueue_batch(batch).await.unwrap();

    let truncated = shell.run_line("list --limit 3").await;
    assert_eq!((truncated.stdout.lines().count(), truncated.stderr.contains("--all")), (4, true));
    assert_eq!(
        shell.capture_json("list --all").await["deliveries"].as_array().unwrap().len(),
        1200
    );
    assert_eq!(shell.capture_stdout("list --before 1h").await, "no deliveries");
}

#[tokio::test]
async fn purge_rejects_a_missing_or_empty_filter() {
    let shell = Shell::with_daemons().await;
    shell.run_line("purge").await.assert_usage_error("say which deliveries");
    shell
        .run_arguments(&["purge", "--state", "delivered", "--event-id", ""])
        .await
        .assert_usage_error("is empty");
}

#[tokio::test]
async fn validation_error_names_the_field_and_the_fix() {
    let shell = Shell::with_daemons().await;
    let url = shell.capture_stdout("inbox create").await;
    shell
        .run_line(&format!("send {url} -d x --multiplier 0.5"))
        .await
        .assert_usage_error("policy.multiplier: 0.5");
    shell
        .run_line(&format!("send {url} -d x --scheme stripe"))
        .await
        .assert_usage_error("--secret");
    let verifier = shell.get_daemon_address("verifier");
    shell
        .run_line(&format!("list --sender {verifier}"))
        .await
        .assert_usage_error("is not a sender");
}

#[tokio::test]
async fn missing_token_and_unreachable_sender_are_reported() {
    let shell = Shell::new();
    shell.write_file("token", "sesame\r\n");
    let mut sender = build_sender_command(&shell.get_directory().join("store"));
    let mut sender =
        Process::start(sender.arg("--token-file").arg(shell.get_directory().join("token"))).await;
    let list = format!("list --sender {}", sender.get_address("grpc"));
    shell.run_line(&list).await.assert_usage_error("--token-file");
    shell.capture_stdout(&format!("{list} --token-file token")).await;

    let closed_port = ReservedPort::bind();
    sender.terminate().await;
    let address = closed_port.address;
    shell
        .run_line(&format!("list --sender {address}"))
        .await
        .assert_usage_error(&format!("cannot reach the sender at {address}"));
}
