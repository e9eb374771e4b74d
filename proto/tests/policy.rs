//! The sender and the evaluator share this arithmetic, so an error in it would affect both alike
//! and go undetected. These tables are derived from the API's comments, not from the code.

use std::time::{Duration, UNIX_EPOCH};

use hookproof_proto::{
    Policy, retry_after,
    retry_on::AttemptFailure::{self, Connection, Status, Timeout},
    text::parse_size,
    time,
    v1::{self, Jitter, RetryAfter, RetryPolicy},
};
use proptest::{prelude::*, test_runner::RngSeed};

fn from_millis(milliseconds: u64) -> Option<prost_types::Duration> {
    Some(time::to_proto(Duration::from_millis(milliseconds)))
}

fn build_doubling_policy() -> RetryPolicy {
    RetryPolicy {
        base_delay: from_millis(100),
        multiplier: Some(2.0),
        max_delay: from_millis(400),
        ..Default::default()
    }
}

fn compute_windows_ms(
    policy: &RetryPolicy,
    retry_after: Option<u64>,
    count: u32,
) -> Vec<(u128, u128)> {
    let policy = Policy::new(policy).unwrap();
    let window = |failed| policy.compute_window(failed, retry_after.map(Duration::from_millis));
    (1..=count).map(window).map(|window| (window.min.as_millis(), window.max.as_millis())).collect()
}

#[test]
fn windows_match_the_table() {
    let with_jitter =
        |jitter: Jitter| RetryPolicy { jitter: jitter.into(), ..build_doubling_policy() };
    let listed = vec![
        v1::Window { min: from_millis(15), max: from_millis(24) },
        v1::Window { min: from_millis(16), max: from_millis(34) },
    ];
    for (policy, expected) in [
        (build_doubling_policy(), [(100, 100), (200, 200), (400, 400), (400, 400)]),
        (
            RetryPolicy::default(),
            [(4000, 6000), (12_000, 18_000), (36_000, 54_000), (108_000, 162_000)],
        ),
        (
            RetryPolicy { base_delay: from_millis(1000), ..Default::default() },
            [(1000, 1000), (3000, 3000), (9000, 9000), (27_000, 27_000)],
        ),
        (
            RetryPolicy { jitter_ratio: Some(0.5), ..build_doubling_policy() },
            [(50, 150), (100, 300), (200, 600), (200, 600)],
        ),
        (
            RetryPolicy { cap_after_jitter: true, ..with_jitter(Jitter::Ratio) },
            [(80, 120), (160, 240), (320, 400), (320, 400)],
        ),
        (with_jitter(Jitter::Full), [(0, 100), (0, 200), (0, 400), (0, 400)]),
        (with_jitter(Jitter::Equal), [(50, 100), (100, 200), (200, 400), (200, 400)]),
        (
            RetryPolicy {
                schedule: [from_millis(5), from_millis(70)].into_iter().flatten().collect(),
                ..Default::default()
            },
            [(5, 5), (70, 70), (70, 70), (70, 70)],
        ),
        (
            RetryPolicy { windows: listed, ..Default::default() },
            [(15, 24), (16, 34), (16, 34), (16, 34)],
        ),
    ] {
        assert_eq!(compute_windows_ms(&policy, None, 4), expected, "{policy:?}");
    }
    assert_eq!(
        compute_windows_ms(&RetryPolicy::default(), None, 10_000)[9999],
        (28_800_000, 43_200_000)
    );
}

#[test]
fn retry_after_changes_the_window_according_to_its_mode() {
    let with_mode = |mode: RetryAfter| RetryPolicy {
        retry_after: mode.into(),
        jitter_ratio: Some(0.2),
        ..build_doubling_policy()
    };
    assert_eq!(
        compute_windows_ms(&with_mode(RetryAfter::AtLeast), Some(210), 3),
        [(210, 210), (210, 240), (320, 480)]
    );
    assert_eq!(compute_windows_ms(&with_mode(RetryAfter::Replace), Some(210), 3), [(210, 210); 3]);
    assert_eq!(compute_windows_ms(&with_mode(RetryAfter::Ignore), Some(210), 1), [(80, 120)]);
    assert_eq!(
        compute_windows_ms(
            &RetryPolicy { max_retry_after: from_millis(5000), ..build_doubling_policy() },
            Some(9000),
            1
        ),
        [(5000, 5000)]
    );
}

#[test]
fn retry_on_matches_the_table() {
    let failures = [
        Status(204),
        Status(302),
        Status(404),
        Status(408),
        Status(429),
        Status(500),
        Status(501),
        Timeout,
        Connection,
    ];
    let cases: [(&[&str], &[AttemptFailure]); _] = [
        (&[], &failures[3..]),
        (&["any"], &failures[1..]),
        (&["!501", "!Timeout"], &[Status(408), Status(429), Status(500), Connection]),
        (&["!404", "4XX", "timeout"], &[Status(408), Status(429), Timeout]),
    ];
    for (entries, expected) in cases {
        let policy = Policy::new(&RetryPolicy {
            retry_on: entries.iter().map(ToString::to_string).collect(),
            ..Default::default()
        })
        .unwrap();
        assert_eq!(
            failures
                .into_iter()
                .filter(|failure| policy.retry_on.is_retryable(*failure))
                .collect::<Vec<_>>(),
            expected,
            "{entries:?}"
        );
    }
}

#[test]
fn invalid_policy_is_rejected_with_its_field_name() {
    let window = |min, max| vec![v1::Window { min: from_millis(min), max: from_millis(max) }];
    for (policy, field) in [
        (
            RetryPolicy {
                schedule: from_millis(1).into_iter().collect(),
                ..build_doubling_policy()
            },
            "base_delay",
        ),
        (RetryPolicy { windows: window(2, 1), ..Default::default() }, "windows[0].min"),
        (
            RetryPolicy {
                windows: window(1, 2),
                jitter: Jitter::Full.into(),
                ..Default::default()
            },
            "jitter",
        ),
        (RetryPolicy { jitter_ratio: Some(20.0), ..build_doubling_policy() }, "jitter_ratio"),
        (RetryPolicy { multiplier: Some(f64::NAN), ..build_doubling_policy() }, "multiplier"),
        (RetryPolicy { time_scale: Some(0.0), ..build_doubling_policy() }, "time_scale"),
        (
            RetryPolicy { attempt_timeout: from_millis(0), ..build_doubling_policy() },
            "attempt_timeout",
        ),
        (RetryPolicy { retry_on: vec!["204".into()], ..build_doubling_policy() }, "retry_on[0]"),
    ] {
        assert_eq!(Policy::new(&policy).unwrap_err().field, field);
    }
}

#[test]
fn preset_supplies_only_the_unset_fields() {
    let slack = RetryPolicy { preset: Some("Slack".into()), ..Default::default() };
    assert_eq!(compute_windows_ms(&slack, None, 3), [(0, 0), (60_000, 60_000), (300_000, 300_000)]);
    let policy = Policy::new(&RetryPolicy { max_attempts: Some(2), ..slack }).unwrap();
    assert_eq!((policy.max_attempts, policy.attempt_timeout), (2, Duration::from_secs(3)));
    assert_eq!(policy.to_proto().preset, None);

    let unknown = RetryPolicy { preset: Some("stripe".into()), ..Default::default() };
    assert_eq!(Policy::new(&unknown).unwrap_err().field, "preset");
}

#[test]
fn retry_after_headers_match_the_table() {
    // Tuesday 4 March 2025, 17:05:00.
    let now = UNIX_EPOCH + Duration::from_secs(1_741_107_900);
    for (value, milliseconds) in [
        ("30", Some(30_000)),
        (" 0.493 ", Some(493)),
        ("2.0", Some(2000)),
        ("99999999999999999999", Some(time::MAX_DURATION.as_millis())),
        ("Tue, 04 Mar 2025 17:05:09 GMT", Some(9000)),
        ("Tuesday, 04-Mar-25 17:05:09 GMT", Some(9000)),
        ("Tue Mar  4 17:05:09 2025", Some(9000)),
        ("Tue, 04 Mar 2025 17:05:60 GMT", Some(60_000)),
        ("Tue, 04 Mar 2025 17:04:00 GMT", Some(0)),
        ("", None),
        ("-43", None),
        ("30s", None),
        ("1e3", None),
        ("5, 10", None),
        ("2025-03-04T17:05:09Z", None),
    ] {
        assert_eq!(
            retry_after::parse(value, now).map(|delay| delay.as_millis()),
            milliseconds,
            "{value:?}"
        );
    }
}

#[test]
fn durations_and_sizes_parse_in_common_spellings() {
    for text in ["1.5s", "1500 ms", "1500MS", " 1s 500ms "] {
        assert_eq!(time::parse(text), Ok(Duration::from_millis(1500)), "{text}");
    }
    assert_eq!(
        (time::parse("5M"), time::parse("1500").is_err()),
        (Ok(Duration::from_mins(5)), true)
    );
    assert_eq!(
        ["4096", "64KiB", "32 mib", "1GB", "9 lives"].map(|text| parse_size(text).ok()),
        [Some(4096), Some(65_536), Some(32 << 20), Some(1_000_000_000), None]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn delay_is_inside_its_window_and_policy_round_trips(
        (base, cap) in (0..10_000_000u64, 0..100_000_000u64),
        multiplier in 1.0..1e6f64,
        jitter in 0..5i32,
        cap_after_jitter: bool,
        failed in 1..20_000u32,
        retry_after in proptest::option::of(0..200_000u64),
        draw in 0.0..=1.0f64,
    ) {
        let message = RetryPolicy { base_delay: from_millis(base), max_delay: from_millis(cap), multiplier: Some(multiplier), jitter, cap_after_jitter, ..Default::default() };
        let (policy, retry_after) = (Policy::new(&message).unwrap(), retry_after.map(Duration::from_secs));
        let (delay, window) = (policy.compute_delay(failed, retry_after, draw), policy.compute_window(failed, retry_after));
        prop_assert!(window.min <= delay && delay <= window.max);
        prop_assert!(delay >= retry_after.unwrap_or_default().min(Duration::from_hours(24)));
        prop_assert!(!cap_after_jitter || policy.compute_delay(failed, None, draw) <= Duration::from_millis(cap));
        prop_assert_eq!(Policy::new(&policy.to_proto()).unwrap(), policy);
    }
}
