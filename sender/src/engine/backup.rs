//! Writes a backup while the sender runs.

use std::{
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use hookproof_proto::v1;
use tokio::{fs, io::AsyncWriteExt, sync::Mutex, task::spawn_blocking};

use super::{command::EngineError, handle::Engine};
use crate::store::{
    StoreError,
    backup::{encode_frame, format_header},
    embedded::DiskSpace,
};

/// The repository holds one snapshot at a time.
static BACKUP_LOCK: Mutex<()> = Mutex::const_new(());

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Engine(#[from] EngineError),
}

/// Removes the temporary file and releases the snapshot, even if the caller disconnects.
struct TempFileGuard<'a> {
    engine: &'a Engine,
    path: PathBuf,
}

impl Drop for TempFileGuard<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
        self.engine.submit_to_writer(|repository| {
            repository.release_snapshot();
            Ok(())
        });
    }
}

pub async fn write_backup(
    engine: &Engine,
    directory: &Path,
) -> Result<v1::BackupResponse, BackupError> {
    let _lock = BACKUP_LOCK.lock().await;
    match write_backup_file(engine, directory).await {
        Err(BackupError::Engine(EngineError::Store(StoreError::Repairing))) => {
            write_backup_file(engine, directory).await
        }
        result => result,
    }
}

async fn write_backup_file(
    engine: &Engine,
    directory: &Path,
) -> Result<v1::BackupResponse, BackupError> {
    let temp_file = TempFileGuard { engine, path: directory.join("unfinished") };
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory).await?;
    let mut options = fs::File::options();
    options.write(true).create(true).truncate(true).mode(0o600);
    let mut file = options.open(&temp_file.path).await?;
    file.write_all(format_header().as_bytes()).await?;
    write_frames(engine, &mut file).await?;

    let timestamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let path = directory.join(format!("hookproof-{}.backup", timestamp.replace([':', '-'], "")));
    file.flush().await?;
    file.sync_all().await?;
    fs::rename(&temp_file.path, &path).await?;
    fs::File::open(directory).await?.sync_all().await?;
    Ok(v1::BackupResponse {
        path: fs::canonicalize(&path).await?.display().to_string(),
        size_bytes: file.metadata().await?.len(),
    })
}

async fn write_frames(engine: &Engine, file: &mut fs::File) -> Result<(), BackupError> {
    loop {
        let (chunk, cipher) = engine
            .run_on_writer(|repository| {
                Ok((repository.export_next_chunk()?, repository.cipher.clone()))
            })
            .await?;
        let is_last = chunk.metadata.is_some();
        let frame =
            spawn_blocking(move || encode_frame(chunk, &cipher)).await.map_err(io::Error::from)?;
        // By default the backup is on the store's own disk, which it must not fill.
        let space = DiskSpace::from_file(&*file)?;
        if space.free_bytes < space.get_default_reserve() + frame.len() as u64 {
            return Err(io::Error::other("its disk is nearly full").into());
        }
        file.write_all(&frame).await?;
        if is_last {
            return Ok(());
        }
    }
}
