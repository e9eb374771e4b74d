//! Putting a masked endpoint back.

use hookproof_integration_tests::{Receiver, sender::*};
use hookproof_proto::v1;
use tonic::Code;

use crate::{
    assertions::assert_rejected,
    endpoints::{build_endpoint, publish_events},
};

#[tokio::test]
async fn masked_header_is_kept_only_for_the_same_destination() {
    let sender = SenderFixture::start().await;
    let [receiver, other_receiver] = [200; 2].map(Receiver::with_status);
    let headers = [("Authorization".into(), "Bearer stored".into())].into();
    let put = sender.put_endpoint(v1::Endpoint { headers, ..build_endpoint("a", &receiver.url) });
    let masked = put.await.unwrap().endpoint.unwrap();
    let with_url = |url| v1::Endpoint { url, ..masked.clone() };
    let mut with_host_header = masked.clone();
    with_host_header.headers.insert("Host".into(), "other.test".into());
    for moved in [
        with_url(other_receiver.url.clone()),
        with_url(receiver.url.replace("127.0.0.1", "localhost")),
        with_url(receiver.url.replace("http:", "https:")),
        with_host_header,
    ] {
        let substrings = ["endpoint.headers", "Authorization", "same scheme, host, port"];
        assert_rejected(sender.put_endpoint(moved).await, Code::InvalidArgument, &substrings);
    }

    sender.put_endpoint(with_url(format!("{}/moved", receiver.url))).await.unwrap();
    publish_events(&sender, 1).await;
    let request = &receiver.wait_for_requests(1).await[0];
    assert_eq!(request.target, "/hook/moved");
    assert_eq!(request.get_header("authorization"), "Bearer stored");
}

#[tokio::test]
async fn masked_password_is_kept_only_for_the_same_host_header() {
    let sender = SenderFixture::start().await;
    let receiver = Receiver::with_status(200);
    let endpoint = v1::Endpoint {
        headers: [("host".into(), "shop.test".into())].into(),
        ..build_endpoint("a", &receiver.url.replace("://", "://user:pass@"))
    };
    let masked = sender.put_endpoint(endpoint).await.unwrap().endpoint.unwrap();
    sender.put_endpoint(masked.clone()).await.unwrap();
    for headers in [[("host".into(), "other.test".into())].into(), Default::default()] {
        let result = sender.put_endpoint(v1::Endpoint { headers, ..masked.clone() }).await;
        assert_rejected(result, Code::InvalidArgument, &["endpoint.url", "password"]);
    }
}
