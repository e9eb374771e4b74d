//! Accounts for retained data against `--max-memory`.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use hookproof_proto::limits::MIB;

use crate::error::RequestError;

/// The allocator takes huge pages for each size class, however few objects that class has.
const ALLOCATOR_OVERHEAD_BYTES: usize = 24 * MIB;

#[derive(Debug, Clone, Copy)]
pub enum MemoryPool {
    Bodies,
    Events,
    /// The script progress of evicted events.
    Tombstones,
    /// The ids of the events whose tombstones were dropped.
    Fingerprints,
    /// Inboxes, scripts and barriers, which are never evicted.
    Setup,
    Traces,
}

impl MemoryPool {
    pub const ALL: [Self; 6] = [
        Self::Bodies,
        Self::Events,
        Self::Tombstones,
        Self::Fingerprints,
        Self::Setup,
        Self::Traces,
    ];

    /// Returns the value of the `pool` metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Bodies => "bodies",
            Self::Events => "events",
            Self::Tombstones => "tombstones",
            Self::Fingerprints => "fingerprints",
            Self::Setup => "setup",
            Self::Traces => "traces",
        }
    }
}

pub struct MemoryTracker {
    limit: usize,
    pool_usage: [AtomicUsize; MemoryPool::ALL.len()],
}

impl MemoryTracker {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, pool_usage: Default::default() })
    }

    /// Returns the part of the limit that all pools together may use. The remainder is for
    /// uploads in progress, connections and allocator overhead.
    pub fn get_budget(&self) -> usize {
        (self.limit - ALLOCATOR_OVERHEAD_BYTES.min(self.limit / 2)) / 8 * 5
    }

    pub fn get_pool_usage(&self, pool: MemoryPool) -> usize {
        self.pool_usage[pool as usize].load(Relaxed)
    }

    pub fn get_total_usage(&self) -> usize {
        MemoryPool::ALL.into_iter().map(|pool| self.get_pool_usage(pool)).sum()
    }

    /// Returns a reservation of 0 bytes.
    pub fn create_reservation(self: &Arc<Self>, pool: MemoryPool) -> MemoryReservation {
        MemoryReservation { tracker: self.clone(), pool, bytes: 0 }
    }

    /// Fails if the setup pool would exceed half of the budget, since it cannot be evicted.
    pub fn reserve_setup(
        self: &Arc<Self>,
        bytes: usize,
    ) -> Result<MemoryReservation, RequestError> {
        if self.get_pool_usage(MemoryPool::Setup) + bytes > self.get_budget() / 2 {
            return Err(RequestError::SetupMemoryExhausted { memory_limit: self.limit });
        }
        let mut reservation = self.create_reservation(MemoryPool::Setup);
        reservation.add_bytes(bytes);
        Ok(reservation)
    }
}

/// Bytes that count toward a pool's usage until this is dropped.
pub struct MemoryReservation {
    tracker: Arc<MemoryTracker>,
    pool: MemoryPool,
    bytes: usize,
}

impl MemoryReservation {
    pub fn get_bytes(&self) -> usize {
        self.bytes
    }

    pub fn add_bytes(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.tracker.pool_usage[self.pool as usize].fetch_add(bytes, Relaxed);
    }

    pub fn release_bytes(&mut self, bytes: usize) {
        self.bytes -= bytes;
        self.tracker.pool_usage[self.pool as usize].fetch_sub(bytes, Relaxed);
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.release_bytes(self.bytes);
    }
}
