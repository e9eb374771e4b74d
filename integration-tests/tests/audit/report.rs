//! Accessors for the audit's JSON report.

use serde_json::Value;

/// Lists the names of the checks whose status is one of `statuses`.
pub fn list_checks_with_status<'a>(report: &'a Value, statuses: &[&str]) -> Vec<&'a str> {
    let checks = report["checks"].as_array().expect("the report has checks");
    checks
        .iter()
        .filter(|check| statuses.iter().any(|status| check["status"] == *status))
        .filter_map(|check| check["name"].as_str())
        .collect()
}

/// Includes warnings, because a loaded machine can turn a pass into a warning.
pub fn get_non_failing_checks(report: &Value) -> Vec<&str> {
    list_checks_with_status(report, &["passed", "warned"])
}
