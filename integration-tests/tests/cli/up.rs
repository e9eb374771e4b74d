//! `hookproof up` and `hookproof completions`.

use std::process::Stdio;

use hookproof_integration_tests::{
    Process, send_signal,
    shell::{CommandOutput, Shell, StdoutLines},
    with_timeout,
};
use rustix::process::Signal;

#[tokio::test]
async fn up_prints_its_addresses_and_removes_its_temp_files() {
    for signal in [Signal::TERM, Signal::INT, Signal::HUP] {
        let mut shell = Shell::with_daemons().await;
        assert_eq!(shell.capture_stdout("list").await, "no deliveries");
        let mut up = shell.daemons.take().unwrap();
        assert!(
            shell.count_temp_files() == 1
                && up.get_address("page").starts_with("http://127.0.0.1:")
        );
        assert_ne!(up.get_address("http"), up.get_address("verifier"));
        up.send_signal(signal);
        assert!(up.wait_for_exit().await.success());
        assert_eq!((shell.count_temp_files(), up.read_log()), (0, String::new()));
    }
}

#[tokio::test]
async fn up_exits_on_stdin_eof_only_with_until_stdin_closes() {
    let shell = Shell::new();
    let (mut child, mut output) = StdoutLines::spawn_command(
        shell.build_command(&["up", "--until-stdin-closes"]).stdin(Stdio::piped()),
    );
    output.wait_for_line("sender").await;
    drop(child.stdin.take());
    assert!(with_timeout("`up` to exit", child.wait()).await.unwrap().success());
    assert_eq!(shell.count_temp_files(), 0);

    let up = Process::start(&mut shell.build_command(&["up"])).await;
    shell.capture_stdout(&format!("list --sender {}", up.get_address("sender"))).await;
}

#[tokio::test]
async fn wrapped_command_gets_daemons_and_its_exit_code_is_propagated() {
    let shell = Shell::new();
    let script = r#""$HOOKPROOF" send "$("$HOOKPROOF" inbox create)" -d {} --wait && exit 7"#;
    shell
        .run_arguments(&["up", "--", "sh", "-c", script])
        .await
        .assert_exit_code(7)
        .assert_stdout_contains("delivered after 1 attempt");
    shell.run_arguments(&["up", "--", "sh", "-c", "kill -KILL $$"]).await.assert_exit_code(137);
    assert!(
        shell
            .run_line("up -- no-such-program")
            .await
            .assert_exit_code(127)
            .stderr
            .contains("no-such-program")
    );
    assert_eq!(shell.count_temp_files(), 0);
}

#[tokio::test]
async fn signal_is_forwarded_to_the_wrapped_command() {
    let shell = Shell::new();
    let script = "trap 'exit 9' TERM; echo started; for i in $(seq 1200); do sleep 0.1; done";
    let (mut child, mut output) =
        StdoutLines::spawn_command(&mut shell.build_command(&["up", "--", "sh", "-c", script]));
    output.wait_for_line("started").await;
    send_signal(&child, Signal::TERM);
    assert_eq!(with_timeout("`up` to exit", child.wait()).await.unwrap().code(), Some(9));
}

#[tokio::test]
async fn wrapped_command_exports_traces_to_the_verifier_also_if_a_collector_is_set() {
    let shell = Shell::new();
    let script = r#"test "$OTEL_EXPORTER_OTLP_TRACES_ENDPOINT" = "http://$HOOKPROOF_VERIFIER""#;
    let mut up = shell.build_command(&["up", "--", "sh", "-c", script]);
    CommandOutput::from_command(&mut up).await.assert_exit_code(0);
    let collector = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", collector.local_addr().unwrap());
    up.env("OTEL_METRICS_EXPORTER", "none");
    CommandOutput::from_command(up.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint))
        .await
        .assert_exit_code(0);
}

#[tokio::test]
async fn completions_list_the_commands() {
    for name in ["bash", "zsh", "fish"] {
        assert!(
            Shell::new()
                .capture_stdout(&format!("completions {name}"))
                .await
                .contains("verify-signature")
        );
    }
}
