//! Faults and forwarding, on HTTP/1.1, HTTP/2 and TLS.

use std::io::ErrorKind;

use hookproof_integration_tests::{Certificate, with_timeout};
use hookproof_proto::v1::{self, Fault};
use hookproof_runtime::tls;
use tokio::io::AsyncReadExt;

use crate::fixture::*;

#[tokio::test]
async fn each_fault_has_its_documented_effect_on_the_socket() {
    let verifier = VerifierFixture::start(&[]).await;
    let send_post = async |fault| {
        verifier.create_inbox([build_fault_step(fault)]).await.send_raw_post("a").await
    };
    let reset = read_to_end(&mut send_post(Fault::Reset).await).await;
    assert_eq!(reset.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(read_to_end(&mut send_post(Fault::Close).await).await.unwrap(), "");
    let garbage = read_to_end(&mut send_post(Fault::Garbage).await).await.unwrap();
    assert!(!garbage.is_empty() && !garbage.starts_with("HTTP"));
    let truncated = read_to_end(&mut send_post(Fault::Truncate).await).await.unwrap();
    assert!(truncated.starts_with("HTTP/1.1 200") && truncated.contains("content-length: 100"));
    assert!(truncated.ends_with("\r\n\r\n{"), "{truncated}");
    read_until(&mut send_post(Fault::Drip).await, "1\r\n \r\n1\r\n \r\n").await;
    let mut flood = vec![0; 20 << 20];
    with_timeout("the flood", send_post(Fault::Flood).await.read_exact(&mut flood)).await.unwrap();
}

#[tokio::test]
async fn each_fault_fails_the_client_and_is_recorded_on_every_protocol() {
    let directory = tempfile::tempdir().unwrap();
    let ca = directory.path().join("ca.pem");
    let http_verifier = VerifierFixture::start(&[]).await;
    let https_verifier =
        VerifierFixture::start(&["--http-tls-self-signed", ca.to_str().unwrap()]).await;
    for (verifier, http2) in [
        (&http_verifier, false),
        (&http_verifier, true),
        (&https_verifier, false),
        (&https_verifier, true),
    ] {
        let mut config = tls::load_client_config(Some(&ca)).unwrap();
        config.alpn_protocols = vec![if http2 { "h2".into() } else { "http/1.1".into() }];
        use Fault::*;
        for fault in [Unspecified, Reset, Close, Garbage, Hang, Truncate, Drip, Flood, Stall] {
            let case = format!("{fault:?}, HTTP/2: {http2}");
            let mut inbox =
                verifier.create_inbox([v1::Step { status: 503, ..build_fault_step(fault) }]).await;
            let client = tls::configure_http_client(config.clone());
            inbox.http =
                if http2 { client.http2_prior_knowledge() } else { client }.build().unwrap();
            let mut watch = inbox.watch_events("a").await;
            let response = tokio::select! {
                response = inbox.build_post("a").send() => response.ok(),
                _ = watch.wait_for_attempt(), if fault == Hang => None,
            };
            let has_no_response_head = matches!(fault, Reset | Close | Garbage | Hang);
            assert_eq!(response.is_none(), has_no_response_head, "{case}");
            if let Some(response) = response {
                assert_eq!(response.status(), 503);
                assert_eq!(response.version() == http::Version::HTTP_2, http2);
                if !matches!(fault, Drip | Flood | Stall) {
                    assert_eq!(response.bytes().await.is_err(), fault == Truncate, "{case}");
                }
            }
            let answer = watch.wait_for_answer().await;
            assert_eq!(
                (answer.fault(), answer.status),
                (fault, if has_no_response_head { 0 } else { 503 }),
                "{case}"
            );
            assert_eq!(answer.abandoned, matches!(fault, Hang | Drip | Flood | Stall), "{case}");
        }
    }
}

#[tokio::test]
async fn http2_reset_does_not_affect_other_streams() {
    let verifier = VerifierFixture::start(&[]).await;
    let mut inbox = verifier.create_inbox([build_barrier_step("gate")]).await;
    inbox.http = configure_http_client().http2_prior_knowledge().build().unwrap();
    inbox.set_script("reset", [build_fault_step(Fault::Reset)]).await;
    let unaffected_request = tokio::spawn(fetch_status(inbox.build_post("unaffected")));
    inbox.watch_events("unaffected").await.wait_for_attempt().await;
    assert!(inbox.build_post("reset").send().await.is_err());
    inbox.release_barrier("gate").await;
    assert_eq!(unaffected_request.await.unwrap(), 200);
}

#[tokio::test]
async fn webhook_port_serves_the_configured_certificate() {
    let Certificate { ca, cert, key, .. } = &Certificate::generate_for_loopback();
    let flags =
        ["--http-tls-cert", cert.to_str().unwrap(), "--http-tls-key", key.to_str().unwrap()];
    let verifier = VerifierFixture::start(&flags).await;
    let mut inbox = verifier.create_inbox([]).await;
    assert!(inbox.url.starts_with("https://") && inbox.build_post("a").send().await.is_err());
    inbox.http =
        tls::configure_http_client(tls::load_client_config(Some(ca)).unwrap()).build().unwrap();
    assert_eq!(inbox.post_event("a").await, 200);
}

#[tokio::test]
async fn forwarding_preserves_the_request_and_a_fault_affects_only_the_response() {
    let verifier = VerifierFixture::start(&[]).await;
    let headers = [("x-order".into(), "7".into())].into();
    let receiver = verifier
        .create_inbox([v1::Step { headers, body: "done".into(), ..build_status_step(201) }])
        .await;
    let forward = |step| v1::Step { forward: true, ..step };
    let script = [build_fault_step(Fault::Reset), build_status_step(500), build_status_step(0)]
        .map(forward)
        .into();
    let request =
        v1::CreateInboxRequest { script, forward_url: receiver.url.clone(), ..Default::default() };
    let inbox = verifier.try_create_inbox(request).await.unwrap();
    let send_post =
        || inbox.build_post("a").header("x-signature", "sig").body(r#"{"b":1.0, "a":1}"#).send();

    assert!(send_post().await.is_err());
    assert_eq!(send_post().await.unwrap().status(), 500);
    let response = send_post().await.unwrap();
    assert_eq!((response.status().as_u16(), &response.headers()["x-order"]), (201, &7.into()));
    assert_eq!(response.text().await.unwrap(), "done");

    let sent = inbox.list_attempts("a").await;
    let received = receiver.list_attempts("a").await;
    assert_eq!(received.len(), 3);
    for (mut sent, mut received) in sent.into_iter().zip(received) {
        assert_eq!(sent.answer.unwrap().forwarded_status, 201);
        sent.headers.sort_by_key(|header| header.name.clone());
        received.headers.sort_by_key(|header| header.name.clone());
        assert_eq!((sent.headers, sent.body), (received.headers, received.body));
    }
}
