//! The background task that advances a key rotation, and reports its progress.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::handle::Engine;
use crate::store::{
    StoreError,
    encryption::{RotationStatus, advance_rotation},
};

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// A step that ran out of space can have copied most of the store.
const DISK_FULL_DELAY: Duration = Duration::from_mins(1);
/// A repair can make a complete rotation start over.
const RECHECK_DELAY: Duration = Duration::from_mins(1);

/// Keeps `is_pending` true while any value lacks the key of `--secret-key-file`. Never returns.
pub async fn run_key_rotation(engine: Engine, is_pending: Arc<AtomicBool>) {
    let mut previous_status = None;
    loop {
        let started_at = Instant::now();
        let result = engine.run_on_writer(|repository| {
            match advance_rotation(repository.store.as_mut(), &repository.cipher) {
                // This is no reason for the engine to pause deliveries, which can use the reserve.
                Err(error @ StoreError::DiskFull { .. }) => Ok(Err(error)),
                result => Ok(Ok(result?)),
            }
        });
        let delay = match result.await {
            Ok(Ok(status)) => {
                if previous_status.replace(status) != Some(status) {
                    log_status(status);
                }
                is_pending.store(status != RotationStatus::Complete, Relaxed);
                match status {
                    RotationStatus::WaitingForSenders(_) => RETRY_DELAY,
                    // The rotation takes at most half of the engine's time.
                    RotationStatus::Reencrypting => started_at.elapsed().min(RETRY_DELAY),
                    RotationStatus::Complete => RECHECK_DELAY,
                }
            }
            Ok(Err(error)) if is_pending.load(Relaxed) => {
                tracing::warn!(%error, "the key rotation is paused");
                DISK_FULL_DELAY
            }
            Ok(Err(_)) => RECHECK_DELAY,
            Err(_) => RETRY_DELAY,
        };
        tokio::time::sleep(delay).await;
    }
}

fn log_status(status: RotationStatus) {
    match status {
        RotationStatus::WaitingForSenders(sender_count) => tracing::warn!(
            sender_count,
            "the key of --secret-key-file is not in use until the other senders have it too"
        ),
        RotationStatus::Reencrypting => {
            tracing::info!("encrypting the stored data with the key of --secret-key-file");
        }
        RotationStatus::Complete => tracing::info!(
            "all stored data is encrypted with the key of --secret-key-file; no other key is needed"
        ),
    }
}
