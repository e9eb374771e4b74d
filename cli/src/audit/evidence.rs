//! Collects the events of one check for the report, and marks the requests that show its finding.

use std::ptr;

use hookproof_proto::{FindingRule, describe, time, v1};

use super::{
    attribution::Problem,
    scenario::get_script_step,
    scenario_result::{ScenarioResult, get_receive_time},
    timeline::{format_clock_remark, format_outcome, format_timeline},
    violation::{CHANGED_BODY_MARK, Target, Violation},
};
use crate::report::{CheckStatus, Evidence, Exchange, RecordedMessage, ReportEntry, Sequence};

/// Only the large body of a script is longer, and it repeats one character.
const MAX_RESPONSE_BODY_BYTES: usize = 128;

/// Sets the table and the evidence of `entry`. The events of `violations` come first, and may be
/// those of other checks.
pub fn attach_evidence(
    entry: &mut ReportEntry,
    own_results: &[&ScenarioResult],
    violations: &[(&ScenarioResult, Violation)],
    all_problems: &[Problem<'_>],
) {
    let mut results: Vec<&ScenarioResult> = Vec::new();
    for result in violations.iter().map(|(result, _)| result).chain(own_results) {
        if !results.iter().any(|listed| ptr::eq(*listed, *result)) {
            results.push(result);
        }
    }
    let list_violations = |result: &ScenarioResult| -> Vec<&Violation> {
        let own = violations.iter().filter(|(other, _)| ptr::eq(*other, result));
        own.map(|(_, violation)| violation).collect()
    };
    let find_problem = |result: &ScenarioResult| {
        all_problems.iter().find(|problem| ptr::eq(problem.result, result))
    };
    let status = entry.status;
    let get_verdict = |result: &ScenarioResult| {
        if !list_violations(result).is_empty() {
            return Some(status);
        }
        // A check that passes has discarded the findings that do not apply to it.
        let is_correct = status == CheckStatus::Passed || result.verdict.passed;
        (is_correct && status != CheckStatus::Skipped && find_problem(result).is_none())
            .then_some(CheckStatus::Passed)
    };

    // The table of a check that could not conclude would only repeat another check's failure.
    if status != CheckStatus::Skipped && !results.is_empty() {
        let is_in_table = |(index, result): &(usize, &ScenarioResult)| {
            *index == 0 || own_results.iter().any(|own| ptr::eq(*own, *result))
        };
        let rows = results.iter().copied().enumerate().filter(is_in_table);
        entry.table =
            format_timeline(&rows.map(|(_, result)| result).collect::<Vec<_>>(), get_verdict);
    }
    let sequences = results.iter().map(|result| {
        let mut sequence = build_sequence(result, &list_violations(result));
        sequence.verdict = get_verdict(result);
        if let Some(problem) =
            find_problem(result).filter(|problem| problem.owner.name != entry.name)
            && sequence.verdict.is_none()
        {
            sequence.remarks.push(format!("See {}: {}", problem.owner.name, problem.message));
        }
        sequence
    });
    entry.evidence = Evidence::new(sequences.collect());
}

fn build_sequence(result: &ScenarioResult, violations: &[&Violation]) -> Sequence {
    let mut requests: Vec<_> = result.attempts.iter().chain(&result.later_requests).collect();
    requests.sort_by_key(|request| get_receive_time(request));
    // A request that followed a redirect can be one of the attempts too.
    requests.dedup_by_key(|request| (request.receive_time, request.number));
    let event_id = &result.verdict.event_id;
    let is_attempt =
        |request: &v1::ReceivedAttempt| request.number > 0 && request.event_id == *event_id;
    let last_number = requests.iter().rfind(|request| is_attempt(request)).map(|last| last.number);
    let uncorrelated = result.uncorrelated_request.as_ref().and(result.later_requests.first());
    let is_target = |request: &v1::ReceivedAttempt, target| match target {
        Target::Attempt(number) => is_attempt(request) && request.number == number,
        Target::LastAttempt => is_attempt(request) && Some(request.number) == last_number,
        Target::UncorrelatedRequest => {
            uncorrelated.is_some_and(|other| other.receive_time == request.receive_time)
        }
        Target::SampledWait { .. } | Target::WaitAfterRetryAfter(_) => false,
    };

    // A missing retry has a row in the timeline, but no request to mark.
    let mut timeline = result.verdict.clone();
    timeline.findings.retain(|finding| {
        !violations.is_empty() && finding.parse_rule() == Some(FindingRule::RetryMissing)
    });
    let mut exchanges = Vec::new();
    for request in requests {
        let step =
            is_attempt(request).then(|| get_script_step(&result.served_script, request.number));
        let mut exchange = build_exchange(request, step);
        let marking = violations.iter().filter(|violation| is_target(request, violation.target));
        let mut marks: Vec<_> = marking.map(|violation| violation.mark).collect();
        marks.dedup();
        exchange.mark = (!marks.is_empty()).then(|| marks.join(", "));
        if !is_attempt(request) {
            exchange.label = "another request".into();
        } else if let Some(rule) = exchange.mark.clone() {
            timeline.findings.push(v1::Finding {
                rule,
                attempt: request.number,
                ..Default::default()
            });
        }
        exchanges.push(exchange);
    }
    if violations.iter().any(|violation| violation.mark == CHANGED_BODY_MARK)
        && let Some(first) = exchanges.first_mut()
    {
        first.mark.get_or_insert_with(|| "original body".into());
    }
    let mut remarks = Vec::from_iter(format_clock_remark(result));
    let drawn_count = timeline.timeline.len();
    if drawn_count > 0 && drawn_count < result.attempts.len() {
        remarks.push(format!(
            "The timeline has the first {drawn_count} of {} attempts.",
            result.attempts.len()
        ));
    }
    Sequence {
        subject: "event",
        id: event_id.clone(),
        label: result.scenario.format_label(),
        outcome: Some(format_outcome(result)),
        remarks,
        exchanges,
        timeline: Some(timeline),
        trace_id: result.attempts.first().map(|first| first.trace_id.clone()).unwrap_or_default(),
        ..Sequence::default()
    }
}

/// The inbox records no headers or body of its response, so they are taken from `step`.
pub fn build_exchange(request: &v1::ReceivedAttempt, step: Option<&v1::Step>) -> Exchange {
    let answer = request.answer.as_ref();
    let status = answer.map_or(0, |answer| answer.status);
    let step = step.filter(|step| status != 0 && step.status == status);
    let mut fields = step.map(|step| step.headers.clone()).unwrap_or_default();
    if let Some(answer) = answer.filter(|answer| !answer.retry_after.is_empty()) {
        fields.insert("retry-after".into(), answer.retry_after.clone());
    }
    let headers =
        fields.into_iter().map(|(name, value)| v1::Header { name, value, ..Default::default() });
    let body = step.map_or(&[][..], |step| &step.body);
    Exchange {
        label: format!("attempt {}", request.number),
        mark: None,
        time: get_receive_time(request),
        duration: answer.map(|answer| time::from_proto_or_zero(answer.duration)),
        method: request.method.clone(),
        target: request.path.clone(),
        request: RecordedMessage::new(
            request.headers.clone(),
            &request.body,
            Some(request.body_size),
        ),
        status,
        response_summary: answer
            .map_or("held".into(), |answer| describe::format_response(status, answer.fault())),
        response: RecordedMessage::new(
            headers.collect(),
            &body[..body.len().min(MAX_RESPONSE_BODY_BYTES)],
            Some(body.len() as u64),
        ),
        observation: String::new(),
    }
}
