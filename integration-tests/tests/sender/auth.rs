//! Secure defaults: tokens, TLS, and the redaction of secrets in logs and errors.

use hookproof_integration_tests::{
    Certificate, Process, Receiver, build_signing, sender::*, start_raw_receiver,
};
use hookproof_proto::v1;
use hookproof_runtime::Dial;
use tonic::Code;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::assertions::assert_rejected;

#[tokio::test]
async fn non_loopback_listener_requires_a_token() {
    let error = Process::capture_startup_error(
        Storage::new_sled().build_command().args(["--listen", "0.0.0.0:0"]),
    )
    .await;
    assert!(error.contains("--token-file"), "{error}");
}

#[tokio::test]
async fn client_needs_both_the_token_and_the_ca() {
    let certificate = Certificate::generate_for_loopback();
    let directory = tempfile::tempdir().unwrap();
    let [token, wrong_token] = ["token", "wrong"].map(|name| directory.path().join(name));
    std::fs::write(&token, "\u{feff}open-sesame\r\n").unwrap();
    std::fs::write(&wrong_token, "open-sesam").unwrap();
    let storage = Storage::new_sled();
    let mut command = storage.build_command();
    command
        .arg("--token-file")
        .arg(&token)
        .arg("--tls-cert")
        .arg(&certificate.cert)
        .arg("--tls-key")
        .arg(&certificate.key);
    let process = Process::start(&mut command).await;
    let list_deliveries = async |token_file, ca_file| {
        let dial = Dial { address: process.get_address("grpc").into(), token_file, ca_file };
        dial.connect().unwrap().sender().list_deliveries(v1::ListDeliveriesRequest::default()).await
    };
    let ca = Some(certificate.ca.clone());
    list_deliveries(Some(token.clone()), ca.clone()).await.unwrap();
    assert_rejected(
        list_deliveries(None, ca.clone()).await,
        Code::Unauthenticated,
        &["--token-file"],
    );
    assert_rejected(
        list_deliveries(Some(wrong_token), ca).await,
        Code::Unauthenticated,
        &["token"],
    );
    list_deliveries(Some(token), None).await.unwrap_err();
}

#[tokio::test]
async fn health_and_reflection_respond_and_sigterm_closes_streams() {
    let mut sender = SenderFixture::start().await;
    let transport = sender.process.connect().transport();
    for service in ["", "hookproof.v1.SenderService"] {
        let health = HealthClient::new(transport.clone())
            .check(HealthCheckRequest { service: service.into() })
            .await;
        assert_eq!(health.unwrap().into_inner().status(), ServingStatus::Serving);
    }
    let symbol = MessageRequest::FileContainingSymbol("hookproof.v1.SenderService".into());
    let requests = futures_util::stream::iter([ServerReflectionRequest {
        host: String::new(),
        message_request: Some(symbol),
    }]);
    let mut responses = ServerReflectionClient::new(transport)
        .server_reflection_info(requests)
        .await
        .unwrap()
        .into_inner();
    let response = responses.message().await.unwrap().unwrap().message_response;
    assert!(matches!(response, Some(MessageResponse::FileDescriptorResponse(_))));

    let mut watch = sender.watch_deliveries(None, "").await;
    assert!(sender.process.terminate().await.success());
    assert_rejected(watch.0.message().await, Code::Unavailable, &["shutting down"]);
}

#[tokio::test]
async fn secrets_are_redacted_from_errors_and_trace_logs() {
    const MARKER: &str = "MARKERmarker";
    let mut sender = SenderFixture::with_flags(&["--log", "trace"]).await;
    let resetting_url =
        start_raw_receiver(|socket, _| async move { socket.get_ref().set_zero_linger() }).await;
    let receiver = Receiver::with_status(500);
    let build_marked_request = |url: &str| v1::EnqueueRequest {
        url: format!("{}/{MARKER}?key={MARKER}", url.replace("://", &format!("://user:{MARKER}@"))),
        event_id: "planted".into(),
        payload: MARKER.into(),
        headers: [("authorization".into(), MARKER.into())].into(),
        signing: Some(build_signing("stripe", MARKER)),
        ..build_request(url, build_policy(1, 2))
    };
    let mut messages = Vec::new();
    for url in [&resetting_url, &receiver.url, &receiver.url.replace("http:", "https:")] {
        let delivery = sender.enqueue_and_wait(build_marked_request(url)).await;
        messages
            .extend([format!("{:?}", delivery.outcome), get_last_reply(&delivery).detail.clone()]);
        let fire_request = v1::FireRequest {
            url: build_marked_request(url).url,
            shots: vec![Default::default()],
            ..Default::default()
        };
        messages.push(format!("{:?}", sender.client.fire(fire_request).await.unwrap()));
    }
    for invalid_request in [
        build_marked_request("ftp://host"),
        build_marked_request("http://[bad"),
        v1::EnqueueRequest {
            payload: format!("{MARKER}2").into(),
            ..build_marked_request(&receiver.url)
        },
        v1::EnqueueRequest {
            signing: Some(build_signing("svix", &format!("!{MARKER}"))),
            ..build_marked_request(&receiver.url)
        },
        v1::EnqueueRequest {
            headers: [("x-key".into(), format!("{MARKER}\n"))].into(),
            ..build_marked_request(&receiver.url)
        },
    ] {
        messages.push(format!("{:?}", sender.client.enqueue(invalid_request).await.unwrap_err()));
    }
    let mut unreachable =
        Storage::Postgres(receiver.url.replace("http://", &format!("postgres://user:{MARKER}@")))
            .build_command();
    messages.push(Process::capture_startup_error(&mut unreachable).await);
    sender.process.terminate().await;
    assert!(sender.process.read_log().contains("dead-lettered"));
    for text in messages.into_iter().chain([sender.process.read_log()]) {
        assert!(!text.contains(MARKER), "{text}");
    }
}
