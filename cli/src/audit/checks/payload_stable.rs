//! The payload and the URL's query arrive intact, and every retry has the event id and the body of
//! the first attempt.

use hookproof_proto::{
    FindingRule,
    text::quote_text,
    v1::{self, locator::Place},
};

use crate::audit::{
    alteration::{find_body_damage, find_query_damage},
    check::{AuditCheck, CheckContext, Conclusion, ResultContext},
    planner::{PlanResult, Planner},
    scenario::{ScenarioGroup, group_separately},
    scenario_result::UncorrelatedRequest,
    trigger::has_url_query,
    violation::{Target, Violation},
};

pub const CHECK: AuditCheck = AuditCheck {
    owns_finding: |context| context.has_rule(FindingRule::PayloadChanged),
    find_problem,
    ..AuditCheck::new("payload-stable", ADVICE, plan_scenarios, evaluate_results)
};
const ADVICE: &str = "serialize the body once, store it, and send those bytes on every attempt";

fn plan_scenarios(planner: &Planner<'_>) -> PlanResult<Vec<ScenarioGroup>> {
    Ok(group_separately([planner.plan_recovery(2)?]))
}

fn find_problem(context: &ResultContext<'_>) -> Option<Violation> {
    let result = context.result;
    match &result.uncorrelated_request {
        Some(UncorrelatedRequest::RetryWithNewId(new_id)) => {
            let [old_id, new_id] = [&result.verdict.event_id, new_id].map(|id| quote_text(id));
            Some(Violation {
                message: format!(
                    "event {old_id} was never retried, and a request with the new id {new_id} arrived instead"
                ),
                expected: format!("a retry with the id {old_id}"),
                observed: format!("a request with the id {new_id}"),
                advice: Some(
                    "generate the id once, when the event is created, and store it with the event",
                ),
                target: Target::UncorrelatedRequest,
                mark: "new event id",
            })
        }
        Some(
            UncorrelatedRequest::RetryWithoutId { .. } | UncorrelatedRequest::FollowedRedirect,
        ) => None,
        None => find_damage(context),
    }
}

fn find_damage(context: &ResultContext<'_>) -> Option<Violation> {
    let ResultContext { contract, result, .. } = context;
    let path_suffix = format!("/{}", result.inbox);
    let is_id_in_url = contract.get_event_id_location() == Place::Url(true);
    result.attempts.iter().find_map(|attempt| {
        explain_body_damage(attempt).or_else(|| {
            // With the id in the URL, the path ends in the proposed id.
            let path_suffix = match attempt.path.split('?').next()?.rsplit_once('/') {
                Some((_, segment)) if is_id_in_url && segment.starts_with("evt_") => segment,
                _ => &path_suffix,
            };
            let message = find_query_damage(&attempt.path, path_suffix)?;
            has_url_query(contract).then(|| Violation {
                message,
                expected: "the query of HOOKPROOF_URL, unchanged".into(),
                observed: format!("attempt {} with another query, or none", attempt.number),
                advice: Some(
                    "pass the whole URL to the HTTP client, without parsing or encoding it",
                ),
                target: Target::Attempt(attempt.number),
                mark: "altered query",
            })
        })
    })
}

pub(super) fn explain_body_damage(attempt: &v1::ReceivedAttempt) -> Option<Violation> {
    Some(Violation {
        message: find_body_damage(attempt)?,
        expected: "the whole payload, as UTF-8".into(),
        observed: format!("attempt {} with a damaged body", attempt.number),
        advice: Some(
            "encode the body to UTF-8 bytes once, then measure, sign and send those bytes",
        ),
        target: Target::Attempt(attempt.number),
        mark: "damaged body",
    })
}

fn evaluate_results(context: &CheckContext<'_>) -> Conclusion {
    let contract = context.contract;
    let results = context.all_results.iter();
    let retry_count: u32 = results.map(|result| result.count_attempts().saturating_sub(1)).sum();
    let subject = if contract.sender.iter().any(|sender| !sender.volatile_pointers.is_empty()) {
        "id and body, but for its volatile values,"
    } else if contract.get_event_id_location() == Place::Url(true) {
        "URL"
    } else if contract.has_batches() {
        "id and content"
    } else {
        "id and bytes"
    };
    Conclusion::Passed(format!("the same {subject} on every retry ({retry_count} observed)"))
}
