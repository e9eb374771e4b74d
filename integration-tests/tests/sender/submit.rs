//! ProducerService: independent calls that share one request.

use futures_util::future::join_all;
use hookproof_integration_tests::{Receiver, sender::*};
use hookproof_proto::{
    error::RESPONSE_FULL_REASON,
    limits::{MAX_SUBMIT_ITEMS, MIB},
    v1::{self, submit_target::Kind},
};
use prost::Message;
use tonic::{Code, Status};

use crate::{assertions::assert_rejected, endpoints::build_endpoint};

fn build_enqueue_target(url: &str) -> v1::SubmitTarget {
    let policy = Some(build_policy(HOUR_MS, 3));
    let target = v1::EnqueueTarget { url: url.into(), policy, ..Default::default() };
    v1::SubmitTarget { kind: Some(Kind::Enqueue(target)) }
}

fn build_publish_target() -> v1::SubmitTarget {
    let target = v1::PublishTarget { tenant: "acme".into(), event_type: "a".into() };
    v1::SubmitTarget { kind: Some(Kind::Publish(target)) }
}

fn build_item(target_index: u32, event_id: &str, payload: &'static str) -> v1::SubmitItem {
    let (event_id, payload) = (event_id.into(), payload.into());
    v1::SubmitItem { target_index, event_id, payload, ..Default::default() }
}

async fn submit_items(
    sender: &SenderFixture,
    targets: impl Into<Vec<v1::SubmitTarget>>,
    items: impl IntoIterator<Item = v1::SubmitItem>,
) -> Result<Vec<v1::SubmitResult>, Status> {
    let request = v1::SubmitRequest { targets: targets.into(), items: items.into_iter().collect() };
    Ok(sender.process.connect().producer().submit(request).await?.into_inner().results)
}

/// Returns the reason and field of an error, or else the number of deliveries.
fn summarize_result(result: &v1::SubmitResult) -> String {
    match &result.error {
        Some(error) => format!("{} {}", error.reason, error.field).trim().into(),
        None if result.duplicate => format!("{} duplicate", result.delivery_ids.len()),
        None => format!("{} new", result.delivery_ids.len()),
    }
}

#[tokio::test]
async fn each_item_has_its_own_result_and_accepted_items_survive_a_crash() {
    let mut sender = SenderFixture::with_flags(&["--max-payload", "8", "--max-batch", "2"]).await;
    let receiver = Receiver::with_status(200);
    for id in ["first", "second"] {
        sender.put_endpoint(build_endpoint(id, &receiver.url)).await.unwrap();
    }
    let targets = [
        build_enqueue_target(&receiver.url),
        build_publish_target(),
        build_enqueue_target("not a URL"),
        v1::SubmitTarget::default(),
    ];
    let not_before = Some(Default::default());
    let cases = [
        (build_item(0, "a", "{}"), "1 new"),
        (build_item(0, "a", "{}"), "1 duplicate"),
        (build_item(0, "a", "[]"), "EVENT_CONFLICT"),
        (build_item(0, "b", "123456789"), "LIMIT_EXCEEDED payload"),
        (build_item(1, "c", "{}"), "2 new"),
        (build_item(1, "c", "{}"), "2 duplicate"),
        (build_item(1, "c", "[]"), "EVENT_CONFLICT"),
        (v1::SubmitItem { not_before, ..build_item(1, "d", "{}") }, "INVALID_FIELD not_before"),
        (build_item(2, "e", "{}"), "INVALID_FIELD url"),
        (build_item(3, "f", "{}"), "INVALID_FIELD target"),
        (build_item(4, "g", "{}"), "INVALID_FIELD target_index"),
        (build_item(0, "", "{}"), "1 new"),
    ];
    let (items, expected): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    let results = submit_items(&sender, targets, items).await.unwrap();
    assert_eq!(results.iter().map(summarize_result).collect::<Vec<_>>(), expected);
    assert_eq!(results[0].delivery_ids, results[1].delivery_ids);
    assert_eq!(results[0].generated_event_id, "");

    sender.kill_and_restart().await;
    let stored = sender.list_deliveries(None).await;
    let event_ids: Vec<_> = stored.iter().map(|delivery| delivery.event_id.as_str()).collect();
    assert_eq!(event_ids, ["a", "c", "c", &results[11].generated_event_id]);
}

#[tokio::test]
async fn conflict_among_deliveries_fails_only_its_item_with_the_error_of_enqueue() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    let request = build_request(&receiver.url, build_policy(HOUR_MS, 3));
    let request = v1::EnqueueRequest { event_id: "b".into(), ..request };
    sender.enqueue(request.clone()).await;
    let items = ["a", "b", "c"].map(|event_id| build_item(0, event_id, "[]"));
    let results = submit_items(&sender, [build_enqueue_target(&receiver.url)], items).await;
    let results = results.unwrap();
    let summaries: Vec<_> = results.iter().map(summarize_result).collect();
    assert_eq!(summaries, ["1 new", "EVENT_CONFLICT", "1 new"]);
    let conflicting = v1::EnqueueRequest { payload: "[]".into(), ..request };
    let expected = sender.client.clone().enqueue(conflicting).await.unwrap_err();
    assert_eq!(results[1].error, Some(expected.into()));
}

#[tokio::test]
async fn items_keep_their_order_across_writes_and_each_has_its_own_trace() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    let event_ids: Vec<_> = (1..=300).map(|number| format!("{number:032x}")).collect();
    let items = event_ids.iter().map(|event_id| v1::SubmitItem {
        ordering_key: "key".into(),
        traceparent: format!("00-{event_id}-00f067aa0ba902b7-01"),
        ..build_item(0, event_id, "{}")
    });
    submit_items(&sender, [build_enqueue_target(&receiver.url)], items).await.unwrap();
    let requests = receiver.wait_for_requests(event_ids.len()).await;
    for (request, event_id) in requests.iter().zip(&event_ids) {
        assert_eq!(request.get_event_id(), event_id);
        assert!(request.get_header("traceparent").contains(event_id), "{:?}", request.headers);
    }
}

#[tokio::test]
async fn response_stays_under_the_grpc_default_and_marks_the_items_that_were_not_executed() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    let endpoints = (0..200).map(|number| build_endpoint(&number.to_string(), &receiver.url));
    join_all(endpoints.map(async |endpoint| sender.put_endpoint(endpoint).await.unwrap())).await;
    let mut items = vec![build_item(0, "repeated", "{}"); MAX_SUBMIT_ITEMS];
    items[MAX_SUBMIT_ITEMS - 1].event_id = "last".into();
    let results = submit_items(&sender, [build_publish_target()], items.clone()).await.unwrap();
    let mut summaries: Vec<_> = results.iter().map(summarize_result).collect();
    assert_eq!(summaries.len(), MAX_SUBMIT_ITEMS);
    summaries.dedup();
    assert_eq!(summaries, ["200 new", "200 duplicate", RESPONSE_FULL_REASON]);
    assert!(v1::SubmitResponse { results }.encoded_len() < 4 * MIB);
    assert_rejected(sender.get_event("acme", "last").await, Code::NotFound, &["last"]);

    items.push(Default::default());
    let result = submit_items(&sender, [build_publish_target()], items).await;
    assert_rejected(result, Code::InvalidArgument, &["items: 1001", "1000"]);
}
