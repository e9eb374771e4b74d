//! The sender's two clocks, both in microseconds. Scheduling uses [`MonotonicTime`], which starts
//! at the wall clock's value and ignores its jumps. Clients see [`WallTime`].

use std::{
    ops::{Add, Sub},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use prost_types::Timestamp;

const MICROS_PER_SECOND: i64 = 1_000_000;
/// Consecutive readings of two clocks differ slightly. A larger difference is a clock jump.
const MIN_JUMP_MICROS: i64 = 250_000;
/// The clocks of two machines drift apart by less than one part in this many.
const MAX_DRIFT_DIVISOR: i64 = 2000;

/// Truncates `duration` to whole microseconds, saturating at `i64::MAX`.
pub fn to_micros(duration: Duration) -> i64 {
    duration.as_micros().try_into().unwrap_or(i64::MAX)
}

/// Converts microseconds to a duration. A negative value becomes zero.
pub fn to_duration(micros: i64) -> Duration {
    Duration::from_micros(micros.max(0) as u64)
}

macro_rules! define_time {
    ($(#[$attribute:meta])* $name:ident) => {
        $(#[$attribute])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(i64);

        impl $name {
            pub const MIN: Self = Self(i64::MIN);

            pub const fn from_micros(micros: i64) -> Self {
                Self(micros)
            }

            pub const fn as_micros(self) -> i64 {
                self.0
            }

            pub fn saturating_duration_since(self, earlier: Self) -> Duration {
                to_duration(self.0.saturating_sub(earlier.0))
            }
        }

        impl Add<Duration> for $name {
            type Output = Self;

            fn add(self, duration: Duration) -> Self {
                Self(self.0.saturating_add(to_micros(duration)))
            }
        }
    };
}

define_time! {
    /// A time on the store's monotonic clock, which persists across restarts.
    MonotonicTime
}

impl MonotonicTime {
    pub fn to_wall_time(self, offset: ClockOffset) -> WallTime {
        WallTime(self.0.saturating_add(offset.0))
    }
}

impl Sub<Duration> for MonotonicTime {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(to_micros(duration)))
    }
}

define_time! {
    /// A time since the Unix epoch.
    WallTime
}

impl WallTime {
    pub const UNIX_EPOCH: Self = Self(0);
    pub const MAX: Self = Self(i64::MAX);

    pub fn now() -> Self {
        Self::UNIX_EPOCH + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
    }

    /// Rounds up, so that nothing happens before a requested time.
    pub fn from_timestamp(timestamp: Timestamp) -> Self {
        let micros = (i64::from(timestamp.nanos) + 999) / 1000;
        Self(timestamp.seconds.saturating_mul(MICROS_PER_SECOND).saturating_add(micros))
    }

    pub fn to_timestamp(self) -> Timestamp {
        Timestamp {
            seconds: self.0.div_euclid(MICROS_PER_SECOND),
            nanos: self.0.rem_euclid(MICROS_PER_SECOND) as i32 * 1000,
        }
    }

    pub fn to_system_time(self) -> SystemTime {
        UNIX_EPOCH + to_duration(self.0)
    }

    pub fn to_monotonic_time(self, offset: ClockOffset) -> MonotonicTime {
        MonotonicTime(self.0.saturating_sub(offset.0))
    }
}

/// The wall clock minus the monotonic clock, in microseconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ClockOffset(pub i64);

/// One moment on the store's monotonic clock, the wall clock and this process's clock.
#[derive(Debug, Clone, Copy)]
pub struct ClockReading {
    pub monotonic: MonotonicTime,
    pub offset: ClockOffset,
    pub instant: Instant,
}

impl ClockReading {
    /// Resumes the monotonic clock of a store whose last recorded offset is `offset`.
    pub fn new(wall_time: WallTime, offset: ClockOffset, instant: Instant) -> Self {
        Self { monotonic: wall_time.to_monotonic_time(offset), offset, instant }
    }

    /// Returns the reading at a later `instant`. A jump of `wall_time` changes only the offset.
    pub fn advance_to(self, instant: Instant, wall_time: WallTime) -> Self {
        // Advancing both clocks by whole microseconds keeps rounding errors from accumulating.
        let elapsed = to_duration(to_micros(instant.saturating_duration_since(self.instant)));
        let monotonic = self.monotonic + elapsed;
        let observed_offset = wall_time.0 - monotonic.0;
        let has_jumped = (observed_offset - self.offset.0).abs() > MIN_JUMP_MICROS;
        let offset = if has_jumped { ClockOffset(observed_offset) } else { self.offset };
        Self { monotonic, offset, instant: self.instant + elapsed }
    }

    /// Moves `instant` back by the time that a database's clock reading spent in transit, which
    /// would otherwise make retries early. A faster `previous` reading reveals that latency.
    pub fn compensate_latency(self, previous: Self) -> Self {
        let elapsed = to_micros(self.instant.saturating_duration_since(previous.instant));
        let expected = previous.monotonic.0 + elapsed - elapsed / MAX_DRIFT_DIVISOR;
        let latency = expected - self.monotonic.0;
        if latency >= MIN_JUMP_MICROS {
            return self;
        }
        Self { instant: self.instant - to_duration(latency), ..self }
    }

    pub fn to_wall_time(self) -> WallTime {
        self.monotonic.to_wall_time(self.offset)
    }

    /// Returns the monotonic time of an `instant` that precedes this reading.
    pub fn convert_instant(self, instant: Instant) -> MonotonicTime {
        self.monotonic - self.instant.saturating_duration_since(instant)
    }

    /// Returns the instant at which the monotonic clock reaches `time`.
    pub fn predict_instant(self, time: MonotonicTime) -> Instant {
        self.instant + time.saturating_duration_since(self.monotonic)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_clock(offset: i64) -> ClockReading {
        ClockReading::new(WallTime::now(), ClockOffset(offset), Instant::now())
    }

    #[test]
    fn wall_clock_jump_changes_only_the_offset() {
        let (start, elapsed) = (read_clock(0), Duration::from_secs(2));
        for jump in [86_400_000_000, -86_400_000_000] {
            let wall_time = WallTime((start.to_wall_time() + elapsed).0 + jump);
            let now = start.advance_to(start.instant + elapsed, wall_time);
            assert_eq!((now.monotonic, now.offset), (start.monotonic + elapsed, ClockOffset(jump)));
        }
    }

    #[test]
    fn delayed_reading_is_compensated_for_latency() {
        let fast = read_clock(0);
        let slow = ClockReading {
            monotonic: fast.monotonic + Duration::from_millis(2),
            instant: fast.instant + Duration::from_millis(10),
            ..fast
        };
        let compensated = slow.compensate_latency(fast);
        assert_eq!(compensated.instant - fast.instant, Duration::from_micros(2005));
    }

    #[test]
    fn small_clock_difference_keeps_the_offset() {
        let start = read_clock(7);
        let wall_time = start.to_wall_time() + Duration::from_micros(900);
        assert_eq!(start.advance_to(start.instant, wall_time).offset, ClockOffset(7));
    }
}
