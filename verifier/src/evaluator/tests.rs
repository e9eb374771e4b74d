use std::time::Duration;

use hookproof_proto::{
    policy::Window,
    v1::{self, DeadLetterReason as Reason, Failure, Fault, RetryPolicy, State, VerifyRequest},
};
use proptest::prelude::*;

use super::{
    recording::Recording,
    run_builder::{FAR_FUTURE_MS, RunBuilder, to_instant, to_proto_ms},
};
use crate::record::RecordedResponse;

/// Four attempts, with delays of 1 s, 2 s and 3 s.
fn build_backoff_policy() -> RetryPolicy {
    RetryPolicy {
        max_attempts: Some(4),
        base_delay: to_proto_ms(1000),
        multiplier: Some(2.0),
        max_delay: to_proto_ms(3000),
        ..Default::default()
    }
}

#[test]
fn verdict_depends_on_delays_statuses_and_attempt_count() {
    for (attempts, expected) in [
        (&[(0, 500), (1000, 500), (3000, 500), (6000, 500)][..], "passed"),
        (&[(0, 500), (985, 200)], "passed"),
        (&[(0, 500), (984, 200)], "retry-early"),
        (&[(0, 500), (1150, 204)], "passed"),
        (&[(0, 500), (1151, 200)], "retry-late"),
        (&[(0, 500), (1000, 500), (3000, 500), (7000, 200)], "retry-late"),
        (&[(0, 500), (1000, 500), (3000, 500)], "retry-missing"),
        (&[(0, 500), (1000, 500), (3000, 500), (6000, 500), (9000, 500)], "retry-unexpected"),
        (&[(0, 400)], "passed"),
        (&[(0, 301)], "passed"),
        (&[(0, 400), (1000, 200)], "retry-unexpected"),
        (&[(0, 204), (1000, 200)], "retry-unexpected"),
    ] {
        assert_eq!(
            RunBuilder::new(build_backoff_policy()).add_responses(attempts).summarize_final(),
            expected,
            "{attempts:?}"
        );
    }
}

#[test]
fn report_shows_policy_timeline_and_findings() {
    let run = RunBuilder::new(build_backoff_policy()).add_responses(&[
        (0, 500),
        (1002, 503),
        (2002, 500),
    ]);
    let expected = r#"FAILED: event "e" in inbox "i" broke 3 promises

Promised:  4 attempts; waits 1s x2 up to 3s; retries 408 429 5xx timeout connection
           tolerance 15ms early, 150ms late

  attempt  at      waited  allowed  answer
  1        0ms     -       -        500
  2        1.002s  1.002s  1s       503
  3        2.002s  1s      2s       500           <- retry-early
  4        -       -       3s       has not come  <- retry-missing

Outcome:   dead_lettered (exhausted)

retry-early: attempt 3 came 1s after attempt 2 (503); the policy allows 2s, so it was 1s early
retry-missing: attempt 4 never came after attempt 3 (500); the policy promises up to 4 attempts
outcome-mismatch: the sender reports dead_lettered (exhausted), but after attempt 3 (500) the policy promises a retry
"#;
    assert_eq!(
        run.add_outcome(State::DeadLettered, Reason::Exhausted).evaluate_at(2010).1,
        expected
    );
}

#[test]
fn verdict_is_pending_until_the_window_closes() {
    let mut failed = RunBuilder::new(build_backoff_policy()).add_responses(&[(0, 500)]);
    assert_eq!(
        [failed.summarize_at(1150), failed.summarize_at(1151)],
        ["pending", "retry-missing"]
    );
    let mut delivered =
        RunBuilder::new(build_backoff_policy()).add_responses(&[(0, 200)]).add_delivered();
    assert_eq!(delivered.summarize_at(0), "passed", "the first attempt succeeded");
    delivered.policy.time_scale = Some(2.0);
    assert_eq!([delivered.summarize_at(649), delivered.summarize_at(650)], ["pending", "passed"]);
    delivered.policy.time_scale = None;
    delivered.request.await_run_end = true;
    assert_eq!([delivered.summarize_at(1149), delivered.summarize_at(1150)], ["pending", "passed"]);
    delivered.request.quiet_period = to_proto_ms(20);
    assert_eq!([delivered.summarize_at(19), delivered.summarize_at(20)], ["pending", "passed"]);
    assert_eq!(
        RunBuilder::new(build_backoff_policy()).add_attempt(0, None).summarize_final(),
        "pending"
    );
}

#[test]
fn retry_after_applies_in_every_format_and_mode() {
    use v1::RetryAfter::{AtLeast, Ignore, Replace};
    for (header, mode, retry, expected) in [
        ("5", AtLeast, 5000, "passed"),
        ("5", AtLeast, 1000, "retry-after-ignored"),
        ("5", AtLeast, 5200, "retry-late"),
        ("5", Ignore, 1000, "passed"),
        ("0.493", AtLeast, 493, "retry-early"),
        ("0.493", Replace, 493, "passed"),
        ("soon", Replace, 1000, "passed"),
        ("99999999999999999999", AtLeast, 86_400_000, "passed"),
        ("Sun, 06 Nov 1994 08:49:37 GMT", AtLeast, 7000, "passed"),
        ("Sunday, 06-Nov-94 08:49:37 GMT", AtLeast, 7900, "passed"),
        ("Sun Nov  6 08:49:37 1994", AtLeast, 6900, "retry-after-ignored"),
        ("Sun, 06 Nov 1994 08:00:00 GMT", AtLeast, 1000, "passed"),
    ] {
        let run =
            RunBuilder::new(RetryPolicy { retry_after: mode.into(), ..build_backoff_policy() })
                .add_retry_after(header);
        assert_eq!(
            run.add_responses(&[(retry, 200)]).summarize_final(),
            expected,
            "{header} at {retry}"
        );
    }
}

#[test]
fn time_scale_divides_delays_and_max_age_counts_them_unscaled() {
    let policy = RetryPolicy { time_scale: Some(10.0), ..build_backoff_policy() };
    assert_eq!(
        RunBuilder::new(policy.clone())
            .add_retry_after("5")
            .add_responses(&[(500, 200)])
            .summarize_final(),
        "passed"
    );
    assert_eq!(
        RunBuilder::new(policy.clone()).add_responses(&[(0, 500), (1000, 200)]).summarize_final(),
        "retry-late"
    );

    let build_three_attempts = || {
        RunBuilder::new(RetryPolicy { max_age: to_proto_ms(5000), ..policy.clone() })
            .add_responses(&[(0, 500), (100, 500), (300, 500)])
    };
    assert_eq!(
        build_three_attempts().add_outcome(State::DeadLettered, Reason::Expired).summarize_final(),
        "passed"
    );
    assert_eq!(
        build_three_attempts().add_responses(&[(600, 500)]).summarize_final(),
        "retry-unexpected"
    );
    let mut two_attempts = RunBuilder::new(RetryPolicy { max_age: to_proto_ms(5000), ..policy })
        .add_responses(&[(0, 500), (100, 500)]);
    assert_eq!(two_attempts.summarize_at(FAR_FUTURE_MS), "retry-missing");
}

#[test]
fn connection_loss_follows_retry_on_and_a_corrupt_success_may_be_retried() {
    let build_status_only_run =
        || RunBuilder::new(RetryPolicy { retry_on: vec!["5xx".into()], ..build_backoff_policy() });
    for fault in [Fault::Reset, Fault::Close, Fault::Garbage] {
        assert_eq!(
            RunBuilder::new(build_backoff_policy()).add_fault(0, 0, fault).summarize_final(),
            "retry-missing"
        );
        assert_eq!(build_status_only_run().add_fault(0, 0, fault).summarize_final(), "passed");
        assert_eq!(
            build_status_only_run()
                .add_fault(0, 0, fault)
                .add_responses(&[(1000, 200)])
                .summarize_final(),
            "retry-unexpected"
        );
    }
    for fault in [Fault::Truncate, Fault::Drip, Fault::Flood, Fault::Stall] {
        let build_run = || RunBuilder::new(build_backoff_policy()).add_fault(0, 200, fault);
        assert_eq!(build_run().add_delivered().summarize_final(), "passed");
        assert_eq!(build_run().add_responses(&[(1000, 200)]).summarize_final(), "passed");
        assert_eq!(build_run().add_responses(&[(10, 200)]).summarize_final(), "retry-early");
    }
}

#[test]
fn timeout_is_measured_from_the_disconnect_or_else_from_attempt_timeout() {
    let build_run = || {
        RunBuilder::new(RetryPolicy {
            attempt_timeout: to_proto_ms(2000),
            ..build_backoff_policy()
        })
    };
    let summarize_with_retry =
        |run: RunBuilder, time| run.add_responses(&[(time, 200)]).summarize_final();
    assert_eq!(summarize_with_retry(build_run().add_abandoned(0, 1990), 2990), "passed");
    assert_eq!(summarize_with_retry(build_run().add_abandoned(0, 1990), 2100), "retry-early");
    assert_eq!(summarize_with_retry(build_run().add_abandoned(0, 300), 1300), "timeout-early");
    assert_eq!(summarize_with_retry(build_run().add_abandoned(0, 4000), 5000), "timeout-late");
    // The connection stays open during the wait of one second.
    assert_eq!(summarize_with_retry(build_run().add_abandoned(0, 3000), 3002), "passed");
    assert_eq!(summarize_with_retry(build_run().add_abandoned(0, 4000), 4002), "timeout-late");
    assert_eq!(
        summarize_with_retry(RunBuilder::new(build_backoff_policy()).add_abandoned(0, 300), 1300),
        "passed"
    );
    assert_eq!(summarize_with_retry(build_run().add_attempt(0, None), 3000), "passed");
    assert_eq!(summarize_with_retry(build_run().add_abandoned(0, 9000), 3000), "passed");
    assert_eq!(summarize_with_retry(build_run().add_attempt(0, None), 1000), "retry-early");
    assert_eq!(build_run().add_attempt(0, None).summarize_final(), "retry-missing");

    let single_attempt = RetryPolicy { max_attempts: Some(1), ..build_run().policy };
    assert_eq!(
        RunBuilder::new(single_attempt.clone()).add_attempt(0, None).summarize_final(),
        "timeout-late"
    );
    let overdue = RunBuilder::new(single_attempt)
        .add_attempt(0, Some(RecordedResponse::new(200, to_instant(6000))))
        .summarize_final();
    assert_eq!(overdue, "timeout-late");

    let build_run_responding_at =
        |time| build_run().add_attempt(0, Some(RecordedResponse::new(200, to_instant(time))));
    assert_eq!(build_run_responding_at(1990).summarize_final(), "passed");
    assert_eq!(summarize_with_retry(build_run_responding_at(1990), 2990), "passed");
    assert_eq!(build_run_responding_at(2500).summarize_final(), "retry-missing");
}

#[test]
fn stall_extends_late_tolerance_only_if_it_can_delay_the_retry() {
    let summarize_with_retry = |stall: (u64, u64), time| {
        RunBuilder::new(build_backoff_policy())
            .add_responses(&[(0, 500), (time, 200)])
            .add_stall(stall.0, stall.1)
            .summarize_final()
    };
    assert_eq!(
        [summarize_with_retry((1100, 1400), 1450), summarize_with_retry((1100, 1400), 1451)],
        ["passed", "retry-late"]
    );
    assert_eq!(
        [summarize_with_retry((0, 300), 1450), summarize_with_retry((400, 700), 1450)],
        ["passed", "retry-late"]
    );
    assert_eq!(summarize_with_retry((0, 900), 950), "retry-early");

    let mut stalled = RunBuilder::new(build_backoff_policy()).add_responses(&[(0, 200)]);
    stalled.request.await_run_end = true;
    stalled.timing.stalls.begin(to_instant(500).to_real());
    assert_eq!(stalled.summarize_at(5000), "pending", "a retry may be waiting to be read");
}

#[test]
fn outcome_must_match_the_last_response() {
    use {
        Reason::*,
        State::{Cancelled, DeadLettered, Delivered},
    };
    for (status, state, reason, expected) in [
        (400, DeadLettered, NotRetryable, "passed"),
        (400, DeadLettered, Unspecified, "passed"),
        (400, DeadLettered, Exhausted, "outcome-mismatch"),
        (400, Delivered, Unspecified, "outcome-mismatch"),
        (200, DeadLettered, Unspecified, "outcome-mismatch"),
        (500, Cancelled, Unspecified, "passed"),
        (500, Delivered, Unspecified, "retry-missing outcome-mismatch"),
    ] {
        let run = RunBuilder::new(build_backoff_policy())
            .add_responses(&[(0, status)])
            .add_outcome(state, reason);
        assert_eq!(run.summarize_final(), expected, "{status} {state:?} {reason:?}");
    }
}

#[test]
fn expect_fields_are_checked() {
    let summarize_with_request = |status, request| {
        RunBuilder {
            request,
            ..RunBuilder::new(build_backoff_policy()).add_responses(&[(0, status)])
        }
        .summarize_final()
    };
    let expect_state =
        |state: State| VerifyRequest { expect_state: state.into(), ..Default::default() };
    assert_eq!(summarize_with_request(200, expect_state(State::Delivered)), "passed");
    assert_eq!(summarize_with_request(400, expect_state(State::Delivered)), "outcome-mismatch");
    assert_eq!(summarize_with_request(200, expect_state(State::DeadLettered)), "outcome-mismatch");
    assert_eq!(summarize_with_request(400, expect_state(State::DeadLettered)), "pending");
    assert_eq!(
        summarize_with_request(
            200,
            VerifyRequest { expect_attempts: Some(2), ..Default::default() }
        ),
        "attempts-mismatch"
    );
    assert_eq!(
        summarize_with_request(
            200,
            VerifyRequest { expect_body: Some("[]".into()), ..Default::default() }
        ),
        "payload-mismatch"
    );
}

#[test]
fn followed_sender_has_no_finding_before_its_report_or_for_an_excused_attempt() {
    let no_failure = Failure::Unspecified;
    let mut early = RunBuilder::new_followed(build_backoff_policy())
        .add_responses(&[(0, 500)])
        .add_reported_status(1, 500)
        .add_responses(&[(10, 200)]);
    assert_eq!(early.summarize_at(FAR_FUTURE_MS), "pending");
    assert_eq!(
        early.add_report(2, 200, no_failure, true).add_delivered().summarize_at(11),
        "passed"
    );
    let early = RunBuilder::new_followed(build_backoff_policy())
        .add_responses(&[(0, 500), (10, 200)])
        .add_reported_status(1, 500);
    assert_eq!(early.add_reported_status(2, 200).summarize_at(11), "retry-early");

    let single_attempt = RetryPolicy { max_attempts: Some(1), ..build_backoff_policy() };
    let mut killed = RunBuilder::new_followed(single_attempt).add_abandoned(0, 50);
    assert_eq!(killed.summarize_at(FAR_FUTURE_MS), "pending");
    let restarted =
        killed.add_report(1, 0, Failure::Interrupted, false).add_responses(&[(9000, 200)]);
    assert_eq!(restarted.add_reported_status(2, 200).add_delivered().summarize_final(), "passed");

    let unconnected = RunBuilder::new_followed(build_backoff_policy())
        .add_responses(&[(0, 500)])
        .add_reported_status(1, 500)
        .add_report(2, 0, Failure::Connect, false);
    let connected = unconnected
        .add_responses(&[(3000, 500), (6000, 200)])
        .add_reported_status(3, 500)
        .add_reported_status(4, 200);
    assert_eq!(connected.add_delivered().summarize_final(), "passed");
}

#[test]
fn replay_that_arrives_before_the_previous_outcome_is_a_separate_run() {
    let run = RunBuilder::new_followed(build_backoff_policy())
        .add_responses(&[(0, 400), (5, 200)])
        .add_reported_status(1, 400);
    let mut run = run.add_outcome(State::DeadLettered, Reason::NotRetryable);
    assert_eq!(run.summarize_at(10), "passed");
    run.after = run.last_position;
    assert_eq!(run.summarize_at(10), "pending");
    let (verdict, report) = run.add_reported_status(2, 200).add_delivered().evaluate_at(10);
    assert!(verdict.is_passed() && report.contains("  2        0ms"), "{report}");
}

#[test]
fn quiet_period_allows_only_a_replay_after_a_followed_outcome() {
    let run = RunBuilder::new_followed(build_backoff_policy())
        .add_responses(&[(0, 200)])
        .add_reported_status(1, 200)
        .add_delivered();
    let mut run = run.add_responses(&[(50, 200)]);
    assert_eq!(run.summarize_at(60), "passed");
    run.request.quiet_period = to_proto_ms(100);
    assert_eq!([run.summarize_at(200), run.summarize_at(2000)], ["pending", "retry-unexpected"]);
    run.add_replay();
    assert_eq!(run.summarize_at(200), "passed");
}

#[test]
fn await_run_end_records_a_failed_run_until_it_is_idle_or_has_ended() {
    // Returns the time until which the recording continues, in milliseconds.
    let get_idle_deadline = |mut run: RunBuilder, now| {
        let mut recording = Recording::new(to_instant(0), Duration::from_secs(30), true);
        let deadline = run.schedule_evaluation(&mut recording, now)?;
        assert_eq!(run.schedule_evaluation(&mut recording, now + 1), Some(deadline));
        assert_eq!(run.schedule_evaluation(&mut recording, deadline), None);
        Some(deadline)
    };
    let build_run = |responses| RunBuilder::new(build_backoff_policy()).add_responses(responses);

    // A missing retry is awaited for twice its delay and tolerance, plus one second.
    assert_eq!(get_idle_deadline(build_run(&[(0, 500)]), 2000), Some(2000 + 2 * 1150 + 1000));
    // An unexpected retry that fails is followed by one more window, unless quiet_period is zero.
    let unexpected = &[(0, 400), (1000, 400)];
    assert_eq!(get_idle_deadline(build_run(unexpected), 1000), Some(1000 + 2150));
    let request = VerifyRequest { quiet_period: to_proto_ms(0), ..Default::default() };
    assert_eq!(get_idle_deadline(RunBuilder { request, ..build_run(unexpected) }, 1000), None);
    // A success, an outcome, or two attempts past max_attempts complete the recording.
    assert_eq!(get_idle_deadline(build_run(&[(0, 500), (10, 200)]), 10), None);
    let ended = build_run(&[(0, 500)]).add_outcome(State::DeadLettered, Reason::Exhausted);
    assert_eq!(get_idle_deadline(ended, 10), None);
    assert_eq!(get_idle_deadline(build_run(&[(0, 500); 5]), 10), Some(10 + 3150));
    assert_eq!(get_idle_deadline(build_run(&[(0, 500); 6]), 10), None);
}

#[test]
fn preset_declares_its_attempt_timeout() {
    let github = RetryPolicy { preset: Some("github".into()), ..Default::default() };
    assert_eq!(RunBuilder::new(github).add_abandoned(0, 300).summarize_final(), "timeout-early");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn retry_passes_inside_its_window_and_fails_just_outside_the_tolerance(
        base in 400..5000u64,
        ratio in 0.0..0.5f64,
        draws in prop::collection::vec((0.0..=1.0f64, 0..149u64), 1..8),
        faulty_index in any::<prop::sample::Index>(),
    ) {
        let declared_policy = RetryPolicy {
            max_attempts: Some(draws.len() as u32 + 1),
            base_delay: to_proto_ms(base),
            jitter_ratio: Some(ratio),
            ..build_backoff_policy()
        };
        let policy = hookproof_proto::Policy::new(&declared_policy).unwrap();
        let summarize_run = |override_delay: &dyn Fn(Window) -> Option<Duration>| {
            let mut attempts = vec![(0, 500)];
            for (index, (draw, lateness)) in draws.iter().enumerate() {
                let failed_attempt = index as u32 + 1;
                let valid_delay = policy.compute_delay(failed_attempt, None, *draw) + Duration::from_millis(*lateness);
                let wait = override_delay(policy.compute_window(failed_attempt, None)).filter(|_| index == faulty_index.index(draws.len()));
                attempts.push((attempts[index].0 + wait.unwrap_or(valid_delay).as_millis() as u64, 500));
            }
            RunBuilder::new(declared_policy.clone()).add_responses(&attempts).summarize_final()
        };
        prop_assert_eq!(summarize_run(&|_| None), "passed");
        prop_assert_eq!(summarize_run(&|window| Some(window.min - Duration::from_millis(16))), "retry-early");
        prop_assert_eq!(summarize_run(&|window| Some(window.max + Duration::from_millis(152))), "retry-late");
    }
}
