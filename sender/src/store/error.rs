//! The errors of all stores.

use std::path::PathBuf;

pub type Result<T> = std::result::Result<T, StoreError>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    #[error("the database is unavailable: {0}")]
    Unavailable(String),
    #[error(
        "permanent database error: {0}; correct the database or --database-url, \
         and start the sender again"
    )]
    Rejected(String),
    #[error(
        "the disk has {free_bytes} bytes free, and this needs {required_bytes} with the reserve; \
         free some space, or lower --disk-reserve"
    )]
    DiskFull { free_bytes: u64, required_bytes: u64 },
    #[error(
        "the disk has no space for a copy of the store: {free_bytes} bytes were left, and the next \
         write needs {required_bytes}; free the size of the data directory plus 80 MiB. \
         The original is unchanged"
    )]
    NoSpaceForCopy { free_bytes: u64, required_bytes: u64 },
    #[error(
        "the store is damaged ({0}); see `hookproof-sender repair --help`, or restore a backup"
    )]
    Damaged(String),
    #[error(
        "the store in {path} is damaged ({cause}); restore a backup, or write all that is readable \
         to a new store: hookproof-sender repair {path} --data-dir NEW_DIRECTORY",
        path = .path.display()
    )]
    RepairRequired { path: PathBuf, cause: String },
    #[error("the store found damage and is repairing itself; repeat the call")]
    Repairing,
    #[error("another sender changed the same rows first; repeat the call")]
    Conflict,
    #[error("another sender is using {}; stop it, or choose another --data-dir", .0.display())]
    InUse(PathBuf),
    #[error(
        "the store has format {found}, which is newer than this sender's format {supported}; \
         upgrade hookproof-sender. Nothing was changed"
    )]
    NewerFormat { found: u32, supported: u32 },
    #[error("the store is encrypted; give its key with --secret-key-file")]
    KeyMissing,
    #[error(
        "--secret-key-file holds a different key from the one that encrypted this data; give the \
         right key there or, to change to this one, with --previous-secret-key-file"
    )]
    KeyMismatch,
    #[error(
        "a key rotation has not finished, and some data still has an earlier key; give that key \
         with --previous-secret-key-file"
    )]
    PreviousKeyMissing,
    #[error("{0}")]
    Failed(String),
}

impl StoreError {
    /// Returns the message without the advice that applies only to the sender.
    pub fn into_cause(self) -> String {
        match self {
            Self::Unavailable(cause) | Self::Rejected(cause) => cause,
            error => error.to_string(),
        }
    }

    /// Whether a later retry can succeed. Any other error stops the daemon.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::DiskFull { .. })
    }
}

impl From<prost::DecodeError> for StoreError {
    fn from(error: prost::DecodeError) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl From<StoreError> for hookproof_runtime::Error {
    fn from(error: StoreError) -> Self {
        Self::daemon(error)
    }
}
