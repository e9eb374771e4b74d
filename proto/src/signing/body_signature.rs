//! Mailgun's signature, which is three fields of the body: an object `signature` in JSON, or
//! top-level fields of a form.

use serde_json::{Value, json};
use url::form_urlencoded;

use super::provider::SIGNATURE_FIELD;

const FIELD_NAMES: [&str; 3] = ["timestamp", "token", SIGNATURE_FIELD];

pub(super) struct BodySignature {
    pub timestamp: String,
    pub token: String,
    pub signature: String,
}

/// Whether `body` starts like a JSON object. It need not be valid.
pub(super) fn is_json_object(body: &[u8]) -> bool {
    body.trim_ascii_start().starts_with(b"{")
}

impl BodySignature {
    /// Returns `None` unless `body` has all three fields.
    pub fn from_body(body: &[u8]) -> Option<Self> {
        let [timestamp, token, signature] = if is_json_object(body) {
            let document: Value = serde_json::from_slice(body).ok()?;
            FIELD_NAMES.map(|name| match &document[SIGNATURE_FIELD][name] {
                Value::Number(number) => Some(number.to_string()),
                value => value.as_str().map(String::from),
            })
        } else {
            FIELD_NAMES.map(|name| {
                let field = form_urlencoded::parse(body).find(|(key, _)| key == name);
                field.map(|(_, value)| value.into_owned())
            })
        };
        Some(Self { timestamp: timestamp?, token: token?, signature: signature? })
    }

    /// Returns `body`, a JSON object or a form, with this signature first. The other bytes do not
    /// change, unless a JSON body already has a signature, which is replaced.
    pub fn embed_in_body(&self, body: &[u8]) -> Vec<u8> {
        let Self { timestamp, token, signature } = self;
        if !is_json_object(body) {
            let fields = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(FIELD_NAMES.into_iter().zip([timestamp, token, signature]))
                .finish();
            let other_fields = body.split(|byte| *byte == b'&').filter(|field| {
                form_urlencoded::parse(field).any(|(name, _)| !FIELD_NAMES.contains(&&*name))
            });
            return [fields.as_bytes()]
                .into_iter()
                .chain(other_fields)
                .collect::<Vec<_>>()
                .join(&b'&');
        }
        let object = json!({ "timestamp": timestamp, "token": token, "signature": signature });
        if let Ok(mut document) = serde_json::from_slice::<Value>(body)
            && let Some(existing) = document.get_mut(SIGNATURE_FIELD)
        {
            *existing = object;
            return document.to_string().into();
        }
        let (opening, members) = body.split_at(body.len() - body.trim_ascii_start().len() + 1);
        let separator = if members.trim_ascii_start().starts_with(b"}") { "" } else { "," };
        [opening, format!("\"{SIGNATURE_FIELD}\":{object}{separator}").as_bytes(), members].concat()
    }
}
