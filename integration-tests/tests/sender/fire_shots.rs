//! The fields of a shot that control its method and the timing of its bytes.

use std::time::{Duration, Instant};

use hookproof_integration_tests::{Receiver, from_millis, sender::*, with_timeout};
use hookproof_proto::v1::{self, Shot};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::fire::build_fire_request;

/// Fires `shot`, and returns the bytes of its request, with the time at which Fire was called.
async fn capture_request(shot: Shot) -> (String, Instant) {
    let mut sender = SenderFixture::start().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let payload = shot.payload.clone();
    let url = format!("http://{}/hook", listener.local_addr().unwrap());
    let read_request = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        let mut received = Vec::new();
        while !received.ends_with(&payload) {
            assert_ne!(socket.read_buf(&mut received).await.unwrap(), 0);
        }
        socket.write_all(b"HTTP/1.1 204 X\r\n\r\n").await.unwrap();
        String::from_utf8(received).unwrap()
    };
    let started_at = Instant::now();
    let (response, text) = tokio::join!(
        sender.client.fire(build_fire_request(&url, vec![shot])),
        with_timeout("the request", read_request)
    );
    assert_eq!(response.unwrap().into_inner().results[0].reply.as_ref().unwrap().status, 204);
    (text, started_at)
}

#[tokio::test]
async fn method_is_sent_as_given_and_defaults_to_post() {
    for (method, expected) in [("", "POST /hook "), ("PATCH", "PATCH /hook ")] {
        let shot = Shot { method: method.into(), payload: "{}".into(), ..Default::default() };
        let (text, _) = capture_request(shot).await;
        assert!(text.starts_with(expected), "{text}");
    }
}

#[tokio::test]
async fn each_split_offset_adds_a_pause_and_the_body_is_unchanged() {
    let payload = "é☃😀 and more";
    let split_offsets = (1..=10).collect();
    let shot = Shot { payload: payload.into(), split_offsets, ..Default::default() };
    let (text, started_at) = capture_request(shot).await;
    assert!(text.ends_with(&format!("\r\n\r\n{payload}")), "{text}");
    // A busy machine can only lengthen the ten pauses.
    assert!(started_at.elapsed() >= Duration::from_millis(200));
}

#[tokio::test]
async fn start_delay_postpones_only_its_own_shot() {
    let mut sender = SenderFixture::start().await;
    for together in [false, true] {
        let receiver = Receiver::with_status(200);
        let start_delay = if together { from_millis(60_000) } else { from_millis(200) };
        let delayed = Shot { event_id: "delayed".into(), start_delay, ..Default::default() };
        let prompt = Shot { event_id: "prompt".into(), ..Default::default() };
        let shots = if together { vec![delayed, prompt] } else { vec![prompt, delayed] };
        let request = v1::FireRequest { together, ..build_fire_request(&receiver.url, shots) };
        if together {
            // The second shot arrives while the first is still withheld.
            tokio::select! {
                result = sender.client.fire(request) => panic!("no shot was withheld: {result:?}"),
                requests = receiver.wait_for_requests(1) => {
                    let ids: Vec<_> = requests.iter().map(|request| request.get_event_id()).collect();
                    assert_eq!(ids, ["prompt"]);
                }
            }
        } else {
            sender.client.fire(request).await.unwrap();
            let requests = receiver.list_requests();
            let gap = requests[1].received_at - requests[0].received_at;
            assert!(gap >= Duration::from_millis(200), "{gap:?}");
        }
    }
}
