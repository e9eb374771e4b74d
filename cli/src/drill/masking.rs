//! Finds the secrets of a drill file, and removes them from what a report shows.

use hookproof_proto::{signing::Mechanism, text::escape_controls, v1};
use url::Url;

use super::file::{Drill, ProbeSource};
use crate::process::masker::SecretMasker;

const MAX_EXCERPT_CHARS: usize = 300;
/// A request header whose name contains one of these has a secret value.
const SECRET_HEADER_WORDS: [&str; 5] = ["auth", "token", "secret", "key", "cookie"];
/// Shorter header values, such as `1`, are no secrets and occur in ordinary text.
const MIN_HEADER_SECRET_BYTES: usize = 4;
/// The same for parts of a URL, such as `v1`.
const MIN_URL_SECRET_BYTES: usize = 8;

/// Adds to `drill.masker`, which has the signing secrets, the other secrets that requests carry.
pub fn register_secrets(drill: &Drill) {
    let case_requests = drill.cases.iter().flat_map(|case| &case.requests);
    let mut secrets: Vec<String> =
        case_requests.clone().filter_map(|request| request.overrides.secret.clone()).collect();
    if matches!(drill.signer.scheme.mechanism, Mechanism::Credential { .. }) {
        for secret in drill.signing.secrets.iter().chain(&drill.retired_secrets) {
            for credential in [secret, truncate_credential(secret)] {
                secrets.push(credential.into());
                secrets.extend(credential.split_once(':').map(|(_, password)| password.into()));
            }
        }
    }

    let contents = drill.events.iter().map(|event| &event.content);
    let contents = contents.chain(case_requests.map(|request| &request.content));
    let mut headers: Vec<_> = contents.flat_map(|content| &content.headers).collect();
    let mut urls = vec![drill.get_sample_url()];
    if let Some(ProbeSource::Url { url, headers: probe_headers }) = &drill.probe {
        headers.extend(probe_headers);
        urls.extend(url.render_sample().parse::<Url>());
    }
    for (name, value) in headers {
        if SECRET_HEADER_WORDS.iter().any(|word| name.to_ascii_lowercase().contains(word))
            // The last word omits a prefix such as `Bearer`.
            && let Some(word) = value.render_sample().rsplit(' ').next()
            && word.len() >= MIN_HEADER_SECRET_BYTES
            && !value.has_event_id()
        {
            secrets.push(word.into());
        }
    }
    for url in &urls {
        let parts = url.query_pairs().map(|(_, value)| value.into_owned());
        let parts = parts.chain(url.query().into_iter().chain(url.password()).map(String::from));
        secrets.extend(parts.filter(|part| part.len() >= MIN_URL_SECRET_BYTES));
    }
    drill.masker.add_secrets(&secrets);
    if urls[0].path().len() >= MIN_URL_SECRET_BYTES {
        drill.masker.add_url_path(urls[0].path());
    }
    // A receiver can echo one segment, or the path with another value for a placeholder.
    for segment in urls[0].path().split('/').filter(|segment| may_be_token(segment)) {
        drill.masker.add_url_path(segment);
    }
}

/// A segment in lower-case letters alone, such as `webhooks`, occurs in ordinary text.
fn may_be_token(segment: &str) -> bool {
    segment.len() >= MIN_URL_SECRET_BYTES
        && segment
            .contains(|character: char| character.is_ascii_digit() || character.is_uppercase())
}

/// Returns `secret` without its last character, as `malformed-signature` sends it.
pub fn truncate_credential(secret: &str) -> &str {
    let mut characters = secret.trim().chars();
    characters.next_back();
    characters.as_str()
}

/// Formats the status, the target of a redirect and the start of the body on one line. Returns
/// `None` if `reply` has only a status, which the steps of a finding show.
pub fn format_excerpt(masker: &SecretMasker, reply: &v1::Reply) -> Option<String> {
    let location = reply.headers.iter().find(|header| header.name == "location");
    // The query of a redirect to a login page can have a token.
    let target = location.and_then(|header| header.value.split('?').next());
    let mut text = target.map(|target| format!("to {target} ")).unwrap_or_default();
    text += &String::from_utf8_lossy(&reply.body);
    // The excerpt may end inside a secret, so it is masked first.
    let mut text = masker.mask_text(&text).split_whitespace().collect::<Vec<_>>().join(" ");
    if let Some((end, _)) = text.char_indices().nth(MAX_EXCERPT_CHARS) {
        text.replace_range(end.., "…");
    }
    (!text.is_empty()).then(|| format!("{} {}", reply.status, escape_controls(&text)))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_excerpt_has_no_control_character_and_no_part_of_a_secret(prefix in "[aé \n\u{1b}]{0,400}") {
            let body = format!("{prefix}XYZ-123 XYZ").into();
            let reply = v1::Reply { status: 401, body, ..Default::default() };
            let masker = SecretMasker::default();
            masker.add_secrets(&["XYZ".into(), "XYZ-123".into()]);
            let excerpt = format_excerpt(&masker, &reply).unwrap();
            prop_assert!(!excerpt.contains(char::is_control) && !excerpt.contains(['X', '-']));
        }
    }
}
