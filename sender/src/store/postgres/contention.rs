//! Chooses the lock that a transaction starts with, from the conflicts that this sender has had.

/// After this many conflicts in a row, the next attempt cannot have one.
const MAX_CONSECUTIVE_CONFLICTS: u32 = 2;
/// A sender that keeps conflicting tries without a lock once in this many transactions.
const MAX_PENALTY: u32 = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LockMode {
    Optimistic,
    /// Holds the contention lock. Only the senders that have had a conflict take it, so they stop
    /// invalidating each other's work while the remaining senders proceed.
    Contended,
    /// Holds the store's lock, so no other transaction commits.
    Exclusive,
}

#[derive(Default)]
pub struct ContentionTracker {
    consecutive_conflicts: u32,
    /// How many commits take the contention lock after a conflict.
    penalty: u32,
    remaining_penalty: u32,
}

impl ContentionTracker {
    pub fn select_mode(&self) -> LockMode {
        if self.consecutive_conflicts >= MAX_CONSECUTIVE_CONFLICTS {
            LockMode::Exclusive
        } else if self.remaining_penalty > 0 {
            LockMode::Contended
        } else {
            LockMode::Optimistic
        }
    }

    pub fn record_conflict(&mut self) {
        self.consecutive_conflicts += 1;
        self.penalty = (2 * self.penalty).clamp(1, MAX_PENALTY);
        self.remaining_penalty = self.penalty;
    }

    pub fn record_commit(&mut self) {
        self.consecutive_conflicts = 0;
        match self.remaining_penalty.checked_sub(1) {
            Some(remaining_penalty) => self.remaining_penalty = remaining_penalty,
            None => self.penalty /= 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{LockMode::*, *};

    /// Runs `count` transactions, of which those in `conflicting_modes` fail. Returns their modes.
    fn run_transactions(
        tracker: &mut ContentionTracker,
        count: usize,
        conflicting_modes: &[LockMode],
    ) -> Vec<LockMode> {
        let run_transaction = |_| {
            let mode = tracker.select_mode();
            if conflicting_modes.contains(&mode) {
                tracker.record_conflict();
            } else {
                tracker.record_commit();
            }
            mode
        };
        (0..count).map(run_transaction).collect()
    }

    #[test]
    fn single_conflict_locks_only_its_retry() {
        let tracker = &mut ContentionTracker::default();
        assert_eq!(run_transactions(tracker, 1, &[Optimistic]), [Optimistic]);
        assert_eq!(run_transactions(tracker, 3, &[]), [Contended, Optimistic, Optimistic]);
    }

    #[test]
    fn third_attempt_is_exclusive() {
        let modes = run_transactions(&mut Default::default(), 6, &[Optimistic, Contended]);
        assert_eq!(modes, [Optimistic, Contended, Exclusive, Contended, Contended, Exclusive]);
    }

    #[test]
    fn lasting_contention_wastes_few_transactions_and_its_end_is_noticed() {
        let tracker = &mut ContentionTracker::default();
        let modes = run_transactions(tracker, 1000, &[Optimistic]);
        assert_eq!(modes.iter().filter(|mode| **mode == Optimistic).count(), 35);
        assert_eq!(run_transactions(tracker, 40, &[])[32..], [Optimistic; 8]);
    }
}
