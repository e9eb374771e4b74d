//! Request recording, event id extraction, matching and signature checks.

use std::time::SystemTime;

use hookproof_integration_tests::{ReservedPort, build_signing};
use hookproof_proto::{
    Signer,
    signing::{Message, to_unix_seconds},
    v1::{self, SignatureCheck, locator::Place},
};
use http::HeaderMap;
use tokio::io::AsyncWriteExt;

use crate::fixture::*;

/// The base64 of `MARKER-key-0123456789`, which the redaction test searches for.
const MARKER_SECRET: &str = "whsec_TUFSS0VSLWtleS0wMTIzNDU2Nzg5";

fn sign_headers(scheme: &str, id: &str, body: &str, age_seconds: u64) -> HeaderMap {
    let timestamp = &(to_unix_seconds(SystemTime::now()) - age_seconds).to_string();
    let mut headers = HeaderMap::new();
    let message = Message { id, timestamp, body: body.as_bytes() };
    Signer::new(&build_signing(scheme, MARKER_SECRET))
        .unwrap()
        .sign(message, &mut headers)
        .unwrap();
    headers
}

async fn create_signed_inbox(verifier: &VerifierFixture, scheme: &str) -> Inbox {
    let script = vec![build_status_step(500), build_status_step(200)];
    let request = v1::CreateInboxRequest {
        signing: Some(build_signing(scheme, MARKER_SECRET)),
        script,
        ..Default::default()
    };
    verifier.try_create_inbox(request).await.unwrap()
}

async fn list_attempt_ids(inbox: &Inbox) -> Vec<(String, u32)> {
    inbox
        .list_attempts("")
        .await
        .into_iter()
        .map(|attempt| (attempt.event_id, attempt.number))
        .collect()
}

#[tokio::test]
async fn requests_of_every_framing_are_recorded_unchanged() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    for (id, version, request_tail, body) in [
        (
            "chunked",
            "1.1",
            "Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n",
            "abc",
        ),
        (
            "gzip",
            "1.1",
            "Content-Encoding: gzip\r\nContent-Length: 3\r\n\r\n\x1f\x08\x00",
            "\x1f\x08\x00",
        ),
        ("form", "1.0", "Content-Length: 9\r\n\r\na=1&b=%20", "a=1&b=%20"),
        ("empty", "1.1", "\r\n", ""),
    ] {
        let head =
            format!("PUT PATH/x?q=1 HTTP/{version}\r\nX-EVENT-ID: {id}\r\nTag: 1\r\nTag: é\r\n");
        read_until(&mut inbox.send_raw(&(head + request_tail)).await, "200 OK").await;
        let attempt = inbox.list_attempts(id).await.remove(0);
        assert_eq!((attempt.method.as_str(), &attempt.body[..]), ("PUT", body.as_bytes()));
        assert_eq!(attempt.path, format!("/inbox/{}/x?q=1", inbox.name));
        let tags = attempt.headers.iter().filter(|header| header.name == "tag");
        assert_eq!(tags.map(|header| header.value.as_str()).collect::<Vec<_>>(), ["1", "é"]);
    }

    let head =
        "POST PATH HTTP/1.1\r\nx-event-id: e\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\n";
    let mut socket = inbox.send_raw(head).await;
    read_until(&mut socket, "100 Continue").await;
    socket.write_all(b"hi").await.unwrap();
    read_until(&mut socket, "200 OK").await;
    assert_eq!(inbox.list_attempts("e").await[0].body, "hi");
}

#[tokio::test]
async fn request_is_recorded_when_the_client_closes_immediately() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    let mut watch = inbox.watch_events("").await;
    for number in 1..=50 {
        drop(inbox.send_raw_post("a").await);
        assert_eq!(watch.wait_for_attempt().await.number, number);
    }
}

#[tokio::test]
async fn request_pipelined_after_a_held_request_is_processed() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_barrier_step("gate")]).await;
    inbox.set_script("b", [build_status_step(202)]).await;
    let mut socket = inbox.send_raw_post("a").await;
    inbox.watch_events("a").await.wait_for_attempt().await;
    let second = format!("GET /inbox/{} HTTP/1.1\r\nx-event-id: b\r\n\r\n", inbox.name);
    socket.write_all(second.as_bytes()).await.unwrap();
    inbox.release_barrier("gate").await;
    assert!(read_until(&mut socket, "202 Accepted").await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn each_locator_extracts_the_event_id_and_a_request_without_one_is_rejected() {
    let verifier = VerifierFixture::start(&[]).await;
    let body = r#"{"skip":[{"a/b":0}],"data":[{},{"a/b":1152921506151679042}]}"#;
    for (location, id) in [
        (Place::Header("X-Delivery".into()), "d1"),
        (Place::JsonPointer("/data/1/a~1b".into()), "1152921506151679042"),
        (Place::BodyHash(true), "07a0620daedc04a2a2a54ada624545383847faddb13b5840dd94ad4eb4fde922"),
    ] {
        let event_id = Some(v1::Locator { place: Some(location) });
        let inbox = verifier
            .try_create_inbox(v1::CreateInboxRequest { event_id, ..Default::default() })
            .await
            .unwrap();
        for ignored_id in ["one", "two"] {
            assert_eq!(
                fetch_status(inbox.build_post(ignored_id).header("x-delivery", "d1").body(body))
                    .await,
                200
            );
        }
        assert_eq!(list_attempt_ids(&inbox).await, [(id.into(), 1), (id.into(), 2)]);
    }

    let event_id = Some(v1::Locator { place: Some(Place::Header("x-event-id".into())) });
    let request = v1::CreateInboxRequest { event_id, ..Default::default() };
    let inbox = verifier.try_create_inbox(request).await.unwrap();
    assert_eq!(fetch_status(inbox.http.post(&inbox.url).header("webhook-id", "a")).await, 400);
    assert_eq!(list_attempt_ids(&inbox).await, [(String::new(), 0)]);
    assert!(inbox.list_attempts("").await[0].detail.contains("x-event-id"));
}

#[tokio::test]
async fn default_event_id_comes_from_the_scheme_except_for_hookproofs_sender() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = create_signed_inbox(&verifier, "stripe").await;
    for (body, (name, value)) in [
        (r#"{"id":"body"}"#, ("user-agent", "Stripe/1.0")),
        ("{}", ("user-agent", "Stripe/1.0")),
        (r#"{"id":"body"}"#, ("x-attempt", "1")),
    ] {
        let request = inbox.build_post("header").header(name, value);
        fetch_status(request.headers(sign_headers("stripe", "", body, 0)).body(body)).await;
    }
    assert_eq!(
        list_attempt_ids(&inbox).await,
        [("body".into(), 1), ("header".into(), 1), ("header".into(), 2)]
    );

    let inbox = create_signed_inbox(&verifier, "svix").await;
    fetch_status(inbox.build_post("header").headers(sign_headers("svix", "msg_1", "{}", 0))).await;
    assert_eq!(list_attempt_ids(&inbox).await, [("msg_1".into(), 1)]);
}

#[tokio::test]
async fn invalid_signature_gets_401_consumes_no_step_and_is_diagnosed() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = create_signed_inbox(&verifier, "standard-webhooks").await;
    let post = |age_seconds| {
        inbox.build_post("a").headers(sign_headers("standard-webhooks", "a", "{}", age_seconds))
    };
    let malformed = [("webhook-signature".parse().unwrap(), "nonsense".parse().unwrap())];
    let malformed = post(0).headers(malformed.into_iter().collect());
    for forged in [post(0).body("{}\n"), post(3600), malformed, inbox.build_post("a")] {
        assert_eq!(fetch_status(forged).await, 401);
    }
    assert_eq!(fetch_status(post(0)).await, 500);
    use SignatureCheck::*;
    let checks: Vec<_> = inbox
        .list_attempts("a")
        .await
        .iter()
        .map(|attempt| (attempt.signature(), attempt.number))
        .collect();
    assert_eq!(
        checks,
        [(Mismatch, 0), (OutsideTolerance, 0), (Malformed, 0), (Missing, 0), (Valid, 1)]
    );

    let verdict =
        inbox.verify(inbox.build_verify_request("", Some(build_declared_policy(5, 0)))).await;
    assert!(list_rules(&verdict).contains(&"signature-invalid"), "{}", verdict.report);
    assert!(verdict.report.contains("a trailing newline was added"), "{}", verdict.report);
}

#[tokio::test]
async fn unmatched_requests_get_200_consume_no_step_and_are_not_evaluated() {
    let verifier = VerifierFixture::start(&[]).await;
    let r#match = [("/type".into(), "paid".into()), ("/live".into(), "true".into())].into();
    let request = v1::CreateInboxRequest {
        r#match,
        script: vec![build_status_step(400)],
        ..Default::default()
    };
    let inbox = verifier.try_create_inbox(request).await.unwrap();
    for (id, body, expected) in [
        ("other", r#"{"type":"created","live":true}"#, 200),
        ("matching", r#"{"type":"paid","live":true}"#, 400),
        ("matching", "not JSON", 200),
    ] {
        assert_eq!(fetch_status(inbox.build_post(id).body(body)).await, expected);
    }
    let verify_request = v1::VerifyRequest {
        quiet_period: Some(Default::default()),
        ..inbox.build_verify_request("", Some(build_declared_policy(3, 0)))
    };
    let verdict = inbox.verify(verify_request).await;
    assert!(verdict.passed, "{}", verdict.report);
    assert_eq!((verdict.event_id.as_str(), verdict.attempts.len()), ("matching", 1));
}

#[tokio::test]
async fn secrets_payloads_and_paths_are_redacted_from_logs_errors_and_reports() {
    let mut verifier = VerifierFixture::start(&["--log", "trace"]).await;
    let closed_port = ReservedPort::bind();
    let request = v1::CreateInboxRequest {
        signing: Some(build_signing("stripe", MARKER_SECRET)),
        forward_url: format!("http://user:MARKER@{}/MARKER?key=MARKER", closed_port.address),
        script: vec![v1::Step { forward: true, ..Default::default() }],
        ..Default::default()
    };
    let mut inbox = verifier.try_create_inbox(request.clone()).await.unwrap();
    inbox.url += "/MARKER?key=MARKER";
    for (body, expected) in [("MARKER one", 502), ("MARKER two", 401)] {
        let post = inbox.build_post("a").header("authorization", "MARKER").body(body);
        assert_eq!(
            fetch_status(post.headers(sign_headers("stripe", "", "MARKER one", 0))).await,
            expected
        );
    }
    let report = inbox
        .verify(inbox.build_verify_request("a", Some(build_declared_policy(2, 0))))
        .await
        .report;
    assert!(report.contains("forwarding failed"), "{report}");
    let invalid_request =
        v1::CreateInboxRequest { forward_url: "ftp://x/MARKER".into(), ..request };
    let error = verifier.try_create_inbox(invalid_request).await.err().unwrap().to_string();
    verifier.process.terminate().await;
    assert!(verifier.process.read_log().contains("received a request"));
    for text in [report, error, verifier.process.read_log()] {
        assert!(!text.contains("MARKER") && !text.contains("TUFSS0VS"), "{text}");
    }
}
