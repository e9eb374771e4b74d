//! Turns scenario results into the report's entry for each check. It performs no I/O.

use std::ptr;

use hookproof_proto::{FindingRule, text::format_count};

use super::{
    attribution::{Certainty, Problem, attribute_problems},
    check::{CheckContext, Conclusion},
    check_run::{CheckRun, collect_results},
    checks::{backoff, exhaustion, payload_stable, retry_after_seconds},
    evidence::attach_evidence,
    explanation::explain_problem,
    planner::{Planner, SkipReason},
    root_cause::reduce_to_root_causes,
    scenario_result::ScenarioResult,
    violation::{Target, Violation},
    wait_sample::get_sampled_wait,
};
use crate::report::{CheckStatus, ReportEntry};

const MAX_LISTED_PROBLEMS: usize = 4;
const TRANSIENT_EXPLANATION: &str =
    "A rerun of the scenario was on time, so the machine was probably busy; see late in [timing].";

pub fn evaluate_checks(planner: &Planner<'_>, runs: &[CheckRun]) -> Vec<ReportEntry> {
    let contract = planner.contract;
    let all_results = collect_results(runs);
    let mut all_problems = attribute_problems(contract, runs);
    let selected_checks: Vec<_> = runs.iter().map(|run| run.check).collect();
    reduce_to_root_causes(contract, &all_results, &selected_checks, &mut all_problems);
    // A busy machine is one cause, whichever scenarios it delayed.
    if runs.iter().any(|run| run.check == &backoff::CHECK && run.skip_reason.is_none()) {
        for problem in
            all_problems.iter_mut().filter(|problem| problem.certainty == Certainty::Transient)
        {
            problem.owner = &backoff::CHECK;
        }
    }
    let mut entries = Vec::new();
    for run in runs {
        let own_results: Vec<_> = run.iter_results().collect();
        let context = CheckContext {
            contract,
            planner,
            own_results: &own_results,
            all_results: &all_results,
        };
        entries.push(evaluate_check(run, &context, &all_problems));
    }
    entries
}

fn evaluate_check<'a>(
    run: &CheckRun,
    context: &CheckContext<'a>,
    all_problems: &[Problem<'a>],
) -> ReportEntry {
    let check = run.check;
    let [confirmed, unconfirmed, transient] =
        [Certainty::Confirmed, Certainty::Unconfirmed, Certainty::Transient].map(|certainty| {
            let is_relevant =
                |problem: &&Problem<'_>| problem.owner == check && problem.certainty == certainty;
            let mut problems: Vec<_> = all_problems.iter().filter(is_relevant).collect();
            // Problems of the check's own scenarios come first.
            problems.sort_by_key(|problem| problem.source != check);
            problems
        });

    let list_violations = |problems: &[&Problem<'a>]| -> Vec<_> {
        let explain =
            |problem: &&Problem<'a>| (problem.result, explain_problem(context.contract, problem));
        problems.iter().map(explain).collect()
    };
    let build_entry = |status, message| ReportEntry::new(check.name, status, message);
    let build_unobserved_entry =
        |message| ReportEntry { is_unobserved: true, ..build_entry(CheckStatus::Skipped, message) };
    let (mut entry, violations) = if !confirmed.is_empty() {
        (build_entry(CheckStatus::Failed, format_problems(&confirmed)), list_violations(&confirmed))
    } else if let Some(problem) = unconfirmed.first() {
        let message =
            format!("{}; the audit ended before it could rule out a busy machine", problem.message);
        (build_unobserved_entry(message), Vec::new())
    } else {
        let conclusion = find_missing_evidence(run, context);
        match conclusion.unwrap_or_else(|| (check.evaluate_results)(context)) {
            Conclusion::Failed(violation) => (
                build_entry(CheckStatus::Failed, violation.message.clone()),
                list_sampled_violations(context, &violation),
            ),
            Conclusion::Skipped(message) => {
                (build_entry(CheckStatus::Skipped, message), Vec::new())
            }
            Conclusion::Unobserved(message) => (build_unobserved_entry(message), Vec::new()),
            Conclusion::Passed(_) | Conclusion::Warned(_) if !transient.is_empty() => {
                let message = format!("{}\n{TRANSIENT_EXPLANATION}", format_problems(&transient));
                let mut violations = list_violations(&transient);
                for (_, violation) in &mut violations {
                    violation.advice = None;
                }
                (build_entry(CheckStatus::Warned, message), violations)
            }
            Conclusion::Warned(message) => (build_entry(CheckStatus::Warned, message), Vec::new()),
            Conclusion::Passed(message) => (build_entry(CheckStatus::Passed, message), Vec::new()),
        }
    };

    let durations = context.own_results.iter().map(|result| result.elapsed);
    entry.duration = durations.max().unwrap_or_default();
    entry.finding = violations.first().map(|(_, violation)| violation.to_finding());
    // A trigger that crashed explains why its event has too few attempts.
    if let Some(problem) = confirmed.first()
        && let Some(failure) = &problem.result.trigger_failure
        && !problem.result.is_complete()
    {
        entry.append_output(&failure.to_string());
    }
    attach_evidence(&mut entry, context.own_results, &violations, all_problems);
    entry
}

/// Pairs `violation`, which a sample shows as a whole, with each event of that sample.
fn list_sampled_violations<'a>(
    context: &CheckContext<'a>,
    violation: &Violation,
) -> Vec<(&'a ScenarioResult, Violation)> {
    let is_own =
        |result: &ScenarioResult| context.own_results.iter().any(|own| ptr::eq(*own, result));
    let find_attempt = |result: &'a ScenarioResult| match violation.target {
        Target::SampledWait { failed_attempt } => {
            get_sampled_wait(result, failed_attempt).map(|_| failed_attempt + 1)
        }
        Target::WaitAfterRetryAfter(delay) => {
            let (requested, _) = retry_after_seconds::measure_wait(context.contract, result)?;
            (is_own(result) && requested == delay).then_some(result.scenario.min_attempts)
        }
        Target::Attempt(_) | Target::LastAttempt | Target::UncorrelatedRequest => None,
    };
    let mut violations: Vec<_> = (context.all_results.iter())
        .filter_map(|&result| {
            let target = Target::Attempt(find_attempt(result)?);
            Some((result, Violation { target, ..violation.clone() }))
        })
        .collect();
    violations.sort_by_key(|(result, _)| !is_own(result));
    violations
}

/// Returns the conclusion of a check whose results could not have revealed its bug.
fn find_missing_evidence(run: &CheckRun, context: &CheckContext<'_>) -> Option<Conclusion> {
    let is_unfinished = run.groups.iter().any(|group| group.results.is_empty())
        || run.iter_results().any(|result| result.is_cut_short);
    let reason = match &run.skip_reason {
        Some(SkipReason::NotPromised(reason)) => return Some(Conclusion::Skipped(reason.clone())),
        Some(SkipReason::Unobservable(reason)) => reason.clone(),
        None if is_unfinished => "not finished: the audit ended at another check's failure".into(),
        None if run.iter_results().any(|result| result.is_masked_by_stall(context.contract)) => {
            "the machine stalled in every run of a scenario".into()
        }
        None => {
            let is_incomplete = |result: &&ScenarioResult| {
                let lacks_retry =
                    result.scenario.is_baseline && result.has_finding(FindingRule::RetryMissing);
                !result.is_complete() && (run.check.requires_complete_results || lacks_retry)
            };
            describe_incomplete_result(run.iter_results().find(is_incomplete)?)
        }
    };
    Some(Conclusion::Unobserved(reason))
}

fn describe_incomplete_result(result: &ScenarioResult) -> String {
    if result.verdict.inconclusive {
        // The report's last line is advice for callers of the verifier's API.
        let lines = result.verdict.report.trim_end().lines();
        let lines = lines.filter(|line| !line.trim_start().starts_with("Verify again"));
        let report = lines.collect::<Vec<_>>().join("\n");
        return format!("the verifier could not reach a verdict:\n{report}");
    }
    let related_check = match result.uncorrelated_request {
        Some(_) => payload_stable::CHECK.name,
        None => exhaustion::CHECK.name,
    };
    format!(
        "needs {} attempts of one event, and only {} arrived; see {related_check}",
        result.scenario.min_attempts,
        result.count_attempts(),
    )
}

/// Lists only the problems with the same source as the first, since the others mostly repeat them,
/// and counts the rest.
fn format_problems(problems: &[&Problem<'_>]) -> String {
    let same_source = problems.iter().filter(|problem| problem.source == problems[0].source);
    let mut messages: Vec<_> = same_source.map(|problem| problem.message.clone()).collect();
    messages.dedup();
    messages.truncate(MAX_LISTED_PROBLEMS);
    let omitted = problems.iter().filter(|problem| !messages.contains(&problem.message));
    match omitted.count() {
        0 => messages.join("\n"),
        count => format!("{}\nand {}", messages.join("\n"), format_count(count, "more finding")),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hookproof_proto::time;

    use super::*;
    use crate::audit::test_support::{
        TIME_LIMIT, add_finding, parse_contract, simulate_check, simulate_result,
    };

    /// Evaluates the backoff check after `modify` has changed the result of a correct sender. A
    /// late result is treated as one whose rerun was on time.
    fn evaluate_backoff(modify: impl FnOnce(&mut ScenarioResult)) -> ReportEntry {
        let contract = parse_contract("max_attempts = 7");
        let mut run = simulate_check(&backoff::CHECK, &contract);
        let group = &mut run.groups[0];
        let mut result = simulate_result(&group.scenarios[0], &contract);
        modify(&mut result);
        if result.has_finding(FindingRule::RetryLate) {
            group.transient_results.push(result);
        } else {
            group.results = vec![result];
        }
        evaluate_checks(&Planner::new(&contract, TIME_LIMIT), &[run]).remove(0)
    }

    #[test]
    fn correct_sender_passes_without_advice() {
        let entry = evaluate_backoff(|_| {});
        assert_eq!(entry.status, CheckStatus::Passed);
        assert_eq!(entry.message, "6 waits, each within its window");
        assert!(entry.finding.is_none() && entry.evidence.iter_marked().count() == 0);
    }

    #[test]
    fn failure_lists_the_first_problems_and_the_advice() {
        let entry = evaluate_backoff(|result| {
            for attempt in 2..=7 {
                add_finding(result, FindingRule::RetryEarly, attempt);
            }
        });
        assert_eq!(entry.status, CheckStatus::Failed);
        assert!(
            entry.message.ends_with("retry-early at 5\nand 2 more findings"),
            "{}",
            entry.message
        );
        assert!(entry.table.contains(" EARLY"), "{}", entry.table);
        assert_eq!(entry.finding.unwrap().advice, Some(backoff::CHECK.advice));
        assert_eq!(entry.evidence.iter_marked().count(), 6);
    }

    #[test]
    fn transient_lateness_warns() {
        let entry = evaluate_backoff(|result| {
            add_finding(result, FindingRule::RetryLate, 2);
        });
        assert_eq!(entry.status, CheckStatus::Warned);
    }

    #[test]
    fn incomplete_or_stalled_result_is_unobserved() {
        let incomplete = evaluate_backoff(|result| {
            result.attempts.truncate(3);
            add_finding(result, FindingRule::RetryMissing, 4);
        });
        assert!(incomplete.status == CheckStatus::Skipped && incomplete.is_unobserved);
        assert!(incomplete.message.ends_with("see exhaustion"), "{}", incomplete.message);

        let stalled = evaluate_backoff(|result| {
            result.verdict.waits[0].widened = Some(time::to_proto(Duration::from_secs(1)));
        });
        assert!(stalled.status == CheckStatus::Skipped && stalled.is_unobserved);
    }
}
