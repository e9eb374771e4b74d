//! `hookproof sign` and `hookproof verify-signature`.

use hookproof_integration_tests::shell::Shell;
use hookproof_proto::signing::SCHEMES;

#[tokio::test]
async fn signature_matches_githubs_documented_example() {
    let arguments = [
        "sign",
        "--scheme",
        "github",
        "--secret",
        "It's a Secret to Everybody",
        "-d",
        "Hello, World!",
    ];
    let digest = "757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17";
    Shell::new()
        .run_arguments(&arguments)
        .await
        .assert_stdout_contains(&format!("x-hub-signature-256: sha256={digest}\n"));
}

#[tokio::test]
async fn custom_hash_matches_the_vectors_of_rfc_2202_and_rfc_4231() {
    let shell = Shell::new();
    shell.write_file("body", "what do ya want for nothing?");
    let command = "sign --scheme custom --secret Jefe --signature-header x-mac \
                   --signature-format {hex} --signed-content {body} --data-file body --hash";
    for (hash, expected_prefix) in [
        ("SHA-1", "effcdf6ae5eb2fa2d27416d5f184df9c259a7c79\n"),
        ("sha512", "164b7a7bfcf819e2e395fbe73b56e0a387bd6422"),
    ] {
        shell
            .run_line(&format!("{command} {hash}"))
            .await
            .assert_stdout_contains(&format!("x-mac: {expected_prefix}"));
    }
    shell.run_line(&format!("{command} md5")).await.assert_usage_error("not one of sha1, sha256");
}

#[tokio::test]
async fn sign_output_verifies_in_every_scheme_only_for_the_signed_body() {
    let shell = Shell::new();
    shell.write_file("secret", "whsec_c2VjcmV0\n");
    // test_signature_schemes.py has the schemes from twilio on, which need other arguments.
    for scheme in SCHEMES.into_iter().take_while(|name| *name != "twilio").chain(["custom"]) {
        let custom = "--signature-header x-mac --signature-format {hex} --signed-content {body}";
        let signing = format!(
            "--scheme {scheme} --secret-file secret {}",
            if scheme == "custom" { custom } else { "" }
        );
        let headers =
            shell.capture_stdout(&format!("sign {signing} -d body --timestamp 1700000000")).await;
        shell.write_file(
            "headers",
            format!("\u{feff}POST / HTTP/1.1\r\n{}\r\n", headers.replace('\n', "\r\n")),
        );
        let verify = format!("verify-signature {signing} --headers-file headers --now 1700000001");
        assert_eq!(shell.capture_stdout(&format!("{verify} -d body")).await, "valid");
        shell
            .run_line(&format!("{verify} -d other"))
            .await
            .assert_exit_code(1)
            .assert_stdout_contains("does not match");
    }
}

#[tokio::test]
async fn mismatch_reports_its_likely_cause() {
    let shell = Shell::new();
    let signing = "--scheme stripe --secret whsec_c2VjcmV0";
    let body = r#"{"a":1}"#;
    for (signed_with, received, cause) in [
        (signing, "{\"a\":1}\n", "trailing newline"),
        (signing, r#"{"a": 1}"#, "re-serialised"),
        ("--scheme stripe --secret secret", body, "was decoded"),
        (&format!("{signing} --timestamp 1700000000000"), body, "milliseconds"),
        (&format!("{signing} --timestamp 1700000000"), body, "--now"),
        ("--scheme github --secret secret", body, "try the scheme \"github\""),
    ] {
        shell.write_file(
            "headers",
            shell.capture_stdout(&format!("sign {signed_with} -d {body}")).await,
        );
        shell.write_file("body", received);
        let verify = format!("verify-signature {signing} --headers-file headers --data-file body");
        shell.run_line(&verify).await.assert_exit_code(1).assert_stdout_contains(cause);
    }
}
