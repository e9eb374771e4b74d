//! Renders a report as one self-contained web page without scripts. It starts with the failures.

mod sequence;

use std::time::Instant;

use hookproof_proto::{text::format_count, time};
use hookproof_runtime::Connection;
use hookproof_view::{self as view, render_badge};
use maud::{Markup, html};

pub use self::sequence::Traces;
use self::sequence::{render_sequence, render_text};
use super::{
    evidence::Sequence,
    finding::{Finding, StatementTrace},
    model::{Report, ReportEntry, split_first_line},
    status::CheckStatus,
};
use crate::client::traces;

const STYLESHEET: &str = include_str!("report.css");

/// `verifier` stores the traces of an audit's events. It is `None` for a drill.
pub async fn render_report(report: &Report, verifier: Option<&Connection>) -> String {
    let export_deadline = Instant::now() + traces::EXPORT_LAG;
    let mut traces = Traces::new();
    for Sequence { trace_id, .. } in
        report.checks.iter().flat_map(|check| &check.evidence.sequences)
    {
        // The page is still useful without a trace, so an error is ignored.
        if let Some(verifier) = verifier
            && !trace_id.is_empty()
            && let Ok(trace) =
                traces::fetch_complete_trace(verifier, trace_id, export_deadline).await
        {
            traces.insert(trace_id.clone(), trace);
        }
    }
    render_page(report, &traces)
}

pub fn render_page(report: &Report, traces: &Traces) -> String {
    let title = report.format_title();
    let checks: Vec<_> = report.list_by_severity().into_iter().enumerate().collect();
    let failed_checks = &checks[..report.count_checks(CheckStatus::Failed)];
    let content = html! {
        main .report {
            h1 { (render_text(&title)) (render_badge(report.get_verdict())) }
            p .faint {
                @if !checks.is_empty() {
                    (report.format_counts()) " in " (time::format(report.duration)) ". "
                }
                "Started " (view::render_time(report.start_time))
            }
            @if failed_checks.len() > 1 {
                p .failure-links {
                    @for (index, check) in failed_checks {
                        a href={ "#check-" (index) } { (render_text(&check.name)) }
                    }
                }
            }
            @if let Some(error) = &report.error { p .finding .bad .lines { (render_text(error)) } }
            @for section in checks.chunk_by(|left, right| get_heading(left.1) == get_heading(right.1)) {
                h2 .section-heading { (get_heading(section[0].1)) }
                @for (index, check) in section { (render_check(*index, check, traces)) }
            }
            @if !report.description.is_empty() {
                h2 .section-heading { "What was tested" }
                p .card .description { (render_text(&report.description)) }
            }
        }
    };
    view::render_styled_document(&title, "#", STYLESHEET, html! {}, content)
}

fn get_heading(check: &ReportEntry) -> &'static str {
    match check.status {
        CheckStatus::Failed => "Failed",
        _ if check.needs_attention() => "To review",
        _ => "Passed or skipped",
    }
}

fn render_check(index: usize, check: &ReportEntry, traces: &Traces) -> Markup {
    let (first_line, other_lines) = split_first_line(&check.message);
    let is_failed = check.status == CheckStatus::Failed;
    let sequences = &check.evidence.sequences;
    let (marked, unmarked) = sequences.split_at(sequences.partition_point(Sequence::has_mark));
    let render_list = |sequences: &[Sequence]| {
        html! { @for sequence in sequences { (render_sequence(sequence, false, traces)) } }
    };
    html! {
        details .card .check id={ "check-" (index) } open[is_failed || (index == 0 && check.needs_attention())] {
            summary {
                (render_badge(check.status.as_str()))
                b { (render_text(&check.name)) }
                span .grow .faint[!is_failed] { (render_text(first_line)) }
            }
            @if !other_lines.is_empty() { p .lines .faint { (render_text(other_lines)) } }
            @if let Some(finding) = &check.finding { (render_finding(finding)) }
            @if let Some((first, others)) = marked.split_first() {
                h3 { "The requests that show it" }
                (render_sequence(first, true, traces))
                @if !others.is_empty() {
                    details .more {
                        summary { (format_count(others.len(), &format!("more {}", first.subject))) " with marked requests" }
                        (render_list(others))
                    }
                }
            }
            @if !check.table.is_empty() {
                pre .aligned tabindex="0" { (render_text(&check.table)) }
            }
            @if !check.output.is_empty() { pre tabindex="0" { (render_text(&check.output)) } }
            @if let Some((first, others)) = unmarked.split_first() {
                @if marked.is_empty() {
                    (render_sequence(first, true, traces))
                    (render_list(others))
                } @else {
                    details .more {
                        summary { (format_count(unmarked.len(), &format!("other {}", first.subject))) }
                        (render_list(unmarked))
                    }
                }
            }
            @if let Some(omission) = check.evidence.describe_omission() { p .faint { (omission) } }
        }
    }
}

fn render_finding(finding: &Finding) -> Markup {
    html! {
        dl .comparison {
            dt { "Expected" } dd { (render_text(&finding.expected)) }
            dt { "Observed" } dd .bad { (render_text(&finding.observed)) }
            @if let Some(response) = &finding.last_response {
                dt { "Last response" } dd { code { (render_text(response)) } }
            }
            @if let Some(advice) = finding.advice { dt { "Usual fix" } dd { (render_advice(advice)) } }
        }
        @if !finding.steps.is_empty() {
            h3 { "Sequence, on the fresh object " code { (finding.object_id) } }
            ol .steps { @for step in &finding.steps { li { (render_text(step)) } } }
        }
        @if let Some(trace) = &finding.statements { (render_statements(trace)) }
    }
}

/// Renders the commands between backticks as code.
fn render_advice(advice: &str) -> Markup {
    html! {
        @for (index, part) in advice.split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

fn render_statements(trace: &StatementTrace) -> Markup {
    let column_count = trace.request_labels.len();
    let render_omission = |count, noun| {
        html! { @if count > 0 { tr { td .faint colspan=(column_count) { "… " (format_count(count, noun)) } } } }
    };
    html! {
        h3 { "Statements, in the order that they ended" }
        table .statements {
            tr { @for label in &trace.request_labels { th scope="col" { (render_text(label)) } } }
            (render_omission(trace.earlier_count, "earlier statement"))
            @for row in &trace.rows {
                tr {
                    @for index in 0..column_count {
                        @if index == row.request_index {
                            td .bad[row.is_fault] { (render_text(&row.text)) }
                        } @else { td {} }
                    }
                }
            }
            (render_omission(trace.later_count, "later statement"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::finding::StatementRow;

    #[test]
    fn each_statement_is_in_the_column_of_its_request() {
        let build_row = |request_index, text: &str| StatementRow {
            request_index,
            text: text.into(),
            is_fault: request_index == 0,
        };
        let trace = StatementTrace {
            request_labels: vec!["first".into(), "copy".into()],
            rows: vec![build_row(0, "a < b"), build_row(1, "COMMIT")],
            earlier_count: 0,
            later_count: 3,
        };
        let html = render_statements(&trace).into_string().replace(r#" class="""#, "");
        let rows =
            r#"<tr><td class="bad">a &lt; b</td><td></td></tr><tr><td></td><td>COMMIT</td></tr>"#;
        assert!(html.contains(rows) && html.contains("3 later statements"), "{html}");
    }
}
