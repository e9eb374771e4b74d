//! The flags that select checks and output formats.

use std::path::PathBuf;

use anyhow::bail;
use hookproof_proto::text::quote_text;

use crate::output::OutputFlags;

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Report")]
pub struct ReportFlags {
    /// Run only these checks
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<String>,
    /// Do not run these checks
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    skip: Vec<String>,
    /// Fail if one of these checks is skipped
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    require: Vec<String>,
    #[command(flatten)]
    pub output: OutputFlags,
    /// Also write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub(super) junit: Option<PathBuf>,
    /// Also write the report as one self-contained web page
    #[arg(long, value_name = "FILE")]
    pub(super) html: Option<PathBuf>,
}

/// The checks that `--only`, `--skip` and `--require` select.
#[derive(Default)]
pub(super) struct CheckSelection {
    /// In the order of the report.
    pub selected: Vec<String>,
    pub required: Vec<String>,
}

impl ReportFlags {
    /// `check_names` lists every check in the order of the report. `--require` overrides the other
    /// two flags.
    pub(super) fn select_checks(&self, check_names: &[&str]) -> anyhow::Result<CheckSelection> {
        let only = resolve_names(&self.only, check_names)?;
        let skipped = resolve_names(&self.skip, check_names)?;
        let required = resolve_names(&self.require, check_names)?;
        let is_selected = |name: &String| {
            let is_included = only.is_empty() || only.contains(name);
            (is_included && !skipped.contains(name)) || required.contains(name)
        };
        let selected = check_names.iter().map(ToString::to_string).filter(is_selected).collect();
        Ok(CheckSelection { selected, required })
    }
}

/// Finds each of `arguments` in `check_names`, in any letter case and with `_` equal to `-`.
fn resolve_names(arguments: &[String], check_names: &[&str]) -> anyhow::Result<Vec<String>> {
    let normalize_name = |name: &str| name.replace('_', "-").to_ascii_lowercase();
    let mut resolved = Vec::new();
    for argument in arguments {
        let normalized = normalize_name(argument.trim());
        let Some(name) = check_names.iter().find(|name| normalize_name(name) == normalized) else {
            let names = check_names.join(", ");
            bail!("{} is not a check; the checks are {names}", quote_text(argument));
        };
        resolved.push(name.to_string());
    }
    Ok(resolved)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct TestCommand {
        #[command(flatten)]
        flags: ReportFlags,
    }

    fn list_selected(arguments: &str) -> anyhow::Result<Vec<String>> {
        let command = TestCommand::parse_from(format!("test {arguments}").split_whitespace());
        Ok(command.flags.select_checks(&["backoff", "cap", "dead-letter"])?.selected)
    }

    #[test]
    fn selection_keeps_the_report_order_and_includes_required_checks() {
        assert_eq!(list_selected("--only Dead_Letter,cap").unwrap(), ["cap", "dead-letter"]);
        assert_eq!(list_selected("--skip cap").unwrap(), ["backoff", "dead-letter"]);
        assert_eq!(list_selected("--only backoff --skip backoff --require cap").unwrap(), ["cap"]);
    }

    #[test]
    fn unknown_name_is_rejected_with_the_list_of_checks() {
        let error = list_selected("--skip caps").unwrap_err().to_string();
        assert_eq!(error, "\"caps\" is not a check; the checks are backoff, cap, dead-letter");
    }
}
