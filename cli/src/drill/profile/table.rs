//! One delivery profile for each signature scheme.

use std::{ops::RangeInclusive, time::Duration};

type Headers = &'static [(&'static str, &'static str)];

pub struct Profile {
    pub scheme: &'static str,
    /// The provider's letter case for the headers that the scheme adds.
    pub header_names: &'static [&'static str],
    /// Other headers of every request. The values may have placeholders.
    pub headers: Headers,
    /// Headers of a redelivery. The values may have `{{retry_number}}`.
    pub redelivery_headers: Headers,
    /// The content type of a body that is not a form.
    pub content_type: &'static str,
    pub success: RangeInclusive<u32>,
    pub redelivery: Redelivery,
    /// A status after which the provider does not redeliver, whatever `redelivery` is.
    pub no_retry_status: Option<u32>,
    /// A response header with the same effect.
    pub no_retry_header: Option<&'static str>,
    /// The sum of the provider's retry delays, without jitter. `None` if it publishes none.
    pub retry_horizon: Option<Duration>,
    /// `None` if the provider publishes none.
    pub timeout: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Redelivery {
    Never,
    /// After 408, 409, 425, 429, a 5xx or no response.
    TransientFailure,
    AnyFailure,
}

/// For a scheme that no provider defines.
const GENERIC: Profile = Profile {
    scheme: "custom",
    header_names: &[],
    headers: &[],
    redelivery_headers: &[],
    content_type: "application/json",
    success: 200..=299,
    redelivery: Redelivery::TransientFailure,
    no_retry_status: None,
    no_retry_header: None,
    retry_horizon: None,
    timeout: None,
};

const PROFILES: &[Profile] = &[
    Profile {
        scheme: "standard-webhooks",
        redelivery: Redelivery::AnyFailure,
        no_retry_status: Some(410),
        retry_horizon: Some(Duration::from_secs(75 * 3600 + 35 * 60 + 5)),
        timeout: Some(Duration::from_secs(15)),
        ..GENERIC
    },
    Profile {
        scheme: "svix",
        redelivery: Redelivery::AnyFailure,
        no_retry_header: Some("webhook-delivery"),
        retry_horizon: Some(Duration::from_secs(27 * 3600 + 35 * 60 + 5)),
        timeout: Some(Duration::from_secs(15)),
        ..GENERIC
    },
    Profile {
        scheme: "stripe",
        header_names: &["Stripe-Signature"],
        headers: &[("User-Agent", "Stripe/1.0 (+https://stripe.com/docs/webhooks)")],
        content_type: "application/json; charset=utf-8",
        redelivery: Redelivery::AnyFailure,
        retry_horizon: Some(Duration::from_hours(72)),
        ..GENERIC
    },
    Profile {
        scheme: "github",
        header_names: &["X-Hub-Signature-256", "X-GitHub-Delivery"],
        headers: &[("X-GitHub-Event", "issues"), ("User-Agent", "GitHub-Hookshot/0000000")],
        redelivery: Redelivery::Never,
        timeout: Some(Duration::from_secs(10)),
        ..GENERIC
    },
    Profile {
        scheme: "shopify",
        header_names: &[
            "X-Shopify-Hmac-Sha256",
            "X-Shopify-Webhook-Id",
            "X-Shopify-Topic",
            "X-Shopify-Shop-Domain",
            "X-Shopify-API-Version",
        ],
        headers: &[
            ("X-Shopify-Event-Id", "{{event_id}}"),
            ("X-Shopify-Triggered-At", "{{now_iso}}"),
        ],
        redelivery: Redelivery::AnyFailure,
        retry_horizon: Some(Duration::from_hours(4)),
        timeout: Some(Duration::from_secs(5)),
        ..GENERIC
    },
    Profile {
        scheme: "slack",
        header_names: &["X-Slack-Signature", "X-Slack-Request-Timestamp"],
        redelivery_headers: &[
            ("X-Slack-Retry-Num", "{{retry_number}}"),
            ("X-Slack-Retry-Reason", "http_error"),
        ],
        redelivery: Redelivery::AnyFailure,
        no_retry_header: Some("x-slack-no-retry"),
        retry_horizon: Some(Duration::from_mins(6)),
        timeout: Some(Duration::from_secs(3)),
        ..GENERIC
    },
    Profile {
        scheme: "paddle",
        header_names: &["Paddle-Signature"],
        success: 200..=200,
        redelivery: Redelivery::AnyFailure,
        retry_horizon: Some(Duration::from_hours(72)),
        timeout: Some(Duration::from_secs(5)),
        ..GENERIC
    },
    Profile {
        scheme: "twilio",
        header_names: &["X-Twilio-Signature", "I-Twilio-Idempotency-Token"],
        redelivery: Redelivery::Never,
        timeout: Some(Duration::from_secs(15)),
        ..GENERIC
    },
    Profile {
        scheme: "discord",
        header_names: &["X-Signature-Ed25519", "X-Signature-Timestamp"],
        retry_horizon: Some(Duration::from_mins(10)),
        timeout: Some(Duration::from_secs(3)),
        ..GENERIC
    },
    Profile {
        scheme: "sendgrid",
        header_names: &[
            "X-Twilio-Email-Event-Webhook-Signature",
            "X-Twilio-Email-Event-Webhook-Timestamp",
        ],
        redelivery: Redelivery::AnyFailure,
        retry_horizon: Some(Duration::from_hours(24)),
        timeout: Some(Duration::from_secs(10)),
        ..GENERIC
    },
    Profile {
        scheme: "mailgun",
        success: 200..=200,
        redelivery: Redelivery::AnyFailure,
        no_retry_status: Some(406),
        retry_horizon: Some(Duration::from_mins(8 * 60 + 5)),
        ..GENERIC
    },
    Profile {
        scheme: "gitlab",
        header_names: &["X-Gitlab-Token", "Idempotency-Key"],
        headers: &[
            ("X-Gitlab-Event", "Issue Hook"),
            ("X-Gitlab-Instance", "https://gitlab.example.com"),
            ("User-Agent", "GitLab/17.4.0"),
        ],
        success: 200..=399,
        redelivery: Redelivery::Never,
        timeout: Some(Duration::from_secs(10)),
        ..GENERIC
    },
    Profile { scheme: "basic", header_names: &["Authorization"], ..GENERIC },
    Profile { scheme: "bearer", header_names: &["Authorization"], ..GENERIC },
    Profile { scheme: "none", ..GENERIC },
    Profile { scheme: "timestamped-hmac", ..GENERIC },
    GENERIC,
];

/// Returns the generic profile if `scheme` is the name of no scheme.
pub fn find_profile(scheme: &str) -> &'static Profile {
    PROFILES.iter().find(|profile| profile.scheme == scheme).unwrap_or(&GENERIC)
}

#[cfg(test)]
mod tests {
    use hookproof_proto::signing::SCHEMES;

    use super::*;

    #[test]
    fn every_scheme_has_a_profile() {
        for scheme in SCHEMES {
            assert_eq!(find_profile(scheme).scheme, scheme);
        }
    }
}
