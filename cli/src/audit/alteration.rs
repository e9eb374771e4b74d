//! The non-ASCII text and the query that each event has, and how a sender can alter them.
//!
//! Neither has ASCII white space, a quote, `&`, a backslash or a bracket, so a trigger can pass
//! them through a shell, and curl finds no glob in the URL.

use hookproof_proto::{text::quote_text, v1};
use percent_encoding::percent_decode;
use serde_json::{Deserializer, Value};
use url::form_urlencoded;

/// Characters of two, three and four bytes, and U+2028, which ends a line in JavaScript.
const UNICODE_TEXT: &str = "é日😀\u{2028}";
/// These ASCII markers locate [`UNICODE_TEXT`] in a body, whatever happened to it.
const START_MARKER: &str = "unicode-start.";
const END_MARKER: &str = ".unicode-end";
/// Decoding it or encoding it once more changes its value.
pub const QUERY: &str = "hookproof=a%2Bb%26c%20%C3%A9%2Fd";

pub fn build_payload_text() -> String {
    format!("{START_MARKER}{UNICODE_TEXT}{END_MARKER}")
}

/// Describes how the body of `request` was damaged. A body without the payload's text passes, and
/// so does one that escapes the text.
pub fn find_body_damage(request: &v1::ReceivedAttempt) -> Option<String> {
    let is_compressed = request.headers.iter().any(|header| header.name == "content-encoding");
    if request.body.len() as u64 != request.body_size || is_compressed {
        return None;
    }
    let body = String::from_utf8_lossy(&request.body);
    let (_, tail) = body.split_once(START_MARKER)?;
    let text = tail.split_once(END_MARKER).map(|(text, _)| text);
    let json_error = Deserializer::from_str(&body).into_iter::<Value>().find_map(Result::err);
    // A sender may shorten a value on purpose, but its JSON is then still valid.
    if json_error.is_some_and(|error| error.is_eof() || text.is_none()) {
        return Some(
            "the body arrived cut short: its payload has non-ASCII text, so Content-Length must \
             count bytes, not characters"
                .into(),
        );
    }
    let received = unescape_text(text?)?;
    (received != UNICODE_TEXT).then(|| {
        format!(
            "the body arrived mis-encoded: the payload's {} became {}; encode it once, as UTF-8",
            quote_text(UNICODE_TEXT),
            quote_text(&received)
        )
    })
}

/// Reverses percent-encoding and JSON escapes of any depth. Returns `None` for any other escape,
/// such as an XML entity.
fn unescape_text(text: &str) -> Option<String> {
    let mut characters: Vec<_> =
        percent_decode(text.as_bytes()).decode_utf8_lossy().chars().collect();
    characters.dedup_by(|next, previous| *next == '\\' && *previous == '\\');
    let literal = format!("\"{}\"", String::from_iter(characters));
    let unescaped: String = serde_json::from_str(&literal).ok()?;
    (!unescaped.contains(['&', '%', '='])).then_some(unescaped)
}

/// Describes how `target`, the path and query of a request, lost [`QUERY`]. A trigger may append
/// to the query. A path that does not end in `path_suffix` shows that the sender treats the URL as
/// a base, whose query it need not keep.
pub fn find_query_damage(target: &str, path_suffix: &str) -> Option<String> {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    if !path.ends_with(path_suffix) {
        return None;
    }
    let (name, expected) = form_urlencoded::parse(QUERY.as_bytes()).next()?;
    let mut parameters = form_urlencoded::parse(query.as_bytes());
    if parameters.any(|(key, value)| key == name && value.starts_with(&*expected)) {
        None
    } else if query.contains(&*name) {
        Some(format!(
            "the query of HOOKPROOF_URL was re-encoded: {QUERY:?} arrived as {}; send the URL as it is",
            quote_text(query)
        ))
    } else {
        Some(format!(
            "the query of HOOKPROOF_URL was dropped: {QUERY:?} did not arrive; send the query with the path"
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn find_damage(body: impl Into<Vec<u8>>) -> Option<String> {
        let body = body.into();
        let body_size = body.len() as u64;
        find_body_damage(&v1::ReceivedAttempt {
            body: body.into(),
            body_size,
            ..Default::default()
        })
    }

    fn build_body(text: &str) -> String {
        format!(r#"{{"note":"{START_MARKER}{text}{END_MARKER}"}}"#)
    }

    #[test]
    fn escaped_or_ignored_payload_is_undamaged() {
        let escaped = build_body(r"\u00e9\u65E5\ud83d\ude00\u2028");
        for body in [
            build_body(UNICODE_TEXT),
            json!({ "message": escaped }).to_string(),
            form_urlencoded::Serializer::new(String::new()).append_pair("p", &escaped).finish(),
            form_urlencoded::byte_serialize(build_body(UNICODE_TEXT).as_bytes()).collect(),
            format!("{escaped}\n{escaped}\n"),
            format!("<a>{START_MARKER}&#233;&#26085;&#128512;&#8232;{END_MARKER}</a>"),
            format!(r#"{{"summary":"{START_MARKER}é..."}}"#),
            "{".into(),
            String::new(),
        ] {
            assert_eq!(find_damage(body.clone()), None, "{body}");
        }
    }

    #[test]
    fn every_truncation_within_or_after_the_text_is_reported() {
        let body = build_body(UNICODE_TEXT);
        for length in body.find('é').unwrap()..body.len() {
            assert!(find_damage(&body.as_bytes()[..length]).unwrap().contains("cut short"));
        }
    }

    #[test]
    fn lossy_or_repeated_encoding_is_reported() {
        let encoded_twice: String = UNICODE_TEXT.bytes().map(char::from).collect();
        for text in [&encoded_twice, "????", "", r"\u00e9\u65e5\ufffd\u2028"] {
            assert!(find_damage(build_body(text)).unwrap().contains("mis-encoded"), "{text}");
        }
        let latin1: Vec<_> = build_body("é???").chars().map(|character| character as u8).collect();
        assert!(find_damage(latin1).unwrap().contains("mis-encoded"));
    }

    #[test]
    fn query_is_damaged_only_if_its_value_changes() {
        let find_damage = |target: &str| find_query_damage(target, "/a-1");
        for target in [
            &format!("/inbox/a-1?{QUERY}"),
            &format!("/inbox/a-1?{QUERY}/hooks?token=1"),
            "/inbox/a-1?token=1&hookproof=a%2bb%26c+%c3%a9/d",
            "/inbox/a-1/v1/traces",
        ] {
            assert_eq!(find_damage(target), None, "{target}");
        }
        for (target, expected) in [
            ("/inbox/a-1", "dropped"),
            ("/inbox/a-1?token=1", "dropped"),
            ("/inbox/a-1?hookproof=a+b&c%20%C3%A9/d", "re-encoded"),
            (&format!("/inbox/a-1?{}", QUERY.replace('%', "%25")), "re-encoded"),
        ] {
            assert!(find_damage(target).unwrap().contains(expected), "{target}");
        }
    }
}
