//! A model of what a file system guarantees to keep across a power cut: the content that each file
//! had at its last sync, and the entries that each directory had at its last sync.
//!
//! The model is a directory with one snapshot per inode, named after the inode number. A
//! directory's snapshot has one `INODE NAME` line per entry, and a subdirectory's name ends in `/`.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// The environment variable that gives the preloaded library its snapshot directory.
pub const SNAPSHOT_DIRECTORY_VARIABLE: &str = "FSYNC_SNAPSHOT_DIRECTORY";

pub struct SnapshotRecorder {
    snapshot_directory: PathBuf,
    /// Keeps each recorded inode open, so that the kernel cannot reuse its number after a deletion.
    open_inodes: HashMap<u64, File>,
}

impl SnapshotRecorder {
    pub fn new(snapshot_directory: PathBuf) -> Self {
        Self { snapshot_directory, open_inodes: HashMap::new() }
    }

    /// Records the effect of an `fsync` of the file or directory at `path`.
    pub fn record_sync(&mut self, path: &Path) -> io::Result<()> {
        let inode = self.open_inode(path)?;
        // The rename makes the update atomic, since the process can be killed at any time.
        let temp_path = self.snapshot_directory.join("incomplete");
        if path.is_dir() {
            fs::write(&temp_path, self.format_entries(path)?)?;
        } else {
            fs::copy(path, &temp_path)?;
        }
        fs::rename(temp_path, self.snapshot_directory.join(inode.to_string()))
    }

    fn open_inode(&mut self, path: &Path) -> io::Result<u64> {
        let file = File::open(path)?;
        let inode = file.metadata()?.ino();
        self.open_inodes.insert(inode, file);
        Ok(inode)
    }

    fn format_entries(&mut self, directory: &Path) -> io::Result<String> {
        let mut listing = String::new();
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let inode = match self.open_inode(&entry.path()) {
                // Another thread has deleted the entry since it was listed.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                result => result?,
            };
            let suffix = if entry.file_type()?.is_dir() { "/" } else { "" };
            listing += &format!("{inode} {}{suffix}\n", entry.file_name().display());
        }
        Ok(listing)
    }
}
