//! Enqueue, deduplication, validation and listing.

use std::time::{Duration, Instant, SystemTime};

use hookproof_integration_tests::{
    Receiver, SECRET, build_signing, from_millis, load_generator::generate_payload, sender::*,
};
use hookproof_proto::v1::{self, State};
use prost::Message;
use tonic::Code;

use crate::assertions::{DELIVERED, assert_rejected};

/// Builds a request whose first attempt is not due until after the test has ended.
fn build_deferred_request(url: &str, event_id: &str) -> v1::EnqueueRequest {
    let not_before = Some((SystemTime::now() + Duration::from_hours(1)).into());
    v1::EnqueueRequest {
        event_id: event_id.into(),
        not_before,
        ..build_request(url, build_policy(1, 1))
    }
}

/// Only deferred requests use this URL, so the sender never connects to it.
const URL: &str = "http://127.0.0.1:1/hook";

#[tokio::test]
async fn repeated_enqueue_is_a_duplicate_and_a_changed_one_is_a_conflict() {
    let mut sender = SenderFixture::start().await;
    let original = v1::EnqueueRequest {
        headers: [("X-Team".into(), "a".into())].into(),
        ..build_deferred_request(URL, "one")
    };
    let ids = sender
        .enqueue_batch([
            original.clone(),
            build_deferred_request("http://127.0.0.1:1/other", "one"),
            original.clone(),
        ])
        .await;
    assert!(ids[0] == ids[2] && ids[0] != ids[1]);
    sender.kill_and_restart().await;

    let lowercased =
        v1::EnqueueRequest { headers: [("x-team".into(), "a".into())].into(), ..original.clone() };
    let repeated = sender.client.enqueue(lowercased).await.unwrap().into_inner();
    assert_eq!((&repeated.delivery_id, repeated.duplicate), (&ids[0], true));
    for changed in [
        v1::EnqueueRequest { payload: "other".into(), ..original.clone() },
        v1::EnqueueRequest { headers: Default::default(), ..original.clone() },
        v1::EnqueueRequest { policy: Some(build_policy(2, 1)), ..original.clone() },
        v1::EnqueueRequest { signing: Some(build_signing("", SECRET)), ..original.clone() },
    ] {
        let batch = v1::EnqueueBatchRequest {
            deliveries: vec![build_deferred_request(URL, "bystander"), changed],
        };
        assert_rejected(
            sender.client.enqueue_batch(batch).await,
            Code::AlreadyExists,
            &["\"one\""],
        );
    }
    assert_eq!(sender.list_deliveries(None).await.len(), 2);
}

#[tokio::test]
async fn concurrent_enqueues_of_one_event_create_one_delivery() {
    let sender = SenderFixture::start().await;
    let calls = (0..50).map(|_| async {
        sender
            .client
            .clone()
            .enqueue(build_deferred_request(URL, "one"))
            .await
            .unwrap()
            .into_inner()
    });
    let responses = futures_util::future::join_all(calls).await;
    assert_eq!(responses.iter().filter(|response| !response.duplicate).count(), 1);
    assert!(responses.iter().all(|response| response.delivery_id == responses[0].delivery_id));
}

#[tokio::test]
async fn invalid_request_reports_field_and_value_and_stores_nothing() {
    let mut sender =
        SenderFixture::with_flags(&["--max-payload", "1KiB", "--max-batch", "3"]).await;
    let build_valid_request = || build_deferred_request(URL, "");
    let with_policy = |policy| v1::EnqueueRequest { policy: Some(policy), ..build_valid_request() };
    let with_header = |name: &str, value: &str| v1::EnqueueRequest {
        headers: [(name.into(), value.into())].into(),
        ..build_valid_request()
    };
    let negative = Some(prost_types::Duration { seconds: -5, nanos: 0 });
    let cases: [(_, &[&str]); _] = [
        (build_deferred_request("ftp://host/x", ""), &["url", "\"ftp\""]),
        (build_deferred_request("", ""), &["url", "empty"]),
        (build_deferred_request(URL, "zoë"), &["event_id", "zoë"]),
        (build_deferred_request(URL, "a\nb"), &["event_id", "a\\nb"]),
        (
            with_policy(v1::RetryPolicy { multiplier: Some(0.5), ..Default::default() }),
            &["policy.multiplier", "0.5"],
        ),
        (
            with_policy(v1::RetryPolicy { base_delay: negative, ..Default::default() }),
            &["policy.base_delay", "-5s"],
        ),
        (
            with_policy(v1::RetryPolicy { retry_on: vec!["6xx".into()], ..Default::default() }),
            &["policy.retry_on[0]", "6xx"],
        ),
        (with_policy(build_policy(1, 10_001)), &["policy.max_attempts", "10001", "--max-attempts"]),
        (with_header("bad name", ""), &["headers", "bad name"]),
        (with_header("x-a", "1\r\nx-b: 2"), &["headers", "x-a"]),
        (with_header("Content-Length", "1"), &["headers", "content-length"]),
        (with_header("x-a", &"a".repeat(70_000)), &["headers", "65536", "--max-headers"]),
        (
            v1::EnqueueRequest {
                signing: Some(build_signing("rot13", "a")),
                ..build_valid_request()
            },
            &["signing.scheme", "rot13"],
        ),
        (
            v1::EnqueueRequest {
                signing: Some(build_signing("", "whsec_!")),
                ..build_valid_request()
            },
            &["signing.secrets[0]"],
        ),
        (
            v1::EnqueueRequest { payload: vec![0; 1025].into(), ..build_valid_request() },
            &["payload", "1025", "--max-payload"],
        ),
    ];
    for (invalid_request, substrings) in cases {
        assert_rejected(
            sender.client.enqueue(invalid_request.clone()).await,
            Code::InvalidArgument,
            substrings,
        );
        let batch =
            v1::EnqueueBatchRequest { deliveries: vec![build_valid_request(), invalid_request] };
        assert_rejected(
            sender.client.enqueue_batch(batch).await,
            Code::InvalidArgument,
            &[&format!("deliveries[1].{}", substrings[0])],
        );
    }
    let batch = v1::EnqueueBatchRequest { deliveries: vec![build_valid_request(); 4] };
    assert_rejected(
        sender.client.enqueue_batch(batch).await,
        Code::InvalidArgument,
        &["--max-batch"],
    );
    assert_eq!(sender.list_deliveries(None).await, []);
}

#[tokio::test]
async fn oversized_request_error_names_the_limit_flag() {
    let mut sender = SenderFixture::with_flags(&["--max-request", "1MiB"]).await;
    let oversized =
        v1::EnqueueRequest { payload: vec![0; 2 << 20].into(), ..build_deferred_request(URL, "") };
    assert_rejected(
        sender.client.enqueue(oversized).await,
        Code::ResourceExhausted,
        &["1048576", "--max-request"],
    );
}

#[tokio::test]
async fn payloads_of_every_size_are_stored_and_delivered_unchanged() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_statuses(&[500, 200]);
    for (index, size) in [0, 1, 4096, 16_384, 16_385, 1 << 20, 32 << 20].into_iter().enumerate() {
        let payload = generate_payload("sizes", size);
        let delivery = sender
            .enqueue_and_wait(v1::EnqueueRequest {
                payload: payload.clone(),
                ..build_request(&receiver.url, build_policy(1, 2))
            })
            .await;
        assert_eq!(get_outcome(&delivery), DELIVERED);
        assert!(sender.get_delivery(&delivery.id).await.payload == payload, "{size}");
        for request in &receiver.list_requests()[2 * index..] {
            assert!(
                request.body == payload && request.get_header("content-length") == size.to_string(),
                "{size}"
            );
        }
    }
}

#[tokio::test]
async fn not_before_delays_the_first_attempt_and_url_password_is_sent_but_masked() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    let enqueued_at = Instant::now();
    let delay = Duration::from_millis(300);
    let url = receiver.url.replace("://", "://user:p%40ss@");
    let request = v1::EnqueueRequest {
        not_before: Some((SystemTime::now() + delay).into()),
        ..build_request(&url, build_policy(1, 1))
    };
    assert_eq!(
        sender.enqueue_and_wait(request).await.url,
        receiver.url.replace("://", "://user:***@")
    );
    let request = &receiver.list_requests()[0];
    assert!(request.received_at >= enqueued_at + delay);
    assert_eq!(
        [request.get_header("authorization"), request.get_header("content-type")],
        ["Basic dXNlcjpwQHNz", "application/json"]
    );
}

#[tokio::test]
async fn await_timeout_reports_the_delivery_state() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(503);
    let id = sender.enqueue(build_request(&receiver.url, build_policy(HOUR_MS, 2))).await;
    sender.wait_for_attempt(&id, 1).await;
    let build_await_request = |delivery_id: &str| v1::AwaitDeliveryRequest {
        delivery_id: delivery_id.into(),
        timeout: from_millis(10),
    };
    assert_rejected(
        sender.client.await_delivery(build_await_request(&id)).await,
        Code::DeadlineExceeded,
        &["got 503", "attempt 2 is scheduled"],
    );
    assert_rejected(
        sender.client.await_delivery(build_await_request("dlv_nothing")).await,
        Code::NotFound,
        &["dlv_nothing"],
    );
}

#[tokio::test]
async fn each_filter_matches_exactly_before_and_after_a_restart() {
    let mut sender = SenderFixture::start().await;
    let build_indexed_request = |index: usize| v1::EnqueueRequest {
        labels: [
            ("rare".into(), (index.is_multiple_of(701)).to_string()),
            ("half".into(), (index % 2).to_string()),
        ]
        .into(),
        ..build_deferred_request(
            &format!("{URL}/{}/x", index / 300),
            &format!("event-{}", index % 1000),
        )
    };
    let early_ids = sender.enqueue_batch((0..1000).map(build_indexed_request)).await;
    let cutoff_time = Some(SystemTime::now().into());
    let ids =
        [early_ids, sender.enqueue_batch((1000..2500).map(build_indexed_request)).await].concat();
    sender.cancel_deliveries(filter_by_id(&ids[1234])).await;
    let filter = v1::DeliveryFilter::default;
    type Matches = fn(&usize) -> bool;
    let cases: [(_, Matches); _] = [
        (filter_by_label("rare", "true"), |index| index.is_multiple_of(701)),
        (filter_by_label("half", "1"), |index| index % 2 == 1),
        (filter_by_label("half", "2"), |_| false),
        (filter_by_state(State::Cancelled), |index| *index == 1234),
        (Some(v1::DeliveryFilter { event_id: "event-7".into(), ..filter() }), |index| {
            index % 1000 == 7
        }),
        (Some(v1::DeliveryFilter { url_prefix: format!("{URL}/3/"), ..filter() }), |index| {
            index / 300 == 3
        }),
        (Some(v1::DeliveryFilter { accepted_before: cutoff_time, ..filter() }), |index| {
            *index < 1000
        }),
        (
            Some(v1::DeliveryFilter {
                accepted_after: cutoff_time,
                ..filter_by_label("rare", "true").unwrap()
            }),
            |index| *index > 1000 && index.is_multiple_of(701),
        ),
    ];
    for _ in 0..2 {
        for (filter, matches) in &cases {
            let listed_ids: Vec<_> = sender
                .list_deliveries(filter.clone())
                .await
                .into_iter()
                .map(|delivery| delivery.id)
                .collect();
            assert_eq!(
                listed_ids,
                (0..ids.len()).filter(matches).map(|index| ids[index].clone()).collect::<Vec<_>>(),
                "{filter:?}"
            );
        }
        sender.kill_and_restart().await;
    }
}

#[tokio::test]
async fn page_stays_under_4_mib_and_the_last_page_has_no_token() {
    let mut sender = SenderFixture::start().await;
    let large_request = v1::EnqueueRequest {
        labels: [("note".into(), "x".repeat(60_000))].into(),
        ..build_deferred_request(URL, "")
    };
    sender.enqueue_batch(vec![large_request; 100]).await;
    let first_page = sender
        .client
        .list_deliveries(v1::ListDeliveriesRequest::default())
        .await
        .unwrap()
        .into_inner();
    assert!(first_page.encoded_len() < 4 << 20);
    let page_size = 100 - first_page.deliveries.len() as u32;
    let next_request = v1::ListDeliveriesRequest {
        page_token: first_page.next_page_token,
        page_size,
        filter: None,
    };
    let last_page = sender.client.list_deliveries(next_request).await.unwrap().into_inner();
    assert_eq!(
        (last_page.deliveries.len() as u32, &last_page.next_page_token[..]),
        (page_size, "")
    );
}
