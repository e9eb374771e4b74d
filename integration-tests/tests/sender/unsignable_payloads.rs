//! Payloads that cannot hold the signature of the mailgun scheme.

use std::collections::BTreeMap;

use hookproof_integration_tests::{
    Receiver, SECRET, build_signing, has_valid_signature, sender::*,
};
use hookproof_proto::v1;
use tonic::Code;

use crate::{
    assertions::assert_rejected,
    endpoints::{build_endpoint, build_publish_request},
};

#[tokio::test]
async fn enqueue_and_publish_accept_only_a_json_object_or_a_form() {
    let mut sender = SenderFixture::start().await;
    let signing = build_signing("mailgun", SECRET);
    for (payload, content_type, is_accepted) in [
        ("[{}]", None, false),
        ("a=b", None, false),
        ("", Some("text/plain"), false),
        (" {}", None, true),
        ("a=b", Some("application/x-www-form-urlencoded"), true),
    ] {
        let receiver = Receiver::with_status(200);
        let headers =
            BTreeMap::from_iter(content_type.map(|value| ("Content-Type".into(), value.into())));
        let request = v1::EnqueueRequest {
            payload: payload.into(),
            headers: headers.clone(),
            signing: Some(signing.clone()),
            ..build_request(&receiver.url, build_policy(1, 1))
        };
        let enqueued = sender.client.enqueue(request).await;
        let endpoint = v1::Endpoint {
            headers,
            signing: Some(signing.clone()),
            ..build_endpoint("mail", &receiver.url)
        };
        sender.put_endpoint(endpoint).await.unwrap();
        let event = v1::PublishRequest { payload: payload.into(), ..build_publish_request("a") };
        let published = sender.endpoints.publish(event).await;
        if is_accepted {
            enqueued.unwrap();
            published.unwrap();
            for request in receiver.wait_for_requests(2).await {
                assert!(has_valid_signature(&signing, &request), "{payload}");
            }
        } else {
            assert_rejected(enqueued, Code::InvalidArgument, &["payload", "JSON object"]);
            assert_rejected(published, Code::InvalidArgument, &["payload", "\"mail\"", "mailgun"]);
        }
    }
}
