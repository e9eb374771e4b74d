//! The content of a report, which every output format renders.

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use super::{evidence::Evidence, finding::Finding, status::CheckStatus};
use crate::process::masker::SecretMasker;

#[derive(Debug)]
pub struct Report {
    /// `audit` or `drill`.
    pub command: &'static str,
    /// The path of the contract or drill file.
    pub file: String,
    /// A few lines about the system under test, such as its policy.
    pub description: String,
    /// In the order of the manual's table of checks.
    pub checks: Vec<ReportEntry>,
    pub start_time: SystemTime,
    pub duration: Duration,
    /// Why the command could not complete its checks.
    pub error: Option<String>,
}

impl Report {
    /// Builds the report of a run that has no results because of `error`.
    pub fn from_error(command: &'static str, file: &Path, error: String) -> Self {
        Self {
            command,
            file: file.display().to_string(),
            description: String::new(),
            checks: Vec::new(),
            start_time: SystemTime::now(),
            duration: Duration::ZERO,
            error: Some(error),
        }
    }

    pub fn count_checks(&self, status: CheckStatus) -> usize {
        self.checks.iter().filter(|check| check.status == status).count()
    }

    pub fn has_passed(&self) -> bool {
        self.error.is_none() && self.count_checks(CheckStatus::Failed) == 0
    }

    /// Returns `passed`, `failed`, or `inconclusive` if there is an error and no check failed.
    pub fn get_verdict(&self) -> &'static str {
        match (self.count_checks(CheckStatus::Failed), &self.error) {
            (0, None) => "passed",
            (0, Some(_)) => "inconclusive",
            (1.., _) => "failed",
        }
    }

    /// Lists the checks in the order for a reader: failures, others that need attention, the rest.
    pub fn list_by_severity(&self) -> Vec<&ReportEntry> {
        let mut checks: Vec<_> = self.checks.iter().collect();
        checks.sort_by_key(|check| (check.status != CheckStatus::Failed, !check.needs_attention()));
        checks
    }

    /// Explains why the checks give no verdict, although none failed.
    pub fn find_missing_verdict(&self) -> Option<String> {
        let unobserved = self.checks.iter().filter(|check| check.is_unobserved);
        let names: Vec<_> = unobserved.map(|check| check.name.as_str()).collect();
        if self.count_checks(CheckStatus::Failed) > 0 {
            None
        } else if !names.is_empty() {
            let (list, flag) = (names.join(", "), names.join(","));
            Some(format!(
                "there is no verdict: the promise of {list} could not be observed. To go without it, pass --skip {flag}"
            ))
        } else {
            let is_all_skipped = self.count_checks(CheckStatus::Skipped) == self.checks.len();
            is_all_skipped.then(|| "there is no verdict: every check was skipped".into())
        }
    }

    /// Formats the command and its file, such as "audit contract.toml".
    pub fn format_title(&self) -> String {
        format!("{} {}", self.command, self.file)
    }

    /// Formats the number of checks with each status, such as "1 failed, 15 passed".
    pub fn format_counts(&self) -> String {
        let mut counts = Vec::new();
        for status in
            [CheckStatus::Failed, CheckStatus::Passed, CheckStatus::Warned, CheckStatus::Skipped]
        {
            let count = self.count_checks(status);
            if count > 0 {
                counts.push(format!("{count} {}", status.as_str()));
            }
        }
        counts.join(", ")
    }
}

/// The result of one check.
#[derive(Debug, Clone)]
pub struct ReportEntry {
    pub name: String,
    pub status: CheckStatus,
    /// What the check observed. The first line is printed beside the name, and the others below.
    pub message: String,
    /// Every failed check has one, and so have most warnings.
    pub finding: Option<Finding>,
    /// An aligned table that summarizes `evidence`.
    pub table: String,
    pub evidence: Evidence,
    /// What the user's program printed, or how it exited.
    pub output: String,
    pub duration: Duration,
    /// The check was skipped although the file promises what it tests, so there is no verdict.
    pub is_unobserved: bool,
}

impl ReportEntry {
    pub fn new(name: impl Into<String>, status: CheckStatus, message: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            status,
            message: message.into(),
            finding: None,
            table: String::new(),
            evidence: Evidence::default(),
            output: String::new(),
            duration: Duration::ZERO,
            is_unobserved: false,
        }
    }

    /// Whether the check failed, warned, or left the report without a verdict.
    pub fn needs_attention(&self) -> bool {
        matches!(self.status, CheckStatus::Failed | CheckStatus::Warned) || self.is_unobserved
    }

    pub fn append_output(&mut self, text: &str) {
        self.output = format!("{}\n{text}", self.output).trim_start_matches('\n').into();
    }

    pub(super) fn mask_secrets(&mut self, masker: &SecretMasker) {
        self.message = masker.mask_message(&self.message);
        if let Some(finding) = &mut self.finding {
            finding.mask_secrets(masker);
        }
        self.evidence.mask_secrets(masker);
    }
}

/// Formats a time as RFC 3339 in UTC, with milliseconds.
pub(super) fn format_time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// Splits `text` into its first line and the remaining lines.
pub(super) fn split_first_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}
