//! Restore and migration, which operate on a store that no sender is running on.

use std::{ops::Range, path::Path};

use crate::{
    domain::{ids::DeliveryId, metadata::StoreMetadata},
    repository::Repository,
    store::{
        Result, Store, StoreError,
        backup::BackupReader,
        embedded::{DataDirectory, EmbeddedStore},
        encryption::Cipher,
        format::keys::{ENDPOINT_PREFIX, Marker},
        postgres::{PostgresConfig, PostgresStore},
    },
};

/// A restored store skips a random number of ids in this range, so that it reuses none that was
/// issued after the backup, or by another restore of the same backup.
const RESTORED_ID_GAP: Range<u64> = 1 << 32..1 << 38;

/// Returns the metadata of a store that continues from an earlier state of another. It accepts none
/// of the other's cursors, and reuses none of its delivery ids.
pub fn renew_identity(metadata: StoreMetadata) -> StoreMetadata {
    let last_delivery = DeliveryId(metadata.last_delivery.0 + fastrand::u64(RESTORED_ID_GAP));
    StoreMetadata { log_id: fastrand::u32(..), last_delivery, ..metadata }
}

/// Creates a store from a backup. The new store uses only the space that its contents need.
pub fn restore_backup(backup: &Path, data_dir: &Path, cipher: Cipher) -> Result<()> {
    let mut reader = BackupReader::open(backup)?;
    let read_chunk = || {
        let mut chunk = reader.read_chunk(&cipher)?;
        chunk.metadata = chunk.metadata.map(|metadata| renew_identity(metadata.into()).into());
        Ok(chunk)
    };
    EmbeddedStore::create_populated(data_dir, |store| {
        Repository::open(Box::new(store), cipher.clone())?.import_snapshot(read_chunk)
    })
}

/// Opens an embedded store. One of format 1 is upgraded only if `cipher` has its key.
pub fn open_with_key_check(
    directory: DataDirectory,
    disk_reserve: Option<usize>,
    cipher: &Cipher,
) -> Result<EmbeddedStore> {
    EmbeddedStore::from_directory(directory, disk_reserve, |copy| {
        Repository::open_read_only(Box::new(copy), cipher).map(drop)
    })
}

/// Moves an embedded store into PostgreSQL, with its history, pending work and cursors. Senders can
/// never run on both stores at once, and an interrupted migration can be run again.
pub fn migrate_to_postgres(data_dir: &Path, config: PostgresConfig, cipher: Cipher) -> Result<()> {
    let reject = |cause: &str| Err(StoreError::Failed(format!("cannot migrate: {cause}")));
    if !EmbeddedStore::is_present_in(data_dir) {
        let path = data_dir.display();
        return reject(&format!("there is no store in {path}; name its directory with --data-dir"));
    }
    let store = open_with_key_check(DataDirectory::open(data_dir)?, None, &cipher)?;
    let mut source = Repository::open(Box::new(store), cipher.clone())?;
    let mut database = PostgresStore::open_for_migration(config)?;
    let was_interrupted =
        !database.get_records(&[Marker::MigrationInProgress.to_key()])?.is_empty();
    if database.has_running_senders()? {
        return reject("a sender is running on the database; stop it first");
    } else if was_interrupted {
        database.discard_partial_migration()?;
    } else if source.has_marker(Marker::Migrated)? {
        return reject("this store was migrated already");
    } else if database.get_metadata()?.last_delivery > DeliveryId::MIN
        || !database.list_records(ENDPOINT_PREFIX, &[], 1)?.is_empty()
    {
        return reject("the database holds deliveries or endpoints already; use an empty one");
    }
    let mut destination = Repository::open(Box::new(database), cipher)?;
    destination.set_marker(Marker::MigrationInProgress, true)?;
    destination.import_snapshot(|| source.export_next_chunk())?;
    source.set_marker(Marker::Migrated, true)?;
    // An interrupted migration may have marked the source, and the copy then includes that marker.
    destination.set_marker(Marker::Migrated, false)?;
    destination.set_marker(Marker::MigrationInProgress, false)
}
