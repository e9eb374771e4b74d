//! libpq's password file, whose lines are `host:port:database:user:password`.

use std::{fs, mem, os::unix::fs::PermissionsExt, path::Path};

/// Like libpq, ignores a file that is missing, or that other users can access.
pub fn read_password_file(path: &Path) -> Option<String> {
    if fs::metadata(path).ok()?.permissions().mode() & 0o077 != 0 {
        let path = path.display();
        tracing::warn!(%path, "ignoring a password file that other users can access; set its mode to 0600");
        return None;
    }
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into())
}

/// Returns the password of the first line that matches `key`: a host, port, database and user.
pub fn find_password(file_text: &str, key: [&str; 4]) -> Option<String> {
    file_text.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
        let fields = split_fields(line);
        let is_match = fields.iter().zip(key).all(|(field, value)| field == "*" || field == value);
        fields.into_iter().nth(key.len()).filter(|_| is_match)
    })
}

/// A backslash escapes the next character.
fn split_fields(line: &str) -> Vec<String> {
    let (mut fields, mut field) = (Vec::new(), String::new());
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}
