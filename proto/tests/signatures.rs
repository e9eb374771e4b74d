//! Each row of `vectors/` is a request with the verdict of the libraries that its `oracle`
//! names: the providers' own SDKs, or libsodium for ed25519. All secrets in them are made up.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::{Engine, engine::general_purpose::STANDARD};
use hookproof_proto::{
    Signer,
    signing::{Message, SCHEMES, Scheme, diagnose},
    v1::{CustomScheme, SignatureCheck, Signing},
};
use http::{HeaderMap, HeaderName};
use serde_json::Value;

const SECRET: &str = "whsec_c2VjcmV0LW9mLXR3ZW50eS1mb3VyLWJ5";
const NOW: &str = "1750000000";

fn get_fixed_time() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(NOW.parse().unwrap())
}

fn build_signing(scheme: &str, secrets: &[&str]) -> Signing {
    let custom = (scheme == "custom").then(|| CustomScheme {
        signature_header: "X-Sig".into(),
        signature_format: "t={timestamp},v1={base64}".into(),
        signed_content: "{id}|{timestamp}|{body}".into(),
        id_header: "x-id".into(),
        ..Default::default()
    });
    Signing {
        scheme: scheme.into(),
        secrets: secrets.iter().map(ToString::to_string).collect(),
        custom,
        tolerance: None,
    }
}

fn sign_request(signing: &Signing, id: &str, timestamp: &str, body: &[u8]) -> HeaderMap {
    let mut headers = HeaderMap::new();
    Signer::for_sending(signing)
        .unwrap()
        .sign(Message { id, timestamp, body }, &mut headers)
        .unwrap();
    headers
}

struct Vector {
    row: Value,
    signing: Signing,
    headers: HeaderMap,
    body: Vec<u8>,
}

fn load_vectors() -> Vec<Vector> {
    let lines = include_str!("vectors/signatures.jsonl")
        .lines()
        .chain(include_str!("vectors/ed25519.jsonl").lines());
    let parse_vector = |line| {
        let row: Value = serde_json::from_str(line).unwrap();
        let secrets: Vec<_> = row["secrets"]
            .as_array()
            .unwrap()
            .iter()
            .map(|secret| secret.as_str().unwrap())
            .collect();
        let parse_header = |(name, value): (&String, &Value)| {
            (name.parse::<HeaderName>().unwrap(), value.as_str().unwrap().parse().unwrap())
        };
        Vector {
            signing: build_signing(
                &row["scheme"].as_str().unwrap().replace("v1a", "webhooks"),
                &secrets,
            ),
            headers: row["headers"].as_object().unwrap().iter().map(parse_header).collect(),
            body: STANDARD.decode(row["body_base64"].as_str().unwrap()).unwrap(),
            row,
        }
    };
    lines.map(parse_vector).collect()
}

#[test]
fn every_vector_gets_the_verdict_of_the_providers_sdk() {
    assert_eq!(load_vectors().len(), 107);
    for Vector { row, signing, headers, body } in load_vectors() {
        let at = UNIX_EPOCH + Duration::from_secs(row["now"].as_u64().unwrap());
        let verdict = Signer::new(&signing).unwrap().verify(&headers, &body, at);
        assert_eq!(verdict.is_ok(), row["valid"], "{}: {verdict:?}", row["name"]);
    }
}

#[test]
fn signing_reproduces_the_vectors_byte_for_byte() {
    let is_plain = |vector: &Vector| {
        ["/ascii", "/unicode", "v1a/valid"]
            .iter()
            .any(|end| vector.row["name"].as_str().unwrap().ends_with(end))
    };
    let plain: Vec<_> = load_vectors().into_iter().filter(is_plain).collect();
    assert_eq!(plain.len(), 15);
    for Vector { row, mut signing, headers, body } in plain {
        let signer = Signer::new(&signing).unwrap();
        if let Some(seed) = row["signing_seed_base64"].as_str() {
            assert!(Signer::for_sending(&signing).unwrap_err().problem.contains("public key"));
            signing.secrets = vec![format!("whsk_{seed}")];
        }
        let signed =
            sign_request(&signing, signer.get_event_id(&headers).unwrap_or_default(), NOW, &body);
        assert_eq!(
            signed[&signer.scheme.signature_header], headers[&signer.scheme.signature_header],
            "{}",
            row["name"]
        );
    }
}

#[test]
fn timestamped_hmac_is_stripes_digest_in_its_own_headers() {
    let [timestamped, stripe] = ["timestamped-hmac", "stripe"]
        .map(|scheme| sign_request(&build_signing(scheme, &[SECRET]), "", NOW, b"{}"));
    let digest = stripe["stripe-signature"].to_str().unwrap().split_once("v1=").unwrap().1;
    assert_eq!(
        (&timestamped["x-webhook-signature"], &timestamped["x-webhook-timestamp"]),
        (&format!("sha256={digest}").parse().unwrap(), &NOW.parse().unwrap())
    );
}

#[test]
fn old_secret_verifies_only_in_schemes_with_multiple_signatures() {
    let url = "https://example.com/hook".parse().unwrap();
    for scheme in SCHEMES.into_iter().filter(|name| *name != "none") {
        let [new, old] =
            [(); 2].map(|()| Scheme::new(&build_signing(scheme, &[])).unwrap().generate_secret());
        let signer = Signer::for_sending(&build_signing(scheme, &[&new, &old])).unwrap();
        let mut headers = HeaderMap::new();
        let message = Message { id: "id", timestamp: NOW, body: b"{}" };
        let changes = signer.sign_request(message, Some(&url), &mut headers).unwrap();
        let url = changes.url.as_ref().unwrap_or(&url).as_str();
        let body = changes.body.as_deref().unwrap_or(b"{}");
        let verify = |secret: &str, body: &[u8]| {
            let signer = Signer::new(&build_signing(scheme, &[secret])).unwrap();
            signer.verify_request(Some(url), &headers, body, get_fixed_time())
        };
        assert_eq!(verify(&new, body), Ok(()), "{scheme}");
        let has_multiple_signatures =
            ["standard-webhooks", "svix", "stripe", "paddle", "custom"].contains(&scheme);
        assert_eq!(verify(&old, body).is_ok(), has_multiple_signatures, "{scheme}");
        if signer.scheme.signs_body() {
            assert_eq!(
                verify(&new, b"{ }").unwrap_err().check,
                SignatureCheck::Mismatch,
                "{scheme}"
            );
        }
    }
}

#[test]
fn diagnose_finds_each_common_cause_of_a_mismatch() {
    let (stripe, body) = (build_signing("stripe", &[SECRET]), br#"{"b":1,"a":[2,3]}"#);
    let find_cause = |headers: &HeaderMap, body: &[u8]| {
        diagnose(&stripe, headers, body, get_fixed_time()).unwrap_or_default()
    };
    let valid_headers = sign_request(&stripe, "", NOW, body);
    assert!(find_cause(&valid_headers, &[body, &b"\n"[..]].concat()).contains("trailing newline"));
    assert!(find_cause(&valid_headers, br#"{"b": 1, "a": [2, 3]}"#).contains("re-serialised"));
    assert!(
        find_cause(&sign_request(&stripe, "", NOW, br#"{"b": 1, "a": [2, 3]}"#), body)
            .contains("re-serialised")
    );
    assert!(
        find_cause(&sign_request(&stripe, "", "1750000000123", body), body)
            .contains("milliseconds")
    );
    assert!(
        find_cause(
            &sign_request(&build_signing("stripe", &["secret-of-twenty-four-by"]), "", NOW, body),
            body
        )
        .contains("was decoded")
    );
    assert!(
        find_cause(&sign_request(&build_signing("github", &[SECRET]), "", NOW, body), body)
            .contains("\"github\"")
    );
    assert_eq!([find_cause(&valid_headers, b"{}"), find_cause(&valid_headers, body)], ["", ""]);
    let undecoded = load_vectors()
        .into_iter()
        .find(|vector| vector.row["name"] == "standard/secret-not-decoded")
        .unwrap();
    assert!(
        diagnose(&undecoded.signing, &undecoded.headers, &undecoded.body, get_fixed_time())
            .unwrap()
            .contains("not decoded")
    );
}
