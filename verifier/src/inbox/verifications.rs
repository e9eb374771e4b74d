//! The Verify calls on one event, whose verdicts the live page shows.

use std::sync::Arc;

use crate::{
    evaluator::{Verdict, VerifyOptions},
    record::LogPosition,
};

const MAX_RETAINED_VERIFICATIONS: usize = 20;

/// The options and the result of one Verify call.
pub struct Verification {
    pub after: LogPosition,
    /// The `last_position` of the run that was evaluated.
    pub evaluated_through: LogPosition,
    pub is_followed: bool,
    pub options: VerifyOptions,
    /// `None` if the verdict could still change with no further entry.
    pub final_verdict: Option<Verdict>,
}

/// Oldest first.
#[derive(Default)]
pub struct Verifications(Vec<Arc<Verification>>);

impl Verifications {
    pub fn iter_newest_first(&self) -> impl Iterator<Item = &Arc<Verification>> {
        self.0.iter().rev()
    }

    /// Replaces an earlier verification of the same entries.
    pub(super) fn insert_verification(&mut self, verification: Verification) {
        self.0.retain(|earlier| earlier.evaluated_through != verification.evaluated_through);
        if self.0.len() == MAX_RETAINED_VERIFICATIONS {
            self.0.remove(0);
        }
        self.0.push(Arc::new(verification));
    }

    pub(super) fn estimate_size(&self) -> usize {
        let estimate_size = |verification: &Arc<Verification>| {
            let verdict = verification.final_verdict.as_ref();
            verification.options.estimate_size() + verdict.map_or(0, Verdict::estimate_size)
        };
        self.0.iter().map(estimate_size).sum()
    }
}
