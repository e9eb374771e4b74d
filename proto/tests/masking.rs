//! Which values exports, reports and the live page show.

use hookproof_proto::masking::{MASK, mask_attribute, mask_header, mask_query, mask_text};
use proptest::{prelude::*, sample::select, test_runner::RngSeed};

/// Values that embed a credential at `{}`.
const CREDENTIAL_TEMPLATES: &[&str] = &[
    "https://example.com/hook?token={}",
    "https://example.com/hook?a=1&code={}",
    "/hook?{}",
    "https://example.com/#access_token={}",
    "https://user:{}@example.com/",
    "https://{}@example.com/",
    "user:{}@example.com",
    "agent/1.0 (+https://example.com/?k={})",
    "application/json; Api-Key={}",
    "Server=db;Pwd={};Timeout=5",
    "Bearer {}",
    "sk_live_abcdef{}",
    "agent/1.0 (eyJhbGciOiJIUzI1NiJ9.e30.{})",
    "proxy,BASIC \t {}",
];

#[test]
fn harmless_headers_are_shown_in_any_letter_case() {
    for (name, value) in [
        ("Content-Type", "application/json; charset=utf-8"),
        ("user-agent", "Stripe/1.0 (+https://stripe.com/docs/webhooks)"),
        ("host", "127.0.0.1:8080"),
        ("Idempotency-Key", "a1"),
        ("webhook-id", "msg_1"),
        ("webhook-timestamp", "1700000000"),
        ("webhook-signature", "v1,AAkeyAA= v1a,BBjwtBB=="),
        ("Stripe-Signature", "t=1700000000,v1=00ff"),
        ("x-shopify-topic", "orders/create"),
    ] {
        assert_eq!(mask_header(name, value), value, "{name}");
    }
}

#[test]
fn other_headers_are_masked() {
    for name in ["verif-hash", "X-Functions-Key", "location", "baggage", "x-webhook-signature"] {
        assert_eq!(mask_header(name, "static-value"), MASK, "{name}");
    }
}

#[test]
fn query_keeps_only_parameter_names() {
    assert_eq!(mask_query("a=1&&bare&YmFyZQ==&b=x=y"), "a=***&&***&***&b=***");
    assert_eq!(mask_query(""), "");
}

#[test]
fn labelled_credentials_in_text_are_masked() {
    for (text, expected) in [
        ("sent x-api-key: s3 twice", "sent x-api-key: *** twice"),
        ("Authorization: Token s3 failed", "Authorization: *** *** failed"),
        (r#"body {"password":"s3"} sent"#, "body *** sent"),
        ("PASSED: event 1", "PASSED: event 1"),
    ] {
        assert_eq!(mask_text(text), expected);
    }
}

#[test]
fn attributes_are_masked_by_name_or_by_value() {
    for (name, value, expected) in [
        ("http.request.header.verif_hash", "a", MASK),
        ("http.response.header.content_type", "text/plain", "text/plain"),
        ("rpc.grpc.request.metadata.x-tenant", "a", MASK),
        ("url.query", "code=a", "code=***"),
        ("app.Session", "a", MASK),
        ("db.query.text", "SELECT 1 WHERE id IN (?,?)", "SELECT 1 WHERE id IN (?,?)"),
        ("exception.message", "GET http://a/?b=c failed", "GET *** failed"),
    ] {
        assert_eq!(mask_attribute(name, value), expected, "{name}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn embedded_credential_is_never_shown(
        template in select(CREDENTIAL_TEMPLATES),
        name in select(&["user-agent", "content-type", "host", "x-event-id"][..]),
        secret in "Z[A-Za-z0-9+/_-]{12,40}={0,2}",
    ) {
        let value = template.replace("{}", &secret);
        prop_assert_eq!(mask_header(name, &value), MASK);
        prop_assert!(!mask_attribute("url.full", &value).contains(&secret[..12]));
    }

    #[test]
    fn text_without_a_credential_is_unchanged(text in "[c-z0-9é/.,\\s]{0,60}") {
        prop_assert_eq!(mask_text(&text), text);
    }
}
