//! Masks credentials in exports, reports and the live page.
//!
//! Any header name can carry a key, so a header's value is shown only if its name is known to be
//! harmless. Span attributes and messages have no fixed set of names, so they are searched instead.

use crate::signing::provider::{EventIdLocation, Mechanism, PROVIDERS};

pub const MASK: &str = "***";

/// In lower case. The headers of each signature scheme are taken from [`PROVIDERS`].
const HARMLESS_HEADERS: &[&str] = &[
    "accept",
    "accept-charset",
    "accept-encoding",
    "accept-language",
    "allow",
    "cache-control",
    "ce-id",
    "ce-specversion",
    "ce-time",
    "ce-type",
    "connection",
    "content-digest",
    "content-encoding",
    "content-language",
    "content-length",
    "content-type",
    "date",
    "expect",
    "host",
    "idempotency-key",
    "keep-alive",
    "retry-after",
    "server",
    "te",
    "traceparent",
    "transfer-encoding",
    "user-agent",
    "vary",
    "x-attempt",
    "x-correlation-id",
    "x-event-id",
    "x-event-type",
    "x-forwarded-proto",
    "x-github-event",
    "x-gitlab-event",
    "x-request-id",
    "x-slack-retry-num",
    "x-slack-retry-reason",
];

/// An attribute or a `name=value` pair is a credential if its name contains one of these.
const CREDENTIAL_NAME_PARTS: [&str; 11] = [
    "auth",
    "cookie",
    "credential",
    "jwt",
    "key",
    "pass",
    "pwd",
    "referer",
    "secret",
    "session",
    "token",
];

/// The prefixes of well-known keys and tokens, in lower case.
const CREDENTIAL_PREFIXES: [&str; 9] = [
    "ghp_",
    "github_pat_",
    "glpat-",
    "rk_live_",
    "sk_live_",
    "sk_test_",
    "whsec_",
    "xoxb-",
    "xoxp-",
];
/// A prefix with fewer characters after it is advice about a key, such as "strip whsec_".
const MIN_KEY_SUFFIX_BYTES: usize = 6;

/// In OpenTelemetry's conventions, a header's name follows one of these in an attribute's name.
const HEADER_ATTRIBUTE_MARKERS: [&str; 2] = [".header.", ".metadata."];

/// Returns `value` if `name` is a harmless header and `value` embeds no credential, or else
/// [`MASK`].
pub fn mask_header<'a>(name: &str, value: &'a str) -> &'a str {
    let is_harmless = is_harmless_header(&name.to_ascii_lowercase(), value);
    if is_harmless && mask_text(value) == value { value } else { MASK }
}

/// Masks the value of the span attribute `name`, or the credentials that it embeds.
pub fn mask_attribute(name: &str, value: &str) -> String {
    let name = name.to_ascii_lowercase();
    let header = HEADER_ATTRIBUTE_MARKERS.iter().find_map(|marker| name.split_once(marker));
    match header {
        Some((_, header_name)) => mask_header(&header_name.replace('_', "-"), value).into(),
        None if name == "url.query" => mask_query(value),
        None if is_credential_name(&name) => MASK.into(),
        None => mask_text(value),
    }
}

/// Masks every value in `query`, which has no leading `?`.
pub fn mask_query(query: &str) -> String {
    let mask_parameter = |parameter: &str| match parameter.split_once('=') {
        // In a bare base64 token, `=` is padding, and the text before it is not a name.
        Some((name, value)) if !value.trim_matches('=').is_empty() => format!("{name}={MASK}"),
        _ if parameter.is_empty() => String::new(),
        _ => MASK.into(),
    };
    query.split('&').map(mask_parameter).collect::<Vec<_>>().join("&")
}

/// Masks each word of `text` that may be a credential: a URL with user information or a query, a
/// JWT, a key such as `sk_live_…`, a pair such as `token=…` or `"token":"…"`, or the word after
/// `Bearer`, `Basic` or a label such as `x-api-key:`.
pub fn mask_text(text: &str) -> String {
    let mut masked = String::with_capacity(text.len());
    let mut expects_credential = false;
    let mut follows_authorization = false;
    for segment in text.split_inclusive(char::is_whitespace) {
        let word = segment.trim_end();
        if !word.is_empty() {
            let lowercase = word.to_ascii_lowercase();
            let is_masked = expects_credential || embeds_credential(&lowercase);
            masked.push_str(if is_masked { MASK } else { word });
            // `Authorization:` is followed by a scheme of any name, and then by the credential.
            expects_credential = follows_authorization
                || matches!(get_trailing_name(&lowercase), "basic" | "bearer")
                || lowercase.strip_suffix(':').is_some_and(ends_with_credential_name);
            follows_authorization = lowercase.ends_with("authorization:");
        }
        masked.push_str(&segment[word.len()..]);
    }
    masked
}

/// `name` is in lower case.
fn is_harmless_header(name: &str, value: &str) -> bool {
    HARMLESS_HEADERS.contains(&name)
        || PROVIDERS.iter().any(|provider| {
            // A signature is valid only for its own request. Some senders put a static secret in
            // a header of the same name, so the value must also start like a signature.
            let literal_prefix = provider.signature_format.split(['{', ',']).next();
            let is_signature = provider.signature_header == name
                && matches!(
                    provider.mechanism,
                    Mechanism::HeaderSignature | Mechanism::UrlSignature
                )
                && literal_prefix.is_some_and(|prefix| value.starts_with(prefix));
            is_signature
                || provider.timestamp_header == Some(name)
                || matches!(provider.event_id, EventIdLocation::Header(header) if header == name)
                || provider.companion_headers.iter().any(|(header, _)| *header == name)
        })
}

/// `name` is in lower case.
fn is_credential_name(name: &str) -> bool {
    CREDENTIAL_NAME_PARTS.iter().any(|part| name.contains(part))
        && !name.contains("idempotency")
        && name != "passed"
        // In a traceback, the word after `KeyError:` is the cause.
        && !name.ends_with("error")
}

/// `word` is in lower case, and has no whitespace.
fn embeds_credential(word: &str) -> bool {
    let has_user_information = word.rsplit_once('@').is_some_and(|(user, _)| user.contains(':'));
    // A `?` with only punctuation after it is a placeholder in SQL, or ends a sentence.
    let has_query =
        word.split_once('?').is_some_and(|(_, query)| query.contains(char::is_alphanumeric));
    // Trailing `=` characters are base64 padding, as in a signature.
    let has_credential_pair =
        word.trim_end_matches('=').rsplit('=').skip(1).any(ends_with_credential_name);
    let has_json_credential = word.rsplit("\":").skip(1).any(ends_with_credential_name);
    let is_separator = |character: char| !character.is_alphanumeric() && !"-_.".contains(character);
    let has_token = word.split(is_separator).any(is_known_token);
    has_user_information || has_query || has_credential_pair || has_json_credential || has_token
}

/// `text` is in lower case.
fn is_known_token(text: &str) -> bool {
    // A JWT has three parts, and `eyJ` is the start of a JSON object in base64.
    let is_jwt = text.starts_with("eyj") && text.matches('.').count() >= 2;
    let mut suffixes = CREDENTIAL_PREFIXES.iter().filter_map(|prefix| text.strip_prefix(prefix));
    is_jwt || suffixes.any(|suffix| suffix.len() >= MIN_KEY_SUFFIX_BYTES)
}

/// `text` is in lower case. A closing quote after the name is ignored.
fn ends_with_credential_name(text: &str) -> bool {
    is_credential_name(get_trailing_name(text.trim_end_matches(['"', '\''])))
}

/// Returns the letters, digits, `-` and `_` at the end of `text`.
fn get_trailing_name(text: &str) -> &str {
    let is_separator = |character: char| !character.is_alphanumeric() && !"-_".contains(character);
    text.rsplit(is_separator).next().unwrap_or_default()
}
