//! Watch and Verify when the followed sender removes, repeats or has yet to accept a delivery, or
//! when that delivery is older than its inbox.

use std::time::Duration;

use futures_util::future::join_all;
use hookproof_integration_tests::{from_millis, sender::*};
use hookproof_proto::{error::get_reason, v1};

use crate::{cluster::*, fixture::*};

async fn read_gap_reason(stream: &mut EventStream) -> String {
    get_reason(&stream.try_wait_for_outcome().await.unwrap_err()).unwrap()
}

fn assert_records_missing(verdict: &v1::VerifyResponse, cause: &str) {
    assert!(verdict.inconclusive && verdict.report.contains(cause), "{}", verdict.report);
}

#[tokio::test]
async fn outcome_reaches_watch_and_verify_although_purge_follows_at_once() {
    let cluster = Cluster::start(&[]).await;
    let inbox = cluster.recreate_inbox("orders", &[200]).await;
    let deliver_and_purge = async |event_id: String| {
        let stream = inbox.watch_events(&event_id).await;
        let id = cluster.enqueue_event(&inbox, &event_id).await;
        cluster.sender.wait_for_outcome(&id).await;
        cluster.sender.purge_deliveries(filter_by_id(&id)).await;
        stream
    };
    let mut streams = join_all((0..32).map(|index| deliver_and_purge(index.to_string()))).await;
    cluster.disconnect_verifier();
    streams.push(deliver_and_purge("disconnected".into()).await);
    cluster.connect_verifier();
    for mut stream in streams {
        assert_eq!(stream.wait_for_outcome().await.0.last_status, 200);
    }
    let request = inbox.build_verify_request("disconnected", Some(build_policy(HOUR_MS, 5)));
    let verdict = inbox.verify(request).await;
    assert!(verdict.passed, "{}", verdict.report);
}

#[tokio::test]
async fn expired_cursor_ends_only_the_watches_whose_outcome_cannot_come() {
    let mut cluster = Cluster::start(&[]).await;
    let inbox = cluster.recreate_inbox("orders", &[200]).await;
    for event_id in ["expired", "pending"] {
        inbox.set_script(event_id, [build_status_step(503), build_status_step(200)]).await;
    }
    // Only a report proves that the run is the followed sender's.
    let expired_id = cluster.enqueue_event(&inbox, "expired").await;
    cluster.sender.wait_for_attempt(&expired_id, 1).await;
    cluster.wait_until_synchronized().await;
    inbox.post_event("external").await;
    let event_ids = ["expired", "unseen", "pending", "external", ""];
    let streams = join_all(event_ids.map(|event_id| inbox.watch_events(event_id))).await;
    let [mut expired, mut unseen, mut pending, mut external, mut all] = streams.try_into().unwrap();

    cluster.disconnect_verifier();
    cluster.sender.retry_now(&expired_id, 1).await.unwrap();
    cluster.sender.wait_for_outcome(&expired_id).await;
    let pending_id = cluster.enqueue_event(&inbox, "pending").await;
    cluster.sender.wait_for_attempt(&pending_id, 1).await;
    cluster.expire_deliveries().await;
    cluster.connect_verifier();

    assert_eq!(read_gap_reason(&mut expired).await, "OUTCOME_LOST");
    assert_eq!(read_gap_reason(&mut unseen).await, "SENDER_GAP");
    assert_eq!(read_gap_reason(&mut inbox.watch_events("expired").await).await, "OUTCOME_LOST");
    let request = inbox.build_verify_request("expired", Some(build_policy(HOUR_MS, 5)));
    assert_records_missing(&inbox.verify(request).await, "no longer has this run");

    cluster.sender.retry_now(&pending_id, 1).await.unwrap();
    assert_eq!(pending.wait_for_outcome().await.0.attempts, 2);
    inbox.report_outcome("external", v1::State::Delivered).await;
    external.wait_for_outcome().await;
    let cursor = parse_resume_cursor(&all.try_wait_for_outcome().await.unwrap_err());
    // A stream that resumes across the gap is notified once, although it was not open at the time.
    let gap = inbox.try_watch_events("", &cursor).await.err().unwrap();
    assert_eq!(get_reason(&gap).unwrap(), "SENDER_GAP");
    let mut resumed = inbox.try_watch_events("unseen", &cursor).await.unwrap();
    assert_eq!(read_gap_reason(&mut resumed).await, "SENDER_GAP");
    let mut resumed = inbox.try_watch_events("", &parse_resume_cursor(&gap)).await.unwrap();
    assert_eq!(resumed.wait_for_outcome().await.0.attempts, 2);
}

#[tokio::test]
async fn restored_sender_adds_its_new_outcome_and_loses_the_runs_after_its_backup() {
    let mut cluster = Cluster::start(&[]).await;
    let inbox = cluster.recreate_inbox("orders", &[500, 400, 200]).await;
    let id = cluster.enqueue_event(&inbox, "repeated").await;
    cluster.sender.wait_for_attempt(&id, 1).await;
    let restored_store = cluster.copy_store().await;
    cluster.sender.retry_now(&id, 1).await.unwrap();
    let first = inbox.verify(inbox.build_verify_request("repeated", None)).await;
    assert!(first.passed, "{}", first.report);
    let mut lost = inbox.watch_events("lost").await;
    cluster.sender.wait_for_attempt(&cluster.enqueue_event(&inbox, "lost").await, 1).await;
    cluster.wait_until_synchronized().await;

    cluster.restart_sender(restored_store, &[]).await;
    let request = v1::VerifyRequest { run: 1, ..inbox.build_verify_request("repeated", None) };
    assert_records_missing(&inbox.verify(request).await, "a restore");
    cluster.sender.retry_now(&id, 1).await.unwrap();
    let mut repeated = inbox.try_watch_events("repeated", &first.cursor).await.unwrap();
    assert_eq!(repeated.wait_for_outcome().await.0.last_status, 200);
    let request = inbox.build_verify_request("repeated", None);
    let second = inbox.verify(v1::VerifyRequest { after_cursor: first.cursor, ..request }).await;
    assert_records_missing(&second, "a restore");
    assert_eq!(read_gap_reason(&mut lost).await, "OUTCOME_LOST");
}

#[tokio::test]
async fn run_that_began_before_its_inbox_is_inconclusive_and_its_replay_passes() {
    let cluster = Cluster::start(&[]).await;
    let old_inbox = cluster.recreate_inbox("orders", &[500]).await;
    old_inbox.set_script("ended", [build_status_step(400)]).await;
    let ended_id = cluster.enqueue_event(&old_inbox, "ended").await;
    let pending_id = cluster.enqueue_event(&old_inbox, "pending").await;
    cluster.sender.wait_for_outcome(&ended_id).await;
    cluster.sender.wait_for_attempt(&pending_id, 1).await;

    let inbox = cluster.recreate_inbox("orders", &[200]).await;
    let verify_run = async |event_id, run| {
        inbox.verify(v1::VerifyRequest { run, ..inbox.build_verify_request(event_id, None) }).await
    };
    for event_id in ["pending", "ended"] {
        let request = inbox.build_verify_request(event_id, None);
        let verdict = inbox.verify(v1::VerifyRequest { timeout: from_millis(20), ..request }).await;
        assert!(verdict.inconclusive, "{}", verdict.report);
    }
    assert_records_missing(&verify_run("ended", 1).await, "preceded this inbox");
    cluster.sender.retry_now(&pending_id, 1).await.unwrap();
    assert_records_missing(&verify_run("pending", 0).await, "preceded this inbox");

    let error = inbox.watch_events("ended").await.try_wait_for_outcome().await.unwrap_err();
    assert_eq!(get_reason(&error).unwrap(), "OUTCOME_LOST");
    let mut resumed = inbox.try_watch_events("ended", &parse_resume_cursor(&error)).await.unwrap();

    cluster.sender.replay_deliveries(filter_by_id(&ended_id), "").await;
    let replayed = verify_run("ended", 2).await;
    assert!(replayed.passed, "{}", replayed.report);
    assert_eq!(resumed.wait_for_outcome().await.0.run, 2);

    // A request without `x-attempt` after the outcome is no part of the run.
    inbox.post_event("ended").await;
    let repeated = verify_run("ended", 2).await;
    assert!(repeated.passed && repeated.attempts.len() == 1, "{}", repeated.report);
}

#[tokio::test]
async fn verify_evaluates_the_current_delivery_of_an_event_id_that_was_reused() {
    let cluster = Cluster::start(&[]).await;
    let inbox = cluster.recreate_inbox("orders", &[400, 401, 402, 200]).await;
    for statuses in [[400, 401], [402, 200]] {
        let id = cluster.enqueue_event(&inbox, "a").await;
        for (run, expected_status) in (1..).zip(statuses) {
            if run > 1 {
                cluster.sender.replay_deliveries(filter_by_id(&id), "").await;
            }
            let request = v1::VerifyRequest { run, ..inbox.build_verify_request("a", None) };
            let verdict = inbox.verify(request).await;
            assert!(verdict.passed, "{}", verdict.report);
            assert_eq!(verdict.outcome.unwrap().last_status, expected_status);
        }
        cluster.sender.purge_deliveries(filter_by_id(&id)).await;
    }
}

#[tokio::test]
async fn run_whose_request_was_evicted_before_its_report_is_inconclusive() {
    let cluster = Cluster::start(&["--max-memory", "2MiB"]).await;
    let inbox = cluster.recreate_inbox("orders", &[400, 200]).await;
    cluster.disconnect_verifier();
    let id = cluster.enqueue_event(&inbox, "a").await;
    cluster.sender.wait_for_outcome(&id).await;
    cluster.sender.replay_deliveries(filter_by_id(&id), "").await;
    cluster.sender.wait_for_outcome(&id).await;
    cluster.evict_records().await;
    cluster.wait_until_synchronized().await;
    let request = v1::VerifyRequest { run: 2, ..inbox.build_verify_request("a", None) };
    assert_records_missing(&inbox.verify(request).await, "evicted");
}

#[tokio::test]
async fn restored_delivery_is_not_verified_by_the_requests_of_a_later_one() {
    let mut cluster = Cluster::start(&[]).await;
    let id = cluster.enqueue_event(&cluster.recreate_inbox("orders", &[200]).await, "a").await;
    cluster.sender.wait_for_outcome(&id).await;
    let restored_store = cluster.copy_store().await;
    cluster.sender.purge_deliveries(filter_by_id(&id)).await;
    let inbox = cluster.recreate_inbox("orders", &[200]).await;
    cluster.enqueue_event(&inbox, "a").await;
    inbox.watch_events("a").await.wait_for_outcome().await;

    cluster.restart_sender(restored_store, &[]).await;
    cluster.wait_until_synchronized().await;
    let request = inbox.build_verify_request("a", None);
    let request = v1::VerifyRequest { run: 1, timeout: from_millis(20), ..request };
    assert_records_missing(&inbox.verify(request).await, "preceded this inbox");
}

#[tokio::test]
async fn verify_waits_for_enqueue_until_its_timeout() {
    let cluster = Cluster::start(&[]).await;
    let inbox = cluster.recreate_inbox("orders", &[200]).await;
    let enqueue_after_timeout = async {
        let request = inbox.build_verify_request("absent", None);
        let start = std::time::Instant::now();
        let verdict =
            inbox.verify(v1::VerifyRequest { timeout: from_millis(5200), ..request }).await;
        assert_eq!(list_rules(&verdict), ["no-attempt"]);
        assert!(start.elapsed() >= Duration::from_millis(5200));
        cluster.enqueue_event(&inbox, "late").await;
    };
    let (verdict, ()) =
        tokio::join!(inbox.verify(inbox.build_verify_request("late", None)), enqueue_after_timeout);
    assert!(verdict.passed, "{}", verdict.report);
}
