//! Reconciles a records table that does not match its checksum.

use std::collections::BTreeSet;

use bytes::Bytes;
use hookproof_proto::text::quote_text;

use super::{BATCH_SIZE, Reconciliation};
use crate::{
    domain::endpoint::Endpoint,
    repository::endpoints::list_index_keys,
    store::{
        Result, StoreError,
        format::{EndpointRecord, IdempotencyRecord, keys},
    },
};

const STALE_ENDPOINT_REASON: &str =
    "the store was damaged, and its latest change may be lost; check it, then enable it";

impl Reconciliation<'_> {
    /// Disables each endpoint that may be out of date, so that nothing is sent to a replaced URL,
    /// and rebuilds the records that are derived from endpoints.
    pub(super) fn reconcile_records(&mut self) -> Result<()> {
        let names = self.list_records(keys::ENDPOINT_NAME_PREFIX)?;
        let mut unmatched_names: BTreeSet<_> = names.into_iter().map(|(key, _)| key).collect();
        // Without its removal records, a cursor that precedes a removal gets an error.
        for prefix in [keys::ENDPOINT_NAME_PREFIX, keys::SUBSCRIPTION_PREFIX, keys::REMOVAL_PREFIX]
        {
            self.remove_records(prefix)?;
        }
        // It can be out of date, and a key rotation starts over without it.
        self.remove_records(keys::KEY_ROTATION)?;
        let cipher = self.repository.cipher.clone();
        for (key, value) in self.list_records(keys::IDEMPOTENCY_PREFIX)? {
            if cipher.decrypt_record::<IdempotencyRecord>(&value).is_err() {
                self.changes.records.insert(key, None);
            }
        }
        for (key, value) in self.list_records(keys::ENDPOINT_PREFIX)? {
            let mut endpoint = match cipher.decrypt_record::<EndpointRecord>(&value) {
                Err(error @ StoreError::KeyMissing) => return Err(error),
                record => Endpoint::from(record.unwrap_or_default()),
            };
            let queue = endpoint.compute_queue_id();
            if key != keys::build_endpoint_key(queue) {
                self.changes.records.insert(key, None);
                continue;
            }
            for index_key in list_index_keys(&endpoint.settings) {
                unmatched_names.remove(&index_key);
                self.changes.records.insert(index_key, Some(cipher.encrypt_record(&queue.0)));
            }
            if self.report.possibly_stale_records.contains(&key) {
                let settings = &mut endpoint.settings;
                let name = format_endpoint_name(&settings.tenant, &settings.id);
                self.losses.push(format!("{name} is disabled: {STALE_ENDPOINT_REASON}"));
                (settings.disabled, settings.disabled_reason) =
                    (true, STALE_ENDPOINT_REASON.into());
                let record = cipher.encrypt_record(&EndpointRecord::from(endpoint));
                self.changes.records.insert(key, Some(record));
            }
        }
        for (tenant, id) in unmatched_names.iter().filter_map(|key| keys::parse_endpoint_name(key))
        {
            let name = format_endpoint_name(tenant, id);
            self.losses.push(format!("{name} is unreadable; create it again"));
        }
        self.commit_changes()
    }

    pub(super) fn remove_records(&mut self, prefix: &[u8]) -> Result<()> {
        let records = self.list_records(prefix)?;
        self.changes.records.extend(records.into_iter().map(|(key, _)| (key, None)));
        Ok(())
    }

    fn list_records(&mut self, prefix: &[u8]) -> Result<Vec<(Vec<u8>, Bytes)>> {
        let mut records: Vec<(Vec<u8>, Bytes)> = Vec::new();
        loop {
            let after = records.last().map_or(&[][..], |(key, _)| key);
            let batch = self.repository.store.list_records(prefix, after, BATCH_SIZE)?;
            if batch.is_empty() {
                return Ok(records);
            }
            records.extend(batch);
        }
    }
}

fn format_endpoint_name(tenant: &str, id: &str) -> String {
    format!("endpoint {} of tenant {}", quote_text(id), quote_text(tenant))
}
