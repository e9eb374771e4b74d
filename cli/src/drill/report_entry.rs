//! Turns the result of a check into its entry in the report.

use super::{
    check::Check,
    context::CheckContext,
    error::{CheckError, CheckResult, Finding},
    masking::format_excerpt,
};
use crate::report::{self, CheckStatus, Evidence, ReportEntry, Sequence};

pub fn build_report_entry(
    check: &Check<'_>,
    context: &CheckContext<'_>,
    result: CheckResult,
) -> ReportEntry {
    let (status, message, finding) = match result {
        Ok(observation) => (CheckStatus::Passed, observation, None),
        Err(CheckError::Failed(finding)) => {
            (CheckStatus::Failed, finding.problem.clone(), Some(finding))
        }
        Err(CheckError::Warned(finding)) => {
            (CheckStatus::Warned, finding.problem.clone(), Some(finding))
        }
        Err(
            error @ (CheckError::Skipped(_)
            | CheckError::Interference { .. }
            | CheckError::Infrastructure(_)),
        ) => (CheckStatus::Skipped, error.to_string(), None),
    };
    let mut entry = ReportEntry::new(check.name, status, message);
    entry.duration = context.started_at.elapsed();
    entry.evidence = collect_evidence(context, status, finding.as_deref());
    entry.finding = finding.map(|finding| report::Finding {
        expected: finding.expected,
        observed: finding.observed,
        advice: finding.advice.or(Some(check.advice)).filter(|advice| !advice.is_empty()),
        object_id: finding.object_id,
        steps: finding.steps,
        statements: finding.statements,
        last_response: (finding.last_reply)
            .and_then(|reply| format_excerpt(&context.drill.masker, &reply)),
    });
    entry
}

/// Lists the object of `finding`, the other objects that failed, and then the remaining ones.
fn collect_evidence(
    context: &CheckContext<'_>,
    status: CheckStatus,
    finding: Option<&Finding>,
) -> Evidence {
    let exchange_log = context.exchange_log.borrow();
    // A check that does not fail may have provoked failures, as a control experiment.
    let mut failures = context.failures.take();
    failures.retain(|_| status == CheckStatus::Failed);
    failures.sort_by_key(|failure| failure.steps.len());

    let mut sequences: Vec<Sequence> = Vec::new();
    let is_listed = |sequences: &[Sequence], id: &str| sequences.iter().any(|other| other.id == id);
    for (index, finding) in finding.into_iter().chain(&failures).enumerate() {
        if finding.sequence.exchanges.is_empty() || is_listed(&sequences, &finding.sequence.id) {
            continue;
        }
        let mut sequence = finding.sequence.clone();
        sequence.verdict = Some(status);
        if index > 0 {
            sequence.label.clone_from(&finding.problem);
            let Finding { expected, observed, .. } = finding;
            sequence.remarks =
                vec![format!("expected: {expected}"), format!("observed: {observed}")];
        }
        sequences.push(sequence);
    }

    // An exit of the receiver is found after the test runs, so its finding may have no steps.
    let lacks_steps =
        finding.is_some_and(|finding| finding.has_caused_exit) && sequences.is_empty();
    let lost_index = exchange_log.find_lost_request().filter(|_| lacks_steps);
    let find_mark = |index| (Some(index) == lost_index).then(|| "no response".into());
    for id in exchange_log.list_sequence_ids() {
        if !is_listed(&sequences, id) {
            let mut sequence = exchange_log.build_sequence(id, find_mark);
            sequence.verdict =
                (sequence.has_mark() || status == CheckStatus::Passed).then_some(status);
            sequences.push(sequence);
        }
    }
    Evidence::new(sequences)
}
