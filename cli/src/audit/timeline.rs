//! Formats a check's results as a table of responses, attempts, waits and outcomes.

use std::time::Duration;

use hookproof_proto::{
    FindingRule,
    describe::{self, RetryWait},
    text::format_count,
    time, v1,
};

use super::scenario_result::{ScenarioResult, UncorrelatedRequest};
use crate::{output, report::CheckStatus};

const COLUMN_HEADINGS: [&str; 5] = ["answers", "attempts", "allowed wait", "observed", "outcome"];
const VIRTUAL_WAIT_HEADING: &str = "observed (virtual time)";
/// A program notices a step within this time.
const MIN_RESOLUTION: Duration = Duration::from_millis(5);
const MAX_DISPLAYED_WAITS: usize = 12;
/// The marker that follows an observed wait whose retry violated the rule.
const TIMING_MARKERS: [(FindingRule, &str); 3] = [
    (FindingRule::RetryEarly, " EARLY"),
    (FindingRule::RetryAfterIgnored, " EARLY"),
    (FindingRule::RetryLate, " LATE"),
];

#[derive(Default)]
struct Row {
    responses: String,
    attempt_count: String,
    allowed_wait: String,
    observed_wait: String,
    outcome: String,
}

/// Equivalent results share their rows, which then show the range of their observed waits.
/// If `get_verdict` says that some result failed or warned, the table has a column of verdicts.
pub fn format_timeline(
    results: &[&ScenarioResult],
    get_verdict: impl Fn(&ScenarioResult) -> Option<CheckStatus>,
) -> String {
    let has_verdicts = results.iter().any(|result| {
        matches!(get_verdict(result), Some(CheckStatus::Failed | CheckStatus::Warned))
    });
    let format_verdict = |result| get_verdict(result).map_or("none", CheckStatus::as_str);
    let mut groups: Vec<Vec<&ScenarioResult>> = Vec::new();
    for result in results {
        let has_same_verdict = |other| !has_verdicts || get_verdict(other) == get_verdict(result);
        match groups
            .iter_mut()
            .find(|group| is_equivalent(group[0], result) && has_same_verdict(group[0]))
        {
            Some(group) => group.push(result),
            None => groups.push(vec![result]),
        }
    }
    let mut table = vec![COLUMN_HEADINGS.map(String::from).to_vec()];
    if results.iter().any(|result| result.virtual_waits.is_some()) {
        table[0][3] = VIRTUAL_WAIT_HEADING.into();
    }
    table[0].extend(has_verdicts.then(|| "verdict".into()));
    for group in &groups {
        for row in build_rows(group) {
            let Row { responses, attempt_count, allowed_wait, observed_wait, outcome } = row;
            table.push(vec![responses, attempt_count, allowed_wait, observed_wait, outcome]);
        }
        let last_index = table.len() - 1;
        table[last_index].extend(has_verdicts.then(|| format_verdict(group[0]).into()));
    }
    output::format_table(&table)
}

/// Returns `None` for a result that was measured in real time.
pub fn format_clock_remark(result: &ScenarioResult) -> Option<String> {
    let waits = result.virtual_waits.as_ref()?.iter();
    let resolutions: Vec<_> =
        waits.map(|wait| time::format(wait.resolution.max(MIN_RESOLUTION))).collect();
    Some(match &resolutions[..] {
        [] => "All times are virtual.".into(),
        [first, others @ ..] if others.iter().all(|other| other == first) => {
            format!("All times are virtual. The waits were measured to within {first}.")
        }
        _ => format!(
            "All times are virtual. The waits were measured to within {}.",
            resolutions.join(", ")
        ),
    })
}

/// Results without waits are equivalent even if their scripts differ, as in "200 / 201 / 204".
fn is_equivalent(left: &ScenarioResult, right: &ScenarioResult) -> bool {
    let has_same_waits = match (left.verdict.waits.is_empty(), right.verdict.waits.is_empty()) {
        (true, true) => left.scenario.get_first_step().body == right.scenario.get_first_step().body,
        (false, false) => left.scenario.format_label() == right.scenario.format_label(),
        (true, false) | (false, true) => false,
    };
    has_same_waits
        && left.count_attempts() == right.count_attempts()
        && format_outcome(left) == format_outcome(right)
}

/// Builds one row for each wait, and at least one. A wait with a finding is never omitted.
fn build_rows(group: &[&ScenarioResult]) -> Vec<Row> {
    let first = group[0];
    let waits = &first.verdict.waits;
    let mut rows = Vec::new();
    let has_finding = |index: usize| {
        let mut findings = group.iter().flat_map(|result| &result.verdict.findings);
        findings.any(|finding| finding.attempt == waits[index].attempt)
    };
    let indexes = 0..waits.len().max(1);
    for index in indexes.filter(|index| *index < MAX_DISPLAYED_WAITS || has_finding(*index)) {
        let allowed_wait = match waits.get(index) {
            Some(wait) => RetryWait::from(wait).allowed.to_string(),
            None => "-".into(),
        };
        let mut observed_wait = format_observed_waits(group, index);
        if index >= MAX_DISPLAYED_WAITS {
            observed_wait += &format!(" (before attempt {})", waits[index].attempt);
        }
        rows.push(Row { allowed_wait, observed_wait, ..Row::default() });
    }
    if waits.len() > rows.len() {
        let observed_wait = format_count(waits.len() - rows.len(), "more wait");
        rows.push(Row { allowed_wait: "…".into(), observed_wait, ..Row::default() });
    }
    rows[0].responses = format_labels(group);
    rows[0].attempt_count = first.count_attempts().to_string();
    rows.last_mut().expect("there is at least one row").outcome = format_outcome(first);
    rows
}

fn format_labels(group: &[&ScenarioResult]) -> String {
    let mut labels: Vec<_> = group.iter().map(|result| result.scenario.format_label()).collect();
    labels.dedup();
    let text = labels.join(" / ");
    if labels.len() == group.len() { text } else { format!("{text} ({} events)", group.len()) }
}

/// Formats the range of wait `index` over `group`, with its timing markers and its longest stall.
fn format_observed_waits(group: &[&ScenarioResult], index: usize) -> String {
    let mut waits = Vec::new();
    let mut violated_rules = Vec::new();
    for verdict in group.iter().map(|result| &result.verdict) {
        let Some(wait) = verdict.waits.get(index) else { continue };
        waits.push(RetryWait::from(wait));
        let findings = verdict.findings.iter().filter(|finding| finding.attempt == wait.attempt);
        violated_rules.extend(findings.filter_map(v1::Finding::parse_rule));
    }
    if waits.is_empty() {
        return "-".into();
    }
    let durations = waits.iter().filter_map(|wait| wait.observed);
    let (Some(min), Some(max)) = (durations.clone().min(), durations.max()) else {
        let has_lost_id = matches!(
            group[0].uncorrelated_request,
            Some(UncorrelatedRequest::RetryWithoutId { .. })
        );
        return if has_lost_id { "came without its id" } else { "never came" }.into();
    };
    // The comparison uses the rounded text, so that the cell never reads "100ms to 100ms".
    let mut text = time::format(min);
    if time::format(max) != text {
        text += &format!(" to {}", time::format(max));
    }
    let resolutions = group.iter().filter_map(|result| result.get_resolution(index as u32 + 2));
    if let Some(resolution) = resolutions.max() {
        text += &format!(" (to within {})", time::format(resolution.max(MIN_RESOLUTION)));
    }
    for (rule, marker) in TIMING_MARKERS {
        if violated_rules.contains(&rule) {
            text += marker;
        }
    }
    if let Some(stall) = waits.iter().filter_map(|wait| wait.widened).max() {
        text += &format!(" (the machine stalled for {})", time::format(stall));
    }
    text
}

/// Prefers the outcome that the sender reported, then its records, then the responses.
pub fn format_outcome(result: &ScenarioResult) -> String {
    if let Some(outcome) = &result.verdict.outcome {
        return describe::format_final_state(outcome);
    }
    let dead_lettered = describe::format_state(v1::State::DeadLettered);
    match result.outcome_records.as_ref().map_or(0, |records| records.dead_letter_count) {
        0 if result.has_succeeded() => describe::format_state(v1::State::Delivered),
        0 if result.find_false_delivery_record().is_some() => "recorded as delivered".into(),
        0 if result.verdict.inconclusive || result.is_cut_short => "unknown".into(),
        0 => "stopped".into(),
        1 => dead_lettered,
        count => format!("{dead_lettered} {count} times"),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::audit::{
        checks::{jitter, stops_on_success},
        scenario::{Scenario, build_status_step},
        test_support::{add_finding, parse_contract, simulate_check, simulate_result},
    };

    #[test]
    fn results_without_waits_share_one_row() {
        let run = simulate_check(&stops_on_success::CHECK, &parse_contract(""));
        let expected_lines = [
            "answers                attempts  allowed wait  observed  outcome",
            "200 / 201 / 202 / 204  1         -             -         delivered",
        ];
        let (results, results_with_body): (Vec<_>, Vec<_>) =
            run.iter_results().partition(|result| result.scenario.get_first_step().body.is_empty());
        assert_eq!(format_timeline(&results, |_| None), expected_lines.join("\n"));
        // Each body has a row of its own, below the heading.
        assert_eq!(format_timeline(&results_with_body, |_| None).lines().count(), 1 + 6);
    }

    #[test]
    fn omitted_waits_are_counted_and_never_include_a_wrong_one() {
        let contract = parse_contract("max_attempts = 20\nmax_delay = '100ms'");
        let scenario = Scenario::new_recovery(&build_status_step(503), 19);
        let mut result = simulate_result(&scenario, &contract);
        add_finding(&mut result, FindingRule::RetryLate, 18);
        let table = format_timeline(&[&result], |_| Some(CheckStatus::Failed));
        let words = table.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(words.contains("outcome verdict"), "{table}");
        assert!(
            words.ends_with("LATE (before attempt 18) … 6 more waits delivered failed"),
            "{table}"
        );
    }

    #[test]
    fn equivalent_results_show_the_range_and_the_markers_of_each_wait() {
        let contract = parse_contract("max_attempts = 3\njitter_ratio = 0.2");
        let mut run = simulate_check(&jitter::CHECK, &contract);
        let early_result = &mut run.groups[1].results[0];
        early_result.verdict.waits[1].observed = Some(time::to_proto(Duration::from_millis(50)));
        add_finding(early_result, FindingRule::RetryEarly, 3);
        let expected_lines = [
            "answers                  attempts  allowed wait    observed             outcome",
            "503 x2, 200 (24 events)  3         80ms to 120ms   120ms",
            "                                   160ms to 240ms  50ms to 240ms EARLY  delivered",
        ];
        let results: Vec<_> = run.iter_results().collect();
        assert_eq!(format_timeline(&results, |_| None), expected_lines.join("\n"));
    }
}
