//! The immutable part of a delivery. It has no transitions, so the record is used directly.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

use crate::domain::{ids::PayloadId, time::WallTime};

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct DeliverySpec {
    #[prost(string, tag = "1")]
    pub event_id: String,
    /// The URL with any password masked.
    #[prost(string, tag = "2")]
    pub redacted_url: String,
    /// An encoded `DeliveryConfig`. For an endpoint's delivery, only its policy applies.
    #[prost(bytes = "bytes", tag = "3")]
    pub config: Bytes,
    #[prost(btree_map = "string, string", tag = "4")]
    pub labels: BTreeMap<String, String>,
    #[prost(int64, tag = "5")]
    accepted_at: i64,
    #[prost(uint64, tag = "6")]
    payload_id: u64,
    #[prost(uint64, tag = "7")]
    payload_size: u64,
    // In format 1, tag 8 was the number of consecutive deliveries that referenced the payload.
    #[prost(message, optional, tag = "9")]
    pub trace: Option<TraceContext>,
    /// Set if damage to the store destroyed the config or the payload.
    #[prost(bool, tag = "10")]
    pub is_damaged: bool,
    /// Set only if a backfill created the delivery, and so accepted it after its event.
    #[prost(int64, optional, tag = "11")]
    published_at: Option<i64>,
}

impl DeliverySpec {
    pub fn new(event_id: String, accepted_at: WallTime, payload_size: usize) -> Self {
        Self {
            event_id,
            accepted_at: accepted_at.as_micros(),
            payload_size: payload_size as u64,
            ..Self::default()
        }
    }

    /// Returns the substitute for a spec that cannot be read.
    pub fn new_damaged() -> Self {
        Self { is_damaged: true, ..Self::default() }
    }

    pub fn get_accept_time(&self) -> WallTime {
        WallTime::from_micros(self.accepted_at)
    }

    pub fn get_publish_time(&self) -> WallTime {
        WallTime::from_micros(self.published_at.unwrap_or(self.accepted_at))
    }

    /// Returns the spec of a delivery of the same event that is accepted at `accepted_at`.
    pub fn to_backfilled(&self, accepted_at: WallTime) -> Self {
        let published_at = Some(self.get_publish_time().as_micros());
        Self { published_at, accepted_at: accepted_at.as_micros(), ..self.clone() }
    }

    /// Returns the empty string if there is no label `name`.
    pub fn get_label(&self, name: &str) -> &str {
        self.labels.get(name).map_or("", String::as_str)
    }

    pub fn get_payload_id(&self) -> PayloadId {
        PayloadId(self.payload_id)
    }

    pub fn get_payload_size(&self) -> usize {
        self.payload_size as usize
    }

    pub fn set_payload_id(&mut self, id: PayloadId) {
        self.payload_id = id.0;
    }

    /// Drops the config too, so that no version of the sender can send the remains.
    pub fn mark_damaged(&mut self) {
        self.is_damaged = true;
        self.config = Bytes::new();
        self.payload_size = 0;
        self.set_payload_id(PayloadId::default());
    }
}

#[derive(Clone, Message)]
pub struct TraceContext {
    #[prost(bytes = "vec", tag = "1")]
    pub trace_id: Vec<u8>,
    /// The caller's span, or 0 if there is none.
    #[prost(fixed64, tag = "2")]
    pub parent_span_id: u64,
    #[prost(bool, tag = "3")]
    pub sampled: bool,
    #[prost(string, tag = "4")]
    pub trace_state: String,
    /// Whether the sender adds its own spans. Otherwise it only propagates the caller's context.
    #[prost(bool, tag = "5")]
    pub recorded: bool,
}
