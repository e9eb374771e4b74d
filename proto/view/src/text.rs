//! Untrusted text for display, with each invisible character made visible.

use std::fmt::Write;

use maud::{Markup, html};

enum Segment {
    Visible(String),
    /// The escape sequences of adjacent invisible characters and invalid bytes.
    Escaped(String),
    Newline,
    Tab,
}

/// Truncates `text` to `max_chars`, and escapes the invisible characters other than space, newline
/// and tab.
pub fn escape_for_display(text: &str, max_chars: usize) -> String {
    let mut escaped = String::new();
    let mut characters = text.chars();
    for character in characters.by_ref().take(max_chars) {
        if is_invisible(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    if characters.next().is_some() {
        escaped.push('…');
    }
    escaped
}

/// Renders all of `bytes`. An escape sequence is highlighted, which distinguishes it from the same
/// characters in the text, and the stylesheet marks each newline and tab.
pub fn render_exact_text(bytes: &[u8]) -> Markup {
    let visible_length = bytes.iter().rposition(|byte| *byte != b' ').map_or(0, |index| index + 1);
    let trailing_spaces = " ".repeat(bytes.len() - visible_length);
    html! {
        @for segment in split_segments(&bytes[..visible_length]) {
            @match segment {
                Segment::Visible(text) => (text),
                Segment::Escaped(text) => mark { (text) },
                Segment::Newline => { i .newline {} "\n" }
                Segment::Tab => i .tab { "\t" },
            }
        }
        @if !trailing_spaces.is_empty() { mark { (trailing_spaces) } }
    }
}

fn split_segments(bytes: &[u8]) -> Vec<Segment> {
    let mut segments = Vec::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match (character, segments.last_mut()) {
                ('\n', _) => segments.push(Segment::Newline),
                ('\t', _) => segments.push(Segment::Tab),
                _ if is_invisible(character) => {
                    append_escape(&mut segments, character.escape_default());
                }
                (_, Some(Segment::Visible(text))) => text.push(character),
                _ => segments.push(Segment::Visible(character.into())),
            }
        }
        for byte in chunk.invalid() {
            append_escape(&mut segments, format_args!("\\x{byte:02x}"));
        }
    }
    segments
}

fn append_escape(segments: &mut Vec<Segment>, escape: impl std::fmt::Display) {
    match segments.last_mut() {
        Some(Segment::Escaped(text)) => write!(text, "{escape}").expect("a String accepts writes"),
        _ => segments.push(Segment::Escaped(escape.to_string())),
    }
}

/// Covers control characters, unusual spaces, and characters that are drawn as nothing. The two
/// variation selectors that follow ordinary emoji are not included.
fn is_invisible(character: char) -> bool {
    match character {
        ' ' | '\n' | '\t' => false,
        '\u{ad}'
        | '\u{34f}'
        | '\u{61c}'
        | '\u{115f}'
        | '\u{1160}'
        | '\u{2800}'
        | '\u{3164}'
        | '\u{feff}'
        | '\u{ffa0}'
        | '\u{180b}'..='\u{180f}'
        | '\u{200b}'..='\u{200f}'
        | '\u{202a}'..='\u{202e}'
        | '\u{2060}'..='\u{206f}'
        | '\u{fe00}'..='\u{fe0d}'
        | '\u{fff0}'..='\u{fffb}'
        | '\u{e0000}'..='\u{e0fff}' => true,
        _ => character.is_control() || character.is_whitespace(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invisible_characters_are_escaped_and_scripts_are_not() {
        assert_eq!(
            escape_for_display("a\u{a0}\u{200b}\u{202e}\u{feff}\u{3164}\r", 100),
            r"a\u{a0}\u{200b}\u{202e}\u{feff}\u{3164}\r"
        );
        let visible = "é e\u{301} हिन्दी 日本語 🎉 \"\\'";
        assert_eq!(escape_for_display(visible, 100), visible);
    }

    #[test]
    fn escapes_differ_from_the_same_characters_in_the_text() {
        assert_eq!(
            render_exact_text(b"<\\r\r\ncaf\xe9\0 ").into_string(),
            "&lt;\\r<mark>\\r</mark><i class=\"newline\"></i>\ncaf<mark>\\xe9\\u{0}</mark><mark> </mark>"
        );
    }
}
