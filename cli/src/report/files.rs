//! Writes the files of `--junit` and `--html`.
//!
//! CI reads these files whatever the exit status is. A run therefore replaces them with a report
//! of an error before it does anything else, and with its results only at the end.

use std::{
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use hookproof_runtime::Connection;
use toml::de::DeTable;

use super::{html, junit, model::Report};

#[derive(Clone, Copy)]
enum FileFormat {
    Junit,
    Html,
}

pub(super) struct ReportFiles(Vec<(FileFormat, PathBuf)>);

impl ReportFiles {
    pub fn new(junit: Option<PathBuf>, html: Option<PathBuf>) -> Self {
        let paths = [(FileFormat::Junit, junit), (FileFormat::Html, html)];
        Self(paths.into_iter().filter_map(|(format, path)| Some((format, path?))).collect())
    }

    /// Finds the paths in `arguments` without clap, which stops at the first invalid argument.
    fn from_arguments(arguments: &[OsString]) -> Self {
        let mut files = Vec::new();
        let options = arguments.iter().take_while(|argument| *argument != "--");
        for (index, option) in options.enumerate() {
            let mut parts = option.as_bytes().splitn(2, |byte| *byte == b'=');
            let format = match parts.next() {
                Some(b"--junit") => FileFormat::Junit,
                Some(b"--html") => FileFormat::Html,
                _ => continue,
            };
            let next_argument = arguments.get(index + 1).map(|argument| argument.as_bytes());
            let path = parts.next().or(next_argument.filter(|value| !value.starts_with(b"-")));
            files.extend(path.map(|path| (format, OsStr::from_bytes(path).into())));
        }
        Self(files)
    }

    /// Writes `placeholder`, which has no checks, to each file that is not `input_file`. An error
    /// with one file is returned only after the others are written.
    pub fn replace_previous(&self, placeholder: &Report, input_file: &Path) -> anyhow::Result<()> {
        let replace_file = |(format, path): &(FileFormat, PathBuf)| {
            ensure!(
                !is_same_file(path, input_file),
                "a report would overwrite {}; give it another name",
                input_file.display()
            );
            let contents = match format {
                // A pipe or a device retains no previous report, and would receive two documents.
                _ if path.exists() && !path.is_file() && !path.is_dir() => return Ok(()),
                FileFormat::Junit => junit::render_report(placeholder)?,
                FileFormat::Html => html::render_page(placeholder, &html::Traces::new()),
            };
            write_file(path, &contents).inspect_err(|_| {
                // A file that cannot be written, such as another user's, may still be removable.
                if path.is_file() {
                    let _ = fs::remove_file(path);
                }
            })
        };
        self.0.iter().map(replace_file).fold(Ok(()), Result::and)
    }

    pub async fn write_report(
        &self,
        report: &Report,
        verifier: Option<&Connection>,
    ) -> anyhow::Result<()> {
        for (format, path) in &self.0 {
            let contents = match format {
                FileFormat::Junit => junit::render_report(report)?,
                FileFormat::Html => html::render_report(report, verifier).await,
            };
            write_file(path, &contents)?;
        }
        Ok(())
    }
}

/// Replaces the existing report files that an invalid command line names with a report of `error`.
/// `arguments` follow the subcommand `command`.
pub fn report_usage_error(
    command: &'static str,
    arguments: &[OsString],
    error: String,
) -> anyhow::Result<()> {
    let mut files = ReportFiles::from_arguments(arguments);
    // In `audit --junit contract.toml`, the input file has taken the position of a missing path.
    files.0.retain(|(_, path)| path.is_file() && !may_be_input_file(path));
    let no_input_file = Path::new("");
    files.replace_previous(&Report::from_error(command, no_input_file, error), no_input_file)
}

fn may_be_input_file(path: &Path) -> bool {
    let has_toml_keys = |text: String| {
        let table = DeTable::parse(text.trim_start_matches('\u{feff}'));
        table.is_ok_and(|table| !table.get_ref().is_empty())
    };
    path.extension().is_some_and(|extension| extension == "toml")
        || fs::read_to_string(path).is_ok_and(has_toml_keys)
}

fn is_same_file(left: &Path, right: &Path) -> bool {
    let Ok(left) = fs::canonicalize(left) else { return false };
    fs::canonicalize(right).is_ok_and(|right| right == left)
}

/// Creates the missing parent directories of `path` first.
fn write_file(path: &Path, contents: &str) -> anyhow::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| fs::write(path, contents))
        .with_context(|| format!("cannot write {}", path.display()))
}
