//! Moves a store to the key of `--secret-key-file`.
//!
//! 1. Each sender records its target key. When all have the same one, that becomes the active key,
//!    and the key before it is recorded as an old key. No running sender then lacks either.
//! 2. Any sender encrypts the stored values again, a batch at a time.
//! 3. The store erases the replaced values, and the old keys are dropped from the record.
//!
//! Each step commits its progress together with its rows, so a crash repeats at most one step.

use bytes::Bytes;
use hookproof_proto::limits::KIB;
use prost::Message;

use super::cipher::{Cipher, MAX_ENCRYPTED_PAYLOAD_BYTES};
use crate::{
    domain::{
        ids::DeliveryId,
        metadata::{KeyId, StoreMetadata},
    },
    store::{
        changes::{Changes, RowTable},
        error::{Result, StoreError},
        format::{
            EventRecord, RotationPhase, RotationRecord,
            keys::{KEY_ROTATION, Marker},
        },
        interface::Store,
    },
};

/// A batch delays deliveries for as long as it takes, so it is about the size of a group commit.
const MAX_BATCH_ROWS: usize = 512;
const MAX_BATCH_BYTES: usize = 192 * KIB;
/// A record can hold 1 MiB, and records are read by count alone.
const RECORDS_PER_READ: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RotationStatus {
    /// This many running senders have another target key, or none.
    WaitingForSenders(usize),
    Reencrypting,
    /// Every value is encrypted with the target key.
    Complete,
}

/// Checks that `cipher` has the old keys, and activates the target key if no sender prevents that.
pub fn start_rotation(store: &mut dyn Store, cipher: &Cipher) -> Result<()> {
    read_rotation_record(store, cipher)?;
    // This leaves a new store, such as the destination of a restore, with no rotation pending.
    let has_no_deliveries = store.get_metadata()?.last_delivery == DeliveryId::MIN;
    loop {
        match advance_rotation(store, cipher) {
            Ok(RotationStatus::Reencrypting) if has_no_deliveries => {}
            // A store on a full disk still opens, for reads.
            Ok(_) | Err(StoreError::DiskFull { .. }) => return Ok(()),
            Err(error) => return Err(error),
        }
    }
}

/// Runs the next step in its own transaction. `cipher` must be the one that `store` was opened with.
pub fn advance_rotation(store: &mut dyn Store, cipher: &Cipher) -> Result<RotationStatus> {
    let (metadata, _) = store.begin_transaction()?;
    let stored_record = read_rotation_record(store, cipher)?;
    // Format 1 has no record, and has plaintext payloads whether or not it has a key.
    let record = (stored_record.clone())
        .unwrap_or_else(|| RotationRecord::new(vec![KeyId::PLAINTEXT], metadata));
    let mut step = RotationStep { store, cipher, changes: Changes::new(metadata), record };
    let status = if cipher.get_active_key_id() != cipher.get_target_key_id() {
        step.propose_target_key(metadata)?
    } else if step.record.has_old_keys() {
        step.reencrypt_next_batch()?
    } else {
        RotationStatus::Complete
    };
    let RotationStep { mut changes, record, .. } = step;
    if stored_record.as_ref() != Some(&record) {
        changes.records.insert(KEY_ROTATION.into(), Some(cipher.encrypt_record(&record)));
    }
    store.commit_transaction(&changes)?;
    Ok(status)
}

/// Fails if the record names an old key that `cipher` lacks.
fn read_rotation_record(store: &mut dyn Store, cipher: &Cipher) -> Result<Option<RotationRecord>> {
    let stored = store.get_records(&[KEY_ROTATION.into()])?.pop();
    // Without a readable record the rotation starts over, which is always safe.
    let record = stored.and_then(|(_, value)| cipher.decrypt_record::<RotationRecord>(&value).ok());
    if record.iter().flat_map(RotationRecord::list_old_keys).any(|id| !cipher.can_decrypt(id)) {
        return Err(StoreError::PreviousKeyMissing);
    }
    Ok(record)
}

struct RotationStep<'a> {
    store: &'a mut dyn Store,
    cipher: &'a Cipher,
    changes: Changes,
    record: RotationRecord,
}

impl RotationStep<'_> {
    fn propose_target_key(&mut self, metadata: StoreMetadata) -> Result<RotationStatus> {
        let (target, owners) = (self.cipher.get_target_key_id(), self.store.list_owners()?);
        let target_keys = &mut self.record.target_keys;
        target_keys.retain(|owner, _| owners.contains(&(*owner).into()));
        target_keys.insert(self.store.get_owner().0, target.0);
        let lagging_count =
            owners.iter().filter(|owner| target_keys.get(&owner.0) != Some(&target.0)).count();
        if lagging_count > 0 {
            return Ok(RotationStatus::WaitingForSenders(lagging_count));
        }
        let old_keys = self.record.list_old_keys().chain([self.cipher.get_active_key_id()]);
        self.record = RotationRecord::new(old_keys.filter(|id| *id != target).collect(), metadata);
        // If the commit fails, the next transaction activates the stored key again.
        self.cipher.activate_key(target)?;
        let key_check = self.cipher.encrypt_record(&true);
        self.changes.records.insert(Marker::KeyCheck.to_key(), Some(key_check));
        Ok(RotationStatus::Reencrypting)
    }

    fn reencrypt_next_batch(&mut self) -> Result<RotationStatus> {
        let RotationRecord { last_delivery, last_event, .. } = self.record;
        // A phase that has no row left passes to the next without a commit.
        loop {
            let (has_batch, next_phase) = match self.record.phase() {
                RotationPhase::Specs => {
                    (self.reencrypt_rows(RowTable::Specs, last_delivery)?, RotationPhase::Payloads)
                }
                RotationPhase::Payloads => {
                    (self.reencrypt_rows(RowTable::Payloads, last_delivery)?, RotationPhase::Events)
                }
                RotationPhase::Events => {
                    (self.reencrypt_rows(RowTable::Events, last_event)?, RotationPhase::Records)
                }
                RotationPhase::Records => (self.reencrypt_records()?, RotationPhase::Erasure),
                RotationPhase::Erasure => {
                    self.store.erase_replaced_values()?;
                    self.record = RotationRecord::default();
                    return Ok(RotationStatus::Complete);
                }
            };
            if has_batch {
                return Ok(RotationStatus::Reencrypting);
            }
            self.record.set_phase(next_phase);
            self.record.after_id = 0;
        }
    }

    /// Returns `false` if no row up to `last_id` remains. Later rows have the active key.
    fn reencrypt_rows(&mut self, table: RowTable, last_id: u64) -> Result<bool> {
        let after_id = self.record.after_id;
        let mut rows = self.store.scan_rows(table, after_id, MAX_BATCH_ROWS, MAX_BATCH_BYTES)?;
        rows.retain(|(id, _)| *id <= last_id);
        for (id, stored) in rows {
            self.record.after_id = id;
            match reencrypt_row(self.cipher, table, &stored) {
                Some(value) if value == stored => {}
                Some(value) => {
                    self.store.reserve_space(value.len())?;
                    self.changes.rewritten_rows.push((table, id, value));
                }
                None => tracing::warn!(?table, id, "the key rotation skips an unreadable row"),
            }
        }
        Ok(self.record.after_id != after_id)
    }

    /// Returns `false` if no record remains.
    fn reencrypt_records(&mut self) -> Result<bool> {
        let (mut row_count, mut byte_count) = (0, 0);
        while row_count < MAX_BATCH_ROWS {
            let records = self.store.list_records(&[], &self.record.after_key, RECORDS_PER_READ)?;
            if records.is_empty() {
                break;
            }
            for (key, stored) in records {
                if byte_count >= MAX_BATCH_BYTES {
                    return Ok(true);
                }
                (row_count, byte_count) = (row_count + 1, byte_count + stored.len());
                self.record.after_key.clone_from(&key);
                match self.cipher.reencrypt_value(&stored) {
                    Ok(value) if value == stored => {}
                    Ok(value) => {
                        self.store.reserve_space(value.len())?;
                        self.changes.records.insert(key, Some(value));
                    }
                    Err(_) => tracing::warn!("the key rotation skips an unreadable record"),
                }
            }
        }
        Ok(row_count > 0)
    }
}

/// Returns `stored` encrypted with the active key, or `None` if it cannot be converted.
fn reencrypt_row(cipher: &Cipher, table: RowTable, stored: &Bytes) -> Option<Bytes> {
    match table {
        RowTable::Specs => cipher.reencrypt_value(stored).ok(),
        RowTable::Payloads => match cipher.decrypt_payload(stored.clone())? {
            (key_id, _) if key_id == cipher.get_active_key_id() => Some(stored.clone()),
            (_, payload) if payload.len() > MAX_ENCRYPTED_PAYLOAD_BYTES => None,
            (_, payload) => Some(cipher.encrypt_payload(&payload)),
        },
        RowTable::Events => {
            let event = EventRecord::decode(stored.clone()).ok()?;
            let event = event.decrypt_kind(|kind| cipher.decrypt_bytes(kind)).ok()?;
            Some(event.encrypt_kind(|kind| cipher.encrypt_bytes(kind)).encode_to_vec().into())
        }
    }
}
