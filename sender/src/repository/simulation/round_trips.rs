//! Counts the round trips to PostgreSQL of each kind of transaction, at two sizes.

use super::shared_database::{Step, TestSender, open_senders};
use crate::{
    domain::retry::Termination, repository::bulk::BulkAction, store::postgres::ROUND_TRIP_COUNT,
};

const SIZES: [usize; 2] = [10, 60];

/// Commits each of `transactions`, and returns the round trips of each.
fn count_round_trips<const N: usize>(
    sender: &mut TestSender,
    transactions: [Vec<Step>; N],
) -> [usize; N] {
    transactions.map(|steps| {
        sender.scan_queues();
        ROUND_TRIP_COUNT.set(0);
        sender.commit_steps(&steps);
        ROUND_TRIP_COUNT.get()
    })
}

fn build_steps(size: usize, build_step: impl Fn(&str) -> Step) -> Vec<Step> {
    (0..size).map(|number| build_step(&number.to_string())).collect()
}

/// Takes `size` ordering groups of one queue through their lives. `build_step` takes an event id
/// and an ordering key.
fn count_round_trips_of_groups(
    sender: &mut TestSender,
    size: usize,
    build_step: impl Fn(&str, &str) -> Step,
) -> ([usize; 6], [usize; 3]) {
    let build_batch = |name| {
        let steps = build_steps(size, |key| build_step(&format!("{name} {key}"), key));
        [steps, vec![Step::Claim]].concat()
    };
    let attempt_counts = count_round_trips(
        sender,
        [
            build_batch("first"),
            build_batch("second"),
            build_batch("second"),
            vec![Step::Interrupt],
            vec![Step::Claim],
            vec![Step::Complete { status: 200 }, Step::Claim],
        ],
    );
    assert_eq!(sender.count_attempts(), size);
    sender.commit_steps(&[Step::Interrupt]);
    let actions = [
        BulkAction::Replay { operator: String::new(), reason: String::new() },
        BulkAction::Cancel(Termination::CANCEL_REQUESTED),
        BulkAction::Purge,
    ];
    let transactions = actions.map(|action| vec![Step::Bulk { action, event_id: String::new() }]);
    (attempt_counts, count_round_trips(sender, transactions))
}

#[test]
fn round_trips_of_enqueued_deliveries_do_not_depend_on_their_number() {
    for size in SIZES {
        let Some([mut sender]) = open_senders() else { return };
        let counts = count_round_trips_of_groups(&mut sender, size, Step::enqueue_event);
        assert_eq!(counts, ([2, 3, 4, 4, 7, 4], [6, 4, 6]), "size {size}");
    }
}

#[test]
fn round_trips_of_published_deliveries_do_not_depend_on_their_number() {
    for size in SIZES {
        let Some([mut sender]) = open_senders() else { return };
        sender.commit_steps(&[Step::put_endpoint("a", |_| {})]);
        let publish = |event_id: &str, key: &str| Step::publish_event("a", event_id, key);
        let counts = count_round_trips_of_groups(&mut sender, size, publish);
        assert_eq!(counts, ([3, 4, 4, 5, 6, 4], [6, 4, 7]), "size {size}");
    }
}

#[test]
fn round_trips_of_publish_do_not_depend_on_the_number_of_tenants() {
    for size in SIZES {
        let Some([mut sender]) = open_senders() else { return };
        let publish =
            |event_id| build_steps(size, |tenant| Step::publish_event(tenant, event_id, "key"));
        let put = build_steps(size, |tenant| Step::put_endpoint(tenant, |_| {}));
        let transactions = [
            publish("unmatched"),
            publish("unmatched"),
            put,
            publish("1"),
            publish("2"),
            publish("2"),
        ];
        assert_eq!(count_round_trips(&mut sender, transactions), [3, 4, 2, 3, 4, 4], "size {size}");
    }
}

#[test]
fn round_trips_of_a_backfill_do_not_depend_on_its_events() {
    for size in SIZES {
        let Some([mut sender]) = open_senders() else { return };
        sender.commit_steps(&build_steps(size, |id| Step::publish_event("a", id, id)));
        sender.commit_steps(&[Step::put_endpoint("a", |_| {})]);
        let backfill = vec![Step::Backfill { tenant: "a".into() }, Step::Claim];
        assert_eq!(count_round_trips(&mut sender, [backfill]), [9], "size {size}");
        assert_eq!(sender.count_attempts(), size);
    }
}
