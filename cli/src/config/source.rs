//! The file that is being parsed, and the errors found in it.

use std::{
    cell::RefCell,
    fmt::Display,
    io,
    path::{Path, PathBuf},
};

use anyhow::bail;

use crate::process::masker::SecretMasker;

const MAX_DISPLAYED_ERRORS: usize = 20;

/// Collects errors instead of returning the first one, so that one run reports all of them.
pub struct SourceFile {
    /// The absolute path of the file's directory.
    pub directory: PathBuf,
    pub secrets: SecretMasker,
    errors: RefCell<Vec<SourceError>>,
}

struct SourceError {
    byte_offset: usize,
    message: String,
}

impl SourceFile {
    pub fn new(path: &Path) -> io::Result<Self> {
        let directory = std::path::absolute(path)?.parent().unwrap_or(path).to_owned();
        Ok(Self { directory, secrets: SecretMasker::default(), errors: RefCell::default() })
    }

    pub fn record_error(&self, byte_offset: usize, message: impl Display) {
        self.errors.borrow_mut().push(SourceError { byte_offset, message: message.to_string() });
    }

    pub fn count_errors(&self) -> usize {
        self.errors.borrow().len()
    }

    /// Returns the recorded errors as one error, in file order and with their lines in `text`.
    pub fn into_result(self, path: &Path, text: &str) -> anyhow::Result<()> {
        let mut errors = self.errors.into_inner();
        errors.sort_by_key(|error| error.byte_offset);
        let format_error = |error: &SourceError| {
            let line_number = find_line_number(text.as_bytes(), error.byte_offset);
            format!("{}, line {line_number}: {}", path.display(), error.message)
        };
        let lines: Vec<_> = errors.iter().take(MAX_DISPLAYED_ERRORS).map(format_error).collect();
        match errors.len() {
            0 => Ok(()),
            1 => bail!("{}", lines[0]),
            error_count => bail!("{error_count} errors\n{}", lines.join("\n")),
        }
    }
}

/// Returns the number of the line that contains `byte_offset`, counted from 1.
pub fn find_line_number(text: &[u8], byte_offset: usize) -> usize {
    1 + text.iter().take(byte_offset).filter(|byte| **byte == b'\n').count()
}
