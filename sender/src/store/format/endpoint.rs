//! The stored form of an [`Endpoint`].

use std::collections::BTreeMap;

use hookproof_proto::v1;
use prost::Message;

use super::{
    config::{PolicyRecord, SigningRecord},
    endpoint_health::HealthRecord,
};
use crate::domain::{
    endpoint::{Endpoint, PreviousSecret},
    time::MonotonicTime,
};

#[derive(Message)]
#[prost(skip_debug)]
pub struct EndpointRecord {
    #[prost(message, required, tag = "1")]
    settings: SettingsRecord,
    #[prost(message, repeated, tag = "2")]
    previous_secrets: Vec<SecretRecord>,
    #[prost(message, required, tag = "3")]
    health: HealthRecord,
}

#[derive(Message)]
#[prost(skip_debug)]
struct SettingsRecord {
    #[prost(string, tag = "1")]
    tenant: String,
    #[prost(string, tag = "2")]
    id: String,
    #[prost(string, tag = "3")]
    url: String,
    #[prost(string, repeated, tag = "4")]
    event_types: Vec<String>,
    #[prost(btree_map = "string, string", tag = "5")]
    headers: BTreeMap<String, String>,
    #[prost(message, optional, tag = "6")]
    policy: Option<PolicyRecord>,
    #[prost(message, optional, tag = "7")]
    signing: Option<SigningRecord>,
    #[prost(double, optional, tag = "8")]
    rate_limit: Option<f64>,
    #[prost(uint32, optional, tag = "9")]
    max_in_flight: Option<u32>,
    #[prost(bool, tag = "10")]
    disabled: bool,
    #[prost(string, tag = "11")]
    disabled_reason: String,
    #[prost(message, optional, tag = "12")]
    disable_after: Option<prost_types::Duration>,
}

#[derive(Message)]
#[prost(skip_debug)]
struct SecretRecord {
    #[prost(string, tag = "1")]
    secret: String,
    #[prost(int64, tag = "2")]
    expires_at: i64,
}

impl From<Endpoint> for EndpointRecord {
    fn from(Endpoint { settings, previous_secrets, health }: Endpoint) -> Self {
        let to_record = |PreviousSecret { secret, expires_at }| SecretRecord {
            secret,
            expires_at: expires_at.as_micros(),
        };
        let previous_secrets = previous_secrets.into_iter().map(to_record).collect();
        Self { settings: settings.into(), previous_secrets, health: health.into() }
    }
}

impl From<EndpointRecord> for Endpoint {
    fn from(EndpointRecord { settings, previous_secrets, health }: EndpointRecord) -> Self {
        let to_secret = |SecretRecord { secret, expires_at }| PreviousSecret {
            secret,
            expires_at: MonotonicTime::from_micros(expires_at),
        };
        let previous_secrets = previous_secrets.into_iter().map(to_secret).collect();
        Self { settings: settings.into(), previous_secrets, health: health.into() }
    }
}

impl From<v1::Endpoint> for SettingsRecord {
    fn from(settings: v1::Endpoint) -> Self {
        let v1::Endpoint {
            tenant,
            id,
            url,
            event_types,
            headers,
            policy,
            signing,
            rate_limit,
            max_in_flight,
            disabled,
            disabled_reason,
            disable_after,
        } = settings;
        Self {
            tenant,
            id,
            url,
            event_types,
            headers,
            policy: policy.map(Into::into),
            signing: signing.map(Into::into),
            rate_limit,
            max_in_flight,
            disabled,
            disabled_reason,
            disable_after,
        }
    }
}

impl From<SettingsRecord> for v1::Endpoint {
    fn from(record: SettingsRecord) -> Self {
        Self {
            tenant: record.tenant,
            id: record.id,
            url: record.url,
            event_types: record.event_types,
            headers: record.headers,
            policy: record.policy.map(Into::into),
            signing: record.signing.map(Into::into),
            rate_limit: record.rate_limit,
            max_in_flight: record.max_in_flight,
            disabled: record.disabled,
            disabled_reason: record.disabled_reason,
            disable_after: record.disable_after,
        }
    }
}
