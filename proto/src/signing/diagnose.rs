//! Finds the cause of a rejected signature by reproducing each common signing error.

use std::time::SystemTime;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::HeaderMap;

use super::{
    key::Key,
    mac::HashFunction,
    provider::{KeyFormat, Mechanism, PROVIDERS},
    scheme::Scheme,
    signer::{Signer, to_unix_seconds},
    verify::ParsedSignature,
};
use crate::v1;

/// Returns the likely cause of a rejection, as a sentence that includes the fix. It hashes the
/// body many times, so do not call it for every request.
pub fn diagnose(
    signing: &v1::Signing,
    headers: &HeaderMap,
    body: &[u8],
    now: SystemTime,
) -> Option<String> {
    let signer = Signer::new(signing).ok()?;
    let Ok(parsed) = signer.parse_signature(headers) else {
        return suggest_other_scheme(&signer, headers);
    };
    if signer.scheme.mechanism != Mechanism::HeaderSignature {
        return None;
    }
    if signer.is_valid_signature(&parsed, body) {
        let seconds = parsed.timestamp.parse::<u64>().ok()? / 1000;
        let seconds_per_year = 365 * 86_400;
        return (seconds.abs_diff(to_unix_seconds(now)) < 20 * seconds_per_year)
            .then(|| "the timestamp is in milliseconds; send and sign whole seconds".into());
    }
    for (variant, cause) in list_body_variants(body) {
        if signer.is_valid_signature(&parsed, &variant) {
            return Some(cause.into());
        }
    }
    let keys = signing.secrets.iter().flat_map(|secret| list_key_variants(&signer.scheme, secret));
    for (key, cause) in keys {
        if (Signer { keys: vec![key], ..signer.clone() }).is_valid_signature(&parsed, body) {
            return Some(cause.into());
        }
    }
    find_encoding_error(&signer, &parsed, body).map(String::from)
}

fn suggest_other_scheme(signer: &Signer, headers: &HeaderMap) -> Option<String> {
    let provider = PROVIDERS.iter().find(|provider| {
        signer.scheme.signature_header != provider.signature_header
            // Other headers, such as Authorization, do not identify a scheme.
            && matches!(provider.mechanism, Mechanism::HeaderSignature | Mechanism::UrlSignature)
            && headers.contains_key(provider.signature_header)
    })?;
    let (header, name) = (provider.signature_header, provider.name);
    Some(format!("the request has {header}; try the scheme {name:?}"))
}

/// Lists the bodies that may have been signed, each with the change that would explain it.
fn list_body_variants(body: &[u8]) -> Vec<(Vec<u8>, &'static str)> {
    const NEWLINE_ADDED: &str =
        "a trailing newline was added to the body after signing; keep the exact bytes";
    const NEWLINE_REMOVED: &str =
        "the body lost a trailing newline after signing; keep the exact bytes";
    const LINE_ENDINGS_CHANGED: &str =
        "the body's line endings changed after signing; keep the exact bytes";
    const BOM_ADDED: &str =
        "a byte order mark was added to the body after signing; keep the exact bytes";
    const JSON_RESERIALIZED: &str =
        "the body was re-serialised after signing; verify the raw bytes, before parsing JSON";
    let mut bodies = vec![
        (body.trim_ascii_end().to_vec(), NEWLINE_ADDED),
        ([body, b"\n"].concat(), NEWLINE_REMOVED),
        ([body, b"\r\n"].concat(), NEWLINE_REMOVED),
    ];
    bodies.extend(body.strip_suffix(b"\n").map(|body| (body.to_vec(), NEWLINE_ADDED)));
    bodies.extend(body.strip_prefix("\u{feff}".as_bytes()).map(|body| (body.to_vec(), BOM_ADDED)));
    if let Ok(text) = str::from_utf8(body) {
        bodies.push((text.replace("\r\n", "\n").into(), LINE_ENDINGS_CHANGED));
        bodies.push((text.replace('\n', "\r\n").into(), LINE_ENDINGS_CHANGED));
    }
    if let Ok(json) = serde_json::from_slice::<serde_json::Value>(body) {
        let mut sorted = json.clone();
        sorted.sort_all_objects();
        for json in [json, sorted] {
            let pretty = format!("{json:#}");
            // Python's default: one line, with a space after each comma and colon.
            let spaced: String =
                pretty.replace(",\n", ", \n").lines().map(str::trim_start).collect();
            bodies.extend(
                [json.to_string(), pretty, spaced].map(|text| (text.into(), JSON_RESERIALIZED)),
            );
        }
    }
    bodies
}

/// Lists the keys that a signer may have derived from `secret` in error, each with that error.
fn list_key_variants(scheme: &Scheme, secret: &str) -> Vec<(Key, &'static str)> {
    let to_raw_key = |secret: &str| Key::from_bytes(scheme.hash, secret.as_bytes());
    let unprefixed = secret.trim().trim_start_matches("whsec_");
    if scheme.key_format == KeyFormat::StandardWebhooks {
        const NOT_DECODED: &str =
            "the secret was not decoded when signing; strip whsec_ and decode the base64";
        return vec![(to_raw_key(secret), NOT_DECODED), (to_raw_key(unprefixed), NOT_DECODED)];
    }
    const DECODED: &str =
        "the secret was decoded when signing; this scheme uses the whole string as it is";
    let mut keys = vec![
        (
            to_raw_key(secret.trim()),
            "the secret here has white space or a newline around it; remove that",
        ),
        (to_raw_key(&format!("{secret}\n")), "the signer's secret ends in a newline; remove it"),
        (
            to_raw_key(unprefixed),
            "the secret lost its whsec_ prefix when signing; this scheme keeps it",
        ),
    ];
    keys.extend(Key::from_standard_secret(secret).ok().map(|key| (key, DECODED)));
    keys.extend(
        hex::decode(unprefixed).ok().map(|key| (Key::from_bytes(scheme.hash, &key), DECODED)),
    );
    for (hash, cause) in [
        (HashFunction::Sha1, "the signer uses HMAC-SHA1; use a custom scheme with the hash sha1"),
        (HashFunction::Sha256, "the signer uses HMAC-SHA256; set the scheme's hash to sha256"),
        (
            HashFunction::Sha512,
            "the signer uses HMAC-SHA512; use a custom scheme with the hash sha512",
        ),
    ] {
        keys.push((Key::from_bytes(hash, secret.as_bytes()), cause));
    }
    keys
}

fn find_encoding_error(
    signer: &Signer,
    parsed: &ParsedSignature<'_>,
    body: &[u8],
) -> Option<&'static str> {
    let is_valid = |timestamp: &str, mac: &str| {
        let mut parsed = parsed.clone();
        parsed.timestamp = timestamp;
        parsed.macs = vec![mac];
        signer.is_valid_signature(&parsed, body)
    };
    let (timestamp, mac) = (parsed.timestamp, *parsed.macs.first()?);
    let recoded = hex::decode(mac)
        .map(|digest| STANDARD.encode(digest))
        .or_else(|_| STANDARD.decode(mac).map(hex::encode));
    let in_seconds = timestamp.get(..timestamp.len().saturating_sub(3)).unwrap_or_default();
    if is_valid(timestamp, &mac.to_ascii_lowercase()) {
        Some("the signature is in upper-case hex; providers' SDKs accept only lower case")
    } else if recoded.is_ok_and(|mac| is_valid(timestamp, &mac)) {
        Some("the signature is right but in the wrong encoding; swap hex and base64")
    } else if is_valid(in_seconds, mac) || is_valid(&format!("{timestamp}000"), mac) {
        Some("the timestamp is in milliseconds in one place and seconds in the other; use seconds")
    } else {
        None
    }
}
