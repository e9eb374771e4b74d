//! The store that a test's sender runs on.

use std::{
    collections::BTreeMap,
    env, fs, io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use tempfile::TempDir;
use tokio::process::Command;

use crate::{binaries::build_sender_command, postgres::execute_sql};

#[derive(Clone)]
pub enum Storage {
    /// The data directory, and the temporary directory that contains it.
    Sled(PathBuf, Arc<TempDir>),
    /// The database URL.
    Postgres(String),
}

impl Storage {
    pub fn new_sled() -> Self {
        let directory = TempDir::new().expect("the temporary directory is writable");
        Self::Sled(directory.path().join("store"), directory.into())
    }

    /// Creates a new schema at `TEST_DATABASE_URL` if that is set, and otherwise a sled store.
    pub async fn create_empty() -> Self {
        let Ok(url) = env::var("TEST_DATABASE_URL") else { return Self::new_sled() };
        Self::create_schema(&url).await
    }

    pub async fn create_schema(url: &str) -> Self {
        let schema = format!("test_{:x}", fastrand::u64(..));
        execute_sql(url, &format!("CREATE SCHEMA {schema}")).await;
        Self::Postgres(format!("{url}?options=-csearch_path%3D{schema}"))
    }

    pub fn get_path(&self) -> PathBuf {
        let Self::Sled(path, _) = self else { panic!("a PostgreSQL store has no data directory") };
        path.clone()
    }

    pub fn build_command(&self) -> Command {
        match self {
            Self::Sled(path, _) => build_sender_command(path),
            Self::Postgres(url) => {
                let mut command = build_sender_command("unused".as_ref());
                command.env("HOOKPROOF_SENDER_DATABASE_URL", url);
                command
            }
        }
    }

    /// Returns a copy of a stopped embedded store.
    pub fn copy_files(&self) -> Self {
        let copy = Self::new_sled();
        copy_files(&self.get_path(), &copy.get_path()).expect("the store is readable");
        copy
    }

    /// Returns the content of each file of the data directory whose path starts with `prefix`.
    pub fn read_files(&self, prefix: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let paths = list_files(&self.get_path().join(prefix)).into_iter();
        // A running sender deletes the tables that it has compacted.
        paths.filter_map(|path| Some((path.clone(), fs::read(path).ok()?))).collect()
    }

    /// Applies `mask` to the first `byte_count` bytes of each copy of `needle` in the files that
    /// `read_files` returns for `prefix`.
    pub fn damage_bytes(&self, prefix: &str, needle: &[u8], byte_count: usize, mask: u8) {
        let damaged: Vec<_> = needle[..byte_count].iter().map(|byte| byte ^ mask).collect();
        let mut copy_count = 0;
        for (path, content) in self.read_files(prefix) {
            let file = fs::File::options().write(true).open(path).expect("the file is writable");
            for offset in memchr::memmem::find_iter(&content, needle) {
                file.write_all_at(&damaged, offset as u64).expect("the file is writable");
                copy_count += 1;
            }
        }
        assert!(copy_count > 0, "the bytes to damage are not in {prefix}");
    }

    /// Returns the size of the files in the data directory, without its backups.
    pub fn measure_size(&self) -> u64 {
        let backup_directory = self.get_path().join("backups");
        let paths = list_files(&self.get_path()).into_iter();
        let paths = paths.filter(|path| !path.starts_with(&backup_directory));
        paths.filter_map(|path| Some(fs::metadata(path).ok()?.len())).sum()
    }

    /// Runs `hookproof-sender restore`, and returns its standard error if it fails.
    pub async fn restore_backup(&self, backup_path: &str) -> Result<(), String> {
        let output = self.build_command().args(["restore", backup_path]).output().await;
        let output = output.expect("the sender is executable");
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8_lossy(&output.stderr).into())
        }
    }
}

/// Returns `path` if it is a file, and otherwise every file below it.
fn list_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().flat_map(|entry| list_files(&entry.path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// Copies the files below `source`. sled recreates its empty `blobs` directory.
pub fn copy_files(source: &Path, destination: &Path) -> io::Result<()> {
    for path in list_files(source) {
        let copy_path = destination.join(path.strip_prefix(source).map_err(io::Error::other)?);
        fs::create_dir_all(copy_path.parent().unwrap_or(destination))?;
        fs::write(copy_path, fs::read(path)?)?;
    }
    Ok(())
}
