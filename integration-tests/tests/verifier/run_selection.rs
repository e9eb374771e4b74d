//! `VerifyRequest.run` and `VerifyRequest.await_run_end`.

use hookproof_integration_tests::{Process, build_sender_command, from_millis, sender::HOUR_MS};
use hookproof_proto::v1::{self, State};
use tempfile::tempdir;
use tonic::Code;

use crate::fixture::*;

#[tokio::test]
async fn run_selects_one_run_of_a_replayed_delivery_and_waits_for_it() {
    let store = tempdir().unwrap();
    let sender = Process::start(&mut build_sender_command(store.path())).await;
    let verifier = VerifierFixture::start(&["--sender", sender.get_address("grpc")]).await;
    let inbox = verifier
        .create_inbox([build_status_step(400), build_status_step(404), build_status_step(200)])
        .await;
    let mut client = sender.connect().sender();
    let enqueue = v1::EnqueueRequest {
        url: inbox.url.clone(),
        event_id: "a".into(),
        policy: Some(build_declared_policy(2, 10)),
        ..Default::default()
    };
    client.enqueue(enqueue).await.unwrap();
    let build_request = |run| v1::VerifyRequest { run, ..inbox.build_verify_request("a", None) };

    let replay_twice = async {
        for run in [1, 2] {
            inbox.verify(build_request(run)).await;
            let replay = v1::ReplayRequest {
                filter: Some(v1::DeliveryFilter { event_id: "a".into(), ..Default::default() }),
                operator: "ops".into(),
                reason: "fixed".into(),
                ..Default::default()
            };
            client.replay(replay).await.unwrap();
        }
    };
    let (third, ()) = tokio::join!(inbox.verify(build_request(3)), replay_twice);
    assert!(third.passed, "{}", third.report);
    assert_eq!(third.outcome.unwrap().state(), State::Delivered);

    for (run, expected_status) in [(1, 400), (2, 404), (3, 200)] {
        let response = inbox.verify(build_request(run)).await;
        let statuses: Vec<_> = response.timeline.iter().map(|entry| entry.status).collect();
        assert_eq!((response.outcome.unwrap().run, statuses), (run, vec![expected_status]));
    }

    let unstarted = v1::VerifyRequest {
        timeout: from_millis(50),
        expect_attempts: Some(0),
        ..build_request(5)
    };
    let response = inbox.verify(unstarted).await;
    assert!(response.inconclusive, "{}", response.report);
    assert!(response.report.contains("run 5 has not started"), "{}", response.report);

    let ended = v1::VerifyRequest { after_cursor: third.cursor, ..build_request(2) };
    let error = inbox.try_verify(ended).await.unwrap_err();
    assert_eq!(error.code(), Code::InvalidArgument);
    assert!(error.message().starts_with("run: "), "{error}");

    inbox.post_event("external").await;
    let external = v1::VerifyRequest {
        run: 2,
        ..inbox.build_verify_request("external", Some(build_declared_policy(1, 0)))
    };
    let error = inbox.try_verify(external).await.unwrap_err();
    assert!(error.message().contains("has no delivery of event"), "{error}");
}

#[tokio::test]
async fn latest_run_of_a_purged_delivery_is_its_last_recorded_run() {
    let store = tempdir().unwrap();
    let sender = Process::start(&mut build_sender_command(store.path())).await;
    let verifier = VerifierFixture::start(&["--sender", sender.get_address("grpc")]).await;
    let inbox = verifier.create_inbox([build_status_step(400), build_status_step(200)]).await;
    let mut client = sender.connect().sender();
    let policy = Some(build_declared_policy(2, 10));
    let enqueue = v1::EnqueueRequest {
        url: inbox.url.clone(),
        event_id: "a".into(),
        policy: policy.clone(),
        ..Default::default()
    };
    client.enqueue(enqueue).await.unwrap();
    let request = inbox.build_verify_request("a", policy);
    let filter = Some(v1::DeliveryFilter { event_id: "a".into(), ..Default::default() });
    inbox.verify(v1::VerifyRequest { run: 1, ..request.clone() }).await;
    let replay = v1::ReplayRequest {
        filter: filter.clone(),
        operator: "ops".into(),
        reason: "fixed".into(),
        ..Default::default()
    };
    client.replay(replay).await.unwrap();
    inbox.verify(v1::VerifyRequest { run: 2, ..request.clone() }).await;
    assert_eq!(client.purge(v1::PurgeRequest { filter }).await.unwrap().get_ref().purged, 1);

    let outcome = inbox.verify(v1::VerifyRequest { latest_run: true, ..request }).await.outcome;
    assert_eq!(outcome.map(|outcome| (outcome.run, outcome.state())), Some((2, State::Delivered)));
}

#[tokio::test]
async fn run_of_a_replay_requires_a_followed_sender() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([]).await;
    let request = v1::VerifyRequest {
        run: 2,
        ..inbox.build_verify_request("a", Some(build_declared_policy(1, 0)))
    };
    let error = inbox.try_verify(request).await.unwrap_err();
    assert_eq!(error.code(), Code::InvalidArgument);
    assert!(
        error.message().starts_with("run: ") && error.message().contains("--sender"),
        "{error}"
    );
}

#[tokio::test]
async fn await_run_end_records_the_attempts_after_the_first_finding() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier
        .create_inbox([v1::Step { times: 2, ..build_status_step(500) }, build_status_step(200)])
        .await;
    inbox.post_event("a").await;
    inbox.post_event("a").await;
    let request = inbox.build_verify_request("a", Some(build_declared_policy(3, HOUR_MS)));

    let send_last_attempt = async {
        let at_first_finding = inbox.verify(request.clone()).await;
        assert_eq!(list_rules(&at_first_finding), ["retry-early"]);
        inbox.post_event("a").await;
    };
    let awaiting = v1::VerifyRequest { await_run_end: true, ..request.clone() };
    let (response, ()) = tokio::join!(inbox.verify(awaiting), send_last_attempt);
    assert_eq!(list_rules(&response), ["retry-early", "retry-early"]);
    assert_eq!(response.attempts.len(), 3);
}

#[tokio::test]
async fn await_run_end_reports_a_missing_retry_after_the_idle_timeout() {
    let verifier = VerifierFixture::start(&[]).await;
    let inbox = verifier.create_inbox([build_status_step(500)]).await;
    inbox.post_event("a").await;
    let request = v1::VerifyRequest {
        await_run_end: true,
        late_tolerance: from_millis(10),
        ..inbox.build_verify_request("a", Some(build_declared_policy(2, 10)))
    };
    let start = std::time::Instant::now();
    assert_eq!(list_rules(&inbox.verify(request).await), ["retry-missing"]);
    assert!(start.elapsed().as_secs() >= 1, "returned after {:?}", start.elapsed());
}
