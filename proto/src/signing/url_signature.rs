//! Twilio's signed content: the URL, followed by the sorted fields of a form. Any other body is
//! covered by its hash, in a query parameter.

use std::collections::BTreeSet;

use http::HeaderMap;
use sha2::{Digest, Sha256};
use url::{Position, Url, form_urlencoded};

const BODY_HASH_PARAMETER: &str = "bodySHA256";

/// Returns the URL that the sender used for a received request. `target` is its path and query.
pub fn rebuild_url(scheme: &str, authority: &str, target: &str, headers: &HeaderMap) -> String {
    // A tunnel or a reverse proxy reports the original values. The first of a list is the client's.
    let get_forwarded = |name| headers.get(name)?.to_str().ok()?.split(',').next().map(str::trim);
    let scheme = get_forwarded("x-forwarded-proto").unwrap_or(scheme);
    let authority = get_forwarded("x-forwarded-host").unwrap_or(authority);
    format!("{scheme}://{authority}{target}")
}

/// Returns `url` with the hash of `body` as its last parameter, in place of any earlier hash.
pub(super) fn append_body_hash(url: &Url, body: &[u8]) -> Url {
    let hash_parameter = format!("{BODY_HASH_PARAMETER}={}", hex::encode(Sha256::digest(body)));
    let mut parameters: Vec<_> =
        url.query().into_iter().flat_map(|query| query.split('&')).collect();
    parameters.retain(|parameter| parameter.split('=').next() != Some(BODY_HASH_PARAMETER));
    parameters.push(&hash_parameter);
    let mut url = url.clone();
    url.set_query(Some(&parameters.join("&")));
    url
}

pub(super) fn build_content(url: &str, form: &[u8]) -> Vec<u8> {
    let fields: BTreeSet<_> = form_urlencoded::parse(form).collect();
    let mut content = url.to_owned();
    content.extend(fields.into_iter().flat_map(|(name, value)| [name, value]));
    content.into()
}

/// Lists each content that a valid signature may cover. As in Twilio's SDKs, the port of `url` is
/// optional. The list is empty if `url` has the hash of another body.
pub(super) fn list_valid_contents(url: &str, body: &[u8]) -> Vec<Vec<u8>> {
    let Ok(parsed) = Url::parse(url) else { return Vec::new() };
    let form = match parsed.query_pairs().find(|(name, _)| name == BODY_HASH_PARAMETER) {
        Some((_, hash)) if hash == hex::encode(Sha256::digest(body)) => &[],
        Some(_) => return Vec::new(),
        None => body,
    };
    let host = &parsed[..Position::AfterHost];
    let target = &parsed[Position::BeforePath..Position::AfterQuery];
    let port = parsed.port_or_known_default().unwrap_or_default();
    let urls =
        BTreeSet::from([url.into(), format!("{host}{target}"), format!("{host}:{port}{target}")]);
    urls.iter().map(|url| build_content(url, form)).collect()
}
