//! Detects a run whose records are incomplete or belong to several runs. Such a run can
//! neither pass nor fail, because its attempt count and its delays are unknown.

use std::sync::Arc;

use super::verdict::{Pending, Verdict};
use crate::record::{ReportedAttempt, ReportedOutcome};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum RunGap {
    #[error(
        "the followed sender no longer has this run: it was removed while the verifier was \
         disconnected, or the sender's store was restored or replaced"
    )]
    OutcomeLost,
    #[error(
        "some attempts of this run are not recorded: they preceded this inbox, or a restore of \
         the sender's store"
    )]
    AttemptsMissing,
    #[error(
        "attempt {0} is recorded more than once: the sender's store was restored, or another \
         delivery has the same event id"
    )]
    AttemptRepeated(u32),
    #[error(
        "the followed sender has an attempt in flight, whose request may be recorded in an \
         earlier run of this event id"
    )]
    AttemptInFlight,
    #[error(
        "earlier attempts of this event may have been evicted; raise --max-memory, or use a new \
         inbox"
    )]
    Evicted,
}

impl RunGap {
    pub fn to_verdict(self) -> Verdict {
        let pending = Some(Pending { reevaluate_at: None, reason: self.to_string() });
        Verdict { pending, has_missing_records: true, ..Verdict::default() }
    }
}

/// Checks that `reports` are the consecutive attempts of one run, from its first up to `outcome`.
/// `previous` is the last report of an earlier run.
pub fn find_report_gap(
    previous: Option<&Arc<ReportedAttempt>>,
    reports: &[&Arc<ReportedAttempt>],
    outcome: Option<&ReportedOutcome>,
) -> Option<RunGap> {
    for [earlier, later] in reports.array_windows() {
        if later.delivery_id != earlier.delivery_id || later.number <= earlier.number {
            return Some(RunGap::AttemptRepeated(later.number));
        }
        if later.number != earlier.number + 1 {
            return Some(RunGap::AttemptsMissing);
        }
    }
    let has_run_start = reports.first().is_none_or(|first| {
        first.number == 1
            || first.follows_replay
            || previous.is_some_and(|previous| {
                previous.delivery_id == first.delivery_id && previous.number + 1 == first.number
            })
    });
    let has_run_end = outcome.is_none_or(|reported| {
        reported.outcome.attempts as usize <= reports.len()
            && reports.last().is_none_or(|last| reported.is_of_delivery(&last.delivery_id))
    });
    (!has_run_start || !has_run_end).then_some(RunGap::AttemptsMissing)
}
