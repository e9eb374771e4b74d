//! The temporary files of the library and of the shared state.
#![allow(unsafe_code, reason = "shared memory has no safe interface")]

use std::{
    env,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use memmap2::MmapRaw;
use tempfile::{Builder, TempDir};

use crate::{shared_state::SharedState, types::ClockError};

static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libhookproof_clock.so"));

/// Dropping it removes the files.
pub struct ClockFiles {
    pub library_path: PathBuf,
    pub state_path: PathBuf,
    mapping: MmapRaw,
    _directory: TempDir,
}

impl ClockFiles {
    pub fn new() -> Result<Self, ClockError> {
        let parent = env::temp_dir();
        Self::create_in(&parent).map_err(|cause| ClockError::File { directory: parent, cause })
    }

    /// A server that root starts, such as PostgreSQL, runs as another user and must write the
    /// state. So the file's protection is its random name, in a directory that cannot be listed.
    fn create_in(parent: &Path) -> io::Result<Self> {
        let directory = TempDir::with_prefix_in("hookproof-clock-", parent)?;
        let library_path = directory.path().join("libhookproof_clock.so");
        if library_path.to_string_lossy().contains([' ', ':']) {
            return Err(io::Error::other(
                "LD_PRELOAD allows no space or colon in a path; set TMPDIR",
            ));
        }
        fs::write(&library_path, LIBRARY)?;
        let (file, state_path) = Builder::new().rand_bytes(24).tempfile_in(&directory)?.keep()?;
        file.set_len(size_of::<SharedState>() as u64)?;
        for (path, mode) in
            [(&*library_path, 0o555), (&state_path, 0o666), (directory.path(), 0o711)]
        {
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        Ok(Self {
            library_path,
            state_path,
            mapping: MmapRaw::map_raw(&file)?,
            _directory: directory,
        })
    }

    pub fn get_state(&self) -> &SharedState {
        // SAFETY: the mapping is page-aligned, has the size of the type, and lives as long as `self`.
        // Every field is an atomic integer, so any bytes are valid and concurrent writes are allowed.
        unsafe { &*self.mapping.as_ptr().cast() }
    }
}
