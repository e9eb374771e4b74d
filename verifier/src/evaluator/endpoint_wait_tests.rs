//! Retries that the limits of the followed sender's endpoint postpone.

use hookproof_proto::v1::{self, RetryPolicy};

use super::run_builder::{RunBuilder, to_proto_ms};

/// Attempt 1 fails at time 0, and the policy requires a retry after 1 s.
fn build_failed_run(policy: RetryPolicy, planned_delay_ms: Option<u64>) -> RunBuilder {
    let policy = RetryPolicy {
        schedule: Vec::from_iter(to_proto_ms(1000)),
        max_attempts: Some(3),
        ..policy
    };
    let earliest_retry_delay = planned_delay_ms.and_then(to_proto_ms);
    RunBuilder::new_followed(policy)
        .add_responses(&[(0, 500)])
        .add_attempt_report(v1::Attempt { earliest_retry_delay, ..build_report(1, 500, 0) })
}

fn build_report(number: u32, status: u32, endpoint_wait_ms: u64) -> v1::Attempt {
    let reply = Some(v1::Reply { status, ..Default::default() });
    v1::Attempt {
        number,
        reply,
        endpoint_wait: to_proto_ms(endpoint_wait_ms),
        ..Default::default()
    }
}

#[test]
fn retry_may_be_late_by_the_reported_wait_and_no_more() {
    for (arrival_ms, wait_ms, expected) in [
        (6150, 5000, "passed"),
        (6151, 5000, "retry-late"),
        (6000, 0, "retry-late"),
        (900, 5000, "retry-early"),
    ] {
        let mut run = build_failed_run(RetryPolicy::default(), Some(1000))
            .add_responses(&[(arrival_ms, 200)]);
        assert_eq!(run.summarize_at(arrival_ms), "pending");
        let run = run.add_attempt_report(build_report(2, 200, wait_ms)).add_delivered();
        assert_eq!(run.summarize_final(), expected, "{arrival_ms} {wait_ms}");
    }
}

#[test]
fn retry_is_missing_unless_it_was_planned_in_time_for_an_endpoint() {
    for (planned_delay_ms, expected) in
        [(Some(1000), "pending"), (Some(9000), "retry-missing"), (None, "retry-missing")]
    {
        assert_eq!(
            build_failed_run(RetryPolicy::default(), planned_delay_ms).summarize_final(),
            expected
        );
    }
}

#[test]
fn wait_may_take_the_run_past_its_max_age() {
    let run = build_failed_run(
        RetryPolicy { max_age: to_proto_ms(3000), ..Default::default() },
        Some(1000),
    )
    .add_responses(&[(6000, 500)])
    .add_attempt_report(build_report(2, 500, 5000))
    .add_outcome(v1::State::DeadLettered, v1::DeadLetterReason::Expired);
    assert_eq!(run.summarize_final(), "passed");
}
