//! The schemes that are not an HMAC of the body in a header.

use std::time::{Duration, UNIX_EPOCH};

use hookproof_proto::{
    Signer,
    masking::{MASK, mask_header},
    signing::{Message, SCHEMES, Scheme},
    v1::Signing,
};
use http::HeaderMap;

fn build_signer(scheme: &str, secret: &str) -> Signer {
    let secrets = vec![secret.into()];
    Signer::new(&Signing { scheme: scheme.into(), secrets, ..Default::default() }).unwrap()
}

fn generate_secret(scheme: &str) -> String {
    Scheme::new(&Signing { scheme: scheme.into(), ..Default::default() }).unwrap().generate_secret()
}

#[test]
fn every_scheme_verifies_what_it_signs_and_rejects_what_it_protects() {
    let url = "https://example.com/hook?a=%20".parse().unwrap();
    let now = UNIX_EPOCH + Duration::from_secs(100);
    for scheme in SCHEMES.into_iter().filter(|scheme| *scheme != "custom") {
        for body in [r#" {"a":"one"}"#, r#"{"signature":{},"a":"one"}"#, "token=1&a=one"] {
            let signer = build_signer(scheme, &generate_secret(scheme));
            let mut headers = HeaderMap::new();
            let message = Message { id: "id", timestamp: "100", body: body.as_bytes() };
            let changes = signer.sign_request(message, Some(&url), &mut headers).unwrap();
            let url = changes.url.as_ref().unwrap_or(&url).as_str();
            let body = changes.body.map_or(body.into(), |body| String::from_utf8(body).unwrap());
            let is_valid = |signer: &Signer, body: &str| {
                signer.verify_request(Some(url), &headers, body.as_bytes(), now).is_ok()
            };
            assert!(is_valid(&signer, &body), "{scheme} {body}");
            let other_signer = build_signer(scheme, &generate_secret(scheme));
            assert_eq!(is_valid(&other_signer, &body), scheme == "none", "{scheme}");
            let is_body_unsigned =
                ["mailgun", "gitlab", "basic", "bearer", "none"].contains(&scheme);
            assert_eq!(
                is_valid(&signer, &body.replace("one", "two")),
                is_body_unsigned,
                "{scheme}"
            );
            for public_key in signer.list_public_keys() {
                assert!(is_valid(&build_signer(scheme, &public_key), &body), "{scheme}");
            }
            for (name, value) in &headers {
                let shown = mask_header(name.as_str(), value.to_str().unwrap());
                let is_credential = name == "authorization" || name == "x-gitlab-token";
                assert_eq!(shown == MASK, is_credential, "{scheme} {name}");
            }
        }
    }
}

/// The vectors are those of twilio-python's tests.
#[test]
fn twilio_vectors_verify_with_or_without_the_port_and_only_for_their_url() {
    let call = "CallSid=CA1234567890ABCDE&Digits=1234&From=%2B14158675309&To=%2B18005551212&\
        Caller=%2B14158675309";
    let repeated = "Sid=CA123&SidAccount=AC123&Digits=5678&Digits=1234&Digits=1234";
    for (form, signature) in
        [(call, "RSOYDt4T1cUTdK1PDd93/VVr8B8="), (repeated, "IK+Dwps556ElfBT0I3Rgjkr1wJU=")]
    {
        let mut headers = HeaderMap::new();
        headers.insert("x-twilio-signature", signature.parse().unwrap());
        for (url, expected) in [
            ("https://mycompany.com/myapp.php?foo=1&bar=2", true),
            ("https://mycompany.com:443/myapp.php?foo=1&bar=2", true),
            ("http://mycompany.com/myapp.php?foo=1&bar=2", false),
            ("https://mycompany.com/myapp.php?foo=1", false),
        ] {
            let signer = build_signer("twilio", "12345");
            let result = signer.verify_request(Some(url), &headers, form.as_bytes(), UNIX_EPOCH);
            assert_eq!(result.is_ok(), expected, "{url} {form}");
        }
    }
}
