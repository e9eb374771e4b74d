//! The [`Repository`] type, with the checks made when a store is opened and the basic reads.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;

use super::{log_scan::LogScan, snapshot_state::SnapshotState};
use crate::{
    domain::ids::DeliveryId,
    store::{
        Result, Store, StoreError,
        encryption::{Cipher, open_encrypted_store, start_rotation},
        format::{DeliverySpec, keys::Marker},
    },
};

pub struct Repository {
    pub store: Box<dyn Store>,
    pub cipher: Cipher,
    /// Whether a claim leaves a large payload for `get_claimed_payloads` to read.
    pub defers_large_payloads: bool,
    /// Set during `share_log_reads`.
    pub(super) shared_log_scans: Option<Vec<LogScan>>,
    /// Set while a backup or migration is copying the store.
    pub(super) snapshot: Option<SnapshotState>,
}

impl Repository {
    /// Fails if the store needs a key that `keys` lacks.
    pub fn open(store: Box<dyn Store>, keys: Cipher) -> Result<Self> {
        let mut repository = Self::open_read_only(store, &keys)?;
        if repository.cipher.has_key() {
            start_rotation(repository.store.as_mut(), &repository.cipher)?;
        }
        Ok(repository)
    }

    /// Like `open`, but takes no part in a key rotation.
    pub fn open_read_only(store: Box<dyn Store>, keys: &Cipher) -> Result<Self> {
        let (store, cipher) = open_encrypted_store(store, keys)?;
        Ok(Self {
            store,
            cipher,
            defers_large_payloads: false,
            shared_log_scans: None,
            snapshot: None,
        })
    }

    /// Drops the store, and continues on the one that `open_store` then returns.
    pub fn replace_store(
        self,
        open_store: impl FnOnce() -> Result<Box<dyn Store>>,
    ) -> Result<Self> {
        let Self { store, cipher, snapshot, .. } = self;
        drop(store);
        let snapshot = snapshot.map(|_| SnapshotState { is_abandoned: true, ..Default::default() });
        Ok(Self { snapshot, ..Self::open(open_store()?, cipher)? })
    }

    /// Fails if the store is the source of a migration, or the destination of an unfinished one.
    pub fn check_runnable(&mut self) -> Result<()> {
        let cause = if self.has_marker(Marker::MigrationInProgress)? {
            "a migration into this database did not finish; run `hookproof-sender migrate` again"
        } else if self.has_marker(Marker::Migrated)? {
            "this store was migrated to PostgreSQL, and running it too would deliver twice; \
             start the sender with --database-url"
        } else {
            return Ok(());
        };
        Err(StoreError::Failed(cause.into()))
    }

    pub fn has_marker(&mut self, marker: Marker) -> Result<bool> {
        Ok(self.get_record::<bool>(&marker.to_key())?.is_some())
    }

    pub(super) fn get_record<M: Message + Default>(&mut self, key: &[u8]) -> Result<Option<M>> {
        let record = self.store.get_records(&[key.to_vec()])?.pop();
        record.map(|(_, value)| self.cipher.decrypt_record(&value)).transpose()
    }

    pub(super) fn get_specs(
        &mut self,
        ids: &[DeliveryId],
    ) -> Result<Vec<(DeliveryId, Arc<DeliverySpec>)>> {
        let rows = self.store.get_specs(ids)?.into_iter();
        let decode_spec =
            |row| Ok(self.decode_spec(&row)?.unwrap_or_else(DeliverySpec::new_damaged));
        rows.map(|(id, row)| decode_spec(row).map(|spec| (id, Arc::new(spec)))).collect()
    }

    /// Returns `None` for a damaged row. The store has checked that no key is missing.
    pub(super) fn decode_spec(&self, row: &Bytes) -> Result<Option<DeliverySpec>> {
        match self.cipher.decrypt_record(row) {
            Err(StoreError::Damaged(_) | StoreError::KeyMismatch) => Ok(None),
            spec => spec.map(Some),
        }
    }

    pub(super) fn get_payload(&mut self, spec: &DeliverySpec) -> Result<Option<Bytes>> {
        if spec.get_payload_size() == 0 {
            return Ok(Some(Bytes::new()));
        }
        let mut payloads =
            self.store.get_payloads(&[(spec.get_payload_id(), spec.get_payload_size())])?;
        Ok(payloads.pop().map(|(_, payload)| payload))
    }
}
