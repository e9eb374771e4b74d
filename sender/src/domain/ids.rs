//! Identifiers. Each is a distinct type, so that one cannot be passed in place of another.

use std::ops::RangeInclusive;

use super::hash::{compute_digest_prefix, compute_hash64};

macro_rules! define_id {
    ($(#[$attribute:meta])* $name:ident) => {
        $(#[$attribute])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl From<u64> for $name {
            fn from(value: u64) -> Self {
                Self(value)
            }
        }

        impl From<$name> for u64 {
            fn from(id: $name) -> Self {
                id.0
            }
        }
    };
}

define_id! {
    /// Deliveries are numbered from 1 in order of acceptance. On PostgreSQL the numbers can have
    /// gaps, and concurrent transactions can commit theirs out of order.
    DeliveryId
}

impl DeliveryId {
    /// Precedes every delivery.
    pub const MIN: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    pub fn to_next(self) -> Self {
        Self(self.0 + 1)
    }

    pub fn to_previous(self) -> Self {
        Self(self.0 - 1)
    }

    /// Returns `count` consecutive ids, starting with this one.
    pub fn list_consecutive(self, count: u64) -> impl Iterator<Item = Self> + Clone {
        (self.0..self.0 + count).map(Self)
    }

    /// Extracts the number from a `dlv_…` name, without checking which store issued it.
    pub fn from_name(name: &str) -> Option<Self> {
        const STORE_ID_DIGITS: usize = 8;
        let digits = name.get("dlv_".len() + STORE_ID_DIGITS..)?;
        u64::from_str_radix(digits, 16).ok().map(Self)
    }
}

define_id! {
    /// The position of an event in the log. Events are numbered from 1.
    LogPosition
}

impl LogPosition {
    /// Precedes every event, and terminates each delivery's chain of events.
    pub const START: Self = Self(0);

    pub fn to_next(self) -> Self {
        Self(self.0 + 1)
    }
}

define_id! {
    /// A payload is stored once, under the number of the first delivery that references it. An
    /// event that matches no endpoint uses up a delivery number for its payload.
    PayloadId
}

impl PayloadId {
    pub fn from_first_delivery(id: DeliveryId) -> Self {
        Self(id.0)
    }

    pub fn to_first_delivery(self) -> DeliveryId {
        DeliveryId(self.0)
    }
}

define_id! {
    /// The queue of one destination (origin and path) or one endpoint. Endpoint queues are odd,
    /// so a delivery from Enqueue never needs an endpoint lookup.
    QueueId
}

impl QueueId {
    pub const MAX: Self = Self(u64::MAX);

    pub fn from_endpoint(tenant: &str, endpoint_id: &str) -> Self {
        Self(compute_hash64(&[tenant.as_bytes(), endpoint_id.as_bytes()]) | 1)
    }

    pub fn from_destination(origin: &str, path: &str) -> Self {
        Self(compute_hash64(&[origin.as_bytes(), path.as_bytes()]) & !1)
    }

    pub fn is_endpoint(self) -> bool {
        self.0 & 1 == 1
    }
}

define_id! {
    /// The hash of an event type.
    EventTypeId
}

impl EventTypeId {
    pub fn from_name(event_type: &str) -> Self {
        Self(compute_hash64(&[event_type.as_bytes()]))
    }
}

define_id! {
    /// Identifies the sender process that holds a claim or a lease.
    OwnerId
}

impl OwnerId {
    /// The owner in a store that only one sender can open.
    pub const EXCLUSIVE: Self = Self(0);
}

define_id! {
    /// The hash of the URL, tenant or endpoint within which an event id or ordering key applies.
    Scope
}

impl Scope {
    pub fn from_url(url: &str) -> Self {
        Self(compute_hash64(&[url.as_bytes()]))
    }

    pub fn from_tenant(tenant: &str) -> Self {
        Self(compute_hash64(&[b"tenant", tenant.as_bytes()]))
    }

    pub fn from_endpoint_queue(queue: QueueId) -> Self {
        Self(queue.0)
    }
}

define_id! {
    /// 32 bits of the event id's hash, followed by 32 bits of its [`Scope`]. Keys can collide, so
    /// deliveries with equal keys are duplicates only if their specs match too.
    DeduplicationKey
}

impl DeduplicationKey {
    const SCOPE_MASK: u64 = u32::MAX as u64;

    pub fn new(event_id: &str, scope: Scope) -> Self {
        let event_hash = compute_hash64(&[event_id.as_bytes()]);
        Self(event_hash & !Self::SCOPE_MASK | scope.0 & Self::SCOPE_MASK)
    }

    /// Returns the keys of the same event id in every scope.
    pub fn to_event_range(self) -> RangeInclusive<Self> {
        Self(self.0 & !Self::SCOPE_MASK)..=Self(self.0 | Self::SCOPE_MASK)
    }
}

/// Identifies the deliveries that share an ordering key within one [`Scope`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OrderingGroupId(pub [u8; 16]);

impl OrderingGroupId {
    /// Returns `None` for an empty `ordering_key`, which requests no ordering.
    pub fn new(scope: Scope, ordering_key: &str) -> Option<Self> {
        if ordering_key.is_empty() {
            return None;
        }
        Some(Self(compute_digest_prefix(&[&scope.0.to_be_bytes(), ordering_key.as_bytes()])))
    }
}

/// Identifies one attempt. Its `number` is never reused, so a stale result can be recognised.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AttemptId {
    pub delivery: DeliveryId,
    pub number: u32,
}
