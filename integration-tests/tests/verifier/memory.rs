//! Eviction and rejection under `--max-memory`.

use futures_util::{StreamExt, future::join_all, stream};
use hookproof_proto::v1;
use tonic::Code;

use crate::fixture::*;

async fn post_filler_events(inbox: &Inbox, event_count: usize, body_size: usize) {
    let post = |number| {
        fetch_status(inbox.build_post(&format!("filler-{number}")).body(vec![0; body_size]))
    };
    stream::iter(0..event_count).map(post).buffer_unordered(8).count().await;
}

#[tokio::test]
async fn bodies_are_evicted_first_and_a_changed_payload_is_detected_by_hash() {
    let verifier = VerifierFixture::start(&["--max-memory", "4MiB"]).await;
    let inbox = verifier.create_inbox([build_status_step(500)]).await;
    fetch_status(inbox.build_post("a").body("one")).await;
    post_filler_events(&inbox, 40, 100_000).await;
    fetch_status(inbox.build_post("a").body("two")).await;

    let attempts = inbox.list_attempts("a").await;
    let bodies: Vec<_> = attempts
        .iter()
        .map(|attempt| (&attempt.body[..], attempt.body_size, attempt.body_dropped))
        .collect();
    assert_eq!(bodies, [(&b""[..], 3, true), (b"two", 3, false)]);
    assert_eq!(
        list_rules(
            &inbox.verify(inbox.build_verify_request("a", Some(build_declared_policy(2, 0)))).await
        ),
        ["payload-changed"]
    );
}

#[tokio::test]
async fn evicted_event_is_out_of_range_and_keeps_its_script_position() {
    let verifier = VerifierFixture::start(&["--max-memory", "4MiB"]).await;
    let inbox = verifier.create_inbox([build_status_step(500), build_status_step(200)]).await;
    inbox.set_script("held", [build_barrier_step("gate")]).await;
    let _held = inbox.send_raw_post("held").await;
    inbox.watch_events("held").await.wait_for_attempt().await;
    assert_eq!([inbox.post_event("idle").await, inbox.post_event("watched").await], [500, 500]);
    let _watch = inbox.watch_events("watched").await;
    post_filler_events(&verifier.create_inbox([]).await, 1800, 10).await;

    for code in [
        inbox.try_list_attempts(inbox.build_list_request("idle")).await.unwrap_err().code(),
        inbox.try_watch_events("idle", "").await.unwrap_err().code(),
        inbox.try_watch_events("", "").await.unwrap_err().code(),
        inbox
            .try_verify(inbox.build_verify_request("idle", Some(build_declared_policy(2, 0))))
            .await
            .unwrap_err()
            .code(),
    ] {
        assert_eq!(code, Code::OutOfRange);
    }
    assert_eq!(inbox.post_event("idle").await, 200);
    assert_eq!(
        [inbox.list_attempts("held").await.len(), inbox.list_attempts("watched").await.len()],
        [1, 1]
    );
}

#[tokio::test]
async fn script_restart_after_eviction_of_its_position_is_reported() {
    let verifier = VerifierFixture::start(&["--max-memory", "2MiB"]).await;
    let inbox = verifier.create_inbox([build_status_step(500), build_status_step(200)]).await;
    inbox.post_event("old").await;
    post_filler_events(&inbox, 4000, 0).await;
    assert_eq!(
        inbox.try_list_attempts(inbox.build_list_request("old")).await.unwrap_err().code(),
        Code::OutOfRange
    );
    assert_eq!(inbox.post_event("old").await, 500);
    assert!(inbox.list_attempts("old").await[0].detail.contains("started again"));
}

#[tokio::test]
async fn continuously_active_event_is_evicted_too() {
    let verifier = VerifierFixture::start(&["--max-memory", "2MiB"]).await;
    let inbox = verifier.create_inbox([]).await;
    stream::iter(0..3000).map(|_| inbox.post_event("same")).buffer_unordered(8).count().await;
    assert_eq!(
        inbox.try_list_attempts(inbox.build_list_request("same")).await.unwrap_err().code(),
        Code::OutOfRange
    );
    inbox.post_event("new").await;
    assert_eq!(inbox.list_attempts("new").await.len(), 1);
}

#[tokio::test]
async fn max_size_payloads_and_a_stalled_subscriber_stay_within_the_limit() {
    let verifier = VerifierFixture::start(&["--max-memory", "256MiB"]).await;
    let inbox = verifier.create_inbox([]).await;
    let _stalled_subscriber = inbox.watch_events("").await;
    let body = bytes::Bytes::from(vec![7; 32 << 20]);
    let posts = (0..24)
        .map(|number| fetch_status(inbox.build_post(&number.to_string()).body(body.clone())));
    assert_eq!(join_all(posts).await, [200; 24]);
    let peak_mib = verifier.process.read_memory_mib("VmHWM");
    assert!(peak_mib < 256.0, "{peak_mib} MiB");
}

#[tokio::test]
async fn scripts_that_exceed_the_limit_are_rejected_with_the_flag_name() {
    let verifier = VerifierFixture::start(&["--max-memory", "2MiB"]).await;
    let script = vec![v1::Step { body: vec![0; 200_000].into(), ..build_status_step(200) }];
    let request = v1::CreateInboxRequest { script, ..Default::default() };
    let first = verifier.try_create_inbox(request.clone()).await.unwrap();
    let error = verifier.try_create_inbox(request.clone()).await.err().unwrap();
    assert_eq!(
        (error.code(), error.message().contains("--max-memory")),
        (Code::ResourceExhausted, true)
    );
    verifier
        .connect_client()
        .delete_inbox(v1::DeleteInboxRequest { inbox: first.name })
        .await
        .unwrap();
    verifier.try_create_inbox(request).await.unwrap();
}
