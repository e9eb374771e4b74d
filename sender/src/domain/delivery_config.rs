//! Where and how a delivery is sent.

use std::collections::BTreeMap;

use hookproof_proto::v1;

/// Has no `Debug`, because the URL, headers and signing can all contain secrets.
#[derive(Clone, Default, PartialEq)]
pub struct DeliveryConfig {
    pub url: String,
    pub headers: BTreeMap<String, String>,
    pub policy: Option<v1::RetryPolicy>,
    pub signing: Option<v1::Signing>,
}

impl DeliveryConfig {
    /// Builds the config of an endpoint's delivery, which fixes only the policy. The placeholder
    /// URL is never contacted: each attempt uses the endpoint's current URL, headers and secrets.
    pub fn from_policy(policy: Option<v1::RetryPolicy>) -> Self {
        Self { url: "http://unused.invalid/".into(), policy, ..Self::default() }
    }
}
