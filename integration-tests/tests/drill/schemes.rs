//! Every signature scheme, against a receiver that verifies it and one that does not.

use std::fs;

use futures_util::{StreamExt, stream};
use hookproof_proto::{signing::SCHEMES, v1};
use hookproof_runtime::tls;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};

use crate::{fixture::*, receiver::Style};

const HOOK_CHECKS: [&str; 3] = ["late-completion", "retry-after-failure", "crash-recovery"];
const TIMESTAMP_CHECKS: [&str; 4] =
    ["stale-timestamp", "future-timestamp", "bad-timestamp", "clock-skew"];
const FORGERY_CHECKS: [&str; 5] =
    ["tampered-body", "wrong-secret", "missing-signature", "malformed-signature", "rotation"];
const REPEAT_CHECKS: &str = "duplicate,unsigned-id,lost-response,ordering";
const UNSIGNED_BODY_SCHEMES: [&str; 5] = ["mailgun", "gitlab", "basic", "bearer", "none"];

/// Runs `test` for three schemes at a time, because a drill mostly waits.
async fn test_provider_schemes(test: impl AsyncFn(&'static str)) {
    let schemes = SCHEMES.into_iter().filter(|scheme| *scheme != "custom");
    stream::iter(schemes).for_each_concurrent(3, |scheme| test(scheme)).await;
}

#[tokio::test]
async fn correct_receiver_passes_every_check_that_its_scheme_supports() {
    test_provider_schemes(async |scheme| {
        let output = DrillFixture::with_scheme(scheme, &[])
            .await
            .run_drill(&[CREATED, UPDATED, PROBE])
            .await;
        output.assert_no_failure_or_warning();
        let unsupported_checks = match scheme {
            "github" | "shopify" | "twilio" => TIMESTAMP_CHECKS.to_vec(),
            "mailgun" => vec!["tampered-body", "unsigned-id"],
            "gitlab" | "basic" | "bearer" => {
                [&["tampered-body"][..], &TIMESTAMP_CHECKS, &["unsigned-id"]].concat()
            }
            "none" => {
                [&FORGERY_CHECKS[..4], &TIMESTAMP_CHECKS, &["rotation", "unsigned-id"]].concat()
            }
            _ => vec!["unsigned-id"],
        };
        assert_eq!(
            output.list_checks_with_status("skipped"),
            [&unsupported_checks[..], &HOOK_CHECKS, &["late-redelivery"]].concat(),
            "{scheme}"
        );
    })
    .await;
}

#[tokio::test]
async fn receiver_without_verification_fails_every_forgery_check_in_every_scheme() {
    test_provider_schemes(async |scheme| {
        let checks = match scheme {
            "none" => return,
            _ if UNSIGNED_BODY_SCHEMES.contains(&scheme) => &FORGERY_CHECKS[1..],
            _ => &FORGERY_CHECKS,
        };
        let fixture = DrillFixture::with_scheme(scheme, &[Style::NoSignatureCheck]).await;
        // Without `--require`, the other checks are reported as following from the first.
        let names = checks.join(",");
        let flags = ["--format=json", "--only", &names, "--require", &names];
        let output = fixture.run_drill_with_flags(&[CREATED, PROBE], &flags).await;
        assert_eq!(output.exit_code, 1);
        let status = if matches!(scheme, "paddle" | "mailgun") { 200 } else { 204 };
        for check in checks {
            output.assert_check(
                check,
                "failed",
                &["expected: 4xx", &format!("{status}, and then /emails = 1")],
            );
        }
        output.assert_check("rotation", "failed", &["retired_secrets[0]"]);
    })
    .await;
}

#[tokio::test]
async fn ed25519_and_custom_schemes_are_supported() {
    let private_keys = vec![format!("whsk_{}=", "B".repeat(42) + "A")];
    let scheme = "standard-webhooks".into();
    let signing = v1::Signing { scheme, secrets: private_keys, ..Default::default() };
    let output = DrillFixture::with_signing(signing, &[]).await.run_drill(&[CREATED, PROBE]).await;
    output.assert_no_failure_or_warning();
    output.assert_check("wrong-secret", "passed", &[]);

    let custom = v1::CustomScheme {
        signature_header: "x-test-signature".into(),
        signature_format: "{hex}".into(),
        signed_content: "{body}".into(),
        ..Default::default()
    };
    let scheme = "custom".into();
    let secrets = vec!["plain".into()];
    let signing = v1::Signing { scheme, secrets, custom: Some(custom), tolerance: None };
    let custom_section = "custom = { signature_header = 'x-test-signature', \
        signature_format = '{hex}', signed_content = '{body}' }";
    let output = DrillFixture::with_signing(signing, &[])
        .await
        .run_drill(&[custom_section, CREATED, PROBE])
        .await;
    output.assert_no_failure_or_warning();
    output.assert_check("malformed-signature", "passed", &[]);
}

#[tokio::test]
async fn future_timestamp_only_warns_if_the_providers_sdk_accepts_it() {
    for (scheme, status, exit_code) in [("stripe", "warned", 0), ("standard-webhooks", "failed", 1)]
    {
        let fixture = DrillFixture::with_scheme(scheme, &[Style::AcceptsFuture]).await;
        let output = fixture.run_checks(&[CREATED, PROBE], "future-timestamp").await;
        output.assert_check("future-timestamp", status, &["10m ahead"]);
        assert_eq!(output.exit_code, exit_code);
    }
}

#[tokio::test]
async fn trusting_an_unsigned_id_header_fails_in_every_scheme() {
    for scheme in ["github", "stripe", "svix"] {
        let fixture = DrillFixture::with_scheme(scheme, &[Style::TrustsIdHeader]).await;
        let output = fixture.run_checks(&[CREATED, UPDATED, PROBE], REPEAT_CHECKS).await;
        assert_eq!(output.list_checks_with_status("failed"), ["unsigned-id"], "{scheme}");
    }
}

#[tokio::test]
async fn https_receiver_requires_a_trusted_certificate() {
    let mut fixture = DrillFixture::new(&[]).await;
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    fs::write(fixture.resolve_path("ca.pem"), issued.cert.pem()).unwrap();
    let acceptor =
        tls::build_acceptor(vec![issued.cert.into()], issued.signing_key.into()).unwrap();
    let tls_listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let upstream =
        std::mem::replace(&mut fixture.address, tls_listener.local_addr().unwrap().to_string());
    tokio::spawn(async move {
        while let Ok((stream, _)) = tls_listener.accept().await {
            let tls_stream = acceptor.accept(stream);
            let upstream = TcpStream::connect(upstream.clone());
            tokio::spawn(async {
                copy_bidirectional(&mut tls_stream.await?, &mut upstream.await?).await
            });
        }
    });
    fixture.preamble = fixture.preamble.replace("http:", "https:");
    fixture.run_drill(&[CREATED]).await.assert_usage_error("certificate");
    fixture.preamble.insert_str(0, "ca_file = 'ca.pem'\n");
    let output = fixture.run_drill(&[CREATED, UPDATED, &PROBE.replace("http:", "https:")]).await;
    output.assert_no_failure_or_warning();
    output.assert_check("concurrent-duplicate", "passed", &[]);
}
