//! Reads the output that a user's program wrote to a file.

use std::{fs::File, io, os::unix::fs::FileExt};

use hookproof_proto::{masking, text::escape_controls};

use super::masker::SecretMasker;
use crate::output::indent_lines;

/// A message includes this many bytes from the end of each file.
const MAX_DISPLAYED_BYTES: usize = 2000;

/// Returns the end of `file` with every secret masked, including one that the limit splits.
fn read_masked_tail(file: &File, masker: &SecretMasker) -> FileTail {
    let max_bytes = MAX_DISPLAYED_BYTES + masker.get_max_length();
    let FileTail { text, is_truncated } = read_tail(file, max_bytes as u64).unwrap_or_default();
    let start = text.ceil_char_boundary(text.len().saturating_sub(MAX_DISPLAYED_BYTES));
    let start = masker.floor_secret_boundary(&text, start);
    FileTail { text: masker.mask_text(&text[start..]), is_truncated: is_truncated || start > 0 }
}

/// Formats the end of each of `files` as a clause that starts with " and printed".
pub fn format_tails(files: &[&File], secrets: &SecretMasker) -> String {
    let mut lines = Vec::new();
    for file in files {
        let tail = read_masked_tail(file, secrets);
        if tail.is_truncated {
            lines.push("…".to_owned());
        }
        // Removing a colour code can join the parts of a secret.
        let text = masking::mask_text(&secrets.mask_text(&remove_color_codes(&tail.text)));
        lines.extend(text.lines().map(|line| escape_controls(&line.replace('\t', "    "))));
    }
    let text = lines.join("\n");
    if text.is_empty() {
        return " and printed nothing".into();
    }
    format!(" and printed:\n{}", indent_lines(&text, 2))
}

/// Flask's server writes colour codes even to a file. Other control sequences remain.
fn remove_color_codes(text: &str) -> String {
    let mut parts = text.split("\x1b[");
    let mut plain_text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let command = part.trim_start_matches(|character| matches!(character, '0'..='9' | ';'));
        match command.strip_prefix('m') {
            Some(rest) => plain_text += rest,
            None => plain_text.extend(["\x1b[", part]),
        }
    }
    plain_text
}

#[derive(Default)]
pub struct FileTail {
    pub text: String,
    /// Whether the file has more bytes before `text`.
    pub is_truncated: bool,
}

pub fn read_tail(file: &File, max_bytes: u64) -> io::Result<FileTail> {
    let file_size = file.metadata()?.len();
    let mut bytes = vec![0; file_size.min(max_bytes) as usize];
    file.read_exact_at(&mut bytes, file_size.saturating_sub(max_bytes))?;
    let text = String::from_utf8_lossy(&bytes).into_owned();
    Ok(FileTail { text, is_truncated: file_size > max_bytes })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn credential_that_is_in_no_input_file_is_masked_but_an_error_is_not() {
        let mut file = tempfile::tempfile().unwrap();
        write!(file, "Authorization: Bearer MARKER\nKeyError: 'amount'").unwrap();
        let text = format_tails(&[&file], &SecretMasker::default());
        assert!(!text.contains("MARKER") && text.ends_with("KeyError: 'amount'"), "{text}");
    }

    #[test]
    fn secret_is_masked_at_every_offset_from_the_truncation_point() {
        let secrets = SecretMasker::default();
        secrets.add_secrets(&["whsec_ZZZZZZZZ".into()]);
        for padding in MAX_DISPLAYED_BYTES - 30..MAX_DISPLAYED_BYTES + 30 {
            let mut file = tempfile::tempfile().unwrap();
            write!(file, "é whsec_ZZZZZZZZ{} ZZZZZZZZ", ".".repeat(padding)).unwrap();
            let text = format_tails(&[&file], &secrets);
            assert!(!text.contains('Z') && text.ends_with(". ***"), "{text}");
        }
    }
}
