//! Quotes values for a POSIX shell.

use std::fmt::Write;

/// Returns one word that expands to `bytes`, which must have no NUL and no trailing newline.
pub fn quote_word(bytes: impl AsRef<[u8]>) -> String {
    let bytes = bytes.as_ref();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_./:".contains(byte);
    match str::from_utf8(bytes) {
        Ok(text) if !text.is_empty() && bytes.iter().all(is_plain) => text.into(),
        Ok(text) if can_paste(text) => format!("'{}'", text.replace('\'', r"'\''")),
        _ => {
            let mut word = String::from("\"$(printf '");
            for byte in bytes {
                write!(word, "\\{byte:03o}").expect("a String accepts writes");
            }
            word + "')\""
        }
    }
}

/// A terminal interprets control characters, and a clipboard can convert line endings.
pub fn can_paste(text: &str) -> bool {
    !text.contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn shell_expands_each_word_to_its_bytes() {
        let values: [&[u8]; _] =
            [b"", b"plain", b"it's $HOME `id` \\ \"!*\"", "é 🎉".as_bytes(), b"a\r\n\tb%s\xe9"];
        for value in values {
            let script = format!("printf %s {}", quote_word(value));
            let output = Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, value, "{script}");
        }
    }
}
