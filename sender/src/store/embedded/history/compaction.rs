//! Decides when each tree is compacted, and runs the compactions in background threads.
//!
//! Leveled compaction bounds the number of runs that a read searches. It is driven by the size of
//! new data, so it neither returns the space of removed rows nor merges small tables whose keys do
//! not overlap. A major compaction, which rewrites the whole tree, does both.

use std::{
    panic::resume_unwind,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use hookproof_proto::limits::MIB;
use lsm_tree::{AbstractTree, SeqNo, compaction::Leveled};

use super::tree::History;
use crate::store::{
    embedded::{
        commit::PayloadUsage,
        layout::{SEGMENT_BYTES, TreeKind},
    },
    error::{Result, StoreError},
};

/// A leveled compaction starts when level 0 has this many tables.
const L0_TABLE_THRESHOLD: u8 = 8;
/// At this many runs in level 0, commits wait for a compaction.
const MAX_L0_RUN_COUNT: usize = 64;
/// If that compaction has no space, commits continue up to this many runs, so that a Purge can
/// free some. The format allows 255.
const FULL_DISK_L0_RUN_COUNT: usize = 240;
/// Startup opens every table, so a tree may have only this many more than its size requires.
const MAX_EXCESS_TABLE_COUNT: u64 = 128;
/// The percentage of a tree's rows, or of its payload bytes, that must be removed before a major compaction.
const BUSY_GARBAGE_PERCENT: u64 = 25;
const IDLE_GARBAGE_PERCENT: u64 = 5;
/// A compaction is aborted below a quarter of the disk reserve, or below this if that is less.
const MIN_FREE_BYTES: u64 = MIB as u64;
/// An aborted compaction is not repeated for this multiple of its duration.
const BACKOFF_FACTOR: u32 = 10;
/// Unless rows were removed since, it is not repeated for this long either.
const UNCHANGED_TREE_BACKOFF: Duration = Duration::from_mins(10);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Compaction {
    Leveled,
    Major,
}

#[derive(Debug, Clone, Copy, Default)]
struct TreeStats {
    byte_count: u64,
    table_count: u64,
    l0_table_count: usize,
    /// Includes the tombstones.
    item_count: u64,
    tombstone_count: u64,
    /// Only the tree of payloads has this, since its rows differ most in size.
    payload_usage: Option<PayloadUsage>,
}

/// A compaction that was aborted for lack of space.
struct Abort {
    error: StoreError,
    aborted_at: Instant,
    duration: Duration,
    tombstone_count: u64,
}

impl Abort {
    fn is_retry_due(&self, stats: TreeStats) -> bool {
        let elapsed = self.aborted_at.elapsed();
        elapsed >= self.duration * BACKOFF_FACTOR
            && (stats.tombstone_count != self.tombstone_count || elapsed >= UNCHANGED_TREE_BACKOFF)
    }
}

fn get_target_table_bytes(kind: TreeKind) -> u64 {
    let mebibytes = match kind {
        TreeKind::Keys => 2,
        TreeKind::Ended | TreeKind::Records => 4,
        TreeKind::Events | TreeKind::Specs => 16,
        TreeKind::Payloads => 32,
    };
    mebibytes * MIB as u64
}

impl TreeStats {
    fn from_tree(history: &History, kind: TreeKind) -> Self {
        let Some(tree) = history[kind].get_handle() else { return Self::default() };
        let payload_usage = (kind == TreeKind::Payloads).then(|| {
            // The count is too high after a leveled compaction, and after a restart that preceded
            // the next checkpoint. A tombstone covers at most one segment.
            let mut usage = history.payload_usage.lock();
            let max_garbage_bytes = tree.tombstone_count() * SEGMENT_BYTES as u64;
            usage.garbage_bytes = usage.garbage_bytes.min(max_garbage_bytes);
            *usage
        });
        Self {
            byte_count: tree.disk_space(),
            table_count: tree.table_count() as u64,
            l0_table_count: tree.level_table_count(0).unwrap_or(0),
            item_count: tree.approximate_len() as u64,
            tombstone_count: tree.tombstone_count(),
            payload_usage,
        }
    }

    /// Assumes that each tombstone covers one row.
    fn estimate_removed_row_percent(self) -> u64 {
        let row_count = self.item_count.saturating_sub(self.tombstone_count);
        (100 * self.tombstone_count / row_count.max(1)).min(100)
    }

    /// Without `payload_usage`, assumes that all rows have the same size.
    fn estimate_removed_byte_percent(self) -> u64 {
        self.payload_usage.map_or(self.estimate_removed_row_percent(), |usage| {
            100 * usage.garbage_bytes / (usage.live_bytes + usage.garbage_bytes).max(1)
        })
    }

    fn estimate_garbage_percent(self) -> u64 {
        self.estimate_removed_row_percent().max(self.estimate_removed_byte_percent())
    }

    fn estimate_live_bytes(self) -> u64 {
        self.byte_count * (100 - self.estimate_removed_byte_percent()) / 100
    }

    /// Returns the compaction that is due, is allowed and fits in `available_bytes`, with its
    /// estimated output.
    fn select_compaction(
        self,
        target_table_bytes: u64,
        is_idle: bool,
        available_bytes: u64,
        is_allowed: impl Fn(Compaction) -> bool,
    ) -> Option<(Compaction, u64)> {
        let garbage_percent = if is_idle { IDLE_GARBAGE_PERCENT } else { BUSY_GARBAGE_PERCENT };
        let max_table_count = MAX_EXCESS_TABLE_COUNT + 2 * self.byte_count / target_table_bytes;
        let is_major_due = self.estimate_garbage_percent() >= garbage_percent
            || self.table_count > max_table_count;
        let is_leveled_due = self.l0_table_count >= L0_TABLE_THRESHOLD.into();
        let leveled_bytes = 2 * u64::from(L0_TABLE_THRESHOLD) * target_table_bytes;
        let candidates = [
            is_major_due.then_some((Compaction::Major, self.estimate_live_bytes())),
            is_leveled_due.then_some((Compaction::Leveled, leveled_bytes.min(self.byte_count))),
        ];
        candidates.into_iter().flatten().find(|(compaction, output_bytes)| {
            *output_bytes <= available_bytes && is_allowed(*compaction)
        })
    }
}

fn compact_tree(history: &History, kind: TreeKind, compaction: Compaction) -> Result<()> {
    let Some(tree) = history[kind].get_handle() else { return Ok(()) };
    let target_bytes = get_target_table_bytes(kind);
    if compaction == Compaction::Major {
        let usage_before = TreeStats::from_tree(history, kind).payload_usage.unwrap_or_default();
        history[kind].compact_with(|tree| tree.major_compact(target_bytes, SeqNo::MAX))?;
        let mut usage = history.payload_usage.lock();
        usage.garbage_bytes = usage.garbage_bytes.saturating_sub(usage_before.garbage_bytes);
        return Ok(());
    }
    let strategy = Leveled::default().with_l0_threshold(L0_TABLE_THRESHOLD);
    let strategy = Arc::new(strategy.with_table_target_size(target_bytes));
    loop {
        let version_id = tree.current_version().id();
        history[kind].compact_with(|tree| tree.compact(strategy.clone(), SeqNo::MAX))?;
        if tree.current_version().id() == version_id {
            return Ok(());
        }
    }
}

/// Like `compact_tree`, but returns an `Abort` instead of `DiskFull`.
fn run_compaction(
    history: &History,
    kind: TreeKind,
    compaction: Compaction,
) -> Result<Option<Abort>> {
    let started_at = Instant::now();
    let tombstone_count = TreeStats::from_tree(history, kind).tombstone_count;
    match compact_tree(history, kind, compaction) {
        Err(error @ StoreError::DiskFull { .. }) => {
            tracing::warn!(tree = ?kind, %error, "a compaction was aborted, and will be repeated");
            let duration = started_at.elapsed();
            Ok(Some(Abort { error, aborted_at: Instant::now(), duration, tombstone_count }))
        }
        result => result.map(|()| None),
    }
}

struct RunningCompaction {
    thread: JoinHandle<Result<Option<Abort>>>,
    compaction: Compaction,
    estimated_output_bytes: u64,
}

pub struct Compactor {
    history: Arc<History>,
    reserve_bytes: u64,
    /// Indexed by `TreeKind`.
    running: [Option<RunningCompaction>; TreeKind::ALL.len()],
    /// The last compaction's abort, indexed by `TreeKind` and then by `Compaction`.
    aborts: [[Option<Abort>; 2]; TreeKind::ALL.len()],
}

impl Compactor {
    pub fn new(history: Arc<History>) -> Self {
        let mut compactor = Self {
            history,
            reserve_bytes: 0,
            running: Default::default(),
            aborts: Default::default(),
        };
        compactor.set_reserve(0);
        compactor
    }

    /// A compaction whose estimate was too low is aborted before it pauses deliveries, which
    /// happens at an eighth of `reserve_bytes`.
    pub fn set_reserve(&mut self, reserve_bytes: u64) {
        self.reserve_bytes = reserve_bytes;
        self.history.guard.min_free_bytes.store(MIN_FREE_BYTES.max(reserve_bytes / 4), Relaxed);
    }

    /// Reports the failure of a finished compaction.
    pub fn poll_compactions(&mut self) -> Result<()> {
        for kind in TreeKind::ALL {
            if self.running[kind as usize]
                .as_ref()
                .is_some_and(|running| running.thread.is_finished())
            {
                self.join_thread(kind)?;
            }
        }
        Ok(())
    }

    /// Waits for the running compactions.
    pub fn finish_compactions(&mut self) -> Result<()> {
        TreeKind::ALL.into_iter().try_for_each(|kind| self.join_thread(kind))
    }

    /// Reports the failure of a finished compaction, and starts those that are due.
    pub fn start_compactions(&mut self, is_idle: bool, available_bytes: u64) -> Result<()> {
        self.poll_compactions()?;
        for kind in TreeKind::ALL {
            if self.running[kind as usize].is_some() {
                continue;
            }
            let reserved_bytes =
                self.running.iter().flatten().map(|running| running.estimated_output_bytes).sum();
            let stats = TreeStats::from_tree(&self.history, kind);
            let Some((compaction, estimated_output_bytes)) = stats.select_compaction(
                get_target_table_bytes(kind),
                is_idle,
                available_bytes.saturating_sub(reserved_bytes),
                |compaction| self.is_allowed(kind, compaction),
            ) else {
                continue;
            };
            let history = self.history.clone();
            let thread = thread::Builder::new()
                .name("compaction".into())
                .spawn(move || run_compaction(&history, kind, compaction));
            // If no thread can be started, the next call tries again.
            self.running[kind as usize] = thread.ok().map(|thread| RunningCompaction {
                thread,
                compaction,
                estimated_output_bytes,
            });
        }
        Ok(())
    }

    /// Blocks until every tree can take another run. Fails with `DiskFull` if one has no space for
    /// the compaction that this requires.
    pub fn apply_backpressure(&mut self) -> Result<()> {
        for kind in TreeKind::ALL {
            // A leveled compaction can select a deeper level, and then find nothing to merge.
            for compaction in [Compaction::Leveled, Compaction::Major] {
                if self.count_l0_runs(kind) >= MAX_L0_RUN_COUNT {
                    self.join_thread(kind)?;
                    if self.is_allowed(kind, compaction) {
                        self.aborts[kind as usize][compaction as usize] =
                            run_compaction(&self.history, kind, compaction)?;
                    }
                }
            }
            if let Some(abort) = &self.aborts[kind as usize][Compaction::Major as usize]
                && self.count_l0_runs(kind) >= FULL_DISK_L0_RUN_COUNT
            {
                return Err(abort.error.clone());
            }
        }
        Ok(())
    }

    /// Rewrites every tree, so that no file has a replaced or removed value. Fails with `DiskFull`
    /// if a tree's copy would leave less than the reserve of `free_bytes`.
    pub fn rewrite_trees(&mut self, free_bytes: u64) -> Result<()> {
        self.finish_compactions()?;
        let stats = TreeKind::ALL.into_iter().map(|kind| TreeStats::from_tree(&self.history, kind));
        let largest_bytes = stats.map(TreeStats::estimate_live_bytes).max();
        let required_bytes = self.reserve_bytes + largest_bytes.unwrap_or(0);
        if free_bytes < required_bytes {
            return Err(StoreError::DiskFull { free_bytes, required_bytes });
        }
        for kind in TreeKind::ALL {
            compact_tree(&self.history, kind, Compaction::Major)?;
            self.history[kind].sync_deletions()?;
        }
        Ok(())
    }

    fn count_l0_runs(&self, kind: TreeKind) -> usize {
        self.history[kind].get_handle().map_or(0, AbstractTree::l0_run_count)
    }

    fn is_allowed(&self, kind: TreeKind, compaction: Compaction) -> bool {
        let abort = self.aborts[kind as usize][compaction as usize].as_ref();
        abort.is_none_or(|abort| abort.is_retry_due(TreeStats::from_tree(&self.history, kind)))
    }

    fn join_thread(&mut self, kind: TreeKind) -> Result<()> {
        let Some(running) = self.running[kind as usize].take() else { return Ok(()) };
        match running.thread.join().unwrap_or_else(|panic| resume_unwind(panic)) {
            Ok(abort) => self.aborts[kind as usize][running.compaction as usize] = abort,
            // The compaction is still due, so it is started again.
            Err(error) if error.is_transient() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl Drop for Compactor {
    fn drop(&mut self) {
        self.history.cancel_compactions();
        for running in self.running.iter_mut().filter_map(Option::take) {
            let _ = running.thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compaction_is_selected_by_garbage_table_count_and_free_space() {
        let build_stats = |tombstone_count, table_count, l0_table_count| TreeStats {
            byte_count: 1000,
            table_count,
            l0_table_count,
            item_count: 100 + tombstone_count,
            tombstone_count,
            payload_usage: None,
        };
        let build_payload_stats = |tombstone_count, garbage_bytes| TreeStats {
            payload_usage: Some(PayloadUsage { live_bytes: 4000 - garbage_bytes, garbage_bytes }),
            ..build_stats(tombstone_count, 2, 2)
        };
        for (stats, is_idle, available_bytes, expected) in [
            (build_stats(0, 148, 7), true, 1000, None),
            (build_stats(0, 149, 7), false, 1000, Some((Compaction::Major, 1000))),
            (build_stats(0, 8, 8), false, 1000, Some((Compaction::Leveled, 1000))),
            (build_stats(0, 8, 8), false, 999, None),
            (build_stats(24, 2, 2), false, 1000, None),
            (build_stats(25, 2, 2), false, 1000, Some((Compaction::Major, 750))),
            (build_stats(5, 2, 2), true, 1000, Some((Compaction::Major, 950))),
            (build_stats(25, 2, 2), true, 749, None),
            (build_stats(100, 2, 2), false, 0, Some((Compaction::Major, 0))),
            (build_payload_stats(1, 999), false, 1000, None),
            (build_payload_stats(1, 1000), false, 1000, Some((Compaction::Major, 750))),
            (build_payload_stats(90, 40), false, 989, None),
            (build_payload_stats(90, 40), false, 990, Some((Compaction::Major, 990))),
        ] {
            assert_eq!(
                stats.select_compaction(100, is_idle, available_bytes, |_| true),
                expected,
                "{stats:?}"
            );
        }
    }
}
