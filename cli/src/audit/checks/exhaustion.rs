//! When every attempt fails, the sender makes exactly `max_attempts` attempts, whatever the kind of
//! failure.

use std::time::Duration;

use hookproof_proto::{FindingRule, retry_on::AttemptFailure, text::format_count, time, v1};

use super::retry_after_seconds;
use crate::audit::{
    check::{AuditCheck, CheckContext, Conclusion, FindingContext},
    planner::{PlanResult, Planner},
    scenario::{Scenario, ScenarioGroup, build_fault_step, build_status_step, group_separately},
};

pub const CHECK: AuditCheck = AuditCheck {
    owns_finding: |context| {
        context.result.scenario.is_baseline && context.is_wrong_retry_decision()
    },
    ignores_finding,
    ..AuditCheck::new("exhaustion", ADVICE, plan_scenarios, evaluate_results)
};
const ADVICE: &str = "count every failed attempt toward max_attempts, the first included; many \
                      libraries count only the retries";
/// Senders often handle these in a branch of their own, which can fail to count the attempt.
const SPECIAL_STATUSES: [u16; 3] = [429, 408, 500];

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    let baseline = planner.plan_exhaustion()?;
    if planner.required_retries == 0 || !baseline.is_exhausting {
        return Ok(group_separately([baseline]));
    }
    let is_promised = |failure| match failure {
        AttemptFailure::Status(_) => planner.contract.has_declared_statuses(),
        AttemptFailure::Timeout | AttemptFailure::Connection => planner.contract.is_named_in_retry_on(failure),
    } && planner.is_retryable(failure);
    let statuses =
        SPECIAL_STATUSES.into_iter().filter(|status| is_promised(AttemptFailure::Status(*status)));
    let reset = is_promised(AttemptFailure::Connection).then(|| build_fault_step(v1::Fault::Reset));
    let mut scenarios: Vec<_> = (statuses.map(build_status_step).chain(reset))
        .filter(|step| step != baseline.get_first_step())
        .map(|step| Scenario::new_exhaustion(step, baseline.min_attempts))
        .collect();
    // These failures take time, so each occurs once. They would use up a max_age.
    if planner.contract.policy.max_age.is_none() {
        let hang = is_promised(AttemptFailure::Timeout).then(|| build_fault_step(v1::Fault::Hang));
        let retry_after =
            retry_after_seconds::list_statuses(planner).unwrap_or_default().into_iter().take(1);
        let retry_after = retry_after
            .map(|status| retry_after_seconds::build_step(status, Duration::from_secs(1)));
        scenarios.extend(
            hang.into_iter()
                .chain(retry_after)
                .map(|step| baseline.clone().replace_response(1, step)),
        );
    }
    scenarios.insert(0, baseline);
    Ok(group_separately(scenarios))
}

/// The check of each kind of failure owns the first retry after it. Later waits are also wrong if
/// the attempts are miscounted.
fn ignores_finding(context: &FindingContext<'_>) -> bool {
    let is_miscounted = context.result.has_finding(FindingRule::RetryUnexpected);
    let is_about_first_failure =
        context.finding.attempt <= 2 && !context.has_rule(FindingRule::RetryUnexpected);
    !context.result.scenario.is_baseline
        && (is_about_first_failure || (is_miscounted && context.is_mistimed_retry()))
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    let baseline = context.own_results[0];
    let attempts = format_count(baseline.count_attempts(), "attempt");
    if !baseline.scenario.is_exhausting {
        return Conclusion::Passed(format!("was still retrying after {attempts}"));
    }
    let mut message = format!("gave up after {attempts}");
    if context.own_results.len() > 1 {
        message += &format!(", for each of {} kinds of failure", context.own_results.len());
    }
    let silences = context.own_results.iter().filter_map(|result| result.observed_silence);
    if let Some(silence) = silences.max() {
        message += &format!("; no attempt followed in {}", time::format(silence));
    }
    Conclusion::Passed(message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::test_support::plan_labels;

    #[test]
    fn plan_covers_every_attempt_and_each_kind_of_failure() {
        let policy = "max_attempts = 3\nretry_on = [429, 503, 'timeout', 'connection']\n\
                      attempt_timeout = '1s'\nretry_after = 'replace'";
        let expected = [
            "503 x3",
            "429 x3",
            "connection reset x3",
            "no answer, 503 x2",
            "429 (Retry-After: 1), 503 x2",
        ];
        assert_eq!(plan_labels(&CHECK, policy).unwrap(), expected);
        assert!(plan_labels(&CHECK, "").unwrap_err().to_string().contains("--time-limit"));
    }

    #[test]
    fn retry_within_the_late_tolerance_of_max_age_is_not_required() {
        // The second retry is planned at 300ms, and the late tolerance is 150ms.
        assert_eq!(plan_labels(&CHECK, "max_age = '449ms'").unwrap()[0], "503 x2");
        assert_eq!(plan_labels(&CHECK, "max_age = '450ms'").unwrap()[0], "503 x3");
    }
}
