//! Waits vary between events over their whole window, by more than timing noise can explain.

use std::time::Duration;

use hookproof_proto::{Policy, policy::Jitter, time};

use crate::audit::{
    check::{AuditCheck, CheckContext, Conclusion},
    planner::{PlanResult, Planner, SkipReason},
    scenario::{Scenario, ScenarioGroup, group_separately},
    scenario_result::ScenarioResult,
    wait_sample::{Evidence, SAMPLE_SIZE, TIMER_NOISE, WaitSample},
};

pub const CHECK: AuditCheck = AuditCheck {
    plan_follow_up,
    requires_complete_results: false,
    ..AuditCheck::new("jitter", ADVICE, plan_scenarios, evaluate_results)
};
const ADVICE: &str = "make the range of the sender's random factor equal to the contract's jitter";
const CONSTANT_ADVICE: &str =
    "draw a new random value for each wait, from a generator with no fixed seed";

/// The sampled wait is one of the first this many.
const MAX_SAMPLED_WAIT: u32 = 5;
const MAX_VIRTUAL_SAMPLED_WAIT: u32 = 12;
/// Fewer waits than this are not evaluated.
const MIN_SAMPLE_SIZE: usize = 16;
/// Noise only lengthens a wait, so the spread is measured over this fraction of the shortest waits.
const SPREAD_QUANTILE: f64 = 0.6;
/// The waits are constant if their spread is below the window's width divided by this.
/// Correct jitter has such a spread in under 6 samples of a million.
const CONSTANT_SPREAD_DIVISOR: u32 = 10;
/// More events are sampled if the spread is below the window's width divided by this.
const AMBIGUOUS_SPREAD_DIVISOR: u32 = 3;
/// A delay beyond this is not timing noise. A wait that exceeds its window by more passes only if
/// the contract raises `late`.
const MAX_NOISE_DELAY: Duration = Duration::from_millis(150);
/// Ten times [`TIMER_NOISE`]. Sampling a wider window would only take longer.
const SUFFICIENT_WINDOW_WIDTH: Duration = Duration::from_millis(300);
/// A sender's poll interval is below `late`, and hides the jitter of a window of a similar width.
/// A long wait is cheap on the virtual clock, so there the window is this multiple of `late`.
const VIRTUAL_WIDTH_FACTOR: u32 = 10;
/// A wait is shorter than the delay without jitter only if the difference exceeds this.
const MEASUREMENT_ERROR: Duration = Duration::from_millis(2);

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    Ok(group_separately(planner.plan_wait_sample(find_sampled_wait(planner)?, SAMPLE_SIZE)?))
}

fn find_sampled_wait(planner: &Planner<'_>) -> PlanResult<u32> {
    let contract = planner.contract;
    let (max_wait_count, sufficient_width) = if contract.has_virtual_clock() {
        let width = contract.timing.late.saturating_mul(VIRTUAL_WIDTH_FACTOR);
        (MAX_VIRTUAL_SAMPLED_WAIT, width.max(SUFFICIENT_WINDOW_WIDTH))
    } else {
        (MAX_SAMPLED_WAIT, SUFFICIENT_WINDOW_WIDTH)
    };
    let wait_count = planner.plan_recovery(max_wait_count)?.count_waits();
    choose_sampled_wait(&contract.policy, wait_count, sufficient_width)
}

/// Returns the number, from 1 to `wait_count`, of the wait that shows jitter best.
fn choose_sampled_wait(
    policy: &Policy,
    wait_count: u32,
    sufficient_width: Duration,
) -> PlanResult<u32> {
    // Only the first window of decorrelated jitter is the same for every event.
    let wait_count = if policy.jitter == Jitter::Decorrelated { 1 } else { wait_count };
    if matches!(policy.jitter, Jitter::None | Jitter::Ratio(0.0) | Jitter::Up(0.0)) {
        return Err("the policy has no jitter".into());
    }
    // cap_after_jitter maps many draws to max_delay, which looks like a lack of jitter.
    let is_unclipped = |failed: &u32| {
        policy.compute_delay(*failed, None, 0.95) < policy.compute_delay(*failed, None, 1.0)
    };
    let compute_width = |failed: u32| policy.compute_scaled_window(failed, None).get_width();
    // max_by_key returns the last maximum, so the reversal selects the earliest wait.
    let widest = (1..=wait_count)
        .filter(is_unclipped)
        .rev()
        .max_by_key(|failed| compute_width(*failed).min(sufficient_width));
    match widest {
        Some(failed) if compute_width(failed) >= TIMER_NOISE => Ok(failed),
        Some(_) | None => Err(SkipReason::Unobservable(format!(
            "none of the first waits has an uncapped window of {} or more, so jitter cannot be \
             distinguished from timer noise",
            time::format(TIMER_NOISE)
        ))),
    }
}

fn collect_sample(planner: &Planner<'_>, results: &[&ScenarioResult]) -> WaitSample {
    let sampled_wait = find_sampled_wait(planner).expect("the check has planned this wait");
    WaitSample::from_results(&planner.contract.policy, results, sampled_wait)
}

fn plan_follow_up(planner: &Planner<'_>, all_results: &[&ScenarioResult]) -> Vec<Scenario> {
    let sample = collect_sample(planner, all_results);
    match (
        test_variation(&sample, planner.contract.policy.jitter),
        planner.plan_recovery(sample.failed_attempt),
    ) {
        (Evidence::Partial(_), Ok(scenario)) if sample.waits.len() < 2 * SAMPLE_SIZE => {
            vec![scenario; SAMPLE_SIZE]
        }
        (Evidence::Insufficient(_), Ok(scenario)) => vec![scenario; SAMPLE_SIZE],
        _ => Vec::new(),
    }
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    let policy = &context.contract.policy;
    let sample = collect_sample(context.planner, context.all_results);
    let is_mistimed =
        |result: &&ScenarioResult| result.scenario.is_baseline && result.is_mistimed();
    let is_too_short = policy.jitter == Jitter::Full && sample.is_too_short();
    if is_too_short || context.all_results.iter().any(is_mistimed) {
        return Conclusion::Unobserved(
            "the waits have the wrong length; see backoff and cap".into(),
        );
    }
    match test_variation(&sample, policy.jitter) {
        Evidence::Sufficient => Conclusion::Passed(format!(
            "{}; the policy allows {}",
            sample.format_observation(),
            sample.window
        )),
        Evidence::Partial(observation) => Conclusion::Warned(observation),
        Evidence::Insufficient(observation) => Conclusion::Unobserved(observation),
        Evidence::Violation(violation) => Conclusion::Failed(violation),
    }
}

fn test_variation(sample: &WaitSample, jitter: Jitter) -> Evidence {
    let (window, count) = (sample.window, sample.waits.len());
    if count < MIN_SAMPLE_SIZE {
        return Evidence::Insufficient(format!(
            "only {count} of {SAMPLE_SIZE} waits could be measured"
        ));
    }
    let min_wait = sample.waits[0];
    let spread = sample.get_quantile(SPREAD_QUANTILE) - min_wait;
    let observation = sample.format_observation();
    if spread < window.get_width() / CONSTANT_SPREAD_DIVISOR {
        return if sample.get_quantile(1.0) > window.max + MAX_NOISE_DELAY {
            Evidence::Insufficient(format!(
                "{observation}, too late to show jitter over {window}, as when a sender polls; longer waits would show it"
            ))
        } else {
            let message = format!(
                "the waits do not vary: most of {count} events waited within {} of {}, where the policy spreads them over {window}",
                time::format(spread),
                time::format(min_wait),
            );
            Evidence::Violation(sample.build_violation(message, CONSTANT_ADVICE, "no jitter"))
        };
    }
    match sample.test_coverage() {
        Evidence::Violation(violation) => {
            let message = format!("the jitter is too narrow: {}", violation.message);
            Evidence::Violation(sample.build_violation(message, ADVICE, "narrow jitter"))
        }
        Evidence::Sufficient if can_noise_explain(sample, spread, jitter) => {
            let text = format!(
                "{observation}, which may be jitter or a busy machine; longer waits would distinguish them"
            );
            if reaches_lowest_quarter(sample, jitter) {
                Evidence::Partial(text)
            } else {
                Evidence::Insufficient(text)
            }
        }
        evidence => evidence,
    }
}

/// Noise cannot shorten a wait, so a sender without jitter, or with half as much, never does this.
fn reaches_lowest_quarter(sample: &WaitSample, jitter: Jitter) -> bool {
    matches!(jitter, Jitter::Ratio(_) | Jitter::Full | Jitter::Equal)
        && sample.compute_position(sample.waits[0]) < 0.25
}

/// Whether a busy machine could give constant waits this `spread`.
fn can_noise_explain(sample: &WaitSample, spread: Duration, jitter: Jitter) -> bool {
    let window = sample.window;
    // Noise cannot shorten a wait, so only jitter explains one in the lower half of the window.
    let lower_part_end = match jitter {
        Jitter::Full | Jitter::Equal => window.max,
        _ => (window.min + window.max) / 2,
    };
    let has_shortened_wait = sample.waits[0] + MEASUREMENT_ERROR < lower_part_end;
    // A sender can stall twice, when it reads the response and when it wakes for the retry. Each of
    // its stalls is also longer than that of the audit's mostly idle thread.
    let stall_noise = sample.stalls[(sample.stalls.len() as f64 * SPREAD_QUANTILE) as usize] * 4;
    let overshoot = sample.get_quantile(0.9).saturating_sub(window.max);
    let min_spread = (window.get_width() / AMBIGUOUS_SPREAD_DIVISOR).min(MAX_NOISE_DELAY);
    !has_shortened_wait || spread < min_spread.max(stall_noise).max(overshoot * 2)
}

#[cfg(test)]
mod tests {
    use hookproof_proto::v1;

    use super::{Evidence::*, *};
    use crate::audit::wait_sample::tests::simulate_sample;

    fn build_policy(base_ms: u64) -> Policy {
        let base_delay = Some(time::to_proto(Duration::from_millis(base_ms)));
        let policy = v1::RetryPolicy { base_delay, jitter_ratio: Some(0.2), ..Default::default() };
        Policy::new(&policy).unwrap()
    }

    fn evaluate_simulated_sample(
        base_ms: u64,
        seed: u64,
        noise_ms: f64,
        compute_wait_ms: impl Fn(f64) -> f64,
    ) -> Evidence {
        let policy = build_policy(base_ms);
        let window = policy.compute_scaled_window(1, None);
        test_variation(
            &simulate_sample(window, SAMPLE_SIZE, seed, noise_ms, compute_wait_ms),
            policy.jitter,
        )
    }

    #[test]
    fn uniform_waits_never_fail_and_are_rarely_skipped() {
        let not_passed: Vec<_> = (0..5000)
            .map(|seed| evaluate_simulated_sample(400, seed, 20.0, |draw| 320.0 + 160.0 * draw))
            .filter(|conclusion| !matches!(conclusion, Sufficient))
            .collect();
        assert!(
            not_passed.iter().all(|other| matches!(other, Insufficient(_) | Partial(_))),
            "{not_passed:?}"
        );
        assert!(not_passed.len() < 300, "{}", not_passed.len());
    }

    #[test]
    fn constant_waits_never_pass_at_any_noise_level() {
        for seed in 0..5000 {
            let low_noise = evaluate_simulated_sample(400, seed, 3.0, |_| 400.0);
            assert!(matches!(low_noise, Violation(_)), "seed {seed}");
            let high_noise = evaluate_simulated_sample(100, seed, 30.0, |_| 100.0);
            assert!(!matches!(high_noise, Sufficient), "seed {seed}");
            // One draw that all events share may be shorter than the delay without jitter.
            let shared_draw = evaluate_simulated_sample(400, seed, 150.0, |_| 340.0);
            assert!(!matches!(shared_draw, Sufficient), "seed {seed}");
        }
    }

    #[test]
    fn waits_that_vary_only_by_lateness_never_pass() {
        for seed in 0..5000 {
            let conclusion = evaluate_simulated_sample(400, seed, 0.0, |draw| 400.0 + 200.0 * draw);
            assert!(!matches!(conclusion, Sufficient), "seed {seed}");
        }
    }

    #[test]
    fn waits_rounded_up_to_a_polling_interval_never_fail() {
        for base_ms in [400, 1000] {
            let round_up =
                |draw: f64| (base_ms as f64 * (0.8 + 0.4 * draw) / 1000.0).ceil() * 1000.0;
            for seed in 0..500 {
                let conclusion = evaluate_simulated_sample(base_ms, seed, 3.0, round_up);
                assert!(!matches!(conclusion, Violation(_)), "seed {seed}");
            }
        }
    }

    #[test]
    fn earliest_wait_with_a_sufficient_window_is_sampled() {
        let width = SUFFICIENT_WINDOW_WIDTH;
        assert_eq!(choose_sampled_wait(&build_policy(100), 5, width), Ok(3));
        assert_eq!(choose_sampled_wait(&build_policy(100), 2, width), Ok(2));
        assert!(choose_sampled_wait(&build_policy(10), 1, width).is_err());
    }
}
