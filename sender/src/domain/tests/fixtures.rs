use std::time::Duration;

use hookproof_proto::{Policy, time, v1};
use proptest::test_runner::{Config, RngSeed};

use crate::domain::{retry::AttemptResult, time::MonotonicTime};

pub const MAX_ATTEMPTS: u32 = 3;
pub const RETRY_DELAY: Duration = Duration::from_secs(10);
/// The status with which `build_result` builds an interrupted attempt.
pub const INTERRUPTED: u32 = 0;

pub fn to_time(seconds: u64) -> MonotonicTime {
    MonotonicTime::from_micros(1_000_000_000) + Duration::from_secs(seconds)
}

/// Builds a policy of `MAX_ATTEMPTS` attempts, `RETRY_DELAY` apart, with the fields of `overrides`.
pub fn build_policy(overrides: v1::RetryPolicy) -> Policy {
    let schedule = vec![time::to_proto(RETRY_DELAY)];
    Policy::new(&v1::RetryPolicy { max_attempts: Some(MAX_ATTEMPTS), schedule, ..overrides })
        .unwrap()
}

pub fn build_result(number: u32, status: u32, now: MonotonicTime) -> AttemptResult {
    let mut reply = v1::Reply { status, ..Default::default() };
    if status == INTERRUPTED {
        reply.set_failure(v1::Failure::Interrupted);
    }
    AttemptResult { number, started_at: now, ended_at: now, reply, retry_after: None }
}

pub fn build_seeded_config() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 128,
        ..Config::default()
    }
}
