//! Repairs a damaged embedded store, by writing all that is readable to a new one.

use std::path::Path;

use crate::{
    maintenance::{open_with_key_check, renew_identity},
    repository::Repository,
    store::{
        Changes, Result, StoreError,
        embedded::{DataDirectory, EmbeddedStore, Inspection, OriginalFiles},
        encryption::Cipher,
    },
};

/// Opens the embedded store of a daemon, and repairs it in place if the repair can name every loss.
pub struct StoreOpener {
    /// Keeps the directory locked while no store is open in it.
    directory: DataDirectory,
    disk_reserve: Option<usize>,
    cipher: Cipher,
    /// Set by a repair that found no defect in the files, since repeating it cannot help.
    is_repair_futile: bool,
}

impl StoreOpener {
    pub fn open_store(
        path: &Path,
        disk_reserve: Option<usize>,
        cipher: Cipher,
    ) -> Result<(Self, EmbeddedStore)> {
        let directory = DataDirectory::open(path)?;
        let mut opener = Self {
            directory: directory.try_clone()?,
            disk_reserve,
            cipher,
            is_repair_futile: false,
        };
        let store = match open_with_key_check(directory, disk_reserve, &opener.cipher) {
            Err(StoreError::Damaged(cause)) => opener.repair_in_place(&cause),
            result => result,
        }?;
        Ok((opener, store))
    }

    /// The damaged store must have been dropped.
    pub fn repair_in_place(&mut self, cause: &str) -> Result<EmbeddedStore> {
        let directory = self.directory.try_clone()?;
        let reject = |cause| StoreError::RepairRequired { path: directory.path.clone(), cause };
        if self.is_repair_futile {
            return Err(reject(cause.into()));
        }
        let inspection = Inspection::from_damaged(&directory)?;
        if let Some(cause) = describe_unidentifiable_loss(&inspection) {
            return Err(reject(cause.into()));
        }
        let defect_count = inspection.count_defects();
        tracing::warn!(cause, defect_count, "the store is damaged; repairing it");
        let write_copy = |path: &Path| write_repaired_store(&inspection, path, &self.cipher);
        let (losses, damaged_path) = directory
            .replace_store(OriginalFiles::Keep, write_copy)
            .map_err(|error| match error {
                StoreError::DiskFull { .. } | StoreError::NoSpaceForCopy { .. } => {
                    reject("its disk has no space for a repaired copy".into())
                }
                error => error,
            })?;
        for loss in &losses {
            tracing::warn!("{loss}");
        }
        tracing::warn!(
            affected_count = losses.len(),
            damaged_files = %damaged_path.display(),
            "the store is repaired; check the disk, and then delete the damaged files"
        );
        self.is_repair_futile = defect_count == 0;
        open_with_key_check(directory, self.disk_reserve, &self.cipher)
    }
}

/// Writes the repaired copy of the store in `source` to `destination`, and returns the losses.
pub fn repair_store(source: &Path, destination: &Path, cipher: &Cipher) -> Result<Vec<String>> {
    let directory = DataDirectory::open_damaged(source)?;
    let inspection = Inspection::from_damaged(&directory)?;
    let mut losses = write_repaired_store(&inspection, destination, cipher)?;
    losses.extend(describe_unidentifiable_loss(&inspection).map(|cause| {
        format!("{cause}: this list can omit what left no trace; compare with a backup")
    }));
    Ok(losses)
}

fn describe_unidentifiable_loss(inspection: &Inspection) -> Option<&'static str> {
    if inspection.integrity.is_loss_identifiable() {
        None
    } else if !inspection.has_all_commits {
        Some("some acknowledged commits are unreadable")
    } else if !inspection.integrity.records {
        Some("endpoints, published events or idempotency records are missing or out of date")
    } else {
        Some("both the states and the history of deliveries are incomplete")
    }
}

fn write_repaired_store(
    inspection: &Inspection,
    path: &Path,
    cipher: &Cipher,
) -> Result<Vec<String>> {
    EmbeddedStore::create_from_salvage(path, inspection, |store, report| {
        let mut repository = Repository::open(Box::new(store), cipher.clone())?;
        let losses = repository.reconcile_rows(report)?;
        if !inspection.integrity.deliveries && !inspection.integrity.events {
            let (metadata, _) = repository.store.begin_transaction()?;
            repository.store.commit_transaction(&Changes::new(renew_identity(metadata)))?;
        }
        repository.store.close()?;
        Ok(losses)
    })
}
