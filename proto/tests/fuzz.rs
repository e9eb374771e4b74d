//! Runs the parsers on text that mixes valid fragments with random characters. None may panic,
//! and accepted input must satisfy each property. `PROPTEST_CASES=1000000` makes this a long run.

use std::time::{Duration, UNIX_EPOCH};

use hookproof_proto::{
    Signer, headers, retry_after,
    retry_on::RetryOn,
    signing::{Message, SCHEMES, Scheme, diagnose},
    text, time,
    v1::{CustomScheme, Signing},
};
use http::HeaderMap;
use proptest::{prelude::*, sample::select, test_runner::RngSeed};

fn generate_text(fragments: &'static [&str]) -> impl Strategy<Value = String> {
    let fragment = prop_oneof![8 => select(fragments).prop_map(String::from), 1 => "[ -~]", 1 => "\\PC|[0-9]{1,25}"];
    proptest::collection::vec(fragment, 0..7).prop_map(|fragments| fragments.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn parsed_durations_do_not_exceed_the_maximum(
        text in generate_text(&["1", ".", "5", "s", "ms", "y", " ", "KiB", "18446744073709551615", "Tue, 04 Mar 2025 ", "Tuesday, 04-Mar-25 ", "23:59", ":60 ", "GMT"]),
    ) {
        prop_assert!(retry_after::parse(&text, UNIX_EPOCH).is_none_or(|duration| duration <= time::MAX_DURATION));
        prop_assert!(time::parse(&text).ok().is_none_or(|duration| duration <= time::MAX_DURATION));
        prop_assert!(text::parse_size(&text).is_err() || text.contains(|c: char| c.is_ascii_digit()));
    }

    #[test]
    fn retry_rules_round_trip(entries in proptest::collection::vec(generate_text(&["!", "5", "03", "xx", "any", "timeout", " "]), 0..3)) {
        if let Ok(rules) = RetryOn::new(&entries) {
            prop_assert_eq!(RetryOn::new(&rules.to_strings()), Ok(rules));
        }
    }

    #[test]
    fn a_url_never_shows_its_password_or_path(start in generate_text(&["http", "s", "://", "user", " ", "/", "\\"]), host in generate_text(&["host", "[", "::1", "]", ":", "80"])) {
        let url = format!("{start}:SECRET@{host}/SECRET");
        match headers::parse_url("url", &url) {
            Err(error) => prop_assert!(!error.problem.to_uppercase().contains("SECRET")),
            Ok(parsed) => prop_assert!(parsed.password().is_none() || !headers::mask_password(&url).contains("SECRET@")),
        }
    }

    #[test]
    fn a_custom_scheme_that_is_accepted_verifies_what_it_signs(
        before in generate_text(&["t=", "{timestamp}", "v1", "=", ",", ";", " ", ".", "{", "}"]),
        encoding in select(&["{hex}", "{base64}"][..]),
        after in generate_text(&["t=", "{timestamp}", "=", ",", ";", " ", "."]),
    ) {
        let custom = CustomScheme {
            signature_header: "x-sig".into(),
            signature_format: before + encoding + &after,
            signed_content: "{timestamp}.{body}".into(),
            timestamp_header: "x-time".into(),
            ..Default::default()
        };
        let signing = Signing { scheme: "custom".into(), secrets: vec!["new".into(), "old".into()], custom: Some(custom), tolerance: None };
        if let Ok(signer) = Signer::new(&signing) {
            let mut headers = HeaderMap::new();
            signer.sign(Message { id: "", timestamp: "100", body: b"{}" }, &mut headers).unwrap();
            prop_assert_eq!(signer.verify(&headers, b"{}", UNIX_EPOCH + Duration::from_secs(100)), Ok(()), "{:?}", signing.custom);
        }
    }

    #[test]
    fn random_signatures_are_rejected(
        scheme in select(SCHEMES.into_iter().filter(|name| !["none", "custom"].contains(name)).collect::<Vec<_>>()),
        value in generate_text(&["t=", "ts=", "v1", "v1a,", "v0=", "h1=", "sha256=", "=", ",", ";", " ", "100", "AAAA"]),
        timestamp in generate_text(&["100", "-", "+", ".", "é"]),
    ) {
        let mut signing = Signing { scheme: scheme.into(), ..Default::default() };
        let secret = Scheme::new(&signing).unwrap().generate_secret();
        signing.secrets.push(secret.clone());
        let (signer, mut headers) = (Signer::new(&signing).unwrap(), HeaderMap::new());
        let url = "https://example.com/".parse().unwrap();
        let changes = signer.sign_request(Message { id: "id", timestamp: &timestamp, body: b"{}" }, Some(&url), &mut headers).unwrap();
        let body = String::from_utf8(changes.body.unwrap_or(b"{}".into())).unwrap();
        let valid_signature = signer.find_signature(&headers, body.as_bytes()).unwrap();
        let body = body.replace(&valid_signature, &value).into_bytes();
        headers.insert(&signer.scheme.signature_header, http::HeaderValue::from_bytes(value.as_bytes()).unwrap());
        let url = changes.url.unwrap_or(url);
        prop_assert!(signer.verify_request(Some(url.as_str()), &headers, &body, UNIX_EPOCH).is_err(), "it verified");
        prop_assert!(!diagnose(&signing, &headers, &body, UNIX_EPOCH).unwrap_or_default().contains(&secret[10..20]), "the secret is shown");
    }
}

/// Regression cases from the property tests above.
#[test]
fn custom_format_edge_cases_are_handled() {
    let build_signer = |format: &str| {
        let (signature_header, signed_content) = ("x-sig".into(), "{body}".into());
        let custom = CustomScheme {
            signature_header,
            signature_format: format.into(),
            signed_content,
            ..Default::default()
        };
        Signer::new(&Signing {
            scheme: "custom".into(),
            secrets: vec!["key".into()],
            custom: Some(custom),
            tolerance: None,
        })
    };
    assert_eq!(build_signer("{hex} ").unwrap_err().field, "custom.signature_format");
    assert_eq!(build_signer("{base64}=").unwrap_err().field, "custom.signature_format");
    let (signer, mut headers) = (build_signer("é={hex}").unwrap(), HeaderMap::new());
    signer.sign(Message { id: "", timestamp: "", body: b"" }, &mut headers).unwrap();
    assert_eq!(signer.verify(&headers, b"", UNIX_EPOCH), Ok(()));
}
