//! The rules of common retry libraries. The tables are derived from each library's formula.

use std::time::Duration;

use hookproof_proto::{
    Policy,
    limits::MAX_POLICY_ATTEMPTS,
    policy::Window,
    time,
    v1::{Jitter, MaxAgeMode, RetryAfter, RetryPolicy},
};

fn from_seconds(seconds: u64) -> Option<prost_types::Duration> {
    Some(time::to_proto(Duration::from_secs(seconds)))
}

fn to_milliseconds(window: Window) -> (u64, u64) {
    let round = |delay: Duration| (delay.as_secs_f64() * 1000.0).round() as u64;
    (round(window.min), round(window.max))
}

fn build_base_policy() -> RetryPolicy {
    RetryPolicy { base_delay: from_seconds(1), ..Default::default() }
}

fn build_doubling_policy() -> RetryPolicy {
    RetryPolicy { multiplier: Some(2.0), ..build_base_policy() }
}

/// Also asserts that the API's form of the policy has the same meaning.
fn parse_policy(policy: &RetryPolicy) -> Policy {
    let policy = Policy::new(policy).unwrap();
    assert_eq!(Policy::new(&policy.to_proto()).unwrap(), policy);
    policy
}

#[test]
fn windows_match_each_library() {
    let sidekiq = RetryPolicy {
        exponent: Some(4.0),
        count_from_zero: true,
        delay_offset: from_seconds(15),
        jitter_amount: from_seconds(10),
        jitter_amount_grows: true,
        ..build_base_policy()
    };
    let rails = RetryPolicy {
        exponent: Some(4.0),
        delay_offset: from_seconds(2),
        jitter: Jitter::Up.into(),
        jitter_ratio: Some(0.15),
        ..build_base_policy()
    };
    let linear =
        RetryPolicy { exponent: Some(1.0), max_delay: from_seconds(3), ..build_base_policy() };
    let p_retry = RetryPolicy {
        jitter: Jitter::Up.into(),
        jitter_ratio: Some(1.0),
        max_delay: from_seconds(5),
        cap_after_jitter: true,
        ..build_doubling_policy()
    };
    let tenacity = RetryPolicy { jitter_amount: from_seconds(1), ..build_doubling_policy() };
    let decorrelated = RetryPolicy {
        jitter: Jitter::Decorrelated.into(),
        max_delay: from_seconds(20),
        ..build_base_policy()
    };
    for (policy, expected) in [
        (&sidekiq, [(15_000, 25_000), (16_000, 36_000), (31_000, 61_000), (96_000, 136_000)]),
        (&rails, [(3000, 3150), (18_000, 20_400), (83_000, 95_150), (258_000, 296_400)]),
        (&linear, [(1000, 1000), (2000, 2000), (3000, 3000), (3000, 3000)]),
        (&p_retry, [(1000, 2000), (2000, 4000), (4000, 5000), (5000, 5000)]),
        (&tenacity, [(1000, 2000), (2000, 3000), (4000, 5000), (8000, 9000)]),
        (&decorrelated, [(1000, 3000), (1000, 9000), (1000, 20_000), (1000, 20_000)]),
    ] {
        let policy = parse_policy(policy);
        let windows =
            [1, 2, 3, 4].map(|failed| to_milliseconds(policy.compute_window(failed, None)));
        assert_eq!(windows, expected, "{policy}");
        assert!(policy.compute_window(u32::MAX, None).max <= time::MAX_DURATION);
    }
    assert_eq!(parse_policy(&sidekiq).compute_window(25, None).min.as_secs(), 331_791);

    let decorrelated = parse_policy(&decorrelated);
    assert!(!decorrelated.delays.has_uniform_distribution());
    let delays = [0.0, 0.5, 1.0].map(|draw| {
        decorrelated.compute_next_delay(9, Some(Duration::from_secs(2)), None, draw).as_millis()
    });
    assert_eq!(delays, [1000, 3500, 6000]);
}

#[test]
fn retry_after_fields_match_the_table() {
    let axios_retry = RetryPolicy {
        jitter: Jitter::Up.into(),
        retry_after_jitter: true,
        ..build_doubling_policy()
    };
    for (mode, retry_after, expected) in [
        (RetryAfter::AtLeast, 10, (10_000, 12_000)),
        (RetryAfter::AtLeast, 1, (4000, 4800)),
        (RetryAfter::Replace, 1, (1000, 1200)),
    ] {
        let policy = parse_policy(&RetryPolicy { retry_after: mode.into(), ..axios_retry.clone() });
        assert_eq!(
            to_milliseconds(policy.compute_window(3, Some(Duration::from_secs(retry_after)))),
            expected
        );
    }
    let ky =
        parse_policy(&RetryPolicy { retry_after_on: vec![503, 413, 429], ..Default::default() });
    assert_eq!(
        [413, 429, 500, 503].map(|status| ky.applies_retry_after(status)),
        [true, true, false, true]
    );
    assert!(parse_policy(&axios_retry).applies_retry_after(500));
}

#[test]
fn plan_ends_as_max_age_mode_defines() {
    let unlimited = RetryPolicy { unlimited_attempts: true, ..build_doubling_policy() };
    for (mode, max_age, expected) in [
        (MaxAgeMode::Planned, 10, &[1, 2, 4][..]),
        (MaxAgeMode::Elapsed, 10, &[1, 2, 4, 8]),
        (MaxAgeMode::Truncate, 10, &[1, 2, 4, 3]),
        (MaxAgeMode::Elapsed, 7, &[1, 2, 4]),
        (MaxAgeMode::Truncate, 7, &[1, 2, 4]),
    ] {
        let policy = RetryPolicy {
            max_age: from_seconds(max_age),
            max_age_mode: mode.into(),
            ..unlimited.clone()
        };
        let retries = parse_policy(&policy).plan_retries();
        let waits: Vec<_> = retries.iter().map(|retry| retry.wait.max.as_secs()).collect();
        assert_eq!(waits, expected, "{mode:?} {max_age}");
    }
    assert_eq!(parse_policy(&unlimited).plan_retries().len(), MAX_POLICY_ATTEMPTS);
}

#[test]
fn preset_yields_to_waits_in_another_form() {
    let windows = vec![Window { min: Duration::ZERO, max: Duration::from_secs(1) }.to_proto()];
    for preset in ["svix", "paddle"] {
        for policy in [
            build_doubling_policy(),
            RetryPolicy { exponent: Some(2.0), unlimited_attempts: true, ..build_base_policy() },
            RetryPolicy { windows: windows.clone(), ..Default::default() },
        ] {
            let expanded =
                parse_policy(&RetryPolicy { preset: Some(preset.into()), ..policy.clone() });
            assert_eq!(expanded.delays, parse_policy(&policy).delays);
            assert_eq!(expanded.retry_on.to_strings(), ["any"]);
        }
    }
}

#[test]
fn contradictory_policy_names_the_field() {
    let base = build_base_policy;
    for (policy, field) in [
        (
            RetryPolicy { unlimited_attempts: true, max_attempts: Some(3), ..base() },
            "unlimited_attempts",
        ),
        (RetryPolicy { exponent: Some(2.0), multiplier: Some(2.0), ..base() }, "exponent"),
        (RetryPolicy { exponent: Some(f64::NAN), ..base() }, "exponent"),
        (RetryPolicy { delay_offset: from_seconds(1), ..base() }, "delay_offset"),
        (RetryPolicy { count_from_zero: true, ..base() }, "count_from_zero"),
        (RetryPolicy { jitter: Jitter::Added.into(), ..base() }, "jitter_amount"),
        (RetryPolicy { jitter_amount_grows: true, ..base() }, "jitter_amount_grows"),
        (
            RetryPolicy { jitter: Jitter::Up.into(), jitter_ratio: Some(-0.1), ..base() },
            "jitter_ratio",
        ),
        (
            RetryPolicy { jitter: Jitter::Decorrelated.into(), exponent: Some(2.0), ..base() },
            "jitter",
        ),
        (RetryPolicy { max_age_mode: MaxAgeMode::Elapsed.into(), ..base() }, "max_age_mode"),
        (RetryPolicy { retry_after_on: vec![429, 200], ..base() }, "retry_after_on[1]"),
        (RetryPolicy { retry_after_jitter: true, ..base() }, "retry_after_jitter"),
    ] {
        assert_eq!(Policy::new(&policy).unwrap_err().field, field);
    }
}
