//! Renders a report for a terminal.

use hookproof_proto::time;

use super::{
    description::{format_details, format_message},
    model::{Report, ReportEntry, format_time, split_first_line},
    status::CheckStatus,
};
use crate::output::{
    BOLD_STYLE, DIM_STYLE, ERROR_STYLE, SUCCESS_STYLE, WARNING_STYLE, apply_style, indent_lines,
};

/// Includes the gap before the check's name.
const STATUS_COLUMN_WIDTH: usize = 9;

pub fn render_heading(report: &Report) -> String {
    let title = apply_style(BOLD_STYLE, format!("hookproof {}", report.format_title()));
    let start_time = apply_style(DIM_STYLE, format_time(report.start_time));
    format!("{title}  {start_time}\n{}\n", indent_lines(&report.description, 2))
}

pub fn render_report(report: &Report) -> String {
    let name_widths = report.checks.iter().map(|check| check.name.chars().count());
    let name_width = name_widths.max().unwrap_or(0);
    let mut text = String::new();
    let checks = report.list_by_severity();
    let messages: Vec<_> = checks.iter().map(|check| format_message(check)).collect();
    for (index, (check, message)) in checks.iter().zip(&messages).enumerate() {
        let original_index = messages[..index].iter().position(|other| other == message);
        text +=
            &render_check(check, message, original_index.map(|index| checks[index]), name_width);
    }
    if !text.ends_with("\n\n") {
        text.push('\n');
    }
    text + &render_summary(report)
}

/// `original` is an earlier check with the same message, whose further lines are not repeated.
fn render_check(
    check: &ReportEntry,
    message: &str,
    original: Option<&ReportEntry>,
    name_width: usize,
) -> String {
    let (style, label) = match check.status {
        CheckStatus::Passed => (SUCCESS_STYLE, "passed"),
        CheckStatus::Failed => (ERROR_STYLE, "FAILED"),
        CheckStatus::Warned => (WARNING_STYLE, "warned"),
        CheckStatus::Skipped => (DIM_STYLE, "skipped"),
    };
    let status = apply_style(style, format!("{label:STATUS_COLUMN_WIDTH$}"));
    let name = apply_style(BOLD_STYLE, format!("{:name_width$}", check.name));
    let (first_line, other_lines) = split_first_line(message);
    let mut header = format!("{status}{name}  {first_line}");
    let body = match original.filter(|_| !other_lines.is_empty()) {
        Some(original) => {
            header += &format!(" (see {})", original.name);
            format!("{}\n{}", check.table, check.output)
        }
        None => format!("{other_lines}\n{}", format_details(check)),
    };
    header.push('\n');
    match body.trim_matches('\n') {
        "" => header,
        body => format!("{header}{}\n\n", indent_lines(body, STATUS_COLUMN_WIDTH + 2)),
    }
}

fn render_summary(report: &Report) -> String {
    let counts = apply_style(
        if report.has_passed() { SUCCESS_STYLE } else { ERROR_STYLE },
        report.format_counts(),
    );
    let summary = format!("{counts} in {}", time::format(report.duration));
    let failed_checks = report.checks.iter().filter(|check| check.status == CheckStatus::Failed);
    let failed_names: Vec<_> = failed_checks.map(|check| check.name.as_str()).collect();
    if failed_names.is_empty() {
        return summary;
    }
    format!("{summary}. Failed: {}", failed_names.join(", "))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn report_starts_with_the_failure_and_indents_its_further_lines() {
        let mut failed =
            ReportEntry::new("backoff", CheckStatus::Failed, "first line\nsecond line");
        failed.table = "details".into();
        let report = Report {
            checks: vec![ReportEntry::new("cap", CheckStatus::Passed, "capped"), failed],
            duration: Duration::from_secs(2),
            error: None,
            ..Report::from_error("audit", "contract.toml".as_ref(), String::new())
        };
        let expected_lines = [
            "FAILED   backoff  first line",
            "           second line",
            "           details",
            "",
            "passed   cap      capped",
            "",
            "1 failed, 1 passed in 2s. Failed: backoff",
        ];
        let text = anstream::adapter::strip_str(&render_report(&report)).to_string();
        assert_eq!(text, expected_lines.join("\n"));
    }
}
