//! The stored form of a [`LogEvent`].

use bytes::Bytes;
use hookproof_proto::v1;
use prost::{Message, Oneof};
use prost_types::{Duration, Timestamp};

use crate::{
    domain::{
        event_log::{LogEvent, LogEventKind},
        ids::{DeliveryId, LogPosition},
        time::WallTime,
    },
    store::error::{Result, StoreError},
};

#[derive(PartialEq, Message)]
pub struct EventRecord {
    #[prost(uint64, tag = "1")]
    delivery: u64,
    #[prost(uint64, tag = "2")]
    previous: u64,
    #[prost(int64, tag = "3")]
    time: i64,
    #[prost(uint32, tag = "4")]
    run: u32,
    /// 0 unless the event is an attempt that followed a delay.
    #[prost(int64, tag = "5")]
    delay_started_at: i64,
    #[prost(oneof = "KindRecord", tags = "6, 7, 8, 9, 15")]
    kind: Option<KindRecord>,
}

#[derive(PartialEq, Oneof)]
#[expect(clippy::large_enum_variant, reason = "a box would add an allocation to each attempt")]
enum KindRecord {
    #[prost(message, tag = "6")]
    Accepted(()),
    #[prost(message, tag = "7")]
    Attempt(AttemptRecord),
    #[prost(message, tag = "8")]
    Outcome(OutcomeRecord),
    #[prost(message, tag = "9")]
    Replayed(ReplayRecord),
    /// An `EventRecord` that has only its kind, encrypted.
    #[prost(bytes = "bytes", tag = "15")]
    Encrypted(Bytes),
}

#[derive(PartialEq, Message)]
struct AttemptRecord {
    #[prost(uint32, tag = "1")]
    number: u32,
    #[prost(message, optional, tag = "2")]
    scheduled_time: Option<Timestamp>,
    #[prost(message, optional, tag = "3")]
    start_time: Option<Timestamp>,
    #[prost(message, optional, tag = "4")]
    duration: Option<Duration>,
    #[prost(message, optional, tag = "5")]
    reply: Option<ReplyRecord>,
    #[prost(message, optional, tag = "6")]
    planned_delay: Option<Duration>,
    #[prost(message, optional, tag = "7")]
    retry_after: Option<Duration>,
    #[prost(uint32, tag = "8")]
    run: u32,
    #[prost(bool, tag = "9")]
    hastened: bool,
    #[prost(message, optional, tag = "10")]
    endpoint_wait: Option<Duration>,
    #[prost(message, optional, tag = "11")]
    earliest_retry_delay: Option<Duration>,
    #[prost(message, optional, boxed, tag = "20")]
    endpoint_change: Option<Box<EndpointChangeRecord>>,
}

#[derive(PartialEq, Message)]
struct EndpointChangeRecord {
    #[prost(string, tag = "1")]
    tenant: String,
    #[prost(string, tag = "2")]
    endpoint_id: String,
    #[prost(int32, tag = "3")]
    kind: i32,
    #[prost(string, tag = "4")]
    reason: String,
}

#[derive(PartialEq, Message)]
struct ReplyRecord {
    #[prost(uint32, tag = "1")]
    status: u32,
    #[prost(message, repeated, tag = "2")]
    headers: Vec<HeaderRecord>,
    #[prost(bytes = "bytes", tag = "3")]
    body: Bytes,
    #[prost(int32, tag = "4")]
    failure: i32,
    #[prost(string, tag = "5")]
    detail: String,
}

#[derive(PartialEq, Message)]
struct HeaderRecord {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(PartialEq, Message)]
struct OutcomeRecord {
    #[prost(int32, tag = "1")]
    state: i32,
    #[prost(int32, tag = "2")]
    reason: i32,
    #[prost(uint32, tag = "3")]
    attempts: u32,
    #[prost(uint32, tag = "4")]
    last_status: u32,
    #[prost(string, tag = "5")]
    detail: String,
    #[prost(uint32, tag = "6")]
    run: u32,
}

#[derive(PartialEq, Message)]
struct ReplayRecord {
    #[prost(message, optional, tag = "1")]
    time: Option<Timestamp>,
    #[prost(string, tag = "2")]
    operator: String,
    #[prost(string, tag = "3")]
    reason: String,
}

/// The one field of an [`EventRecord`] that is needed to follow a chain of events.
#[derive(PartialEq, Message)]
struct ChainLink {
    #[prost(uint64, tag = "2")]
    previous: u64,
}

pub fn decode_event_record(bytes: &[u8]) -> Result<EventRecord> {
    let record = EventRecord::decode(bytes)?;
    if record.kind.is_none() { Err(build_kind_error(record.delivery)) } else { Ok(record) }
}

fn build_kind_error(delivery: u64) -> StoreError {
    StoreError::Damaged(format!("an event of delivery {delivery} has an unknown kind"))
}

/// Decodes only [`LogEvent::previous`] from an encoded event.
pub fn decode_previous_position(bytes: &[u8]) -> Result<LogPosition> {
    Ok(LogPosition(ChainLink::decode(bytes)?.previous))
}

impl EventRecord {
    pub fn get_delivery_id(&self) -> DeliveryId {
        DeliveryId(self.delivery)
    }

    pub fn get_previous_position(&self) -> LogPosition {
        LogPosition(self.previous)
    }

    pub fn set_previous_position(&mut self, position: LogPosition) {
        self.previous = position.0;
    }

    /// Leaves the links and times readable, since stores follow the chain of events without a key.
    pub fn encrypt_kind(&self, encrypt: impl FnOnce(&[u8]) -> Bytes) -> Self {
        let kind = self.kind.as_ref().map(|kind| match kind {
            KindRecord::Accepted(()) => KindRecord::Accepted(()),
            kind => {
                let mut plaintext = Vec::with_capacity(kind.encoded_len());
                kind.encode(&mut plaintext);
                KindRecord::Encrypted(encrypt(&plaintext))
            }
        });
        Self { kind, ..*self }
    }

    pub fn decrypt_kind(self, decrypt: impl FnOnce(&Bytes) -> Result<Bytes>) -> Result<Self> {
        let Some(KindRecord::Encrypted(ciphertext)) = &self.kind else { return Ok(self) };
        Ok(Self { kind: Self::decode(decrypt(ciphertext)?)?.kind, ..self })
    }
}

impl From<LogEvent> for EventRecord {
    fn from(LogEvent { delivery, previous, time, run, kind }: LogEvent) -> Self {
        let (kind, delay_started_at) = match kind {
            LogEventKind::Accepted => (KindRecord::Accepted(()), None),
            LogEventKind::Attempt { attempt, delay_started_at } => {
                (KindRecord::Attempt(attempt.into()), delay_started_at)
            }
            LogEventKind::Outcome(outcome) => {
                let v1::Outcome { state, reason, attempts, last_status, detail, run } = outcome;
                let record = OutcomeRecord { state, reason, attempts, last_status, detail, run };
                (KindRecord::Outcome(record), None)
            }
            LogEventKind::Replayed(v1::ReplayRecord { time, operator, reason }) => {
                (KindRecord::Replayed(ReplayRecord { time, operator, reason }), None)
            }
        };
        Self {
            delivery: delivery.0,
            previous: previous.0,
            time: time.as_micros(),
            run,
            delay_started_at: delay_started_at.map_or(0, WallTime::as_micros),
            kind: Some(kind),
        }
    }
}

impl TryFrom<EventRecord> for LogEvent {
    type Error = StoreError;

    fn try_from(record: EventRecord) -> Result<Self> {
        let EventRecord { delivery, previous, time, run, delay_started_at, kind } = record;
        let kind = match kind {
            Some(KindRecord::Accepted(())) => LogEventKind::Accepted,
            Some(KindRecord::Attempt(attempt)) => LogEventKind::Attempt {
                attempt: attempt.into(),
                delay_started_at: (delay_started_at != 0)
                    .then_some(WallTime::from_micros(delay_started_at)),
            },
            Some(KindRecord::Outcome(outcome)) => {
                let OutcomeRecord { state, reason, attempts, last_status, detail, run } = outcome;
                LogEventKind::Outcome(v1::Outcome {
                    state,
                    reason,
                    attempts,
                    last_status,
                    detail,
                    run,
                })
            }
            Some(KindRecord::Replayed(ReplayRecord { time, operator, reason })) => {
                LogEventKind::Replayed(v1::ReplayRecord { time, operator, reason })
            }
            Some(KindRecord::Encrypted(_)) | None => return Err(build_kind_error(delivery)),
        };
        let time = WallTime::from_micros(time);
        Ok(Self { delivery: delivery.into(), previous: previous.into(), time, run, kind })
    }
}

impl From<v1::Attempt> for AttemptRecord {
    fn from(attempt: v1::Attempt) -> Self {
        let v1::Attempt {
            number,
            scheduled_time,
            start_time,
            duration,
            reply,
            planned_delay,
            retry_after,
            run,
            hastened,
            endpoint_wait,
            earliest_retry_delay,
            endpoint_change,
        } = attempt;
        let endpoint_change =
            endpoint_change.map(|v1::EndpointChange { tenant, endpoint_id, kind, reason }| {
                Box::new(EndpointChangeRecord { tenant, endpoint_id, kind, reason })
            });
        let reply = reply.map(Into::into);
        Self {
            number,
            scheduled_time,
            start_time,
            duration,
            reply,
            planned_delay,
            retry_after,
            run,
            hastened,
            endpoint_wait,
            earliest_retry_delay,
            endpoint_change,
        }
    }
}

impl From<AttemptRecord> for v1::Attempt {
    fn from(record: AttemptRecord) -> Self {
        Self {
            number: record.number,
            scheduled_time: record.scheduled_time,
            start_time: record.start_time,
            duration: record.duration,
            reply: record.reply.map(Into::into),
            planned_delay: record.planned_delay,
            retry_after: record.retry_after,
            run: record.run,
            hastened: record.hastened,
            endpoint_wait: record.endpoint_wait,
            earliest_retry_delay: record.earliest_retry_delay,
            endpoint_change: record.endpoint_change.map(|change| {
                let EndpointChangeRecord { tenant, endpoint_id, kind, reason } = *change;
                v1::EndpointChange { tenant, endpoint_id, kind, reason }
            }),
        }
    }
}

impl From<v1::Reply> for ReplyRecord {
    fn from(v1::Reply { status, headers, body, failure, detail }: v1::Reply) -> Self {
        // Only the verifier sets the original name and value.
        let to_record = |v1::Header { name, value, original_name: _, original_value: _ }| {
            HeaderRecord { name, value }
        };
        Self {
            status,
            headers: headers.into_iter().map(to_record).collect(),
            body,
            failure,
            detail,
        }
    }
}

impl From<ReplyRecord> for v1::Reply {
    fn from(ReplyRecord { status, headers, body, failure, detail }: ReplyRecord) -> Self {
        let to_header =
            |HeaderRecord { name, value }| v1::Header { name, value, ..Default::default() };
        Self {
            status,
            headers: headers.into_iter().map(to_header).collect(),
            body,
            failure,
            detail,
        }
    }
}
