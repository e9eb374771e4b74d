//! Reads a TOML file, with or without a byte order mark and with any line endings, and reports
//! every error with its line number.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, anyhow, ensure};
use hookproof_proto::limits::MIB;
use toml::de::DeTable;

use super::source::{SourceFile, find_line_number};
pub use super::{
    policy::read_policy,
    signing::read_signing,
    table::Table,
    value::{FromToml, Value},
};

const MAX_FILE_BYTES: usize = 16 * MIB;

/// Passes the file's root table to `read_root`, which must report an error before it returns
/// `None`. A key that `read_root` never requests is also an error.
pub fn read_file<T>(
    path: &Path,
    read_root: impl FnOnce(&mut Table<'_>) -> Option<T>,
) -> anyhow::Result<T> {
    parse_text(path, &read_text(path)?, read_root)
}

pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(
        bytes.len() <= MAX_FILE_BYTES,
        "{name} is over the limit of 16 MiB for this kind of file"
    );
    String::from_utf8(bytes).map_err(|error| {
        let line = find_line_number(error.as_bytes(), error.utf8_error().valid_up_to());
        anyhow!("{name}, line {line}: this is not UTF-8; save the file with the encoding UTF-8")
    })
}

/// Removes a byte order mark, and normalises line endings so that a multi-line string has the same
/// bytes on every system.
pub fn normalize_text(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

/// Parses `text` as the content of the file at `path`, and passes its root table to `read_root`.
pub fn parse_text<T>(
    path: &Path,
    text: &str,
    read_root: impl FnOnce(&mut Table<'_>) -> Option<T>,
) -> anyhow::Result<T> {
    let text = normalize_text(text);
    let source = SourceFile::new(path)?;
    let value = match DeTable::parse(&text) {
        Ok(root) => Table::read_entries(&source, String::new(), 0, root.get_ref(), read_root),
        Err(error) => {
            // The error's `Display` is not used, because it quotes a line that may hold a secret.
            let byte_offset = error.span().map_or(0, |span| span.start);
            let line_index = find_line_number(text.as_bytes(), byte_offset) - 1;
            let line = text.lines().nth(line_index).unwrap_or_default();
            let cause = diagnose_pasted_line(line).unwrap_or(error.message());
            source.record_error(byte_offset, format!("this is not TOML: {cause}"));
            None
        }
    };
    source.into_result(path, &text)?;
    value.with_context(|| format!("{} cannot be used", path.display()))
}

/// Detects characters that were pasted from a web page, which the parser's message does not name.
fn diagnose_pasted_line(line: &str) -> Option<&'static str> {
    let before_comment = line.split('#').next()?;
    if before_comment.contains('\u{a0}') {
        Some("the line has a non-breaking space; type a plain one")
    } else if before_comment.contains(['“', '”', '‘', '’']) {
        Some("the line has curly quotes; type straight ones")
    } else if before_comment.starts_with("```") {
        Some("remove the Markdown fence")
    } else {
        None
    }
}
