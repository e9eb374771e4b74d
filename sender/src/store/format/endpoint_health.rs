//! The stored form of an [`EndpointHealth`].

use hookproof_proto::v1;
use prost::Message;

use super::delivery::{decode_optional_time, encode_optional_time};
use crate::domain::{
    circuit_breaker::{CircuitBreaker, EventTypeState},
    endpoint_health::{EndpointHealth, RecentResults},
    ids::{DeliveryId, EventTypeId},
};

#[derive(Message)]
pub struct HealthRecord {
    #[prost(int64, tag = "1")]
    paused_until: i64,
    #[prost(int64, tag = "2")]
    next_permit_at: i64,
    #[prost(uint32, tag = "3")]
    consecutive_failures: u32,
    #[prost(int64, tag = "4")]
    next_probe_at: i64,
    #[prost(int64, tag = "5")]
    failing_since: i64,
    #[prost(int64, tag = "6")]
    last_failure_at: i64,
    #[prost(int64, tag = "7")]
    limit_lifted_at: i64,
    #[prost(message, repeated, tag = "8")]
    event_types: Vec<EventTypeRecord>,
    #[prost(bool, tag = "9")]
    is_unreachable: bool,
    #[prost(int64, tag = "10")]
    scan_start_time: i64,
    #[prost(uint64, tag = "11")]
    scan_start_delivery: u64,
    #[prost(uint64, optional, tag = "12")]
    untried_delivery: Option<u64>,
    #[prost(message, optional, tag = "13")]
    last_error: Option<ErrorRecord>,
    #[prost(uint64, tag = "14")]
    recent_failure_bits: u64,
    #[prost(uint32, tag = "15")]
    recent_attempt_count: u32,
}

/// A type with neither `is_testing` nor `passing_failures` is held.
#[derive(Message)]
struct EventTypeRecord {
    #[prost(fixed64, tag = "1")]
    id: u64,
    #[prost(bool, tag = "2")]
    is_testing: bool,
    #[prost(uint32, optional, tag = "3")]
    passing_failures: Option<u32>,
}

#[derive(Message)]
struct ErrorRecord {
    #[prost(uint32, tag = "1")]
    status: u32,
    #[prost(int32, tag = "2")]
    failure: i32,
    #[prost(string, tag = "3")]
    detail: String,
}

fn encode_event_type((id, state): (EventTypeId, EventTypeState)) -> EventTypeRecord {
    let passing_failures = match state {
        EventTypeState::Passing { consecutive_failures } => Some(consecutive_failures),
        EventTypeState::Held | EventTypeState::Testing => None,
    };
    EventTypeRecord { id: id.0, is_testing: state == EventTypeState::Testing, passing_failures }
}

fn decode_event_type(record: EventTypeRecord) -> (EventTypeId, EventTypeState) {
    let state = match record.passing_failures {
        Some(consecutive_failures) => EventTypeState::Passing { consecutive_failures },
        None if record.is_testing => EventTypeState::Testing,
        None => EventTypeState::Held,
    };
    (EventTypeId(record.id), state)
}

impl From<EndpointHealth> for HealthRecord {
    fn from(health: EndpointHealth) -> Self {
        let breaker = health.breaker;
        let (scan_start_time, scan_start_delivery) = breaker.scan_start.unzip();
        let encode_error =
            |v1::Reply { status, failure, detail, .. }| ErrorRecord { status, failure, detail };
        Self {
            paused_until: encode_optional_time(health.paused_until),
            next_permit_at: encode_optional_time(health.next_permit_at),
            consecutive_failures: breaker.consecutive_failures,
            next_probe_at: encode_optional_time(breaker.next_probe_at),
            failing_since: encode_optional_time(health.failing_since),
            last_failure_at: encode_optional_time(health.last_failure_at),
            limit_lifted_at: encode_optional_time(health.limit_lifted_at),
            event_types: breaker.event_types.into_iter().map(encode_event_type).collect(),
            is_unreachable: breaker.is_unreachable,
            scan_start_time: encode_optional_time(scan_start_time),
            scan_start_delivery: scan_start_delivery.unwrap_or_default().0,
            untried_delivery: breaker.untried_delivery.map(u64::from),
            last_error: health.last_error.map(encode_error),
            recent_failure_bits: health.recent_results.failure_bits,
            recent_attempt_count: health.recent_results.attempt_count,
        }
    }
}

impl From<HealthRecord> for EndpointHealth {
    fn from(record: HealthRecord) -> Self {
        let decode_error = |ErrorRecord { status, failure, detail }| v1::Reply {
            status,
            failure,
            detail,
            ..v1::Reply::default()
        };
        Self {
            paused_until: decode_optional_time(record.paused_until),
            next_permit_at: decode_optional_time(record.next_permit_at),
            breaker: CircuitBreaker {
                consecutive_failures: record.consecutive_failures,
                next_probe_at: decode_optional_time(record.next_probe_at),
                event_types: record.event_types.into_iter().map(decode_event_type).collect(),
                is_unreachable: record.is_unreachable,
                scan_start: decode_optional_time(record.scan_start_time)
                    .map(|time| (time, DeliveryId(record.scan_start_delivery))),
                untried_delivery: record.untried_delivery.map(DeliveryId),
            },
            failing_since: decode_optional_time(record.failing_since),
            last_failure_at: decode_optional_time(record.last_failure_at),
            last_error: record.last_error.map(decode_error),
            limit_lifted_at: decode_optional_time(record.limit_lifted_at),
            recent_results: RecentResults {
                failure_bits: record.recent_failure_bits,
                attempt_count: record.recent_attempt_count,
            },
        }
    }
}
