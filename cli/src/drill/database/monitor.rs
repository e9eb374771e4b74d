//! The log of the receiver's statements and outbound calls, and the fault that one of them triggers.

use std::{
    collections::{HashSet, VecDeque},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::{SetOnce, oneshot};

use super::{object_ids::ObjectIds, statement::Statement};

/// Older entries are dropped, since only those of the latest requests are reported.
const MAX_LOG_ENTRIES: usize = 50_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    /// The command tag, such as `INSERT 0 1`, or the status of a call.
    Completed(String),
    /// The SQLSTATE. The server's message can quote values.
    Failed(String),
    /// The description of an injected fault.
    Fault(&'static str),
}

#[derive(Debug, Clone)]
pub struct LogEntry {
    pub statement: Arc<Statement>,
    pub connection_id: u64,
    /// Unique across connections. Each statement outside a transaction block has its own.
    pub transaction_id: u64,
    pub started_at: Instant,
    pub outcome: Outcome,
    /// It was known to be work on the watched object when it was sent, so it can be a fault point.
    pub is_relevant: bool,
    /// Its result had an id of the watched object, as that of a worker's poll does.
    pub has_relevant_result: bool,
}

/// Pools and pipelines make a statement's position unstable, so a point is found by its text.
#[derive(Debug, Clone)]
pub struct FaultPoint {
    pub statement: Arc<Statement>,
    /// How many relevant statements with the same key precede it.
    pub occurrence: usize,
    /// The statement runs, and the fault withholds its response.
    pub is_after: bool,
}

/// The end of a fault that a connection holds.
pub struct FaultTrigger {
    pub is_after: bool,
    description: &'static str,
    has_fired: Arc<SetOnce<()>>,
    decision: oneshot::Receiver<()>,
}

/// The end of a fault that a check holds. Dropping it lets the statement proceed.
pub struct FaultHandle {
    has_fired: Arc<SetOnce<()>>,
    cut_sender: Option<oneshot::Sender<()>>,
}

#[derive(Default)]
pub struct Monitor {
    state: Mutex<State>,
    next_id: AtomicU64,
}

#[derive(Default)]
struct State {
    /// In order of completion.
    log: VecDeque<LogEntry>,
    /// The keys of the statements that the receiver runs while it has nothing to do.
    background_keys: HashSet<String>,
    watched_ids: Option<ObjectIds>,
    /// The point's `occurrence` counts down.
    fault: Option<(FaultPoint, FaultTrigger)>,
}

impl Monitor {
    /// Returns an id for a connection or a transaction.
    pub fn generate_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Attributes the receiver's work from now on to one object, and discards an unfired fault.
    pub fn watch_object(&self, ids: Option<ObjectIds>) {
        let mut state = self.state.lock();
        (state.watched_ids, state.fault) = (ids, None);
    }

    /// Holds the statement at `point` until the result is dropped, or cuts its connection.
    pub fn set_fault(&self, point: FaultPoint, description: &'static str) -> FaultHandle {
        let (cut_sender, decision) = oneshot::channel();
        let has_fired = Arc::new(SetOnce::new());
        let trigger = FaultTrigger {
            is_after: point.is_after,
            description,
            has_fired: has_fired.clone(),
            decision,
        };
        self.state.lock().fault = Some((point, trigger));
        FaultHandle { has_fired, cut_sender: Some(cut_sender) }
    }

    /// Takes the statements that started since `idle_since` for the receiver's polling.
    pub fn learn_background(&self, idle_since: Instant) {
        let entries = self.list_entries(idle_since).into_iter();
        self.state.lock().background_keys.extend(entries.map(|entry| entry.statement.key.clone()));
    }

    /// Returns whether `statement` is work on the watched object, and the fault that it triggers.
    pub fn admit_statement(
        &self,
        statement: &Statement,
        is_transaction_relevant: bool,
    ) -> (bool, Option<FaultTrigger>) {
        let State { watched_ids, background_keys, fault, .. } = &mut *self.state.lock();
        let is_relevant = watched_ids.as_ref().is_some_and(|ids| {
            is_transaction_relevant
                || statement.mentions_object(ids)
                || !(statement.is_housekeeping() || background_keys.contains(&statement.key))
        });
        let reached = fault.take_if(|(point, _)| {
            let is_match = is_relevant && point.statement.key == statement.key;
            let is_reached = is_match && point.occurrence == 0;
            point.occurrence = point.occurrence.saturating_sub(is_match.into());
            is_reached
        });
        (is_relevant, reached.map(|(_, trigger)| trigger))
    }

    pub fn is_result_relevant(&self, row: &[u8]) -> bool {
        self.state.lock().watched_ids.as_ref().is_some_and(|ids| ids.occurs_in(row))
    }

    pub fn record_entry(&self, entry: LogEntry) {
        let log = &mut self.state.lock().log;
        if log.len() == MAX_LOG_ENTRIES {
            log.pop_front();
        }
        log.push_back(entry);
    }

    /// Lists the entries that started at `since` or later.
    pub fn list_entries(&self, since: Instant) -> Vec<LogEntry> {
        self.state.lock().log.iter().filter(|entry| entry.started_at >= since).cloned().collect()
    }

    /// Like `list_entries`, but only for the transactions that worked on the object of `ids`,
    /// which was the watched one during `watched_span`.
    pub fn list_object_entries(
        &self,
        since: Instant,
        ids: &ObjectIds,
        watched_span: Option<Range<Instant>>,
    ) -> Vec<LogEntry> {
        let is_watched = |entry: &LogEntry| {
            (entry.is_relevant || entry.has_relevant_result)
                && watched_span.as_ref().is_some_and(|span| span.contains(&entry.started_at))
        };
        let mut entries = self.list_entries(since);
        let transaction_ids: HashSet<_> = (entries.iter())
            .filter(|entry| is_watched(entry) || entry.statement.mentions_object(ids))
            .map(|entry| entry.transaction_id)
            .collect();
        entries.retain(|entry| transaction_ids.contains(&entry.transaction_id));
        entries
    }
}

impl FaultTrigger {
    /// Logs the fault at the statement of `entry`, and returns whether to cut the connection.
    pub async fn fire(self, monitor: &Monitor, entry: LogEntry) -> bool {
        monitor.record_entry(LogEntry { outcome: Outcome::Fault(self.description), ..entry });
        let _ = self.has_fired.set(());
        self.decision.await.is_ok()
    }
}

impl FaultHandle {
    pub fn has_fired(&self) -> bool {
        self.has_fired.initialized()
    }

    pub async fn wait_until_fired(&self) {
        self.has_fired.wait().await;
    }

    /// Cuts the held connection, or the one that will reach the point.
    pub fn cut_connection(&mut self) {
        if let Some(sender) = self.cut_sender.take() {
            // The receiver is gone if the connection has closed by itself.
            let _ = sender.send(());
        }
    }
}
