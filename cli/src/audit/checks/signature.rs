//! Every attempt of every scenario has a valid signature, and retries are signed again.
//!
//! The audit's inboxes verify no signatures, because their 401 responses would prevent every other
//! check from running its script. This check verifies the recorded attempts instead.

use std::time::Duration;

use hookproof_proto::{
    FindingRule, Signer, headers,
    signing::{diagnose, rebuild_url},
    text::{escape_controls, format_count},
    time, v1,
};

use crate::{
    audit::{
        alteration::find_body_damage,
        check::{AuditCheck, CheckContext, Conclusion, FindingContext, ResultContext},
        planner::{PlanResult, Planner},
        scenario::{Scenario, ScenarioGroup, build_status_step, group_separately},
        scenario_result::{ScenarioResult, UncorrelatedRequest, get_receive_time},
        violation::{Target, Violation},
    },
    config::contract::Contract,
};

pub const CHECK: AuditCheck = AuditCheck {
    ignores_finding,
    find_problem,
    plan_follow_up: |planner, results| plan_follow_up(planner, results).into_iter().collect(),
    requires_complete_results: false,
    ..AuditCheck::new("signature", ADVICE, plan_scenarios, evaluate_results)
};
const ADVICE: &str =
    "sign the exact bytes that are sent, with a secret of [signing] and the current time";
const DIAGNOSED_ADVICE: &str =
    "correct the likely cause; `hookproof sign` prints the right headers for a body";
/// The follow-up scenario lasts this much longer than the maximum age of a signature.
const FOLLOW_UP_MARGIN: Duration = Duration::from_millis(200);

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    if planner.contract.signing.is_none() {
        return Err("the contract has no [signing]".into());
    }
    if planner.contract.build_signer().is_some_and(|signer| !signer.scheme.needs_secret()) {
        return Err("the none scheme has no signature".into());
    }
    let scenario = match planner.plan_recovery(2) {
        Ok(scenario) if planner.is_within_time_limit(&scenario) => scenario,
        Ok(_) | Err(_) => Scenario::new_recovery(&build_status_step(200), 0).into_baseline(),
    };
    Ok(group_separately([scenario]))
}

/// Retries within one second may share a timestamp, so they cannot prove that the sender signs
/// again. If no result is conclusive, delayed responses spread the attempts further apart.
fn plan_follow_up(planner: &Planner<'_>, all_results: &[&ScenarioResult]) -> Option<Scenario> {
    let contract = planner.contract;
    let signer = contract.build_signer()?;
    let is_conclusive = |result: &&ScenarioResult| {
        result.scenario.get_first_step().delay.is_some()
            || has_new_signature(&signer, &result.attempts)
            || matches!(
                result.uncorrelated_request,
                Some(UncorrelatedRequest::RetryWithoutId { .. })
            )
            || find_signature_problem(contract, result).is_some()
    };
    if !signer.scheme.signs_timestamp() || all_results.iter().any(is_conclusive) {
        return None;
    }
    let total_delay = compute_max_signature_age(contract) + FOLLOW_UP_MARGIN;
    let max_delay = contract.policy.attempt_timeout / 2;
    let failure_count =
        (total_delay.div_duration_f64(max_delay).ceil() as u32).min(planner.required_retries);
    let delay = total_delay.checked_div(failure_count)?.min(max_delay);
    let mut failure = planner.choose_retryable_failure().ok()?;
    failure.delay = Some(time::to_proto(delay));
    let scenario = Scenario::new_recovery(&failure, failure_count);
    planner.is_within_time_limit(&scenario).then_some(scenario)
}

/// The follow-up's delayed responses may exceed a timeout that the contract does not state, so
/// only the findings that a timeout cannot cause are kept.
fn ignores_finding(context: &FindingContext<'_>) -> bool {
    context.result.scenario.get_first_step().delay.is_some()
        && !context.has_rule(FindingRule::PayloadChanged)
        && !context.is_retry_after_success()
}

fn find_problem(context: &ResultContext<'_>) -> Option<Violation> {
    // A client that follows a redirect may drop the body or the signature headers.
    if context.result.uncorrelated_request == Some(UncorrelatedRequest::FollowedRedirect) {
        return None;
    }
    let ResultContext { contract, result, selected_checks, .. } = context;
    // payload-stable reports a damaged body, of which an invalid signature is only a consequence.
    let is_payload_checked = selected_checks.contains(&&super::payload_stable::CHECK);
    let problem = find_signature_problem(contract, result)?;
    match result.attempts.iter().find_map(super::payload_stable::explain_body_damage) {
        Some(damage) => (!is_payload_checked).then(|| Violation {
            message: format!("{}; {}", problem.message, damage.message),
            advice: damage.advice,
            ..problem
        }),
        None => Some(problem),
    }
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    let results = context.all_results;
    let is_invalid_and_damaged = |result: &&ScenarioResult| {
        result.attempts.iter().any(|attempt| find_body_damage(attempt).is_some())
            && find_signature_problem(context.contract, result).is_some()
    };
    if results.iter().any(is_invalid_and_damaged) {
        return Conclusion::Unobserved(
            "needs a body that arrives intact; see payload-stable".into(),
        );
    }
    let attempt_count: u32 = results.iter().map(|result| result.count_attempts()).sum();
    let summary = format!("valid on {}", format_count(attempt_count, "attempt"));
    let signer = context.contract.build_signer().expect("the check is skipped without [signing]");
    if !signer.scheme.signs_timestamp() || context.contract.policy.max_attempts == 1 {
        Conclusion::Passed(summary)
    } else if results.iter().any(|result| has_new_signature(&signer, &result.attempts)) {
        Conclusion::Passed(format!("{summary}, and recomputed for retries"))
    } else {
        Conclusion::Warned(format!(
            "{summary}, but no retry arrived late enough to show whether it is signed again"
        ))
    }
}

/// Timestamps are whole seconds, so attempts that are further apart than this cannot share one.
fn compute_max_signature_age(contract: &Contract) -> Duration {
    Duration::from_secs(1) + contract.timing.late
}

/// Describes the first invalid signature, or else the first stale one.
fn find_signature_problem(contract: &Contract, result: &ScenarioResult) -> Option<Violation> {
    let (attempts, waits) = (&result.attempts, &result.verdict.waits);
    let signing = contract.signing.as_ref()?;
    let signer = contract.build_signer()?;
    find_invalid_signature(signing, &signer, attempts).or_else(|| {
        find_stale_signature(&signer, attempts, waits, compute_max_signature_age(contract))
    })
}

fn find_invalid_signature(
    signing: &v1::Signing,
    signer: &Signer,
    attempts: &[v1::ReceivedAttempt],
) -> Option<Violation> {
    for attempt in attempts.iter().filter(|attempt| !attempt.body_dropped) {
        let headers = headers::from_proto(&attempt.headers);
        let receive_time = get_receive_time(attempt);
        let url = rebuild_url(&attempt.scheme, &attempt.authority, &attempt.path, &headers);
        let result = signer.verify_request(Some(&url), &headers, &attempt.body, receive_time);
        let Err(rejection) = result else { continue };
        let detail = escape_controls(&rejection.detail);
        let problem = format!("attempt {}: {detail}", attempt.number);
        let is_missing = rejection.check == v1::SignatureCheck::Missing;
        // Every earlier attempt was valid.
        let (message, advice) = if attempt.number > 1 && is_missing {
            (
                format!("a retry lost its signature: {problem}"),
                "sign every retry as the first attempt is signed",
            )
        } else if let Some(cause) = diagnose(signing, &headers, &attempt.body, receive_time) {
            (format!("{problem}; likely cause: {cause}"), DIAGNOSED_ADVICE)
        } else if is_missing {
            (problem, "send every header of the scheme, which `hookproof sign` prints")
        } else {
            (problem, ADVICE)
        };
        return Some(Violation {
            message,
            expected: format!("a valid {} signature on every attempt", signer.scheme.name),
            observed: detail,
            advice: Some(advice),
            target: Target::Attempt(attempt.number),
            mark: if is_missing { "missing signature" } else { "invalid signature" },
        });
    }
    None
}

fn find_stale_signature(
    signer: &Signer,
    attempts: &[v1::ReceivedAttempt],
    waits: &[v1::Wait],
    max_age: Duration,
) -> Option<Violation> {
    if !signer.scheme.signs_timestamp() {
        return None;
    }
    let mut first_use = attempts.first()?;
    for attempt in &attempts[1..] {
        if get_signature(signer, attempt) != get_signature(signer, first_use) {
            first_use = attempt;
            continue;
        }
        let age = get_receive_time(attempt)
            .duration_since(get_receive_time(first_use))
            .unwrap_or_default();
        // A stall can come between the signing of an attempt and its arrival.
        let wait = waits.iter().find(|wait| wait.attempt == attempt.number);
        if age > max_age + time::from_proto_or_zero(wait.and_then(|wait| wait.widened)) {
            let (number, first_number) = (attempt.number, first_use.number);
            let [age, tolerance] = [age, signer.get_tolerance()].map(time::format);
            return Some(Violation {
                message: format!(
                    "attempt {number} carries the signature of attempt {first_number}, {age} later; \
                     receivers reject it once it is {tolerance} old"
                ),
                expected: format!("attempt {number} is signed with the time at which it is sent"),
                observed: format!("the timestamp and the signature of attempt {first_number}"),
                advice: Some(
                    "sign inside the retry loop, with the current time, and store no signature",
                ),
                target: Target::Attempt(number),
                mark: "stale signature",
            });
        }
    }
    None
}

/// Whether the signature of any retry differs from that of the previous attempt.
fn has_new_signature(signer: &Signer, attempts: &[v1::ReceivedAttempt]) -> bool {
    attempts
        .array_windows()
        .any(|[previous, next]| get_signature(signer, previous) != get_signature(signer, next))
}

fn get_signature(signer: &Signer, attempt: &v1::ReceivedAttempt) -> Option<String> {
    signer.find_signature(&headers::from_proto(&attempt.headers), &attempt.body)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::audit::test_support::{
        TIME_LIMIT, is_finding_ignored, parse_contract, simulate_result,
    };

    const SIGNING: &str = "[signing]\nscheme = 'stripe'\nsecrets = ['whsec_test']";

    /// Builds attempts that arrive one second apart.
    fn build_attempts(signatures: &[&str]) -> Vec<v1::ReceivedAttempt> {
        let build_attempt = |(number, signature): (u32, &&str)| v1::ReceivedAttempt {
            number,
            receive_time: Some(
                (SystemTime::UNIX_EPOCH + Duration::from_secs(number.into())).into(),
            ),
            headers: vec![v1::Header {
                name: "stripe-signature".into(),
                value: signature.to_string(),
                ..Default::default()
            }],
            ..Default::default()
        };
        (1..).zip(signatures).map(build_attempt).collect()
    }

    #[test]
    fn signature_is_stale_only_beyond_the_max_age_since_its_first_use() {
        let contract = parse_contract(SIGNING);
        let signer = contract.build_signer().unwrap();
        let max_age = compute_max_signature_age(&contract);
        let find_stale =
            |signatures| find_stale_signature(&signer, &build_attempts(signatures), &[], max_age);
        assert_eq!(find_stale(&["a", "a", "b", "b"]), None);
        let problem = find_stale(&["a", "b", "b", "b"]).unwrap().message;
        assert!(problem.starts_with("attempt 4 carries the signature of attempt 2"), "{problem}");
        let widened = Some(time::to_proto(Duration::from_secs(1)));
        let waits = [v1::Wait { attempt: 3, widened, ..Default::default() }];
        assert_eq!(
            find_stale_signature(&signer, &build_attempts(&["a"; 3]), &waits, max_age),
            None
        );
    }

    #[test]
    fn follow_up_delays_stay_within_half_the_attempt_timeout() {
        let contract = parse_contract(&format!("attempt_timeout = '1s'\n{SIGNING}"));
        let scenario = plan_follow_up(&Planner::new(&contract, TIME_LIMIT), &[]).unwrap();
        assert_eq!(scenario.format_label(), "503 after 450ms x3, 200");
    }

    #[test]
    fn follow_up_keeps_only_findings_that_a_timeout_cannot_cause() {
        let contract = parse_contract(SIGNING);
        let scenario = plan_follow_up(&Planner::new(&contract, TIME_LIMIT), &[]).unwrap();
        let result = simulate_result(&scenario, &contract);
        assert!(is_finding_ignored(&CHECK, &contract, &result, FindingRule::RetryEarly));
        assert!(!is_finding_ignored(&CHECK, &contract, &result, FindingRule::PayloadChanged));
    }
}
