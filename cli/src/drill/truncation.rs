//! Limits the length of a value in a report.

/// Returns the first `max_chars` characters of `text`, and an ellipsis if it has more.
pub fn truncate_text(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}
