use std::time::Duration;

use hookproof_proto::{
    Policy,
    policy::MAX_UNCOUNTED_INTERRUPTIONS,
    time,
    v1::{self, DeadLetterReason, State},
};
use proptest::{collection::vec, prelude::*, sample::select};
use prost::Message;

use super::fixtures::{
    INTERRUPTED, MAX_ATTEMPTS, RETRY_DELAY, build_policy, build_result, build_seeded_config,
    to_time,
};
use crate::{
    domain::{
        delivery_state::{CompletedAttempt, Delivery, SkipDelayError},
        ids::OwnerId,
        retry::Termination,
        time::{ClockOffset, MonotonicTime},
    },
    store::format::{DeliveryRecord, decode_delivery},
};

fn build_delivery() -> Delivery {
    Delivery::new(2.into(), 3.into(), None, to_time(0), None)
}

fn complete_attempt(
    delivery: &mut Delivery,
    policy: &Policy,
    number: u32,
    status: u32,
    now: MonotonicTime,
) -> Option<CompletedAttempt> {
    let result = build_result(number, status, now);
    delivery.complete_attempt(result, policy, |_| 0.5, None, ClockOffset(0))
}

/// Claims the next attempt at its due time, and completes it with `status`.
fn run_attempt(delivery: &mut Delivery, policy: &Policy, status: u32) -> CompletedAttempt {
    let now = delivery.get_due_time().unwrap();
    let number = delivery.claim_attempt(now, OwnerId(7), None).unwrap();
    complete_attempt(delivery, policy, number, status, now).unwrap()
}

#[test]
fn retries_follow_the_policy_until_it_is_exhausted() {
    let (mut delivery, policy) = (build_delivery(), build_policy(Default::default()));
    for due_seconds in [10, 20] {
        let completed = run_attempt(&mut delivery, &policy, 500);
        assert_eq!(completed.attempt.planned_delay, Some(time::to_proto(RETRY_DELAY)));
        assert_eq!(delivery.get_due_time(), Some(to_time(due_seconds)));
    }
    let outcome = run_attempt(&mut delivery, &policy, 503).outcome.unwrap();
    assert_eq!(outcome.reason(), DeadLetterReason::Exhausted);
    assert_eq!((outcome.attempts, outcome.last_status), (3, 503));
    assert_eq!(delivery.state.get_end_time(), Some(to_time(20)));
}

#[test]
fn status_that_is_not_retryable_ends_the_run() {
    let completed = run_attempt(&mut build_delivery(), &build_policy(Default::default()), 400);
    assert_eq!(completed.outcome.unwrap().reason(), DeadLetterReason::NotRetryable);
}

#[test]
fn max_age_counts_from_the_first_attempt_in_unscaled_time() {
    let max_age = Some(time::to_proto(Duration::from_secs(15)));
    let policy =
        build_policy(v1::RetryPolicy { max_age, time_scale: Some(10.0), ..Default::default() });
    let mut delivery = build_delivery();
    delivery.claim_attempt(to_time(100), OwnerId(7), None);
    complete_attempt(&mut delivery, &policy, 1, 500, to_time(100));
    assert_eq!(delivery.get_due_time(), Some(to_time(101)));
    let outcome = run_attempt(&mut delivery, &policy, 500).outcome.unwrap();
    assert_eq!(outcome.reason(), DeadLetterReason::Expired);
}

#[test]
fn interruptions_count_as_failures_only_beyond_the_limit() {
    let (mut delivery, policy) = (build_delivery(), build_policy(Default::default()));
    for _ in 0..MAX_UNCOUNTED_INTERRUPTIONS {
        run_attempt(&mut delivery, &policy, INTERRUPTED);
        assert_eq!(delivery.get_due_time(), Some(to_time(0)));
    }
    run_attempt(&mut delivery, &policy, INTERRUPTED);
    assert_eq!(delivery.get_due_time(), Some(to_time(10)));
}

#[test]
fn cancellation_in_flight_applies_only_if_the_attempt_fails() {
    for (status, expected) in [(200, State::Delivered), (500, State::Cancelled)] {
        let mut delivery = build_delivery();
        delivery.claim_attempt(to_time(0), OwnerId(7), None);
        assert!(delivery.request_cancellation());
        assert!(!delivery.request_cancellation());
        complete_attempt(&mut delivery, &build_policy(Default::default()), 1, status, to_time(1));
        assert_eq!(delivery.state.to_proto(), expected);
    }
}

#[test]
fn delay_can_be_skipped_in_advance() {
    let (mut delivery, policy) = (build_delivery(), build_policy(Default::default()));
    let too_far_ahead = SkipDelayError::TooFarAhead { requested: 2, next: 1 };
    assert_eq!(delivery.skip_delay(Some(2), to_time(0)), Err(too_far_ahead));
    delivery.skip_delay(Some(1), to_time(0)).unwrap();
    assert!(!run_attempt(&mut delivery, &policy, 500).attempt.hastened);
    assert_eq!(delivery.get_due_time(), Some(to_time(0)));
    assert!(run_attempt(&mut delivery, &policy, 200).attempt.hastened);
    assert_eq!(delivery.skip_delay(None, to_time(0)), Err(SkipDelayError::Ended));
}

#[derive(Debug, Clone)]
enum Operation {
    Claim,
    Complete { status: u32, is_stale: bool },
    Cancel,
    Replay,
    SkipDelay { after_attempt: Option<u32> },
}

fn generate_operation() -> impl Strategy<Value = Operation> {
    let statuses = select(vec![200, 400, 500, 500, 500, 500, INTERRUPTED]);
    prop_oneof![
        6 => Just(Operation::Claim),
        6 => (statuses, prop::bool::weighted(0.2)).prop_map(|(status, is_stale)| Operation::Complete { status, is_stale }),
        1 => Just(Operation::Cancel),
        2 => Just(Operation::Replay),
        2 => prop::option::of(1..8u32).prop_map(|after_attempt| Operation::SkipDelay { after_attempt }),
    ]
}

proptest! {
    #![proptest_config(build_seeded_config())]

    #[test]
    fn every_sequence_of_transitions_keeps_the_invariants(
        operations in vec(generate_operation(), 0..80),
    ) {
        let (mut delivery, policy) = (build_delivery(), build_policy(Default::default()));
        let (mut completed_count, mut outcome_count, mut run_failure_count) = (0, 0, 0);
        for (seconds, operation) in (0..).zip(operations) {
            let (now, before) = (to_time(seconds), delivery.clone());
            let mut outcome = None;
            match operation {
                Operation::Claim => {
                    let is_claimed = delivery.claim_attempt(now, OwnerId(7), None).is_some();
                    prop_assert_eq!(is_claimed, before.get_due_time().is_some());
                }
                Operation::Complete { status, is_stale } => {
                    let number = delivery.attempt_count.wrapping_sub(is_stale.into());
                    match complete_attempt(&mut delivery, &policy, number, status, now) {
                        Some(completed) => {
                            let is_delivered = delivery.state.to_proto() == State::Delivered;
                            prop_assert!(!is_stale);
                            prop_assert_eq!(is_delivered, status == 200);
                            completed_count += 1;
                            run_failure_count += u32::from(status >= 400);
                            outcome = completed.outcome;
                        }
                        None => prop_assert_eq!(&delivery, &before),
                    }
                }
                Operation::Cancel => {
                    delivery.request_cancellation();
                    outcome = delivery.terminate_run(Termination::CANCEL_REQUESTED, now);
                }
                Operation::Replay => {
                    if delivery.start_replay(now) {
                        run_failure_count = 0;
                    }
                }
                Operation::SkipDelay { after_attempt } => {
                    let _ = delivery.skip_delay(after_attempt, now);
                    prop_assert!(delivery.get_due_time() <= before.get_due_time());
                }
            }
            outcome_count += u32::from(outcome.is_some());

            // Each attempt completes once, each run has one outcome, and the policy bounds a run.
            let in_flight_count = u32::from(delivery.state.get_claim().is_some());
            let pending_run_count = u32::from(delivery.state.get_end_time().is_none());
            prop_assert_eq!(completed_count + in_flight_count, delivery.attempt_count);
            prop_assert_eq!(outcome_count + pending_run_count, delivery.run);
            prop_assert!(run_failure_count + pending_run_count <= MAX_ATTEMPTS);
            let stored = DeliveryRecord::from(&delivery).encode_to_vec();
            prop_assert_eq!(&decode_delivery(&stored).unwrap(), &delivery);
        }
    }
}
