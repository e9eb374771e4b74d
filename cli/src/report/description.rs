//! Renders one check as lines of text, for the text, JSON and JUnit formats.

use hookproof_proto::text::{escape_controls, format_count};
use hookproof_view::escape_for_display;

use super::{
    evidence::{Evidence, Exchange, RecordedMessage, Sequence},
    finding::StatementTrace,
    model::{ReportEntry, format_time},
};

const STATEMENT_COLUMN_WIDTH: usize = 54;
const MAX_LINE_CHARS: usize = 1000;
const MAX_BODY_EXCERPT_BYTES: usize = 300;

/// Formats what the check observed, followed by its finding.
pub fn format_message(check: &ReportEntry) -> String {
    let mut lines = vec![check.message.clone()];
    if let Some(finding) = &check.finding {
        lines.push(format!("expected: {}", finding.expected));
        lines.push(format!("observed: {}", finding.observed));
        if !finding.steps.is_empty() {
            lines.push(format!("sequence, on the fresh object {}:", finding.object_id));
        }
        lines.extend((1..).zip(&finding.steps).map(|(number, step)| format!("  {number}. {step}")));
        lines.extend(finding.statements.iter().flat_map(format_statements));
        lines.extend(finding.last_response.iter().map(|text| format!("last response: {text}")));
        lines.extend(finding.advice.map(|advice| format!("usual fix: {advice}")));
    }
    lines.join("\n")
}

/// Formats the check's table, its marked requests, and the output of the user's program.
pub fn format_details(check: &ReportEntry) -> String {
    let requests = format_marked_requests(&check.evidence).join("\n");
    let mut sections = vec![check.table.as_str(), &requests, &check.output];
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

/// Formats the principal requests of the first sequence, and counts the other marked ones, since a
/// wrong backoff marks hundreds.
fn format_marked_requests(evidence: &Evidence) -> Vec<String> {
    let Some(sequence) = evidence.sequences.first() else { return Vec::new() };
    let indexes = sequence.list_principal_indexes();
    let mut lines: Vec<_> = indexes
        .iter()
        .flat_map(|index| format_exchange(sequence, &sequence.exchanges[*index]))
        .collect();
    let other_count = evidence.iter_marked().count() - indexes.len();
    if other_count > 0 {
        let requests = format_count(other_count, "more marked request");
        lines.push(format!("and {requests}; --html and --format json show all of them"));
    }
    lines
}

fn format_exchange(sequence: &Sequence, exchange: &Exchange) -> Vec<String> {
    let Exchange { label, method, target, .. } = exchange;
    let mark = exchange.mark.as_deref().unwrap_or_default();
    let time = format_time(exchange.time);
    let mut lines = vec![
        format!("[{mark}] {label}, for {} {}, at {time}", sequence.subject, sequence.id),
        format!("  > {method} {target}"),
    ];
    lines.extend(list_message_lines(&exchange.request).map(|line| format!("  > {line}")));
    lines.push(format!("  < {}", exchange.response_summary));
    lines.extend(list_message_lines(&exchange.response).map(|line| format!("  < {line}")));
    lines.iter().map(|line| escape_controls(&escape_for_display(line, MAX_LINE_CHARS))).collect()
}

fn list_message_lines(message: &RecordedMessage) -> impl Iterator<Item = String> {
    let excerpt = &message.body[..message.body.len().min(MAX_BODY_EXCERPT_BYTES)];
    let remark = match message.body_size {
        Some(size) if size == excerpt.len() as u64 => String::new(),
        Some(size) => format!("… (the first {} of {size} bytes)", excerpt.len()),
        None => format!("… (the first {} bytes)", excerpt.len()),
    };
    let body = format!("{}{remark}", String::from_utf8_lossy(excerpt));
    let headers = message
        .headers
        .iter()
        .map(|header| format!("{}: {}", header.get_original_name(), header.value));
    headers.chain((!body.is_empty()).then_some(body))
}

/// Formats one column for each request.
fn format_statements(trace: &StatementTrace) -> Vec<String> {
    let column_count = trace.request_labels.len();
    let describe_omission =
        |count, position| (count > 0).then(|| vec![format!("… {}", format_count(count, position))]);
    let mut rows =
        vec![trace.request_labels.clone(), vec!["-".repeat(STATEMENT_COLUMN_WIDTH); column_count]];
    rows.extend(describe_omission(trace.earlier_count, "earlier statement"));
    for row in &trace.rows {
        let marker = if row.is_fault { ">>> " } else { "" };
        for line in wrap_text(&format!("{marker}{}", row.text)) {
            rows.push([vec![String::new(); row.request_index], vec![line]].concat());
        }
    }
    rows.extend(describe_omission(trace.later_count, "later statement"));
    let format_row = |row: Vec<String>| match &row[..] {
        [left, right] => format!("  {left:STATEMENT_COLUMN_WIDTH$} | {right}"),
        _ if column_count > 1 => format!("  {:STATEMENT_COLUMN_WIDTH$} |", row[0]),
        _ => format!("  {}", row[0]),
    };
    let heading = "statements, in the order that they ended:".to_owned();
    [heading].into_iter().chain(rows.into_iter().map(format_row)).collect()
}

/// Breaks `text` at spaces, and indents each line but the first.
fn wrap_text(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < STATEMENT_COLUMN_WIDTH => {
                *line += &format!(" {word}")
            }
            Some(_) => lines.push(format!("  {word}")),
            None => lines.push(word.into()),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{evidence::tests::build_sequence, finding::Finding, status::CheckStatus};

    #[test]
    fn message_has_the_finding_and_no_line_for_missing_advice() {
        let mut check = ReportEntry::new("wrong-secret", CheckStatus::Failed, "accepted");
        let steps = vec!["event 1 -> 200".into()];
        check.finding =
            Some(Finding { object_id: "a1".into(), steps, ..Finding::new("4xx", "200") });
        let expected = "accepted\nexpected: 4xx\nobserved: 200\n\
                        sequence, on the fresh object a1:\n  1. event 1 -> 200";
        assert_eq!(format_message(&check), expected);
    }

    #[test]
    fn details_have_two_marked_requests_and_count_the_others() {
        let mut sequence = build_sequence(&[false, true, true, true]);
        sequence.is_reproduction = true;
        sequence.exchanges[3].response = RecordedMessage::new(Vec::new(), b"a\n\x1b", Some(9));
        let mut check = ReportEntry::new("backoff", CheckStatus::Failed, "");
        check.evidence = Evidence::new(vec![build_sequence(&[false]), sequence]);
        let expected_lines = [
            "[early] attempt 3, for event evt_1, at 1970-01-01T00:00:00.000Z",
            "  > POST /",
            "  > {}",
            "  < 503",
            "[early] attempt 4, for event evt_1, at 1970-01-01T00:00:00.000Z",
            "  > POST /",
            "  > {}",
            "  < 503",
            "  < a\\n\\u{1b}… (the first 3 of 9 bytes)",
            "and 1 more marked request; --html and --format json show all of them",
        ];
        assert_eq!(format_details(&check), expected_lines.join("\n"));
    }
}
