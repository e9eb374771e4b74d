//! The values of one event by which lists filter, count and sort.

use std::{
    fmt,
    hash::BuildHasher,
    str::FromStr,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use foldhash::quality::FixedState;
use hookproof_proto::v1::State;
use hookproof_runtime::virtual_time::{VirtualInstant, get_wall_time};

use crate::{
    evaluator::{Verdict, VerdictKind},
    inbox::{Event, EventLog},
    record::{LogPosition, ReportedOutcome},
    verify::RunRange,
};

/// Orders events by time. It is also the cursor of a page, which new events therefore do not shift.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SortKey {
    /// Since 1970: the time of the last request or, if there is none, of the outcome.
    pub time: Duration,
    /// The hash of the inbox's name and the event's id.
    pub identity: u64,
}

pub struct EventSummary {
    /// The event's `last_position` when it was summarized.
    pub position: LogPosition,
    pub sort_key: SortKey,
    /// The event's id and the followed sender's ids for it, in lower case, one on each line.
    pub search_text: Box<str>,
    /// Each status that the event's requests got, once. 0 stands for no response.
    pub statuses: Box<[u16]>,
    pub latest_run: RunRange,
    /// Of the latest run.
    pub outcome: Option<Arc<ReportedOutcome>>,
    /// The state of `outcome`, so that a filter does not dereference it.
    pub state: State,
    /// Of the latest run.
    pub verdict: Option<VerdictKind>,
    /// When the run must be evaluated again, even if the event has no new entry.
    pub evaluate_at: Option<VirtualInstant>,
}

impl EventSummary {
    /// Returns `None` for an event with no request and no outcome.
    pub fn new(inbox_name: &str, log: &EventLog, event: &Event) -> Option<Self> {
        let history = &event.history;
        let time = match history.attempts.back() {
            Some(attempt) => attempt.receive_time,
            None => {
                let (position, _) = history.iter_outcomes().next_back()?;
                let slot = log.index.get_slot(position);
                get_wall_time() - slot.map_or(Duration::ZERO, |slot| slot.recorded_at.elapsed())
            }
        };
        let responses = history.attempts.iter().filter_map(|attempt| attempt.response.as_ref());
        let mut statuses: Vec<_> = responses.map(|response| response.status).collect();
        statuses.sort_unstable();
        statuses.dedup();
        let reports = history.iter_reported_attempts();
        let mut ids: Vec<_> =
            reports.map(|(_, reported)| reported.delivery_id.0.as_str()).collect();
        ids.dedup();
        ids.extend([Some(&*event.id), event.get_alias()].into_iter().flatten());

        let latest_run = RunRange::find_latest(event);
        let outcome = latest_run.find_outcome(event).cloned();
        let verdict = latest_run.get_recorded_verdict(event).map(Verdict::get_kind);
        let needs_evaluation = verdict.is_none() && latest_run.find_verification(event).is_some();
        Some(Self {
            position: event.last_position,
            sort_key: SortKey {
                time: to_unix_time(time),
                identity: FixedState::default().hash_one((inbox_name, &*event.id)),
            },
            search_text: ids.join("\n").to_lowercase().into(),
            statuses: statuses.into(),
            latest_run,
            state: outcome.as_ref().map_or(State::Unspecified, |reported| reported.outcome.state()),
            outcome,
            verdict,
            evaluate_at: needs_evaluation.then(VirtualInstant::now),
        })
    }
}

pub fn to_unix_time(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

impl fmt::Display for SortKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.time.as_nanos(), self.identity)
    }
}

impl FromStr for SortKey {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (nanoseconds, identity) = text.split_once('-').unwrap_or((text, "0"));
        Ok(Self { time: Duration::from_nanos(nanoseconds.parse()?), identity: identity.parse()? })
    }
}
