//! A redirect is followed only under `follow_redirects`, and is never recorded as a delivery.

use crate::audit::{
    check::{AuditCheck, CheckContext, Conclusion, FindingContext, ResultContext},
    planner::{PlanResult, Planner},
    scenario::{OutcomeQuery, Scenario, ScenarioGroup, build_status_step, group_separately},
    scenario_result::UncorrelatedRequest,
    violation::{Target, Violation},
};

pub const CHECK: AuditCheck = AuditCheck {
    ignores_finding,
    find_problem,
    ..AuditCheck::new("redirect", ADVICE, plan_scenarios, evaluate_results)
};
const ADVICE: &str = "make follow_redirects match the HTTP client, and treat a 3xx that is not followed as a failure";
const REDIRECT_STATUSES: [u16; 2] = [302, 307];

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    Ok(group_separately(REDIRECT_STATUSES.map(|status| Scenario {
        watches_redirect_target: true,
        outcome_query: Some(OutcomeQuery::Once),
        ..if planner.contract.policy.follow_redirects {
            Scenario::new_terminal(build_status_step(status))
        } else {
            planner.plan_single_status(status)
        }
    })))
}

fn ignores_finding(context: &FindingContext<'_>) -> bool {
    // A contract without retry_on does not specify whether a redirect is retried.
    let is_unspecified =
        context.is_wrong_retry_decision() && !context.contract.has_declared_statuses();
    is_unspecified || context.contract.policy.follow_redirects
}

fn find_problem(context: &ResultContext<'_>) -> Option<Violation> {
    if !context.is_own_scenario {
        return None;
    }
    let is_promised = context.contract.policy.follow_redirects;
    let status = context.result.scenario.get_first_step().status;
    match context.result.uncorrelated_request {
        Some(UncorrelatedRequest::FollowedRedirect) if is_promised => None,
        None if is_promised && !context.result.is_cut_short => Some(Violation {
            message: "the sender did not follow the redirect".into(),
            expected: format!(
                "a request to the Location of the {status}, as follow_redirects promises"
            ),
            observed: "no request to it".into(),
            advice: Some(
                "enable redirects in the HTTP client, or remove follow_redirects from the contract",
            ),
            target: Target::Attempt(1),
            mark: "redirect not followed",
        }),
        Some(UncorrelatedRequest::FollowedRedirect) => Some(Violation {
            message: "the sender followed the redirect".into(),
            expected: format!("no request to the Location of the {status}"),
            observed: "a request to it".into(),
            advice: Some(
                "disable redirects in the HTTP client, or set follow_redirects in the contract",
            ),
            target: Target::UncorrelatedRequest,
            mark: "followed the redirect",
        }),
        Some(
            UncorrelatedRequest::RetryWithNewId(_) | UncorrelatedRequest::RetryWithoutId { .. },
        ) => None,
        None => context.result.find_false_delivery_record(),
    }
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    let behaviour =
        if context.contract.policy.follow_redirects { "followed" } else { "did not follow" };
    Conclusion::Passed(format!("{behaviour} {}", context.format_first_responses()))
}

#[cfg(test)]
mod tests {
    use hookproof_proto::FindingRule;

    use super::*;
    use crate::audit::test_support::{is_finding_ignored, parse_contract, simulate_check};

    #[test]
    fn retry_of_a_redirect_is_evaluated_only_if_the_contract_has_retry_on() {
        let is_retry_ignored = |retry_on: &str| {
            let contract = parse_contract(&format!("{retry_on}\n[sender]\ntrigger = 'true'"));
            let run = simulate_check(&CHECK, &contract);
            let result = &run.groups[0].results[0];
            is_finding_ignored(&CHECK, &contract, result, FindingRule::RetryUnexpected)
        };
        assert!(is_retry_ignored(""));
        assert!(!is_retry_ignored("retry_on = [503]"));
    }
}
