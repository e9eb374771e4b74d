//! Derives the fault points of an event from the statements that it caused without a fault.

use super::monitor::{FaultPoint, LogEntry};

/// A restart takes far longer than the other faults, so above this many statements, a kill is
/// injected only where its result can differ from that at the previous one.
const MAX_EXHAUSTIVE_KILL_POINTS: usize = 12;

pub struct EventPoints {
    /// Before each statement and call.
    pub before: Vec<FaultPoint>,
    /// After each commit and call, which takes effect but whose response is dropped.
    pub after: Vec<FaultPoint>,
    pub kills: Vec<FaultPoint>,
}

pub fn list_fault_points(entries: &[LogEntry]) -> EventPoints {
    let mut entries: Vec<_> = entries.iter().collect();
    entries.sort_by_key(|entry| entry.started_at);
    let has_write = |transaction_id| {
        entries
            .iter()
            .any(|entry| entry.transaction_id == transaction_id && entry.statement.is_write())
    };
    let relevant: Vec<_> = entries.iter().filter(|entry| entry.is_relevant).collect();
    let mut points = EventPoints { before: Vec::new(), after: Vec::new(), kills: Vec::new() };
    for (index, entry) in relevant.iter().enumerate() {
        let (earlier, later) = (&relevant[..index], &relevant[index + 1..]);
        let occurrence =
            earlier.iter().filter(|other| other.statement.key == entry.statement.key).count();
        let point = FaultPoint { statement: entry.statement.clone(), occurrence, is_after: false };
        let is_commit = has_write(entry.transaction_id)
            && later.iter().all(|other| other.transaction_id != entry.transaction_id);
        let follows_other_work = earlier.last().is_none_or(|previous| {
            previous.transaction_id != entry.transaction_id && has_write(previous.transaction_id)
        });
        if is_commit {
            points.after.push(FaultPoint { is_after: true, ..point.clone() });
        }
        if relevant.len() <= MAX_EXHAUSTIVE_KILL_POINTS || is_commit || follows_other_work {
            points.kills.push(point.clone());
        }
        points.before.push(point);
    }
    points
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Instant};

    use super::*;
    use crate::drill::database::{monitor::Outcome, statement::Statement};

    fn build_entries(transactions: &[&[&str]]) -> Vec<LogEntry> {
        let statements = transactions
            .iter()
            .zip(0..)
            .flat_map(|(texts, id)| texts.iter().map(move |text| (id, text)));
        let entries = statements.map(|(transaction_id, text)| LogEntry {
            statement: Arc::new(Statement::new(text.to_string(), Vec::new())),
            connection_id: 0,
            transaction_id,
            started_at: Instant::now(),
            outcome: Outcome::Completed(String::new()),
            is_relevant: *text != "BEGIN",
            has_relevant_result: false,
        });
        entries.collect()
    }

    fn describe_points(points: &[FaultPoint]) -> Vec<String> {
        points
            .iter()
            .map(|point| format!("{} {}", point.statement.text, point.occurrence))
            .collect()
    }

    #[test]
    fn only_a_commit_of_writes_has_a_point_after_it() {
        let entries = build_entries(&[
            &["BEGIN", "SELECT a", "COMMIT"],
            &["INSERT b"],
            &["BEGIN", "UPDATE c", "COMMIT"],
        ]);
        let points = list_fault_points(&entries);
        assert_eq!(
            describe_points(&points.before),
            ["SELECT a 0", "COMMIT 0", "INSERT b 0", "UPDATE c 0", "COMMIT 1"]
        );
        assert_eq!(describe_points(&points.after), ["INSERT b 0", "COMMIT 1"]);
        assert_eq!(points.kills.len(), 5);
    }

    #[test]
    fn long_transaction_is_killed_only_at_its_ends() {
        let entries = build_entries(&[&["INSERT claim"], &["UPDATE a"; 20]]);
        let kills = describe_points(&list_fault_points(&entries).kills);
        assert_eq!(kills, ["INSERT claim 0", "UPDATE a 0", "UPDATE a 19"]);
    }
}
