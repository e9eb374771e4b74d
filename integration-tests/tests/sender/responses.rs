//! Irregular and early responses of real receivers, which deliveries and Fire read alike.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use hookproof_integration_tests::{
    Receiver, from_millis, sender::*, start_raw_receiver, wait_until, with_timeout,
};
use hookproof_proto::{limits::MIB, time::from_proto_or_zero, v1};
use httpdate::fmt_http_date;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, TcpStream},
    sync::mpsc,
};

use crate::assertions::DELIVERED;

/// More than the socket buffers hold, so that the response arrives during the upload.
const LARGE_PAYLOAD_BYTES: usize = 8 * MIB;

/// Sends `payload` as a delivery with one attempt, with Fire, and with Fire's `together`.
pub async fn collect_replies(sender: &SenderFixture, url: &str, payload: Bytes) -> Vec<v1::Reply> {
    let request =
        v1::EnqueueRequest { payload: payload.clone(), ..build_request(url, build_policy(1, 1)) };
    let mut replies = vec![get_last_reply(&sender.enqueue_and_wait(request).await).clone()];
    for together in [false, true] {
        let request = v1::FireRequest {
            url: url.into(),
            shots: vec![v1::Shot { payload: payload.clone(), ..Default::default() }],
            together,
            timeout: from_millis(HOUR_MS),
            signing: None,
        };
        let response = with_timeout("Fire", sender.client.clone().fire(request)).await;
        replies.extend(response.unwrap().into_inner().results.remove(0).reply);
    }
    replies
}

/// Like `start_raw_receiver`, but `handler` gets each connection before the body has been read.
fn start_early_receiver<F: Future<Output = io::Result<()>> + Send + 'static>(
    handler: impl Fn(BufReader<TcpStream>) -> F + Send + 'static,
) -> String {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(128 * 1024).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(16).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let mut socket = BufReader::new(socket);
            while socket.read_line(&mut String::new()).await.unwrap() > "\r\n".len() {}
            tokio::spawn(handler(socket));
        }
    });
    url
}

fn build_large_payload() -> Bytes {
    vec![b'x'; LARGE_PAYLOAD_BYTES].into()
}

#[tokio::test]
async fn status_200_with_an_irregular_or_long_head_is_a_success() {
    let sender = SenderFixture::start().await;
    for header in [
        "Set-Cookie: probe=a\x01b; path=/".to_owned(),
        "Set-Cookie: probe=a\0b".into(),
        "Expires : 0".into(),
        "Content-Security-Policy: default-src 'self';\r\n img-src *".into(),
        "Status Text: ok\r\nno colon".into(),
        "Content-Length: 1\r\nContent-Length: none".into(),
        ["Set-Cookie: a=b"; 120].join("\r\n"),
        ["Set-Cookie: a=b"; 10_000].join("\r\n"),
        format!("Link: {}", "x".repeat(300_000)),
    ] {
        let response = Bytes::from(format!("HTTP/1.1 200 OK\r\n{header}\r\n\r\n"));
        let url = start_raw_receiver(move |mut socket, _| {
            let response = response.clone();
            async move { socket.write_all(&response).await }
        });
        for reply in collect_replies(&sender, &url.await, "{}".into()).await {
            assert_eq!(reply.status, 200, "{header:.60}: {}", reply.detail);
        }
    }
}

#[tokio::test]
async fn early_rejection_is_read_whether_the_receiver_closes_or_stops_reading() {
    let sender = SenderFixture::start().await;
    for (status, is_closed) in [(413, true), (401, true), (413, false)] {
        let url = start_early_receiver(move |mut socket| async move {
            let response = format!("HTTP/1.1 {status} No\r\ncontent-length: 2\r\n\r\nno");
            socket.write_all(response.as_bytes()).await?;
            if is_closed { Ok(()) } else { std::future::pending().await }
        });
        for reply in collect_replies(&sender, &url, build_large_payload()).await {
            assert_eq!((reply.status, &reply.body[..]), (status, &b"no"[..]), "{}", reply.detail);
        }
    }
}

#[tokio::test]
async fn receiver_that_accepts_early_still_gets_the_whole_body() {
    let sender = SenderFixture::start().await;
    let (length_sender, mut lengths) = mpsc::unbounded_channel();
    let url = start_early_receiver(move |mut socket| {
        let length_sender = length_sender.clone();
        async move {
            socket.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n").await?;
            // The echo blocks unless the sender reads while it writes.
            let (mut reader, mut writer) = tokio::io::split(socket);
            let length = tokio::io::copy(&mut reader, &mut writer).await;
            length_sender.send(length.ok()).map_err(io::Error::other)
        }
    });
    for reply in collect_replies(&sender, &url, build_large_payload()).await {
        assert_eq!(reply.status, 200, "{}", reply.detail);
        let length = with_timeout("the body", lengths.recv()).await.unwrap();
        assert_eq!(length, Some(LARGE_PAYLOAD_BYTES as u64));
    }
}

#[tokio::test]
async fn idle_connection_is_reused_until_the_receiver_closes_it() {
    let sender = SenderFixture::start().await;
    let closed_count = Arc::new(AtomicUsize::new(0));
    let shared_count = closed_count.clone();
    let url = start_raw_receiver(move |mut socket, _| {
        let closed_count = shared_count.clone();
        async move {
            socket.write_all(b"HTTP/1.1 201 OK\r\ncontent-length: 0\r\n\r\n").await?;
            // The payload, `{}`, ends the second request.
            socket.read_until(b'}', &mut Vec::new()).await?;
            socket.write_all(b"HTTP/1.1 202 OK\r\ncontent-length: 0\r\n\r\n").await?;
            socket.shutdown().await?;
            closed_count.fetch_add(1, SeqCst);
            Ok(())
        }
    })
    .await;
    for (expected_status, expected_closed_count) in [(201, 0), (202, 1), (201, 1)] {
        let delivery = sender.enqueue_and_wait(build_request(&url, build_policy(1, 1))).await;
        assert_eq!(list_statuses(&delivery), [expected_status]);
        assert_eq!(get_outcome(&delivery), DELIVERED);
        wait_until("the close", async || closed_count.load(SeqCst) >= expected_closed_count).await;
    }
}

#[tokio::test]
async fn host_header_replaces_the_default_and_accept_is_sent() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    let headers = [("Host".into(), "shop.test".into())].into();
    let request =
        v1::EnqueueRequest { headers, ..build_request(&receiver.url, build_policy(1, 1)) };
    sender.enqueue_and_wait(request).await;
    let request = &receiver.list_requests()[0];
    assert_eq!(request.headers.get_all("host").iter().collect::<Vec<_>>(), ["shop.test"]);
    assert_eq!(request.get_header("accept"), "*/*");
}

#[tokio::test]
async fn retry_after_date_is_counted_from_the_date_of_the_response() {
    let sender = SenderFixture::start().await;
    let (now, delay) = (SystemTime::now(), Duration::from_secs(300));
    for date in [now - Duration::from_hours(1), now + Duration::from_hours(1)] {
        // The cookies exceed what a reply records, and must not displace the last two headers.
        let response = Bytes::from(format!(
            "HTTP/1.1 429 No\r\n{}Retry-After: {}\r\nDate: {}\r\n\r\n",
            "Set-Cookie: a=b\r\n".repeat(1000),
            fmt_http_date(date + delay),
            fmt_http_date(date),
        ));
        let url = start_raw_receiver(move |mut socket, _| {
            let response = response.clone();
            async move { socket.write_all(&response).await }
        });
        let id = sender.enqueue(build_request(&url.await, build_policy(1000, 2))).await;
        assert_eq!(from_proto_or_zero(sender.wait_for_attempt(&id, 1).await.planned_delay), delay);
    }
}
