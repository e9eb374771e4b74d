//! The stored form of a [`DeliveryConfig`]. Enqueue compares these bytes to detect a conflict.

use std::collections::BTreeMap;

use hookproof_proto::v1;
use prost::{DecodeError, Message};
use prost_types::Duration;

use crate::domain::delivery_config::DeliveryConfig;

/// The caller must have expanded the policy's preset.
pub fn encode_config(config: DeliveryConfig) -> Vec<u8> {
    let DeliveryConfig { url, headers, policy, signing } = config;
    let (policy, signing) = (policy.map(Into::into), signing.map(Into::into));
    ConfigRecord { url, headers, policy, signing }.encode_to_vec()
}

pub fn decode_config(bytes: &[u8]) -> Result<DeliveryConfig, DecodeError> {
    let ConfigRecord { url, headers, policy, signing } = ConfigRecord::decode(bytes)?;
    let (policy, signing) = (policy.map(Into::into), signing.map(Into::into));
    Ok(DeliveryConfig { url, headers, policy, signing })
}

#[derive(Message)]
#[prost(skip_debug)]
struct ConfigRecord {
    #[prost(string, tag = "1")]
    url: String,
    #[prost(btree_map = "string, string", tag = "2")]
    headers: BTreeMap<String, String>,
    #[prost(message, optional, tag = "3")]
    policy: Option<PolicyRecord>,
    #[prost(message, optional, tag = "4")]
    signing: Option<SigningRecord>,
}

#[derive(Message)]
pub(super) struct PolicyRecord {
    #[prost(uint32, optional, tag = "1")]
    max_attempts: Option<u32>,
    #[prost(message, optional, tag = "2")]
    base_delay: Option<Duration>,
    #[prost(double, optional, tag = "3")]
    multiplier: Option<f64>,
    #[prost(message, optional, tag = "4")]
    max_delay: Option<Duration>,
    #[prost(message, repeated, tag = "5")]
    schedule: Vec<Duration>,
    #[prost(int32, tag = "6")]
    jitter: i32,
    #[prost(double, optional, tag = "7")]
    jitter_ratio: Option<f64>,
    #[prost(bool, tag = "8")]
    cap_after_jitter: bool,
    #[prost(string, repeated, tag = "9")]
    retry_on: Vec<String>,
    #[prost(int32, tag = "10")]
    retry_after: i32,
    #[prost(message, optional, tag = "11")]
    max_retry_after: Option<Duration>,
    #[prost(message, optional, tag = "12")]
    attempt_timeout: Option<Duration>,
    #[prost(message, optional, tag = "13")]
    max_age: Option<Duration>,
    #[prost(double, optional, tag = "14")]
    time_scale: Option<f64>,
    #[prost(uint64, optional, tag = "15")]
    seed: Option<u64>,
    #[prost(message, repeated, tag = "16")]
    windows: Vec<WindowRecord>,
    #[prost(bool, tag = "18")]
    follow_redirects: bool,
    #[prost(bool, tag = "19")]
    unlimited_attempts: bool,
    #[prost(int32, tag = "20")]
    max_age_mode: i32,
    #[prost(uint32, repeated, tag = "21")]
    retry_after_on: Vec<u32>,
    #[prost(bool, tag = "22")]
    retry_after_jitter: bool,
    #[prost(bool, tag = "23")]
    instant_retry_on_reset: bool,
    #[prost(message, optional, tag = "24")]
    jitter_amount: Option<Duration>,
    #[prost(bool, tag = "25")]
    jitter_amount_grows: bool,
    #[prost(double, optional, tag = "26")]
    exponent: Option<f64>,
    #[prost(message, optional, tag = "27")]
    delay_offset: Option<Duration>,
    #[prost(bool, tag = "28")]
    count_from_zero: bool,
}

#[derive(Message)]
struct WindowRecord {
    #[prost(message, optional, tag = "1")]
    min: Option<Duration>,
    #[prost(message, optional, tag = "2")]
    max: Option<Duration>,
}

#[derive(Message)]
#[prost(skip_debug)]
pub(super) struct SigningRecord {
    #[prost(string, tag = "1")]
    scheme: String,
    #[prost(string, repeated, tag = "2")]
    secrets: Vec<String>,
    #[prost(message, optional, tag = "3")]
    tolerance: Option<Duration>,
    #[prost(message, optional, tag = "4")]
    custom: Option<CustomSchemeRecord>,
}

#[derive(Message)]
struct CustomSchemeRecord {
    #[prost(string, tag = "1")]
    signature_header: String,
    #[prost(string, tag = "2")]
    signature_format: String,
    #[prost(string, tag = "3")]
    signed_content: String,
    #[prost(string, tag = "4")]
    timestamp_header: String,
    #[prost(string, tag = "5")]
    id_header: String,
    #[prost(string, tag = "6")]
    hash: String,
}

impl From<v1::RetryPolicy> for PolicyRecord {
    fn from(policy: v1::RetryPolicy) -> Self {
        // A new field at its default value must be left unset in the record. Otherwise an Enqueue
        // that is repeated across an upgrade conflicts with its own stored delivery.
        let v1::RetryPolicy {
            max_attempts,
            base_delay,
            multiplier,
            max_delay,
            schedule,
            windows,
            jitter,
            jitter_ratio,
            cap_after_jitter,
            retry_on,
            retry_after,
            max_retry_after,
            attempt_timeout,
            max_age,
            time_scale,
            seed,
            preset,
            follow_redirects,
            unlimited_attempts,
            max_age_mode,
            retry_after_on,
            retry_after_jitter,
            instant_retry_on_reset,
            jitter_amount,
            jitter_amount_grows,
            exponent,
            delay_offset,
            count_from_zero,
        } = policy;
        assert!(preset.is_none(), "a preset is stored only as the fields that it expands to");
        Self {
            max_attempts,
            base_delay,
            multiplier,
            max_delay,
            schedule,
            jitter,
            jitter_ratio,
            cap_after_jitter,
            retry_on,
            retry_after,
            max_retry_after,
            attempt_timeout,
            max_age,
            time_scale,
            seed,
            windows: windows
                .into_iter()
                .map(|v1::Window { min, max }| WindowRecord { min, max })
                .collect(),
            follow_redirects,
            unlimited_attempts,
            max_age_mode,
            retry_after_on,
            retry_after_jitter,
            instant_retry_on_reset,
            jitter_amount,
            jitter_amount_grows,
            exponent,
            delay_offset,
            count_from_zero,
        }
    }
}

impl From<PolicyRecord> for v1::RetryPolicy {
    fn from(record: PolicyRecord) -> Self {
        let windows = record.windows.into_iter();
        Self {
            max_attempts: record.max_attempts,
            base_delay: record.base_delay,
            multiplier: record.multiplier,
            max_delay: record.max_delay,
            schedule: record.schedule,
            windows: windows.map(|WindowRecord { min, max }| v1::Window { min, max }).collect(),
            jitter: record.jitter,
            jitter_ratio: record.jitter_ratio,
            cap_after_jitter: record.cap_after_jitter,
            retry_on: record.retry_on,
            retry_after: record.retry_after,
            max_retry_after: record.max_retry_after,
            attempt_timeout: record.attempt_timeout,
            max_age: record.max_age,
            time_scale: record.time_scale,
            seed: record.seed,
            preset: None,
            follow_redirects: record.follow_redirects,
            unlimited_attempts: record.unlimited_attempts,
            max_age_mode: record.max_age_mode,
            retry_after_on: record.retry_after_on,
            retry_after_jitter: record.retry_after_jitter,
            instant_retry_on_reset: record.instant_retry_on_reset,
            jitter_amount: record.jitter_amount,
            jitter_amount_grows: record.jitter_amount_grows,
            exponent: record.exponent,
            delay_offset: record.delay_offset,
            count_from_zero: record.count_from_zero,
        }
    }
}

impl From<v1::Signing> for SigningRecord {
    fn from(v1::Signing { scheme, secrets, tolerance, custom }: v1::Signing) -> Self {
        Self { scheme, secrets, tolerance, custom: custom.map(Into::into) }
    }
}

impl From<SigningRecord> for v1::Signing {
    fn from(SigningRecord { scheme, secrets, tolerance, custom }: SigningRecord) -> Self {
        Self { scheme, secrets, tolerance, custom: custom.map(Into::into) }
    }
}

impl From<v1::CustomScheme> for CustomSchemeRecord {
    fn from(scheme: v1::CustomScheme) -> Self {
        let v1::CustomScheme {
            signature_header,
            signature_format,
            signed_content,
            timestamp_header,
            id_header,
            hash,
        } = scheme;
        Self {
            signature_header,
            signature_format,
            signed_content,
            timestamp_header,
            id_header,
            hash,
        }
    }
}

impl From<CustomSchemeRecord> for v1::CustomScheme {
    fn from(record: CustomSchemeRecord) -> Self {
        Self {
            signature_header: record.signature_header,
            signature_format: record.signature_format,
            signed_content: record.signed_content,
            timestamp_header: record.timestamp_header,
            id_header: record.id_header,
            hash: record.hash,
        }
    }
}
