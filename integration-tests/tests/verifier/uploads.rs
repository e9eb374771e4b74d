//! Concurrent uploads and held requests that exceed the memory for uploads.

use futures_util::future::join_all;
use hookproof_integration_tests::{Process, build_verifier_command, with_timeout};
use hookproof_proto::v1;
use tokio::io::AsyncWriteExt;

use crate::fixture::*;

/// With this limit, uploads have 6 MiB of memory.
const FLAGS: [&str; 6] =
    ["--max-memory", "64MiB", "--max-payload", "2MiB", "--upload-timeout", "1h"];

fn generate_body(size: usize) -> Vec<u8> {
    (0..size).map(|index| (index % 251) as u8).collect()
}

async fn assert_body_is_recorded(inbox: &Inbox, event_id: &str, expected: &[u8]) {
    let request =
        v1::ListAttemptsRequest { whole_bodies: true, ..inbox.build_list_request(event_id) };
    let attempts = inbox.try_list_attempts(request).await.unwrap().attempts;
    assert!(attempts[0].body == expected, "the body of {event_id} differs");
}

#[tokio::test]
async fn stalled_uploads_get_their_scripted_response_and_block_no_other_inbox() {
    let verifier = VerifierFixture::start(&FLAGS).await;
    let inbox = verifier.create_inbox([build_status_step(201)]).await;
    let mut uploads = Vec::new();
    for number in 0..16 {
        let size = if number % 4 < 2 { 900 << 10 } else { 1500 << 10 };
        let (framing, terminator) = match number % 2 {
            0 => (format!("content-length: {size}\r\n\r\n"), ""),
            _ => (format!("transfer-encoding: chunked\r\n\r\n{size:x}\r\n"), "\r\n0\r\n\r\n"),
        };
        let head = format!("POST PATH HTTP/1.1\r\nx-event-id: {number}\r\n{framing}");
        let mut socket = inbox.send_raw(&head).await;
        let body = generate_body(size);
        with_timeout("the upload", socket.write_all(&body[..size - 1])).await.unwrap();
        uploads.push((number, socket, body, terminator));
    }

    let other_inbox = verifier.create_inbox([]).await;
    assert_eq!(fetch_status(other_inbox.build_post("a").body(vec![0; 2 << 20])).await, 200);

    // In reverse order, no upload can use memory that an earlier one has released.
    for (number, mut socket, body, terminator) in uploads.into_iter().rev() {
        socket.write_all(&[&body[body.len() - 1..], terminator.as_bytes()].concat()).await.unwrap();
        assert!(read_until(&mut socket, "\r\n\r\n").await.starts_with("HTTP/1.1 201"));
        assert_body_is_recorded(&inbox, &number.to_string(), &body).await;
    }
}

#[tokio::test]
async fn held_requests_block_no_other_inbox_and_are_forwarded_whole() {
    let verifier = VerifierFixture::start(&FLAGS).await;
    let receiver = verifier.create_inbox([build_status_step(201)]).await;
    let script = vec![v1::Step { forward: true, ..build_barrier_step("gate") }];
    let request =
        v1::CreateInboxRequest { script, forward_url: receiver.url.clone(), ..Default::default() };
    let inbox = verifier.try_create_inbox(request).await.unwrap();
    let body = generate_body(1500 << 10);
    let posts =
        (0..8).map(|number| fetch_status(inbox.build_post(&number.to_string()).body(body.clone())));
    let release_barrier = async {
        let mut watch = inbox.watch_events("").await;
        for _ in 0..8 {
            watch.wait_for_attempt().await;
        }
        assert_eq!(fetch_status(receiver.build_post("a").body(vec![0; 2 << 20])).await, 201);
        inbox.release_barrier("gate").await;
    };
    let (statuses, ()) = tokio::join!(join_all(posts), release_barrier);
    assert_eq!(statuses, [201; 8]);
    for number in 0..8 {
        assert_body_is_recorded(&receiver, &number.to_string(), &body).await;
    }
}

#[tokio::test]
async fn uploads_wait_for_memory_if_no_temporary_file_can_be_created() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = build_verifier_command();
    command.args(["--max-memory", "64MiB"]).env("TMPDIR", directory.path().join("missing"));
    let verifier = VerifierFixture { process: Process::start(&mut command).await };
    let inbox = verifier.create_inbox([]).await;
    let posts = (0..8).map(|_| fetch_status(inbox.build_post("a").body(vec![0; 7 << 20])));
    assert_eq!(join_all(posts).await, [200; 8]);
}
