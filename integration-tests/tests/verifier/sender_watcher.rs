//! The verifier's subscription to the real sender's log.

use std::{fs, path::Path};

use hookproof_integration_tests::{
    Certificate, Process, ReservedPort, build_sender_command, from_millis, with_timeout,
};
use hookproof_proto::v1::{self, DeadLetterReason, State, locator::Place};
use hookproof_runtime::{Dial, dial::SenderClient};
use tempfile::{TempDir, tempdir};

use tonic::Code;

use crate::fixture::*;

struct DaemonPair {
    sender: Process,
    verifier: VerifierFixture,
    store: TempDir,
    /// Reserves the sender's port while the sender is down.
    port: ReservedPort,
}

async fn start_sender(store: &Path, port: &ReservedPort) -> Process {
    Process::start(build_sender_command(store).args(["--listen", &port.address.to_string()])).await
}

async fn enqueue_event(
    mut sender: SenderClient,
    url: &str,
    id: &str,
    policy: v1::RetryPolicy,
) -> String {
    let url = url.into();
    let event_id = id.into();
    let payload = r#"{"id":"in-body"}"#.into();
    let request =
        v1::EnqueueRequest { url, event_id, payload, policy: Some(policy), ..Default::default() };
    sender.enqueue(request).await.unwrap().into_inner().delivery_id
}

impl DaemonPair {
    /// Starts the verifier first, so that it always has to retry its connection to the sender.
    async fn start(flags: &[&str]) -> Self {
        let store = tempdir().unwrap();
        let port = ReservedPort::bind();
        let verifier =
            VerifierFixture::start(&[&["--sender", &port.address.to_string()], flags].concat())
                .await;
        Self { sender: start_sender(store.path(), &port).await, verifier, store, port }
    }

    fn connect_sender(&self) -> SenderClient {
        self.sender.connect().sender()
    }

    async fn send_event(&self, inbox: &Inbox, id: &str, policy: v1::RetryPolicy) -> String {
        enqueue_event(self.connect_sender(), &inbox.url, id, policy).await
    }

    async fn restart_sender(&mut self) {
        self.sender.kill().await;
        self.sender = start_sender(self.store.path(), &self.port).await;
    }
}

async fn assert_verification_passes(inbox: &Inbox, id: &str) -> v1::VerifyResponse {
    let verdict = inbox.verify(inbox.build_verify_request(id, None)).await;
    assert!(verdict.passed, "{}", verdict.report);
    verdict
}

#[tokio::test]
async fn watch_streams_attempts_and_outcome_and_verify_uses_the_senders_policy() {
    let daemons = DaemonPair::start(&[]).await;
    let inbox =
        daemons.verifier.create_inbox([build_status_step(503), build_status_step(200)]).await;
    let mut watch = inbox.watch_events("a").await;
    let (verdict, _) = tokio::join!(
        assert_verification_passes(&inbox, ""),
        daemons.send_event(&inbox, "a", build_declared_policy(3, 20))
    );
    let summaries =
        ["a attempt 1", "a answered 503", "a attempt 2", "a answered 200", "a delivered"];
    assert_eq!(watch.read_event_summaries(5).await, summaries);
    assert_eq!(verdict.policy.unwrap().max_attempts, Some(3));

    let stricter = inbox
        .verify(inbox.build_verify_request("a", Some(build_declared_policy(3, 3_600_000))))
        .await;
    assert_eq!(list_rules(&stricter), ["retry-early"]);
    inbox.post_event("foreign").await;
    let unknown = inbox.try_verify(inbox.build_verify_request("foreign", None)).await.unwrap_err();
    assert_eq!(unknown.code(), Code::InvalidArgument);
}

#[tokio::test]
async fn real_sender_passes_verification_under_every_fault() {
    let daemons = DaemonPair::start(&[]).await;
    use v1::Fault::*;
    let faults = [Reset, Close, Garbage, Hang, Truncate, Drip, Flood];
    let mut script =
        Vec::from(faults.map(|fault| v1::Step { status: 503, ..build_fault_step(fault) }));
    script.push(build_fault_step(Truncate));
    let inbox = daemons.verifier.create_inbox(script).await;
    daemons
        .send_event(
            &inbox,
            "a",
            v1::RetryPolicy { attempt_timeout: from_millis(2000), ..build_declared_policy(20, 30) },
        )
        .await;
    assert_eq!(
        assert_verification_passes(&inbox, "a").await.outcome.unwrap().state(),
        State::Delivered
    );
}

#[tokio::test]
async fn scaled_schedule_expires_at_the_attempt_that_the_evaluator_expects() {
    let daemons = DaemonPair::start(&[]).await;
    let inbox = daemons.verifier.create_inbox([build_status_step(500)]).await;
    let day = 86_400_000;
    let time_scale = Some(864_000.0);
    let policy = v1::RetryPolicy {
        max_age: from_millis(day * 5 / 2),
        time_scale,
        ..build_declared_policy(9, day)
    };
    daemons.send_event(&inbox, "a", policy).await;
    let outcome = assert_verification_passes(&inbox, "a").await.outcome.unwrap();
    assert_eq!((outcome.reason(), outcome.attempts), (DeadLetterReason::Expired, 3));
}

#[tokio::test]
async fn outcome_is_recorded_when_no_attempt_arrives() {
    let closed_port = ReservedPort::bind();
    let daemons =
        DaemonPair::start(&["--public-url", &format!("http://{}", closed_port.address)]).await;
    let inbox = daemons.verifier.create_inbox([]).await;
    daemons.send_event(&inbox, "a", build_declared_policy(2, 10)).await;
    assert_eq!(inbox.watch_events("a").await.read_event_summaries(1).await, ["a dead_lettered"]);

    let verdict = inbox.verify(inbox.build_verify_request("a", None)).await;
    assert_eq!(list_rules(&verdict), ["no-attempt"]);
    assert!(verdict.report.contains("never arrived: connect"), "{}", verdict.report);
}

#[tokio::test]
async fn outcome_is_correlated_by_the_inboxs_event_id_and_only_in_that_inbox() {
    let daemons = DaemonPair::start(&[]).await;
    let event_id = Some(v1::Locator { place: Some(Place::JsonPointer("/id".into())) });
    let request = v1::CreateInboxRequest { event_id, ..Default::default() };
    let inbox = daemons.verifier.try_create_inbox(request).await.unwrap();
    let other = daemons.verifier.create_inbox([build_status_step(400)]).await;
    daemons.send_event(&inbox, "a", build_declared_policy(2, 10)).await;
    enqueue_event(
        daemons.connect_sender(),
        &other.url.replace("127.0.0.1", "localhost"),
        "a",
        build_declared_policy(5, 10),
    )
    .await;

    assert_eq!(
        inbox.watch_events("in-body").await.wait_for_outcome().await.0.state(),
        State::Delivered
    );
    assert_eq!(
        other.watch_events("a").await.wait_for_outcome().await.0.state(),
        State::DeadLettered
    );
    assert_eq!(
        assert_verification_passes(&inbox, "in-body").await.policy.unwrap().max_attempts,
        Some(2)
    );
    assert_eq!(assert_verification_passes(&other, "a").await.policy.unwrap().max_attempts, Some(5));
}

#[tokio::test]
async fn hastened_attempt_is_not_early_and_a_replay_is_a_separate_run() {
    let daemons = DaemonPair::start(&[]).await;
    let inbox = daemons
        .verifier
        .create_inbox([v1::Step { times: 2, ..build_status_step(500) }, build_status_step(200)])
        .await;
    let delivery_id = daemons.send_event(&inbox, "a", build_declared_policy(2, 3_600_000)).await;
    inbox.watch_events("a").await.wait_for_answer().await;
    daemons
        .connect_sender()
        .retry_now(v1::RetryNowRequest { delivery_id, after_attempt: 1 })
        .await
        .unwrap();
    let first = assert_verification_passes(&inbox, "a").await;
    assert!(first.waits[0].excuse.contains("RetryNow"));

    let filter = Some(v1::DeliveryFilter { event_id: "a".into(), ..Default::default() });
    let replay = v1::ReplayRequest {
        filter,
        operator: "ops".into(),
        reason: "fixed".into(),
        ..Default::default()
    };
    daemons.connect_sender().replay(replay).await.unwrap();
    let second = inbox
        .verify(v1::VerifyRequest {
            after_cursor: first.cursor.clone(),
            ..inbox.build_verify_request("a", None)
        })
        .await;
    assert!(second.passed && second.attempts.len() == 1, "{}", second.report);
    assert_eq!(
        inbox.try_watch_events("a", &first.cursor).await.unwrap().wait_for_outcome().await.0.run,
        2
    );
    assert_eq!(assert_verification_passes(&inbox, "a").await.attempts.len(), 2);
}

#[tokio::test]
async fn interrupted_attempt_is_not_counted_and_each_outcome_is_recorded_once() {
    let mut daemons = DaemonPair::start(&[]).await;
    let inbox =
        daemons.verifier.create_inbox([build_barrier_step("never"), build_status_step(200)]).await;
    inbox.set_script("done", [build_status_step(200)]).await;
    daemons.send_event(&inbox, "done", build_declared_policy(1, 0)).await;
    assert_verification_passes(&inbox, "done").await;
    daemons
        .send_event(
            &inbox,
            "a",
            v1::RetryPolicy {
                attempt_timeout: from_millis(100_000),
                ..build_declared_policy(1, 0)
            },
        )
        .await;
    inbox.watch_events("a").await.wait_for_attempt().await;

    let verify_request = inbox.build_verify_request("a", Some(build_declared_policy(1, 0)));
    let (verdict, ()) = tokio::join!(inbox.verify(verify_request), daemons.restart_sender());
    assert!(verdict.passed && verdict.report.contains("interrupted"), "{}", verdict.report);
    let summaries = inbox.watch_events("").await.read_event_summaries(8).await;
    assert_eq!(
        summaries[2..],
        [
            "done delivered",
            "a attempt 1",
            "a answered 0",
            "a attempt 2",
            "a answered 200",
            "a delivered"
        ]
    );
}

#[tokio::test]
async fn sender_with_a_new_store_is_watched_from_its_first_event() {
    let mut daemons = DaemonPair::start(&[]).await;
    let inbox =
        daemons.verifier.create_inbox([build_status_step(400), build_status_step(200)]).await;
    daemons.send_event(&inbox, "a", build_declared_policy(2, 10)).await;
    let first = assert_verification_passes(&inbox, "a").await;

    let _old = std::mem::replace(&mut daemons.store, tempdir().unwrap());
    daemons.restart_sender().await;
    daemons.send_event(&inbox, "a", build_declared_policy(2, 10)).await;
    let verify_request = v1::VerifyRequest {
        after_cursor: first.cursor,
        ..inbox.build_verify_request("a", Some(build_declared_policy(2, 10)))
    };
    let second = inbox.verify(verify_request).await;
    assert!(second.passed, "{}", second.report);
    assert_eq!(second.outcome.unwrap().state(), State::Delivered);
}

#[tokio::test]
async fn recreated_inbox_excludes_the_history_of_its_predecessor() {
    let mut daemons = DaemonPair::start(&[]).await;
    let create_request = v1::CreateInboxRequest { name: "orders".into(), ..Default::default() };
    let old = daemons.verifier.try_create_inbox(create_request.clone()).await.unwrap();
    daemons.send_event(&old, "old", build_declared_policy(1, 0)).await;
    assert_verification_passes(&old, "old").await;

    daemons.sender.kill().await;
    let public_url = format!("http://{}", daemons.verifier.process.get_address("http"));
    let second_verifier = VerifierFixture::start(&[
        "--sender",
        &daemons.port.address.to_string(),
        "--public-url",
        &public_url,
    ])
    .await;
    let inbox = second_verifier.try_create_inbox(create_request).await.unwrap();
    daemons.sender = start_sender(daemons.store.path(), &daemons.port).await;
    daemons.send_event(&inbox, "new", build_declared_policy(1, 0)).await;
    assert_eq!(inbox.watch_events("").await.read_event_summaries(1).await, ["new delivered"]);
}

#[tokio::test]
async fn watcher_uses_the_senders_token_and_tls_and_reports_a_missing_token() {
    let directory = tempdir().unwrap();
    let certificate = Certificate::generate_for_loopback();
    let token_path = directory.path().join("token");
    fs::write(&token_path, "sesame").unwrap();
    let [ca, cert, key, token] =
        [&certificate.ca, &certificate.cert, &certificate.key, &token_path]
            .map(|path| path.to_str().unwrap());
    let auth_flags = ["--tls-cert", cert, "--tls-key", key, "--token-file", token];
    let sender =
        Process::start(build_sender_command(&directory.path().join("store")).args(auth_flags))
            .await;
    let address = sender.get_address("grpc");
    let flags = ["--sender", address, "--sender-ca-file", ca, "--sender-token-file", token];

    let verifier = VerifierFixture::start(&flags).await;
    let inbox = verifier.create_inbox([]).await;
    let dial =
        Dial { address: address.into(), token_file: Some(token.into()), ca_file: Some(ca.into()) };
    enqueue_event(dial.connect().unwrap().sender(), &inbox.url, "a", build_declared_policy(1, 0))
        .await;
    with_timeout("the outcome", assert_verification_passes(&inbox, "a")).await;

    let tokenless = VerifierFixture::start(&flags[..4]).await;
    let inbox = tokenless.create_inbox([]).await;
    let error = inbox.try_verify(inbox.build_verify_request("a", None)).await.unwrap_err();
    assert!(error.message().contains("--sender-token-file"), "{error}");
}
