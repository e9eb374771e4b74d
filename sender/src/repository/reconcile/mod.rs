//! Makes the rows that were copied from a damaged store consistent with each other, and lists what
//! they lack. A pending delivery that lost anything it needs gets a damage record, from which the
//! engine ends it as a dead letter.

mod deliveries;
mod history;
mod published_events;
mod records;

use std::mem;

use super::handle::Repository;
use crate::{
    domain::{ids::LogPosition, metadata::StoreMetadata},
    store::{Changes, Result, SalvageReport, format::keys},
};

const BATCH_SIZE: usize = 1024;

struct Reconciliation<'a> {
    repository: &'a mut Repository,
    report: SalvageReport,
    changes: Changes,
    /// The newest event that is known to be missing from the log.
    last_lost_event: LogPosition,
    /// One sentence for each delivery, endpoint or event that was affected.
    losses: Vec<String>,
}

impl Repository {
    /// Returns one sentence for each delivery, endpoint or event that the damage affected.
    pub fn reconcile_rows(&mut self, report: SalvageReport) -> Result<Vec<String>> {
        let changes = Changes::new(self.store.begin_transaction()?.0);
        let mut reconciliation = Reconciliation {
            repository: self,
            report,
            changes,
            last_lost_event: LogPosition::START,
            losses: Vec::new(),
        };
        if !reconciliation.report.integrity.records {
            reconciliation.reconcile_records()?;
        }
        // The copy can hold deliveries whose removal was lost, and which the index therefore lacks.
        reconciliation.remove_records(keys::SEARCH_INDEX_PREFIX)?;
        let histories = reconciliation.reconcile_log()?;
        reconciliation.reconcile_deliveries(histories)?;
        // A subscriber whose cursor precedes a lost event gets an error instead of a silent gap.
        // Cursors carry the previous value, so it must increase even for the loss of older events.
        let StoreMetadata { last_expired_event, .. } = &mut reconciliation.changes.metadata;
        if reconciliation.last_lost_event != LogPosition::START {
            *last_expired_event = reconciliation.last_lost_event.max(last_expired_event.to_next());
        }
        reconciliation.commit_changes()?;
        Ok(reconciliation.losses)
    }
}

impl Reconciliation<'_> {
    fn commit_changes(&mut self) -> Result<()> {
        let next_changes = Changes::new(self.changes.metadata);
        self.repository.store.commit_transaction(&mem::replace(&mut self.changes, next_changes))?;
        self.repository.store.begin_transaction()?;
        Ok(())
    }
}
