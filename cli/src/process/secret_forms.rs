//! The forms in which a program may print a secret.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD},
};
use url::form_urlencoded::byte_serialize;

/// A shorter encoding could occur by chance.
const MIN_ENCODED_BYTES: usize = 8;
/// A shorter form, such as `example`, could be part of an unrelated word.
pub const MIN_UNDELIMITED_BYTES: usize = 9;

pub struct SecretForm {
    /// Describes `text` without revealing it.
    pub encoding: &'static str,
    pub text: String,
}

pub fn list_secret_forms(secret: &str) -> Vec<SecretForm> {
    let secret = secret.trim();
    let key = ["whsec_", "whsk_"].iter().find_map(|prefix| secret.strip_prefix(prefix));
    let key = key.unwrap_or(secret);
    let mut encodings = Vec::new();
    let mut byte_strings = vec![secret.as_bytes().to_vec(), key.as_bytes().to_vec()];
    if let Ok(decoded) = STANDARD_NO_PAD.decode(key.trim_end_matches('='))
        && decoded.len() >= MIN_ENCODED_BYTES
    {
        encodings.push(("decoded", String::from_utf8_lossy(&decoded).into_owned()));
        // Python escapes a quote only if the bytes have both kinds.
        let escaped = decoded.escape_ascii().to_string().replace("\\\"", "\"");
        encodings.push(("decoded", escaped.replace("\\'", "'")));
        encodings.push(("decoded", escaped));
        byte_strings.push(decoded);
    }
    for bytes in &byte_strings {
        let hex: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let hex_forms = [hex.concat(), hex.concat().to_uppercase(), hex.join(" ")];
        encodings.extend(hex_forms.map(|text| ("in hex", text)));
        let decimal: Vec<_> = bytes.iter().map(u8::to_string).collect();
        encodings.extend([",", ", ", " "].map(|separator| ("as bytes", decimal.join(separator))));
        for engine in [STANDARD_NO_PAD, URL_SAFE_NO_PAD] {
            encodings.push(("in base64", engine.encode(bytes)));
            // Inside a longer value, such as `user:secret`, only whole groups of 3 bytes are fixed.
            for tail in (0..3).filter_map(|offset| bytes.get(offset..)) {
                if tail.len() >= MIN_UNDELIMITED_BYTES {
                    encodings.push(("in base64", engine.encode(&tail[..tail.len() / 3 * 3])));
                }
            }
        }
    }
    let percent_encoded: String = byte_serialize(key.as_bytes()).collect();
    let path_encoded = percent_encoded.replace('+', "%20");
    let percent_forms = [path_encoded.replace("%2F", "/"), path_encoded, percent_encoded];
    encodings.extend(percent_forms.map(|text| ("percent-encoded", text)));
    let json = serde_json::Value::from(key).to_string();
    let json = &json[1..json.len() - 1];
    encodings.extend([json.into(), json.replace('/', "\\/")].map(|text| ("JSON-escaped", text)));
    encodings.retain(|(_, text)| text.len() >= MIN_ENCODED_BYTES);

    let literals = [("as written", secret.to_owned()), ("without its prefix", key.to_owned())];
    let forms = literals.into_iter().chain(encodings).filter(|(_, text)| !text.is_empty());
    forms.map(|(encoding, text)| SecretForm { encoding, text }).collect()
}

/// Whether `output` contains `form`. A short form must be a whole word.
pub fn contains_form(output: &str, form: &str) -> bool {
    output.match_indices(form).any(|(index, _)| {
        form.len() >= MIN_UNDELIMITED_BYTES
            || !(output[..index].ends_with(char::is_alphanumeric)
                || output[index + form.len()..].starts_with(char::is_alphanumeric))
    })
}
