//! One SQL statement or outbound call, and the text that identifies it across requests.

use std::ops::Range;

use bytes::Bytes;

use super::object_ids::ObjectIds;

/// These begin the statements that drivers and pools send by themselves.
const HOUSEKEEPING_PREFIXES: [&str; 12] = [
    "begin",
    "start",
    "commit",
    "end",
    "rollback",
    "set ",
    "show",
    "reset",
    "discard",
    "deallocate",
    "select ?",
    "select set_config",
];

#[derive(Debug)]
pub struct Statement {
    /// The SQL, or the method and path of an outbound call.
    pub text: String,
    /// `text` without its values, which some drivers put into the SQL.
    pub key: String,
    /// `None` is NULL. The parameters of a call are its idempotency key and its body.
    pub parameters: Vec<Option<Bytes>>,
    pub is_call: bool,
}

impl Statement {
    pub fn new(text: String, parameters: Vec<Option<Bytes>>) -> Self {
        let without_literals = replace_literals(&text, |_| "?".into());
        // Generated names, such as those of savepoints, differ in their digits.
        let words = without_literals.split_whitespace().map(|word| {
            let has_digit =
                |text: &str| text.contains(|character: char| character.is_ascii_digit());
            let parts = word.split_inclusive(|character: char| !character.is_alphanumeric());
            parts.map(|part| if has_digit(part) { "?" } else { part }).collect::<String>()
        });
        let key = words.collect::<Vec<_>>().join(" ").to_lowercase();
        Self { text, key, parameters, is_call: false }
    }

    pub fn mentions_object(&self, ids: &ObjectIds) -> bool {
        ids.occurs_in(self.text.as_bytes())
            || self.parameters.iter().flatten().any(|value| ids.occurs_in(value))
    }

    /// Whether it says nothing about which work its connection is doing.
    pub fn is_housekeeping(&self) -> bool {
        self.key.trim_matches([';', ' ']).is_empty()
            || self.key.contains("pg_catalog")
            || HOUSEKEEPING_PREFIXES.iter().any(|prefix| self.key.starts_with(prefix))
    }

    pub fn is_write(&self) -> bool {
        let is_keyword = |word| matches!(word, "insert" | "update" | "delete" | "merge" | "call");
        let text = self.key.replace("for update", "").replace("key update", "");
        self.is_call || text.split([' ', '(']).any(is_keyword)
    }
}

/// Replaces each string and number in `sql`. `replace` receives the text without its quotes.
pub fn replace_literals(sql: &str, mut replace: impl FnMut(&str) -> String) -> String {
    let (mut result, mut position) = (String::new(), 0);
    while let Some((literal, content)) = find_literal(sql, position) {
        result += &sql[position..literal.start];
        result += &replace(&sql[content]);
        position = literal.end;
    }
    result + &sql[position..]
}

/// Returns the range of the first literal from `index` on, and that of its content. A string with
/// no end lasts to the end of `sql`.
fn find_literal(sql: &str, mut index: usize) -> Option<(Range<usize>, Range<usize>)> {
    let bytes = sql.as_bytes();
    let is_word_byte =
        |byte: &u8| byte.is_ascii_alphanumeric() || b"_$".contains(byte) || *byte > 127;
    let find_end = |start: usize, delimiter: &str| {
        sql[start..].find(delimiter).map_or(sql.len(), |offset| start + offset)
    };
    while index < bytes.len() {
        let start = index;
        let word_end = start + bytes[start..].iter().take_while(|byte| is_word_byte(byte)).count();
        let word = &sql[start..word_end];
        let has_escapes = word.eq_ignore_ascii_case("e") && bytes.get(word_end) == Some(&b'\'');
        if bytes[start] == b'\'' || has_escapes {
            let mut end = word_end + 1;
            while end < bytes.len() && (bytes[end] != b'\'' || bytes.get(end + 1) == Some(&b'\'')) {
                end +=
                    if bytes[end] == b'\'' || (has_escapes && bytes[end] == b'\\') { 2 } else { 1 };
            }
            return Some((start..(end + 1).min(sql.len()), word_end + 1..end.min(sql.len())));
        } else if bytes[start].is_ascii_digit() {
            return Some((start..word_end, start..word_end));
        } else if let Some(tag_length) = word.strip_prefix('$').and_then(|rest| rest.find('$')) {
            let tag = &word[..tag_length + 2];
            let end = find_end(start + tag.len(), tag);
            return Some((start..(end + tag.len()).min(sql.len()), start + tag.len()..end));
        }
        index = match &bytes[start..] {
            [b'"', ..] => find_end(start + 1, "\"") + 1,
            [b'-', b'-', ..] => find_end(start, "\n"),
            [b'/', b'*', ..] => find_end(start, "*/"),
            _ => word_end.max(start + 1),
        };
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_literal_is_replaced() {
        for (sql, expected) in [
            ("VALUES ('it''s', 12, $1, t1.a)", "VALUES (<it''s>, <12>, $1, t1.a)"),
            (r"a = E'x\'y' AND b = 'z\'", r"a = <x\'y> AND b = <z\>"),
            ("$$a'b$$ || $tag$ $$ $tag$", "<a'b> || < $$ >"),
            ("\"it's\" -- it's\n= 'é' /* it's */", "\"it's\" -- it's\n= <é> /* it's */"),
            ("'no end", "<no end>"),
        ] {
            assert_eq!(replace_literals(sql, |text| format!("<{text}>")), expected);
        }
    }

    #[test]
    fn key_is_independent_of_values_and_generated_names() {
        let get_key = |sql: &str| Statement::new(sql.into(), Vec::new()).key;
        assert_eq!(
            get_key("UPDATE t SET a = 'x',\n b = 1"),
            get_key("update t set a = 'y', b = 22")
        );
        assert_eq!(get_key("SAVEPOINT \"s140_x1\""), get_key("SAVEPOINT \"s97_x12\""));
        assert_ne!(get_key("UPDATE t SET a = 1"), get_key("UPDATE t SET b = 1"));
    }

    #[test]
    fn arbitrary_text_has_a_key() {
        let mut random = fastrand::Rng::with_seed(1);
        let pieces = ["'", "\"", "$", "e", "\\", "é", "1", "--", "/*", "*/", " ", "\n"];
        for _ in 0..20_000 {
            let sql: String =
                (0..random.usize(..8)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            assert!(Statement::new(sql.clone(), Vec::new()).key.len() <= sql.len(), "{sql}");
        }
    }
}
