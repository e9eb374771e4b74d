//! A validated signature scheme, built from a provider's row or from a custom description.

use std::time::Duration;

use http::HeaderName;

use super::{
    key::generate_secret,
    mac::HashFunction,
    provider::{
        CUSTOM_SCHEME, DEFAULT_TOLERANCE, EventIdLocation, KeyFormat, Mechanism, PROVIDERS,
        Provider, SCHEMES, SdkQuirk,
    },
    template::{Template, Token},
};
use crate::{error::ValidationError, headers::parse_name, text::quote_text, v1};

const CONTENT_PLACEHOLDERS: &[&str] = &["id", "timestamp", "body"];

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Scheme {
    pub name: &'static str,
    pub mechanism: Mechanism,
    /// Unless `has_signature_header` is true, this is `signature`, and no such header is sent.
    pub signature_header: HeaderName,
    /// `None` where the timestamp is inside the signature header, or there is none.
    pub timestamp_header: Option<HeaderName>,
    pub id_header: Option<HeaderName>,
    /// The JSON pointer to the event id, for providers that keep it in the body.
    pub id_pointer: Option<&'static str>,
    pub tolerance: Duration,
    sdk_quirks: &'static [SdkQuirk],
    /// Headers without which the provider's SDK rejects a correct signature.
    pub companion_headers: &'static [(&'static str, &'static str)],
    pub(super) key_format: KeyFormat,
    pub(super) hash: HashFunction,
    pub(super) content: Template,
    /// The entries of the signature header.
    pub(super) entries: Vec<Template>,
    /// The separator of `entries`. A scheme that has one sends a signature for each secret.
    pub(super) separator: Option<char>,
}

impl Scheme {
    pub fn new(signing: &v1::Signing) -> Result<Self, ValidationError> {
        let name = signing.scheme.trim().to_ascii_lowercase().replace('_', "-");
        let name = if name.is_empty() { SCHEMES[0] } else { &name };
        if name == CUSTOM_SCHEME {
            let Some(custom) = &signing.custom else {
                return Err(ValidationError::new(
                    "custom",
                    "is required when scheme is \"custom\"",
                ));
            };
            return Self::from_description(custom).map_err(|error| error.nest_in("custom"));
        }
        let Some(provider) = PROVIDERS.iter().find(|provider| provider.name == name) else {
            let problem =
                format!("{} is not one of {}", quote_text(&signing.scheme), SCHEMES.join(", "));
            return Err(ValidationError::new("scheme", problem));
        };
        if signing.custom.is_some() {
            let problem = format!("needs scheme \"custom\", not {name:?}");
            return Err(ValidationError::new("custom", problem));
        }
        Ok(Self::from_provider(provider))
    }

    pub fn has_sdk_quirk(&self, quirk: SdkQuirk) -> bool {
        self.sdk_quirks.contains(&quirk)
    }

    pub fn signs_timestamp(&self) -> bool {
        self.content.has_token(&Token::Timestamp)
    }

    pub fn signs_id(&self) -> bool {
        self.content.has_token(&Token::Id) && self.mechanism != Mechanism::BodySignature
    }

    pub fn signs_body(&self) -> bool {
        self.content.has_token(&Token::Body)
    }

    pub fn has_signature_header(&self) -> bool {
        !matches!(self.mechanism, Mechanism::BodySignature | Mechanism::Unauthenticated)
    }

    pub fn needs_secret(&self) -> bool {
        self.mechanism != Mechanism::Unauthenticated
    }

    /// Returns a random secret that can sign in this scheme.
    pub fn generate_secret(&self) -> String {
        generate_secret(self.key_format)
    }

    /// Returns the JSON pointers of the body's values that signing changes on each attempt. The
    /// last two are those of a form.
    pub fn list_volatile_pointers(&self) -> &'static [&'static str] {
        match self.mechanism {
            Mechanism::BodySignature => &["/signature", "/timestamp", "/token"],
            _ => &[],
        }
    }

    /// Checks the id of a new event. Standard Webhooks forbids a full stop, because with one the
    /// signed `id.timestamp.body` could be split into another id, timestamp and body.
    pub fn validate_event_id(&self, event_id: &str) -> Result<(), ValidationError> {
        if self.key_format != KeyFormat::StandardWebhooks || !event_id.contains('.') {
            return Ok(());
        }
        let (event_id, name) = (quote_text(event_id), self.name);
        let problem = format!(
            "{event_id} has a \".\", which the {name} scheme does not allow in an id; use \"_\""
        );
        Err(ValidationError::new("event_id", problem))
    }

    /// Whether a request carries a signature for each secret, and not only for the newest.
    pub fn has_multiple_signatures(&self) -> bool {
        self.separator.is_some()
    }

    fn from_provider(provider: &Provider) -> Self {
        const VALID_ROW: &str = "each provider's row is valid";
        let (id_header, id_pointer) = match provider.event_id {
            EventIdLocation::Unspecified => (None, None),
            EventIdLocation::Header(name) => (Some(HeaderName::from_static(name)), None),
            EventIdLocation::JsonPointer(pointer) => (None, Some(pointer)),
        };
        let (separator, entries) = match provider.signature_format {
            "" => (None, Vec::new()),
            format => parse_entries(format).expect(VALID_ROW),
        };
        let key_format = provider.key_format;
        Self {
            name: provider.name,
            mechanism: provider.mechanism,
            signature_header: HeaderName::from_static(provider.signature_header),
            timestamp_header: provider.timestamp_header.map(HeaderName::from_static),
            id_header,
            id_pointer,
            tolerance: provider.tolerance,
            sdk_quirks: provider.sdk_quirks,
            companion_headers: provider.companion_headers,
            key_format,
            hash: match key_format {
                KeyFormat::RawSha1 => HashFunction::Sha1,
                _ => HashFunction::Sha256,
            },
            content: Template::parse(provider.signed_content, CONTENT_PLACEHOLDERS)
                .expect(VALID_ROW),
            entries,
            separator: if key_format == KeyFormat::StandardWebhooks {
                Some(' ')
            } else {
                separator
            },
        }
    }

    fn from_description(custom: &v1::CustomScheme) -> Result<Self, ValidationError> {
        let parse_optional_name =
            |field, name: &str| (!name.is_empty()).then(|| parse_name(field, name)).transpose();
        let (separator, entries) = parse_entries(&custom.signature_format)
            .map_err(|problem| ValidationError::new("signature_format", problem))?;
        let scheme = Self {
            name: CUSTOM_SCHEME,
            mechanism: Mechanism::HeaderSignature,
            signature_header: parse_name("signature_header", &custom.signature_header)?,
            timestamp_header: parse_optional_name("timestamp_header", &custom.timestamp_header)?,
            id_header: parse_optional_name("id_header", &custom.id_header)?,
            id_pointer: None,
            tolerance: DEFAULT_TOLERANCE,
            sdk_quirks: &[],
            companion_headers: &[],
            key_format: KeyFormat::Raw,
            hash: HashFunction::from_name(&custom.hash)
                .map_err(|problem| ValidationError::new("hash", problem))?,
            content: Template::parse(&custom.signed_content, CONTENT_PLACEHOLDERS)
                .map_err(|problem| ValidationError::new("signed_content", problem))?,
            entries,
            separator,
        };
        let sends_timestamp = scheme.timestamp_header.is_some()
            || scheme.entries.iter().any(|entry| entry.has_token(&Token::Timestamp));
        if !scheme.content.has_token(&Token::Body) {
            let content = quote_text(&custom.signed_content);
            Err(ValidationError::new(
                "signed_content",
                format!("{content} does not sign the {{body}}"),
            ))
        } else if scheme.signs_timestamp() && !sends_timestamp {
            Err(ValidationError::new(
                "timestamp_header",
                "is required unless signature_format has {timestamp}",
            ))
        } else if scheme.signs_id() && scheme.id_header.is_none() {
            Err(ValidationError::new("id_header", "is required when signed_content has {id}"))
        } else {
            Ok(scheme)
        }
    }
}

/// Splits a format such as `t={timestamp},v1={hex}` into its tagged entries.
fn parse_entries(format: &str) -> Result<(Option<char>, Vec<Template>), String> {
    let parse = |text| Template::parse(text, &["hex", "base64", "timestamp"]);
    let template = parse(format)?;
    let signature_count =
        template.0.iter().filter(|token| matches!(token, Token::Hex | Token::Base64)).count();
    let is_one_line = format == format.trim() && !format.contains(char::is_control);
    if signature_count != 1 || !template.is_unambiguous() || !is_one_line {
        return Err(format!(
            "{} must be one line with one {{hex}} or {{base64}}, and a separator after each placeholder",
            quote_text(format)
        ));
    }
    for separator in [',', ';', ' '] {
        let entries = format.split(separator).map(parse).collect::<Result<Vec<_>, _>>()?;
        // A parser can distinguish the entries only if each tag is a prefix of no other entry.
        let has_unique_tag = |(text, entry): (&str, &Template)| {
            let count_prefixed =
                |tag| format.split(separator).filter(|other| other.starts_with(tag)).count();
            text == text.trim() && entry.get_tag().is_some_and(|tag| count_prefixed(tag) == 1)
        };
        if entries.len() > 1 && format.split(separator).zip(&entries).all(has_unique_tag) {
            return Ok((Some(separator), entries));
        }
    }
    Ok((None, vec![template]))
}
