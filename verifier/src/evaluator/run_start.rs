//! Locates a run by its number, for `VerifyRequest.run`.

use std::cmp::Ordering;

use crate::record::{DeliveryIdentity, EventHistory, LogPosition};

#[derive(Debug, PartialEq, Eq)]
pub enum RunStart {
    /// The run consists of the entries after this position.
    After(LogPosition),
    /// The previous run has not ended.
    NotStarted,
    /// The run ended at or before the requested position.
    AlreadyEnded,
}

/// Finds the run of `delivery` with `run_number` (from 1) that ends after `after`. If `delivery` is
/// unknown, or a restored store has repeated the run, the latest such run is selected.
pub fn find_run_start(
    history: Option<&EventHistory>,
    run_number: u32,
    after: LogPosition,
    delivery: Option<&DeliveryIdentity>,
) -> RunStart {
    let outcomes = history.into_iter().flat_map(EventHistory::iter_outcomes);
    let mut last_ended_number = 0;
    let mut start = after;
    let mut ended_run_start = None;
    for (position, reported) in outcomes.filter(|(_, reported)| reported.is_from_followed_sender())
    {
        if delivery.is_none_or(|delivery| reported.may_belong_to(delivery)) {
            last_ended_number = reported.outcome.run;
            if last_ended_number <= run_number {
                ended_run_start =
                    (position > after && last_ended_number == run_number).then_some(start);
            }
        }
        start = position.max(after);
    }
    if let Some(start) = ended_run_start {
        return RunStart::After(start);
    }
    // The previous run has no outcome here if it ended before the inbox was created.
    let has_started = history.and_then(EventHistory::get_unfinished_report).is_some_and(|report| {
        report.run >= run_number
            && delivery.is_none_or(|delivery| report.delivery_id == delivery.id)
    });
    match last_ended_number.cmp(&(run_number - 1)) {
        Ordering::Less if has_started => RunStart::After(start),
        Ordering::Less => RunStart::NotStarted,
        Ordering::Equal => RunStart::After(start),
        Ordering::Greater => RunStart::AlreadyEnded,
    }
}
