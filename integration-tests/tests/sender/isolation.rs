//! A healthy destination is served beside unhealthy ones. No attempt times out during these tests,
//! so a delivery that waited for an unhealthy destination's slot would never arrive.

use futures_util::future::join_all;
use hookproof_integration_tests::{NameServer, Receiver, sender::*};
use hookproof_proto::v1::{self, Failure};

use crate::assertions::DELIVERED;

async fn assert_delivered(sender: &SenderFixture, receiver: &Receiver, payload_size: usize) {
    let request = v1::EnqueueRequest {
        payload: vec![b'a'; payload_size].into(),
        ..build_request(&receiver.url, build_policy(1, 1))
    };
    for id in sender.enqueue_batch(vec![request; 4]).await {
        assert_eq!(get_outcome(&sender.wait_for_outcome(&id).await), DELIVERED);
    }
}

#[tokio::test]
async fn one_host_with_an_id_in_each_path_blocks_no_other_destination() {
    let sender = SenderFixture::with_flags(&["--max-in-flight", "600"]).await;
    let (hanging, _barrier) = Receiver::with_barrier(|_| 200);
    let build_hanging_request =
        |index| build_request(&format!("{}/orders/{index}", hanging.url), build_policy(1, 1));
    sender.enqueue_batch((0..1300).map(build_hanging_request)).await;
    hanging.wait_for_requests(75).await;
    assert_delivered(&sender, &Receiver::with_status(200), 2).await;
}

#[tokio::test]
async fn receivers_that_do_not_read_large_payloads_block_no_other_destination() {
    let sender = SenderFixture::start().await;
    let known_receiver = Receiver::with_status(200);
    assert_delivered(&sender, &known_receiver, 2).await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let build_unread_request = |index| v1::EnqueueRequest {
        payload: vec![0; 1 << 20].into(),
        ..build_request(
            &format!("http://{}/{index}", listener.local_addr().unwrap()),
            build_policy(1, 1),
        )
    };
    for _ in 0..3 {
        sender.enqueue_batch((0..30).map(build_unread_request)).await;
    }
    assert_delivered(&sender, &Receiver::with_status(200), 2).await;
    assert_delivered(&sender, &known_receiver, 2 << 20).await;
}

#[tokio::test]
async fn an_uploaded_payload_no_longer_counts_against_the_byte_limit() {
    let sender = SenderFixture::start().await;
    let (receiver, _barrier) = Receiver::with_barrier(|_| 200);
    let request = v1::EnqueueRequest {
        payload: vec![0; 6 << 20].into(),
        ..build_request(&receiver.url, build_policy(1, 1))
    };
    sender.enqueue_batch(vec![request; 4]).await;
    receiver.wait_for_requests(4).await;
}

#[tokio::test]
async fn names_that_do_not_resolve_delay_no_other_name() {
    let mut name_server = NameServer::start().await;
    let sender = SenderFixture::with_flags(&[&name_server.flag]).await;
    let receiver = Receiver::with_status(200);
    let build_named_request = |name: &str, attempt_count| {
        build_request(&receiver.url.replace("127.0.0.1", name), build_policy(1, attempt_count))
    };
    let names = (0..100).map(|index| format!("host{index}.silent.test"));
    sender.enqueue_batch(names.map(|name| build_named_request(&name, 1000))).await;
    name_server.wait_for_ignored_queries(100).await;

    let names = ["shop.example.test", "under_score.example.test", "localhost", "shop.missing.test"];
    let send = |name| sender.enqueue_and_wait(build_named_request(name, 1));
    let mut deliveries = join_all(names.map(send)).await;
    let missing_reply = get_last_reply(&deliveries.pop().unwrap()).clone();
    assert_eq!(
        (missing_reply.failure(), missing_reply.detail.as_str()),
        (Failure::Dns, "cannot resolve shop.missing.test: it has no address")
    );
    for delivery in deliveries {
        assert_eq!(list_statuses(&delivery), [200], "{delivery:?}");
    }
}
