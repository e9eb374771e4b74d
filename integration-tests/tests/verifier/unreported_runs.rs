//! Runs of which the followed sender has reported no attempt or no outcome: those of another
//! sender, those that it has lost, and those that are still in progress.

use std::time::{Duration, SystemTime};

use hookproof_integration_tests::{from_millis, sender::*, wait_until};
use hookproof_proto::{
    error::get_reason,
    v1::{self, State},
};
use tokio::time::timeout;

use crate::{cluster::*, fixture::*};

/// Has the sender reject the verifier's cursor, and waits for the end of the resync.
async fn replace_store(cluster: &mut Cluster) {
    cluster.restart_sender(Storage::new_sled(), &[]).await;
    cluster.wait_until_synchronized().await;
}

/// Has retention remove a delivery that the disconnected verifier has not read, and reconnects it.
async fn expire_cursor(cluster: &mut Cluster, inbox: &Inbox, event_id: &str) {
    cluster.sender.wait_for_outcome(&cluster.enqueue_event(inbox, event_id).await).await;
    cluster.expire_deliveries().await;
    cluster.wait_until_synchronized().await;
}

#[tokio::test]
async fn resync_does_not_mark_the_event_of_another_sender_as_lost() {
    let mut cluster = Cluster::start(&[]).await;
    let inbox = cluster.recreate_inbox("orders", &[200]).await;
    let request = inbox.build_post("a").header("x-attempt", 1).header("user-agent", "hookproof/1");
    fetch_status(request).await;
    replace_store(&mut cluster).await;

    let request = inbox.build_verify_request("a", Some(build_declared_policy(1, 0)));
    let verdict = inbox.verify(v1::VerifyRequest { quiet_period: from_millis(0), ..request }).await;
    assert!(verdict.passed, "{}", verdict.report);
    inbox.report_outcome("a", State::Delivered).await;
    assert_eq!(inbox.watch_events("a").await.wait_for_outcome().await.0.state(), State::Delivered);
}

#[tokio::test]
async fn watch_without_cursor_reports_the_gap_unless_its_event_is_newer() {
    let mut cluster = Cluster::start(&[]).await;
    let inbox = cluster.recreate_inbox("orders", &[200]).await;
    cluster.disconnect_verifier();
    expire_cursor(&mut cluster, &inbox, "expired").await;

    let gap = inbox.watch_events("expired").await.try_wait_for_outcome().await.unwrap_err();
    assert_eq!(get_reason(&gap).unwrap(), "SENDER_GAP");
    let mut resumed = inbox.try_watch_events("expired", &parse_resume_cursor(&gap)).await.unwrap();
    let mut future = inbox.watch_events("future").await;
    // This exceeds the delay after which the verifier asks the sender for the event.
    assert!(timeout(Duration::from_millis(1300), future.try_read_event()).await.is_err());
    cluster.enqueue_event(&inbox, "future").await;
    assert_eq!(future.wait_for_outcome().await.0.state(), State::Delivered);
    inbox.report_outcome("expired", State::Cancelled).await;
    assert_eq!(resumed.wait_for_outcome().await.0.state(), State::Cancelled);
}

#[tokio::test]
async fn gap_reaches_an_inbox_that_was_created_while_the_verifier_was_disconnected() {
    let mut cluster = Cluster::start(&[]).await;
    cluster.disconnect_verifier();
    let inbox = cluster.recreate_inbox("orders", &[200]).await;
    cluster.sender.wait_for_outcome(&cluster.enqueue_event(&inbox, "a").await).await;
    let streams = [inbox.watch_events("a").await, inbox.watch_events("").await];
    replace_store(&mut cluster).await;
    for mut stream in streams {
        let gap = stream.try_wait_for_outcome().await.unwrap_err();
        assert_eq!(get_reason(&gap).unwrap(), "SENDER_GAP");
    }
}

#[tokio::test]
async fn accepted_delivery_without_an_attempt_is_lost_only_if_the_sender_no_longer_has_it() {
    let mut cluster = Cluster::start(&[]).await;
    let inbox = cluster.recreate_inbox("orders", &[200]).await;
    let enqueue_delayed = async |event_id: &str| {
        let request = build_request(&inbox.url, build_policy(HOUR_MS, 5));
        let event_id = event_id.into();
        let not_before = Some((SystemTime::now() + Duration::from_hours(1)).into());
        cluster.sender.enqueue(v1::EnqueueRequest { event_id, not_before, ..request }).await
    };
    let retained_id = enqueue_delayed("retained").await;
    let restored_store = cluster.copy_store().await;
    enqueue_delayed("lost").await;
    cluster.wait_until_synchronized().await;
    cluster.restart_sender(restored_store, &[]).await;
    cluster.wait_until_synchronized().await;

    let error = match inbox.try_watch_events("lost", "").await {
        Ok(mut stream) => stream.try_wait_for_outcome().await.unwrap_err(),
        Err(error) => error,
    };
    assert_eq!(get_reason(&error).unwrap(), "OUTCOME_LOST");
    let mut retained = inbox.watch_events("retained").await;
    cluster.sender.cancel_deliveries(filter_by_id(&retained_id)).await;
    assert_eq!(retained.wait_for_outcome().await.0.state(), State::Cancelled);
}

#[tokio::test]
async fn pending_delivery_whose_first_record_is_a_report_in_the_resync_is_not_lost() {
    let mut cluster = Cluster::start(&[]).await;
    let inbox = cluster.recreate_inbox("orders", &[200]).await;
    cluster.disconnect_verifier();
    // The TLS handshake fails, so the inbox records no request.
    let tls_inbox = Inbox { url: inbox.url.replace("http:", "https:"), ..inbox.clone() };
    let id = cluster.enqueue_event(&tls_inbox, "a").await;
    cluster.sender.wait_for_attempt(&id, 1).await;
    expire_cursor(&mut cluster, &inbox, "expired").await;

    let mut stream = inbox.watch_events("a").await;
    assert_eq!(cluster.sender.cancel_deliveries(filter_by_id(&id)).await, 1);
    let (outcome, _) = stream.wait_for_outcome().await;
    assert_eq!((outcome.state(), outcome.attempts), (State::Cancelled, 1));
}

#[tokio::test]
async fn unfinished_replay_is_evaluated_although_its_first_run_preceded_the_inbox() {
    let cluster = Cluster::start(&[]).await;
    let id = cluster.enqueue_event(&cluster.recreate_inbox("orders", &[400]).await, "a").await;
    cluster.sender.wait_for_outcome(&id).await;
    cluster.wait_until_synchronized().await;
    let inbox = cluster.recreate_inbox("orders", &[503]).await;
    cluster.sender.replay_deliveries(filter_by_id(&id), "").await;
    cluster.sender.wait_for_attempt(&id, 2).await;

    // The sender's own delay is an hour, so the retry that this policy promises is missing.
    let request = v1::VerifyRequest {
        late_tolerance: from_millis(10),
        timeout: from_millis(15_000),
        ..inbox.build_verify_request("a", Some(build_declared_policy(2, 10)))
    };
    for (run, latest_run) in [(2, false), (0, true)] {
        let verdict = inbox.verify(v1::VerifyRequest { run, latest_run, ..request.clone() }).await;
        assert_eq!(list_rules(&verdict), ["retry-missing"], "{}", verdict.report);
    }
    let request = v1::VerifyRequest { run: 3, timeout: from_millis(20), ..request };
    let verdict = inbox.verify(request).await;
    assert!(verdict.report.contains("run 3 has not started"), "{}", verdict.report);
}

#[tokio::test]
async fn held_first_attempt_is_inconclusive_at_the_timeout() {
    let cluster = Cluster::start(&[]).await;
    let inbox = cluster.recreate_inbox("orders", &[200]).await;
    let deliver_and_purge = async |event_id| {
        let id = cluster.enqueue_event(&inbox, event_id).await;
        cluster.sender.wait_for_outcome(&id).await;
        cluster.sender.purge_deliveries(filter_by_id(&id)).await;
    };
    let hold_first_attempt = async |event_id| {
        inbox.set_script(event_id, [build_barrier_step("never")]).await;
        let expected_count = inbox.list_attempts(event_id).await.len() + 1;
        cluster.enqueue_event(&inbox, event_id).await;
        wait_until("the first attempt", async || {
            inbox.list_attempts(event_id).await.len() == expected_count
        })
        .await;
    };
    hold_first_attempt("new").await;
    deliver_and_purge("reused").await;
    cluster.wait_until_synchronized().await;
    hold_first_attempt("reused").await;
    // This request arrives before the verifier has read the previous delivery's outcome.
    cluster.disconnect_verifier();
    deliver_and_purge("reordered").await;
    hold_first_attempt("reordered").await;
    cluster.wait_until_synchronized().await;

    let mut conclusive_reports = Vec::new();
    for event_id in ["new", "reused", "reordered", ""] {
        for (run, latest_run) in [(0, false), (1, false), (0, true)] {
            let request = inbox.build_verify_request(event_id, None);
            let request =
                v1::VerifyRequest { run, latest_run, timeout: from_millis(100), ..request };
            let verdict = inbox.verify(request).await;
            if verdict.inconclusive && event_id != "reordered" {
                assert_eq!(verdict.attempts.len(), 1, "{}", verdict.report);
            }
            conclusive_reports.extend((!verdict.inconclusive).then_some(verdict.report));
        }
    }
    assert!(conclusive_reports.is_empty(), "{}", conclusive_reports.join("\n"));
}
