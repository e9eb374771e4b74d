//! Validation errors, size limits, and slow or incomplete uploads.

use futures_util::future::join_all;
use hookproof_integration_tests::{Process, build_verifier_command, from_millis};
use hookproof_proto::v1::{self, locator::Place};
use tonic::Code;

use crate::fixture::*;

#[tokio::test]
async fn invalid_inbox_error_names_the_field_and_creates_nothing() {
    let verifier = VerifierFixture::start(&["--max-payload", "1KiB"]).await;
    let base = v1::CreateInboxRequest { name: "new".into(), ..Default::default() };
    let with_script = |script| v1::CreateInboxRequest { script, ..base.clone() };
    let with_step = |step| with_script(vec![build_status_step(200), step]);
    let with_header = |name: &str, value: &str| {
        with_step(v1::Step {
            headers: [(name.into(), value.into())].into(),
            ..build_status_step(200)
        })
    };
    let pointer = Some(v1::Locator { place: Some(Place::JsonPointer("id".into())) });
    let negative = Some(prost_types::Duration { seconds: -1, nanos: 0 });
    for (request, expected) in [
        (v1::CreateInboxRequest { name: "a/b".into(), ..base.clone() }, "name: \"a/b\""),
        (
            v1::CreateInboxRequest { event_id: pointer, ..base.clone() },
            "event_id.json_pointer: \"id\"",
        ),
        (
            v1::CreateInboxRequest { signing: Some(Default::default()), ..base.clone() },
            "signing.secrets",
        ),
        (with_step(build_status_step(99)), "script[1].status: 99"),
        (with_step(v1::Step { fault: 77, ..build_status_step(0) }), "script[1].fault: 77"),
        (with_step(v1::Step { delay: negative, ..build_status_step(0) }), "script[1].delay: -1s"),
        (with_step(v1::Step { forward: true, ..build_status_step(0) }), "no forward_url"),
        (
            with_step(v1::Step { body: vec![0; 1025].into(), ..build_status_step(0) }),
            "--max-payload",
        ),
        (with_header("x", "a\r\nb: c"), "script[1].headers"),
        (with_header("Content-Length", "5"), "FAULT_TRUNCATE"),
        (
            with_script(vec![build_status_step(200); 1001]),
            "1001 steps is over the limit of 1000; raise it with --max-steps",
        ),
    ] {
        let error = verifier.try_create_inbox(request).await.err().expect(expected);
        assert_eq!(error.code(), Code::InvalidArgument);
        assert!(error.message().contains(expected), "{error}");
    }
    let inbox = verifier.try_create_inbox(base).await.unwrap();

    let verify_request = inbox.build_verify_request("a", Some(build_declared_policy(1, 0)));
    for (request, expected) in [
        (
            v1::VerifyRequest {
                policy: Some(build_declared_policy(10_001, 0)),
                ..verify_request.clone()
            },
            "--max-attempts",
        ),
        (
            v1::VerifyRequest {
                policy: Some(build_declared_policy(0, 0)),
                ..verify_request.clone()
            },
            "policy.max_attempts: 0",
        ),
        (
            v1::VerifyRequest { expect_state: 1, ..verify_request.clone() },
            "expect_state: STATE_SCHEDULED",
        ),
        (v1::VerifyRequest { timeout: from_millis(0), ..verify_request.clone() }, "timeout: 0s"),
        (v1::VerifyRequest { inbox: "gone".into(), ..verify_request }, "no inbox \"gone\""),
    ] {
        let error = inbox.try_verify(request).await.unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
}

#[tokio::test]
async fn oversized_request_error_names_the_flag_and_consumes_no_step() {
    let verifier = VerifierFixture::start(&["--max-payload", "100"]).await;
    let inbox = verifier.create_inbox([build_status_step(201), build_status_step(500)]).await;
    let chunks = format!(
        "transfer-encoding: chunked\r\n\r\n{}",
        "32\r\n".to_owned() + &"x".repeat(50) + "\r\n"
    );
    for (request_tail, status, flag) in [
        ("content-length: 999999999999\r\n\r\n".into(), "413", "--max-payload"),
        (chunks + "33\r\n" + &"x".repeat(51) + "\r\n", "413", "--max-payload"),
        (format!("x-big: {}\r\n\r\n", "x".repeat(70_000)), "431", "--max-headers"),
    ] {
        let mut socket =
            inbox.send_raw(&format!("POST PATH HTTP/1.1\r\nx-event-id: a\r\n{request_tail}")).await;
        assert!(read_until(&mut socket, flag).await.contains(status));
    }
    assert_eq!(fetch_status(inbox.build_post("big").body("x".repeat(101))).await, 413);
    let verify_request = inbox.build_verify_request("big", Some(build_declared_policy(1, 0)));
    let verdict =
        inbox.verify(v1::VerifyRequest { quiet_period: from_millis(0), ..verify_request }).await;
    assert!(!verdict.passed && verdict.report.contains("--max-payload"), "{}", verdict.report);
    assert_eq!(fetch_status(inbox.build_post("a").body("x".repeat(100))).await, 201);
    assert_eq!(
        inbox.list_attempts("a").await.iter().map(|attempt| attempt.number).collect::<Vec<_>>(),
        [0, 0, 0, 1]
    );
}

#[tokio::test]
async fn slow_and_abandoned_uploads_are_closed_and_consume_no_step() {
    let verifier = VerifierFixture::start(&["--upload-timeout", "500ms"]).await;
    let inbox = verifier.create_inbox([build_status_step(201), build_status_step(500)]).await;
    let partial_request = "POST PATH HTTP/1.1\r\nx-event-id: a\r\ncontent-length: 100\r\n\r\nhalf";
    let mut watch = inbox.watch_events("a").await;
    drop(inbox.send_raw(partial_request).await);
    assert!(watch.wait_for_attempt().await.detail.contains("broke after 4 bytes"));
    assert!(watch.wait_for_answer().await.abandoned);

    let mut partial_body_socket = inbox.send_raw(partial_request).await;
    let mut partial_head_socket = inbox.send_raw("POST PATH HT").await;
    let mut idle_socket = inbox.send_raw("").await;
    assert!(read_until(&mut partial_body_socket, "--upload-timeout").await.contains("408"));
    assert_eq!(read_to_end(&mut partial_head_socket).await.unwrap_or_default(), "");
    assert_eq!(read_to_end(&mut idle_socket).await.unwrap_or_default(), "");
    assert_eq!(inbox.post_event("a").await, 201);
}

#[tokio::test]
async fn idle_uploads_with_a_large_content_length_block_no_other_request() {
    let verifier = VerifierFixture::start(&["--upload-timeout", "1h"]).await;
    let inbox = verifier.create_inbox([]).await;
    let idle = "POST PATH HTTP/1.1\r\nx-event-id: idle\r\ncontent-length: 33554432\r\n\r\nx";
    let _idle = join_all((0..200).map(|_| inbox.send_raw(idle))).await;
    assert_eq!(fetch_status(inbox.build_post("a").body(vec![0; 32 << 20])).await, 200);
    assert!(verifier.process.read_memory_mib("VmHWM") < 200.0);
}

#[tokio::test]
async fn connection_over_the_limit_is_rejected_with_the_flag_name() {
    let verifier = VerifierFixture::start(&["--max-connections", "1"]).await;
    let inbox = verifier.create_inbox([]).await;
    let mut first = inbox.send_raw_post("a").await;
    read_until(&mut first, "200 OK").await;
    assert!(
        read_until(&mut inbox.send_raw_post("b").await, "--max-connections").await.contains("503")
    );
}

#[tokio::test]
async fn invalid_flag_fails_startup_and_is_named_in_the_error() {
    for (flags, expected) in [
        (["--public-url", "example.com"], "--public-url"),
        (["--default-inbox", "a b"], "--default-inbox"),
        (["--max-memory", "512"], "--max-memory"),
        (["--forward-ca-file", "/missing.pem"], "/missing.pem"),
        (["--listen", "0.0.0.0:0"], "--token-file"),
    ] {
        let log = Process::capture_startup_error(build_verifier_command().args(flags)).await;
        assert!(log.contains(expected), "{log}");
    }
}
