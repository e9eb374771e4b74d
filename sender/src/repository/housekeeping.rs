//! The operations of background tasks: expiring idempotency records, leasing the span export, and
//! ending the deliveries that a repair found damaged.

use std::time::Duration;

use super::{error::Result, transaction::Transaction};
use crate::{
    domain::{
        ids::{LogPosition, OwnerId},
        retry::Termination,
    },
    store::{
        self,
        format::{ExportLease, IdempotencyRecord, keys},
    },
};

const EXPIRY_BATCH_SIZE: usize = 512;
/// Another sender takes over the span export if the lease is not renewed within this time.
const EXPORT_LEASE_DURATION: Duration = Duration::from_secs(10);

impl Transaction<'_> {
    /// Dead-letters each scheduled delivery that has a damage record, and removes the records.
    pub fn end_damaged_deliveries(&mut self) -> store::Result<()> {
        let records = self.repository.store.list_records(keys::DAMAGE_PREFIX, &[], usize::MAX)?;
        for (key, value) in records {
            if let Some(id) = keys::parse_damage_key(&key)
                && self.find_delivery(id)?.is_some()
            {
                let detail = self.repository.cipher.decrypt_record(&value)?;
                self.prefetch_specs([id])?;
                self.terminate_run(id, Termination::from_damage(detail))?;
            }
            self.changes.records.insert(key, None);
        }
        Ok(())
    }

    /// Removes the records older than `retention` from the batch that follows the key `after`.
    /// Returns the key to continue after, or `None` at the end.
    pub fn expire_idempotency_records(
        &mut self,
        after: &[u8],
        retention: Duration,
    ) -> Result<Option<Vec<u8>>> {
        let records = self.repository.store.list_records(
            keys::IDEMPOTENCY_PREFIX,
            after,
            EXPIRY_BATCH_SIZE,
        )?;
        for (key, value) in &records {
            let record: IdempotencyRecord = self.repository.cipher.decrypt_record(value)?;
            if record.get_creation_time() < self.now.monotonic - retention {
                // A record that this transaction has just written is kept.
                self.changes.records.entry(key.clone()).or_insert(None);
            }
        }
        Ok(records.into_iter().nth(EXPIRY_BATCH_SIZE - 1).map(|(key, _)| key))
    }

    /// Records that the log is exported through `position`, and returns the position to continue
    /// after. Returns `None` while another sender holds the lease.
    pub fn renew_export_lease(&mut self, position: LogPosition) -> Result<Option<LogPosition>> {
        let (owner, now) = (self.repository.store.get_owner(), self.now.monotonic);
        let lease: ExportLease = self.get_record(keys::EXPORT_LEASE)?.unwrap_or_default();
        if !lease.is_available_to(owner, now) {
            return Ok(None);
        }
        let position = position.max(lease.get_position());
        // The only sender of a store has no competitor, so it writes only to record progress.
        if position != lease.get_position() || owner != OwnerId::EXCLUSIVE {
            let lease = ExportLease::new(position, owner, now + EXPORT_LEASE_DURATION);
            self.put_record(keys::EXPORT_LEASE.into(), Some(&lease));
        }
        Ok(Some(position))
    }
}
