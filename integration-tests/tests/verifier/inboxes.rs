//! Scripts, barriers, Watch and ListAttempts.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use hookproof_integration_tests::from_millis;
use hookproof_proto::v1::{self, State};
use tonic::Code;

use crate::fixture::*;

#[tokio::test]
async fn each_event_has_its_own_script_position_and_the_last_step_repeats() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier
        .create_inbox([
            v1::Step { times: 2, ..build_status_step(500) },
            build_status_step(429),
            build_status_step(204),
        ])
        .await;
    let mut statuses = Vec::new();
    for id in ["a", "b", "a", "a", "b", "a", "a"] {
        statuses.push(inbox.post_event(id).await);
    }
    assert_eq!(statuses, [500, 500, 500, 429, 500, 204, 204]);
    let attempts = inbox.list_attempts("a").await;
    assert_eq!(attempts.iter().map(|attempt| attempt.number).collect::<Vec<_>>(), [1, 2, 3, 4, 5]);
    assert_eq!((attempts[0].gap.is_some(), attempts[1].gap.is_some()), (false, true));
}

#[tokio::test]
async fn concurrent_attempts_of_one_event_each_consume_one_step() {
    let verifier = VerifierFixture::start(&["--threads", "2"]).await;
    let inbox = verifier.create_inbox((500..550).map(build_status_step).collect::<Vec<_>>()).await;
    let mut statuses = join_all((0..50).map(|_| inbox.post_event("a"))).await;
    statuses.sort_unstable();
    assert_eq!(statuses, (500..550).collect::<Vec<_>>());
}

#[tokio::test]
async fn set_script_applies_to_one_event_or_to_new_events() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_status_step(500)]).await;
    inbox.set_script("own", [build_status_step(201), build_status_step(202)]).await;
    assert_eq!(inbox.post_event("old").await, 500);
    inbox.set_script("", [build_status_step(503)]).await;
    assert_eq!([inbox.post_event("old").await, inbox.post_event("new").await], [500, 503]);
    assert_eq!([inbox.post_event("own").await, inbox.post_event("own").await], [201, 202]);
    inbox.set_script("old", [build_status_step(410), build_status_step(200)]).await;
    assert_eq!([inbox.post_event("old").await, inbox.post_event("old").await], [410, 200]);
}

#[tokio::test]
async fn queued_scripts_are_assigned_to_new_events_in_order() {
    let verifier = VerifierFixture::start(&[]).await;
    let event_id =
        Some(v1::Locator { place: Some(v1::locator::Place::Header("x-event-id".into())) });
    let request = v1::CreateInboxRequest { event_id, ..Default::default() };
    let inbox = verifier.try_create_inbox(request).await.unwrap();
    inbox.post_event("stray").await;
    for (script, number) in [(vec![build_status_step(501)], 2), (vec![build_status_step(502)], 3)] {
        let inbox = inbox.name.clone();
        let event_id = String::new();
        let request = v1::SetScriptRequest { inbox, event_id, script, once: true };
        let queued = verifier.connect_client().set_script(request).await.unwrap();
        assert_eq!(queued.into_inner().event_number, number);
    }
    let mut statuses = Vec::new();
    for id in ["", "a", "a", "b", "c"] {
        statuses.push(inbox.post_event(id).await);
    }
    assert_eq!(statuses, [400, 501, 501, 502, 200]);
}

#[tokio::test]
async fn step_sends_its_headers_and_body_and_rounds_retry_after_up() {
    let verifier = VerifierFixture::start(&[]).await;
    let headers = [("x-reason".into(), "busy".into())].into();
    let seconds = v1::Step {
        headers,
        body: "later".into(),
        retry_after: from_millis(1200),
        ..build_status_step(429)
    };
    let date = v1::Step {
        retry_after: from_millis(90_000),
        retry_after_as_date: true,
        ..build_status_step(503)
    };
    let inbox = verifier.create_inbox([seconds, date]).await;

    let response = inbox.build_post("a").send().await.unwrap();
    assert_eq!(
        (&response.headers()["retry-after"], &response.headers()["x-reason"]),
        (&2.into(), &"busy".parse().unwrap())
    );
    assert_eq!(response.text().await.unwrap(), "later");

    let before = SystemTime::now();
    let response = inbox.build_post("a").send().await.unwrap();
    let header = response.headers()["retry-after"].to_str().unwrap();
    assert!(httpdate::parse_http_date(header).unwrap() >= before + Duration::from_secs(90));
    assert_eq!(inbox.list_attempts("a").await[1].answer.as_ref().unwrap().retry_after, header);
}

#[tokio::test]
async fn delayed_attempt_is_streamed_on_arrival_and_answered_after_the_delay() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier
        .create_inbox([v1::Step { delay: from_millis(3_600_000), ..build_status_step(200) }])
        .await;
    let _waiting = inbox.send_raw_post("slow").await;
    assert_eq!(inbox.watch_events("slow").await.wait_for_attempt().await.answer, None);

    inbox
        .set_script("brief", [v1::Step { delay: from_millis(80), ..build_status_step(200) }])
        .await;
    inbox.post_event("brief").await;
    assert!(
        to_duration(inbox.watch_events("brief").await.wait_for_answer().await.duration)
            >= Duration::from_millis(80)
    );
}

#[tokio::test]
async fn barrier_holds_requests_until_released_and_then_stays_open() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_barrier_step("gate")]).await;
    let mut watch = inbox.watch_events("").await;
    let mut held = [inbox.send_raw_post("a").await, inbox.send_raw_post("b").await];
    let abandoning_socket = inbox.send_raw_post("c").await;
    for _ in 0..3 {
        assert_eq!(watch.wait_for_attempt().await.answer, None);
    }
    drop(abandoning_socket);
    assert!(watch.wait_for_answer().await.abandoned);

    assert_eq!([inbox.release_barrier("other").await, inbox.release_barrier("gate").await], [0, 2]);
    for socket in &mut held {
        read_until(socket, "200 OK").await;
    }
    assert_eq!((inbox.post_event("d").await, inbox.release_barrier("gate").await), (200, 0));
}

#[tokio::test]
async fn late_or_resumed_subscriber_misses_no_event() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_status_step(500), build_status_step(200)]).await;
    inbox.post_event("a").await;
    inbox.post_event("b").await;
    let cursor = inbox.watch_events("").await.read_event().await.cursor;
    let mut resumed = inbox.try_watch_events("", &cursor).await.unwrap();
    inbox.post_event("a").await;
    inbox.report_outcome("a", State::Delivered).await;

    let expected = [
        "a answered 500",
        "b attempt 1",
        "b answered 500",
        "a attempt 2",
        "a answered 200",
        "a delivered",
    ];
    assert_eq!(resumed.read_event_summaries(6).await, expected);
    let mut late = inbox.watch_events("a").await;
    assert_eq!(
        late.read_event_summaries(5).await,
        ["a attempt 1", expected[0], expected[3], expected[4], expected[5]]
    );
    assert_eq!(
        late.try_read_event().await.unwrap(),
        None,
        "one event's stream ends with its outcome"
    );
}

#[tokio::test]
async fn outcome_is_streamed_after_the_end_of_an_abandoned_attempt() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_fault_step(v1::Fault::Hang)]).await;
    let mut watch = inbox.watch_events("a").await;
    let _never_closed = inbox.send_raw_post("a").await;
    watch.wait_for_attempt().await;
    inbox.report_outcome("a", State::DeadLettered).await;
    assert_eq!(watch.read_event_summaries(2).await, ["a answered 0", "a dead_lettered"]);
}

#[tokio::test]
async fn each_of_1000_subscribers_receives_only_its_event() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    let ids: Vec<_> = (0..1000).map(|number| format!("e{number}")).collect();
    let watches = join_all(ids.iter().map(|id| inbox.watch_events(id))).await;
    for id in ids.iter().rev() {
        inbox.post_event(id).await;
    }
    for (id, mut watch) in ids.iter().zip(watches) {
        assert_eq!(
            watch.read_event_summaries(2).await,
            [format!("{id} attempt 1"), format!("{id} answered 200")]
        );
    }
}

#[tokio::test]
async fn pages_list_each_attempt_once_and_stay_under_4_mib() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    for number in 0..30 {
        fetch_status(inbox.build_post(&number.to_string()).body(vec![b'x'; 300 * 1024])).await;
    }
    let mut request = inbox.build_list_request("");
    let mut ids = Vec::new();
    loop {
        let page = inbox.try_list_attempts(request.clone()).await.unwrap();
        assert!(prost::Message::encoded_len(&page) < 4 << 20);
        assert!(
            page.attempts
                .iter()
                .all(|attempt| (attempt.body.len(), attempt.body_size) == (256 << 10, 300 << 10))
        );
        ids.extend(page.attempts.iter().map(|attempt| attempt.event_id.parse::<u32>().unwrap()));
        if page.next_page_token.is_empty() {
            break;
        }
        request.page_token = page.next_page_token;
    }
    assert_eq!(ids, (0..30).collect::<Vec<_>>());
    let whole_bodies_request = v1::ListAttemptsRequest {
        whole_bodies: true,
        page_size: 1,
        ..inbox.build_list_request("")
    };
    let page = inbox.try_list_attempts(whole_bodies_request).await.unwrap();
    assert_eq!(
        page.attempts.iter().map(|attempt| attempt.body.len()).collect::<Vec<_>>(),
        [300 << 10]
    );
}

#[tokio::test]
async fn deleting_an_inbox_closes_its_streams_and_invalidates_its_cursors() {
    let verifier = VerifierFixture::start(&[]).await;
    let create_request = v1::CreateInboxRequest {
        name: "orders".into(),
        script: vec![build_barrier_step("b")],
        ..Default::default()
    };
    let inbox = verifier.try_create_inbox(create_request.clone()).await.unwrap();
    assert_eq!(
        verifier.try_create_inbox(create_request.clone()).await.err().unwrap().code(),
        Code::AlreadyExists
    );
    let mut watch = inbox.watch_events("").await;
    let mut held = inbox.send_raw_post("a").await;
    let cursor = watch.read_event().await.cursor;

    verifier
        .connect_client()
        .delete_inbox(v1::DeleteInboxRequest { inbox: "orders".into() })
        .await
        .unwrap();
    let stream_end = loop {
        if let Err(status) = watch.try_read_event().await {
            break status;
        }
    };
    assert_eq!(stream_end.code(), Code::NotFound);
    assert_eq!(read_to_end(&mut held).await.unwrap(), "");
    assert_eq!(inbox.post_event("a").await, 404);
    let recreated = verifier.try_create_inbox(create_request).await.unwrap();
    assert_eq!(recreated.try_watch_events("", &cursor).await.unwrap_err().code(), Code::OutOfRange);
    assert_eq!(
        recreated.try_watch_events("", "nonsense").await.unwrap_err().code(),
        Code::InvalidArgument
    );
}

#[tokio::test]
async fn default_inbox_accepts_any_path_and_public_url_keeps_its_prefix() {
    let verifier = VerifierFixture::start(&[
        "--default-inbox",
        "all",
        "--public-url",
        "https://tunnel.example/t/",
    ])
    .await;
    let default_inbox = verifier
        .try_create_inbox(v1::CreateInboxRequest { name: "all".into(), ..Default::default() })
        .await
        .unwrap();
    let other = verifier.create_inbox([build_status_step(201)]).await;
    assert_eq!(default_inbox.url, "https://tunnel.example/t/inbox/all");
    let post_to_path = async |path: &str| {
        let url = format!("http://{}{path}", verifier.process.get_address("http"));
        Inbox { url, ..default_inbox.clone() }.post_event("a").await
    };
    assert_eq!(post_to_path("/hooks/stripe?v=1").await, 200);
    assert_eq!(post_to_path(&format!("/t/inbox/{}/below", other.name)).await, 201);
    assert_eq!(post_to_path(&format!("/inbox/{}", other.name)).await, 201);
    assert_eq!(default_inbox.list_attempts("a").await[0].path, "/hooks/stripe?v=1");
}

#[tokio::test]
async fn sigterm_closes_held_requests_and_streams_and_exits_with_status_0() {
    let mut verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_fault_step(v1::Fault::Hang)]).await;
    let mut watch = inbox.watch_events("other").await;
    let _held = inbox.send_raw_post("a").await;
    inbox.watch_events("a").await.wait_for_attempt().await;
    let (exit, stream_end) = tokio::join!(verifier.process.terminate(), watch.try_read_event());
    assert!(exit.success());
    assert_eq!(stream_end.unwrap_err().code(), Code::Unavailable);
}
