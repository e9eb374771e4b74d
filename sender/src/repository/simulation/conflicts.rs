//! Overlaps the transactions of two senders on PostgreSQL, and checks which of them may both commit.

use std::collections::BTreeMap;

use bytes::Bytes;
use hookproof_proto::limits::MIB;

use super::shared_database::{Step, TestSender, open_senders};
use crate::{
    domain::{
        delivery_state::ALL_STATES,
        ids::{DeliveryId, LogPosition, PayloadId},
        retry::Termination,
        time::WallTime,
    },
    repository::{bulk::BulkAction, enqueue::NewDelivery, transaction::Transaction},
    store::{StoreError, format::DeliverySpec},
};

fn try_commit(transaction: Transaction<'_>) -> bool {
    match transaction.commit() {
        Ok(_) => true,
        Err(StoreError::Conflict) => false,
        Err(error) => panic!("{error}"),
    }
}

/// Checks that the log has no gap, and that each chain has exactly its delivery's events.
fn assert_log_is_linked(sender: &mut TestSender) {
    let store = &mut sender.repository.store;
    let log = store.read_log(LogPosition::START, usize::MAX).unwrap();
    let metadata = store.get_metadata().unwrap();
    if metadata.removal_count == 0 {
        assert!(log.iter().map(|(position, _)| position.0).eq(1..=metadata.last_event.0));
    }
    let mut last_events = BTreeMap::new();
    for (position, event) in log {
        assert_eq!(
            last_events.insert(event.delivery, position).unwrap_or_default(),
            event.previous
        );
    }
    let ids = store.find_by_states(&ALL_STATES, DeliveryId::MIN, usize::MAX).unwrap();
    assert!(ids.last() <= Some(&metadata.last_delivery));
    let deliveries = store.get_deliveries(&ids).unwrap().into_iter();
    let linked_events = deliveries.map(|(id, delivery)| (id, delivery.history.last_event));
    assert_eq!(BTreeMap::from_iter(linked_events), last_events);
}

fn apply_action(action: BulkAction, event_id: &str) -> Step {
    Step::Bulk { action, event_id: event_id.into() }
}

struct Case {
    name: &'static str,
    /// What each sender commits first, in turn, with one transaction for each step.
    setup: [Vec<Step>; 2],
    overlapping: [Vec<Step>; 2],
    /// Whether the second to commit succeeds, for each order of the two.
    is_compatible: [bool; 2],
}

#[rustfmt::skip]
fn list_cases() -> Vec<Case> {
    use Step::{Claim, Complete};
    let (enqueue, publish) = (Step::enqueue_event, Step::publish_event);
    let put = |tenant| Step::put_endpoint(tenant, |_| {});
    let put_limited = Step::put_endpoint("a", |endpoint| endpoint.max_in_flight = Some(1));
    let put_paced = Step::put_endpoint("a", |endpoint| endpoint.rate_limit = Some(1.0));
    let cancel = |event_id| apply_action(BulkAction::Cancel(Termination::CANCEL_REQUESTED), event_id);
    let purge = |event_id| apply_action(BulkAction::Purge, event_id);
    let replay = apply_action(BulkAction::Replay { operator: "".into(), reason: "".into() }, "1");
    let backfill = Step::Backfill { tenant: "a".into() };
    let delete = Step::DeleteEndpoint { tenant: "a".into() };
    let send = |event_id| vec![publish("a", event_id, ""), Claim];
    let case = |name, setup, overlapping, is_compatible| Case { name, setup, overlapping, is_compatible };
    let (always, never) = ([true; 2], [false; 2]);
    vec![
        case("new events for one URL", [vec![], vec![]],
            [vec![enqueue("1", "k"), Claim], vec![enqueue("2", "l"), enqueue("3", "l"), Claim]], always),
        case("new events for one endpoint", [vec![put("a")], vec![]], [send("1"), send("2")], always),
        case("another tenant's endpoint", [vec![put("a")], vec![]], [vec![put("ab")], send("1")], always),
        case("successes of one endpoint", [[vec![put("a")], send("1")].concat(), send("2")],
            [vec![Complete { status: 200 }], vec![Complete { status: 200 }]], always),
        case("a failure and a success", [[vec![put("a")], send("1")].concat(), send("2")],
            [vec![Complete { status: 500 }], vec![Complete { status: 200 }]], never),
        case("one event id", [vec![], vec![]], [vec![enqueue("1", "")], vec![enqueue("1", "")]], never),
        case("one published event", [vec![put("a")], vec![]], [send("1"), send("1")], never),
        case("one unmatched event", [vec![], vec![]], [send("1"), send("1")], never),
        case("one ordering key", [vec![], vec![]], [vec![enqueue("1", "k")], vec![enqueue("2", "k")]], never),
        case("a group that ends and grows", [vec![enqueue("1", "k"), Claim], vec![]],
            [vec![Complete { status: 200 }], vec![enqueue("2", "k")]], never),
        case("one due delivery", [vec![enqueue("1", "")], vec![]], [vec![Claim], vec![Claim]], never),
        case("a concurrency limit", [vec![put_limited], vec![]], [send("1"), send("2")], never),
        case("a rate limit", [vec![put_paced], vec![]], [send("1"), send("2")], never),
        case("a new subscription", [vec![], vec![]], [vec![put("a")], send("1")], [false, true]),
        case("a deleted endpoint", [vec![put("a")], vec![]], [vec![delete], send("1")], never),
        case("one backfill", [send("1"), vec![put("a")]], [vec![backfill.clone()], vec![backfill]], never),
        case("a purge and a replay", [vec![enqueue("1", "")], vec![cancel("1")]],
            [vec![purge("1")], vec![replay.clone()]], never),
        case("a purge and a new event", [vec![enqueue("1", "")], vec![cancel("1")]],
            [vec![purge("1")], vec![enqueue("2", "")]], always),
        case("a purge of uncommitted events", [vec![enqueue("1", "")], vec![cancel("1")]],
            [vec![replay, Claim, Complete { status: 200 }, purge("1")], vec![enqueue("2", "")]], [true, false]),
        case("two purges", [vec![enqueue("1", ""), enqueue("2", "")], vec![cancel("")]],
            [vec![purge("1")], vec![purge("2")]], never),
    ]
}

#[test]
fn overlapping_transactions_conflict_only_if_one_depends_on_the_other() {
    for Case { name, setup, overlapping, is_compatible } in list_cases() {
        for (first_index, is_compatible) in is_compatible.into_iter().enumerate() {
            let Some(mut senders) = open_senders::<2>() else { return };
            for (sender, steps) in senders.iter_mut().zip(&setup) {
                for step in steps.chunks(1) {
                    sender.scan_queues();
                    sender.commit_steps(step);
                }
            }
            senders.iter_mut().for_each(TestSender::scan_queues);
            let [left, right] = &mut senders;
            let mut transactions =
                [left.run_steps(&overlapping[0]), right.run_steps(&overlapping[1])];
            transactions.rotate_left(first_index);
            assert_eq!(
                transactions.map(try_commit),
                [true, is_compatible],
                "{name}, order {first_index}"
            );
            assert_log_is_linked(left);
        }
    }
}

#[test]
fn delivery_is_not_committed_below_a_finalized_id() {
    let Some([mut slow, mut fast]) = open_senders() else { return };
    let transaction = slow.run_steps(&[Step::enqueue_event("1", "")]);
    fast.commit_steps(&[Step::enqueue_event("2", "")]);
    fast.repository.store.finalize_delivery_ids(DeliveryId(2)).unwrap();
    assert!(!try_commit(transaction));
    slow.commit_steps(&[Step::enqueue_event("1", "")]);
    let ids = fast.repository.store.find_by_states(&ALL_STATES, DeliveryId::MIN, 10).unwrap();
    assert_eq!(ids, [DeliveryId(2), DeliveryId(3)]);
}

#[test]
fn conflict_is_detected_after_its_commit_has_left_the_list_of_recent_ones() {
    let Some([mut slow, mut fast]) = open_senders() else { return };
    let transaction = slow.run_steps(&[Step::enqueue_event("1", "")]);
    fast.commit_steps(&[Step::enqueue_event("1", "")]);
    // This moves the first commit 1,024 commits into the past, without waiting for that many.
    fast.execute_sql(
        "UPDATE hookproof_head SET commit_count = commit_count + 1024;
         UPDATE hookproof_commits SET written_keys = '{}'",
    );
    assert!(!try_commit(transaction));
}

#[test]
fn streamed_payload_is_stored_only_if_its_transaction_commits() {
    let Some([mut slow, mut fast]) = open_senders() else { return };
    let payload = Bytes::from(Vec::from_iter(0..251u8).repeat(9 * MIB / 251));
    let mut step = Step::enqueue_event("1", "key");
    if let Step::Enqueue(NewDelivery { event, .. }) = &mut step {
        let spec = DeliverySpec::new("1".into(), WallTime::UNIX_EPOCH, payload.len());
        (event.spec, event.payload) = (spec, payload.clone());
    }
    let steps = [step, Step::enqueue_event("2", "")];
    let transaction = slow.run_steps(&steps);
    fast.commit_steps(&[Step::enqueue_event("3", "key")]);
    assert!(!try_commit(transaction));
    slow.commit_steps(&steps);
    let sizes = [(1, payload.len()), (2, 2), (4, payload.len()), (5, 2)];
    let sizes = sizes.map(|(id, size)| (PayloadId(id), size));
    let stored = fast.repository.store.get_payloads(&sizes).unwrap();
    assert!(stored == [(PayloadId(4), payload), (PayloadId(5), "{}".into())]);
}
