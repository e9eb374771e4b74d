use std::{fs, path::Path};

use bytes::Bytes;
use hookproof_proto::limits::KIB;

use super::{
    Cipher, RotationStatus, advance_rotation, cipher::PAYLOAD_OVERHEAD_BYTES, open_encrypted_store,
    start_rotation,
};
use crate::{
    domain::ids::{DeliveryId, PayloadId},
    store::{
        changes::{Changes, PayloadChange, RowTable},
        embedded::EmbeddedStore,
        error::{Result, StoreError},
        interface::Store,
    },
};

/// The embedded store splits a payload at multiples of this size.
const SEGMENT: usize = 16 * KIB;
const PAYLOAD_SIZES: [usize; 7] = [
    1,
    SEGMENT - PAYLOAD_OVERHEAD_BYTES,
    SEGMENT - PAYLOAD_OVERHEAD_BYTES + 1,
    SEGMENT,
    SEGMENT + 1,
    13 * SEGMENT,
    SEGMENT - 1,
];

fn open_store(path: &Path, secrets: &[&str]) -> Result<(Box<dyn Store>, Cipher)> {
    let store = Box::new(EmbeddedStore::open(path, None)?);
    let (mut store, cipher) = open_encrypted_store(store, &Cipher::from_secrets(secrets))?;
    if cipher.has_key() {
        start_rotation(store.as_mut(), &cipher)?;
    }
    Ok((store, cipher))
}

fn build_payloads() -> Vec<(PayloadId, Bytes)> {
    let build_payload = |size| (0..size).map(|index| (index % 251) as u8 + 1).collect();
    (1..).map(PayloadId).zip(PAYLOAD_SIZES.map(build_payload)).collect()
}

fn commit_payloads(store: &mut dyn Store, to_change: fn(Bytes) -> PayloadChange) {
    let mut changes = Changes::new(store.begin_transaction().unwrap().0);
    changes.metadata.last_delivery = DeliveryId(PAYLOAD_SIZES.len() as u64);
    changes.payloads =
        build_payloads().into_iter().map(|(id, payload)| (id, to_change(payload))).collect();
    store.commit_transaction(&changes).unwrap();
}

fn read_payloads(store: &mut dyn Store) -> Vec<(PayloadId, Bytes)> {
    store.get_payloads(&Vec::from_iter((1..).map(PayloadId).zip(PAYLOAD_SIZES))).unwrap()
}

/// Returns whether any file under `path` contains `needle`.
fn contains_bytes(path: &Path, needle: &[u8]) -> bool {
    match fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| contains_bytes(&entry.unwrap().path(), needle)),
        Err(_) => fs::read(path).unwrap().windows(needle.len()).any(|bytes| bytes == needle),
    }
}

#[test]
fn payloads_at_segment_boundaries_survive_rotations_with_a_crash_after_every_step() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    commit_payloads(open_store(path, &[]).unwrap().0.as_mut(), PayloadChange::Put);
    for secrets in [&["first"][..], &["second", "first"]] {
        loop {
            let (mut store, cipher) = open_store(path, secrets).unwrap();
            assert!(read_payloads(store.as_mut()) == build_payloads());
            if advance_rotation(store.as_mut(), &cipher).unwrap() == RotationStatus::Complete {
                break;
            }
            drop(store);
            if let [new_secret, _] = secrets {
                let error = open_store(path, &[new_secret]).err();
                assert!(matches!(error, Some(StoreError::PreviousKeyMissing)), "{error:?}");
            }
        }
    }
    let contains_key_id = |secret| {
        let key_id = Cipher::from_secrets(&[secret]).get_target_key_id().0.to_be_bytes();
        contains_bytes(path, &key_id)
    };
    assert_eq!(["first", "second"].map(contains_key_id), [false, true]);

    let (mut store, _) = open_store(path, &["second"]).unwrap();
    assert!(read_payloads(store.as_mut()) == build_payloads());
    commit_payloads(store.as_mut(), |payload| PayloadChange::Remove { size: payload.len() });
    assert_eq!(store.scan_rows(RowTable::Payloads, 0, 1, 1).unwrap(), []);
}

#[test]
fn encrypted_payload_that_is_altered_or_cut_to_its_plaintext_size_is_omitted() {
    let directory = tempfile::tempdir().unwrap();
    let (mut store, _) = open_store(directory.path(), &["key"]).unwrap();
    commit_payloads(store.as_mut(), PayloadChange::Put);
    let rows = store.scan_rows(RowTable::Payloads, 0, 3, usize::MAX).unwrap();
    let flip_bit = |index: usize, offset: usize| {
        let mut value = rows[index].1.to_vec();
        value[offset] ^= 1;
        Bytes::from(value)
    };
    let damaged = [flip_bit(0, 0), flip_bit(1, 100), rows[2].1.slice(..PAYLOAD_SIZES[2])];
    let mut changes = Changes::new(store.begin_transaction().unwrap().0);
    changes.rewritten_rows =
        (1..).zip(damaged).map(|(id, value)| (RowTable::Payloads, id, value)).collect();
    store.commit_transaction(&changes).unwrap();
    assert!(read_payloads(store.as_mut()) == build_payloads()[3..]);
}

#[test]
fn unfinished_rotation_can_be_reversed_or_overtaken() {
    for secrets in [["first", "second", "third"], ["third", "second", "first"]] {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path();
        commit_payloads(open_store(path, &["first"]).unwrap().0.as_mut(), PayloadChange::Put);
        let (mut store, cipher) = open_store(path, &["second", "first"]).unwrap();
        advance_rotation(store.as_mut(), &cipher).unwrap();
        drop(store);
        let (mut store, cipher) = open_store(path, &secrets).unwrap();
        while advance_rotation(store.as_mut(), &cipher).unwrap() != RotationStatus::Complete {}
        drop(store);
        let (mut store, _) = open_store(path, &secrets[..1]).unwrap();
        assert!(read_payloads(store.as_mut()) == build_payloads());
    }
}

#[test]
fn stored_key_id_and_payload_layout_do_not_change() {
    let cipher = Cipher::from_secrets(&["key"]);
    cipher.activate_key(cipher.get_target_key_id()).unwrap();
    let stored = cipher.encrypt_payload(&"payload".into());
    assert_eq!((hex::encode(&stored[..9]), stored.len()), ("98fea06f2c16670801".into(), 7 + 49));
}
