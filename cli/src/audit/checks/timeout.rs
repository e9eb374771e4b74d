//! An attempt is aborted after `attempt_timeout`, whether it lacks a response or only the end of the
//! response's body, and is retried as `retry_on` specifies.

use hookproof_proto::{FindingRule, retry_on::AttemptFailure, time, v1};

use crate::{
    audit::{
        check::{AuditCheck, CheckContext, Conclusion, FindingContext, ResultContext},
        planner::{PlanResult, Planner},
        scenario::{Scenario, ScenarioGroup, build_fault_step, group_separately},
        scenario_result::{ScenarioResult, get_receive_time},
        violation::{Target, Violation},
    },
    config::contract::Contract,
};

pub const CHECK: AuditCheck = AuditCheck {
    ignores_finding,
    find_problem,
    requires_complete_results: false,
    ..AuditCheck::new("timeout", ADVICE, plan_scenarios, evaluate_results)
};
const ADVICE: &str = "catch the HTTP client's timeout error, and handle it as retry_on specifies";
pub const MISSING_TIMEOUT_ADVICE: &str =
    "give the HTTP client a timeout of attempt_timeout; many have none by default";
const STALL_ADVICE: &str =
    "apply the timeout to the whole attempt, the reading of the response's body included";

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    let Contract { policy, declared_policy, .. } = planner.contract;
    let has_declared_timeout = declared_policy.attempt_timeout.is_some();
    if !has_declared_timeout && !planner.contract.is_named_in_retry_on(AttemptFailure::Timeout) {
        return Err(
            "the policy has no attempt_timeout, and retry_on does not name \"timeout\"".into()
        );
    }
    let age_at_retry = policy.attempt_timeout + policy.compute_window(1, None).max;
    let can_retry =
        planner.required_retries > 0 && policy.max_age.is_none_or(|max_age| max_age > age_at_retry);
    let plan = |step: v1::Step, is_retried: bool| {
        if is_retried && can_retry {
            Scenario::new_recovery(&step, 1)
        } else {
            Scenario::new_terminal(step)
        }
    };
    let is_retried = planner.is_retryable(AttemptFailure::Timeout);
    let hang = build_fault_step(v1::Fault::Hang);
    let mut scenarios = vec![plan(hang.clone(), is_retried)];
    // In a first attempt, the timer of a new process also runs while it loads its HTTP client.
    match planner.plan_recovery(1) {
        _ if !has_declared_timeout => {}
        Ok(mut scenario) if scenario.get_first_step().status != 0 => {
            scenario.script.insert(1, hang);
            scenario = Scenario { is_baseline: false, timed_attempt: Some(2), ..scenario };
            let retried = Scenario { min_attempts: 3, ..scenario.clone() };
            let awaits_retry = is_retried
                && planner.required_retries > 1
                && planner.is_within_time_limit(&retried);
            scenarios.push(if awaits_retry { retried } else { scenario });
        }
        _ => scenarios[0].timed_attempt = Some(1),
    }
    // A sender may leave a body unread and its connection open, so only a retry shows its progress.
    if has_declared_timeout
        && can_retry
        && let Some(status) = planner.list_retryable_statuses().next()
    {
        for fault in [v1::Fault::Stall, v1::Fault::Drip] {
            scenarios
                .push(plan(v1::Step { status: status.into(), ..build_fault_step(fault) }, true));
        }
    }
    Ok(group_separately(scenarios))
}

fn get_fault(result: &ScenarioResult) -> v1::Fault {
    result.scenario.get_first_step().fault()
}

/// `attempt_timeout` alone does not specify what follows a timeout.
fn is_retry_specified(contract: &Contract) -> bool {
    contract.sender.is_none() || contract.is_named_in_retry_on(AttemptFailure::Timeout)
}

fn ignores_finding(context: &FindingContext<'_>) -> bool {
    if context.has_rule(FindingRule::TimeoutEarly) {
        return context.result.scenario.timed_attempt != Some(context.finding.attempt);
    }
    let is_evaluated = is_retry_specified(context.contract)
        && match get_fault(context.result) {
            v1::Fault::Hang => true,
            // Only this retry shows the timeout of a client that closes its connection after the wait.
            v1::Fault::Unspecified => {
                context.has_rule(FindingRule::RetryEarly) && context.finding.attempt == 3
            }
            // The status and the timeout both require a retry, but at different times.
            v1::Fault::Stall => {
                context.has_rule(FindingRule::RetryMissing)
                    && !is_blocked(context.contract, context.result)
            }
            _ => false,
        };
    !is_evaluated && (context.is_wrong_retry_decision() || context.is_mistimed_retry())
}

/// Whether the sender was still blocked in its first attempt well after its timeout.
fn is_blocked(contract: &Contract, result: &ScenarioResult) -> bool {
    let Contract { policy, timing, .. } = contract;
    let Some(first) = result.attempts.first() else { return false };
    let limit = policy.attempt_timeout * 3 + timing.late + result.max_stall;
    let open_duration =
        first.answer.as_ref().map(|answer| time::from_proto_or_zero(answer.duration));
    let retry_delay = result
        .attempts
        .get(1)
        .and_then(|retry| get_receive_time(retry).duration_since(get_receive_time(first)).ok());
    open_duration.is_none_or(|duration| duration > limit)
        && retry_delay.is_none_or(|delay| delay > limit + policy.compute_scaled_window(1, None).max)
}

fn find_problem(context: &ResultContext<'_>) -> Option<Violation> {
    let ResultContext { contract, result, is_own_scenario, .. } = *context;
    let (awaited, advice) = match get_fault(result) {
        v1::Fault::Stall => ("the rest of a response's body", STALL_ADVICE),
        v1::Fault::Hang
            if !is_retry_specified(contract) && !result.has_finding(FindingRule::TimeoutLate) =>
        {
            ("a response", MISSING_TIMEOUT_ADVICE)
        }
        _ => return None,
    };
    let timeout = time::format(contract.policy.attempt_timeout);
    (is_own_scenario && !result.is_cut_short && is_blocked(contract, result)).then(|| Violation {
        message: format!(
            "the sender kept waiting for {awaited}; the policy's attempt_timeout is {timeout}"
        ),
        expected: format!("attempt 1 is aborted after {timeout}"),
        observed: format!("it still waited for {awaited} after three times as long"),
        advice: Some(advice),
        target: Target::Attempt(1),
        mark: "not aborted",
    })
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    let find_result = |fault| context.own_results.iter().find(|result| get_fault(result) == fault);
    let response = find_result(v1::Fault::Hang)
        .and_then(|result| Some((result, result.attempts.first()?.answer.as_ref())));
    let Some((result, response)) =
        response.filter(|(result, response)| response.is_some() || result.count_attempts() > 1)
    else {
        return Conclusion::Unobserved(
            "the attempt without a response was never seen to end".into(),
        );
    };
    let timed_attempt = context
        .own_results
        .iter()
        .find_map(|result| Some((result, result.scenario.timed_attempt?)));
    if timed_attempt.is_some_and(|(result, number)| result.count_attempts() < number) {
        return Conclusion::Unobserved(
            "the retry whose timeout is measured never came; see exhaustion".into(),
        );
    }
    let retry = if result.count_attempts() > 1 { "retried" } else { "not retried" };
    let message = match response {
        Some(response) => {
            let duration = time::format(time::from_proto_or_zero(response.duration));
            format!("an attempt without a response was aborted after {duration} and {retry}")
        }
        None => {
            "an attempt without a response was retried in time, though its connection stayed open"
                .into()
        }
    };
    if find_result(v1::Fault::Drip).is_some_and(|result| is_blocked(context.contract, result)) {
        return Conclusion::Warned(format!(
            "{message}, but the timeout applies to each read: a body that drips holds an attempt without end"
        ));
    }
    Conclusion::Passed(message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::test_support::plan_labels;

    #[test]
    fn timeout_is_tested_if_it_is_declared_or_retry_on_names_it() {
        let labels = plan_labels(&CHECK, "attempt_timeout = '1s'\nretry_on = ['any']").unwrap();
        assert_eq!((labels.len(), labels[0].as_str()), (4, "no answer, 200"));
        assert_eq!(
            plan_labels(&CHECK, "attempt_timeout = '1s'\nretry_on = [503]").unwrap()[0],
            "no answer"
        );
        assert!(plan_labels(&CHECK, "retry_on = [503]").is_err());
    }
}
