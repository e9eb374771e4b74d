//! Positions in an inbox's log.

use std::{fmt, num::ParseIntError, ops::Add, str::FromStr};

/// The position of an entry in an inbox's log. The first entry has position 1.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LogPosition(u64);

impl LogPosition {
    /// The position before the first entry.
    pub const START: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    pub fn saturating_sub(self, entry_count: u64) -> Self {
        Self(self.0.saturating_sub(entry_count))
    }

    /// Returns the number of entries from `earlier` to this position, or `None` if it is negative.
    pub fn count_since(self, earlier: Self) -> Option<u64> {
        self.0.checked_sub(earlier.0)
    }

    pub fn is_multiple_of(self, interval: u64) -> bool {
        self.0.is_multiple_of(interval)
    }

    /// Iterates over the positions after this one, up to and including `last`.
    pub fn iter_through(self, last: Self) -> impl DoubleEndedIterator<Item = Self> {
        (self.0 + 1..=last.0).map(Self)
    }
}

impl Add<u64> for LogPosition {
    type Output = Self;

    fn add(self, entry_count: u64) -> Self {
        Self(self.0 + entry_count)
    }
}

impl fmt::Display for LogPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for LogPosition {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}
