//! Remembers the health of recently used destinations and hosts, in bounded memory.

use quick_cache::unsync::Cache;

use super::{
    health::{AttemptStats, HealthClass},
    route::Route,
};
use crate::domain::{ids::QueueId, time::MonotonicTime};

const MAX_DESTINATIONS: usize = 65_536;
const MAX_HOSTS: usize = 16_384;

#[derive(Clone, Copy)]
pub struct DestinationRecord {
    pub route: Route,
    pub stats: AttemptStats,
    pub last_result_at: MonotonicTime,
}

pub struct HealthHistory {
    destinations: Cache<QueueId, DestinationRecord>,
    hosts: Cache<Route, AttemptStats>,
}

impl HealthHistory {
    pub fn new() -> Self {
        Self { destinations: Cache::new(MAX_DESTINATIONS), hosts: Cache::new(MAX_HOSTS) }
    }

    pub fn get_destination(&self, queue: QueueId) -> Option<DestinationRecord> {
        self.destinations.get(&queue).copied()
    }

    pub fn remove_destination(&mut self, queue: QueueId) {
        self.destinations.remove(&queue);
    }

    /// Returns the class of a destination with no record of its own, such as a URL that has an
    /// order's id in its path. It inherits only a good record: other paths can fail by themselves.
    pub fn classify_by_host(&self, route: Route) -> HealthClass {
        match self.hosts.get(&route).map(|stats| stats.classify_health()) {
            Some(HealthClass::Responsive) => HealthClass::Idle,
            Some(HealthClass::Slow) => HealthClass::Slow,
            _ => HealthClass::New,
        }
    }

    /// Adds one attempt, and returns the destination's class.
    pub fn record_attempt(&mut self, queue: QueueId, attempt: DestinationRecord) -> HealthClass {
        let host_stats = attempt.stats.merge_into(self.hosts.get(&attempt.route).copied());
        self.hosts.insert(attempt.route, host_stats);
        let stats =
            attempt.stats.merge_into(self.get_destination(queue).map(|record| record.stats));
        self.destinations.insert(queue, DestinationRecord { stats, ..attempt });
        stats.classify_health()
    }
}
