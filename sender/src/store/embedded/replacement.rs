//! Replaces a store's files with those of its repaired or migrated copy.
//! Each step is a rename, and the next start resumes the steps after a crash.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::layout::{FORMAT_FILE, LOCK_FILE, is_store_file};

/// The subdirectory of the copy has one of these names: while it is written, while the damaged
/// files move into its `ORIGINAL`, and while its own files move out.
const WRITING: &str = "repair-1-writing";
const COMPLETE: &str = "repair-2-complete";
const INSTALLING: &str = "repair-3-installing";
const ORIGINAL: &str = "original";
/// This file in the copy's subdirectory records `OriginalFiles::Delete`.
const DELETE_MARKER: &str = "delete-original";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OriginalFiles {
    Keep,
    Delete,
}

pub fn get_copy_path(directory: &Path) -> PathBuf {
    directory.join(WRITING)
}

/// Installs the complete store at `get_copy_path`, and returns the path of any kept files.
pub fn install_copy(
    directory: &Path,
    original_files: OriginalFiles,
) -> io::Result<Option<PathBuf>> {
    if original_files == OriginalFiles::Delete {
        File::create(get_copy_path(directory).join(DELETE_MARKER))?;
    }
    let original = get_copy_path(directory).join(ORIGINAL);
    fs::create_dir(&original)?;
    for name in [FORMAT_FILE, LOCK_FILE] {
        fs::copy(directory.join(name), original.join(name))?;
    }
    File::open(get_copy_path(directory))?.sync_all()?;
    rename_durably(&get_copy_path(directory), &directory.join(COMPLETE))?;
    resume_replacement(directory)
}

/// Discards an unfinished copy, or finishes installing a complete one.
pub fn resume_replacement(directory: &Path) -> io::Result<Option<PathBuf>> {
    remove_directory(&get_copy_path(directory))?;
    let (complete, installing) = (directory.join(COMPLETE), directory.join(INSTALLING));
    if complete.exists() {
        move_store_files(directory, &complete.join(ORIGINAL))?;
        rename_durably(&complete, &installing)?;
    }
    let mut damaged_path = None;
    if installing.join(ORIGINAL).exists() {
        move_store_files(&installing, directory)?;
        if installing.join(DELETE_MARKER).exists() {
            remove_directory(&installing.join(ORIGINAL))?;
        } else {
            let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
            let path = directory.join(format!("damaged-{}", time.replace([':', '-'], "")));
            rename_durably(&installing.join(ORIGINAL), &path)?;
            damaged_path = Some(path);
        }
    }
    remove_directory(&installing)?;
    Ok(damaged_path)
}

pub fn remove_directory(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

fn move_store_files(source: &Path, destination: &Path) -> io::Result<()> {
    for entry in fs::read_dir(source)? {
        let name = entry?.file_name();
        // Where links are supported, `db` stays in place until its copy replaces it atomically.
        let is_linked = name == "db"
            && destination.ends_with(ORIGINAL)
            && fs::hard_link(source.join(&name), destination.join(&name)).is_ok();
        if !is_linked && (is_store_file(&name) || name == "blobs") {
            rename_durably(&source.join(&name), &destination.join(&name))?;
        }
    }
    Ok(())
}

fn rename_durably(source: &Path, destination: &Path) -> io::Result<()> {
    fs::rename(source, destination)?;
    let mut parents = [destination, source].into_iter().filter_map(Path::parent);
    parents.try_for_each(|parent| File::open(parent)?.sync_all())
}
