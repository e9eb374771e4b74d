//! A lower bound on the followed sender's clock, which can differ from the verifier's.

use std::time::SystemTime;

/// The clocks are assumed to drift apart by at most one part in this many.
const DRIFT_DIVISOR: u32 = 5000;

#[derive(Default)]
pub struct SenderClock {
    /// The commit time of the event that gives the highest bound, and the local time of its arrival.
    sample: Option<(SystemTime, SystemTime)>,
}

impl SenderClock {
    /// Records that an event with the commit time `sender_time` arrived at `local_time`.
    pub fn add_sample(&mut self, sender_time: SystemTime, local_time: SystemTime) {
        if self.compute_lower_bound(local_time) < Some(sender_time) {
            self.sample = Some((sender_time, local_time));
        }
    }

    /// Returns a time that the sender's clock had reached at `local_time`.
    pub fn compute_lower_bound(&self, local_time: SystemTime) -> Option<SystemTime> {
        let (sender_time, arrived_at) = self.sample?;
        match local_time.duration_since(arrived_at) {
            Ok(elapsed) => sender_time.checked_add(elapsed - elapsed / DRIFT_DIVISOR),
            Err(error) => {
                sender_time.checked_sub(error.duration() + error.duration() / DRIFT_DIVISOR)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn bound_follows_the_sample_with_the_least_latency_and_allows_for_drift() {
        let to_time = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
        let mut clock = SenderClock::default();
        assert_eq!(clock.compute_lower_bound(to_time(0)), None);
        clock.add_sample(to_time(9_000), to_time(10_000));
        clock.add_sample(to_time(9_970), to_time(10_000));
        clock.add_sample(to_time(9_971), to_time(10_060));
        assert_eq!(clock.compute_lower_bound(to_time(15_000)), Some(to_time(14_969)));
        assert_eq!(clock.compute_lower_bound(to_time(5_000)), Some(to_time(4_969)));
    }
}
