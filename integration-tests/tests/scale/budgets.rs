//! Loads that would each take the sender far past its memory limit, if it did not account for
//! response heads, headers and labels, abandoned calls, batches, fan-out or unread responses.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use hookproof_integration_tests::{
    Receiver, load_generator::generate_payload, sender::*, start_raw_receiver, wait_until,
};
use hookproof_proto::v1;
use hookproof_runtime::dial::SenderClient;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Code;

use crate::{KIB, assert_memory_bounded, select_size};

async fn start_sender() -> SenderFixture {
    hookproof_runtime::daemon::raise_file_limit();
    SenderFixture::with_flags(&["--log", "error"]).await
}

/// Builds a request that is not due until tomorrow, so its URL is never contacted.
fn build_deferred_request() -> v1::EnqueueRequest {
    let not_before = Some((SystemTime::now() + Duration::from_hours(24)).into());
    v1::EnqueueRequest { not_before, url: "http://receiver.test/".into(), ..Default::default() }
}

#[tokio::test]
async fn response_heads_that_never_end_stay_within_the_memory_limit() {
    let sender = start_sender().await;
    let long_line = format!("x-debug: {}", "a".repeat(400 * KIB));
    let heads = [long_line, "a:\r\n".repeat(select_size(2, 100) * KIB)];
    let written_count = Arc::new(AtomicUsize::new(0));
    let mut urls = Vec::new();
    for head in heads.map(|lines| Arc::new(format!("HTTP/1.1 200 OK\r\n{lines}"))) {
        let written_count = written_count.clone();
        let url = start_raw_receiver(move |mut socket, _| {
            let (head, written_count) = (head.clone(), written_count.clone());
            async move {
                socket.write_all(head.as_bytes()).await?;
                written_count.fetch_add(1, SeqCst);
                socket.read_u8().await.map(drop)
            }
        });
        urls.push(url.await);
    }
    let build_indexed_request = |index: usize| {
        build_request(
            &format!("{}/{index}", urls[index.is_multiple_of(8) as usize]),
            build_policy(1, 1),
        )
    };
    sender.enqueue_batch((0..900).map(build_indexed_request)).await;
    wait_until("every head to be written", async || written_count.load(SeqCst) == 900).await;
    assert_memory_bounded(&sender, "response heads");
}

#[tokio::test]
async fn large_headers_and_labels_count_towards_the_memory_limit() {
    let sender = start_sender().await;
    let (hanging, _barrier) = Receiver::with_barrier(|_| 200);
    let large_map = |index| BTreeMap::from([("x-data".into(), format!("{index:060000}"))]);
    for first_index in (0..select_size(1000, 4000)).step_by(20) {
        let requests = (first_index..first_index + 20).map(|index| v1::EnqueueRequest {
            headers: large_map(index),
            labels: large_map(index),
            ..build_request(&format!("{}/{}", hanging.url, index % 25), build_policy(1, 1))
        });
        sender.enqueue_batch(requests).await;
    }
    hanging.wait_for_requests(25).await;
    assert_memory_bounded(&sender, "large headers and labels");
}

#[tokio::test]
async fn concurrent_calls_past_the_budget_are_refused_and_the_rest_are_stored() {
    let sender = start_sender().await;
    let payload = generate_payload("medium", 250 * KIB);
    let request = v1::EnqueueRequest { payload, ..build_deferred_request() };
    let clients = Vec::from_iter((0..100).map(|_| sender.process.connect().sender()));
    let enqueue = |mut client: SenderClient| {
        let request = request.clone();
        tokio::spawn(async move { client.enqueue(request).await })
    };
    let calls = clients.into_iter().cycle().take(select_size(1200, 5000)).map(enqueue);
    let mut accepted_count = 0;
    for result in join_all(calls).await {
        match result.unwrap() {
            Ok(_) => accepted_count += 1,
            Err(status) => {
                assert_eq!(status.code(), Code::ResourceExhausted, "{status:?}");
                assert!(status.message().contains("repeat it after a delay"), "{status:?}");
            }
        }
    }
    assert_memory_bounded(&sender, "concurrent calls of 250 KiB");
    assert_eq!(sender.list_deliveries(None).await.len(), accepted_count);
}

#[tokio::test]
#[ignore = "a size that can exceed the limit is too slow for a debug build"]
async fn concurrent_batches_of_tiny_deliveries_stay_within_the_memory_limit() {
    let sender = start_sender().await;
    let batch = vec![build_deferred_request(); 5000];
    join_all((0..80).map(|_| sender.enqueue_batch(batch.clone()))).await;
    assert_memory_bounded(&sender, "concurrent batches");
}

#[tokio::test]
async fn concurrent_fan_outs_stay_within_the_memory_limit() {
    let sender = start_sender().await;
    let receiver = Receiver::with_status(200);
    let put_endpoint = |index: usize| {
        let (tenant, id, url) = ("acme".into(), index.to_string(), receiver.url.clone());
        let rate_limit = Some(0.001);
        sender.put_endpoint(v1::Endpoint { tenant, id, url, rate_limit, ..Default::default() })
    };
    assert!(join_all((0..100).map(put_endpoint)).await.iter().all(Result::is_ok));
    let labels = BTreeMap::from([("data".into(), "a".repeat(60 * KIB))]);
    let request = v1::PublishRequest {
        tenant: "acme".into(),
        event_type: "a".into(),
        labels,
        ..Default::default()
    };
    join_all((0..select_size(24, 200)).map(|_| sender.publish_event(request.clone()))).await;
    assert_memory_bounded(&sender, "concurrent fan-outs");
}

#[tokio::test]
async fn concurrent_reads_of_a_large_payload_stay_within_the_memory_limit() {
    let sender = start_sender().await;
    let payload = generate_payload("large", 16 << 20);
    let id = sender.enqueue(v1::EnqueueRequest { payload, ..build_deferred_request() }).await;
    let read_length = async |_| sender.get_delivery(&id).await.payload.len();
    assert_eq!(join_all((0..20).map(read_length)).await, [16 << 20; 20]);
    assert_memory_bounded(&sender, "concurrent reads");
}

#[tokio::test]
async fn subscribers_that_stop_reading_stay_within_the_memory_limit_and_miss_nothing() {
    let sender = start_sender().await;
    let url = format!("http://receiver.test/{}", "a".repeat(8 * KIB));
    let ids = sender
        .enqueue_batch(vec![v1::EnqueueRequest { url, ..build_deferred_request() }; 200])
        .await;
    // With a small window, the events stay in the sender.
    let address = format!("http://{}", sender.process.get_address("grpc"));
    let endpoint = tonic::transport::Endpoint::try_from(address).unwrap();
    let channel =
        endpoint.initial_stream_window_size(1024).initial_connection_window_size(64 << 20);
    let mut client = v1::sender_service_client::SenderServiceClient::new(channel.connect_lazy());
    let mut stalled_streams = Vec::new();
    for _ in 0..select_size(500, 2000) {
        stalled_streams
            .push(client.watch_deliveries(v1::WatchDeliveriesRequest::default()).await.unwrap());
    }
    let mut stream = sender.watch_deliveries(None, "").await;
    for id in ids {
        assert_eq!(stream.read_event().await.delivery_id, id);
    }
    assert_memory_bounded(&sender, "stalled subscribers");
}
