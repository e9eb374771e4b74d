//! Pins the stored bytes. The expected values were produced by the code of format 1 as released in
//! version 0.1.0, and must never be updated.

use hookproof_proto::v1;
use prost::Message;
use prost_types::{Duration, Timestamp};

use crate::{
    domain::{
        circuit_breaker::CircuitBreaker,
        delivery_config::DeliveryConfig,
        delivery_state::{Claim, Delivery, DeliveryState, HistoryLinks, OrderingLinks, Schedule},
        endpoint::{Endpoint, PreviousSecret},
        endpoint_health::EndpointHealth,
        event_log::{LogEvent, LogEventKind},
        ids::{DeduplicationKey, OrderingGroupId, QueueId, Scope},
        metadata::StoreMetadata,
        retry::RunProgress,
        time::{ClockOffset, MonotonicTime, WallTime},
    },
    parsed_config::ParsedConfig,
    store::format::{
        BulkCursor, DeliveryRecord, DeliverySpec, EndpointRecord, EventRecord, ExportLease,
        IdempotencyRecord, MetadataRecord, PublishedEventRecord, RecipientRecord, TraceContext,
        UnmatchedEventRecord, compute_publish_fingerprint, compute_replay_fingerprint,
        decode_config, decode_delivery, decode_event_record, encode_config, keys,
    },
};

const URL: &str = "https://example.test/hook";

fn to_duration(seconds: i64) -> Option<Duration> {
    Some(Duration { seconds, nanos: 0 })
}

fn to_timestamp(seconds: i64) -> Option<Timestamp> {
    Some(Timestamp { seconds, nanos: 0 })
}

fn to_time(micros: i64) -> MonotonicTime {
    MonotonicTime::from_micros(micros)
}

fn encode_hex(record: impl Message) -> String {
    hex::encode(record.encode_to_vec())
}

/// Sets every stored field to a distinct value, so the policy is not a valid one.
fn build_full_policy() -> v1::RetryPolicy {
    v1::RetryPolicy {
        max_attempts: Some(1),
        base_delay: to_duration(2),
        multiplier: Some(3.0),
        max_delay: to_duration(4),
        schedule: Vec::from_iter(to_duration(5)),
        jitter: 2,
        jitter_ratio: Some(0.5),
        cap_after_jitter: true,
        retry_on: vec!["5xx".into()],
        retry_after: 3,
        max_retry_after: to_duration(11),
        attempt_timeout: to_duration(12),
        max_age: to_duration(13),
        time_scale: Some(14.0),
        seed: Some(15),
        windows: vec![v1::Window { min: to_duration(16), max: to_duration(17) }],
        ..Default::default()
    }
}

fn build_full_signing() -> v1::Signing {
    let [signature_header, signature_format, signed_content, timestamp_header, id_header] =
        ["a", "b", "c", "d", "e"].map(String::from);
    let custom = v1::CustomScheme {
        signature_header,
        signature_format,
        signed_content,
        timestamp_header,
        id_header,
        ..Default::default()
    };
    v1::Signing {
        scheme: "s".into(),
        secrets: vec!["k".into()],
        tolerance: to_duration(3),
        custom: Some(custom),
    }
}

fn build_full_settings() -> v1::Endpoint {
    v1::Endpoint {
        tenant: "t".into(),
        id: "i".into(),
        url: "u".into(),
        event_types: vec!["e".into()],
        headers: [("h".into(), "v".into())].into(),
        policy: Some(Default::default()),
        signing: Some(Default::default()),
        rate_limit: Some(8.0),
        max_in_flight: Some(9),
        disabled: true,
        disabled_reason: "r".into(),
        disable_after: to_duration(12),
    }
}

fn build_full_attempt() -> v1::Attempt {
    let headers = vec![v1::Header { name: "n".into(), value: "v".into(), ..Default::default() }];
    v1::Attempt {
        number: 1,
        scheduled_time: to_timestamp(2),
        start_time: to_timestamp(3),
        duration: to_duration(4),
        reply: Some(v1::Reply {
            status: 5,
            headers,
            body: "b".into(),
            failure: 6,
            detail: "d".into(),
        }),
        planned_delay: to_duration(6),
        retry_after: to_duration(7),
        run: 8,
        hastened: true,
        ..Default::default()
    }
}

fn build_full_filter() -> v1::DeliveryFilter {
    v1::DeliveryFilter {
        delivery_ids: vec!["d".into()],
        event_id: "e".into(),
        states: vec![3, 4],
        url_prefix: "u".into(),
        labels: [("l".into(), "v".into())].into(),
        accepted_after: to_timestamp(6),
        accepted_before: to_timestamp(7),
    }
}

fn encode_canonical_config(policy: Option<v1::RetryPolicy>) -> String {
    let headers = [("X-Key".into(), "v".into())].into();
    let config = DeliveryConfig { url: URL.into(), headers, policy, signing: None };
    hex::encode(ParsedConfig::new(config).unwrap().canonical_bytes)
}

#[test]
fn config_bytes_match_the_release() {
    let config = DeliveryConfig {
        url: "u".into(),
        headers: [("h".into(), "v".into())].into(),
        policy: Some(build_full_policy()),
        signing: Some(build_full_signing()),
    };
    let bytes = encode_config(config.clone());
    assert_eq!(
        hex::encode(&bytes),
        "0a017512060a01681201761a4d080112020802190000000000000840220208042a020805300239000000\
         000000e03f40014a0335787850035a02080b6202080c6a02080d710000000000002c40780f8201080a02\
         081012020811221b0a017312016b1a020803220f0a01611201621a01632201642a0165"
    );
    assert!(decode_config(&bytes).unwrap() == config);
}

/// A repeated Enqueue is a duplicate only if these bytes equal the stored ones.
#[test]
fn canonical_config_with_default_policy_matches_the_release() {
    assert_eq!(
        encode_canonical_config(None),
        "0a1968747470733a2f2f6578616d706c652e746573742f686f6f6b120a0a05782d6b65791201761a5908\
         0a12020805190000000000000840220408a099023002399a9999999999c93f4a033430384a033432394a\
         033578784a0774696d656f75744a0a636f6e6e656374696f6e50015a040880a3056202080f7100000000\
         0000f03f"
    );
}

#[test]
fn preset_is_stored_as_the_fields_that_it_expands_to() {
    let preset = v1::RetryPolicy { preset: Some("svix".into()), ..Default::default() };
    let fields = preset.expand_preset().unwrap().into_owned();
    let stored = encode_canonical_config(Some(preset));
    assert_eq!(stored, encode_canonical_config(Some(fields)));
    assert_ne!(stored, encode_canonical_config(None));
}

#[test]
fn later_policy_fields_keep_their_tags() {
    let policy = v1::RetryPolicy {
        follow_redirects: true,
        unlimited_attempts: true,
        max_age_mode: 3,
        retry_after_on: vec![429],
        retry_after_jitter: true,
        instant_retry_on_reset: true,
        jitter_amount: to_duration(24),
        jitter_amount_grows: true,
        exponent: Some(4.0),
        delay_offset: to_duration(27),
        count_from_zero: true,
        ..Default::default()
    };
    let record = super::config::PolicyRecord::from(policy.clone());
    assert_eq!(
        hex::encode(prost::Message::encode_to_vec(&record)),
        "900101980101a00103aa0102ad03b00101b80101c201020818c80101d1010000000000001040da0102081be00101"
    );
    assert_eq!(v1::RetryPolicy::from(record), policy);
}

#[test]
fn delivery_bytes_match_the_release() {
    let state = DeliveryState::InFlight {
        schedule: Schedule {
            due_at: to_time(5),
            delay_started_at: Some(to_time(6)),
            hastened: true,
        },
        claim: Claim {
            claimed_at: to_time(7),
            owner: 8.into(),
            limited_until: None,
            cancel_requested: false,
        },
        progress: RunProgress {
            attempt_count: 11,
            failure_count: 12,
            consecutive_interruptions: 13,
            age: std::time::Duration::from_micros(14),
            last_status: 15,
            skip_delay_after: vec![18],
            ..RunProgress::default()
        },
    };
    let mut delivery = Delivery {
        queue: 2.into(),
        deduplication_key: 3.into(),
        accepted_at: to_time(4),
        attempt_count: 9,
        run: 10,
        state,
        history: HistoryLinks {
            last_event: 19.into(),
            last_attempt: 20.into(),
            replays: vec![21.into()],
        },
        ordering: Some(OrderingLinks {
            group: OrderingGroupId::new(Scope(22), "key").unwrap(),
            previous: Some(23.into()),
            next: Some(24.into()),
        }),
    };
    let assert_stored_as = |delivery: &Delivery, expected: &str| {
        assert_eq!(encode_hex(DeliveryRecord::from(delivery)), expected);
        assert_eq!(&decode_delivery(&hex::decode(expected).unwrap()).unwrap(), delivery);
    };
    assert_stored_as(
        &delivery,
        "0802110200000000000000190300000000000000200428053006380740084809500a580b600c680d700e\
         780f88010192010112980113a00114aa010115b201126f173bb582e6ee4075a9b715fb4454e5f400b801\
         17c00118",
    );
    let mut with_later_fields = delivery.clone();
    if let DeliveryState::InFlight { progress, .. } = &mut with_later_fields.state {
        progress.is_instant_retry = true;
        progress.previous_delay = std::time::Duration::from_micros(27);
    }
    assert_stored_as(
        &with_later_fields,
        &(encode_hex(DeliveryRecord::from(&delivery)) + "d00101d8011b"),
    );
    delivery.request_cancellation();
    assert_stored_as(
        &delivery,
        "0802110200000000000000190300000000000000200428053006380740084809500a580b600c680d700e\
         780f80010188010192010112980113a00114aa010115b201126f173bb582e6ee4075a9b715fb4454e5f4\
         00b80117c00118",
    );
    delivery.state = DeliveryState::DeadLettered { ended_at: to_time(5) };
    delivery.ordering = None;
    assert_stored_as(
        &delivery,
        "0804110200000000000000190300000000000000200428054809500a980113a00114aa010115",
    );
}

#[test]
fn event_bytes_match_the_release() {
    let delay_started_at = Some(WallTime::from_micros(5));
    let outcome = v1::Outcome {
        state: 4,
        reason: 2,
        attempts: 3,
        last_status: 500,
        detail: "d".into(),
        run: 6,
    };
    let replay =
        v1::ReplayRecord { time: to_timestamp(1), operator: "o".into(), reason: "r".into() };
    for (kind, expected) in [
        (LogEventKind::Accepted, "08011002180320043200"),
        (
            LogEventKind::Attempt { attempt: build_full_attempt(), delay_started_at },
            "080110021803200428053a2e0801120208021a020803220208042a12080512060a016e1201761a016220\
         062a0164320208063a02080740084801",
        ),
        (LogEventKind::Outcome(outcome), "0801100218032004420e08041002180320f4032a01643006"),
        (LogEventKind::Replayed(replay), "08011002180320044a0a0a02080112016f1a0172"),
    ] {
        let time = WallTime::from_micros(3);
        let event = LogEvent { delivery: 1.into(), previous: 2.into(), time, run: 4, kind };
        let record = decode_event_record(&hex::decode(expected).unwrap()).unwrap();
        assert_eq!(LogEvent::try_from(record).unwrap(), event);
        assert_eq!(encode_hex(EventRecord::from(event)), expected);
    }
}

#[test]
fn endpoint_bytes_match_the_release() {
    let [paused_until, next_permit_at, next_probe_at, failing_since, last_failure_at] =
        [1, 2, 4, 5, 6].map(|micros| Some(to_time(micros)));
    let endpoint = Endpoint {
        settings: build_full_settings(),
        previous_secrets: vec![PreviousSecret { secret: "s".into(), expires_at: to_time(2) }],
        health: EndpointHealth {
            paused_until,
            next_permit_at,
            breaker: CircuitBreaker {
                consecutive_failures: 3,
                next_probe_at,
                ..Default::default()
            },
            failing_since,
            last_failure_at,
            ..Default::default()
        },
    };
    assert_eq!(
        encode_hex(EndpointRecord::from(endpoint.clone())),
        "0a2c0a01741201691a01752201652a060a016812017632003a00410000000000002040480950015a0172\
         6202080c12050a017310021a0c080110021803200428053006"
    );
    assert!(Endpoint::from(EndpointRecord::from(endpoint.clone())) == endpoint);
}

#[test]
fn spec_and_metadata_bytes_match_the_release() {
    let mut spec = DeliverySpec::new("e".into(), WallTime::from_micros(5), 7);
    spec.redacted_url = "u".into();
    spec.config = "c".into();
    spec.labels.insert("l".into(), "v".into());
    spec.set_payload_id(6.into());
    spec.trace = Some(TraceContext {
        trace_id: vec![1],
        parent_span_id: 2,
        sampled: true,
        trace_state: "s".into(),
        recorded: false,
    });
    let released = "0a01651201751a016322060a016c12017628053006380740084a110a01011102000000000000001\
                    801220173";
    // Tag 8 is no longer written.
    let expected = released.replace("4008", "");
    assert_eq!(encode_hex(spec), expected);
    let decoded = DeliverySpec::decode(&hex::decode(released).unwrap()[..]).unwrap();
    assert_eq!(encode_hex(decoded), expected);

    let metadata = StoreMetadata {
        last_delivery: 3.into(),
        last_event: 4.into(),
        last_expired_event: 5.into(),
        clock_offset: ClockOffset(-6),
        ..StoreMetadata::new(1, 2)
    };
    assert_eq!(encode_hex(MetadataRecord::from(metadata)), "0d010000001502000000180320042805300b");
    let cursor =
        BulkCursor { processed_through: 3.into(), last_delivery: 4.into(), affected_count: 5 };
    assert_eq!(
        encode_hex(IdempotencyRecord::new(to_time(1), 2, cursor)),
        "0801110200000000000000180320042805"
    );
    assert_eq!(encode_hex(ExportLease::new(1.into(), 2.into(), to_time(3))), "080110021803");
}

#[test]
fn published_event_bytes_and_keys_match_format_2() {
    let mut spec = DeliverySpec::new("e".into(), WallTime::from_micros(5), 7);
    spec.set_payload_id(6.into());
    assert_eq!(encode_hex(spec.to_backfilled(WallTime::from_micros(9))), "0a01652809300638075805");
    let recipients = vec![RecipientRecord::new("i".into(), 3.into(), true)];
    assert_eq!(
        encode_hex(PublishedEventRecord { spec, ordering_key: "k".into(), recipients }),
        "0a090a016528053006380712016b1a070a016910031801"
    );
    assert_eq!(encode_hex(UnmatchedEventRecord::new(to_time(1), vec![2])), "0801120102");
    assert_eq!(
        hex::encode(keys::build_event_key("t", WallTime::from_micros(5), 6.into())),
        "707400800000000000000500000000000000000600"
    );
    assert_eq!(
        hex::encode(keys::build_unmatched_event_key("t", "evt")),
        "754074a5d0684ce6ee7d08c0da89d2bf5700c508c99e30231e27c9bcce19b093c31f"
    );
}

#[test]
fn fingerprints_and_keys_match_the_release() {
    assert_eq!(compute_replay_fingerprint(build_full_filter()), 0x97f65284fab7e354);
    assert_eq!(compute_publish_fingerprint("type", b"payload"), 0x9e4167c658a3e10e);
    assert_eq!(DeduplicationKey::new("evt", Scope::from_url(URL)).0, 0x4074a5d07310e6bf);
    assert_eq!(DeduplicationKey::new("evt", Scope::from_tenant("t")).0, 0x4074a5d00b0749af);
    assert_eq!(QueueId::from_destination("https://example.test", "/hook").0, 0x571af832aa21262);
    for (key, expected) in [
        (keys::build_endpoint_key(QueueId::from_endpoint("t", "i")), "657c86b7d90d51703100"),
        (keys::build_endpoint_name_key("t", "i"), "6e74006900"),
        (keys::build_subscription_key("t", "*", "i"), "7374002a006900"),
        (
            keys::build_publish_key("t", "evt"),
            "72aee0085d56c68c6524148a131c2b4cdd35488b64d9556e1ff0daf4446801d8b100",
        ),
        (
            keys::build_replay_key("r"),
            "727293ba18f272c664fb43d248ec9172af581a2930f75600b4d88b0b295cb859a400",
        ),
    ] {
        assert_eq!(hex::encode(key), expected);
    }
}
