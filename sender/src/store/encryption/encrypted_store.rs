//! A [`Store`] that encrypts the payloads and events of another, and follows its active key.

use std::{
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use bytes::Bytes;
use hookproof_proto::v1::State;

use super::cipher::{Cipher, PAYLOAD_OVERHEAD_BYTES};
use crate::{
    domain::{
        delivery_state::Delivery,
        ids::{DeduplicationKey, DeliveryId, LogPosition, OwnerId, PayloadId, QueueId},
        metadata::{KeyId, StoreMetadata},
        time::ClockReading,
    },
    store::{
        changes::{Changes, PayloadChange, RowTable},
        embedded::MAX_PAYLOAD_BYTES,
        error::{Result, StoreError},
        format::{EventRecord, keys::Marker},
        interface::{
            QueueEntry, QueueRange, QueueStats, RecoveryScan, Store, forward_store_methods,
        },
        read_batch::ReadBatch,
    },
};

/// The store can get a key that this sender lacks only after the sender's lease of 8 s has expired.
const MAX_KEY_CHECK_AGE: Duration = Duration::from_secs(4);

struct EncryptedStore {
    inner: Box<dyn Store>,
    cipher: Cipher,
    /// The active key while the metadata names none, as in a store of format 1.
    default_key_id: KeyId,
    key_checked_at: Instant,
}

/// Returns the store, and the cipher for its specs and records. Fails, and changes nothing, if the
/// store needs a key that is not among `keys`.
pub fn open_encrypted_store(
    mut inner: Box<dyn Store>,
    keys: &Cipher,
) -> Result<(Box<dyn Store>, Cipher)> {
    let cipher = keys.clone_keys();
    let mut default_key_id = KeyId::PLAINTEXT;
    if inner.get_metadata()?.active_key_id == KeyId::PLAINTEXT
        && let Some((_, key_check)) = inner.get_records(&[Marker::KeyCheck.to_key()])?.pop()
    {
        default_key_id = cipher.identify_and_decrypt(&key_check)?.0;
    }
    let key_checked_at = Instant::now();
    let mut store =
        EncryptedStore { inner, cipher: cipher.clone(), default_key_id, key_checked_at };
    store.check_active_key()?;
    Ok((Box::new(store), cipher))
}

impl EncryptedStore {
    fn forward_call<T>(&mut self, call: impl FnOnce(&mut dyn Store) -> Result<T>) -> Result<T> {
        call(self.inner.as_mut())
    }

    fn check_active_key(&mut self) -> Result<()> {
        let metadata = self.inner.get_metadata()?;
        self.follow_active_key(metadata)
    }

    fn follow_active_key(&mut self, metadata: StoreMetadata) -> Result<()> {
        self.cipher.activate_key(match metadata.active_key_id {
            KeyId::PLAINTEXT => self.default_key_id,
            key_id => key_id,
        })?;
        self.key_checked_at = Instant::now();
        Ok(())
    }

    fn encrypt_changes(&self, changes: &Changes) -> Changes {
        let Changes {
            metadata,
            deliveries,
            specs,
            payloads,
            events,
            records,
            statistics_keys,
            rewritten_rows,
        } = changes;
        let encrypt_payload = |change: &PayloadChange| match change {
            PayloadChange::Put(payload) => PayloadChange::Put(self.cipher.encrypt_payload(payload)),
            PayloadChange::Remove { size } => {
                PayloadChange::Remove { size: MAX_PAYLOAD_BYTES.min(size + PAYLOAD_OVERHEAD_BYTES) }
            }
        };
        let encrypt_event =
            |event: &EventRecord| event.encrypt_kind(|kind| self.cipher.encrypt_bytes(kind));
        Changes {
            // The metadata of an imported snapshot names the key of the store that it came from.
            metadata: StoreMetadata { active_key_id: self.cipher.get_active_key_id(), ..*metadata },
            deliveries: deliveries.clone(),
            specs: specs.clone(),
            payloads: payloads.iter().map(|(id, change)| (*id, encrypt_payload(change))).collect(),
            events: (events.iter())
                .map(|(position, event)| (*position, event.as_ref().map(encrypt_event)))
                .collect(),
            records: records.clone(),
            statistics_keys: statistics_keys.clone(),
            rewritten_rows: rewritten_rows.clone(),
        }
    }

    fn decrypt_events(
        &mut self,
        events: Vec<(LogPosition, EventRecord)>,
    ) -> Result<Vec<(LogPosition, EventRecord)>> {
        let decrypt_event = |(position, event): (_, EventRecord)| {
            Ok((position, event.decrypt_kind(|kind| self.cipher.decrypt_bytes(kind))?))
        };
        events.into_iter().map(decrypt_event).collect::<Result<_>>().or_else(|_| {
            self.check_active_key()?;
            Err(StoreError::Damaged("an event cannot be decrypted".into()))
        })
    }
}

impl Store for EncryptedStore {
    fn begin_transaction(&mut self) -> Result<(StoreMetadata, ClockReading)> {
        let (metadata, clock) = self.inner.begin_transaction()?;
        self.follow_active_key(metadata)?;
        Ok((metadata, clock))
    }

    fn begin_concurrent_transaction(
        &mut self,
        reads: &ReadBatch,
    ) -> Result<(StoreMetadata, ClockReading)> {
        let (metadata, clock) = self.inner.begin_concurrent_transaction(reads)?;
        self.follow_active_key(metadata)?;
        Ok((metadata, clock))
    }

    fn commit_transaction(&mut self, changes: &Changes) -> Result<()> {
        if !self.cipher.is_encrypting() && changes.metadata.active_key_id == KeyId::PLAINTEXT {
            return self.inner.commit_transaction(changes);
        }
        let encrypted_changes = self.encrypt_changes(changes);
        self.inner.commit_transaction(&encrypted_changes)
    }

    /// The repository reports a spec that it cannot decrypt as damaged, so the key must be right.
    fn get_specs(&mut self, ids: &[DeliveryId]) -> Result<Vec<(DeliveryId, Bytes)>> {
        let specs = self.inner.get_specs(ids)?;
        if self.key_checked_at.elapsed() > MAX_KEY_CHECK_AGE {
            self.check_active_key()?;
        }
        Ok(specs)
    }

    /// Omits a payload that fails authentication or has another size, since it is damaged.
    fn get_payloads(&mut self, sizes: &[(PayloadId, usize)]) -> Result<Vec<(PayloadId, Bytes)>> {
        let expected_sizes = foldhash::HashMap::from_iter(sizes.iter().copied());
        let decrypt_payload = |(id, stored)| {
            let (_, payload) = self.cipher.decrypt_payload(stored)?;
            (payload.len() == expected_sizes[&id]).then_some((id, payload))
        };
        Ok(self.inner.get_payloads(sizes)?.into_iter().filter_map(decrypt_payload).collect())
    }

    fn get_event_records(
        &mut self,
        positions: &[LogPosition],
    ) -> Result<Vec<(LogPosition, EventRecord)>> {
        let events = self.inner.get_event_records(positions)?;
        self.decrypt_events(events)
    }

    fn read_log_records(
        &mut self,
        after: LogPosition,
        limit: usize,
    ) -> Result<Vec<(LogPosition, EventRecord)>> {
        let events = self.inner.read_log_records(after, limit)?;
        self.decrypt_events(events)
    }

    fn get_owner(&self) -> OwnerId {
        self.inner.get_owner()
    }

    forward_store_methods! {
        fn prefetch_rows(reads: &ReadBatch) -> ();
        fn allocate_delivery_ids(last_delivery: DeliveryId, count: usize) -> Vec<DeliveryId>;
        fn finalize_delivery_ids(through: DeliveryId) -> ();
        fn close() -> ();
        fn reserve_space(bytes: usize) -> ();
        fn run_recovery_scan() -> RecoveryScan;
        fn probe_write_path() -> ();
        fn list_owners() -> Vec<OwnerId>;
        fn erase_replaced_values() -> ();
        fn get_metadata() -> StoreMetadata;
        fn get_deliveries(ids: &[DeliveryId]) -> Vec<(DeliveryId, Delivery)>;
        fn list_event_chains(last_events: &[LogPosition], after: LogPosition, limit: usize)
            -> Vec<LogPosition>;
        fn find_by_keys(ranges: &[RangeInclusive<DeduplicationKey>])
            -> Vec<(DeduplicationKey, DeliveryId)>;
        fn find_by_states(states: &[State], after: DeliveryId, limit: usize) -> Vec<DeliveryId>;
        fn peek_queues(ranges: &[QueueRange]) -> Vec<QueueEntry>;
        fn count_in_flight(queues: &[QueueId]) -> Vec<usize>;
        fn count_pending(queues: &[QueueId]) -> Vec<usize>;
        fn get_queue_stats() -> QueueStats;
        fn get_records(keys: &[Vec<u8>]) -> Vec<(Vec<u8>, Bytes)>;
        fn list_records(prefix: &[u8], after: &[u8], limit: usize) -> Vec<(Vec<u8>, Bytes)>;
        fn scan_rows(table: RowTable, after: u64, max_rows: usize, max_bytes: usize)
            -> Vec<(u64, Bytes)>;
    }
}
