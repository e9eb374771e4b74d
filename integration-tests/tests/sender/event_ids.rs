//! Event ids with a full stop, which Standard Webhooks forbids.

use hookproof_integration_tests::{
    Receiver, SECRET, build_signing, has_valid_signature, sender::*,
};
use hookproof_proto::v1;
use tonic::Code;

use crate::{
    assertions::{DELIVERED, assert_rejected},
    endpoints::{build_endpoint, build_publish_request},
};

#[tokio::test]
async fn enqueue_rejects_a_full_stop_only_in_the_standard_webhooks_format() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    let build_signed_request = |scheme| v1::EnqueueRequest {
        event_id: "invoice.1".into(),
        signing: Some(build_signing(scheme, SECRET)),
        ..build_request(&receiver.url, build_policy(1, 1))
    };
    for scheme in ["", "svix"] {
        let result = sender.client.enqueue(build_signed_request(scheme)).await;
        assert_rejected(result, Code::InvalidArgument, &["event_id", "invoice.1"]);
    }
    let delivery = sender.enqueue_and_wait(build_signed_request("stripe")).await;
    assert_eq!(get_outcome(&delivery), DELIVERED);
}

#[tokio::test]
async fn stored_id_with_a_full_stop_is_still_signed_and_deduplicated() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::with_statuses(&[500, 200]);
    let build_signed_endpoint = |scheme| v1::Endpoint {
        signing: Some(build_signing(scheme, SECRET)),
        ..build_endpoint("a", &receiver.url)
    };
    let build_event = |event_id: &str| v1::PublishRequest {
        event_id: event_id.into(),
        ..build_publish_request("a")
    };
    sender.put_endpoint(build_signed_endpoint("stripe")).await.unwrap();
    let id = &sender.publish_event(build_event("invoice.1")).await.delivery_ids[0];
    sender.wait_for_attempt(id, 1).await;

    sender.put_endpoint(build_signed_endpoint("standard-webhooks")).await.unwrap();
    let result = sender.endpoints.publish(build_event("invoice.2")).await;
    assert_rejected(result, Code::InvalidArgument, &["event_id", "standard-webhooks"]);
    assert!(sender.publish_event(build_event("invoice.1")).await.duplicate);
    sender.retry_now(id, 1).await.unwrap();
    assert!(has_valid_signature(
        &build_signing("", SECRET),
        &receiver.wait_for_requests(2).await[1]
    ));
}
