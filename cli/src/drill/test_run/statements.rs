//! Relates the receiver's SQL statements to the requests of a test run.

use std::time::Instant;

use super::object::TestRun;
use crate::{
    drill::database::{Database, object_ids::ObjectIds, trace::RequestColumn},
    report::StatementTrace,
};

/// While it exists, statements without an id count as work on the test run's object.
pub struct StatementWatch<'a, 'b> {
    test_run: &'a TestRun<'b>,
    database: &'a Database,
    started_at: Instant,
}

impl<'b> TestRun<'b> {
    /// Returns the ids of the object, of the file's events, and of every other request so far.
    pub fn get_object_ids(&self) -> ObjectIds {
        let requests = self.sent_requests.borrow();
        let mut event_ids: Vec<_> =
            self.event_ids.iter().chain(requests.iter().map(|request| &request.event_id)).collect();
        event_ids.sort_unstable();
        event_ids.dedup();
        ObjectIds::new(&self.get_ids().object, event_ids.into_iter().map(String::as_str))
    }

    /// Requires that no other test run be active.
    pub fn watch_statements<'a>(&'a self, database: &'a Database) -> StatementWatch<'a, 'b> {
        database.monitor.watch_object(Some(self.get_object_ids()));
        StatementWatch { test_run: self, database, started_at: Instant::now() }
    }

    /// Lists the statements of the watched requests. Without a watch, these are the last
    /// request, and the first one of its event or else the one before it.
    pub(super) fn trace_statements(&self, database: &Database) -> Option<StatementTrace> {
        let (requests, watched_span) =
            (self.sent_requests.borrow(), self.watched_span.borrow().clone());
        let (last, earlier) = requests.split_last()?;
        let first_index = match &watched_span {
            Some(span) => requests.iter().position(|request| request.started_at >= span.start)?,
            None => (earlier.iter().position(|request| request.event_id == last.event_id))
                .unwrap_or(earlier.len().saturating_sub(1)),
        };
        let columns = requests[first_index..].iter().take(2);
        let columns: Vec<_> = columns
            .map(|request| RequestColumn { label: &request.label, started_at: request.started_at })
            .collect();
        database.build_trace(&columns, &self.get_object_ids(), watched_span)
    }
}

impl Drop for StatementWatch<'_, '_> {
    fn drop(&mut self) {
        self.database.monitor.watch_object(None);
        self.test_run.watched_span.replace(Some(self.started_at..Instant::now()));
    }
}
