//! The gRPC protocol as both daemons serve it: other protocols, compression, deadlines, health and
//! reflection.

use std::collections::HashSet;

use bytes::{BufMut, Bytes};
use futures_util::stream;
use hookproof_integration_tests::{Receiver, sender::*, with_timeout};
use hookproof_proto::{limits::MIB, v1};
use hookproof_runtime::tls;
use http::{HeaderMap, Method, Version};
use http_body_util::BodyExt;
use prost::{Message, Name};
use prost_types::FileDescriptorProto;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::{Code, Status, codec::CompressionEncoding::Gzip};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::assertions::{DELIVERED, assert_rejected};

/// Builds a call of the SenderService method that takes `message`. Its client enforces no deadline.
fn build_raw_call<M: Name>(
    sender: &SenderFixture,
    version: Version,
    message: &M,
) -> reqwest::Request {
    let mut body = vec![0];
    body.put_u32(message.encoded_len() as u32);
    message.encode(&mut body).unwrap();
    let (address, method) = (sender.process.get_address("grpc"), M::NAME.replace("Request", ""));
    let url = format!("http://{address}/hookproof.v1.SenderService/{method}");
    let mut request = reqwest::Request::new(Method::POST, url.parse().unwrap());
    *request.version_mut() = version;
    *request.body_mut() = Some(body.into());
    set_header(&mut request, "content-type", "application/grpc");
    request
}

fn set_header(request: &mut reqwest::Request, name: &'static str, value: &str) {
    request.headers_mut().insert(name, value.parse().unwrap());
}

/// Returns the HTTP status, and the headers together with the trailers.
async fn send_raw_call(request: reqwest::Request) -> (u16, HeaderMap) {
    let mut builder = tls::configure_http_client(tls::build_rootless_config());
    if request.version() == Version::HTTP_2 {
        builder = builder.http2_prior_knowledge();
    }
    let response = with_timeout("the response", builder.build().unwrap().execute(request)).await;
    let (mut head, body) = http::Response::from(response.unwrap()).into_parts();
    let body = with_timeout("the end of the response", body.collect()).await.unwrap();
    head.headers.extend(body.trailers().cloned().unwrap_or_default());
    (head.status.as_u16(), head.headers)
}

async fn get_call_result(request: reqwest::Request) -> Result<(), Status> {
    let status = Status::from_header_map(&send_raw_call(request).await.1).unwrap();
    if status.code() == Code::Ok { Ok(()) } else { Err(status) }
}

#[tokio::test]
async fn another_protocol_gets_an_http_error_and_executes_nothing() {
    let token_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token_file, "token").unwrap();
    let sender =
        SenderFixture::with_flags(&["--token-file", token_file.path().to_str().unwrap()]).await;
    let receiver = Receiver::with_status(200);
    let enqueue = v1::EnqueueRequest {
        event_id: "one".into(),
        ..build_request(&receiver.url, build_policy(1, 1))
    };
    for (method, version, content_type, expected_status) in [
        (Method::GET, Version::HTTP_11, "text/plain", 415),
        (Method::POST, Version::HTTP_2, "application/xml", 415),
        (Method::PUT, Version::HTTP_11, "application/json", 405),
        (Method::POST, Version::HTTP_11, "application/grpc-web+proto", 415),
        (Method::POST, Version::HTTP_2, "application/grpc-web", 415),
        (Method::POST, Version::HTTP_2, "application/grpc-web-text", 415),
        (Method::POST, Version::HTTP_2, "application/grpc+json", 415),
        (Method::PUT, Version::HTTP_2, "application/grpc", 405),
        (Method::POST, Version::HTTP_11, "application/grpc", 505),
    ] {
        for (authorization, expected_status) in [("", 401), ("Bearer token", expected_status)] {
            let mut request = build_raw_call(&sender, version, &enqueue);
            *request.method_mut() = method.clone();
            set_header(&mut request, "content-type", content_type);
            set_header(&mut request, "authorization", authorization);
            assert_eq!(send_raw_call(request).await.0, expected_status, "{content_type}");
        }
    }
    // This would conflict with the payload of any call above that had been executed.
    let other_payload = v1::EnqueueRequest { payload: "[]".into(), ..enqueue };
    let mut request = build_raw_call(&sender, Version::HTTP_2, &other_payload);
    set_header(&mut request, "content-type", "application/grpc+proto");
    set_header(&mut request, "authorization", "Bearer token");
    get_call_result(request).await.unwrap();
}

#[tokio::test]
async fn gzipped_request_is_accepted_within_the_limit_after_decompression() {
    let sender = SenderFixture::with_flags(&["--max-request", "1MiB"]).await;
    let receiver = Receiver::with_status(200);
    let mut client = sender.client.clone().send_compressed(Gzip);
    let build_payload_request = |payload: Bytes| v1::EnqueueRequest {
        payload,
        ..build_request(&receiver.url, build_policy(1, 1))
    };
    let mut incompressible = vec![0; MIB / 2];
    fastrand::Rng::with_seed(1).fill(&mut incompressible);
    for payload in [b"{}".to_vec(), vec![b'x'; MIB / 2], incompressible] {
        let response = client.enqueue(build_payload_request(payload.clone().into())).await.unwrap();
        let delivery = sender.wait_for_outcome(&response.into_inner().delivery_id).await;
        assert_eq!(get_outcome(&delivery), DELIVERED);
        assert!(receiver.list_requests().pop().unwrap().body == payload);
    }
    let result = client.enqueue(build_payload_request(vec![b'x'; MIB].into())).await;
    assert_rejected(result, Code::ResourceExhausted, &["--max-request"]);

    // A client may leave a message uncompressed, whatever its encoding header says.
    let build_encoded_call = |encoding| {
        let mut request =
            build_raw_call(&sender, Version::HTTP_2, &build_payload_request("".into()));
        set_header(&mut request, "grpc-encoding", encoding);
        request
    };
    get_call_result(build_encoded_call("gzip")).await.unwrap();
    assert_rejected(
        get_call_result(build_encoded_call("br")).await,
        Code::Unimplemented,
        &["gzip"],
    );
}

#[tokio::test]
async fn grpc_timeout_ends_a_blocking_call_and_a_stream() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(500);
    let delivery_id = sender.enqueue(build_request(&receiver.url, build_policy(HOUR_MS, 2))).await;
    let wait = v1::AwaitDeliveryRequest { delivery_id, timeout: None };
    for mut request in [
        build_raw_call(&sender, Version::HTTP_2, &wait),
        build_raw_call(&sender, Version::HTTP_2, &v1::WatchDeliveriesRequest::default()),
    ] {
        set_header(&mut request, "grpc-timeout", "100m");
        assert_rejected(get_call_result(request).await, Code::DeadlineExceeded, &["grpc-timeout"]);
    }
    let mut request =
        build_raw_call(&sender, Version::HTTP_2, &v1::ListDeliveriesRequest::default());
    set_header(&mut request, "grpc-timeout", "1H");
    get_call_result(request).await.unwrap();
}

#[tokio::test]
async fn health_watch_reports_an_unknown_service_and_the_shutdown() {
    let mut sender = SenderFixture::start().await;
    let mut client = HealthClient::new(sender.process.connect().transport());
    let build_request = |service: &str| HealthCheckRequest { service: service.into() };
    assert_rejected(client.check(build_request("other")).await, Code::NotFound, &["other"]);
    let mut known = client.watch(build_request("")).await.unwrap().into_inner();
    let mut unknown = client.watch(build_request("other")).await.unwrap().into_inner();
    assert_eq!(known.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
    assert_eq!(unknown.message().await.unwrap().unwrap().status(), ServingStatus::ServiceUnknown);

    assert!(sender.process.terminate().await.success());
    assert_eq!(known.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    for mut watch in [known, unknown] {
        assert_rejected(watch.message().await, Code::Unavailable, &["shutting down"]);
    }
}

#[tokio::test]
async fn reflection_describes_the_error_details_and_their_imports() {
    let sender = SenderFixture::start().await;
    let mut client =
        ServerReflectionClient::new(sender.process.connect().transport()).send_compressed(Gzip);
    let mut queries: Vec<_> = ["google.rpc.ErrorInfo", "google.rpc.BadRequest"]
        .map(|symbol| MessageRequest::FileContainingSymbol(symbol.into()))
        .into();
    while !queries.is_empty() {
        let query_count = queries.len();
        let requests = queries.into_iter().map(|query| ServerReflectionRequest {
            host: String::new(),
            message_request: Some(query),
        });
        let call = client.server_reflection_info(stream::iter(requests));
        let mut responses = call.await.unwrap().into_inner();
        let mut imports = HashSet::new();
        for _ in 0..query_count {
            let response = responses.message().await.unwrap().unwrap().message_response;
            let Some(MessageResponse::FileDescriptorResponse(files)) = response else {
                panic!("{response:?} has no file descriptor");
            };
            let file = FileDescriptorProto::decode(&files.file_descriptor_proto[0][..]).unwrap();
            imports.extend(file.dependency);
        }
        queries = imports.into_iter().map(MessageRequest::FileByFilename).collect();
    }
}

#[tokio::test]
async fn a_request_with_no_body_cannot_keep_its_share_of_the_memory_budget() {
    let sender = SenderFixture::start().await;
    let address = sender.process.get_address("grpc");
    for (path, expected) in [
        ("grpc.health.v1.Health/Check", "over the limit of 1024"),
        ("hookproof.v1.SenderService/Enqueue", "the upload stalled"),
    ] {
        let mut socket = TcpStream::connect(address).await.unwrap();
        let head = format!(
            "POST /{path} HTTP/1.1\r\nhost: {address}\r\ncontent-type: application/json\r\n\
             content-length: 2000\r\nconnection: close\r\n\r\n"
        );
        socket.write_all(head.as_bytes()).await.unwrap();
        let mut response = Vec::new();
        while !String::from_utf8_lossy(&response).contains(expected) {
            let length = with_timeout(expected, socket.read_buf(&mut response)).await.unwrap();
            assert_ne!(length, 0, "{}", response.escape_ascii());
        }
    }
}
