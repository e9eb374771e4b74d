//! Collects the results of checks, then prints the report and writes its files.

use std::{cell::RefCell, path::Path, process::ExitCode, time::Instant};

use anyhow::bail;
use hookproof_runtime::Connection;

use super::{
    files::ReportFiles,
    finding::Finding,
    flags::{CheckSelection, ReportFlags},
    json,
    model::{Report, ReportEntry, split_first_line},
    status::CheckStatus,
    text,
};
use crate::{
    output::{self, DIM_STYLE, PROGRESS_INTERVAL, apply_style},
    process::masker::SecretMasker,
};

/// Accepts the results of checks in any order.
pub struct Reporter {
    flags: ReportFlags,
    files: ReportFiles,
    selection: CheckSelection,
    masker: SecretMasker,
    started_at: Instant,
    report: RefCell<Report>,
}

impl Reporter {
    /// Replaces the previous run's report files, so call it before anything else that can fail.
    pub fn new(flags: ReportFlags, command: &'static str, file: &Path) -> anyhow::Result<Self> {
        let files = ReportFiles::new(flags.junit.clone(), flags.html.clone());
        let placeholder =
            Report::from_error(command, file, format!("the {command} did not finish"));
        files.replace_previous(&placeholder, file)?;
        Ok(Self {
            flags,
            files,
            selection: CheckSelection::default(),
            masker: SecretMasker::default(),
            started_at: Instant::now(),
            report: RefCell::new(Report { error: None, ..placeholder }),
        })
    }

    /// `check_names` lists every check in the order of the report. Fails if a flag names another.
    pub fn select_checks(&mut self, check_names: &[&str]) -> anyhow::Result<()> {
        self.selection = self.flags.select_checks(check_names)?;
        Ok(())
    }

    /// Sets the masker of the input file's secrets, which applies to every check in the report.
    pub fn set_masker(&mut self, masker: SecretMasker) {
        self.masker = masker;
    }

    pub fn is_selected(&self, check_name: &str) -> bool {
        self.selection.selected.iter().any(|name| name == check_name)
    }

    /// Sets the report's description and prints it: to standard error if the format is JSON.
    pub fn print_heading(&self, description: impl Into<String>) -> anyhow::Result<()> {
        let mut report = self.report.borrow_mut();
        report.description = description.into();
        let heading = text::render_heading(&report);
        if self.flags.output.is_json() {
            output::print_status(heading);
        } else {
            output::print_line(heading)?;
        }
        Ok(())
    }

    /// Adds a check that has just finished, and prints a progress line if the command is slow.
    pub fn record_check(&self, check: ReportEntry) {
        if self.started_at.elapsed() > PROGRESS_INTERVAL {
            let finished_count = self.report.borrow().checks.len() + 1;
            let total_count = self.selection.selected.len().max(finished_count);
            let status = check.status.as_str();
            let progress = format!("[{finished_count}/{total_count}] {} {status}", check.name);
            output::print_status(apply_style(DIM_STYLE, progress));
        }
        self.record_checks([check]);
    }

    /// Appends `text` to the output of the first failed check. Returns whether there is one.
    pub fn append_to_first_failure(&self, text: &str) -> bool {
        let mut report = self.report.borrow_mut();
        let failures = report.checks.iter_mut().filter(|check| check.status == CheckStatus::Failed);
        let order = &self.selection.selected;
        let Some(check) =
            failures.min_by_key(|check| order.iter().position(|name| *name == check.name))
        else {
            return false;
        };
        check.append_output(text);
        true
    }

    /// Adds `checks` without printing progress. A skipped check that `--require` names fails.
    pub fn record_checks(&self, checks: impl IntoIterator<Item = ReportEntry>) {
        for mut check in checks {
            if check.status == CheckStatus::Skipped && self.selection.required.contains(&check.name)
            {
                check.status = CheckStatus::Failed;
                let observed = format!("a skip: {}", split_first_line(&check.message).0);
                check.finding = Some(Finding::new("a verdict, because of --require", observed));
                check.message = format!("required, but skipped: {}", check.message);
            }
            self.report.borrow_mut().checks.push(check);
        }
    }

    /// Changes the recorded result of `check_name` to a skip, unless `--require` names the check.
    pub fn replace_with_skip(&self, check_name: &str, message: String) {
        let mut report = self.report.borrow_mut();
        if let Some(check) = report.checks.iter_mut().find(|check| check.name == check_name)
            && !self.selection.required.contains(&check.name)
        {
            check.status = CheckStatus::Skipped;
            check.message = message;
            check.finding = None;
            check.evidence.remove_marks();
        }
    }

    /// Prints the report and writes its files. An error in `result` is included in the report and
    /// then returned. `verifier` stores the traces of an audit's events.
    pub async fn write_report(
        self,
        result: anyhow::Result<()>,
        verifier: Option<&Connection>,
    ) -> anyhow::Result<ExitCode> {
        let mut report = self.report.into_inner();
        report.duration = self.started_at.elapsed();
        let order = &self.selection.selected;
        report.checks.sort_by_key(|check| order.iter().position(|name| *name == check.name));
        for check in &mut report.checks {
            check.mask_secrets(&self.masker);
        }
        report.error = result
            .map_or_else(|error| Some(format!("{error:#}")), |()| report.find_missing_verdict());

        self.files.write_report(&report, verifier).await?;
        if self.flags.output.is_json() {
            output::print_json(&json::render_report(&report))?;
        } else if !report.checks.is_empty() {
            output::print_line(text::render_report(&report))?;
        }

        if let Some(error) = report.error {
            bail!(error);
        }
        Ok(if report.has_passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
