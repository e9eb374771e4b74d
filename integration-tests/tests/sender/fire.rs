//! The Fire RPC.

use std::time::SystemTime;

use hookproof_integration_tests::{
    Receiver, SECRET, build_response, build_signing, from_millis, has_valid_signature, sender::*,
    with_timeout,
};
use hookproof_proto::{
    signing::to_unix_seconds,
    v1::{self, Failure, Shot},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use tonic::Code;

use crate::assertions::assert_rejected;

pub fn build_fire_request(url: &str, shots: Vec<Shot>) -> v1::FireRequest {
    v1::FireRequest {
        url: url.into(),
        signing: Some(build_signing("", SECRET)),
        shots,
        timeout: from_millis(60_000),
        together: false,
    }
}

fn extract_replies(response: tonic::Response<v1::FireResponse>) -> Vec<v1::Reply> {
    response.into_inner().results.into_iter().map(|result| result.reply.unwrap()).collect()
}

#[tokio::test]
async fn each_override_changes_only_its_field_and_nothing_is_stored() {
    let mut sender = SenderFixture::start().await;
    let receiver = Receiver::new(|_| async { build_response(202).map(|_| "noted".into()) });
    let build_valid_shot =
        || Shot { event_id: "one".into(), payload: "{}".into(), ..Default::default() };
    let other_secret = "whsec_b3RoZXI=";
    let shots = vec![
        build_valid_shot(),
        Shot { signed_payload: Some("[]".into()), ..build_valid_shot() },
        Shot { secret: Some(other_secret.into()), ..build_valid_shot() },
        Shot {
            timestamp_offset: Some(prost_types::Duration { seconds: -3600, nanos: 0 }),
            ..build_valid_shot()
        },
        Shot { timestamp: Some("NaN".into()), ..build_valid_shot() },
        Shot { set_headers: [("Webhook-Id".into(), "two".into())].into(), ..build_valid_shot() },
        Shot { remove_headers: vec!["Webhook-Signature".into()], ..build_valid_shot() },
        Shot { abandon: true, ..build_valid_shot() },
    ];
    let replies = extract_replies(
        sender
            .client
            .fire(build_fire_request(&format!("{}?q=1", receiver.url), shots))
            .await
            .unwrap(),
    );
    assert!(replies[..7].iter().all(|reply| reply.status == 202 && reply.body == "noted"));
    assert_eq!((replies[7].status, replies[7].failure()), (0, Failure::Unspecified));

    let requests = receiver.list_requests();
    let validity: Vec<_> = requests[..7]
        .iter()
        .map(|request| has_valid_signature(&build_signing("", SECRET), request))
        .collect();
    assert_eq!(validity, [true, false, false, false, false, false, false]);
    assert!(requests.iter().all(|request| request.body == "{}" && request.target == "/hook?q=1"));
    assert!(has_valid_signature(&build_signing("", other_secret), &requests[2]));
    assert!(
        requests[3].get_header("webhook-timestamp").parse::<u64>().unwrap()
            <= to_unix_seconds(SystemTime::now()) - 3600
    );
    assert_eq!(
        [
            requests[4].get_header("webhook-timestamp"),
            requests[5].get_header("webhook-id"),
            requests[6].get_header("webhook-signature")
        ],
        ["NaN", "two", ""]
    );
    assert_eq!(sender.list_deliveries(None).await, []);
}

#[tokio::test]
async fn together_withholds_each_last_byte_until_all_requests_are_written() {
    let sender = SenderFixture::start().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let build_shot = |size| Shot { payload: vec![b'.'; size].into(), ..Default::default() };
    // The second payload exceeds the socket buffers, so it is fully written only once the test
    // reads it.
    let request = v1::FireRequest {
        together: true,
        ..build_fire_request(
            &format!("http://{}", listener.local_addr().unwrap()),
            vec![build_shot(10), build_shot(30 << 20)],
        )
    };
    let mut client = sender.client.clone();
    let fire_task =
        tokio::spawn(async move { extract_replies(client.fire(request).await.unwrap()) });

    let (mut small_socket, _) = listener.accept().await.unwrap();
    let (mut large_socket, _) = listener.accept().await.unwrap();
    let mut received = Vec::new();
    while !received.ends_with(b".........") {
        small_socket.read_buf(&mut received).await.unwrap();
    }
    assert!(
        received.ends_with(b"\r\n........."),
        "the last byte arrived before the other request was written"
    );
    tokio::spawn(async move { large_socket.read_exact(&mut vec![0; 30 << 20]).await });
    assert_eq!(with_timeout("the last byte", small_socket.read_u8()).await.unwrap(), b'.');
    small_socket.write_all(b"HTTP/1.1 204 X\r\n\r\n").await.unwrap();
    assert_eq!(
        fire_task.await.unwrap().iter().map(|reply| reply.status).collect::<Vec<_>>(),
        [204, 0]
    );
}

#[tokio::test]
async fn unresponsive_receiver_times_out_and_excess_shots_are_rejected() {
    let mut sender = SenderFixture::start().await;
    let unresponsive = Receiver::new(|_| std::future::pending());
    let request = v1::FireRequest {
        timeout: from_millis(50),
        ..build_fire_request(&unresponsive.url, vec![Shot::default()])
    };
    assert_eq!(
        extract_replies(sender.client.fire(request).await.unwrap())[0].failure(),
        Failure::Timeout
    );
    assert_rejected(
        sender
            .client
            .fire(build_fire_request(&unresponsive.url, vec![Shot::default(); 1001]))
            .await,
        Code::InvalidArgument,
        &["--max-shots"],
    );
}
