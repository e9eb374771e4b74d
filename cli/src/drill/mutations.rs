//! Builds bodies, secrets and signatures that are invalid or unusual in exactly one way.

use hookproof_proto::signing::Scheme;

/// JSON string content with characters of two, three and four bytes, a combining accent, and
/// escapes that a serialiser would write differently.
pub const UNICODE_SAMPLE: &str = "é ☃ 😀 e\u{301} \\u00e9 \\ud83d\\ude00 \\/ <&>";

/// A form value that encodes each of its characters in two ways, so that no encoder reproduces it.
pub const FORM_SAMPLE: &str = "a+b%20c*%2A~%7E%C3%A9%c3%a9";

const MAX_SPLIT_COUNT: usize = 6;

/// Returns offsets inside the last multi-byte characters of `body`, or else its middle.
pub fn select_split_offsets(body: &[u8]) -> Vec<u32> {
    let continuations = (0..).zip(body).filter(|(_, byte)| matches!(byte, 0x80..0xc0));
    let offsets: Vec<u32> = continuations.map(|(offset, _)| offset).collect();
    match offsets.len() {
        0 => vec![(body.len() / 2) as u32],
        count => offsets[count.saturating_sub(MAX_SPLIT_COUNT)..].into(),
    }
}

/// Changes the first byte of `event_id` in `body`, or else the last digit. If `body` has
/// neither, appends a space.
pub fn change_one_byte(body: &[u8], event_id: &str) -> Vec<u8> {
    let id_offset = body.windows(event_id.len()).position(|window| window == event_id.as_bytes());
    let mut changed = body.to_vec();
    match id_offset.or_else(|| body.iter().rposition(u8::is_ascii_digit)) {
        Some(offset) => changed[offset] = if body[offset] == b'1' { b'2' } else { b'1' },
        None => changed.push(b' '),
    }
    changed
}

/// Returns equivalent JSON, with whitespace that no serialiser writes.
pub fn insert_unusual_whitespace(json: &[u8]) -> Vec<u8> {
    let mut output = b" \t".to_vec();
    let mut is_in_string = false;
    let mut is_escaped = false;
    for &byte in json {
        match byte {
            b':' if !is_in_string => output.extend(b" :\t"),
            b',' if !is_in_string => output.extend(b"  ,\r\n"),
            _ => output.push(byte),
        }
        if byte == b'"' && !is_escaped {
            is_in_string = !is_in_string;
        }
        is_escaped = is_in_string && byte == b'\\' && !is_escaped;
    }
    output.extend(b" \r\n");
    output
}

/// Appends a string field that has `raw_text` verbatim to the object `json`, or to the last
/// element of a batch of objects. Returns `None` for other JSON.
pub fn append_field(json: &[u8], raw_text: &str) -> Option<Vec<u8>> {
    if let Some(elements) = json.trim_ascii_end().strip_suffix(b"]") {
        return Some([&append_field(elements, raw_text)?[..], b"]"].concat());
    }
    let unclosed = json.trim_ascii_end().strip_suffix(b"}")?.trim_ascii_end();
    let separator = if unclosed.ends_with(b"{") { "" } else { "," };
    Some([unclosed, format!(r#"{separator}"hookproof_note":"{raw_text}"}}"#).as_bytes()].concat())
}

/// Returns invalid JSON that lacks its closing bracket.
pub fn truncate_json(json: &[u8]) -> Vec<u8> {
    match json.trim_ascii_end() {
        [unclosed @ .., b'}' | b']'] => unclosed.to_vec(),
        scalar => [b"{", scalar].concat(),
    }
}

/// Generates a random secret with the key type of `real_secret`.
pub fn generate_unknown_secret(scheme: &Scheme, real_secret: &str) -> String {
    let secret = scheme.generate_secret();
    match (real_secret.split_once(':'), secret.split_once(':')) {
        // The real user name exposes a receiver that does not compare the password.
        (Some((user, _)), Some((_, password))) => format!("{user}:{password}"),
        _ if real_secret.starts_with("whsk_") => secret.replacen("whsec_", "whsk_", 1),
        _ => secret,
    }
}

/// Returns malformed variants of the valid signature `header`, each with its description.
pub fn build_malformed_signatures(header: &str) -> [(&'static str, String); 5] {
    // The digest is the longest sequence of hex or base64 characters.
    let is_separator =
        |character: char| !character.is_ascii_alphanumeric() && !"+/".contains(character);
    let digest = header.split(is_separator).max_by_key(|part| part.len()).unwrap_or(header);
    let (prefix, suffix) = header.split_once(digest).unwrap_or_default();
    let suffix = suffix.trim_start_matches('=');
    let replace_digest = |replacement: &str| format!("{prefix}{replacement}{suffix}");
    // A multiple of four characters still decodes, as hex and as base64.
    let half_length = digest.len() / 8 * 4;
    [
        ("half its signature", replace_digest(&digest[..half_length])),
        ("no digest in its signature", replace_digest("")),
        ("a signature that cannot be decoded", replace_digest(&"!".repeat(digest.len()))),
        ("a signature in no known format", "not-a-signature".into()),
        ("an empty signature header", String::new()),
    ]
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::{Value, from_slice, json};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_mutation_preserves_or_changes_the_json_value_as_specified(key in r#"[a:,"\\{}]{0,6}"#, text in r#"[é1:,"\\{}]{0,8}"#) {
            let value = json!({ key: text, "list": [1, {}] });
            let body = value.to_string().into_bytes();
            prop_assert_eq!(&from_slice::<Value>(&insert_unusual_whitespace(&body))?, &value);
            prop_assert!(from_slice::<Value>(&truncate_json(&body)).is_err());
            prop_assert_ne!(&from_slice::<Value>(&change_one_byte(&body, "absent"))?, &value);
            let mut extended: Value = from_slice(&append_field(&body, UNICODE_SAMPLE).unwrap())?;
            prop_assert!(extended.as_object_mut().unwrap().shift_remove("hookproof_note").is_some());
            prop_assert_eq!(extended, value);
        }
    }

    #[test]
    fn a_batch_gets_the_field_in_its_last_event() {
        assert_eq!(append_field(b"[{},{}]\r\n", "a").unwrap(), br#"[{},{"hookproof_note":"a"}]"#);
        assert_eq!(append_field(b"[1]", "a"), None);
    }

    #[test]
    fn a_body_is_split_inside_its_characters_or_else_in_the_middle() {
        assert_eq!(select_split_offsets("aé☃".as_bytes()), [2, 4, 5]);
        assert_eq!(select_split_offsets(b"a=bc"), [2]);
    }

    #[test]
    fn only_the_digest_of_a_signature_is_changed() {
        let build_variants =
            |header: String| build_malformed_signatures(&header).map(|(_, value)| value);
        let [half, none, ..] = build_variants(format!("t=1700000000,v1={}", "ab".repeat(32)));
        assert_eq!(half, format!("t=1700000000,v1={}", "ab".repeat(16)));
        assert_eq!(none, "t=1700000000,v1=");
        let [half, ..] = build_variants(format!("v1,{}=", "A".repeat(43)));
        assert_eq!(half, format!("v1,{}", "A".repeat(20)));
    }
}
