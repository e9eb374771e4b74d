//! Renders a report as JUnit XML, with one test case for each check.

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{
    description::{format_details, format_message},
    model::{Report, ReportEntry, format_time, split_first_line},
    status::CheckStatus,
};

pub fn render_report(report: &Report) -> anyhow::Result<String> {
    let mut test_cases: Vec<_> = report.checks.iter().map(build_test_case).collect();
    if let Some(error) = &report.error {
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
        status.set_message(split_first_line(error).0).set_description(error);
        test_cases.push(TestCase::new(report.command, status));
    }
    for test_case in &mut test_cases {
        test_case.set_classname(format!("hookproof.{}", report.command));
    }
    let mut suite = TestSuite::new(report.format_title());
    suite.add_test_cases(test_cases).set_time(report.duration);
    suite.timestamp = Some(format_time(report.start_time).parse()?);
    let mut junit = quick_junit::Report::new("hookproof");
    junit.timestamp = suite.timestamp;
    junit.set_time(report.duration).add_test_suite(suite);
    Ok(junit.to_string()?)
}

fn build_test_case(check: &ReportEntry) -> TestCase {
    let description = format!("{}\n{}", format_message(check), format_details(check));
    let mut status = match check.status {
        CheckStatus::Passed | CheckStatus::Warned => TestCaseStatus::success(),
        CheckStatus::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
        CheckStatus::Skipped => TestCaseStatus::skipped(),
    };
    status.set_message(split_first_line(&check.message).0).set_description(&description);
    let mut test_case = TestCase::new(&check.name, status);
    test_case.set_time(check.duration);
    // JUnit has no message for a successful test case, and no status for a warning.
    if matches!(check.status, CheckStatus::Passed | CheckStatus::Warned) {
        test_case.set_system_out(format!("{}: {description}", check.status.as_str()));
    }
    test_case
}
