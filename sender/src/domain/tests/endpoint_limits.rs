use std::time::Duration;

use hookproof_proto::{time, v1};
use proptest::{collection::vec, prelude::*, sample::select};

use super::fixtures::{INTERRUPTED, build_policy, build_result, build_seeded_config, to_time};
use crate::domain::{endpoint::Endpoint, ids::EventTypeId, retry::AttemptResult};

const HOUR_SECONDS: u64 = 3600;

/// Builds an endpoint that allows 8 attempts in flight, and is disabled after failing for an hour.
fn build_endpoint() -> Endpoint {
    let disable_after = Some(time::to_proto(Duration::from_secs(HOUR_SECONDS)));
    let settings = v1::Endpoint { max_in_flight: Some(8), disable_after, ..Default::default() };
    Endpoint { settings, ..Endpoint::default() }
}

fn record_status(endpoint: &mut Endpoint, status: u32, seconds: u64) {
    let result = build_result(1, status, to_time(seconds));
    endpoint.record_attempt_result(&result, EventTypeId(1), &build_policy(Default::default()));
}

#[test]
fn circuit_breaker_opens_after_five_failures_and_closes_on_success() {
    let mut endpoint = build_endpoint();
    for _ in 0..5 {
        assert_eq!(endpoint.get_earliest_start(), None);
        record_status(&mut endpoint, 500, 0);
    }
    assert_eq!(endpoint.get_concurrency_limit(), Some(1));
    assert_eq!(endpoint.get_earliest_start(), Some(to_time(10)));
    record_status(&mut endpoint, 200, 10);
    assert_eq!(endpoint.get_concurrency_limit(), Some(8));
    assert_eq!(endpoint.get_earliest_start(), None);
}

#[test]
fn retry_after_pauses_the_endpoint_only_with_429_or_503() {
    for (status, expected) in [(429, Some(to_time(30))), (503, Some(to_time(30))), (500, None)] {
        let mut endpoint = build_endpoint();
        let retry_after = Some(Duration::from_secs(30));
        let result = AttemptResult { retry_after, ..build_result(1, status, to_time(0)) };
        endpoint.record_attempt_result(&result, EventTypeId(1), &build_policy(Default::default()));
        // The success of another attempt that was already in flight does not end the pause.
        record_status(&mut endpoint, 200, 1);
        assert_eq!(endpoint.get_earliest_start(), expected, "status {status}");
    }
}

#[test]
fn endpoint_is_disabled_by_410_or_by_failing_for_disable_after() {
    for (results, expected) in [
        (vec![(410, 0)], true),
        (vec![(500, 0), (500, HOUR_SECONDS)], true),
        (vec![(500, 0), (500, HOUR_SECONDS - 1)], false),
        (vec![(500, 0), (200, 1), (500, HOUR_SECONDS)], false),
        (vec![(500, 0), (INTERRUPTED, HOUR_SECONDS)], false),
        // More than a day without attempts restarts the count.
        (vec![(500, 0), (500, 25 * HOUR_SECONDS)], false),
    ] {
        let mut endpoint = build_endpoint();
        for (status, seconds) in &results {
            record_status(&mut endpoint, *status, *seconds);
        }
        assert_eq!(endpoint.get_termination().is_some(), expected, "{results:?}");
    }
}

proptest! {
    #![proptest_config(build_seeded_config())]

    #[test]
    fn attempts_start_at_the_rate_limit(rate in 1..1000u32) {
        let mut endpoint = build_endpoint();
        endpoint.settings.rate_limit = Some(rate.into());
        let mut now = to_time(0);
        let mut started_count = 0;
        while now < to_time(1) && started_count < 2 * rate + 2 {
            endpoint.record_attempt_start(now);
            started_count += 1;
            now = now.max(endpoint.get_earliest_start().unwrap());
        }
        // The burst window adds 10 ms of attempts, and rounding the interval adds up to two.
        prop_assert!((rate..=rate + rate / 100 + 2).contains(&started_count), "{started_count}");
    }

    #[test]
    fn concurrency_is_one_exactly_after_five_consecutive_retryable_failures(
        statuses in vec(select(vec![200, 400, 500, 500, 500, 500, 503, INTERRUPTED]), 0..40),
    ) {
        let mut endpoint = build_endpoint();
        for (index, status) in statuses.iter().enumerate() {
            record_status(&mut endpoint, *status, 0);
            let counted = statuses[..=index].iter().rev().filter(|status| **status != INTERRUPTED);
            let is_open = counted.take_while(|status| **status >= 500).count() >= 5;
            prop_assert_eq!(endpoint.get_concurrency_limit(), Some(if is_open { 1 } else { 8 }));
            prop_assert_eq!(endpoint.get_earliest_start().is_some(), is_open);
        }
    }
}
