//! Signing inputs that a provider's specification or SDK rejects.

use hookproof_integration_tests::{SECRET, shell::Shell};
use hookproof_proto::{Signer, signing::Message, v1};

#[tokio::test]
async fn empty_scheme_is_rejected_in_a_file_and_in_a_flag() {
    let shell = Shell::new();
    for scheme in ["", " "] {
        let contract = format!("[policy]\n[signing]\nscheme = '{scheme}'\nsecrets = ['{SECRET}']");
        shell.write_file("contract.toml", contract);
        let output = shell.run_line("plan contract.toml").await;
        output
            .assert_usage_error("line 3: signing.scheme: is empty; give one of standard-webhooks");
        let arguments = ["sign", "--scheme", scheme, "--secret", SECRET, "-d", "{}"];
        shell.run_arguments(&arguments).await.assert_usage_error("is empty");
    }
}

#[tokio::test]
async fn sign_rejects_a_standard_webhooks_id_with_a_full_stop() {
    let shell = Shell::new();
    let line = format!("sign --secret {SECRET} -d {{}} --event-id invoice.1");
    shell.run_line(&line).await.assert_usage_error("does not allow in an id");
    shell.capture_stdout(&format!("{line} --scheme github")).await;
}

#[tokio::test]
async fn verification_rejects_an_empty_id_and_accepts_a_full_stop_as_the_sdks_do() {
    let shell = Shell::new();
    let signing = v1::Signing { secrets: vec![SECRET.into()], ..Default::default() };
    for (id, expected_exit_code) in [("", 1), ("invoice.1", 0)] {
        let mut headers = http::HeaderMap::new();
        let message = Message { id, timestamp: "1000", body: b"{}" };
        Signer::new(&signing).unwrap().sign(message, &mut headers).unwrap();
        let lines =
            headers.iter().map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap()));
        shell.write_file("headers", lines.collect::<String>());
        let line =
            format!("verify-signature --secret {SECRET} --headers-file headers -d {{}} --now 1000");
        shell.run_line(&line).await.assert_exit_code(expected_exit_code);
    }
}
