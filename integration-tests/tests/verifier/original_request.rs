//! Requests are recorded as they arrived, and classified by their decompressed body.

use hookproof_proto::v1::{self, locator::Place};
use tokio::io::AsyncWriteExt;

use crate::fixture::*;

/// `{"id":"evt_1","type":"paid"}` in hex, as Node's zlib module compresses it.
const COMPRESSED_BODIES: [(&str, &str); 6] = [
    (
        "gzip",
        "1f8b0800000000000003ab56ca4c51b2524a2d2b893754d2512aa92c4855b2522a48cc4c51aa0500f95b71941c000000",
    ),
    ("deflate", "789cab56ca4c51b2524a2d2b893754d2512aa92c4855b2522a48cc4c51aa05007bda08b5"),
    ("deflate", "ab56ca4c51b2524a2d2b893754d2512aa92c4855b2522a48cc4c51aa0500"),
    ("br", "8b0d807b226964223a226576745f31222c2274797065223a2270616964227d03"),
    ("zstd", "28b52ffd201ce100007b226964223a226576745f31222c2274797065223a2270616964227d"),
    (
        "deflate, BR",
        "8b1180789cab56ca4c51b2524a2d2b893754d2512aa92c4855b2522a48cc4c51aa05007bda08b503",
    ),
];
/// A million spaces, compressed with Brotli.
const EXPANDING_BODY: &str = "5b3f428f5f02241e0b04f2731e00";

#[tokio::test]
async fn event_id_and_match_are_read_from_a_compressed_body_within_the_payload_limit() {
    let verifier = VerifierFixture::start(&["--max-payload", "1KiB"]).await;
    let request = v1::CreateInboxRequest {
        script: vec![build_status_step(503)],
        event_id: Some(v1::Locator { place: Some(Place::JsonPointer("/id".into())) }),
        r#match: [("/type".into(), "paid".into())].into(),
        ..Default::default()
    };
    let inbox = verifier.try_create_inbox(request).await.unwrap();
    let post_body = |coding: &str, body: Vec<u8>| {
        fetch_status(inbox.http.post(&inbox.url).header("content-encoding", coding).body(body))
    };
    for (coding, body_hex) in COMPRESSED_BODIES {
        let body = hex::decode(body_hex).unwrap();
        assert_eq!(post_body(coding, body.clone()).await, 503, "{coding}");
        assert_eq!(inbox.list_attempts("evt_1").await.last().unwrap().body, body);
    }
    assert_eq!(post_body("gzip", br#"{"id":"plain","type":"paid"}"#.into()).await, 503);

    assert_eq!(post_body("br", hex::decode(EXPANDING_BODY).unwrap()).await, 413);
    assert_eq!(post_body("gzip", vec![0x1f, 0x8b, 8]).await, 200);
    let attempts = inbox.list_attempts("").await;
    assert!(attempts[7].detail.contains("--max-payload"), "{}", attempts[7].detail);
    assert!(attempts[8].detail.contains("content-encoding"), "{}", attempts[8].detail);
}

#[tokio::test]
async fn pipelined_requests_keep_the_order_case_and_bytes_of_their_headers() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    inbox.set_script("b", [build_status_step(202)]).await;
    let mut socket = inbox
        .send_raw(
            "POST PATH HTTP/1.1\r\nX-Event-ID: a\r\nTransfer-Encoding: chunked\r\n\r\n\
             4\r\n\r\n\r\n\r\n0\r\n\r\n\
             POST PATH HTTP/1.0\r\nTAG: 1\r\nx-EVENT-id: b\r\ntag: caf",
        )
        .await;
    socket.write_all(b"\xe9\r\n\r\n").await.unwrap();
    read_until(&mut socket, "202 Accepted").await;

    let attempts = inbox.list_attempts("").await;
    assert_eq!(attempts[0].headers[0].original_name, "X-Event-ID");
    assert_eq!((&*attempts[1].scheme, &*attempts[1].http_version), ("http", "HTTP/1.0"));
    let headers: Vec<_> = attempts[1]
        .headers
        .iter()
        .map(|header| {
            (&*header.name, &*header.value, &*header.original_name, &*header.original_value)
        })
        .collect();
    let expected: [(_, _, _, &[u8]); 3] = [
        ("tag", "1", "TAG", b""),
        ("x-event-id", "b", "x-EVENT-id", b""),
        ("tag", "caf\u{fffd}", "", b"caf\xe9"),
    ];
    assert_eq!(headers, expected);
}

#[tokio::test]
async fn https_http2_request_is_recorded_as_such_and_forwarded_over_tls() {
    let directory = tempfile::tempdir().unwrap();
    let [ca_path, receiver_ca_path] =
        ["ca.pem", "receiver.pem"].map(|name| directory.path().join(name));
    let [ca_file, receiver_ca_file] =
        [&ca_path, &receiver_ca_path].map(|path| path.to_str().unwrap());
    let receiving_verifier =
        VerifierFixture::start(&["--http-tls-self-signed", receiver_ca_file]).await;
    let receiver = receiving_verifier.create_inbox([build_status_step(201)]).await;
    let flags = ["--http-tls-self-signed", ca_file, "--forward-ca-file", receiver_ca_file];
    let verifier = VerifierFixture::start(&flags).await;
    let request =
        v1::CreateInboxRequest { forward_url: receiver.url.clone(), ..Default::default() };
    let mut inbox = verifier.try_create_inbox(request).await.unwrap();
    let mut tls_config = hookproof_runtime::tls::load_client_config(Some(&ca_path)).unwrap();
    tls_config.alpn_protocols = vec![b"h2".into()];
    inbox.http = hookproof_runtime::tls::configure_http_client(tls_config).build().unwrap();

    assert_eq!(inbox.post_event("a").await, 201);
    let attempt = inbox.list_attempts("a").await.remove(0);
    assert_eq!(format!("{}://{}{}", attempt.scheme, attempt.authority, attempt.path), inbox.url);
    assert_eq!(attempt.http_version, "HTTP/2");

    inbox.set_script("b", [build_status_step(202)]).await;
    assert_eq!(inbox.post_event("b").await, 202);
    assert!(inbox.list_attempts("b").await[0].detail.contains("not forwarded"));
}
