//! The directory that contains the store's files: its lock, format version and free space.

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::{self, ErrorKind, Write},
    os::{
        fd::AsFd,
        unix::fs::{DirBuilderExt, FileExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use rustix::io::Errno;

use super::{
    layout::{
        FORMAT_FILE, HISTORY_DIRECTORY, LOCK_FILE, WAL_FILE, is_sled_file, is_store_file,
        is_wal_file,
    },
    replacement::{
        OriginalFiles, get_copy_path, install_copy, remove_directory, resume_replacement,
    },
};
use crate::store::{
    error::{Result, StoreError},
    format::FORMAT_VERSION,
};

/// The content of the format file until a new store is complete. Opening it starts over.
const CREATING: &str = "creating";
/// The content of the format file during a restore. Only another restore may start over.
const RESTORING: &str = "restoring";
/// Version 0.1 kept a copy of sled's files here during startup, which a crash could leave behind.
const LEGACY_COPY_DIRECTORY: &str = "before-open";
const DEFAULT_RESERVE_BYTES: u64 = 256 << 20;
const STICKY_BIT: u32 = 0o1000;

pub struct DataDirectory {
    pub path: PathBuf,
    lock_file: File,
    pub is_new: bool,
}

pub struct DiskSpace {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

impl DataDirectory {
    /// Locks the directory and checks its format. A store that is rejected is not modified.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with_marker(path, CREATING)
    }

    /// Rejects a directory that already contains a store.
    pub fn open_for_restore(path: &Path) -> Result<Self> {
        Self::open_with_marker(path, RESTORING)
    }

    /// Locks a store in order to read it, whatever is in its format file but a newer version.
    pub fn open_damaged(path: &Path) -> Result<Self> {
        let has_no_store = || to_store_error(path, io::Error::other("it has no db file to repair"));
        let directory = path.is_dir().then(|| Self::lock_path(path)).ok_or_else(has_no_store)??;
        match directory.check_format(CREATING) {
            Ok(_) | Err(StoreError::Damaged(_)) if path.join("db").is_file() => Ok(directory),
            Ok(_) | Err(StoreError::Damaged(_)) => Err(has_no_store()),
            Err(error) => Err(error),
        }
    }

    fn lock_path(path: &Path) -> Result<Self> {
        let to_error = |error| to_store_error(path, error);
        let mut options = File::options();
        options.read(true).write(true).create(true);
        let lock_file = options.open(path.join(LOCK_FILE)).map_err(to_error)?;
        lock_file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::InUse(path.into()),
            TryLockError::Error(error) => to_error(error),
        })?;
        // A newer format can give the files of an unfinished replacement another meaning.
        if let Some(Ok(found)) = read_format_file(path)?.map(|text| text.parse())
            && found > FORMAT_VERSION
        {
            return Err(StoreError::NewerFormat { found, supported: FORMAT_VERSION });
        }
        resume_replacement(path).map_err(to_error)?;
        Ok(Self { path: path.into(), lock_file, is_new: false })
    }

    /// `marker` is written to the format file if the store has to be created.
    fn open_with_marker(path: &Path, marker: &str) -> Result<Self> {
        let to_error = |error| to_store_error(path, error);
        DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(to_error)?;
        let mut directory = Self::lock_path(path)?;
        directory.is_new = directory.check_format(marker)?;
        if marker == RESTORING && !directory.is_new {
            let cause = "it holds a store already; name a new directory with --data-dir";
            return Err(to_error(io::Error::other(cause)));
        }
        directory.prepare_files(marker).map_err(to_error)?;
        Ok(directory)
    }

    /// Returns whether the store has yet to be created.
    fn check_format(&self, marker: &str) -> Result<bool> {
        let to_error = |error| to_store_error(&self.path, error);
        let report_damage = |cause: &str| Err(StoreError::Damaged(cause.into()));
        let Some(text) = read_format_file(&self.path)? else {
            if list_files(&self.path, is_store_file).map_err(to_error)?.is_empty() {
                return Ok(true);
            }
            return report_damage("it has database files but no FORMAT file");
        };
        if text == CREATING || text == marker {
            return Ok(true);
        }
        if text == RESTORING {
            return report_damage("a restore or repair into it did not finish");
        }
        match text.parse::<u32>() {
            Ok(1..=FORMAT_VERSION) if self.path.join("db").is_file() => Ok(false),
            Ok(1..=FORMAT_VERSION) => report_damage("its db file is missing"),
            _ => report_damage("its FORMAT file holds no version"),
        }
    }

    /// Makes older senders refuse the store. It precedes the migration's first change to the files,
    /// so the files, not this version, determine whether a store has yet to be migrated.
    fn upgrade_format(&self) -> Result<()> {
        let to_error = |error| to_store_error(&self.path, error);
        let text = fs::read_to_string(self.path.join(FORMAT_FILE)).map_err(to_error)?;
        if let Ok(from @ 1..FORMAT_VERSION) = text.trim().parse() {
            write_format_file(&self.path, &FORMAT_VERSION.to_string()).map_err(to_error)?;
            tracing::info!(from, to = FORMAT_VERSION, "upgraded the store's format");
        }
        Ok(())
    }

    fn prepare_files(&self, marker: &str) -> io::Result<()> {
        // The permissions of a shared directory, such as /tmp, must not be restricted.
        if fs::metadata(&self.path)?.permissions().mode() & STICKY_BIT != 0 {
            return Err(io::Error::other("it is shared between users; name a directory inside it"));
        }
        fs::set_permissions(&self.path, Permissions::from_mode(0o700))?;
        if self.is_new {
            write_format_file(&self.path, marker)?;
            self.lock_file.set_len(0)?;
            remove_directory(&self.path.join(HISTORY_DIRECTORY))?;
            list_files(&self.path, is_wal_file)?.into_iter().try_for_each(fs::remove_file)?;
            File::create(self.path.join(WAL_FILE))?;
        }
        for file in list_files(&self.path, is_sled_file)? {
            // sled would read a snapshot that a crash left partly written as if it were complete.
            if self.is_new || file.extension().is_some_and(|extension| extension == "generating") {
                fs::remove_file(file)?;
            }
        }
        Ok(())
    }

    /// Syncs the files that sled wrote without a sync while opening.
    pub fn finish_opening(&self) -> io::Result<()> {
        remove_directory(&self.path.join(LEGACY_COPY_DIRECTORY))?;
        for file in list_files(&self.path, is_sled_file)? {
            File::open(file)?.sync_all()?;
        }
        File::open(&self.path)?.sync_all()
    }

    /// Returns a handle that shares the lock, and that treats the store as existing.
    pub fn try_clone(&self) -> Result<Self> {
        let lock_file = self.lock_file.try_clone();
        let lock_file = lock_file.map_err(|error| to_store_error(&self.path, error))?;
        Ok(Self { path: self.path.clone(), lock_file, is_new: false })
    }

    /// Replaces the store with the one that `write_store` creates at the path that it is given.
    /// Returns the subdirectory in which the previous files are kept, if they are.
    pub fn replace_store<T>(
        &self,
        original_files: OriginalFiles,
        write_store: impl FnOnce(&Path) -> Result<T>,
    ) -> Result<(T, PathBuf)> {
        let to_error = |error| to_store_error(&self.path, error);
        let copy_path = get_copy_path(&self.path);
        let result = write_store(&copy_path).inspect_err(|_| drop(remove_directory(&copy_path)))?;
        self.upgrade_format()?;
        Ok((
            result,
            install_copy(&self.path, original_files).map_err(to_error)?.unwrap_or_default(),
        ))
    }

    /// Returns the number of a commit that is known to be durable. It is written after the commit
    /// and synced only at a clean stop, so it can be behind the store but never ahead of it.
    pub fn read_acknowledged_commit(&self) -> u64 {
        let read_copy = |offset| {
            let mut bytes = [0; 8];
            self.lock_file
                .read_exact_at(&mut bytes, offset)
                .ok()
                .map(|()| u64::from_le_bytes(bytes))
        };
        // With two copies, damage to one cannot make an intact store appear to lack commits.
        let (first, second) = (read_copy(0).unwrap_or(0), read_copy(8));
        first.min(second.unwrap_or(first))
    }

    pub fn write_acknowledged_commit(&self, number: u64) {
        // The number is allowed to be behind, so a failed write is not an error.
        let _ = self.lock_file.write_all_at([number.to_le_bytes(); 2].as_flattened(), 0);
    }

    pub fn sync_acknowledged_commit(&self) -> io::Result<()> {
        self.lock_file.sync_data()
    }

    pub fn get_disk_space(&self) -> io::Result<DiskSpace> {
        DiskSpace::from_file(&self.lock_file)
    }
}

impl DiskSpace {
    /// Returns the space of the file system that contains `file`.
    pub fn from_file(file: impl AsFd) -> io::Result<Self> {
        let stats = rustix::fs::fstatvfs(file)?;
        Ok(Self {
            free_bytes: stats.f_bavail * stats.f_frsize,
            total_bytes: stats.f_blocks * stats.f_frsize,
        })
    }

    pub fn get_default_reserve(&self) -> u64 {
        DEFAULT_RESERVE_BYTES.min(self.total_bytes / 4)
    }
}

pub fn to_store_error(directory: &Path, error: io::Error) -> StoreError {
    classify_io_error(
        &error,
        format!("cannot use the data directory {}: {error}", directory.display()),
    )
}

/// Only a lack of file descriptors is transient. After any other error, a write may be incomplete.
pub fn classify_io_error(error: &io::Error, cause: String) -> StoreError {
    match Errno::from_io_error(error) {
        Some(Errno::MFILE | Errno::NFILE) => StoreError::Unavailable(cause),
        _ => StoreError::Failed(cause),
    }
}

/// Returns the paths of the entries of `directory` whose name `is_selected`, in order.
pub fn list_files(directory: &Path, is_selected: fn(&OsStr) -> bool) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name();
        if is_selected(&name) {
            paths.push(directory.join(name));
        }
    }
    paths.sort();
    Ok(paths)
}

fn read_format_file(directory: &Path) -> Result<Option<String>> {
    match fs::read(directory.join(FORMAT_FILE)) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).trim().to_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(to_store_error(directory, error)),
    }
}

fn write_format_file(directory: &Path, content: &str) -> io::Result<()> {
    let temporary_path = directory.join("FORMAT.new");
    let mut file = File::create(&temporary_path)?;
    writeln!(file, "{content}")?;
    file.sync_all()?;
    fs::rename(temporary_path, directory.join(FORMAT_FILE))?;
    File::open(directory)?.sync_all()
}

pub fn mark_store_complete(directory: &Path) -> io::Result<()> {
    write_format_file(directory, &FORMAT_VERSION.to_string())?;
    File::open(directory.join(".."))?.sync_all()
}
