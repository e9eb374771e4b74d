//! A pool: the slots and bytes that the queues of one health class and one size class share, and
//! the rules by which it admits an attempt.

use std::{collections::VecDeque, time::Duration};

use foldhash::HashSet;
use hookproof_proto::limits::{KIB, MIB};

use super::{
    fair_queue::{FairQueue, Member},
    health::HealthClass,
    pacer::Pacer,
    usage::Usage,
};
use crate::domain::{ids::QueueId, time::MonotonicTime};

/// A queue whose attempts hold more than this is in a pool for large attempts, so that a few of
/// them cannot use the bytes of thousands of small ones.
pub const MAX_SMALL_ATTEMPT_BYTES: usize = 64 * KIB;
/// A low `--max-in-flight` leaves each pool up to this many slots, which one destination can use.
const MIN_POOL_SLOTS: usize = 128;
/// A queue's usage plus its host's and its tenant's stays below this multiple of what is free. If
/// they all start to hang, the others still have a fifth of the pool.
const MAX_USAGE_PER_FREE_UNIT: usize = 8;
/// A pool of unverified destinations that is over half full hands out what is left over this
/// time, so that destinations that hang do not fill it before their attempts time out.
const REMAINDER_PERIOD: Duration = Duration::from_secs(5);
/// What a throttled attempt costs, and again for each `MAX_SMALL_ATTEMPT_BYTES`: 400 a second.
pub const THROTTLE_INTERVAL: Duration = Duration::from_micros(2500);
const MAX_NEWEST_QUEUES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PoolId {
    pub class: HealthClass,
    pub is_large: bool,
}

impl PoolId {
    /// Lists the pools in order of `to_index`.
    pub fn list_all() -> impl Iterator<Item = Self> {
        let list_sizes = |class| [false, true].map(|is_large| Self { class, is_large });
        HealthClass::ALL.into_iter().flat_map(list_sizes)
    }

    pub fn to_index(self) -> usize {
        self.class as usize * 2 + usize::from(self.is_large)
    }

    /// The capacities overlap: the scheduler also limits their sum.
    fn compute_capacity(self, total: Usage) -> Usage {
        let (slot_eighths, small_mebibytes, large_mebibytes) = match self.class {
            HealthClass::Idle => (2, 24, 32),
            HealthClass::New => (2, 16, 16),
            HealthClass::Slow => (4, 32, 32),
            HealthClass::Failing | HealthClass::Hanging => (1, 8, 8),
            HealthClass::Responsive => (8, 112, 68),
        };
        let mebibytes = if self.is_large { large_mebibytes } else { small_mebibytes };
        Usage {
            slots: (total.slots * slot_eighths / 8).max(MIN_POOL_SLOTS),
            bytes: mebibytes * (total.bytes / (super::DEFAULT_CAPACITY.bytes / MIB)),
        }
    }
}

/// What an attempt costs its pool's pacer. Time that it turns out not to have wasted is refunded.
#[derive(Debug, Clone, Copy, Default)]
pub struct PacingCost {
    /// For the slot, which may be held until a timeout.
    pub occupancy: Duration,
    /// For the processor time, which responsive destinations could have used.
    pub throttle: Duration,
}

impl PacingCost {
    pub fn compute_interval(self) -> Duration {
        self.occupancy.max(self.throttle)
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Admission {
    /// Up to `count` attempts may start.
    Granted { count: usize, cost: PacingCost },
    /// The pool starts nothing until then.
    Delayed(MonotonicTime),
    /// The pool starts nothing until an attempt ends.
    Full,
    /// This queue has its share, but another may start an attempt.
    ShareUsed,
}

/// The state of the whole scheduler that an admission depends on.
pub struct AdmissionContext {
    /// What is free within the limits that the pool shares with others.
    pub shared_free: Usage,
    pub is_throttled: bool,
    /// Whether the queue has only just become ready.
    pub is_fresh: bool,
    pub now: MonotonicTime,
}

pub struct Pool {
    is_unverified: bool,
    capacity: Usage,
    pub members: FairQueue,
    pub pacer: Pacer,
    /// The queues that got `Admission::ShareUsed`.
    pub suspended_queues: HashSet<QueueId>,
    /// The queues that most recently became ready with nothing in flight, newest last. They get
    /// every second turn, so that a new destination does not wait behind thousands that hang.
    pub newest_queues: VecDeque<QueueId>,
    pub is_turn_of_newest: bool,
}

impl Pool {
    pub fn new(id: PoolId, total_capacity: Usage) -> Self {
        Self {
            is_unverified: id.class.is_unverified(),
            capacity: id.compute_capacity(total_capacity),
            members: FairQueue::default(),
            pacer: Pacer::new(),
            suspended_queues: HashSet::default(),
            newest_queues: VecDeque::new(),
            is_turn_of_newest: false,
        }
    }

    pub fn record_ready_queue(&mut self, member: Member) {
        if self.is_unverified && member.usage.slots == 0 {
            if self.newest_queues.len() == MAX_NEWEST_QUEUES {
                self.newest_queues.pop_front();
            }
            self.newest_queues.push_back(member.queue);
        }
    }

    pub fn is_nearly_empty(&self) -> bool {
        self.members.get_total_usage().is_below(self.capacity.scale_by(1, 4))
    }

    /// Decides how many attempts of `member` may start, if each holds `attempt_bytes`.
    pub fn admit_attempts(
        &self,
        member: Member,
        attempt_bytes: usize,
        context: &AdmissionContext,
    ) -> Admission {
        let usage = self.members.get_total_usage();
        let mut own_free = self.capacity - usage;
        // An attempt can be larger than the whole pool.
        if self.is_nearly_empty() {
            own_free.bytes = own_free.bytes.max(attempt_bytes);
        }
        let free = own_free.limit_to(context.shared_free);
        let free_count = free.count_attempts(attempt_bytes);
        if free_count == 0 {
            return Admission::Full;
        }

        let mut cost = PacingCost::default();
        if context.is_throttled {
            cost.throttle =
                THROTTLE_INTERVAL * (1 + attempt_bytes / MAX_SMALL_ATTEMPT_BYTES) as u32;
        }
        let share_count = if self.is_unverified {
            // The last quarter is for the queues that arrive while the others hang.
            if !context.is_fresh && !usage.is_below(self.capacity.scale_by(3, 4)) {
                return Admission::Full;
            }
            let lower_half = self.capacity.scale_by(1, 2);
            if !usage.is_below(lower_half) {
                cost.occupancy = REMAINDER_PERIOD / own_free.count_attempts(attempt_bytes) as u32;
            }
            // A queue takes at most a third of what is left of the lower half, or else one slot.
            let share = lower_half - usage - member.usage.scale_by(2, 1);
            if member.usage.slots > 0 && !Usage::ZERO.is_below(share) {
                return Admission::ShareUsed;
            }
            share.count_attempts(attempt_bytes).div_ceil(3).max(1)
        } else {
            let held = self.members.sum_route_usage(member.route) + member.usage;
            let limit = free.scale_by(MAX_USAGE_PER_FREE_UNIT, 1);
            if !held.is_below(limit) {
                return Admission::Full;
            }
            // Each attempt lowers `limit`, and counts for the queue, its host and its tenant.
            ((limit - held).count_attempts(attempt_bytes) / (MAX_USAGE_PER_FREE_UNIT + 3)).max(1)
        };
        match self.pacer.count_starts(cost.compute_interval(), context.now) {
            Ok(paced_count) => {
                Admission::Granted { count: free_count.min(share_count).min(paced_count), cost }
            }
            Err(time) => Admission::Delayed(time),
        }
    }
}
