//! The stored form of a [`Delivery`]. A field that the state lacks is zero, and takes no bytes.

use hookproof_proto::v1::State;
use prost::Message;

use super::keys::{build_ordering_group_key, parse_ordering_group_key};
use crate::{
    domain::{
        delivery_state::{Claim, Delivery, DeliveryState, HistoryLinks, OrderingLinks, Schedule},
        ids::{DeliveryId, LogPosition},
        retry::RunProgress,
        time::{MonotonicTime, to_duration, to_micros},
    },
    store::error::{Result, StoreError},
};

#[derive(Message)]
pub struct DeliveryRecord {
    /// The number of a `v1::State`.
    #[prost(int32, tag = "1")]
    state: i32,
    #[prost(fixed64, tag = "2")]
    queue: u64,
    #[prost(fixed64, tag = "3")]
    deduplication_key: u64,
    #[prost(int64, tag = "4")]
    accepted_at: i64,
    #[prost(int64, tag = "5")]
    due_or_ended_at: i64,
    #[prost(int64, tag = "6")]
    delay_started_at: i64,
    #[prost(int64, tag = "7")]
    claimed_at: i64,
    #[prost(uint64, tag = "8")]
    owner: u64,
    #[prost(uint32, tag = "9")]
    attempt_count: u32,
    #[prost(uint32, tag = "10")]
    run: u32,
    #[prost(uint32, tag = "11")]
    run_attempt_count: u32,
    #[prost(uint32, tag = "12")]
    failure_count: u32,
    #[prost(uint32, tag = "13")]
    consecutive_interruptions: u32,
    #[prost(int64, tag = "14")]
    age: i64,
    #[prost(uint32, tag = "15")]
    last_status: u32,
    #[prost(bool, tag = "16")]
    cancel_requested: bool,
    #[prost(bool, tag = "17")]
    hastened: bool,
    #[prost(uint32, repeated, tag = "18")]
    skip_delay_after: Vec<u32>,
    #[prost(uint64, tag = "19")]
    last_event: u64,
    #[prost(uint64, tag = "20")]
    last_attempt: u64,
    #[prost(uint64, repeated, tag = "21")]
    replays: Vec<u64>,
    #[prost(bytes = "vec", tag = "22")]
    ordering_group_key: Vec<u8>,
    #[prost(uint64, tag = "23")]
    previous_in_group: u64,
    #[prost(uint64, tag = "24")]
    next_in_group: u64,
    #[prost(int64, tag = "25")]
    limited_until: i64,
    #[prost(bool, tag = "26")]
    is_instant_retry: bool,
    #[prost(int64, tag = "27")]
    previous_delay: i64,
}

pub fn decode_delivery(bytes: &[u8]) -> Result<Delivery> {
    DeliveryRecord::decode(bytes)?.try_into()
}

/// An absent time is stored as 0.
pub(super) fn encode_optional_time(time: Option<MonotonicTime>) -> i64 {
    time.map_or(0, MonotonicTime::as_micros)
}

pub(super) fn decode_optional_time(micros: i64) -> Option<MonotonicTime> {
    (micros != 0).then_some(MonotonicTime::from_micros(micros))
}

impl DeliveryRecord {
    fn set_run(&mut self, schedule: &Schedule, progress: &RunProgress) {
        let Schedule { due_at, delay_started_at, hastened } = *schedule;
        let RunProgress {
            attempt_count,
            failure_count,
            consecutive_interruptions,
            age,
            last_status,
            skip_delay_after,
            is_instant_retry,
            previous_delay,
        } = progress;
        self.due_or_ended_at = due_at.as_micros();
        self.delay_started_at = encode_optional_time(delay_started_at);
        self.hastened = hastened;
        self.run_attempt_count = *attempt_count;
        self.failure_count = *failure_count;
        self.consecutive_interruptions = *consecutive_interruptions;
        self.age = to_micros(*age);
        self.last_status = *last_status;
        self.skip_delay_after.clone_from(skip_delay_after);
        self.is_instant_retry = *is_instant_retry;
        self.previous_delay = to_micros(*previous_delay);
    }

    fn parse_ordering_links(&self) -> Result<Option<OrderingLinks>> {
        if self.ordering_group_key.is_empty() {
            return Ok(None);
        }
        let group = parse_ordering_group_key(&self.ordering_group_key)
            .ok_or_else(|| StoreError::Damaged("an ordering group key is malformed".into()))?;
        let decode_link = |id| (id != 0).then_some(DeliveryId(id));
        Ok(Some(OrderingLinks {
            group,
            previous: decode_link(self.previous_in_group),
            next: decode_link(self.next_in_group),
        }))
    }
}

impl From<&Delivery> for DeliveryRecord {
    fn from(delivery: &Delivery) -> Self {
        let Delivery {
            queue,
            deduplication_key,
            accepted_at,
            attempt_count,
            run,
            state,
            history,
            ordering,
        } = delivery;
        let HistoryLinks { last_event, last_attempt, replays } = history;
        let mut record = Self {
            state: state.to_proto().into(),
            queue: queue.0,
            deduplication_key: deduplication_key.0,
            accepted_at: accepted_at.as_micros(),
            attempt_count: *attempt_count,
            run: *run,
            last_event: last_event.0,
            last_attempt: last_attempt.0,
            replays: replays.iter().map(|position| position.0).collect(),
            ..Self::default()
        };
        match state {
            DeliveryState::Scheduled { schedule, progress } => record.set_run(schedule, progress),
            DeliveryState::InFlight { schedule, progress, claim } => {
                let Claim { claimed_at, owner, limited_until, cancel_requested } = *claim;
                record.set_run(schedule, progress);
                record.claimed_at = claimed_at.as_micros();
                record.owner = owner.0;
                record.limited_until = encode_optional_time(limited_until);
                record.cancel_requested = cancel_requested;
            }
            DeliveryState::Delivered { ended_at }
            | DeliveryState::DeadLettered { ended_at }
            | DeliveryState::Cancelled { ended_at } => {
                record.due_or_ended_at = ended_at.as_micros()
            }
        }
        if let Some(OrderingLinks { group, previous, next }) = *ordering {
            record.ordering_group_key = build_ordering_group_key(group);
            record.previous_in_group = previous.map_or(0, u64::from);
            record.next_in_group = next.map_or(0, u64::from);
        }
        record
    }
}

impl TryFrom<DeliveryRecord> for Delivery {
    type Error = StoreError;

    fn try_from(record: DeliveryRecord) -> Result<Self> {
        let ordering = record.parse_ordering_links()?;
        let time = MonotonicTime::from_micros(record.due_or_ended_at);
        let schedule = Schedule {
            due_at: time,
            delay_started_at: decode_optional_time(record.delay_started_at),
            hastened: record.hastened,
        };
        let progress = RunProgress {
            attempt_count: record.run_attempt_count,
            failure_count: record.failure_count,
            consecutive_interruptions: record.consecutive_interruptions,
            age: to_duration(record.age),
            last_status: record.last_status,
            skip_delay_after: record.skip_delay_after,
            is_instant_retry: record.is_instant_retry,
            previous_delay: to_duration(record.previous_delay),
        };
        let claim = Claim {
            claimed_at: MonotonicTime::from_micros(record.claimed_at),
            owner: record.owner.into(),
            limited_until: decode_optional_time(record.limited_until),
            cancel_requested: record.cancel_requested,
        };
        let state = match State::try_from(record.state) {
            Ok(State::Scheduled) => DeliveryState::Scheduled { schedule, progress },
            Ok(State::InFlight) => DeliveryState::InFlight { schedule, progress, claim },
            Ok(State::Delivered) => DeliveryState::Delivered { ended_at: time },
            Ok(State::DeadLettered) => DeliveryState::DeadLettered { ended_at: time },
            Ok(State::Cancelled) => DeliveryState::Cancelled { ended_at: time },
            Ok(State::Unspecified) | Err(_) => {
                let cause = format!("a delivery has the unknown state {}", record.state);
                return Err(StoreError::Damaged(cause));
            }
        };
        Ok(Self {
            queue: record.queue.into(),
            deduplication_key: record.deduplication_key.into(),
            accepted_at: MonotonicTime::from_micros(record.accepted_at),
            attempt_count: record.attempt_count,
            run: record.run,
            state,
            history: HistoryLinks {
                last_event: record.last_event.into(),
                last_attempt: record.last_attempt.into(),
                replays: record.replays.into_iter().map(LogPosition).collect(),
            },
            ordering,
        })
    }
}
