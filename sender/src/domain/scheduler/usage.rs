//! The resources that attempts in flight hold.

use std::ops::{Add, Sub};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub slots: usize,
    pub bytes: usize,
}

impl Usage {
    pub const ZERO: Self = Self { slots: 0, bytes: 0 };

    /// Returns the usage of `count` attempts that each hold `attempt_bytes`.
    pub fn from_attempts(count: usize, attempt_bytes: usize) -> Self {
        Self { slots: count, bytes: count * attempt_bytes }
    }

    /// Returns how many attempts that each hold `attempt_bytes` fit in this usage.
    pub fn count_attempts(self, attempt_bytes: usize) -> usize {
        self.slots.min(self.bytes / attempt_bytes)
    }

    /// Returns the lesser of each resource.
    pub fn limit_to(self, limit: Self) -> Self {
        Self { slots: self.slots.min(limit.slots), bytes: self.bytes.min(limit.bytes) }
    }

    pub fn scale_by(self, numerator: usize, denominator: usize) -> Self {
        let scale = |amount: usize| (amount * numerator).div_ceil(denominator);
        Self { slots: scale(self.slots), bytes: scale(self.bytes) }
    }

    /// Whether both resources are below those of `limit`.
    pub fn is_below(self, limit: Self) -> bool {
        self.slots < limit.slots && self.bytes < limit.bytes
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { slots: self.slots + other.slots, bytes: self.bytes + other.bytes }
    }
}

/// Saturates at zero, because a pool can exceed its capacity when a queue moves into it.
impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            slots: self.slots.saturating_sub(other.slots),
            bytes: self.bytes.saturating_sub(other.bytes),
        }
    }
}
