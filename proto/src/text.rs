//! Formats values for people, and parses the values that they write.

use crate::{
    limits::{KIB, MIB},
    v1,
};

const MAX_QUOTED_CHARS: usize = 100;

/// Quotes, escapes and truncates untrusted text, so that it is safe on one line of a log.
pub fn quote_text(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Escapes the control characters in untrusted text, so that it cannot forge lines of output.
pub fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Formats a count with its noun, as in "1 attempt" or "3 attempts".
pub fn format_count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// Parses a size such as `4096`, `64KiB`, `32 MiB` or `1gb`.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let lowercase = text.trim().to_ascii_lowercase();
    let (digits, unit) =
        lowercase.split_at(lowercase.find(char::is_alphabetic).unwrap_or(lowercase.len()));
    let factor = match unit {
        "" | "b" => Some(1),
        "kb" => Some(1000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        "k" | "kib" => Some(KIB),
        "m" | "mib" => Some(MIB),
        "g" | "gib" => Some(KIB * MIB),
        _ => None,
    };
    let size = factor
        .zip(digits.trim().parse::<usize>().ok())
        .and_then(|(factor, number)| factor.checked_mul(number));
    size.ok_or_else(|| format!("{} is not a size such as 4096, 64KiB or 32MiB", quote_text(text)))
}

macro_rules! impl_keywords {
    ($($name:ident => $prefix:literal),*) => {$(
        impl v1::$name {
            /// Returns the name in lower case without its prefix, as files and flags spell it.
            pub fn to_keyword(self) -> String {
                self.as_str_name()[$prefix.len()..].to_ascii_lowercase()
            }

            /// Parses the result of `to_keyword`, in any letter case and with `-` or `_`.
            pub fn from_keyword(keyword: &str) -> Option<Self> {
                let keyword = keyword.trim().to_ascii_uppercase().replace(['-', ' '], "_");
                Self::from_str_name(&format!("{}{keyword}", $prefix))
                    .filter(|value| *value != Self::Unspecified)
            }
        }
    )*};
}

impl_keywords!(
    State => "STATE_",
    DeadLetterReason => "DEAD_LETTER_REASON_",
    EventIdSource => "EVENT_ID_SOURCE_",
    Failure => "FAILURE_",
    Fault => "FAULT_",
    Jitter => "JITTER_",
    MaxAgeMode => "MAX_AGE_MODE_",
    RetryAfter => "RETRY_AFTER_",
    SignatureCheck => "SIGNATURE_CHECK_"
);
