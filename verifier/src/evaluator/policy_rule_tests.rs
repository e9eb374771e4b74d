//! Simulated senders that each implement one rule. Their arithmetic does not use `Policy`.

use std::time::SystemTime;

use fastrand::Rng;
use hookproof_proto::v1::{self, Fault, Jitter, MaxAgeMode, RetryPolicy};

use super::run_builder::{RunBuilder, to_instant, to_proto_ms};
use crate::record::{RecordedRequest, RecordedResponse, RedirectTarget, RetryAfter};

const SEED_COUNT: u64 = 100;
const MAX_LATENESS_MS: u64 = 40;

/// Maps a random source, the failed attempt's number, the previous wait and the run's age to the
/// next wait, or to `None` to stop. Times are in milliseconds.
type SimulatedSender = fn(&mut Rng, u64, u64, u64) -> Option<u64>;

/// Four attempts, with delays of 1 s, 2 s and 4 s.
fn build_doubling_policy() -> RetryPolicy {
    RetryPolicy {
        max_attempts: Some(4),
        base_delay: to_proto_ms(1000),
        multiplier: Some(2.0),
        ..Default::default()
    }
}

fn build_response(time: u64, status: u16, retry_after: Option<&str>) -> Option<RecordedResponse> {
    let retry_after = retry_after
        .map(|header| RetryAfter::new(&header.parse().unwrap(), None, SystemTime::now()));
    Some(RecordedResponse { retry_after, ..RecordedResponse::new(status, to_instant(time)) })
}

/// Counts the seeds for which `policy` passes a run of `sender` in which every attempt fails.
fn count_passes(
    policy: &RetryPolicy,
    sender: SimulatedSender,
    status: u16,
    retry_after: Option<&str>,
) -> u64 {
    let is_passed = |seed: &u64| {
        let mut rng = Rng::with_seed(*seed);
        let mut run = RunBuilder::new(policy.clone());
        let (mut time, mut previous_wait) = (0, 0);
        for number in 1..=u64::from(policy.max_attempts.unwrap_or(200)) {
            run = run.add_attempt(time, build_response(time, status, retry_after));
            let Some(wait) = sender(&mut rng, number, previous_wait, time) else { break };
            time += wait + rng.u64(1..=MAX_LATENESS_MS);
            previous_wait = wait;
        }
        run.summarize_final() == "passed"
    };
    (0..SEED_COUNT).filter(is_passed).count() as u64
}

/// Each sender must always pass its own policy, and fail every other one for most seeds.
fn assert_rules_are_distinguished(
    rules: &[(RetryPolicy, SimulatedSender)],
    status: u16,
    retry_after: Option<&str>,
) {
    for (policy_index, (policy, _)) in rules.iter().enumerate() {
        for (sender_index, (_, sender)) in rules.iter().enumerate() {
            let pass_count = count_passes(policy, *sender, status, retry_after);
            let expected = if policy_index == sender_index {
                SEED_COUNT..=SEED_COUNT
            } else {
                0..=SEED_COUNT / 10
            };
            assert!(
                expected.contains(&pass_count),
                "sender {sender_index} passed policy {policy_index} {pass_count} times"
            );
        }
    }
}

#[test]
fn delay_formulas_pass_only_their_own_sender() {
    let doubling = RetryPolicy { max_attempts: Some(8), ..build_doubling_policy() };
    let polynomial =
        |exponent| RetryPolicy { multiplier: None, exponent: Some(exponent), ..doubling.clone() };
    let up = RetryPolicy { jitter: Jitter::Up.into(), ..doubling.clone() };
    let sidekiq = RetryPolicy {
        count_from_zero: true,
        delay_offset: to_proto_ms(15_000),
        jitter_amount: to_proto_ms(10_000),
        jitter_amount_grows: true,
        ..polynomial(4.0)
    };
    let rails = RetryPolicy {
        delay_offset: to_proto_ms(2000),
        jitter: Jitter::Up.into(),
        jitter_ratio: Some(0.15),
        ..polynomial(4.0)
    };
    let added =
        RetryPolicy { multiplier: Some(1.0), jitter_amount: to_proto_ms(1000), ..doubling.clone() };
    let rules: [(RetryPolicy, SimulatedSender); _] = [
        (polynomial(1.0), |_, n, _, _| Some(1000 * n)),
        (sidekiq, |rng, n, _, _| Some(1000 * ((n - 1).pow(4) + 15 + rng.u64(0..10) * n))),
        (rails, |rng, n, _, _| Some(1000 * n.pow(4) + rng.u64(0..150 * n.pow(4)) + 2000)),
        (added, |rng, _, _, _| Some(1000 + rng.u64(0..=1000))),
        (up.clone(), |rng, n, _, _| Some(rng.u64(500 << n..=600 << n))),
    ];
    assert_rules_are_distinguished(&rules, 503, None);
    let symmetric: SimulatedSender = |rng, n, _, _| Some(rng.u64(400 << n..=600 << n));
    assert!(count_passes(&up, symmetric, 503, None) <= SEED_COUNT / 10);
}

#[test]
fn decorrelated_window_depends_on_the_previous_wait() {
    let policy = RetryPolicy {
        max_attempts: Some(10),
        multiplier: Some(3.0),
        max_delay: to_proto_ms(1_000_000),
        jitter: Jitter::Decorrelated.into(),
        ..build_doubling_policy()
    };
    let decorrelated: SimulatedSender =
        |rng, _, previous, _| Some(rng.u64(1000..=3 * previous.max(1000)).min(1_000_000));
    let independent: SimulatedSender =
        |rng, n, _, _| Some(rng.u64(1000..=1000 * 3u64.pow(n as u32)).min(1_000_000));
    assert_eq!(count_passes(&policy, decorrelated, 503, None), SEED_COUNT);
    assert!(count_passes(&policy, independent, 503, None) <= SEED_COUNT / 10);
    let plain = RetryPolicy { jitter: Jitter::Full.into(), multiplier: Some(1.0), ..policy };
    assert_eq!(count_passes(&plain, decorrelated, 503, None), 0);
}

#[test]
fn max_age_modes_pass_only_their_own_sender() {
    let build_policy = |mode: MaxAgeMode| RetryPolicy {
        max_attempts: None,
        unlimited_attempts: true,
        max_age: to_proto_ms(10_000),
        max_age_mode: mode.into(),
        ..build_doubling_policy()
    };
    let rules: [(RetryPolicy, SimulatedSender); _] = [
        (build_policy(MaxAgeMode::Planned), |_, n, _, age| {
            (age + (500 << n) <= 10_000).then_some(500 << n)
        }),
        (build_policy(MaxAgeMode::Elapsed), |_, n, _, age| (age < 10_000).then_some(500 << n)),
        (build_policy(MaxAgeMode::Truncate), |_, n, _, age| {
            (age < 10_000).then(|| (500 << n).min(10_000 - age))
        }),
    ];
    assert_rules_are_distinguished(&rules, 503, None);
    let endless: SimulatedSender =
        |_, n, _, age| Some((500 << n.min(10)).min(10_000u64.saturating_sub(age)));
    assert_eq!(count_passes(&rules[2].0, endless, 503, None), 0);
}

#[test]
fn unlimited_attempts_require_every_retry() {
    let policy = RetryPolicy {
        max_attempts: None,
        unlimited_attempts: true,
        multiplier: Some(1.0),
        ..build_doubling_policy()
    };
    let failures: Vec<_> = (0..50).map(|index| (index * 1000, 503)).collect();
    let build_run = || RunBuilder::new(policy.clone()).add_responses(&failures);
    assert_eq!(build_run().add_responses(&[(50_000, 200)]).summarize_final(), "passed");
    let (_, report) = build_run().evaluate_at(60_000);
    assert!(report.contains("retry-missing: attempt 51 has not come"), "{report}");
}

#[test]
fn retry_after_applies_only_on_the_listed_statuses() {
    let listed = RetryPolicy { retry_after_on: vec![429, 503], ..build_doubling_policy() };
    let backoff: SimulatedSender = |_, n, _, _| Some(500 << n);
    let obedient: SimulatedSender = |_, _, _, _| Some(9000);
    assert_rules_are_distinguished(
        &[(listed.clone(), backoff), (build_doubling_policy(), obedient)],
        500,
        Some("9"),
    );
    assert_eq!(
        [obedient, backoff].map(|sender| count_passes(&listed, sender, 503, Some("9"))),
        [SEED_COUNT, 0]
    );
}

#[test]
fn jitter_on_retry_after_passes_only_if_declared() {
    let without = RetryPolicy { jitter: Jitter::Up.into(), ..build_doubling_policy() };
    let with = RetryPolicy { retry_after_jitter: true, ..without.clone() };
    let jittered: SimulatedSender = |rng, _, _, _| Some(rng.u64(20_000..=24_000));
    assert_eq!(count_passes(&with, jittered, 429, Some("20")), SEED_COUNT);
    assert_eq!(count_passes(&without, jittered, 429, Some("20")), 0);
    assert_eq!(count_passes(&with, |_, n, _, _| Some(500 << n), 429, Some("20")), 0);
}

#[test]
fn zero_retry_after_allows_an_immediate_retry_only_under_replace() {
    use v1::RetryAfter::{AtLeast, Replace};
    for header in ["0", "Sun, 06 Nov 1994 08:00:00 GMT"] {
        for (mode, retry, expected) in [
            (Replace, 2, "passed"),
            (Replace, 500, "retry-early"),
            (Replace, 1000, "passed"),
            (Replace, 1200, "retry-late"),
            (AtLeast, 2, "retry-early"),
            (AtLeast, 1000, "passed"),
        ] {
            let policy = RetryPolicy { retry_after: mode.into(), ..build_doubling_policy() };
            let run =
                RunBuilder::new(policy).add_retry_after(header).add_responses(&[(retry, 200)]);
            assert_eq!(run.summarize_final(), expected, "{header} under {mode:?} at {retry}");
        }
    }
}

#[test]
fn instant_retry_is_required_once_in_each_attempt_and_is_not_counted() {
    for (reset_times, expected_with, expected_without) in [
        (&[0, 5, 1005, 1010][..], "passed", "retry-early retry-unexpected retry-unexpected"),
        (&[0, 1000], "retry-late retry-missing", "passed"),
        (&[0, 5, 10, 15], "retry-early", "retry-early retry-unexpected retry-unexpected"),
        (&[0, 5, 1005], "retry-missing", "retry-early retry-unexpected"),
    ] {
        let summaries = [true, false].map(|instant_retry_on_reset| {
            let policy = RetryPolicy {
                max_attempts: Some(2),
                instant_retry_on_reset,
                ..build_doubling_policy()
            };
            let add_reset = |run: RunBuilder, time: &u64| run.add_fault(*time, 0, Fault::Reset);
            reset_times.iter().fold(RunBuilder::new(policy), add_reset).summarize_final()
        });
        assert_eq!(summaries, [expected_with, expected_without], "{reset_times:?}");
    }
}

#[test]
fn instant_retry_needs_a_failure_that_can_be_a_lost_connection() {
    let build_run =
        || RunBuilder::new(RetryPolicy { instant_retry_on_reset: true, ..build_doubling_policy() });
    assert_eq!(build_run().add_responses(&[(0, 503), (5, 200)]).summarize_final(), "retry-early");
    for retry in [5, 1000] {
        let run = build_run().add_fault(0, 503, Fault::Truncate).add_responses(&[(retry, 200)]);
        assert_eq!(run.summarize_final(), "passed", "{retry}");
    }
}

/// Each request is a time, a path and a status. A 3xx redirects to `location`.
fn summarize_redirects(
    follow_redirects: bool,
    location: &str,
    requests: &[(u64, &str, u16)],
) -> String {
    let policy = RetryPolicy { max_attempts: Some(2), follow_redirects, ..build_doubling_policy() };
    let mut run = RunBuilder::new(policy);
    for &(time, path, status) in requests {
        let request = http::Request::post(format!("http://verifier/inbox/i{path}"));
        let request = RecordedRequest::from_parts(&request.body(()).unwrap().into_parts().0);
        let redirect = RedirectTarget::new(location, &request, "i")
            .filter(|_| RedirectTarget::is_redirect_status(status));
        let response =
            RecordedResponse { redirect, ..RecordedResponse::new(status, to_instant(time)) };
        run = run.add_attempt(time, Some(response));
        run.history.attempts.back_mut().unwrap().request = request;
    }
    run.summarize_final()
}

#[test]
fn redirect_is_followed_at_once_within_the_same_attempt() {
    let redirect_loop: Vec<_> = (0..11).map(|time| (time, "/b", 302)).collect();
    for (requests, expected) in [
        (&[(0, "", 302), (5, "/b", 200)][..], "passed"),
        (&[(0, "", 307), (5, "/b", 503), (1005, "", 308), (1010, "/b", 503)], "passed"),
        (&[(0, "", 307), (5, "/b", 503)], "retry-missing"),
        (&[(0, "", 301)], "retry-missing"),
        (&[(0, "", 303), (1000, "", 200)], "retry-missing"),
        (&[(0, "", 302), (1000, "/b", 200)], "retry-late"),
        (&[(0, "", 304)], "passed"),
        (&redirect_loop, "passed"),
        (&redirect_loop[..3], "retry-missing"),
    ] {
        assert_eq!(summarize_redirects(true, "/inbox/i/b", requests), expected, "{requests:?}");
    }
    let followed = [(0, "", 302), (5, "/b", 200)];
    assert_eq!(
        summarize_redirects(false, "/inbox/i/b", &followed),
        "redirect-followed retry-unexpected"
    );
    for location in ["/inbox/i2", "/login", "https://elsewhere.invalid/"] {
        assert_eq!(summarize_redirects(true, location, &followed[..1]), "pending", "{location}");
    }
}
