//! Receiver and network faults that have caused bugs in other webhook senders.

use std::time::{Duration, SystemTime};

use hookproof_integration_tests::{
    Certificate, Process, Receiver, build_response, from_millis, sender::*, start_raw_receiver,
};
use hookproof_proto::{
    time::from_proto_or_zero,
    v1::{self, DeadLetterReason::*, Failure},
};
use http::Response;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::assertions::{DELIVERED, to_dead_letter};

fn build_response_with_header(code: u16, name: &str, value: &[u8]) -> Response<String> {
    Response::builder().status(code).header(name, value).body(String::new()).unwrap()
}

#[tokio::test]
async fn retry_after_is_parsed_in_every_format() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::new(|request| async move {
        build_response_with_header(429, "retry-after", &request.body)
    });
    let http_date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_hours(1));
    let day = 86_400.0;
    for (value, expected_seconds) in [
        (&http_date[..], 3000.0..=3600.0),
        ("Wednesday, 01-Jan-59 00:00:00 GMT", day..=day),
        ("Wed Jan  1 00:00:00 2059", day..=day),
        ("Tue, 04 Mar 2025 17:05:09 GMT", 80.0..=120.0),
        ("200.493", 200.493..=200.493),
        ("99999999999999999999", day..=day),
        ("1800000000", day..=day),
        ("300", 300.0..=300.0),
        ("-43", 80.0..=120.0),
        ("1m0s", 80.0..=120.0),
    ] {
        let policy = v1::RetryPolicy { jitter_ratio: Some(0.2), ..build_policy(100_000, 2) };
        let id = sender
            .enqueue(v1::EnqueueRequest {
                payload: value.to_owned().into(),
                ..build_request(&receiver.url, policy)
            })
            .await;
        let planned_seconds =
            from_proto_or_zero(sender.wait_for_attempt(&id, 1).await.planned_delay).as_secs_f64();
        assert!(expected_seconds.contains(&planned_seconds), "{value}: {planned_seconds}");
    }
}

#[tokio::test]
async fn redirect_is_not_followed_and_counts_as_a_failure() {
    let sender = SenderFixture::start().await;
    let redirect_target = Receiver::with_status(200);
    for code in [301, 302, 307, 308] {
        let location = redirect_target.url.clone();
        let redirecting = Receiver::new(move |_| {
            std::future::ready(build_response_with_header(code, "location", location.as_bytes()))
        });
        assert_eq!(
            get_outcome(
                &sender.enqueue_and_wait(build_request(&redirecting.url, build_policy(1, 2))).await
            ),
            to_dead_letter(NotRetryable)
        );
    }
    assert_eq!(redirect_target.list_requests().len(), 0);
}

#[tokio::test]
async fn oversized_or_endless_response_body_is_truncated_to_4_kib() {
    let sender = SenderFixture::start().await;
    for length in ["content-length: 10000000\r\n", ""] {
        let url = start_raw_receiver(move |mut socket, _| async move {
            socket
                .write_all(
                    format!("HTTP/1.1 500 Oops\r\n{length}\r\n{}", "x".repeat(8192)).as_bytes(),
                )
                .await?;
            loop {
                socket.write_all(&[b'x'; 65_536]).await?;
            }
        });
        let delivery = sender.enqueue_and_wait(build_request(&url.await, build_policy(1, 2))).await;
        assert_eq!(
            (list_statuses(&delivery), get_last_reply(&delivery).body.len()),
            (vec![500, 500], 4096)
        );
    }
}

#[tokio::test]
async fn status_200_is_delivered_without_waiting_for_the_body() {
    let url = start_raw_receiver(|mut socket, _| async move {
        socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\n").await?;
        socket.read_u8().await.map(drop)
    });
    // The attempt timeout exceeds `TEST_TIMEOUT`, so a sender that waits for the body fails here.
    assert_eq!(
        get_outcome(
            &SenderFixture::start()
                .await
                .enqueue_and_wait(build_request(&url.await, build_policy(1, 1)))
                .await
        ),
        DELIVERED
    );
}

#[tokio::test]
async fn keep_alive_connection_closed_on_reuse_is_recorded_and_retried() {
    let url = start_raw_receiver(|mut socket, head| async move {
        let code = if head.contains("x-attempt: 1") { 500 } else { 200 };
        socket
            .write_all(format!("HTTP/1.1 {code} X\r\ncontent-length: 0\r\n\r\n").as_bytes())
            .await?;
        socket.read_u8().await.map(drop)
    });
    let delivery = SenderFixture::start()
        .await
        .enqueue_and_wait(build_request(&url.await, build_policy(20, 3)))
        .await;
    assert_eq!(list_statuses(&delivery), [500, 0, 200]);
    assert_eq!(delivery.attempts[1].reply.as_ref().unwrap().failure(), Failure::BrokenResponse);
}

#[tokio::test]
async fn hanging_path_does_not_delay_another_path() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::new(|request| async move {
        if request.target.ends_with("hangs") {
            std::future::pending().await
        } else {
            build_response(200)
        }
    });
    sender
        .enqueue_batch(vec![
            build_request(&format!("{}/hangs", receiver.url), build_policy(1, 1));
            1000
        ])
        .await;
    for id in sender.enqueue_batch(vec![build_request(&receiver.url, build_policy(1, 1)); 50]).await
    {
        assert_eq!(get_outcome(&sender.wait_for_outcome(&id).await), DELIVERED);
    }
}

#[tokio::test]
async fn https_requires_a_trusted_certificate_from_the_roots_or_ca_file() {
    let certificate = Certificate::generate_for_loopback();
    let receiver =
        Receiver::with_certificate(Some(&certificate), |_| async { build_response(200) });
    let untrusted = SenderFixture::start()
        .await
        .enqueue_and_wait(build_request(&receiver.url, build_policy(1, 1)))
        .await;
    assert_eq!(get_last_reply(&untrusted).failure(), Failure::Tls, "{untrusted:?}");
    let sender = SenderFixture::with_flags(&["--ca-file", certificate.ca.to_str().unwrap()]).await;
    for url in [receiver.url.clone(), receiver.url.replace("127.0.0.1", "localhost")] {
        assert_eq!(
            get_outcome(&sender.enqueue_and_wait(build_request(&url, build_policy(1, 1))).await),
            DELIVERED
        );
    }
}

#[tokio::test]
async fn every_loopback_notation_is_blocked_and_proxy_variables_are_ignored_by_default() {
    let receiver = Receiver::with_status(200);
    let proxy = Receiver::with_status(200);
    let storage = Storage::create_empty().await;
    let mut command = storage.build_command();
    command
        .env_remove("HOOKPROOF_SENDER_ALLOW_NET")
        .envs(["HTTP_PROXY", "http_proxy", "ALL_PROXY"].map(|name| (name, &proxy.url)));
    let mut sender = SenderFixture::from_process(Process::start(&mut command).await, storage);
    for host in [
        "127.0.0.1",
        "localhost",
        "LOCALHOST",
        "2130706433",
        "0x7f.1",
        "0177.0.0.1",
        "127.1",
        "[::ffff:127.0.0.1]",
        "①②⑦.0.0.1",
    ] {
        let url = receiver.url.replace("127.0.0.1", host);
        let delivery = sender.enqueue_and_wait(build_request(&url, build_policy(1, 5))).await;
        assert_eq!(
            (get_outcome(&delivery), delivery.attempts.len()),
            (to_dead_letter(DestinationBlocked), 1),
            "{host}"
        );
        assert!(delivery.outcome.unwrap().detail.contains("--allow-net loopback"));
        let response = sender
            .client
            .fire(v1::FireRequest { url, shots: vec![Default::default()], ..Default::default() })
            .await;
        assert_eq!(
            response.unwrap().into_inner().results[0].reply.as_ref().unwrap().failure(),
            Failure::Blocked,
            "{host}"
        );
    }
    assert_eq!((receiver.list_requests().len(), proxy.list_requests().len()), (0, 0));
}

#[tokio::test]
async fn explicit_proxy_forwards_http_tunnels_https_and_keeps_the_address_filter() {
    let certificate = Certificate::generate_for_loopback();
    let https_receiver =
        Receiver::with_certificate(Some(&certificate), |_| async { build_response(201) });
    let http_receiver = Receiver::with_status(500);
    let (head_sender, mut proxied_heads) = tokio::sync::mpsc::unbounded_channel();
    let proxy = start_raw_receiver(move |mut socket, head| {
        head_sender.send(head.to_lowercase()).unwrap();
        async move {
            let Some(target) =
                head.strip_prefix("CONNECT ").and_then(|rest| rest.split(' ').next())
            else {
                return socket
                    .write_all(b"HTTP/1.1 202 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
                    .await;
            };
            let mut upstream = tokio::net::TcpStream::connect(target).await?;
            socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            tokio::io::copy_bidirectional(&mut socket, &mut upstream).await.map(drop)
        }
    });
    let proxy = proxy.await.replace("://", "://user:pass@");
    let mut sender = SenderFixture::with_flags(&[
        "--proxy",
        &proxy,
        "--ca-file",
        certificate.ca.to_str().unwrap(),
    ])
    .await;
    for (url, expected_status) in [(&http_receiver.url, 202), (&https_receiver.url, 201)] {
        assert_eq!(
            list_statuses(&sender.enqueue_and_wait(build_request(url, build_policy(1, 1))).await),
            [expected_status]
        );
        let fire = v1::FireRequest {
            url: url.clone(),
            shots: vec![Default::default()],
            timeout: from_millis(60_000),
            ..Default::default()
        };
        let response = sender.client.fire(fire).await.unwrap().into_inner();
        assert_eq!(response.results[0].reply.as_ref().unwrap().status, expected_status);
        for _ in ["Enqueue", "Fire"] {
            let head = proxied_heads.try_recv().unwrap();
            assert!(head.contains("proxy-authorization: basic dxnlcjpwyxnz"));
        }
    }
    let filtered_sender =
        SenderFixture::with_flags(&["--proxy", &proxy, "--allow-net", "127.0.0.2/32"]).await;
    assert_eq!(
        get_outcome(
            &filtered_sender
                .enqueue_and_wait(build_request(&http_receiver.url, build_policy(1, 1)))
                .await
        ),
        to_dead_letter(DestinationBlocked)
    );
    assert!(proxied_heads.is_empty());
}
