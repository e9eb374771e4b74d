//! Each provider's signature scheme, as data. A new provider is a new row of [`PROVIDERS`].

use std::time::Duration;

/// The accepted distance of a signed timestamp from the current time, for most providers.
pub const DEFAULT_TOLERANCE: Duration = Duration::from_mins(5);
pub(super) const CUSTOM_SCHEME: &str = "custom";
/// The name of the signature in a scheme that has no signature header.
pub(super) const SIGNATURE_FIELD: &str = "signature";

/// The name of every scheme. The first is the default.
pub const SCHEMES: [&str; PROVIDERS.len() + 1] = {
    let mut names = [CUSTOM_SCHEME; _];
    let mut index = 0;
    while index < PROVIDERS.len() {
        names[index] = PROVIDERS[index].name;
        index += 1;
    }
    names
};

/// It has no `Default`, so that a new row or a new field requires a decision for each value.
pub(crate) struct Provider {
    pub name: &'static str,
    pub mechanism: Mechanism,
    pub signature_header: &'static str,
    /// The syntax of `CustomScheme.signature_format`. Empty if nothing is signed.
    pub signature_format: &'static str,
    /// The syntax of `CustomScheme.signed_content`.
    pub signed_content: &'static str,
    pub timestamp_header: Option<&'static str>,
    pub event_id: EventIdLocation,
    pub key_format: KeyFormat,
    pub tolerance: Duration,
    pub companion_headers: &'static [(&'static str, &'static str)],
    pub sdk_quirks: &'static [SdkQuirk],
}

/// How a request proves its origin.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mechanism {
    /// A header has a signature of the body.
    HeaderSignature,
    /// A header has a signature in which `{body}` stands for the URL and the form fields.
    UrlSignature,
    /// The body has a signature in which `{id}` stands for a random token.
    BodySignature,
    /// A header has the secret itself, after `prefix`.
    Credential {
        prefix: &'static str,
    },
    Unauthenticated,
}

pub(crate) enum EventIdLocation {
    Unspecified,
    Header(&'static str),
    JsonPointer(&'static str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyFormat {
    /// The bytes of the secret are the HMAC key.
    Raw,
    /// Base64 after `whsec_`, or an ed25519 key. The header has one signature for each secret,
    /// separated by spaces.
    StandardWebhooks,
    /// Like `Raw`, for HMAC-SHA1.
    RawSha1,
    Ed25519,
    /// ECDSA on the curve P-256, with SHA-256.
    P256,
    /// The secret is sent as it is.
    Token,
    /// `user:password`, which is sent in base64.
    UserPassword,
}

/// A defect in one of a provider's own SDKs, which a receiver that uses the SDK inherits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SdkQuirk {
    AcceptsFutureTimestamp,
    AcceptsNonNumericTimestamp,
    ChecksOnlyLastSignature,
    /// Verifies the signature of the timestamp, but never reads its value.
    IgnoresTimestamp,
}

pub(crate) const PROVIDERS: &[Provider] = &[
    Provider {
        name: "standard-webhooks",
        mechanism: Mechanism::HeaderSignature,
        signature_header: "webhook-signature",
        signature_format: "v1,{base64}",
        signed_content: "{id}.{timestamp}.{body}",
        timestamp_header: Some("webhook-timestamp"),
        event_id: EventIdLocation::Header("webhook-id"),
        key_format: KeyFormat::StandardWebhooks,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[],
    },
    Provider {
        name: "svix",
        mechanism: Mechanism::HeaderSignature,
        signature_header: "svix-signature",
        signature_format: "v1,{base64}",
        signed_content: "{id}.{timestamp}.{body}",
        timestamp_header: Some("svix-timestamp"),
        event_id: EventIdLocation::Header("svix-id"),
        key_format: KeyFormat::StandardWebhooks,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[],
    },
    Provider {
        name: "stripe",
        mechanism: Mechanism::HeaderSignature,
        signature_header: "stripe-signature",
        signature_format: "t={timestamp},v1={hex}",
        signed_content: "{timestamp}.{body}",
        timestamp_header: None,
        event_id: EventIdLocation::JsonPointer("/id"),
        key_format: KeyFormat::Raw,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[SdkQuirk::AcceptsFutureTimestamp, SdkQuirk::AcceptsNonNumericTimestamp],
    },
    Provider {
        name: "github",
        mechanism: Mechanism::HeaderSignature,
        signature_header: "x-hub-signature-256",
        signature_format: "sha256={hex}",
        signed_content: "{body}",
        timestamp_header: None,
        event_id: EventIdLocation::Header("x-github-delivery"),
        key_format: KeyFormat::Raw,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[],
    },
    Provider {
        name: "shopify",
        mechanism: Mechanism::HeaderSignature,
        signature_header: "x-shopify-hmac-sha256",
        signature_format: "{base64}",
        signed_content: "{body}",
        timestamp_header: None,
        event_id: EventIdLocation::Header("x-shopify-webhook-id"),
        key_format: KeyFormat::Raw,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[
            ("x-shopify-topic", "orders/create"),
            ("x-shopify-shop-domain", "example.myshopify.com"),
            ("x-shopify-api-version", "2026-07"),
        ],
        sdk_quirks: &[],
    },
    Provider {
        name: "slack",
        mechanism: Mechanism::HeaderSignature,
        signature_header: "x-slack-signature",
        signature_format: "v0={hex}",
        signed_content: "v0:{timestamp}:{body}",
        timestamp_header: Some("x-slack-request-timestamp"),
        event_id: EventIdLocation::JsonPointer("/event_id"),
        key_format: KeyFormat::Raw,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[SdkQuirk::AcceptsFutureTimestamp],
    },
    Provider {
        name: "paddle",
        mechanism: Mechanism::HeaderSignature,
        signature_header: "paddle-signature",
        signature_format: "ts={timestamp};h1={hex}",
        signed_content: "{timestamp}:{body}",
        timestamp_header: None,
        event_id: EventIdLocation::JsonPointer("/event_id"),
        key_format: KeyFormat::Raw,
        tolerance: Duration::from_secs(5),
        companion_headers: &[],
        sdk_quirks: &[
            SdkQuirk::AcceptsFutureTimestamp,
            SdkQuirk::AcceptsNonNumericTimestamp,
            SdkQuirk::ChecksOnlyLastSignature,
        ],
    },
    Provider {
        name: "timestamped-hmac",
        mechanism: Mechanism::HeaderSignature,
        signature_header: "x-webhook-signature",
        signature_format: "sha256={hex}",
        signed_content: "{timestamp}.{body}",
        timestamp_header: Some("x-webhook-timestamp"),
        event_id: EventIdLocation::JsonPointer("/id"),
        key_format: KeyFormat::Raw,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[],
    },
    Provider {
        name: "twilio",
        mechanism: Mechanism::UrlSignature,
        signature_header: "x-twilio-signature",
        signature_format: "{base64}",
        signed_content: "{body}",
        timestamp_header: None,
        event_id: EventIdLocation::Header("i-twilio-idempotency-token"),
        key_format: KeyFormat::RawSha1,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[],
    },
    Provider {
        name: "discord",
        mechanism: Mechanism::HeaderSignature,
        signature_header: "x-signature-ed25519",
        signature_format: "{hex}",
        signed_content: "{timestamp}{body}",
        timestamp_header: Some("x-signature-timestamp"),
        event_id: EventIdLocation::Unspecified,
        key_format: KeyFormat::Ed25519,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[SdkQuirk::IgnoresTimestamp],
    },
    Provider {
        name: "sendgrid",
        mechanism: Mechanism::HeaderSignature,
        signature_header: "x-twilio-email-event-webhook-signature",
        signature_format: "{base64}",
        signed_content: "{timestamp}{body}",
        timestamp_header: Some("x-twilio-email-event-webhook-timestamp"),
        event_id: EventIdLocation::JsonPointer("/0/sg_event_id"),
        key_format: KeyFormat::P256,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[SdkQuirk::IgnoresTimestamp],
    },
    Provider {
        name: "mailgun",
        mechanism: Mechanism::BodySignature,
        signature_header: SIGNATURE_FIELD,
        signature_format: "{hex}",
        signed_content: "{timestamp}{id}",
        timestamp_header: None,
        event_id: EventIdLocation::JsonPointer("/event-data/id"),
        key_format: KeyFormat::Raw,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[SdkQuirk::IgnoresTimestamp],
    },
    Provider {
        name: "gitlab",
        mechanism: Mechanism::Credential { prefix: "" },
        signature_header: "x-gitlab-token",
        signature_format: "",
        signed_content: "",
        timestamp_header: None,
        event_id: EventIdLocation::Header("idempotency-key"),
        key_format: KeyFormat::Token,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[],
    },
    Provider {
        name: "basic",
        mechanism: Mechanism::Credential { prefix: "Basic " },
        signature_header: "authorization",
        signature_format: "",
        signed_content: "",
        timestamp_header: None,
        event_id: EventIdLocation::Unspecified,
        key_format: KeyFormat::UserPassword,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[],
    },
    Provider {
        name: "bearer",
        mechanism: Mechanism::Credential { prefix: "Bearer " },
        signature_header: "authorization",
        signature_format: "",
        signed_content: "",
        timestamp_header: None,
        event_id: EventIdLocation::Unspecified,
        key_format: KeyFormat::Token,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[],
    },
    Provider {
        name: "none",
        mechanism: Mechanism::Unauthenticated,
        signature_header: SIGNATURE_FIELD,
        signature_format: "",
        signed_content: "",
        timestamp_header: None,
        event_id: EventIdLocation::Unspecified,
        key_format: KeyFormat::Raw,
        tolerance: DEFAULT_TOLERANCE,
        companion_headers: &[],
        sdk_quirks: &[],
    },
];
